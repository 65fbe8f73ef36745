"""Solvers for arrays in which each element depends only on earlier ones, in some order."""
