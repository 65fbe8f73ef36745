"""Activations on disk. docs/store-format.md is the contract for what these modules write."""

from .collecting import collect
from .store import Store, load
