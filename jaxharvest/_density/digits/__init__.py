"""Keeps the digits of numbers that floats round to a limit."""
