"""Inversion: a program becomes a graph, the graph gets a plan, and the plan runs as JAX code."""
