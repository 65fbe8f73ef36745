"""What a framework knows of a layer and a scope does not: its arguments, result and mask."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp

from .. import _compat
from .._trees import is_jax_array, partition
from .registry import frameworks


class LayerCall:
    """An entry of the name stack, that fills a layer's scope. It prints as nothing.

    Its variables are those of the jaxpr as it was first traced. A transformation of that jaxpr
    renames them, and the scope is then like any other.

    Attributes:
        arguments: The variables of the positional arguments, and `keywords` of the others.
    """

    name = "layer"

    def __init__(self, arguments: list[Any], keywords: list[Any]) -> None:
        self.arguments, self.keywords = arguments, keywords
        self.results: list[Any] = []

    def wrap(self, stack: list[str]) -> None:
        pass


def call_layer(
    scope: str, f: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls a layer, for which the framework should just have opened a scope that starts so."""
    if not _compat.keeping_scopes.value or not _compat.innermost_scope().startswith(scope):
        return f(*args, **kwargs)
    call = LayerCall(_variables(args), _variables(kwargs))
    _compat.push_for_scope(call)
    out = f(*args, **kwargs)
    call.results = _variables(out)
    return out


def _variables(tree: Any) -> list[Any]:
    variables = map(_compat.variable_of, partition(tree, is_jax_array)[0])
    return [variable for variable in variables if variable is not None]


def with_mask(array: Any, mask: Any) -> Any:
    """An array that takes the place of another must keep its mask, or later layers change."""
    if mask is not None:
        array = jnp.copy(array)  # It may be the caller's.
        for framework in frameworks():
            framework.set_mask(array, mask)
    return array


def mask_of(array: Any) -> Any:
    """The mask that a framework has hung on this very array, as Keras does, or None."""
    masks = (framework.mask_of(array) for framework in frameworks())
    return next((mask for mask in masks if mask is not None), None)
