"""Turns a jaxpr into a graph."""
