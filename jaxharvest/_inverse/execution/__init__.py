"""What runs a plan as JAX code."""
