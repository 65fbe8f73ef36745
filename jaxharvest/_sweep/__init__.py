"""Patching sweeps: the effect on a metric of replacing each slice of a site."""

from .api import sweep
