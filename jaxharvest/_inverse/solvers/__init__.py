"""Solvers for the nonlinear parts of a graph that no single rule undoes."""
