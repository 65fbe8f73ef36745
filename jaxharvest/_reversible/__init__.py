"""A `scan` whose backward pass rebuilds each carry with the derived inverse."""

from .api import reversible_scan
