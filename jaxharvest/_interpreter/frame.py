"""The channels through which a handler talks to a running body. Every body is a scan body.

| channel | in a scan | holds                                              |
|---------|-----------|----------------------------------------------------|
| consts  | constants | any pytree, the same for each execution            |
| feeds   | xs        | arrays `[*layout, *lanes, ...]`, a row for each    |
| cells   | carry     | arrays `[*lanes, ...]`, whose types never change   |
| logs    | ys        | what executions emit, laid out as feeds are        |

Each key has its own, and a cursor too if the handler wants to know which execution is running.
A handler may instead share its cells among lanes, and they then have no lane axes.
"""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import maps_explicit_axis, vary
from .extent import Extent
from .handler import Handler, Key, Lane, Survey
from .meshes import on_auto_axes, reshard, spec_of

Extents = tuple[tuple[Key, Extent], ...]
_GROUP = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feed:
    """Arrays that still have `depth` layout axes in front. An axis of size 1 serves every row."""

    arrays: list[Any]
    depth: int = dataclasses.field(metadata={"static": True})


class Cursor(NamedTuple):
    """Where a body starts: at `steps` on the axes around it, and at `row` on its own, if any."""

    steps: tuple[Any, ...] = ()
    row: Any = 0


class Context(NamedTuple):
    """What a body is traced for, besides the types of its inputs."""

    handler: Handler
    lanes: tuple[Lane, ...] = ()


class Inputs(NamedTuple):
    """The channels that enter a body. Ordered dicts, since keys need not sort."""

    consts: Mapping[Key, Any]
    feeds: Mapping[Key, Feed]
    cells: Mapping[Key, Any]
    cursors: Mapping[Key, Cursor]
    indices: tuple[Any, ...]


class Outputs(NamedTuple):
    """The channels that leave a body, and the rows it used where that depends on data."""

    cells: Mapping[Key, Any]
    logs: Mapping[Key, tuple[Any, ...]]
    rows: Mapping[Key, Any]


class Frame:
    """The channels of one running body, on one lane."""

    def __init__(self, context: Context, inputs: Inputs | None = None) -> None:
        inputs = inputs or Inputs({}, {}, {}, {}, ())
        self.context = context
        self.mesh = jax.sharding.get_abstract_mesh()  # The one its channels are typed on.
        self.consts = dict(inputs.consts)
        self.feeds = dict(inputs.feeds)
        self.cells = dict(inputs.cells)
        self.cursors = dict(inputs.cursors)
        self.indices = inputs.indices  # On each lane axis. Empty if no key needs them.
        self._used: dict[Key, Any] = {}
        # Each piece is (arrays, whether they have a row axis).
        self._logs: dict[Key, list[tuple[tuple[Any, ...], bool]]] = {}

    @property
    def handler(self) -> Handler:
        return self.context.handler

    # For handlers.

    def steps(self, key: Key) -> tuple[Any, ...]:
        """The running execution's index on each layout axis."""
        steps, row = self.cursor(key)
        return steps if row is None else (*steps, row)

    def take(self, key: Key) -> list[Any]:
        """The running execution's row of a feed."""
        feed = self.feeds[key]
        if not feed.depth:
            return feed.arrays
        row = self.cursor(key).row
        return [take_row(array, row) for array in feed.arrays]

    def emit(self, key: Key, arrays: tuple[Any, ...], stacked: bool = False) -> None:
        """Adds a row to a log, or several if they are `stacked`."""
        if arrays:
            self._logs.setdefault(key, []).append((arrays, stacked))

    def log(self, key: Key, single: bool) -> tuple[Any, ...]:
        """All the rows of a log: one without a row axis if `single`."""
        pieces = self._logs.get(key)
        if not pieces:
            return ()
        if single:
            return pieces[0][0]
        if not any(stacked for _, stacked in pieces):
            return tuple(join(xs, jnp.stack) for xs in zip(*(xs for xs, _ in pieces), strict=True))
        blocks = [
            xs if stacked else [lax.expand_dims(x, [0]) for x in xs] for xs, stacked in pieces
        ]
        return tuple(map(join, zip(*blocks, strict=True)))

    # For rules.

    def cursor(self, key: Key) -> Cursor:
        steps, row = self.cursors[key]
        return Cursor(steps, None if row is None else _add(row, self._used.get(key, 0)))

    def advance(self, key: Key, rows: Any) -> None:
        if key in self.cursors:
            self._used[key] = _add(self._used.get(key, 0), rows)

    def inputs(self, survey: Survey) -> Inputs:
        """The channels that code with this survey needs."""

        def select(channel: Mapping[Key, Any]) -> dict[Key, Any]:
            return OrderedDict((key, channel[key]) for key in survey if key in channel)

        cursors = OrderedDict((key, self.cursor(key)) for key in survey if key in self.cursors)
        consts, cells = select(self.consts), select(self.cells)
        for key in [
            k for k in cells if not any(self.handler.writes(u.info) for u in survey[k].uses)
        ]:
            consts[key] = cells.pop(key)
        has_indices = cursors or any(map(self.handler.is_counter, survey))
        return Inputs(
            consts,
            select(self.feeds),
            cells,
            jax.tree.map(as_index, cursors),
            self.indices if has_indices else (),
        )

    def outputs(self, extents: Extents) -> Outputs:
        """The channels of a body that has finished, in the form that `extents` call for."""
        # A log that can hold nothing is left out: another branch would have no type for it.
        logs = ((key, self.log(key, e.single) if e.most else ()) for key, e in extents)
        devices = frozenset(lane.name for lane in self.context.lanes if lane.check_vma)
        rows = (
            (key, vary(_add(jnp.zeros(e.spread, np.int32), self._used.get(key, 0)), devices))
            for key, e in extents
            if e.rows is None and key in self.cursors
        )
        return Outputs(OrderedDict(self.cells), OrderedDict(logs), OrderedDict(rows))

    def absorb(self, survey: Survey, outputs: Outputs) -> None:
        """Takes in what left a body."""
        outputs = jax.tree.map(as_jax_array, outputs)
        self.cells.update(outputs.cells)
        for key, arrays in outputs.logs.items():
            self.emit(key, arrays, stacked=not survey[key].extent.single)
        for key, tally in survey.items():
            self.advance(key, outputs.rows.get(key, tally.extent.rows))


