"""Stops a program after the last execution that a handler needs."""
