"""A flowjax bijection."""

import dataclasses
from typing import Any

import jax
import paramax
from flowjax.bijections import AbstractBijection
from flowjax.distributions import AbstractTransformed

from .._base import UsageError
from .._inverse import Shape
from .bijection import Bijection
from .stand_ins import note_dropping


class FlowjaxBijection(AbstractBijection):
    bijection: Bijection

    def __init__(self, bijection: Bijection) -> None:
        static = bijection.static
        if static.x_shape != static.y_shape:
            raise UsageError(
                f"A flowjax bijection keeps its shape, but the function maps {static.x_shape} to "
                f"{static.y_shape}. Reshape its result."
            )
        self.bijection = _marked_if_frozen(bijection)

    @property
    def shape(self) -> Shape:
        return self.bijection.static.x_shape

    @property
    def cond_shape(self) -> None:
        return None

    def transform(self, x: Any, condition: Any = None) -> Any:
        return paramax.unwrap(self.bijection).forward(x)

    # flowjax unwraps the adapter before it calls these two.

    def transform_and_log_det(self, x: Any, condition: Any = None) -> tuple[Any, Any]:
        return self.bijection.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Any, condition: Any = None) -> tuple[Any, Any]:
        return self.bijection.inverse_and_log_det(y)


def _marked_if_frozen(bijection: Bijection) -> Bijection:
    """Marks frozen arrays again. Training looks for `NonTrainable`, which flattening has hidden."""

    def is_frozen(node: Any) -> bool:
        return isinstance(node, paramax.NonTrainable)

    nodes = jax.tree.leaves(bijection.contents(), is_frozen)
    frozen = [is_frozen(node) for node in nodes for _ in jax.tree.leaves(node)]
    pairs = zip(bijection.arrays, frozen, strict=True)
    arrays = tuple(paramax.non_trainable(a) if freeze else a for a, freeze in pairs)
    return dataclasses.replace(bijection, arrays=arrays)


note_dropping(AbstractBijection, "transform", "inverse", bijector=AbstractBijection)
note_dropping(AbstractTransformed, "_sample_and_log_prob", bijector=AbstractBijection)
