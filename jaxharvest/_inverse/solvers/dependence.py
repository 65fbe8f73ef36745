"""Finds which elements of a span depend on which unknowns, by pushing *marks* through it.

Each unknown gets a mark, and each element of a result gets the largest mark of the elements that it
depends on. Integer marks show which unknown that is. Boolean marks show whether any is still
unsolved. They stop at a factor of zero, which may come from a traced boolean mask.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import Jaxpr
from ..._program import bodies_of
from ..facts.bounds import bounds, is_real
from ..facts.constants import fixed
from ..facts.intervals import array_module
from ..graph.graph import Graph, Op, Var
from ..graph.links import Axes, Copies, Link, ids
from ..graph.masks import ALL, Mask, compress, ranked
from ..graph.rule import rule_of
from ..lowering.normalise import inputs_like, normalise

Marks = dict[Var, Any]
# The elements of a known variable that may be nonzero, or None if any may.
Support = Callable[[Var], Any]


def follow(
    ops: Sequence[Op], marks: Marks, within: Mapping[Var, Mask] = {}, support: Support | None = None
) -> Marks:
    """Adds the marks of the operations' results. Only the elements `within` keep theirs."""
    for op in ops:
        if any(var in marks for var in op.ins):
            for var, mark in zip(op.outs, _results(op, marks, support), strict=True):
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


def count_levels(waiting: Callable[[np.ndarray], Any], unsolved: np.ndarray) -> np.ndarray | None:
    """The length of the longest chain of dependence that ends in each element. None for a cycle.

    `waiting` takes the unsolved elements to those that depend on one of them.
    """
    levels = np.zeros((), np.int32)
    while (still := np.asarray(waiting(unsolved))).any():
        if (still == unsolved).all():
            return None
        unsolved, levels = still, levels + still
    return levels


def _largest(marks: Sequence[Any]) -> Any:
    marks = [mark for mark in marks if mark is not None]
    return functools.reduce(array_module(*marks).maximum, marks) if marks else None


def _results(op: Op, marks: Marks, support: Support | None) -> list[Any]:
    own = [ranked(marks[var], len(var.shape)) if var in marks else None for var in op.ins]
    if op.name in _FINER and (found := _FINER[op.name](op, own, support)) is not None:
        return found
    reaching: list[list[Any]] = [[] for _ in op.outs]
    for i, j, link in rule_of(op).links(op):
        if own[i] is not None:
            reaching[j].append(_along(link, own[i]))
    return list(map(_largest, reaching))


def _along(link: Link, mark: Any) -> Any:
    xp = array_module(mark)
    if isinstance(link, Copies):
        flat = xp.broadcast_to(mark, link.source).ravel()
        if (link.index < 0).any():
            flat = xp.concatenate([flat, xp.zeros(1, flat.dtype)])
        moved = flat[link.index]
        return compress(np.asarray(moved)) if xp is np else moved
    mixed = tuple(i for i, axis in enumerate(link.kept) if axis is None)
    places = [axis for axis in link.kept if axis is not None]
    kept = xp.asarray(mark.max(mixed, initial=mark.dtype.type(0))).transpose(np.argsort(places))
    return xp.expand_dims(kept, tuple(set(range(len(link.target))) - set(places)))


# Operations whose links would pass marks on to too many elements


