"""Inverses, determinants and factorisations whose result is unique.

Where PyTorch raises for a singular or indefinite matrix, these give infinities or NaN.
"""

from typing import Any

import jax.numpy as jnp
from jax import lax

from ..tensors import TensorLayout
from .table import aten, rule

rule(aten.linalg_inv, aten.inverse)(lambda out, a: jnp.linalg.inv(a))
rule(aten.linalg_det, aten.det)(lambda out, a: jnp.linalg.det(a))
rule(aten.linalg_slogdet, aten.slogdet)(lambda out, a: tuple(jnp.linalg.slogdet(a)))
rule(aten.linalg_svdvals)(lambda out, a, driver=None: jnp.linalg.svdvals(a))
rule(aten.linalg_eigvalsh)(lambda out, a, side: jnp.linalg.eigvalsh(_hermitian(a, side == "U")))


def _adjoint(a: Any) -> Any:
    return a.mT.conj()


def _hermitian(a: Any, upper: bool) -> Any:
    """PyTorch reads one triangle, and splits the gradient evenly between both."""
    lower, even = jnp.tril(_adjoint(a) if upper else a), (a + _adjoint(a)) / 2
    value = lower + _adjoint(jnp.tril(lower, -1))
    return lax.stop_gradient(value) + (even - lax.stop_gradient(even))


@rule(aten.linalg_cholesky)
def _cholesky(out: TensorLayout, a: Any, upper: bool = False) -> Any:
    return jnp.linalg.cholesky(_hermitian(a, upper), upper=upper)


@rule(aten.logdet)
def _logdet(out: TensorLayout, a: Any) -> Any:
    sign, size = jnp.linalg.slogdet(a)
    return size + jnp.log(sign)


@rule(aten.linalg_solve)
def _solve(out: TensorLayout, a: Any, b: Any, left: bool = True) -> Any:
    if not left:
        return jnp.linalg.solve(a.mT, b.mT).mT
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    return jnp.linalg.solve(a, b[..., None])[..., 0] if is_vector else jnp.linalg.solve(a, b)
