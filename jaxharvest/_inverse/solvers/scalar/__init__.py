"""Solvers for a function of one number, applied to each element: by pieces, or by a search."""
