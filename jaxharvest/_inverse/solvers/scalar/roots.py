"""Finds where a monotone function takes a value, for all the elements of an array at once.

Newton's method runs inside a bracket. When a step leaves the bracket or fails to shrink, the
bracket is halved instead: in the end by its floats' bit patterns, so that any range is searched in
as many halvings as a float has bits.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _jax
from ...execution.rounding import exact, explains, second_opinion, snapped
from ...facts.precision import epsilon

# For this many steps, the bracket is halved by value, as suits a root of ordinary size.
_HOPEFUL = 12
# How far from a root `_survey` looks, relative to its size.
_DISTANCES = 4.0 ** np.arange(-7, 7)


class _Bracket(NamedTuple):
    """The state of each element's search, whose next point is `x`.

    Attributes:
        best: The point with the least `error` so far, which is f - y. Its `slope` goes with it.
        sign: That of the function's slope, or 0 until it shows.
        low, high: The bracket. A side is `tried` once the function has been evaluated there.
        stride: The length of the step to `x` if that was Newton's, and else infinite.
    """

    x: Any
    best: Any
    error: Any
    slope: Any
    sign: Any
    low: Any
    high: Any
    stride: Any
    low_tried: Any
    high_tried: Any
    done: Any
    found: Any


def search(
    f: Callable[[Any], Any], y: Any, low: Any, high: Any, active: Any, start: Any
) -> tuple[Any, Any]:
    """The `x` in `[low, high]` where `f(x) == y`, and whether there is one. It has no derivative.

    A `y` at which `f` is flat, or levels off for good, if only by rounding, is out of its range.
    """
    info = jnp.finfo(y.dtype)
    low, high = _finite(low, high, y.dtype)

    def full(value: Any, dtype: Any = y.dtype) -> Any:
        return _jax.vary(jnp.zeros_like(y, dtype) + jnp.asarray(value, dtype), _jax.varying(y))

    def step(state: tuple[Any, _Bracket]) -> tuple[Any, _Bracket]:
        count, old = state
        value, slope = jax.jvp(f, (old.x,), (jnp.ones_like(old.x),))
        # Without barriers, XLA would repeat all the work for each field of the state.
        old, error, slope = lax.optimization_barrier((old, value - y, slope))
        new = _advance(lax.optimization_barrier(_judge(old, error, slope, y)), y, count, start)
        return count + 1, jax.tree.map(lambda a, b: jnp.where(old.done, a, b), old, new)

    no = full(False, bool)
    floats = map(full, (start, start, np.inf, 0, 0, low, high, np.inf))
    first = _Bracket._make((*floats, no, no, no | ~(active & jnp.isfinite(y)), no))
    limit = _HOPEFUL + 3 * info.bits
    state = (no.sum(), first)  # A bare 0 has no mesh, which `vmap` may need.
    _, last = lax.while_loop(lambda s: (s[0] < limit) & ~s[1].done.all(), step, state)
    polished = last.best - last.error / last.slope
    slight = jnp.abs(polished - last.best) <= 8 * float(info.eps) * jnp.maximum(abs(last.best), 1)
    x = jnp.where(slight & (polished >= last.low) & (polished <= last.high), polished, last.best)

    # The loop cannot see terms that cancel inside `f`, nor how coarsely its products round.
    size = jnp.maximum(jnp.abs(y), 1) + jnp.nan_to_num(jnp.abs(last.slope * last.best), posinf=0)
    explained = functools.partial(explains, lambda: f(exact(last.best)) - y, size)
    found = second_opinion(last.found, ~(last.low_tried & last.high_tried), explained)

    # If `f` has levelled off at `y`, a step outwards gains nothing.
    outward = jnp.where(x < start, -1, 1)
    stretch = jnp.maximum(jnp.abs(x), 1) / jnp.where(last.slope == 0, 1024, 1)
    beyond = jnp.clip(x + outward * stretch, low, high)
    gain, noise = outward * last.sign * (f(beyond) - y), 2 * float(info.eps) * jnp.abs(y)
    levels = gain <= jnp.where(jnp.abs(last.slope * (beyond - x)) <= noise, noise, 0)
    rises = ~(levels & (beyond > low) & (beyond < high))
    survey = functools.partial(_survey, f, x, y, last.sign, low, high)
    return x, found & second_opinion(rises, ~found, lambda: jnp.logical_and(*survey()))


def is_sloped(f: Callable[[Any], Any], x: Any, y: Any, low: Any, high: Any) -> Any:
    """Whether `f` has no plateau near the root `x` at a value that rounding could make `y`."""
    return _survey(f, exact(x), y, 0, *_finite(low, high, y.dtype))[1]


def _survey(f: Any, x: Any, y: Any, sign: Any, low: Any, high: Any) -> tuple[Any, Any]:
    """Whether `f` passes `y` on both sides of `x`, and whether it is nowhere flat at that value.

    A stretch of a spline may be so gentle that only rounding makes it look level. Unlike an
    asymptote it ends, and unlike a plateau it has a slope.
    """
    noise = 4 * epsilon(y.dtype) * jnp.abs(y)

    def look(state: Any, distance: Any) -> Any:
        at = jnp.clip(x + distance * jnp.maximum(jnp.abs(x), 1), low, high)
        value, slope = jax.jvp(f, (exact(at),), (jnp.ones_like(at),))
        passes = (jnp.sign(distance) * sign * (value - y) > noise) | (at == low) | (at == high)
        flat = (slope == 0) & (jnp.abs(snapped(value - y)) <= noise) & (at > low) & (at < high)
        below, above, flats = state
        return (below | passes & (distance < 0), above | passes & (distance > 0), flats + flat), ()

    no = jnp.zeros_like(x, bool)
    distances = np.concatenate([-_DISTANCES, _DISTANCES]).astype(y.dtype)
    (below, above, flats), _ = lax.scan(look, (no, no, no.astype(np.int32)), distances)
    return below & above, flats < 2  # One slope may cancel to zero by chance.


def _finite(low: Any, high: Any, dtype: Any) -> list[np.ndarray]:
    largest = float(jnp.finfo(dtype).max)
    return [np.clip(end, -largest, largest).astype(dtype) for end in (low, high)]


def follow_signs(sign: Callable[[Any], Any], low: Any, high: Any, start: Any) -> Any:
    """Bisects for a point where `sign` is 0. Elsewhere it points the way."""

    def step(state: Any) -> Any:
        count, x, way, low, high = state
        low, high = jnp.where(way > 0, x, low), jnp.where(way < 0, x, high)
        x = jnp.where(way == 0, x, _middle(low, high))
        return count + 1, x, sign(x), low, high

    way = sign(start)
    x, low, high = (jnp.zeros_like(way) + x for x in (start, *_finite(low, high, start.dtype)))
    state, limit = ((way > 1).sum(), x, way, low, high), jnp.finfo(x.dtype).bits
    return lax.while_loop(lambda s: (s[0] < limit) & s[2].any(), step, state)[1]


def _judge(s: _Bracket, error: Any, slope: Any, y: Any) -> _Bracket:
    """Narrows the bracket by the function's value at `s.x`, and says if that is the root."""
    eps, size = epsilon(y.dtype), jnp.abs(error)
    chord = jnp.where(jnp.isfinite(s.error), jnp.sign(error - s.error) * jnp.sign(s.x - s.best), 0)
    shown = jnp.where(jnp.isnan(error), 0, jnp.where(jnp.abs(slope) > 0, jnp.sign(slope), chord))
    sign = jnp.where(s.sign == 0, shown, s.sign)
    # The function is defined on an interval, so a NaN lies beyond all of its values.
    above = (sign != 0) & jnp.where(jnp.isnan(error), s.x > s.best, sign * error > 0)
    below = (sign != 0) & jnp.where(jnp.isnan(error), s.x < s.best, sign * error < 0)

    # On a straight stretch, only rounding keeps a Newton step from removing the error.
    straight = jnp.isfinite(s.stride) & (jnp.abs(slope - s.slope) <= jnp.abs(slope) / 64)
    stalls = (2 * size >= jnp.abs(s.error)) & (size <= _noise(y, slope, s.x, 1))
    hits = (size == 0) | (jnp.isfinite(slope) & (size / jnp.abs(slope) <= 2 * eps * jnp.abs(s.x)))
    settled = hits | (straight & (stalls | (size <= 2 * eps * jnp.abs(y))))
    found = (sign != 0) & jnp.isfinite(error) & settled

    better = found | (size <= jnp.abs(s.error))
    return s._replace(
        best=jnp.where(better, s.x, s.best),
        error=jnp.where(better, error, s.error),
        slope=jnp.where(better, slope, s.slope),
        sign=sign,
        low=jnp.where(below, s.x, s.low),
        high=jnp.where(above, s.x, s.high),
        low_tried=s.low_tried | below,
        high_tried=s.high_tried | above,
        done=found,
        found=found,
    )


