"""Whole experiments: patching sweeps, activation stores, and the origin of a NaN."""
