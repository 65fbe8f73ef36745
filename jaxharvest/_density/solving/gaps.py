"""Replaces a uniform draw that is only compared with known limits by a draw of one of the gaps.

The tests then compare the gap's number with each limit's rank, since a gap may be too narrow to
hold any float.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._inverse import epsilon
from ..._program import bind, called_jaxpr, source_of
from ..draws import draw_of, draw_p
from ..laws import continuous, discrete
from ..moves import PICKS
from .knowledge import Knowledge, Var, evaluated
from .links import offset_of, tamed

_AFFINE = {"add", "sub", "neg", "mul", "div", "convert_element_type"}
_DEPTH = 16  # How many operations may lie between a `cumsum` and its test.


class _Test(NamedTuple):
    """A comparison, whose operand at `place` holds the draw."""

    eqn: Any
    place: int

    @property
    def limit(self) -> Var:
        return self.eqn.invars[1 - self.place]

    @property
    def _axes(self) -> tuple[list[int], range]:
        """The axes on which one element of the draw meets several limits, and as many last axes."""
        whole, own = self.eqn.outvars[0].aval.shape, self.eqn.invars[self.place].aval.shape
        spread = [axis for axis, size in enumerate(whole) if not own or own[axis] < size]
        return spread, range(-len(spread), 0)

    def by_element(self, x: Any, shape: Sequence[int]) -> Any:
        """From the layout of the limits to the draw's, with a last axis over each one's limits."""
        x = jnp.broadcast_to(x, self.eqn.outvars[0].aval.shape)
        return jnp.moveaxis(x, *self._axes).reshape(*shape, -1)

    def by_limit(self, x: Any) -> Any:
        like = np.moveaxis(np.broadcast_to(0, self.eqn.outvars[0].aval.shape), *self._axes)
        return jnp.moveaxis(x.reshape(like.shape), *self._axes[::-1])


def draw_a_gap(known: Knowledge, eqn: Any) -> bool:
    draw, var = draw_of(eqn), eqn.outvars[0]
    if not (draw and draw.law is continuous.LAWS["uniform"]) or known.knows(var):
        return False
    if not (tests := _comparisons(known, var)):
        return False
    sizes = [test.eqn.outvars[0].aval.size // var.aval.size for test in tests]
    if sizes == [1] and draw.bounds == (0, 1) and (tame := tamed(known, tests[0].limit)):
        _toss_a_coin(known, eqn, tests[0], tame)
        return True
    sums = [own for test in tests if (own := _sums_behind(known, test.limit, _DEPTH))]
    sums = sums if len(sums) == len(tests) else []
    ties = [None if sums else _tie_breaker(known, test.limit) for test in tests]
    read = [*eqn.invars, *(test.limit for test in tests), *filter(None, ties)]
    read = list(dict.fromkeys([*read, *(v for own in sums for v in own.operands)]))

    floats = (v.aval.dtype for v in read if jnp.issubdtype(v.aval.dtype, jnp.floating))
    eps = max(map(epsilon, floats))

    def joined(arrays: Any) -> Any:
        rows = map(_Test.by_element, tests, arrays, itertools.repeat(var.aval.shape))
        return jnp.concatenate(list(rows), -1).astype(var.aval.dtype)

    def layout(*args: Any) -> list[Any]:
        values = dict(zip(read, args, strict=True))
        low, high = (jnp.broadcast_to(values[v], var.aval.shape)[..., None] for v in eqn.invars)
        limits = joined(values[test.limit] for test in tests)
        order = jnp.lexsort((joined(values.get(v, 0.0) for v in ties), limits))
        masses = _widths(low, limits, high, order)
        if sums:
            steps = map(joined, zip(*(own.steps(values) for own in sums), strict=True))
            masses, order = _by_summands(eps, low, limits, high, masses, order, *steps)
        ranks = jnp.split(jnp.argsort(order).astype(var.aval.dtype), np.cumsum(sizes)[:-1], -1)
        return [masses, *map(_Test.by_limit, tests, ranks)]

    with source_of(eqn):
        jaxpr = _jax.trace(layout, [v.aval for v in read])
    last = max(known.positions[test.eqn] for test in tests)  # All the limits come before it.
    masses, *ranks = known.load(jaxpr, read, (*last, 0))
    choice = dataclasses.replace(
        draw, law=discrete.PROPORTIONAL, bounds=(0, None), cases=range(1 + sum(sizes))
    )

    def choose(masses: Any) -> list[Any]:
        (index,) = draw_p.bind(masses, draw=choice, aval=var.aval.update(dtype=np.dtype("i")))
        return [index.astype(var.aval.dtype) - 0.5]

    known.replace(eqn, choose, [masses])
    for (own, place), rank in zip(tests, ranks, strict=True):
        operands = [own.invars[0], rank] if place == 0 else [rank, own.invars[1]]
        known.replace(own, lambda *args, own=own: bind(own.primitive, own.params, args), operands)
    return True


def _toss_a_coin(known: Knowledge, eqn: Any, test: _Test, parameters: Sequence[Any]) -> None:
    """Replaces a standard uniform draw that has one test by a Bernoulli draw."""
    law, aval = discrete.CORRECTED[discrete.LAWS["bernoulli"]], eqn.outvars[0].aval
    coin = dataclasses.replace(draw_of(eqn), law=law, cases=range(2))

    def toss(*parameters: Any) -> list[Any]:
        own = (test.by_element(x, aval.shape)[..., 0] for x in parameters)
        (is_below,) = draw_p.bind(*own, draw=coin, aval=aval.update(dtype=np.dtype(bool)))
        return [(2 - 3 * is_below).astype(aval.dtype)]  # Past any limit that can be met.

    level = known.levels[test.limit]
    known.replace(eqn, toss, [known.new(jax.typeof(x), x, level) for x in parameters])


def _comparisons(known: Knowledge, var: Var) -> list[_Test] | None:
    """The comparisons that read a variable, or None if anything else reads it."""
    tests, stack = [], [var]
    while stack:
        if (own := stack.pop()) in known.wanted or own in known.given:
            return None
        for eqn in known.consumers.get(own, ()):
            name, i = eqn.primitive.name, eqn.invars.index(own)
            keeps_size = eqn.outvars[0].aval.size == own.aval.size
            if name in ("lt", "le", "gt", "ge") and known.knows(eqn.invars[1 - i]):
                tests.append(_Test(eqn, i))
            elif name in ("broadcast_in_dim", "squeeze") and keeps_size:
                stack.append(eqn.outvars[0])
            else:
                return None
    return tests


def _tie_breaker(known: Knowledge, limit: Var) -> Var | None:
    """A key that sorts limits which have rounded to one value, or None if they have no offset."""
    if (offset := offset_of(known, limit)) is None:
        return None
    key = lax.stop_gradient(offset.sign / jnp.maximum(-offset.log, 1))
    return known.new(jax.typeof(key), key, known.levels[limit])


def _widths(low: Any, limits: Any, high: Any, order: Any) -> Any:
    limits = jnp.where(limits < low, low, jnp.where(limits > high, high, limits))
    return jnp.diff(jnp.concatenate([low, _sorted(limits, order), high], -1))


def _sorted(x: Any, order: Any) -> Any:
    return x if x.shape[-1] == 1 else jnp.take_along_axis(x, order, -1, mode="clip")


# Limits from a `cumsum`, whose differences would lose the digits of small terms


class _CumulativeLimits(NamedTuple):
    """How limits follow from a `cumsum`.

    Attributes:
        steps: From the values of the `operands`, gives for each limit what its own term has added
            to it, what all later terms would add, and its term's number. Each is times its slope.
    """

    operands: list[Var]
    steps: Callable[[dict[Var, Any]], list[Any]]


def _sums_behind(known: Knowledge, var: Var, depth: int) -> _CumulativeLimits | None:
    if not depth or (eqn := known.computing(var)) is None or len(eqn.outvars) > 1:
        return None
    body = called_jaxpr(eqn)
    inner = _jax.parts(body)[0].eqns if body else [eqn]
    if [own.primitive.name for own in inner] == ["cumsum"] and len(eqn.invars) == 1:
        return _CumulativeLimits(
            eqn.invars, functools.partial(_first_steps, eqn.invars[0], inner[0].params)
        )
    name = eqn.primitive.name
    places = range(len(eqn.invars) if name in ("add", "sub", "mul") else 1)
    for i in places if name in PICKS or name in _AFFINE else ():
        if earlier := _sums_behind(known, eqn.invars[i], depth - 1):
            steps = functools.partial(_later_steps, eqn, i, earlier.steps)
            return _CumulativeLimits([*earlier.operands, *eqn.invars], steps)
    return None


def _first_steps(terms: Var, params: Any, values: dict[Var, Any]) -> list[Any]:
    p, axis, is_reversed = values[terms], params["axis"], params["reverse"]
    ends = [(0, 0, 0)] * p.ndim
    ends[axis] = (1, -1, 0) if is_reversed else (-1, 1, 0)
    later = lax.pad(lax.cumsum(p, axis, not is_reversed), jnp.zeros((), p.dtype), ends)
    return [p, later, lax.cumsum(jnp.ones_like(p), axis, is_reversed)]


def _later_steps(eqn: Any, i: int, earlier: Any, values: dict[Var, Any]) -> list[Any]:
    operands = [values[var] for var in eqn.invars]
    if eqn.primitive.name in ("add", "sub"):
        operands = list(map(jnp.zeros_like, operands))
    return [evaluated(eqn, *operands[:i], x, *operands[i + 1 :])[0] for x in earlier(values)]


def _by_summands(
    eps: float, low: Any, limits: Any, high: Any, masses: Any, order: Any, *steps: Any
) -> tuple[Any, Any]:
    """The gaps' masses and order from the terms of the `cumsum`, wherever the limits agree."""
    own, later, places = steps
    rough = _widths(low, limits, high, by_place := jnp.argsort(places))
    slack = 4 * np.log2(rough.shape[-1]) * eps * (high - low)
    own, later = (_sorted(x, by_place) for x in (own, later))
    rising, falling = jnp.append(own, later[..., -1:], -1), -jnp.append(later[..., :1], own, -1)
    rises = places[..., :1] > 0
    fine = jnp.where(rises, rising, falling)
    # The last gap is what the terms leave over, and has that derivative if it is not too small.
    is_last = np.arange(count := rough.shape[-1]) == jnp.where(rises, count - 1, 0)
    fits = (jnp.abs(fine - rough) <= slack) & (fine >= 0) & ~(is_last & (rough > 64 * slack))
    is_ordered = (fits | (rough >= 0)).all(-1, keepdims=True)
    fine = jnp.where(fits, fine, rough)
    return jnp.where(is_ordered, fine, masses), jnp.where(is_ordered, by_place, order)
