"""The arrays that pass in and out of layers, and how to give one use of them its own variable."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import is_jax_array
from .._host import active_follower, can_follow, is_proxy, plain
from .registry import frameworks


def is_array(x: Any) -> bool:
    return is_jax_array(x) or (isinstance(x, np.ndarray | np.generic) and can_follow(plain(x)))


def is_value(x: Any) -> bool:
    """Whether it is an array, or a number that `tap` follows."""
    return is_proxy(x) or is_array(x)


def is_fixed(x: Any) -> bool:
    """Whether it is a NumPy array whose uses the jaxpr does not show."""
    return isinstance(x, np.ndarray | np.generic) and not is_proxy(x)


def followed(x: Any) -> Any:
    """An input that the function closes over, in a form whose uses the jaxpr shows."""
    if is_proxy(x) or isinstance(x, jax.core.Tracer):
        return x
    if not x.ndim:  # It would be a literal.
        return passed_on(x)
    if is_jax_array(x) or not (follower := active_follower()):
        return x
    return follower.follow(x, known := follower.constant(x), known)


def passed_on(x: Any) -> Any:
    """The same value as a new variable, so that a plant can reach it and not the original."""
    if is_jax_array(x):
        return jnp.copy(x) if mask_of(x) is None else with_mask(x, mask_of(x))
    follower = active_follower()
    return follower.passed_on(x) if follower else x


def with_mask(array: Any, mask: Any) -> Any:
    """An array that takes the place of another must keep its mask, or later layers change."""
    if mask is not None:
        array = jnp.copy(array)  # It may be the caller's.
        for framework in frameworks():
            framework.set_mask(array, mask)
    return array


def mask_of(array: Any) -> Any:
    """The mask that a framework has attached to this array object, as Keras does, or None."""
    masks = (framework.mask_of(array) for framework in frameworks())
    return next((mask for mask in masks if mask is not None), None)
