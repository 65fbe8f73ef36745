"""Handlers beyond harvests: users' own, and variables with random keys."""

from .calls import assign, next_key, update, variable, variables
from .gradient import value_and_grad
from .handlers import handle
from .keys import starts_a_counter
from .purify import pure, unzip
from .threader import first_change
