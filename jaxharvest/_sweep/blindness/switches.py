"""Finds the estimates that say "no effect" and may be blind to a switch, such as a router."""

import enum
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from ..._interpreter import gathered, is_inexact
from ..._inverse import epsilon

_SLIGHT = 2.0**-16  # This share of the metric may be rounding, as in a weight divided by itself.


class Switching(enum.IntEnum):
    """How a site reaches a switch."""

    NEVER = 0
    BEHIND_A_NORM = 1  # Only through a matrix product of a normalised vector.
    DIRECTLY = 2


def idle(switching: Switching, avals: Sequence[Any], number: Any, effects: Any) -> Any:
    """For each slice, whether its estimated effect on a number of the metric must be tried out.

    Nearly every patch of a residual stream changes some route, so trying each small effect there
    would cost an exact sweep. Such a site is tried only if it seems to have no effect at all.
    """
    if switching is Switching.BEHIND_A_NORM:
        return jnp.full(effects.shape, are_slight(effects, number))
    sizes, number = map(abs, lax.stop_gradient((effects, number)))
    share = max(_SLIGHT, *(epsilon(x.dtype) for x in (number, *avals) if is_inexact(x)))
    return sizes <= share * jnp.maximum(jnp.nanmax(sizes, initial=0), number)


def are_slight(effects: Any, number: Any) -> Any:
    """Whether all these effects on a number are zero but for rounding."""
    return gathered(abs(effects) <= _SLIGHT * abs(number)).all()


def winners(eqn: Any) -> list[Any]:
    """The results of a ranking that are not the scores themselves."""
    return eqn.outvars[eqn.params.get("num_keys", len(eqn.outvars) - 1) :]
