"""Finds where a gradient is blind to a patch: masked scores, routers and jumps."""
