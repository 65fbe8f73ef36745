"""Solves a batch of independent systems `f(x) == y` within bounds, by a damped Newton's method.

Arrays have a row for each system. Each step goes along Newton's direction, as far as a line search
finds best, and bends at the bounds. A system that stops gaining starts again from another point.
What counts as a gain alternates between attempts: a shorter Newton step, which is blind to the
scale of each output and so follows the straight path from `f(x)` to `y`, or a smaller residual.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .... import _jax
from ...execution import matrices
from ...facts.precision import epsilon
from ..span import interior

Rows = Callable[[Any], Any]

MAX_ATTEMPTS, MAX_STEPS = 48, 600
# The most steps in one attempt, points in one line search, and products in one linear solve.
_STEPS, _TRIALS, _PRODUCTS = 100, 33, 200
# The directions in which differences must bear out a Jacobian, and the most lengths for each.
_PROBES, _HALVINGS = 3, 24
# The sizes of successive starting points. That of `y` and its reciprocal follow them.
_SCALES = (1, 1, 2, 1 / 8, 4, 1 / 128, 32, 1, 1e3, 1e-4, 3)
# How much flatter than at a root the function may be beside it, as past a kink.
_FLATTER = 256


class Drift(NamedTuple):
    """A `move` of the unknowns that rounding could hide.

    Its change in the results has a dot product of 1 with `gauge`, if the function is linear.
    """

    move: Any
    gauge: Any


class Linearised(NamedTuple):
    """A function near a point.

    Attributes:
        terms: From sizes of the unknowns, the size of the terms that each result sums.
        undo: From a change in the results, that in the unknowns.
        doubt: From errors in the results, a bound on those in the unknowns.
        drift: From errors in the results and sizes of the unknowns, the worst `Drift`.
        is_cheap: Whether a line search can afford to `undo` at each point.
    """

    value: Any
    terms: Rows
    undo: Rows
    doubt: Rows
    drift: Callable[[Any, Any], Drift]
    is_cheap: bool


def dense(value: Any, jacobians: Any) -> Linearised:
    count, height, _ = jacobians.shape
    eye = jnp.broadcast_to(jnp.eye(height, dtype=value.dtype), (count, height, height))
    inverse = matrices.factor(jacobians).solve(_like(eye, jacobians))
    terms, undo, doubt = (
        functools.partial(_times, a) for a in (abs(jacobians), inverse, abs(inverse))
    )

    def drift(errors: Any, sizes: Any) -> Drift:
        doubts = doubt(errors)
        worst = (doubts / sizes).argmax(-1, keepdims=True) == np.arange(sizes.shape[1])
        row = jnp.where(worst[..., None], inverse, 0).sum(1)
        return Drift(undo(jnp.sign(row) * errors), row / _dot(abs(row), errors))

    return Linearised(value, terms, undo, doubt, drift, True)


def _times(a: Any, v: Any) -> Any:
    return (a * v[:, None]).sum(-1)


def matrix_free(f: Rows, x: Any) -> Linearised:
    """Solves by conjugate gradients on the normal equations, which need only products."""
    value, slopes = jax.linearize(f, x)
    transposed = jax.linear_transpose(slopes, x)
    signs = np.random.default_rng(0).choice([-1, 1], x.shape[1]).astype(x.dtype)

    def undo(change: Any) -> Any:
        def goes_on(r: Any) -> Any:
            return _dot(r, r) > 1e-6

        def step(state: Any) -> Any:
            count, v, r, direction, last = state
            (slope,) = transposed(r)
            steepness = _dot(slope, slope)
            image = slopes(direction := slope + steepness / last * direction)
            length = steepness / _dot(image, image)
            new = v + length * direction, r - length * image, direction, steepness
            return count + 1, *_chosen(goes_on(r), new, state[1:])

        unit, zeros = _largest(change), jnp.zeros_like(x)
        first = _like((_counter(x), zeros, change / unit, zeros, jnp.ones_like(unit)), x)
        last = lax.while_loop(lambda s: (s[0] < _PRODUCTS) & goes_on(s[2]).any(), step, first)
        return last[1] * unit

    def terms(sizes: Any) -> Any:
        typical = abs(slopes(signs * sizes))
        return typical + typical.mean(-1, keepdims=True)

    def drift(errors: Any, sizes: Any) -> Drift:
        """Without an inverse, it takes the direction in which most asymptotes lie: outwards."""
        change = slopes(x)
        direction = change / _largest(change)
        gauge = direction / _dot(abs(direction), errors)
        return Drift(x / _dot(gauge, change), gauge)

    return Linearised(value, terms, undo, lambda errors: jnp.zeros_like(x), drift, False)


class Root(NamedTuple):
    """What the search found for each system.

    Attributes:
        x: The best point that rounding does not leave undetermined, as it does on an asymptote.
        miss: Its largest residual, relative to the terms that this sums. Infinite if it has none.
        span: The length of Newton's step from it.
        drift: The move from it that rounding hides best.
        safe: A point where the function and its slopes are finite, if any was met.
    """

    x: Any
    miss: Any
    span: Any
    drift: Drift
    safe: Any

    @property
    def is_loose(self) -> Any:
        """Whether the drift is over half the digits of some element."""
        eps = epsilon(self.x.dtype)
        return (abs(self.drift.move) > eps**0.5 * jnp.maximum(abs(self.x), eps**2)).any(
            -1, keepdims=True
        )


class _NewtonState(NamedTuple):
    """Each system's state. An attempt has taken `age` steps, of which `slow` ones gained little."""

    x: Any
    attempt: Any
    age: Any
    slow: Any
    done: Any
    has_safe: Any
    root: Root


