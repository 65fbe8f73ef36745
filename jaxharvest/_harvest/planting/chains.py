"""A chain of `jh.at` steps, such as `jh.at[0].set(a).at[1].add(b)`.

If each of n executions looked at each of n steps, tracing would take quadratic time. So the steps
of a long chain are filed by their row. Those whose rows are traced, or that run where the row is,
are stacked into arrays and searched while the program runs.
"""

import collections
import dataclasses
import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._base import pytree
from ..._interpreter import as_index, join
from ..._runtime import conform
from ..indices.address import every
from ..indices.lookup import Lookup
from .edits import Combine, Map, Unfit

FittedStep = Combine | Map | Unfit

LONG = 16  # Up to this many steps, looking at each costs less than a search.


@pytree
class Chain:
    """Applies its steps in turn. `read` are the leading axes that any step of the edit reads."""

    steps: list[Any]
    read: frozenset[int] = jax.tree.static(default=frozenset())

    def reads(self, axis: int) -> bool:
        return axis in self.read

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        for step in self.steps:
            leaves = step(leaves, position)
        return list(leaves)


def touches(plant: Any, position: Sequence[Any]) -> Any:
    """Whether a fitted plant may edit the execution at this place on the leading axes."""
    if not isinstance(plant, Chain):
        return True
    hits = []
    for step in plant.steps:
        if isinstance(step, _StackedSteps):
            hits.append(step.touches(position))
            continue
        if isinstance(step, Combine) and step.in_range is not None:
            hits.append(~step.in_range)
        hits += [every([a.locate(position)[0], a.hits(position)]) for a in step.addresses]
    traced = [hit.any() for hit in hits if isinstance(hit, jax.core.Tracer)]
    is_sure = any(np.any(hit) for hit in hits if not isinstance(hit, jax.core.Tracer))
    return is_sure or functools.reduce(operator.or_, traced, False)


class Steps:
    """The fitted steps of an edit, filed by the rows that they name on the first append axis."""

    def __init__(self, steps: Sequence[FittedStep], lanes: int, leading: int) -> None:
        self.steps, self._axis = steps, lanes
        self._is_long = len(steps) > LONG and leading > lanes
        self._read = frozenset(a for a in range(leading) if any(step.reads(a) for step in steps))
        self.whole = self.chain(steps)
        self._by_row: dict[int | None, list[int]] = collections.defaultdict(list)
        for number, step in enumerate(steps if self._is_long else ()):
            for row in self._rows(step):
                self._by_row[row].append(number)

    def spoils_own_part(self, in_range: Any) -> bool:
        """Makes a lone step write NaN to its own part unless `in_range`. Returns whether it could.

        That keeps the update in place. Making the whole site NaN would copy it at each execution.
        """
        step, *others = self.steps
        if others or type(step) is not Combine or any(a.block for a in step.addresses):
            return False
        self.whole = self.chain([dataclasses.replace(step, in_range=in_range)])
        return True

    def within(self, start: Any, stop: Any) -> list[int] | None:
        """The numbers of the steps that may edit these rows, or None if filtering saves nothing."""
        is_placed = isinstance(start, int) and isinstance(stop, int)
        is_filed = len(self._by_row) > (None in self._by_row)
        if not (is_placed and is_filed) or stop - start > len(self.steps):
            return None
        return sorted({n for row in (None, *range(start, stop)) for n in self._by_row.get(row, ())})

    def chain(self, steps: Sequence[FittedStep]) -> Chain:
        chained: list[Any] = []
        for stackable, group in itertools.groupby(steps, self._is_stackable):
            run = list(group)
            chained += [_StackedSteps.of(run, self._axis)] if stackable and len(run) > LONG else run
        return Chain(chained, self._read)

    def _rows(self, step: FittedStep) -> set[int | None]:
        """None stands for any row."""
        rows: set[int | None] = set()
        for address in step.addresses:
            array, span = address.arrays.get(self._axis), address.spans[self._axis]
            if isinstance(array, np.ndarray):
                rows.update(array.ravel().tolist())
            elif span is not None and span.length is not None and span.length <= LONG:
                rows.update(span.start + span.step * i for i in range(span.length))
            else:
                return {None}
        return rows or {None}

    def _is_stackable(self, step: FittedStep) -> bool:
        is_explicit = jax.sharding.get_abstract_mesh().explicit_axes
        if not self._is_long or type(step) is not Combine or is_explicit:
            return False
        rows = [address.arrays.get(self._axis) for address in step.addresses]
        # After a `...`, leaves of different ranks may take their row from different indices.
        alike = len({tuple(address.arrays) for address in step.addresses}) == 1
        return alike and all(row is not None and not row.ndim for row in rows)


@pytree
class _StackedSteps:
    """Steps that each name one row.

    Attributes:
        kinds: For each kind of step, all those steps as one, with a first axis over them.
        places: For each step, its kind and its place among those. A last one is for padding.
    """

    lookup: Lookup
    kinds: list[Combine]
    places: Any

    @classmethod
    def of(cls, steps: Sequence[Any], axis: int) -> "_StackedSteps":
        kinds: dict[Any, tuple[int, list[Combine]]] = {}
        places = []
        for step in steps:
            leaves, tree = jax.tree.flatten(step)
            key = tree, *((x.shape, x.dtype) for x in leaves)
            number, alike = kinds.setdefault(key, (len(kinds), []))
            places.append((number, len(alike)))
            alike.append(step)
        rows = _stacked(*(step.addresses[0].arrays[axis] for step in steps))
        stacked = [jax.tree.map(_stacked, *alike) for _, alike in kinds.values()]
        places.append((len(kinds), 0))
        return cls(Lookup.of(rows, axis, width=1), stacked, np.array(places, np.int32))

    def touches(self, position: Sequence[Any]) -> Any:
        def one(step: Combine) -> Any:
            return jnp.asarray(touches(Chain([step]), position))

        return jnp.concatenate([jax.vmap(one)(steps) for steps in self.kinds]).any()

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        return _apply(self, list(leaves), [as_index(i) for i in position])


def _stacked(*arrays: Any) -> Any:
    if any(isinstance(x, jax.Array) for x in arrays):
        return join([jnp.asarray(x) for x in arrays], jnp.stack)
    return np.stack(arrays)


@jax.jit  # So that a Python loop traces it once.
def _apply(stack: _StackedSteps, leaves: list[Any], position: list[Any]) -> list[Any]:
    return stack.lookup.visit(position, _apply_one, (stack, position), leaves)


def _apply_one(operands: Any, leaves: list[Any], numbers: Any) -> list[Any]:
    stack, position = operands
    kind, place = jnp.asarray(stack.places)[numbers[0]]

    def apply(steps: Combine, leaves: list[Any]) -> list[Any]:
        edited = jax.tree.map(lambda x: jnp.asarray(x)[place], steps)(leaves, position)
        return [conform(new, jax.typeof(old)) for new, old in zip(edited, leaves, strict=True)]

    branches = [functools.partial(apply, steps) for steps in stack.kinds]
    with _jax.marked(_jax.OUR_COND):
        return lax.switch(kind, [*branches, lambda leaves: leaves], leaves)
