"""Activations on disk. docs/store-format.md is the contract for what these modules write."""
