"""Solvers for unknowns that depend on one another, and so must be solved for together."""
