"""`log_prob`: the density of a program that calls `jax.random`."""

from .api import log_prob
