"""Solves with a stack of matrices, from one factorisation that the log-determinant shares."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .run import Run


class Factors(NamedTuple):
    """For each matrix, whether it can be inverted, and its log|det|.

    Attributes:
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
        eye = jnp.eye(y.shape[-2], dtype=y.dtype)
        inverse = self.solve(jnp.broadcast_to(eye, (*self.ok.shape, *eye.shape)))
        return matmul(inverse, y)


Factor = Callable[[Any], Factors]


def factor(a: Any) -> Factors:
    """A tall matrix gets the least-squares solution, and no meaningful log-determinant."""
    rows, columns = a.shape[-2:]
    if rows == 1:
        return _diagonal_of(a, lambda y: y / a)
    # Rows and columns are scaled to 1, so that mere units do not make a matrix look singular.
    by_row = _scale(a, -1)
    by_column = _scale(a * by_row, -2)
    scaled = a * by_row * by_column
    inner = _lu(scaled) if rows == columns else _qr(scaled)
    log_det = inner.log_det - jnp.log(by_row).sum((-2, -1)) - jnp.log(by_column).sum((-2, -1))
    return Factors(inner.ok, log_det, lambda y: by_column.mT * inner.solve(by_row * y))


def _scale(a: Any, axis: int) -> Any:
    largest = jnp.abs(lax.stop_gradient(a)).max(axis, keepdims=True)
    return 1 / jnp.where(largest > 0, largest, 1)


def _lu(a: Any) -> Factors:
    lu, _, order = lax.linalg.lu(a)

    def solve(y: Any) -> Any:
        y = jnp.take_along_axis(y, order[..., None], -2, mode="promise_in_bounds")
        return _substitute(lu, _substitute(lu, y, lower=True, unit_diagonal=True))

    return _diagonal_of(lu, solve)._replace(ok=_is_regular(lu))


def _qr(a: Any) -> Factors:
    q, r = lax.linalg.qr(a, full_matrices=False)
    solve = lambda y: _substitute(r, matmul(q.mT, y))  # noqa: E731
    return _diagonal_of(r, solve)._replace(ok=_is_regular(r))


def _is_regular(upper: Any) -> Any:
    """Whether the smallest singular value of the upper triangle stands out from rounding error.

    Pivots cannot tell: those of a singular matrix may be a thousand times the precision. One step
    of inverse iteration can, and takes only quadratic time.
    """
    upper, size = lax.stop_gradient(upper), upper.shape[-1]
    start = np.random.default_rng(0).normal(size=(size, 1)).astype(upper.dtype)
    half = _substitute(upper, start, transpose_a=True)
    growth = _norm(_substitute(upper, half / _norm(half))) * _norm(jnp.triu(upper)) / size**0.5
    return growth[..., 0, 0] * jnp.finfo(upper.dtype).eps < 0.25


def _norm(x: Any) -> Any:
    return jnp.sqrt(jnp.square(x).sum((-2, -1), keepdims=True))


def _substitute(a: Any, y: Any, **options: bool) -> Any:
    batch = jnp.broadcast_shapes(a.shape[:-2], y.shape[:-2])
    a, y = (jnp.broadcast_to(x, batch + x.shape[-2:]) for x in (a, y))
    return lax.linalg.triangular_solve(a, y, left_side=True, **options)


def matmul(a: Any, b: Any) -> Any:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def _diagonal_of(a: Any, solve: Callable[[Any], Any]) -> Factors:
    diagonal = jnp.where(np.eye(a.shape[-1], dtype=bool), a, 0).sum(-1)
    return Factors((diagonal != 0).all(-1), jnp.log(jnp.abs(diagonal)).sum(-1), solve)


def triangular(a: Any, lower: bool) -> Factors:
    return _diagonal_of(a, lambda y: _substitute(a, y, lower=lower))


def inverted(a: Any) -> Factors:
    """The factors of the inverse of a triangular matrix."""
    ok, log_det, solve = _diagonal_of(a, lambda y: matmul(a, y))
    return Factors(ok, -log_det, solve)


def guarded(run: Run, how: Factor, a: Any, active: Any, failure: str) -> Factors:
    """Factors the `active` matrices, which must be regular. The others become the identity."""
    eye = np.eye(*a.shape[-2:], dtype=a.dtype)
    if active is not None:
        a = jnp.where(active[..., None, None], a, eye)
    factors = how(lax.stop_gradient(a) if run.mode.mends else a)
    run.require(factors.ok, failure)
    return how(jnp.where(factors.ok[..., None, None], a, eye)) if run.mode.mends else factors


def precise(x: Any) -> Any:
    """LAPACK and several special functions have no half precision."""
    x = jnp.asarray(x)
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))
