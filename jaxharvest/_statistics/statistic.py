"""The class of all statistics."""

import abc
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .._base import UsageError
from .._runtime import Misfit

Axes = int | Iterable[int] | None
Shape = tuple[int, ...]


class Statistic(abc.ABC):
    """A running result. Subclass it for your own, with `start`, `update` and perhaps `finish`.

    If the site holds a pytree, each of its arrays gets a state of its own.

    >>> class Fired(jh.stats.Statistic):
    ...     def start(self, shape, dtype):
    ...         return jnp.zeros(shape, bool)
    ...     def update(self, state, x, axes, where):
    ...         return state | jnp.any(x > 0, axes, where=where)
    >>> batches = [jnp.array([[1, 0, 0]]), jnp.array([[0, 0, 2]])]
    >>> jh.accumulate(lambda x: jh.sow(x, "h"), batches, {"fired": Fired("h", axes=0)})
    {'fired': Array([ True, False,  True], dtype=bool)}

    Args:
        name: A site's path. A pattern or a scope gives a dict with a result for each path.
        axes: The axes of the reaped shape that are pooled, together with the batches. None is all.
        where: The path of a boolean site that broadcasts against the reaped shape.
    """

    def __init__(self, name: str, *, axes: Axes, where: str | None = None) -> None:
        for what, path in [("name", name), *[("where", where)] * (where is not None)]:
            if not isinstance(path, str) or not path:
                raise UsageError(
                    f"A statistic's `{what}` is the path of a site, but got {path!r:.60}. Sow the "
                    "value in the function, and pass its name."
                )
        self.name, self.axes, self.where = name, _checked_axes(axes), where

    @abc.abstractmethod
    def start(self, shape: Shape, dtype: Any) -> Any:
        """The state before any batch: a pytree of arrays. `shape` has the axes that are kept."""

    @abc.abstractmethod
    def update(self, state: Any, x: jax.Array, axes: Shape, where: jax.Array) -> Any:
        """The state after one more batch, with the same shapes. This is traced.

        `axes` are not negative. `where` has the shape of `x`.
        """

    def finish(self, state: Any) -> Any:
        """The result, from the last state as NumPy arrays. By default it is that state."""
        return jax.tree.map(jnp.asarray, state)


class BuiltIn(Statistic):
    """One of ours. It has no hidden inputs, so equal ones can share a compiled step.

    Its `where` has size 1 on the axes along which it is broadcast.
    """

    shows_nan = True  # Whether its result is NaN where an element that counts is.

    def __init__(self, name: str, axes: Axes, where: str | None, **settings: Any) -> None:
        super().__init__(name, axes=axes, where=where)
        self.settings = settings

    def __eq__(self, other: Any) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), self.name, self.axes, self.where))


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Dtype:
    """Lets a state remember the dtype of its site."""

    dtype: Any


def check_real(dtype: Any) -> None:
    if not (any(jnp.issubdtype(dtype, t) for t in (jnp.bool, jnp.integer, jnp.floating))):
        raise Misfit(
            f"it needs real numbers, but the site holds {dtype}. Use `reduce` to get some."
        )


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def _checked_axes(axes: Any) -> Shape | None:
    if axes is None:
        return None
    is_several = isinstance(axes, Iterable) and getattr(axes, "shape", None) != ()
    given = list(axes) if is_several else [axes]
    try:
        if not any(isinstance(axis, bool) for axis in given):
            return tuple(map(operator.index, given))
    except TypeError:
        pass
    raise UsageError(f"`axes` takes an axis, several, or None for all, but got {axes!r:.60}.")