def extents_of(survey: Survey) -> Extents:
    return tuple((key, tally.extent) for key, tally in survey.items())


def as_jax_array(x: Any) -> Any:
    """A jaxpr's literals come out of it as Python scalars and NumPy arrays."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def as_index(i: Any) -> Any:
    """Turns a Python int or a symbolic dimension into an operand."""
    if isinstance(i, jax.Array):
        return i
    index = np.int32(i) if isinstance(i, int | np.integer) else jnp.asarray(i, np.int32)
    if maps_explicit_axis() and not jax.sharding.get_abstract_mesh().empty:
        return jax.reshard(index, jax.P())  # JAX can batch only what is typed on the mesh.
    return index


def take_row(array: Any, row: Any, axis: int = 0) -> Any:
    """Indexes an axis, unless it has size 1 and so serves every row."""
    if array.shape[axis] == 1:
        return array.squeeze(axis)
    if array.shape[axis] == 0:  # In the body of an empty loop.
        return jnp.zeros_like(array, shape=array.shape[:axis] + array.shape[axis + 1 :])
    take = functools.partial(lax.dynamic_index_in_dim, axis=axis, keepdims=False)
    if maps_explicit_axis():  # JAX batches it into a gather, whose sharding it cannot infer.
        spec = spec_of(array)
        return on_auto_axes(take, (*spec[:axis], *spec[axis + 1 :]))(array, as_index(row))
    return take(array, as_index(row))


def join(arrays: Sequence[Any], how: Callable[..., Any] = jnp.concatenate, axis: int = 0) -> Any:
    """Joins in groups, since the time to compile one operation outgrows its operands' number."""
    if spec := next(filter(any, map(spec_of, arrays)), None):
        arrays = [reshard(array, spec) for array in arrays]
    if len(arrays) <= _GROUP:
        return how(arrays, axis)
    groups = [how(arrays[i : i + _GROUP], axis) for i in range(0, len(arrays), _GROUP)]
    return join(groups, axis=axis)


def _add(a: Any, b: Any) -> Any:
    """Adds row counts, each of which may have some of the lane axes, outermost first."""
    if isinstance(b, int) and b == 0:
        return a
    if isinstance(a, int) and a == 0:
        return b
    if isinstance(a, jax.Array) and isinstance(b, jax.Array) and a.ndim != b.ndim:
        a, b = sorted((a, b), key=np.ndim)
        a = lax.expand_dims(a, range(a.ndim, b.ndim))
    return a + b
