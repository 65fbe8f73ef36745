"""Finds an axis along which the parts of a program are independent, and runs one of those parts.

N values that each choose among K cases have K ** N cases together, but K each. JAX does not record
which axis a `vmap` or a broadcast made, so this finds one that every operation keeps apart. One
*lane* is then the same program, with that axis of size 1.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Literal

from ... import _jax
from ..._interpreter import chosen, is_inexact
from ..._program import (
    Call,
    Cond,
    CustomCall,
    Environment,
    Scan,
    alignment_of,
    bind,
    bind_scan,
    called_jaxpr,
    higher_order,
    scan_operands,
    source_of,
    variables,
)
from ..draws import draw_of
from .knowledge import Var

Axis = int | None
# The lane axis of each operand of an equation, and then of each result.
Layout = tuple[Axis, ...]


class MixedLanesError(Exception):
    """An operation mixes the elements along the axis."""


def _without(axis: int, dropped: Sequence[int]) -> int:
    return axis - sum(other < axis for other in dropped)


def _layouts(eqn: Any) -> Iterator[Layout]:
    """Each way in which a first-order equation keeps an axis apart."""
    name, params, count = eqn.primitive.name, eqn.params, len(eqn.outvars)
    shapes, shape = [v.aval.shape for v in eqn.invars], eqn.outvars[0].aval.shape
    if draw := draw_of(eqn):
        for a in range(len(shape) - draw.law.event_ndims):
            yield *(a if own[a] > 1 else None for own in shapes), a
    elif alignment := alignment_of(eqn):
        follows = alignment.follows
        for a in {*alignment.free, *(a for own in follows for a in own if a is not None)}:
            yield *(own.index(a) if a in own else None for own in follows), *[a] * count
    elif name == "reshape" and not params["dimensions"]:
        starts = {(math.prod(shape[:a]), size): a for a, size in enumerate(shape)}
        for a, size in enumerate(shapes[0]):
            if (key := (math.prod(shapes[0][:a]), size)) in starts:
                yield a, starts[key]
    elif name in ("squeeze", "unstack"):
        dropped = params["dimensions"] if name == "squeeze" else [params["axis"]]
        kept = (a for a in range(len(shapes[0])) if a not in dropped)
        yield from ((a, *[_without(a, dropped)] * count) for a in kept)
    elif name == "stack":
        yield from ((*[a] * len(shapes), a + (a >= params["axis"])) for a in range(len(shapes[0])))
    elif name == "gather":
        yield from _gather_layouts(eqn)
    elif name in _UNTOUCHED:
        ranked = [len(own) > 0 for own in shapes]
        for a in range(len(shapes[0])):
            if shape[a : a + 1] == shapes[0][a : a + 1] and a not in _UNTOUCHED[name](eqn):
                yield *(a if has_it else None for has_it in ranked), *[a] * count


def _matrix_axes(eqn: Any) -> range:
    return range((rank := eqn.invars[0].aval.ndim) - 2, rank)


# These primitives keep apart each axis whose size stays the same, except the axes listed here.
_UNTOUCHED: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["slice", "dynamic_slice"], lambda eqn: ()),
    **dict.fromkeys(["cholesky", "triangular_solve", "eigh", "lu"], _matrix_axes),
    "concatenate": lambda eqn: [eqn.params["dimension"]],
    "split": lambda eqn: [eqn.params["axis"]],
    "rev": lambda eqn: eqn.params["dimensions"],
}


def _gather_layouts(eqn: Any) -> Iterator[Layout]:
    numbers, shape = eqn.params["dimension_numbers"], eqn.invars[0].aval.shape
    pairs = zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    paired = dict(pairs)
    batch = (a for a in range(eqn.outvars[0].aval.ndim) if a not in numbers.offset_dims)
    yield from ((paired.get(i), i, a) for i, a in enumerate(batch))
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = (i for i in range(len(shape)) if i not in dropped)
    for i, a in zip(kept, numbers.offset_dims, strict=True):
        if eqn.params["slice_sizes"][i] == shape[i] and i not in numbers.start_index_map:
            yield i, None, a


def _bodies(eqn: Any) -> list[tuple[Any, list[tuple[Any, int, int]]]]:
    """Each body, with a triple for each of its inputs and results.

    That has the variable, its place in the equation's layout, and how many leading axes it lacks.
    """
    how, count = higher_order(eqn.primitive), len(eqn.invars)
    if isinstance(how, Cond):
        jaxprs, first = eqn.params["branches"], 1
    elif isinstance(how, Call | CustomCall | Scan):
        jaxprs, first = [eqn.params["jaxpr"] if isinstance(how, Scan) else called_jaxpr(eqn)], 0
    else:
        return []
    outer, found = [*eqn.invars, *eqn.outvars], []
    for jaxpr in jaxprs:
        inner = _jax.parts(jaxpr)[0]
        ties = list(zip([*inner.invars, *inner.outvars], range(first, len(outer)), strict=True))
        if isinstance(how, Scan):
            consts, carried = _jax.scan_counts(eqn.params)
            ties += [(inner.invars[consts + i], count + i) for i in range(carried)]
        lacks = [(v, i, outer[i].aval.ndim - v.aval.ndim) for v, i in ties]
        found.append((jaxpr, [tie for tie in lacks if type(tie[0]) is not Literal]))
    return found


class LaneAxes:
    """Finds which axis of each variable holds the lanes, given that of the `seeds`.

    An operand that none of the equations computes may have another axis at each use, unless it is
    `shared`. It raises `MixedLanesError` if an equation mixes the lanes.
    """

    def __init__(
        self, eqns: Sequence[Any], seeds: Mapping[Var, int], shared: Sequence[Var] = ()
    ) -> None:
        self.axes: dict[Var, int] = dict(seeds)
        self.layouts: dict[Any, Layout] = {}
        self.inner: dict[Any, list[LaneAxes]] = {}
        touching: dict[Var, list[Any]] = {var: [] for var in (*seeds, *shared)}
        for eqn in eqns:
            touching.update((var, []) for var in eqn.outvars if var not in touching)
            for var in variables([*eqn.invars, *eqn.outvars]):
                touching.get(var, []).append(eqn)

        def tied(eqn: Any) -> dict[int, Var]:
            """The variables that have one axis at every use, by their places in the layout."""
            atoms = enumerate([*eqn.invars, *eqn.outvars])
            return {i: v for i, v in atoms if type(v) is not Literal and v in touching}

        stack = list(seeds)
        while stack:
            for eqn in touching[stack.pop()]:
                given = {i: self.axes[v] for i, v in tied(eqn).items() if v in self.axes}
                if eqn in self.layouts and all(self.layouts[eqn][i] == a for i, a in given.items()):
                    continue
                self.layouts[eqn] = layout = self._layout(eqn, given)
                new = {v: a for i, v in tied(eqn).items() if (a := layout[i]) is not None}
                stack += (fresh := [var for var in new if var not in self.axes])
                self.axes.update((var, new[var]) for var in fresh)
        for eqn, layout in self.layouts.items():
            if any(self.axes.get(v) != layout[i] for i, v in tied(eqn).items()):
                raise MixedLanesError
        self.draws = [(eqn, self.axes.get(eqn.outvars[0])) for eqn in eqns if draw_of(eqn)]
        for eqn in eqns:
            without_lanes = (LaneAxes(_jax.parts(jaxpr)[0].eqns, {}) for jaxpr, _ in _bodies(eqn))
            for inner in self.inner.get(eqn) or without_lanes:
                self.draws += inner.draws

    def _layout(self, eqn: Any, given: dict[int, int]) -> Layout:
        if not (bodies := _bodies(eqn)):
            for layout in _layouts(eqn):
                if all(layout[i] == axis for i, axis in given.items()):
                    return layout
            raise MixedLanesError
        while True:
            before, self.inner[eqn] = dict(given), []
            for jaxpr, ties in bodies:
                seeds = {v: given[i] - lacks for v, i, lacks in ties if i in given}
                if any(axis < 0 for axis in seeds.values()):
                    raise MixedLanesError
                body = _jax.parts(jaxpr)[0]
                inner = LaneAxes(body.eqns, seeds, [*body.constvars, *body.invars])
                self.inner[eqn].append(inner)
                if any(var in inner.axes for var in body.constvars):
                    raise MixedLanesError
                outer = [(i, inner.axes[v] + lacks) for v, i, lacks in ties if v in inner.axes]
                if any(given.setdefault(i, axis) != axis for i, axis in outer):
                    raise MixedLanesError
            if given == before:
                return tuple(map(given.get, range(len(eqn.invars) + len(eqn.outvars))))

    def operand_axes(self, eqn: Any) -> Layout:
        return self.layouts.get(eqn, (None,) * len(eqn.invars))[: len(eqn.invars)]

    def apply(self, eqn: Any, operands: Sequence[Any]) -> Sequence[Any]:
        """An equation's results for one lane."""
        with source_of(eqn), eqn.ctx.manager:
            if eqn not in self.layouts:
                return bind(eqn.primitive, eqn.params, operands)
            if eqn not in self.inner:
                return bind(eqn.primitive, _for_one_lane(eqn, self.layouts[eqn]), operands)
            pairs = zip(self.inner[eqn], _bodies(eqn), strict=True)
            runs = [functools.partial(inner.run, jaxpr) for inner, (jaxpr, _) in pairs]
            how = higher_order(eqn.primitive)
            if isinstance(how, Cond):
                return lax.switch(operands[0], runs, *operands[1:])
            if isinstance(how, Scan):
                inputs = _jax.parts(eqn.params["jaxpr"])[0].invars
                avals = [narrowed(v.aval, self.inner[eqn][0].axes.get(v)) for v in inputs]
                body = _jax.trace(runs[0], avals)
                return bind_scan(eqn.params, body, *scan_operands(eqn.params, operands))
            if eqn.primitive.name == "custom_jvp_call":
                return _with_rule(eqn, self.layouts[eqn], runs[0])(*operands)
            return runs[0](*operands)

    def run(self, jaxpr: Any, *args: Any) -> list[Any]:
        env, inner = Environment.of(jaxpr, args), _jax.parts(jaxpr)[0]
        for eqn in inner.eqns:
            env.write(eqn.outvars, self.apply(eqn, env.read(eqn.invars)))
        return env.read(inner.outvars)


