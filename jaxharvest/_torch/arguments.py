"""Turns the arguments of `apply` into those of the module."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .numbers import Parameter, TracedNumber
from .tensors import Tensor, varying, wrap
from .trees import to_tensors


def converted(
    module: Any, args: Any, kwargs: Any, lift: Callable[[torch.Tensor], Tensor]
) -> tuple[list[Any], dict[str, Any], list[TracedNumber]]:
    """The arguments and keywords with tensors for arrays, and the traced numbers among them."""
    while type(module) is torch.nn.Sequential and len(module):
        module = module[0]
    try:
        declared = dict(inspect.signature(module.forward).parameters)
    except (TypeError, ValueError):  # Not every callable has a signature.
        declared = {}
    positional = (p for p in declared.values() if p.kind <= p.POSITIONAL_OR_KEYWORD)
    places: dict[Any, inspect.Parameter] = {**declared, **dict(enumerate(positional))}
    numbers: list[TracedNumber] = []

    def stand_in(parameter: Parameter, array: Any) -> Any:
        if (number := parameter.number(array)) is None:
            return varying(wrap(array))
        numbers.append(number)
        return number

    def convert(place: int | str, x: Any) -> Any:
        parameter = Parameter(place, places.get(place))
        x = _array_for_list(x, parameter.hint)
        return to_tensors(x, lambda y: varying(lift(y)), functools.partial(stand_in, parameter))

    own = [convert(i, x) for i, x in enumerate(args)]
    return own, {key: convert(key, x) for key, x in kwargs.items()}, numbers


def _array_for_list(x: Any, hint: str) -> Any:
    """A list of numbers is an array where the signature asks for a tensor, and for no list."""
    if not isinstance(x, list) or "Tensor" not in hint:
        return x
    if re.search(r"(?i)list|tuple|sequence|iterable", hint):
        return x
    is_traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x))
    return jnp.asarray(x) if is_traced else np.asarray(x)
