"""Records JAX's options at a sow, and restores them around the user's functions of that site.

A program may set an option such as `jax.enable_x64` for a block, and a jaxpr forgets most options.
"""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from .._jax import OPTIONS, Aval, Jaxpr, jaxprs_in, parts

# A value for each of `OPTIONS`. The first is whether there are 64-bit types.
Settings = tuple[Any, ...]

_WIDE = frozenset(map(np.dtype, ("float64", "complex128", "int64", "uint64")))


def current() -> Settings:
    return tuple([option.value for option in OPTIONS])


def under(settings: Settings, f: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        with contextlib.ExitStack() as stack:
            for option, value in zip(OPTIONS, settings, strict=True):
                if option.value != value:
                    stack.enter_context(option(value))
            return f(*args)

    return call


def is_wide(avals: Iterable[Aval]) -> bool:
    return not _WIDE.isdisjoint([getattr(aval, "dtype", None) for aval in avals])


def holds_wide(jaxpr: Jaxpr) -> bool:
    return any(
        is_wide(v.aval for v in eqn.outvars) or any(map(holds_wide, jaxprs_in(eqn.params)))
        for eqn in parts(jaxpr)[0].eqns
    )


def widened(wide: bool) -> Any:
    """A context in which our own arithmetic keeps 64-bit values, if there are any."""
    return jax.enable_x64(True) if wide and not OPTIONS[0].value else contextlib.nullcontext()