def search(
    f: Rows, linearised: Callable[[Any], Linearised], y: Any, low: Any, high: Any, roundoff: Any
) -> Root:
    """Looks for an `x` between `low` and `high`. `roundoff` is the coarsest rounding in `f`."""
    eps = epsilon(y.dtype)
    magnitude = jnp.maximum(_largest(y), 1)

    def step(state: tuple[Any, _NewtonState]) -> tuple[Any, _NewtonState]:
        count, s = state
        near = linearised(s.x)
        residual, reach = near.value - y, jnp.maximum(abs(s.x), 1)
        terms = abs(y) + near.terms(jnp.maximum(abs(s.x), eps**2))
        # Next to a pole, or far out on a wave, a slope would excuse any residual.
        size = jnp.minimum(terms, magnitude / (4 * eps**0.5))
        miss = _largest(jnp.where(residual == 0, 0, residual / size))
        stride = -near.undo(residual)
        is_regular = _all(jnp.isfinite(stride))
        # Towards an asymptote the residual vanishes too, but the steps stay long.
        is_sure = _all((abs(stride) <= reach / 64) & (near.doubt(4 * eps * terms) <= reach / 4))
        # Once the residual could be rounding, only the length of the step shows further progress.
        is_close, was_close, span = miss <= 64 * eps, s.root.miss <= 64 * eps, _largest(stride)
        is_best = is_sure & jnp.where(
            was_close, is_close & (span < s.root.span), miss < s.root.miss
        )
        target, is_slight = jnp.clip(s.x + stride, low, high), span <= 64 * eps * _largest(s.x)
        safe = jnp.where(is_regular & ~s.has_safe, s.x, s.root.safe)
        drift = near.drift(4 * eps * terms, reach)
        best = Root(jnp.where(is_slight, target, s.x), miss, span, drift, safe)
        root = _chosen(is_best, best, s.root._replace(safe=safe))
        # A step across a kink may overshoot, and the next one still improve on a close root.
        rests = was_close & ~(2 * span < s.root.span) & (is_close | (s.root.miss <= 4 * eps))
        done = (is_best & is_slight & (miss <= 4 * eps)) | rests

        def error(value: Any) -> Any:
            """Results that are down to their rounding must not hide the progress of the others."""
            excess = value - y - jnp.clip(value - y, -eps * size, eps * size)
            if not near.is_cheap:
                return excess
            missing = ((0, 0), (0, y.shape[1] - s.x.shape[1]))
            natural = jnp.pad(near.undo(excess) / reach, missing)
            return jnp.where(s.attempt % 3 == 2, excess, natural)

        path = functools.partial(_along, s.x, stride, low, high)
        moves = is_regular & ~(done | s.done | is_close)
        length, ratio = _line_search(lambda t: error(f(path(t))), error(near.value), moves)
        stalls = ~is_regular | (~is_close & (ratio > 0.999))

        # With half of the digits right, slow progress is put down to rounding. The caller checks.
        floor = jnp.where(s.attempt < 4, 0, magnitude)
        is_near = _all(abs(residual) <= jnp.sqrt(2 * roundoff) * jnp.maximum(size, floor))
        is_near &= _all(target == s.x + stride) & (root.miss <= miss)
        slow = s.slow + (is_near & (ratio > 0.5))
        done |= is_near & ~is_close & (stalls | (slow > 8))

        ends = stalls | (s.age >= _STEPS) | ((miss <= 2 * eps) & ~is_sure)
        attempt = s.attempt + ends
        x = jnp.where(ends, _start(attempt, y, low, high), path(length))
        age, slow = (jnp.where(ends, 0, n) for n in (s.age + 1, slow))
        done |= attempt >= MAX_ATTEMPTS
        new = _NewtonState(x, attempt, age, slow, done, s.has_safe | is_regular, root)
        return count + 1, _chosen(s.done, s, new)

    zero = jnp.zeros_like(magnitude, np.int32)
    x = _start(zero, y, low, high)
    hopeless = ~_all(jnp.isfinite(y))
    nothing = Root(x, magnitude + np.inf, magnitude + np.inf, Drift(jnp.zeros_like(x), y), x)
    first = _NewtonState(x, zero, zero, zero, hopeless, zero > 0, nothing)
    state = _like((_counter(y), first), y)
    root = lax.while_loop(lambda s: (s[0] < MAX_STEPS) & ~s[1].done.all(), step, state)[1].root
    return root._replace(miss=jnp.where(_levels_off(f, y, root, low, high), np.inf, root.miss))


