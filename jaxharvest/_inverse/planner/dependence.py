"""Finds which elements of a span depend on which unknowns, by pushing *marks* through it.

Each unknown gets a mark, and each element of a result gets the largest mark of the elements that it
depends on. Integer marks show which unknown that is. Boolean marks show whether any is still
unsolved. Marks stop at a factor of zero, which `facts/zeros.py` finds.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._program import scan_operands
from ..facts.constants import evaluating, fixed
from ..facts.intervals import array_module
from ..facts.zeros import VANISHING, Reach, Zeros
from ..graph.graph import Op, Var
from ..graph.links import Axes, along, ids
from ..graph.masks import ALL, Mask, compress, ranked
from ..graph.rule import rule_of
from ..lowering.normalise import body_of_scan

Marks = dict[Var, Any]
# After this many levels, the rest are guessed, and the guess is verified.
_PATIENCE = 8
# With no more unknowns than this, one pass finds what each depends on.
_SMALL = 128
# Integer marks pass a product's zeros if that takes no more terms, or passes, than this.
_MAX_TERMS, _MAX_PASSES = 2**25, 1024


def follow(
    ops: Sequence[Op], marks: Marks, within: Mapping[Var, Mask] = {}, zeros: Zeros | None = None
) -> Marks:
    """Adds the marks of the operations' results. Only the elements `within` keep theirs."""
    for op in ops:
        if any(var in marks for var in op.ins):
            for var, mark in zip(op.outs, _results(op, marks, zeros), strict=True):
                if mark is not None:
                    marks[var] = only(mark, within.get(var, ALL).possibly)
    return marks


def only(mark: Any, mask: Mask) -> Any:
    return mark if mask is ALL else mark * mask.table[..., 0]


def numbered(var: Var, mask: Mask) -> list[np.ndarray]:
    """Marks that count the elements upwards and downwards. Together they tell one from several."""
    return [only(n, mask.possibly) for n in (ids(var.shape, 1), var.size - ids(var.shape))]


def owners(up: Any, down: Any, x: Var, y: Var) -> np.ndarray | None:
    """For each element of `y`, the one of `x` that it depends on, or -1. None if it has several."""
    if ((up > 0) & (up + down != x.size + 1)).any():
        return None
    return np.broadcast_to(up - 1, y.shape)


def count_levels(
    waiting: Callable[[np.ndarray], Any], unsolved: np.ndarray, guesses: bool = False
) -> np.ndarray | None:
    """The length of the longest chain of dependence that ends in each element. None for a cycle.

    `waiting` takes the unsolved elements to those that depend on one of them. If it also takes
    integer marks, `guesses` saves a pass for each level.
    """
    levels, columns = np.zeros((), np.int32), unsolved
    for level in itertools.count():
        if not (still := np.asarray(waiting(unsolved))).any():
            break
        if (still == unsolved).all():
            return None
        unsolved, levels = still, levels + still
        if guesses and level == _PATIENCE:
            spread = np.broadcast_arrays(columns, levels)[0]
            if (found := _in_order(waiting, spread)) is not None:
                return found
    return levels


def _in_order(waiting: Callable[[np.ndarray], Any], columns: np.ndarray) -> np.ndarray | None:
    """The levels, if each element's longest chain is through the last, or the first, it reads."""
    for places in (ids(columns.shape), ids(columns.shape)[(slice(None, None, -1),) * columns.ndim]):
        last = np.asarray(waiting((places + 1) * columns)) - 1
        if np.broadcast(last, places).shape != places.shape or (last >= places).any():
            continue
        parents = np.full(places.size + 1, -1)  # The spare place at the end is its own parent.
        parents[places] = last
        chains = (parents >= 0).astype(np.int32)
        while (parents >= 0).any():
            chains, parents = chains + chains[parents], parents[parents]
        levels = chains[places]
        if (np.asarray(waiting((levels + 1) * columns)) <= levels).all():
            return compress(levels)
    return None


