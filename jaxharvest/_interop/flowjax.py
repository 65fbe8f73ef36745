"""A flowjax bijection."""

from typing import Any

from flowjax.bijections import AbstractBijection

from .._errors import UsageError
from .._inverse.masks import Shape
from .bijection import Bijection


class Inverted(AbstractBijection):
    bijection: Bijection

    def __init__(self, bijection: Bijection) -> None:
        static = bijection.static
        if static.x_shape != static.y_shape:
            raise UsageError(
                f"A flowjax bijection keeps its shape, but the function maps {static.x_shape} to "
                f"{static.y_shape}. Reshape its result."
            )
        self.bijection = bijection

    @property
    def shape(self) -> Shape:
        return self.bijection.static.x_shape

    @property
    def cond_shape(self) -> None:
        return None

    def transform(self, x: Any, condition: Any = None) -> Any:
        return self.bijection.forward(x)

    def transform_and_log_det(self, x: Any, condition: Any = None) -> tuple[Any, Any]:
        return self.bijection.forward_and_log_det(x)

    def inverse_and_log_det(self, y: Any, condition: Any = None) -> tuple[Any, Any]:
        return self.bijection.inverse_and_log_det(y)
