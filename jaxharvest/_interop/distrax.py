"""A distrax `Bijector`."""

from typing import Any

import distrax

from .bijection import Bijection


class Inverted(distrax.Bijector):
    def __init__(self, bijection: Bijection) -> None:
        super().__init__(len(bijection.static.x_shape), len(bijection.static.y_shape))
        self._bijection = bijection

    def forward(self, x: Any) -> Any:
        return self._bijection.forward(x)

    def forward_and_log_det(self, x: Any) -> tuple[Any, Any]:
        return self._bijection.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Any) -> tuple[Any, Any]:
        return self._bijection.inverse_and_log_det(y)

    def same_as(self, other: Any) -> bool:
        return other is self
