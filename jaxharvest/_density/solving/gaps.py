"""Replaces a uniform draw that is only compared with known limits by a draw of one of the gaps."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import logit

from ... import _jax
from ..._program import called_jaxpr
from ..draws import draw_of, draw_p
from ..laws import continuous, discrete
from . import tails
from .guards import Rewrite
from .knowledge import Knowledge, Var
from .links import offset_of, tamed

_ORDERS = ("lt", "le", "gt", "ge")
_BETWEEN = {"broadcast_in_dim", "div", "dynamic_slice", "mul", "reshape", "slice"}


def gaps(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    """A uniform draw that is only compared with known limits chooses a gap between them."""
    draw, var = draw_of(eqn), eqn.outvars[0]
    if not (draw and draw.law is continuous.LAWS["uniform"]) or known.knows(var):
        return None
    if not (tests := _comparisons(known, var)) or _finer(known, eqn, tests):
        return None
    count = 1 + sum(test.outvars[0].aval.size // var.aval.size for test, _ in tests)
    limits = [test.invars[1 - i] for test, i in tests]
    if count == 2 and draw.bounds == (0, 1) and (tame := tamed(known, limits[0])):
        law = discrete.CORRECTED[discrete.LAWS["bernoulli"]]
        coin = dataclasses.replace(draw, law=law, cases=range(2))

        def toss(*parameters: Any) -> list[Any]:
            own = (_by_element(var.aval.shape, tests[0], x)[..., 0] for x in parameters)
            (is_below,) = draw_p.bind(*own, draw=coin, aval=var.aval.update(dtype=np.dtype(bool)))
            return [(2 - 3 * is_below).astype(var.aval.dtype)]  # Past any limit that can be met.

        return toss, [known.new(jax.typeof(x), x, known.levels[limits[0]]) for x in tame]
    choice = dataclasses.replace(
        draw, law=discrete.PROPORTIONAL, bounds=(0, None), cases=range(count)
    )

    def choose(low: Any, high: Any, *limits: Any) -> list[Any]:
        rows = map(functools.partial(_by_element, var.aval.shape), tests, limits)
        low, high = (jnp.broadcast_to(x, var.aval.shape)[..., None] for x in (low, high))
        inner = jnp.concatenate(list(rows), -1).astype(low.dtype)
        inner = jnp.where(inner < low, low, jnp.where(inner > high, high, inner))
        ends = jnp.concatenate([low, jnp.sort(inner), high], -1)
        (index,) = draw_p.bind(
            jnp.diff(ends), draw=choice, aval=var.aval.update(dtype=np.dtype("i"))
        )
        middles = lax.stop_gradient(ends[..., 1:] + ends[..., :-1]) / 2
        # An empty gap at an end has no mass, but its slope is that of a value just beyond.
        beyond = np.array([-1, *[0] * (count - 2), 1]) * lax.stop_gradient(high - low) * 1e-6
        middles += jnp.where(jnp.diff(ends) == 0, beyond, 0)
        return [jnp.take_along_axis(middles, index[..., None], -1)[..., 0].astype(var.aval.dtype)]

    return choose, [*eqn.invars, *limits]


def shares(known: Knowledge, eqn: Any) -> tuple[Rewrite, list[Var]] | None:
    """The one test of a uniform draw against a row of limits, whose gaps floats may not hold.

    No value of the draw need lie in such a gap, so the test is replaced as a whole.
    """
    unknown = [v for v in eqn.invars if not known.knows(v)] if eqn.primitive.name in _ORDERS else []
    first, *_ = known.ancestors(unknown, lambda var: not known.knows(var)) or [None]
    if not (first and (draw := draw_of(first)) and draw.law is continuous.LAWS["uniform"]):
        return None
    tests = _comparisons(known, first.outvars[0])
    if not (tests and tests[0][0] is eqn and (found := _finer(known, first, tests))):
        return None
    (finer, source), i = found, tests[0][1]
    aval, whole = first.outvars[0].aval, eqn.outvars[0].aval.shape
    choice = dataclasses.replace(
        draw, law=discrete.PROPORTIONAL, bounds=(0, None), cases=range(whole[-1] + 1)
    )

    def test(limits: Any, source: Any) -> list[Any]:
        masses, ranks = finer(jnp.broadcast_to(limits, whole), source)
        (index,) = draw_p.bind(
            masses.reshape(*aval.shape, -1), draw=choice, aval=aval.update(dtype=np.dtype("i"))
        )
        is_beyond = ranks < index.reshape(*whole[:-1], 1)
        return [is_beyond if (eqn.primitive.name in ("gt", "ge")) == (i == 0) else ~is_beyond]

    return test, [eqn.invars[1 - i], source()]


def _finer(known: Knowledge, draw: Any, tests: Sequence[tuple[Any, int]]) -> Any:
    """A function that gives the gaps and each limit's rank, and one for its second operand."""
    (test, i), *others = tests
    whole, own, limits = test.outvars[0].aval, test.invars[i].aval, test.invars[1 - i]
    is_row = own.shape[-1:] in ((), (1,)) and whole.size == own.size * math.prod(whole.shape[-1:])
    if others or draw_of(draw).bounds != (0, 1) or not is_row or whole.size == own.size:
        return None
    if summands := _summands(known, limits, whole.shape):
        return _of_summands, lambda: summands
    if (offset := offset_of(known, limits)) is None:
        return None

    def logits() -> Var:
        is_near, log_p, log_rest = tails.log_of_ends(offset)
        x = jnp.where(is_near, log_p - log_rest, logit(jnp.clip(known.read(limits), 0, 1)))
        return known.new(jax.typeof(x), lax.stop_gradient(x), known.levels[limits])

    return _in_order_of, logits


