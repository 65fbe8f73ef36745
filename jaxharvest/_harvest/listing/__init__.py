"""`sites`: what a function sows, found without computing anything, and how that is shown."""

from .api import Site, sites
