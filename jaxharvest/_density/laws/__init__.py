"""The distribution of each sampler of `jax.random`."""
