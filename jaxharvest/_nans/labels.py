"""Labels: a uint32 beside each element, which says whether it is bad, and when that was made.

Zero is a healthy element. Otherwise the top two bits are the kind, and the rest are the time,
counted down from the largest. So the maximum of several labels is the one to blame: a NaN before an
infinity, and then the earliest.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._interpreter import on_mesh_of

# An element is `TOUCHED` if it is healthy itself, but was computed from one that is not.
TOUCHED, INF, NAN = (np.uint32(kind << 30) for kind in (1, 2, 3))
LAST_TIME = 2**30 - 1
_TIME = np.uint32(LAST_TIME)


class NanSearch(NamedTuple):
    """What is being looked for.

    Attributes:
        inf: Whether an infinity counts, as a NaN does.
        failure: Whether the function raised. A NaN may then have reached the failing check through
            healthy numbers, such as a solver's step size, so those are labelled too.
        latest: Whether time counts up, so that the latest is blamed in the place of the earliest.
    """

    inf: bool
    failure: bool = False
    latest: bool = False

    @property
    def what(self) -> str:
        return "A NaN or infinity" if self.inf else "A NaN"

    def labels(self, aval: Any) -> bool:
        """Whether values of this type have labels."""
        dtype = getattr(aval, "dtype", None)
        if not isinstance(dtype, np.dtype) or dtype == jax.dtypes.float0:
            return False
        return self.failure or dtype == np.bool_ or is_float(aval)

    def is_bad(self, x: Any, xp: Any = jnp) -> Any:
        return ~xp.isfinite(x) if self.inf else xp.isnan(x)

    def holds_bad(self, x: Any) -> bool:
        """Whether any concrete leaf of a pytree, array or not, has a bad element."""
        if not isinstance(x, jax.Array):
            is_number = isinstance(x, float | complex | np.generic) or hasattr(x, "__array__")
            x = np.asarray(x if is_number else 0)
        if not is_float(x):
            return False
        if not isinstance(x, jax.Array):
            return bool(self.is_bad(x, np).any())
        with jax.ensure_compile_time_eval(), on_mesh_of(x):
            return bool(self.is_bad(x).any())

    def time_of(self, label: Any) -> Any:
        """The time in a label. It also turns a time into those bits, being its own inverse."""
        return label & LAST_TIME if self.latest else LAST_TIME - (label & LAST_TIME)

    def settled(self, x: Any, inherited: Any, time: Any) -> Any:
        """The label of a result. A bad element that inherits none was made at `time`."""
        inherited = filled(inherited, x)
        passed_on = self.failure or not is_float(x)
        label = touched(inherited) if passed_on else jnp.zeros_like(inherited)
        if not is_float(x):
            return label
        since = jnp.where(inherited >= INF, inherited & _TIME, self.time_of(jnp.uint32(time)))
        if self.inf:
            label = jnp.where(jnp.isinf(x), INF | since, label)
        return jnp.where(jnp.isnan(x), NAN | since, label)


class Marked(NamedTuple):
    """A value and its label, which is None where that is known to be zero.

    Attributes:
        constant: Whether it is a constant of the program, or a rearrangement of constants.
    """

    value: Any
    label: Any = None
    constant: bool = False


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def filled(label: Any, like: Any) -> Any:
    """A label of the shape, and sharding, of a value."""
    zeros = jnp.zeros_like(like, np.uint32)
    return zeros if label is None else zeros | label


def worst(*labels: Any) -> Any:
    """The elementwise maximum of those that are not None."""
    result = None
    for label in labels:
        if label is not None:
            result = label if result is None else jnp.maximum(result, label)
    return result


def overall(*labels: Any) -> Any:
    """One label for all their elements."""
    return worst(*(jnp.max(label, initial=0) for label in labels if label is not None))


def as_kind(kind: Any, label: Any) -> Any:
    return jnp.where(label > 0, kind | (label & _TIME), np.uint32(0))


def touched(label: Any) -> Any:
    return None if label is None else as_kind(TOUCHED, label)