class Levels(NamedTuple):
    """An element's level is the number of sweeps that it must wait for.

    Attributes:
        waiting: Takes the marks of the `columns` to the largest that each of them depends on.
        zeros: What was found with every traced mask on.
        fixed: The levels, unless they depend on traced masks.
    """

    waiting: Callable[[Any, Zeros], Any]
    columns: np.ndarray
    zeros: Zeros
    fixed: np.ndarray | None

    @staticmethod
    def of(
        waiting: Callable[[Any, Zeros], Any],
        columns: np.ndarray,
        known: Callable[[Var], bool],
        reaches: Sequence[Reach],
    ) -> "Levels | None":
        """None if an element waits for itself, even with traced masks all on or all off."""

        def count(zeros: Zeros) -> np.ndarray | None:
            with evaluating():
                return count_levels(lambda marks: waiting(marks, zeros), columns, guesses=True)

        for reach in reaches:
            found = count(zeros := Zeros(None, known, reach))
            if found is not None:
                return Levels(waiting, columns, zeros, None if zeros.masks else found)
            if zeros.masks and count(Zeros(None, known, reach, guess=False)) is not None:
                return Levels(waiting, columns, zeros, None)
        return None

    def find(self, shape: Sequence[int], masks: Sequence[Any]) -> tuple[Any, Any, Zeros]:
        """For these values of the masks: the levels, whether there is no cycle, and the zeros."""
        if self.fixed is not None:
            return self.fixed, True, self.zeros
        zeros, size = self.zeros.with_masks(masks), math.prod(shape)

        def waiting(unsolved: Any) -> Any:
            return jnp.broadcast_to(self.waiting(unsolved.reshape(shape), zeros), shape).ravel()

        start = jnp.broadcast_to(self.columns, shape).ravel()
        first = waiting(start)  # This fills the caches of `zeros`, outside of any loop.
        if size <= _SMALL:
            table = jax.vmap(waiting)(jnp.eye(size, dtype=bool))
            waiting = lambda unsolved: (table & unsolved[:, None]).any(0)  # noqa: E731

        def step(state: Any) -> Any:
            _, unsolved, levels = state
            return unsolved, waiting(unsolved), levels + unsolved

        state = (_jax.vary(start, _jax.varying(first)), first, jnp.zeros_like(first, np.int32))
        _, stuck, levels = lax.while_loop(lambda s: (s[0] != s[1]).any(), step, state)
        return levels.reshape(shape), ~stuck.any(), zeros


def _largest(marks: Sequence[Any]) -> Any:
    marks = [mark for mark in marks if mark is not None]
    return functools.reduce(array_module(*marks).maximum, marks) if marks else None


def _results(op: Op, marks: Marks, zeros: Zeros | None) -> list[Any]:
    own = [ranked(marks[var], len(var.shape)) if var in marks else None for var in op.ins]
    if op.name in _FINER and (found := _FINER[op.name](op, own, zeros)) is not None:
        return found
    reaching: list[list[Any]] = [[] for _ in op.outs]
    for i, j, link in rule_of(op).links(op):
        if own[i] is not None:
            reaching[j].append(along(link, own[i]))
    return list(map(_largest, reaching))


# Operations whose links would pass marks on to too many elements


