"""The rules of primitives that only copy elements, and so add nothing to a log-determinant.

Most share one rule: apply the primitive to the elements' indices, and see where each one lands.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._interpreter import gathered
from ..execution.pieces import bounding_box, crop, rearrangement, sliced
from ..execution.run import Run, conform
from ..facts.constants import applied, branch_index, broadcast, cases, constant
from ..facts.precision import is_narrower
from ..graph.graph import Op, Var, is_complex
from ..graph.links import Axes, AxisCopies, BoxCopies, Copies, Link, ids
from ..graph.masks import ALL, LARGE, NONE, Box, Mask
from ..graph.primitives import RETYPING
from ..graph.rule import (
    CUSTOM,
    OR_CUSTOM,
    InverseRule,
    Known,
    Obstacle,
    Part,
    State,
    Step,
    register,
)
from .elementwise import Elementwise
from .scalars import not_onto


class Copying(InverseRule):
    filler = None
    is_formula = True

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return self.is_movement(op, unknown)


def passing(op: Op, pairs: Sequence[tuple[Var, Var, Mask]], reads: Sequence[Part] = ()) -> Step:
    """A step in which elements of results are those of operands, in the same places."""

    def solve(run: Run) -> None:
        for x, y, mask in pairs:
            run.write(x, run.binding(y), mask)

    def measure(run: Run) -> None:
        run.evaluate(op)
        for x, y, mask in pairs if run.mode.per_element else ():
            run.hand_on(y, run.terms(x), mask)

    spends, solves = [(y, mask) for _, y, mask in pairs], [(x, mask) for x, _, mask in pairs]
    return Step([op], spends, solves, solve, measure, reads)


def rearranging(op: Op, mask: Mask, undo: Callable[[Any], Any]) -> Step:
    """A step through an operation of one operand, which `undo` reverses for values and terms."""
    (x,), y = op.ins, op.out

    def solve(run: Run) -> None:
        run.write(x, jax.tree.map(undo, run.carried(y)), mask)

    def measure(run: Run) -> None:
        run.evaluate(op)
        if run.mode.per_element:
            run.hand_on(y, run.apply(op, [run.terms(x)])[0], mask)

    return Step([op], [(y, mask)], [(x, mask)], solve, measure)


class Identity(Copying):
    """Each result is the operand in its place, but for its type or its layout."""

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        for i, (x, y) in enumerate(zip(op.ins, op.outs, strict=False)):
            yield i, i, Axes.aligned(x.shape, y.shape)

    def forward(self, op: Op, known: Known) -> list[Mask]:
        return [known(var) for var in op.ins]

    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return True

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return [conform(x, var) for x, var in zip(args, op.outs, strict=False)]

    def _pairs(self, op: Op, state: State) -> list[tuple[Var, Var, Mask]]:
        both = zip(op.ins, op.outs, strict=False)
        pairs = [(x, y, state.credit(y) - state.known(x)) for x, y in both]
        return list({pair[0]: pair for pair in pairs if pair[2]}.values())  # One for each operand.

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        while pairs := self._pairs(op, state):
            yield passing(op, pairs)


class _Cast(Identity):
    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return jnp.issubdtype(op.out.dtype, jnp.inexact) and not self._obstacle(op)

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        return op.evaluate(args)

    def _obstacle(self, op: Op) -> Obstacle | None:
        (x,), y = op.ins, op.out
        floats = [jnp.issubdtype(var.dtype, jnp.inexact) for var in (x, y)]
        if all(floats):
            # JAX computes many half-precision functions in float32, and casts back.
            returns = jnp.finfo(y.dtype).dtype in op.setting.widest
            if not is_narrower(y.dtype, x.dtype) or x.aval.weak_type or returns:
                return None
        elif not floats[0] and (
            floats[1] or y.dtype.itemsize > x.dtype.itemsize or x.dtype == bool
        ):
            return None if x.dtype == y.dtype else not_onto(op)
        elif not floats[0] and y.dtype.itemsize == x.dtype.itemsize and y.dtype != bool:
            return None
        remedy = f"Leave the cast out, or give the input the type {y.dtype} to begin with."
        return Obstacle(op, True, f"it rounds {x.dtype} to {y.dtype}", remedy)

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        if is_complex(op.ins[0]) != is_complex(op.out):
            yield Obstacle(op, False, "it casts between real and complex numbers")
        elif obstacle := self._obstacle(op):
            yield obstacle
        else:
            yield from super().backward(op, state)


class _Select(Copying, Elementwise):
    def _shows(self, op: Op, known: Known) -> list[Mask] | None:
        """For each choice, the elements of the result that it gives, if the predicate is known."""
        which, *choices = op.ins
        table = cases(which)
        if table is None or (table.key is not None and known(table.key) is not ALL):
            table = branch_index(which, len(choices)) if known(which) is ALL else None
        if table is None:
            return None
        if op.memo.get("key", op) is not table.key:
            shows = [Mask.of(table.table == i, table.key, table.at) for i in range(len(choices))]
            op.memo.update(key=table.key, shows=shows)
        return op.memo["shows"]

    def forward(self, op: Op, known: Known) -> list[Mask]:
        if not known(op.ins[0]) or (shows := self._shows(op, known)) is None:
            return super().forward(op, known)
        parts = (shown & known(var) for shown, var in zip(shows, op.ins[1:], strict=True))
        return [functools.reduce(Mask.__or__, parts) & known(op.ins[0])]

    def needs(self, op: Op, wanted: Sequence[Mask], known: Known) -> list[Mask]:
        which, *choices = super().needs(op, wanted, known)
        shows = self._shows(op, known) or [ALL] * len(choices)
        triples = zip(op.ins[1:], choices, shows, strict=True)
        return [which, *(need & shown if var.live else need for var, need, shown in triples)]

    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not unknown[0]

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        if (shows := self._shows(op, state.known)) is None:
            reason = "its predicate depends on the value that is being solved for"
            by_row = "If each row takes a branch of its own, invert one row, with `event_ndims`"
            yield Obstacle(op, False, reason, by_row + OR_CUSTOM if op.out.shape[1:] else CUSTOM)
            return
        for shown, var in zip(shows, op.ins[1:], strict=True):
            if mask := (state.credit(op.out) & shown) - state.known(var):
                yield passing(op, [(var, op.out, mask)], [(shown.key, ALL)] if shown.key else [])


def _reshape(x: np.ndarray, new_sizes: Any, dimensions: Any, **_: Any) -> np.ndarray:
    return (x if dimensions is None else x.transpose(dimensions)).reshape(new_sizes)


def _slice(x: np.ndarray, start_indices: Any, limit_indices: Any, strides: Any) -> np.ndarray:
    return x[tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))]


# JAX could apply these to the indices too, but would compile each.
_IN_NUMPY: dict[str, Callable[..., Any]] = {
    "reshape": _reshape,
    "slice": _slice,
    "broadcast_in_dim": broadcast,
    "squeeze": lambda x, dimensions: x.squeeze(dimensions),
    "transpose": lambda x, permutation: x.transpose(permutation),
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "split": lambda x, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "unstack": lambda x, axis: list(np.moveaxis(x, axis, 0)),
}

# Which operands are indices.
_INDICES = {
    "gather": slice(1, 2),
    "scatter": slice(1, 2),
    "dynamic_slice": slice(1, None),
    "dynamic_update_slice": slice(2, None),
}


def _boxes(op: Op, i: int, j: int) -> tuple[Box, Box] | None:
    """If operand `i` reaches result `j` as one box of elements: that box, in each array."""
    params = op.params
    read, written = ([*map(range, var.shape)] for var in (op.ins[i], op.outs[j]))
    if op.name == "slice":
        strides = params["strides"] or [1] * len(read)
        read = [*map(range, params["start_indices"], params["limit_indices"], strides)]
    elif op.name == "rev":
        read = [r[::-1] if axis in params["dimensions"] else r for axis, r in enumerate(read)]
    elif op.name == "split":
        axis = params["axis"]
        read[axis] = read[axis][sum(params["sizes"][:j]) :][: params["sizes"][j]]
    elif op.name == "concatenate":
        axis = params["dimension"]
        if "offsets" not in op.memo:
            op.memo["offsets"] = np.cumsum([0, *(var.shape[axis] for var in op.ins)]).tolist()
        written[axis] = range(*op.memo["offsets"][i : i + 2])
    else:
        return None
    return tuple(read), tuple(written)


def _groups(op: Op) -> list[tuple[list[int], list[int]]] | None:
    """If it only regroups, reorders or adds axes: the pairs of axes that hold the same elements."""
    source, target = op.ins[0].shape, op.out.shape
    if op.name == "transpose":
        return [([old], [new]) for new, old in enumerate(op.params["permutation"])]
    if op.name == "broadcast_in_dim":
        pairs = enumerate(op.params["broadcast_dimensions"])
        return [([old], [int(new)]) for old, new in pairs if source[old] > 1]
    if op.name not in ("reshape", "squeeze") or (op.name == "reshape" and op.params["dimensions"]):
        return None
    starts = [[math.prod(shape[:i]) for i in range(len(shape))] for shape in (source, target)]
    groups = {start: ([], []) for start in set(starts[0]) & set(starts[1])}  # type: ignore[var-annotated]
    for side, shape in enumerate((source, target)):
        for axis, start in enumerate(starts[side]):
            if shape[axis] > 1:
                groups[max(cut for cut in groups if cut <= start)][side].append(axis)
    return list(groups.values())


class _Movement(Copying):
    def _indices(self, op: Op) -> range:
        return range(len(op.ins))[_INDICES.get(op.name, slice(0))]

    def _is_static(self, op: Op) -> bool:
        return all(constant(op.ins[i]) is not None for i in self._indices(op))

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        if not self._is_static(op):
            yield from super().link(op)
            return
        data = [i for i in range(len(op.ins)) if i not in self._indices(op)]
        starts = dict(zip(data, np.cumsum([0, *(op.ins[i].size for i in data)]), strict=False))
        keep: Any = functools.cache if sum(v.size for v in op.outs) <= LARGE else lambda f: f
        landed = keep(lambda: self._land(op, starts))

        @keep
        def find(i: int, j: int) -> np.ndarray:
            index = landed()[j] - np.int32(starts[i])
            if len(data) == 1:
                return index
            return np.where((index >= 0) & (index < op.ins[i].size), index, -1)

        total = len(data) == 1 and op.name != "gather"
        for i, operand in enumerate(op.ins):
            for j, result in enumerate(op.outs):
                facts = operand.shape, result.shape, functools.partial(find, i, j), total
                if i not in starts:
                    yield i, j, Axes.dense(operand.shape, result.shape)
                elif operand.size and result.size and (boxes := _boxes(op, i, j)):
                    yield i, j, BoxCopies(*facts, *boxes)
                elif operand.size and result.size and (groups := _groups(op)) is not None:
                    yield i, j, AxisCopies(*facts, groups)
                else:
                    yield i, j, Copies(*facts)

    def _land(self, op: Op, starts: dict[int, int]) -> list[np.ndarray]:
        args = [
            ids(v.shape, starts[i]) if i in starts else constant(v) for i, v in enumerate(op.ins)
        ]
        if op.name in _IN_NUMPY:
            outs = _IN_NUMPY[op.name](*args, **op.params)
            return list(map(np.asarray, outs if isinstance(outs, list) else [outs]))
        changes = {"fill_value": -1} if op.name == "gather" else {}
        return list(map(np.asarray, applied(op, args, **changes)))

    def forward(self, op: Op, known: Known) -> list[Mask]:
        if not any(map(known, op.ins)):
            return [NONE] * len(op.outs)
        return super().forward(op, known)

    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not any(unknown[i] for i in self._indices(op))

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        writes = op.name in ("dynamic_update_slice", "scatter") and not self._is_static(op)
        return [jnp.where(*_written(op, args), args[0])] if writes else op.evaluate(args)

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        if not self._is_static(op):
            reason = "its indices are traced, and it is not a permutation of known indices"
            if any(state.known(op.ins[i]) is not ALL for i in self._indices(op)):
                reason = "its indices depend on the value that is being solved for"
            yield Obstacle(op, False, reason, "Build the indices with NumPy" + OR_CUSTOM)
            return
        for i, j, link in self.links(op):
            x, y = op.ins[i], op.outs[j]
            if not isinstance(link, Copies) or not state.credit(y) or state.known(x) is ALL:
                continue
            if step := _whole(op, state) or _partial(op, x, y, link, state):
                yield step


def _written(op: Op, args: Sequence[Any]) -> tuple[Any, Any]:
    """Where the updates land, and their values there, found by a gather.

    XLA's CPU backend miscompiles the probes of a Jacobian otherwise: it writes a window in place
    while it still reads the update from the same array.
    """
    is_window = op.name == "dynamic_update_slice"
    updates = args[1 if is_window else 2]
    empty, numbers = np.full(op.out.shape, -1, np.int32), ids(jnp.shape(updates))
    if is_window:
        places = lax.dynamic_update_slice(empty, numbers, args[2:])
    else:
        numbering, mode = op.params["dimension_numbers"], op.params["mode"]
        places = lax.scatter(empty, gathered(args[1]), numbers, numbering, mode=mode)
    values = jnp.take(jnp.ravel(gathered(updates)), places, mode="clip")
    return places >= 0, conform(values, op.out)


def _undo_whole(op: Op) -> Callable[[Any], Any] | None:
    x, params = op.ins[0], op.params
    if op.name == "transpose":
        return lambda y: lax.transpose(y, np.argsort(params["permutation"]).tolist())
    if op.name == "rev":
        return lambda y: lax.rev(y, params["dimensions"])
    in_order = op.name in ("squeeze", "broadcast_in_dim", "reshape") and (
        op.name != "reshape" or params["dimensions"] is None
    )
    if not in_order or x.size != op.out.size:
        return None
    sharding = x.aval.sharding if x.aval.sharding.mesh.explicit_axes else None
    return lambda y: lax.reshape(y, x.shape, out_sharding=sharding)


def _whole(op: Op, state: State) -> Step | None:
    """Undoes a reshape or the like of a whole array, which needs no array of indices."""
    x, y, undo = op.ins[0], op.out, _undo_whole(op)
    if undo is None or state.credit(y) is not ALL or state.known(x):
        return None
    return rearranging(op, ALL, undo)


def _partial(op: Op, x: Var, y: Var, link: Copies, state: State) -> Step | None:
    """Copies the credited elements of `y` back to the unknown ones of `x` that they came from."""
    available = state.credit(y) - link.push(state.known(x))
    if isinstance(link, BoxCopies):
        if not (solved := link.pull(available)):
            return None
        spent, box = available - link.push(NONE), bounding_box(solved.bits(x.shape))
        undo: Callable[[Any], Any] = functools.partial(sliced, picks=link.landing(box))
    else:
        solved, chosen = link.originals(available)
        if not solved:
            return None
        # Of several copies, one is spent.
        used = np.zeros(y.size + 1, bool)
        used[chosen] = True
        spent, box = available & Mask.where(used[:-1].reshape(y.shape)), bounding_box(chosen >= 0)
        undo = rearrangement(y.shape, crop(chosen, box))

    def solve(run: Run) -> None:
        run.write(x, jax.tree.map(undo, run.binding(y)), solved, box)

    def measure(run: Run) -> None:
        run.evaluate(op)
        if run.mode.per_element:
            run.hand_on(y, rearrangement(x.shape, link.index)(run.terms(x)), spent)

    return Step([op], [(y, spent)], [(x, solved)], solve, measure)


class _ScatterAdd(Copying):
    """A scatter whose indices are traced or repeat. The lowering turns any other into a sum.

    If it adds into known values, it may still be a permutation.
    """

    def is_affine(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return not unknown[1]

    def linear(self, op: Op, args: Sequence[Any]) -> Sequence[Any]:
        if op.ins[1].size != op.ins[1].shape[-1]:  # With several indices, updates may collide.
            return op.evaluate(args)
        updates = jnp.where(*_written(op, args), 0)
        return [args[0] + updates if op.name == "scatter-add" else args[0] - updates]

    def is_movement(self, op: Op, unknown: Sequence[Mask]) -> bool:
        return op.name == "scatter-add" and not (
            unknown[0] or unknown[1] or constant(op.ins[1]) is not None
        )


register(Identity(), " ".join([*RETYPING, "identity copy name stop_gradient optimization_barrier"]))
register(Identity(), "stage relayout with_memory_space_constraint mesh_cast")
register(_Cast(), "convert_element_type")
register(_Select(), "select_n")
register(_Movement(), " ".join([*_IN_NUMPY, *_INDICES, "pad tile"]))
register(_ScatterAdd(), "scatter-add scatter-sub")
