"""`jh.at[index]`, and the edits made from it. Both are pytrees, which know nothing of a site."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..._base import SignatureError, UsageError, checked_callable, pytree

Mode = Literal["drop"] | None


class Slice(NamedTuple):
    """A slice that can be hashed."""

    start: int | None = None
    stop: int | None = None
    step: int | None = None

    @property
    def counts_back(self) -> bool:
        return any(bound is not None and bound < 0 for bound in self)


class Slot(NamedTuple):
    """Stands for an integer or index array. One that was a mask records the mask's size."""

    size: int | None = None


def as_pytree(f: Any, taker: str) -> Any:
    """A function in a form that can be an argument of `jit`."""
    checked_callable(f, taker)
    return jax.tree_util.Partial(f) if jax.tree_util.all_leaves([f]) else f


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Index:
    """What `jh.at[index]` gives: a selection, or the first half of an edit."""

    arrays: tuple[Any, ...]
    earlier: tuple["EditStep", ...]
    items: tuple[Any, ...] = jax.tree.static()

    def set(self, value: Any, *, mode: Mode = None) -> "Edit":
        """Replaces the addressed elements.

        With `mode="drop"`, here and in the other edits, an index may be out of range or select
        nothing. Without it that is an error, or gives NaN if the index is traced.
        """
        return self._then("set", _as_leaf(value), mode)

    def add(self, value: Any, *, mode: Mode = None) -> "Edit":
        """Adds to the addressed elements, once for each time they are addressed."""
        return self._then("add", _as_leaf(value), mode)

    def multiply(self, value: Any, *, mode: Mode = None) -> "Edit":
        """Scales the addressed elements, once for each time they are addressed."""
        return self._then("multiply", _as_leaf(value), mode)

    def map(self, fn: Callable[[Any], Any], *, mode: Mode = None) -> "Edit":
        """Replaces the addressed slice of each execution by `fn` of it."""
        return self._then("map", as_pytree(fn, "map"), mode)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"`jh.at[...]` has no {name!r}. Its edits are `.set`, `.add`, `.multiply` and `.map`, "
            "and as it is, it reads when given to `select`."
        )

    def _then(self, op: str, operand: Any, mode: Mode) -> "Edit":
        if mode not in (None, "drop"):
            raise UsageError(f"The `mode` of `.{op}` must be None or 'drop', but got {mode!r:.60}.")
        step = EditStep(Index(self.arrays, (), self.items), operand, op, drops=mode == "drop")
        return Edit((*self.earlier, step))

    def by_axis(self, rank: int) -> list[Any]:
        """A slice or an array for each axis of an array of this rank."""
        arrays = iter(self.arrays)
        return [next(arrays) if isinstance(item, Slot) else item for item in self.padded(rank)]

    def padded(self, rank: int) -> list[Any]:
        """The items, with whole slices in the place of `...`, or else at the end."""
        items = list(self.items)
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [Slice()] * (rank - len(items) + items.count(...))
        return items

    def __repr__(self) -> str:
        arrays = iter(self.arrays)

        def show(item: Any) -> str:
            if isinstance(item, Slice):
                return ":".join("" if i is None else str(i) for i in item).removesuffix(":")
            if item is ...:
                return "..."
            array = next(arrays)
            if isinstance(array, jax.core.Tracer) or np.size(array) > 8:
                return f"<int{list(np.shape(array))}>"
            return str(np.asarray(array).tolist())

        return f"{Edit(self.earlier)!r}.at[{', '.join(map(show, self.items))}]"


@pytree
class EditStep:
    index: Index
    operand: Any
    op: str = jax.tree.static()
    drops: bool = jax.tree.static(default=False)

    def __repr__(self) -> str:
        return f"{self.index!r}.{self.op}(...)"


@pytree
class Edit:
    """A plant that changes some elements of a site. Its `.at` starts a further step."""

    steps: tuple[EditStep, ...]

    @property
    def at(self) -> "At":
        return At(self.steps)

    def __repr__(self) -> str:
        return "jh" + "".join(repr(step).removeprefix("jh") for step in self.steps)