def _levels_off(f: Rows, y: Any, root: Root, low: Any, high: Any) -> Any:
    """Whether `f` stays within rounding of `y` on one side of the root, as along an asymptote.

    The slopes at the root cannot show that: a search stops where they are still large enough. So
    `f` is evaluated further and further out, but only if the root is loose.
    """
    eps = epsilon(y.dtype)
    x, (move, gauge) = root.x, root.drift

    def is_flat(length: Any) -> Any:
        free = x + length * move
        point = jnp.clip(free, low, high)
        progress = jnp.sign(length) * _dot(gauge, f(point) - y)
        is_blocked = ~_all(point == free) | jnp.isnan(progress)
        is_beside = _all(abs(point - x) <= jnp.maximum(abs(x), 1) / 64)
        # Far away, a change no longer shows that the root is determined.
        counts = is_beside | (abs(length) <= 4)
        return ~((counts & (progress >= 1)) | (is_blocked & is_beside))

    def step(state: Any) -> Any:
        length, flat = state
        return 4 * length, flat & lax.map(is_flat, length * np.array([1, -1], x.dtype))

    first = _like((4 + _counter(y).astype(x.dtype), jnp.stack([root.is_loose] * 2)), y)
    flat = lax.while_loop(lambda s: (s[0] <= _FLATTER) & s[1].any(), step, first)[1]
    # Far out, the slopes are noise and so is the drift. The ray through the root needs neither.
    size = _largest(x)
    other = x / size * jnp.where(size > 2, size / 2, jnp.maximum(2 * size, 1))
    is_other = _all((low <= other) & (other <= high)) & ~_all(other == 0)
    here, there = lax.map(f, jnp.stack([x, other]))
    return flat.any(0) | (is_other & _all(abs(there - here) <= 8 * eps * abs(y)))


def has_slopes(f: Rows, x: Any, y: Any, jacobians: Any, tolerance: Any) -> Any:
    """Whether finite differences bear out the Jacobians at `x`, where `f` gives `y`.

    Long steps meet curvature and kinks, and short ones noise, so ever shorter ones are tried. Two
    in a row must agree, since one may by chance. Changes are compared once the Jacobian has undone
    them, as the log-determinant depends on relative errors, however small an output is.
    """
    # One direction may miss an error, by lying across the row that has it.
    shares = np.random.default_rng(0).uniform(0.1, 1, (min(x.shape[1], _PROBES), x.shape[1]))
    scale = jnp.maximum(abs(x), abs(x).mean(-1, keepdims=True) / 8 + 0.5)
    undo, sides = dense(y, jacobians).undo, np.array([1, -1], x.dtype)

    def holds(probe: Any) -> Any:
        def error(length: Any) -> Any:
            return undo(f(x + length * probe * scale) - y) / (length * scale) - probe

        def step(state: Any) -> Any:
            count, length, before, run = state
            errors = lax.map(error, length * sides)
            # Extrapolations to a length of zero: from each side alone, and from both.
            central, change = errors.mean(0), errors - before
            estimates = [*(errors + change), central, central + change.mean(0) / 3]
            agrees = functools.reduce(jnp.minimum, map(_largest, estimates)) <= tolerance
            return count + 1, length / 2, errors, jnp.where(agrees | (run > 1), run + 1, 0)

        unknown, none = jnp.stack([x, x]) * np.nan, jnp.zeros_like(x[:, :1], np.int32)
        first = _like((_counter(x), jnp.asarray(1 / 4, x.dtype), unknown, none), y)
        return lax.while_loop(lambda s: (s[0] < _HALVINGS) & (s[3] < 2).any(), step, first)[3] > 1

    return lax.map(holds, (shares / shares.max(1, keepdims=True)).astype(x.dtype)).all(0)


def _along(x: Any, stride: Any, low: Any, high: Any, length: Any) -> Any:
    """A point on the way. An element that would go well past a bound stops short of it."""
    free = x + length * stride
    edge = jnp.clip(free, low, high)
    return jnp.where(abs(free - edge) <= abs(x - edge) / 64, edge, edge + (x - edge) / 8)


