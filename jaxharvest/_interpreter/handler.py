"""A handler gives meaning to some equations. A frame holds its channels while a body runs."""

import dataclasses
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .._jax import Aval, Params, vary
from .channels import Cursor, Extents, Inputs, Outputs, as_index, as_jax_array, join, take_row
from .claims import Claim, Key, Lane, Need, Operands, Survey, Tally


class SharedCells(NamedTuple):
    """How a handler keeps one cell for all the lanes of a map, instead of one for each.

    Attributes:
        on_devices: Whether a claim's results differ between the devices of a `shard_map`, whatever
            its operands. It raises if the cell would.
        refuse_lanes: Raises for a cell that has come to vary over a `vmap`. A handler that refuses
            all claims under `vmap` needs none.
        is_counter: Whether a key's cell may vary all the same. Its claims then get their lanes'
            indices, and the largest count leaves the map.
    """

    on_devices: Callable[["Frame", Claim, Operands], bool]
    refuse_lanes: Callable[[Tally], NoReturn] | None = None
    is_counter: Callable[[Key], bool] = lambda key: False


class Policy(NamedTuple):
    """How the interpreter treats a handler at custom derivatives, maps and `jit`.

    Attributes:
        stateless: Whether it uses no channel. It then enters derivative rules as it does bodies.
        sieve: A handler that claims all that this one does, and is shared with others. Outside
            `jit`, a call in which the sieve claims nothing keeps JAX's C++ dispatch.
        enters_jax_functions: Whether it looks into JAX's own functions with custom rules (`relu`).
        spares_backward: Whether a stateless handler stays out of `custom_vjp`'s backward rules.
        in_rules: What handles a custom rule in its place, under a derivative from outside.
        consts_in_rules: Whether its only channel is constants, with which it handles custom rules
            itself. A rule has no derivative in those that `alters` accepts.
        in_replay: What silences code that runs a second time, only for this handler's channels.
        alters: Whether the claims of a key with this constant change what the program computes.
        advice_on_rules: The cure for a derivative of such a claim in a function with a custom rule.
        shared_cells: None if each lane has cells of its own.
    """

    stateless: bool = True
    sieve: "Handler | None" = None
    enters_jax_functions: bool = False
    spares_backward: bool = False
    in_rules: "Handler | None" = None
    consts_in_rules: bool = False
    in_replay: "Handler | None" = None
    alters: Callable[[Any], bool] = lambda const: False
    advice_on_rules: str = ""
    shared_cells: SharedCells | None = None

    def is_counter(self, key: Key) -> bool:
        return self.shared_cells is not None and self.shared_cells.is_counter(key)


@dataclasses.dataclass(frozen=True)
class Handler:
    """Gives meaning to some equations.

    A handler is a cache key, so it is hashable and holds no arrays: those travel through the
    channels of a `Frame`.
    """

    policy = Policy()

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        """Recognises an equation of this handler."""
        raise NotImplementedError

    def apply(
        self, frame: "Frame", claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        """Runs a claimed equation, and returns a value for each of its results."""
        raise NotImplementedError

    def need(self, const: Any) -> Need | None:
        """Which executions of the key with this constant must run if the results are unused.

        None if none must. A key with a log needs them all, and one that needs fewer has a cursor.
        """
        return ()


class Context(NamedTuple):
    """What a body is traced for, besides the types of its inputs."""

    handler: Handler
    lanes: tuple[Lane, ...] = ()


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
        if single or (len(pieces) == 1 and pieces[0][1]):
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
        for key in [k for k in cells if not any(use.writes for use in survey[k].uses)]:
            consts[key] = cells.pop(key)
        has_indices = cursors or any(map(self.handler.policy.is_counter, survey))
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