def _noise(y: Any, slope: Any, x: Any, least: float) -> Any:
    """The most that rounding may put a value off by, if `x` meets terms of the size `least`."""
    rounding = 64 * epsilon(y.dtype)
    moved = jnp.abs(slope) * (rounding * jnp.maximum(jnp.abs(x), least))
    return rounding * jnp.abs(y) + jnp.where(jnp.isfinite(moved), moved, 0)


def _advance(s: _Bracket, y: Any, count: Any, start: Any) -> _Bracket:
    """Picks the next point."""
    hopeful, upwards = count < _HOPEFUL, s.sign * s.error < 0
    open_ended = ~jnp.where(upwards, s.high_tried, s.low_tried)
    near = jnp.where(upwards, s.low, s.high)
    # Far out a function may overflow to a wrong value, so the reach grows step by step.
    reach = 4 * jnp.square(jnp.maximum(jnp.abs(near), 1))
    outpost = jnp.clip(near + jnp.where(upwards, reach, -reach), s.low, s.high)

    newton = s.best - s.error / s.slope
    stride = jnp.abs(newton - s.best)
    shrinks = (2 * stride <= s.stride) | (hopeful & open_ended)
    trusted = (newton > s.low) & (newton < s.high) & shrinks & (stride <= reach)

    middle = _middle(s.low, s.high)
    splits = (middle > s.low) & (middle < s.high)
    plain = s.low / 2 + s.high / 2
    ordinary = hopeful & (s.high - s.low < 1024) & (plain > s.low) & (plain < s.high)
    fallback = jnp.where(open_ended, outpost, jnp.where(ordinary, plain, middle))

    # Until the slope's sign shows, points alternate about the start, further and further out.
    probe = (1 - 2 * (count % 2)) * jnp.exp2((count // 2).astype(s.x.dtype))
    room = [(end - start) / (1 + 1 / abs(probe)) for end in (s.low, s.high)]
    probe = start + jnp.clip(probe, *room)
    closed = (s.sign != 0) & ~splits & (~open_ended | (s.low == s.high))
    return s._replace(
        x=jnp.where(s.sign == 0, probe, jnp.where(trusted, newton, fallback)),
        stride=jnp.where(trusted, stride, jnp.inf),
        done=s.done | closed,
        # If the bracket closes on a larger error, `y` lies in a gap or past an end.
        found=s.done | (closed & (jnp.abs(s.error) <= _noise(y, s.slope, s.best, 0))),
    )


def _middle(low: Any, high: Any) -> Any:
    """The float that has as many between it and `low` as between it and `high`.

    Subnormal numbers do not count, since XLA treats them as zero.
    """
    info = jnp.finfo(low.dtype)
    whole, skipped = np.dtype(f"int{info.bits}"), 2**info.nmant - 1

    def rank(x: Any) -> Any:
        place = jnp.maximum(lax.bitcast_convert_type(jnp.abs(x), whole) - skipped, 0)
        return jnp.where(x < 0, -place, place)

    a, b = rank(low), rank(high)
    place = (a >> 1) + (b >> 1) + (a & b & 1)
    size = lax.bitcast_convert_type(jnp.abs(place) + skipped, low.dtype)
    return jnp.where(place == 0, 0, jnp.where(place < 0, -size, size))