@dataclasses.dataclass(frozen=True, eq=False)
class At:
    """Addresses elements of `reaps[name]`, append axes included, to edit or `select` them.

    `jh.at[index].set(v)`, `.add(v)`, `.multiply(v)` and `.map(fn)` are plants, and chain as in
    JAX. Integers, static slices, `...` and index arrays work as in NumPy. Integers, index arrays
    and values may be traced. Where an index array repeats an element, `add` and `multiply` apply
    each time, and the last `set` wins. An index that is out of range or selects nothing is
    [an error](harvesting.md#an-index-that-misses), unless the edit has `mode="drop"`.

    >>> def f(x):
    ...     return jax.lax.fori_loop(0, 3, lambda _, h: jh.sow(h + 1, "h", mode="append"), x)
    >>> jh.plant(f)({"h": jh.at[1, 0].set(10).at[-1].multiply(2)}, jnp.array([0, 0]))
    Array([22,  6], dtype=int32)
    >>> jh.reap(f, select={"h": jh.at[1]})(jnp.array([0, 0]))
    {'h': Array([2, 2], dtype=int32)}
    """

    _earlier: tuple[EditStep, ...] = ()

    def __getitem__(self, index: Any) -> Index:
        items: list[Any] = []
        arrays: list[Any] = []
        for item in index if isinstance(index, tuple) else (index,):
            if item is ...:
                items.append(item)
            elif isinstance(item, slice):
                items.append(_slice(item))
            else:
                for array, slot in _index_arrays(item):
                    items.append(slot)
                    arrays.append(array)
        if items.count(...) > 1:
            raise UsageError("An index of `jh.at` can have only one `...`.")
        return Index(tuple(arrays), self._earlier, tuple(items))

    __iter__ = None  # Python would index it for ever.

    def __call__(self, *_: Any) -> NoReturn:
        raise SignatureError("`jh.at` takes square brackets, as in `jh.at[0].set(0)`.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"`jh.at` has no {name!r}. Index it first, as in `jh.at[...].set(0)`.")

    def __repr__(self) -> str:
        return f"{Edit(self._earlier)!r}.at"


at = At()


def _slice(item: slice) -> Slice:
    try:
        bounds = [i if i is None else operator.index(i) for i in (item.start, item.stop, item.step)]
    except TypeError:
        raise UsageError(
            f"The slices of `jh.at` take integers that are not traced, but got {item!r:.80}. "
            "For a traced start, use an index array: `start + jnp.arange(size)`."
        ) from None
    if bounds[2] == 0:
        raise UsageError("The step of a slice cannot be zero.")
    return Slice(*bounds)


def as_array(value: Any) -> Any:
    """Lists and scalars become NumPy arrays, unless they hold JAX arrays."""
    if isinstance(value, jax.Array):
        return value
    traced = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))
    try:
        return jnp.asarray(value) if traced else np.asarray(value)
    except (TypeError, ValueError):
        return np.asarray(None)  # Callers refuse its dtype, in their own words.


def _as_leaf(value: Any) -> Any:
    """Copies a NumPy array, so that the edit does not change with it."""
    return value.copy() if isinstance(value, np.ndarray) else value


def _index_arrays(item: Any) -> list[tuple[Any, Slot]]:
    array = as_array(item)
    if isinstance(item, list | tuple | range) and not array.size:
        array = array.astype(np.int32)
    if jnp.issubdtype(array.dtype, np.integer):
        if isinstance(array, np.ndarray) and not np.can_cast(array.dtype, np.int32):
            # As an argument of `jit`, a larger one would wrap around and may land in range.
            array = array.clip(max(np.iinfo(array.dtype).min, -(2**31)), 2**31 - 1)
        return [(item if type(item) is int else _as_leaf(array), Slot())]
    if array.dtype != bool or not array.ndim:
        raise UsageError(
            f"`jh.at` takes integers, slices, `...`, index arrays and masks, but got {item!r:.60}."
        )
    if isinstance(array, jax.core.Tracer):
        raise UsageError(
            "`jh.at` cannot take a traced mask, since the number of elements would depend on it. "
            "Use `.multiply(mask)`, or a function plant with `jnp.where`."
        )
    return list(zip(np.nonzero(np.asarray(array)), map(Slot, array.shape), strict=True))
