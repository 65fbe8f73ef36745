"""Finds an order in which to undo a graph's operations."""
