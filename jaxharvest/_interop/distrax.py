"""A distrax `Bijector`. Importing this wraps `Transformed.log_prob`, for chains that hold one."""

import functools
from typing import Any

import distrax
import jax.numpy as jnp

from .bijection import Bijection
from .stand_ins import note_dropping


class DistraxBijector(distrax.Bijector):
    def __init__(self, bijection: Bijection) -> None:
        super().__init__(len(bijection.static.x_shape), len(bijection.static.y_shape))
        self._bijection = bijection

    def forward(self, x: Any) -> Any:
        return self._bijection.forward(x)

    def inverse(self, y: Any) -> Any:
        return self._bijection.inverse(y)

    def forward_and_log_det(self, x: Any) -> tuple[Any, Any]:
        return self._bijection.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Any) -> tuple[Any, Any]:
        return self._bijection.inverse_and_log_det(y)

    def same_as(self, other: Any) -> bool:
        return other is self


def _parts(bijector: Any) -> list[Any]:
    """The bijectors of a chain, in the order that its inverse runs them."""
    is_chain = type(bijector) is distrax.Chain
    return [part for b in bijector.bijectors for part in _parts(b)] if is_chain else [bijector]


def _holds_adapter(bijector: Any) -> bool:
    if isinstance(bijector, distrax.Block | distrax.Inverse):
        return any(map(_holds_adapter, _parts(bijector.bijector)))
    return isinstance(bijector, DistraxBijector)


@functools.wraps(_log_prob := distrax.Transformed.log_prob)
def _log_prob_or_zero(self: Any, value: Any) -> Any:
    """An earlier bijector may turn a stand-in into NaN. The density must still be zero."""
    parts = _parts(self.bijector)
    if not any(map(_holds_adapter, parts)):
        return _log_prob(self, value)
    total, invalid = 0.0, False
    for part in parts:
        value, log_det = part.inverse_and_log_det(value)
        total, invalid = total + log_det, invalid | (log_det == -jnp.inf)
    return jnp.where(invalid, -jnp.inf, self.distribution.log_prob(value) + total)


distrax.Transformed.log_prob = _log_prob_or_zero
note_dropping(distrax.Bijector, "forward", "inverse", bijector=distrax.Bijector)
note_dropping(distrax.Transformed, "_sample_n_and_log_prob", bijector=distrax.Bijector)
