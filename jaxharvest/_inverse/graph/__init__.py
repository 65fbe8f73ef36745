"""A program as a flat graph, and which elements of its values depend on which."""
