"""`cut`: runs a program as far as a site, and returns the rest as a function."""

from .api import cut
