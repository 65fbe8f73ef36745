"""Solves a linear system that is known only as a `matvec`, from a guess that may be wrong.

A guess is kept only if it satisfies the very system that is being solved, which costs one product.
Otherwise conjugate gradients on the normal equations take over. They work for any regular matrix,
and hold only a few vectors. The loops that they need make no trip if the guess is right.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax

Linear = Callable[[Any], Any]

MAX_STEPS = 20_000
_PROBES = 8


def solve(matrix: Linear, guess: Linear, tolerance: Any, b: Any) -> Any:
    """The `v` with `matrix(v) == b`, or NaN. It has derivatives and a transpose.

    Args:
        matrix: Multiplies a vector by the matrix.
        guess: A linear function that may undo the transpose of `matrix`.
        tolerance: The relative error that a product may have.
        b: A vector.
    """

    def solver(guess: Linear) -> Callable[[Linear, Any], Any]:
        def refined(matrix: Linear, b: Any) -> Any:
            try:
                v = guess(b)
            except (ValueError, NotImplementedError):  # It has no transpose.
                v = jnp.zeros_like(b)
            return _refined(matrix, b, v, tolerance)

        if not _jax.varying(b):
            return refined
        # In a `shard_map`, JAX retypes what a solver closes over. Only a call tolerates that.
        return lambda matrix, b: jax.jit(functools.partial(refined, jax.jit(matrix)))(b)

    return lax.custom_linear_solve(matrix, b, solver(_transposed(guess)), solver(guess))


def _transposed(f: Linear) -> Linear:
    return lambda v: jax.linear_transpose(f, v)(v)[0]


def _refined(matrix: Linear, b: Any, v: Any, tolerance: Any) -> Any:
    r, size = b - matrix(v), abs(b).max()
    noise = np.random.default_rng(0).uniform(-1, 1, b.shape).astype(b.dtype)

    def terms(f: Linear, v: Any, more: Callable[[Any], Any]) -> Any:
        """A lower bound on the terms that `f(v)` sums. It probes while `more(bound)`."""

        def probe(state: Any) -> Any:
            return state[0] + 1, jnp.maximum(state[1], abs(f(v * jnp.roll(noise, state[0]))))

        start = jnp.zeros_like(size, int), jnp.zeros_like(b)
        return lax.while_loop(lambda s: (s[0] < _PROBES) & more(s[1]), probe, start)[1]

    def misses(terms: Any) -> Any:
        return ~(jnp.isfinite(r) & (abs(r) <= tolerance * (size + terms))).all()

    wrong = misses(terms(matrix, v, misses))
    # The iteration converges far sooner on a matrix whose rows and columns are scaled to 1.
    rows = 1 / terms(matrix, jnp.ones_like(b), lambda _: wrong)
    columns = 1 / terms(_transposed(matrix), rows, lambda _: wrong)
    # A wild guess would leave its rounding in the result.
    helps = abs(r).max() < size
    start, left = jnp.where(helps, v, 0), rows * jnp.where(helps, r, b)
    unit = abs(left).max()  # Squares of small cotangents would underflow.
    goal = jnp.where(wrong, rows * (size / unit) * (tolerance / 16), jnp.inf).astype(b.dtype)
    change = _least_squares(lambda z: rows * matrix(columns * z), left / unit, goal)
    found = jnp.where(size == 0, 0, start + columns * change * unit)
    return jnp.where(wrong, found, v)


def _least_squares(matrix: Linear, b: Any, goal: Any) -> Any:
    """Iterates until each residual is within its goal. The result is NaN if that never happens."""

    def step(state: Any) -> Any:
        count, v, r, direction, last = state
        slope = _transposed(matrix)(r)
        steepness = jnp.sum(slope**2)
        direction = slope + steepness / last * direction
        image = matrix(direction)
        length = steepness / jnp.sum(image**2)
        return count + 1, v + length * direction, r - length * image, direction, steepness

    def goes_on(state: Any) -> Any:
        return (state[0] < MAX_STEPS) & (abs(state[2]) > goal).any()

    zeros = jnp.zeros_like(b)
    start = jnp.zeros_like(b[0], int), zeros, b, zeros, jnp.ones_like(b[0])
    _, v, r, _, _ = lax.while_loop(goes_on, step, start)
    return jnp.where((abs(r) <= goal).all(), v, jnp.nan)
