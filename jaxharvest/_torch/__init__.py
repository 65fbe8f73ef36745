"""Runs PyTorch modules as JAX functions. Only `jh.interop.from_torch` imports this package."""

from .api import from_torch
