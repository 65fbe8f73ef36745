"""Solves with a stack of matrices, from one factorisation that the log-determinant shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..facts.precision import epsilon
from .rounding import exact, is_tracking, snapped
from .run import Run


class Factors(NamedTuple):
    """A stack of factored matrices.

    Attributes:
        ok: Whether each is regular, beyond what rounding could explain.
        log_det: The log|det| of each.
        solve: Takes right-hand sides `[..., rows, vectors]` to solutions.
    """

    ok: Any
    log_det: Any
    solve: Callable[[Any], Any]

    def solve_sharded(self, y: Any) -> Any:
        """Like `solve`, but vectors that are split over devices stay where they are.

        XLA splits a product with the inverse matrix, where it would gather for a triangular solve.
        """
        mesh = jax.typeof(y).sharding.mesh
        if all(mesh.shape[axis] == 1 for axis in (*mesh.auto_axes, *mesh.explicit_axes)):
            return self.solve(y)
        return matmul(self._inverse(y), y)

    def solve_errors(self, y: Any) -> Any:
        """Like `solve`, in a form through which the errors of `y` can be tracked."""
        return matmul(exact(self._inverse(y)), y)

    def _inverse(self, y: Any) -> Any:
        eye = jnp.eye(y.shape[-2], dtype=y.dtype)
        return self.solve(jnp.broadcast_to(eye, (*self.ok.shape, *eye.shape)))


Factor = Callable[..., Factors]


# Rounding may move each entry of a matrix by this many times eps, relative to the terms it sums.
ROUNDINGS = 4


def factor(a: Any, sizes: Any = None, errors: Any = None) -> Factors:
    """Factors a stack of matrices. A tall one is solved by least squares, and has no determinant.

    If the entries were computed, `sizes` says how large they would be without cancellation,
    and `errors` how far rounding may have moved them (`recipes.py`).
    """
    rows, columns = a.shape[-2:]
    sizes = lax.stop_gradient(jnp.abs(a) if sizes is None else jnp.maximum(jnp.abs(a), sizes))
    rounding = ROUNDINGS * epsilon(a.dtype)
    # An entry that has cancelled must not be scaled up as if its digits meant something.
    units = sizes if errors is None else jnp.maximum(sizes, errors / rounding)
    if rows == 1:
        return _diagonal_of(a, lambda y: y / a)._replace(ok=(abs(a) > rounding * units)[..., 0, 0])
    # Rows and columns are scaled to 1, so that mere units do not make a matrix look singular.
    by_row = _scale(units, -1)
    by_column = _scale(units * by_row, -2)
    scaled = a * by_row * by_column
    triangle, solve, solve_transposed = _lu(scaled) if rows == columns else _qr(scaled)
    noise = rounding * _norm(sizes * by_row * by_column) / columns**0.5
    gain, left, right = _least_gain(scaled, solve, solve_transposed)
    if errors is not None:  # To first order, each moves the singular value by this much.
        noise = jnp.maximum(noise, _norm(left * (errors * by_row * by_column) * right.mT))
    ok = gain > noise
    if is_tracking():
        weighted = a * exact(by_row * by_column)
        ok &= snapped(matmul(exact(left.mT), matmul(weighted, exact(right)))) != 0
    log_det = _diagonal_of(triangle, solve).log_det
    log_det -= jnp.log(by_row).sum((-2, -1)) + jnp.log(by_column).sum((-2, -1))
    return Factors(ok[..., 0, 0], log_det, lambda y: by_column.mT * solve(by_row * y))


def log_abs_det(a: Any) -> Any:
    """As `slogdet`, whose formula for two rows overflows unless they are scaled first."""
    if a.shape[-1] != 2:
        return jnp.linalg.slogdet(a)[1]
    tiny = float(jnp.finfo(a.dtype).tiny)
    sizes = jnp.clip(lax.stop_gradient(abs(a)).max(-1), tiny, 1 / tiny)
    return jnp.linalg.slogdet(a * (1 / sizes)[..., None])[1] + jnp.log(sizes).sum(-1)


def _scale(sizes: Any, axis: int) -> Any:
    largest = sizes.max(axis, keepdims=True)
    return 1 / jnp.where(largest > 0, largest, 1)


def _lu(a: Any) -> tuple[Any, Any, Any]:
    """The factor whose diagonal gives the determinant, and solvers for `a` and its transpose."""
    lu, _, order = lax.linalg.lu(a)

    def permuted(y: Any, order: Any) -> Any:
        return jnp.take_along_axis(y, order[..., None], -2, mode="promise_in_bounds")

    def solve(y: Any) -> Any:
        return _substitute(lu, _substitute(lu, permuted(y, order), lower=True, unit_diagonal=True))

    def solve_transposed(y: Any) -> Any:
        y = _substitute(lu, y, transpose_a=True)
        y = _substitute(lu, y, lower=True, unit_diagonal=True, transpose_a=True)
        return permuted(y, jnp.argsort(order))

    return lu, solve, solve_transposed


def _qr(a: Any) -> tuple[Any, Any, Any]:
    q, r = lax.linalg.qr(a, full_matrices=False)
    return (
        r,
        lambda y: _substitute(r, matmul(q.mT, y)),
        lambda y: matmul(q, _substitute(r, y, transpose_a=True)),
    )


def _least_gain(a: Any, solve: Any, solve_transposed: Any) -> Any:
    """Estimates the smallest singular value and its two vectors, by a step of inverse iteration.

    Pivots cannot tell: those of a singular matrix may be a thousand times the precision. The
    factors have rounding errors of their own, so the direction found is also tried on `a` itself.
    """
    start = np.random.default_rng(0).normal(size=(a.shape[-1], 1)).astype(a.dtype)
    half = solve_transposed(start)
    direction = solve(left := half / _norm(half))
    length = _norm(direction)
    gain = jnp.minimum(1, _norm(matmul(a, direction))) / length
    return lax.stop_gradient((gain, left, direction / length))


def _norm(x: Any) -> Any:
    return jnp.sqrt(jnp.square(x).sum((-2, -1), keepdims=True))


def _substitute(a: Any, y: Any, **options: bool) -> Any:
    batch = jnp.broadcast_shapes(a.shape[:-2], y.shape[:-2])
    a, y = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, y))
    return lax.linalg.triangular_solve(a, y, left_side=True, **options)


def matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _diagonal_of(a: Any, solve: Callable[[Any], Any], errors: Any = None) -> Factors:
    def diagonal(a: Any) -> Any:
        return jnp.abs(jnp.where(np.eye(a.shape[-1], dtype=bool), a, 0).sum(-1))

    sizes = diagonal(a)
    ok = snapped(sizes) != 0 if errors is None else sizes > diagonal(errors)
    return Factors(ok.all(-1), jnp.log(sizes).sum(-1), solve)


def triangular(a: Any, lower: bool, errors: Any = None) -> Factors:
    return _diagonal_of(a, lambda y: _substitute(a, y, lower=lower), errors)


def inverted(a: Any, errors: Any = None) -> Factors:
    """The factors of the inverse of a triangular matrix."""
    ok, log_det, solve = _diagonal_of(a, lambda y: matmul(a, y), errors)
    return Factors(ok, -log_det, solve)


def guarded(run: Run, how: Factor, a: Any, active: Any, failure: str, **noise: Any) -> Factors:
    """Factors the `active` matrices, which must be regular. The others become the identity."""
    eye = np.eye(*a.shape[-2:], dtype=a.dtype)
    if active is not None:
        a = jnp.where(active[..., None, None], a, eye)
        noise = jax.tree.map(lambda x: jnp.where(active[..., None, None], x, 0), noise)
    factors = how(lax.stop_gradient(a) if run.mode.mends else a, **noise)
    run.require(factors.ok, failure)
    return how(jnp.where(factors.ok[..., None, None], a, eye)) if run.mode.mends else factors


def precise(x: Any) -> Any:
    """`x` in at least single precision: LAPACK and several special functions have no half."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
