"""Which part of a program feeds which: the effects of edges between sites."""

from .api import edge_effects
