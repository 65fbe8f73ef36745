"""A value that a variable is seen to have, on its way back from an output to a draw."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..digits.offsets import Offset
from ..laws.law import Measure
from ..refusals import DensityError


@dataclasses.dataclass(eq=False)
class OneMeasure:
    """Checks that the observations which hold it all end on draws with one kind of `Measure`."""

    refusal: Callable[[], str]
    measure: Measure | None = None

    def meet(self, measure: Measure) -> None:
        if self.measure not in (None, measure):
            raise DensityError(self.refusal())
        self.measure = measure


@dataclasses.dataclass(frozen=True, eq=False)
class Observation:
    """Each field but the value may be None, and its arrays broadcast to the value's shape.

    Attributes:
        valid: Whether each element has a preimage so far. If not, its value is a stand-in.
        jacobian: log|d value / d output| for each element. It counts only for one that ends on a
            continuous draw, which is not known until it gets there.
        slack: Computes how far rounding may have moved the value. It is lazy, as few laws need it.
        offset: Computes the value as an `Offset`, which keeps what rounding has taken from it.
        saturates: Whether an earlier step may round onto a limit, so that the offset is needed.
        mask: The elements that are observed, if not all are. No other reaches an output.
        demands: The checks on the kind of measure that it ends on.
        is_case: Whether it is one case of a sum, and so in the support.
    """

    value: Any
    valid: Any = None
    jacobian: Any = None
    slack: Callable[[], Any] | None = None
    mask: np.ndarray | None = None
    demands: tuple[OneMeasure, ...] = ()
    is_case: bool = False
    offset: Callable[[], Offset] | None = None
    saturates: bool = False

    def but(self, **changes: Any) -> "Observation":
        return dataclasses.replace(self, **changes)

    def requiring(self, valid: Any) -> "Observation":
        return self.but(valid=valid if self.valid is None else self.valid & valid)

    def mapped_offset(self, f: Callable[[Offset], Offset]) -> Callable[[], Offset] | None:
        offset = self.offset
        return None if offset is None else lambda: f(offset())

    def from_zero(self) -> Offset:
        """The value as a sign and a logarithm, which an offset keeps exact if it has rounded."""
        return self.offset().from_zero(self.value) if self.offset else Offset.of(self.value)

    def ends_on(self, measure: Measure) -> None:
        for demand in self.demands:
            demand.meet(measure)

    def arrays(self) -> list[Any]:
        """The fields that may be traced, at the value's shape, to pass into a loop or a map."""
        offset = self.offset() if self.offset and self.saturates else None
        parts = [self.value, self.valid, self.jacobian, self.slack and self.slack(), offset]
        return jax.tree.map(lambda x: jnp.broadcast_to(x, self.value.shape), parts)

    def with_arrays(self, arrays: Sequence[Any], mask: np.ndarray | None = None) -> "Observation":
        value, valid, jacobian, slack, offset = arrays
        later = None if slack is None else lambda: slack
        seen = Observation(value, valid, jacobian, later, partial_mask(mask), self.demands)
        return seen if offset is None else seen.but(offset=lambda: offset, saturates=True)

    def moved(self, move: Callable[[Any, Any], Any]) -> "Observation":
        """The observation with its elements rearranged by `move(array, NumPy or jax.numpy)`."""

        def moved(x: Any) -> Any:
            return x if x is None else move(jnp.broadcast_to(x, self.value.shape), jnp)

        return self.but(
            value=move(self.value, jnp),
            valid=moved(self.valid),
            jacobian=moved(self.jacobian),
            offset=self.mapped_offset(lambda offset: Offset(*map(moved, offset))),
            slack=self.slack and (lambda: moved(self.slack and self.slack())),
            mask=partial_mask(None if self.mask is None else move(self.mask, np)),
        )

    def penalty(self, agrees: Any = None) -> Any:
        """0 if each observed element is valid and `agrees`, and else minus infinity."""
        checks = [x for x in (self.valid, agrees) if x is not None]
        ok = functools.reduce(operator.and_, checks, True)
        is_nan = jnp.isnan(self.value) & (agrees is None or ~agrees)
        terms = jnp.where(is_nan, jnp.nan, jnp.where(ok, 0.0, -jnp.inf))
        return (terms if self.mask is None else jnp.where(self.mask, terms, 0)).sum()


def partial_mask(mask: np.ndarray | None) -> np.ndarray | None:
    return None if mask is None or mask.all() else mask


def total(terms: Sequence[Any]) -> Any:
    """The sum of log-densities. If any is minus infinity, so is the sum, with zero gradients.

    A NaN among the other terms is then ignored, since the value outside the support caused it.
    """
    is_outside = functools.reduce(operator.or_, (term == -jnp.inf for term in terms))
    return jnp.where(is_outside, -jnp.inf, functools.reduce(operator.add, terms))