def _product(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    if zeros is None:
        return None
    factors = [None if mark is None else zeros.factor(op, 1 - i) for i, mark in enumerate(marks)]
    return [_largest([m if s is None else m * s for m, s in zip(marks, factors, strict=True)])]


def _bilinear(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    """The marks of each operand pass where they meet a nonzero element of the other."""
    reaching = []
    for i, _, link in rule_of(op).links(op):
        if marks[i] is not None:
            nonzero = zeros.factor(op, 1 - i) if zeros else None
            met = None if nonzero is None else _meeting(op, i, marks[i], nonzero)
            reaching.append(along(link, marks[i]) if met is None else met)
    return [_largest(reaching)]


def _meeting(op: Op, i: int, marks: Any, nonzero: Any) -> Any:
    operands = [marks, ranked(nonzero, len(op.ins[1 - i].shape))][:: 1 - 2 * i]
    xp = array_module(*operands)
    if op.name == "dot_general":
        axes, out = rule_of(op).axes(op)  # type: ignore[attr-defined]
        if marks.dtype == bool:
            left, right = (x.astype(np.float32) for x in operands)
            return xp.einsum(left, axes[0], right, axes[1], out, optimize=True) > 0
        every = set(out).union(*axes)
        left, right = (
            xp.expand_dims(x.transpose(np.argsort(own)), tuple(every - set(own)))
            for x, own in zip(operands, axes, strict=True)
        )
        if math.prod(np.broadcast_shapes(left.shape, right.shape)) <= _MAX_TERMS:
            return (left * right).max(tuple(every - set(out)), initial=0)
    elif marks.dtype == bool:
        pairs = zip(operands, op.ins, strict=True)
        full = [jnp.broadcast_to(x.astype(np.float32), var.shape) for x, var in pairs]
        return xp.asarray(op.apply(*full, **{**op.params, "preferred_element_type": None})[0]) > 0.5
    if xp is jnp or len(values := np.unique(marks)) > _MAX_PASSES:
        return None
    return _largest([value * _meeting(op, i, marks == value, nonzero) for value in values])


def _select(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    which = fixed(op.ins[0])
    if zeros and zeros.reach > Reach.KNOWN and _may_mask_scores(op):
        which = zeros.predicate(op.ins[0])
    if which is None:
        return None
    return [_largest([None if m is None else m * (which == i) for i, m in enumerate(marks[1:])])]


def _may_mask_scores(op: Op) -> bool:
    """Other traced selections are likely dropout, which is better refused than found invalid."""
    is_square = len(op.out.shape) > 1 and op.out.shape[-1] == op.out.shape[-2]
    fills = [fill for var in op.ins[1:] if (fill := fixed(var)) is not None]
    return any(is_square or (fill < 0).all() for fill in fills)


def _ignoring(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    if zeros is None or (ignored := zeros.ignored(op)) is None:
        return None
    return [along(rule_of(op).links(op)[0][2], marks[0] * ~ignored)]


def _running(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    (mark,), axis = marks, op.params["axis"]
    if array_module(mark) is jnp:
        return [lax.cummax(mark.astype(np.int32), axis, op.params["reverse"]).astype(mark.dtype)]
    flips = axis if op.params["reverse"] else ()
    return [np.flip(np.maximum.accumulate(np.flip(mark, flips), axis), flips)]


def _gather(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    """With indices that are not constant, each slice still draws only on its own, in its batch."""
    (operand, indices), numbers = op.ins, op.params["dimension_numbers"]
    if fixed(indices) is not None:
        return None
    batch = [axis for axis in range(len(op.out.shape)) if axis not in numbers.offset_dims]
    paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    kept = {axis: batch[other] for axis, other in paired}
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    sliced = [axis for axis in range(len(operand.shape)) if axis not in dropped]
    for axis, place in zip(sliced, numbers.offset_dims, strict=True):
        if operand.shape[axis] == op.out.shape[place]:
            kept[axis] = place
    links = [
        Axes(operand.shape, op.out.shape, [kept.get(axis) for axis in range(len(operand.shape))]),
        Axes(indices.shape, op.out.shape, [*batch, None]),
    ]
    return [_largest([along(k, m) for k, m in zip(links, marks, strict=True) if m is not None])]


def _scan(op: Op, marks: list[Any], zeros: Zeros | None) -> list[Any] | None:
    """The carries' marks grow until they hold for every step."""
    body, (consts, initial, xs) = body_of_scan(op), scan_operands(op.params, marks)
    inner = zeros and zeros.inside(op, body)
    xp, dtype = array_module(*marks), next(mark.dtype for mark in marks if mark is not None)
    rows = [None if mark is None else mark.max(0) for mark in xs]

    def step(carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        pairs = zip(body.inputs, [*consts, *carry, *rows], strict=True)
        given = {var: xp.asarray(mark) for var, mark in pairs if mark is not None}
        outs = list(map(follow(body.ops, given, {}, inner).get, body.outputs))
        return list(map(_largest, zip(carry, outs, strict=False))), outs[len(carry) :]

    def grows(pair: Any) -> Any:
        return xp.asarray([(old != new).any() for old, new in zip(*pair, strict=True)]).any()

    first = [xp.zeros((), dtype) if mark is None else mark for mark in initial]
    if xp is jnp:
        first = [jnp.broadcast_to(m, var.shape) for m, var in zip(first, op.outs, strict=False)]
    pair = (first, step(first)[0])
    if xp is jnp:
        pair = lax.while_loop(grows, lambda pair: (pair[1], step(pair[1])[0]), pair)
    while xp is np and grows(pair):
        pair = (pair[1], step(pair[1])[0])
    return [*pair[1], *step(pair[1])[1]]


_FINER: dict[str, Callable[[Op, list[Any], Zeros | None], list[Any] | None]] = {
    "mul": _product,
    "dot_general": _bilinear,
    "conv_general_dilated": _bilinear,
    "select_n": _select,
    "gather": _gather,
    "scan": _scan,
    **dict.fromkeys(["reduce_max", *VANISHING], _ignoring),
    **dict.fromkeys(["cumsum", "cumprod", "cumlogsumexp", "cummax", "cummin"], _running),
}
