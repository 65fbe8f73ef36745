"""Random programs, run by JAX under a harvest and by a plain-Python oracle."""
