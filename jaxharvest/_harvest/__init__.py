"""Sowing, reaping and planting: a handler on the interpreter."""
