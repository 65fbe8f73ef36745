"""Handlers beyond harvests: users' own, and variables with random keys."""