def _line_search(error: Rows, initial: Any, active: Any) -> tuple[Any, Any]:
    """A length at which `error` is small, and its norm there relative to the `initial` one.

    In the tails Newton's step may be wrong by many orders of magnitude, either way. So the length
    is squared until it brackets the best one, which is then bisected on a logarithmic scale.

    The second trial is apart from that. It is the root of the ratio of linear functions that fits
    the first, which may lie backwards, across a pole.
    """
    info, unit = jnp.finfo(initial.dtype), _largest(initial)
    initial = initial / unit
    square = _dot(initial, initial)

    def step(state: Any) -> Any:
        count, active, t, short, long, leap, best, least = state
        leaps = count == 1
        own = error(jnp.where(leaps, leap, t)) / unit
        ratio, left = jnp.sqrt(_dot(own, own) / square), _dot(own, initial) / square
        lands = active & (ratio <= 0.25)
        leapt = active & ~lands, t, short, long, leap, *_chosen(lands, (leap, ratio), (best, least))
        falls_short = (ratio <= least + 1e-3) & (left > 0)
        short, long = jnp.where(falls_short, t, short), jnp.where(falls_short, long, t)
        best, least = _chosen(active & (ratio < least), (t, ratio), (best, least))
        t = jnp.where(short == 0, t * jnp.minimum(t, 0.5), jnp.sqrt(short) * jnp.sqrt(long))
        t = jnp.where(long == np.inf, short * jnp.maximum(short, 2), t)
        width = jnp.where(least < 0.9, 2, jnp.where(least < 0.999, 1.1, 1.002))
        active &= (least > 0.25) & (long > width * short) & (long > info.tiny) & (short < info.max)
        leap = jnp.nan_to_num((1 - left) / (1 - 2 * left), nan=0, posinf=0, neginf=0)
        tried = active, jnp.clip(t, info.tiny, info.max), short, long, leap, best, least
        return count + 1, *_chosen(leaps, leapt, tried)

    one = jnp.ones_like(unit)
    first = _like((_counter(one), active, one, 0 * one, np.inf * one, one, one, one), initial)
    return lax.while_loop(lambda s: (s[0] < _TRIALS) & s[1].any(), step, first)[-2:]


def _start(attempt: Any, y: Any, low: Any, high: Any) -> Any:
    """Where an attempt starts: at `y` itself, at an ordinary point, and then further afield."""
    k, rates = attempt.astype(y.dtype), np.random.default_rng(0).uniform(size=(4, low.shape[1]))
    a, b, c, d = rates.astype(y.dtype)
    share, coin = 0.05 + 0.9 * (k * (a + k * b) % 1), k * (c + k * d) % 1  # As good as random.
    is_negative = jnp.where(attempt % 2 == 0, coin < 0.5, attempt % 8 == 7)
    turn, size = attempt % (len(_SCALES) + 2) - len(_SCALES), _largest(y)
    scale = _dot(turn == np.arange(-len(_SCALES), 0), np.array(_SCALES, y.dtype))
    scale = jnp.where(turn < 0, scale, jnp.where(turn == 0, size, 1 / size))
    point = jnp.where(is_negative, -scale, scale) * share
    edge = jnp.where(abs(low) <= abs(high), low, high)
    inwards = jnp.minimum(abs(point) * jnp.maximum(abs(edge), 1), share * (high - low))
    folded = jnp.where(edge == low, low + inwards, high - inwards)
    point = jnp.where((low < point) & (point < high), point, folded)
    is_spread = jnp.isfinite(high - low) & (attempt % 4 != 1)
    point = jnp.where(is_spread, low + share * (high - low), point)
    point = jnp.where(attempt == 0, interior(low, high, jnp, y.dtype), point)
    if y.shape != low.shape:
        return point
    return jnp.where((attempt == 0) & (low < y) & (y < high), y, point)


def _chosen(condition: Any, a: Any, b: Any) -> Any:
    return jax.tree.map(functools.partial(jnp.where, condition), a, b)


def _like(tree: Any, x: Any) -> Any:
    """Typed as varying over the devices that `x` does, as the state of a loop must be."""
    return jax.tree.map(lambda leaf: _jax.vary(jnp.asarray(leaf), _jax.varying(x)), tree)


def _counter(x: Any) -> Any:
    """Zero. A bare 0 has no mesh, which `vmap` may need."""
    return jnp.zeros_like(x[:, 0], np.int32).sum()


def _dot(a: Any, b: Any) -> Any:
    return (a * b).sum(-1, keepdims=True)


def _all(x: Any) -> Any:
    return x.all(-1, keepdims=True)


def _largest(x: Any) -> Any:
    """The largest size in each row. It is infinite for a NaN, and never zero."""
    sizes = jnp.where(jnp.isnan(x), np.inf, abs(x))
    return sizes.max(-1, keepdims=True, initial=jnp.finfo(x.dtype).tiny)