def _product(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
    if support is None:
        return None
    factors = [
        None if mark is None else support(var)
        for mark, var in zip(marks, op.ins[::-1], strict=True)
    ]
    return [_largest([m if s is None else m & s for m, s in zip(marks, factors, strict=True)])]


def _bilinear(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
    """Counts the marked elements that meet a nonzero coefficient."""
    i = int(marks[0] is None)
    nonzero = support(op.ins[1 - i]) if support and marks[1 - i] is None else None
    if nonzero is None:
        return None
    operands = [marks[i], ranked(nonzero, len(op.ins[1 - i].shape))][:: 1 - 2 * i]
    xp, operands = array_module(*operands), [x.astype(np.float32) for x in operands]
    if op.name == "dot_general":
        (left, right), out = rule_of(op).axes(op)  # type: ignore[attr-defined]
        return [xp.einsum(operands[0], left, operands[1], right, out, optimize=True) > 0]
    full = [jnp.broadcast_to(x, var.shape) for x, var in zip(operands, op.ins, strict=True)]
    counts = op.apply(*full, **{**op.params, "preferred_element_type": None})[0]
    return [xp.asarray(counts) > 0.5]


def _select(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
    if (which := fixed(op.ins[0])) is None:
        return None
    return [_largest([None if m is None else m * (which == i) for i, m in enumerate(marks[1:])])]


def _running(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
    (mark,), axis = marks, op.params["axis"]
    if array_module(mark) is jnp:
        return [lax.cummax(mark.astype(np.int32), axis, op.params["reverse"]).astype(mark.dtype)]
    flips = axis if op.params["reverse"] else ()
    return [np.flip(np.maximum.accumulate(np.flip(mark, flips), axis), flips)]


def _gather(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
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
    return [_largest([_along(k, m) for k, m in zip(links, marks, strict=True) if m is not None])]


def _body(op: Op, jaxpr: Jaxpr) -> Graph:
    if follow not in op.memo:
        inputs = inputs_like(jaxpr, op.ins)
        for var in inputs:
            var.live, var.outer, var.is_copy = True, None, False
        op.memo[follow] = normalise(jaxpr, inputs, op.setting, op)
    return op.memo[follow]


def _scan(op: Op, marks: list[Any], support: Support | None) -> list[Any] | None:
    """`jnp.searchsorted` is a scan. The carries' marks grow until they hold for every step."""
    (loop,) = bodies_of(op.origin.eqn)
    body, consts, carried = _body(op, loop.jaxpr), loop.carry.start, len(loop.carry)
    xp, dtype = array_module(*marks), next(mark.dtype for mark in marks if mark is not None)
    own = [xp.zeros((), dtype) if mark is None else mark for mark in marks]
    rows = [
        ranked(m, len(v.shape)).max(0)
        for m, v in list(zip(own, op.ins, strict=True))[consts + carried :]
    ]

    def step(carry: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        given = dict(zip(body.inputs, map(xp.asarray, [*own[:consts], *carry, *rows]), strict=True))
        outs = list(map(follow(body.ops, given).get, body.outputs))
        return list(map(_largest, zip(carry, outs, strict=False))), outs[carried:]

    def grows(pair: Any) -> Any:
        return xp.asarray([(old != new).any() for old, new in zip(*pair, strict=True)]).any()

    first = [
        xp.broadcast_to(m, v.shape) for m, v in zip(own[consts:], op.outs[:carried], strict=False)
    ]
    pair = (first, step(first)[0])
    if xp is jnp:
        pair = lax.while_loop(grows, lambda pair: (pair[1], step(pair[1])[0]), pair)
    while xp is np and grows(pair):
        pair = (pair[1], step(pair[1])[0])
    return [*pair[1], *step(pair[1])[1]]


_FINER: dict[str, Callable[[Op, list[Any], Support | None], list[Any] | None]] = {
    "mul": _product,
    "dot_general": _bilinear,
    "conv_general_dilated": _bilinear,
    "select_n": _select,
    "gather": _gather,
    "scan": _scan,
    **dict.fromkeys(["cumsum", "cumprod", "cumlogsumexp", "cummax", "cummin"], _running),
}


# Zeros


class Zeros:
    """Finds where known variables may be nonzero, from constants and from traced booleans.

    A traced float is never looked at, since its zeros have gradients.

    Attributes:
        masks: The traced boolean variables that this needs the values of.
        known: Whether a variable that depends on the input has been solved for.
    """

    _DEPTH = 12

    def __init__(
        self, masks: dict[Var, Any] | None = None, known: Callable[[Var], bool] = lambda var: False
    ) -> None:
        self.masks, self.known = masks or {}, known

    def __call__(self, var: Var, depth: int = _DEPTH) -> Any:
        if not is_real(var):
            return None
        if (value := fixed(var)) is not None:
            return value != 0
        zero = bounds(var).zero
        traced = self._traced(var, depth) if depth and self._is_visible(var) else None
        if traced is None:
            return np.asarray(~zero) if zero.any() else None
        return traced & ~zero

    def _is_visible(self, var: Var) -> bool:
        return not var.live or self.known(var)

    def _traced(self, var: Var, depth: int) -> Any:
        if var.dtype == bool:
            return self.masks.setdefault(var, np.ones((), bool))
        if (op := var.producer) is None:
            return None
        inner = functools.partial(self, depth=depth - 1)
        if op.name == "select_n" and op.ins[0].dtype == bool and self._is_visible(op.ins[0]):
            no, yes = map(inner, op.ins[1:])
            if no is None and yes is None:
                return None
            which = self(op.ins[0])  # It must be exact, however deep it lies.
            choices = [np.True_ if own is None else own for own in (yes, no)]
            return array_module(which, *choices).where(which, *choices)
        if op.name in ("mul", "div"):
            factors = [s for s in map(inner, op.ins[: 1 + (op.name == "mul")]) if s is not None]
            return functools.reduce(lambda a, b: a & b, factors) if factors else None
        links = [link for _, j, link in rule_of(op).links(op) if op.outs[j] is var]
        copies = len(op.ins) == len(links) == 1 and (
            op.name in ("neg", "abs", "convert_element_type") or rule_of(op).is_movement(op, [ALL])
        )
        source = inner(op.ins[0]) if copies else None
        return None if source is None else _along(links[0], ranked(source, len(op.ins[0].shape)))
