"""Turns what users plant into edits of one execution's value."""
