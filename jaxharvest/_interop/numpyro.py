"""A NumPyro `Transform`."""

from typing import Any

from numpyro.distributions import constraints, transforms

from .._inverse.masks import Shape
from .bijection import Bijection


class Inverted(transforms.Transform):
    def __init__(self, bijection: Bijection) -> None:
        self.bijection = bijection

    @property
    def domain(self) -> Any:
        return _real(self.bijection.static.x_shape)

    @property
    def codomain(self) -> Any:
        return _real(self.bijection.static.y_shape)

    def __call__(self, x: Any) -> Any:
        return self.bijection.forward(x)

    def _inverse(self, y: Any) -> Any:
        return self.bijection.inverse_or_token(y)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return self.bijection.log_det_between(x, y)

    def forward_shape(self, shape: Shape) -> Shape:
        return _reshaped(shape, self.bijection.static.x_shape, self.bijection.static.y_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _reshaped(shape, self.bijection.static.y_shape, self.bijection.static.x_shape)

    def tree_flatten(self) -> Any:
        return (self.bijection,), (("bijection",), {})


def _real(event: Shape) -> Any:
    return constraints.independent(constraints.real, len(event)) if event else constraints.real


def _reshaped(shape: Shape, before: Shape, after: Shape) -> Shape:
    return (*shape[: max(len(shape) - len(before), 0)], *after)