def _in_order_of(limits: Any, keys: Any) -> tuple[Any, Any]:
    order = jnp.argsort(jnp.broadcast_to(keys, limits.shape))
    limits = jnp.where(limits < 0, 0, jnp.where(limits > 1, 1, limits))
    limits = jnp.take_along_axis(limits, order, -1, mode="clip")
    return jnp.diff(limits, prepend=0.0, append=1.0), jnp.argsort(order)


def _of_summands(limits: Any, p: Any) -> tuple[Any, Any]:
    """The shares of `p`, if the limits turn out to be their sums."""
    (rough, ranks), places = _in_order_of(limits, limits), np.arange(limits.shape[-1] + 1)
    fine = p / p.sum(-1, keepdims=True)
    if p.shape[-1] < len(places):  # No draw lies beyond the total.
        fine = jnp.concatenate([fine, jnp.zeros_like(fine[..., :1])], -1)
    slack = 4 * np.log2(len(places)) * jnp.finfo(rough.dtype).eps
    is_sum = (jnp.abs(jnp.cumsum(fine, -1)[..., :-1] - limits) <= slack).all(-1, keepdims=True)
    return jnp.where(is_sum, fine, rough), jnp.where(is_sum, places[:-1], ranks)


def _summands(known: Knowledge, limits: Var, shape: Sequence[int]) -> Var | None:
    """What a `cumsum` may have added up along the last axis, to give the limits."""
    eqn = known.computing(limits)
    while eqn and eqn.primitive.name in _BETWEEN:
        eqn = known.computing(eqn.invars[0])
    body = eqn and called_jaxpr(eqn)
    steps = _jax.parts(body)[0].eqns if body else [eqn] if eqn else []
    if [step.primitive.name for step in steps] != ["cumsum"] or len(eqn.invars) != 1:
        return None
    *batch, count = eqn.invars[0].aval.shape
    pairs = zip(batch[::-1], shape[-2::-1], strict=False)
    fits = len(batch) < len(shape) and all(n in (1, m) for n, m in pairs)
    return eqn.invars[0] if fits and count - shape[-1] in (0, 1) else None


def _comparisons(known: Knowledge, var: Var) -> list[tuple[Any, int]] | None:
    """Those that read a variable, each with its operand's index, or None if anything else does."""
    tests, stack = [], [var]
    while stack:
        if (own := stack.pop()) in known.wanted or own in known.given:
            return None
        for eqn in known.consumers.get(own, ()):
            name, i = eqn.primitive.name, eqn.invars.index(own)
            if name in _ORDERS and known.knows(eqn.invars[1 - i]):
                tests.append((eqn, i))
            elif (
                name in ("broadcast_in_dim", "squeeze")
                and eqn.outvars[0].aval.size == own.aval.size
            ):
                stack.append(eqn.outvars[0])
            else:
                return None
    return tests


def _by_element(shape: Sequence[int], test: tuple[Any, int], limit: Any) -> Any:
    """For each element of a draw, the limits that a comparison holds it against, on a last axis."""
    whole, own = test[0].outvars[0].aval.shape, test[0].invars[test[1]].aval.shape
    spread = [axis for axis, size in enumerate(whole) if not own or own[axis] < size]
    limit = jnp.moveaxis(jnp.broadcast_to(limit, whole), spread, range(-len(spread), 0))
    return limit.reshape(*shape, -1)