def narrowed(aval: Any, axis: Axis) -> Any:
    return aval if axis is None else aval.update(shape=_one_at(aval.shape, axis))


def _one_at(sizes: Sequence[int], axis: Axis) -> tuple[int, ...]:
    return tuple(1 if a == axis else size for a, size in enumerate(sizes))


def _for_one_lane(eqn: Any, layout: Layout) -> dict[str, Any]:
    params, first, last = dict(eqn.params), layout[0], layout[-1]
    sizes = {"shape": last, "new_sizes": last, "limit_indices": first, "slice_sizes": first}
    params.update((name, _one_at(params[name], a)) for name, a in sizes.items() if name in params)
    if draw_of(eqn):
        params["aval"] = narrowed(params["aval"], last)
    return params


def _with_rule(eqn: Any, layout: Layout, run: Callable[..., Any]) -> Callable[..., Any]:
    """One lane of a call with a custom derivative, whose rule is one lane of the call's."""
    moving, count = [is_inexact(v.aval) for v in eqn.invars], len(eqn.invars)

    def rule(xs: Sequence[Any], dots: Sequence[Any]) -> Any:
        avals = [v.aval for v in eqn.invars]
        call = _jax.trace(lambda *xs: bind(eqn.primitive, eqn.params, xs), avals)
        jvp = _jax.parts(closed := _jax.jvp_jaxpr(call, moving, True)[0])[0]
        axes = [*layout[:count], *chosen(moving, layout[:count]), *layout[count:], *layout[count:]]
        pairs = zip([*jvp.invars, *jvp.outvars], axes, strict=True)
        seeds = {var: axis for var, axis in pairs if axis is not None}
        outs = LaneAxes(jvp.eqns, seeds, jvp.invars).run(closed, *xs, *chosen(moving, dots))
        return outs[: len(eqn.outvars)], outs[len(eqn.outvars) :]

    call = jax.custom_jvp(lambda *xs: run(*xs))
    call.defjvp(rule)
    return call
