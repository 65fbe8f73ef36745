"""Splines in single precision, with bins that are far flatter or steeper than it resolves."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax


@pytest.mark.parametrize(
    ("bins", "reach"), [(8, 5.0), *(pytest.param(n, 1.0, marks=pytest.mark.slow) for n in (8, 16))]
)
@pytest.mark.slow
def test_a_spline_inverts_all_of_its_own_values(bins, reach):
    def both(x, params):
        return distrax.RationalQuadraticSpline(params, -reach, reach).forward_and_log_det(x)

    rng = np.random.default_rng(0)
    params = np.float32(3 * rng.normal(size=(4000, 3 * bins + 1)))
    x = np.float32(reach / 2 * rng.normal(size=4000))
    y, ldj = jax.jit(both)(x, params)
    inverse = jh.inverse_and_ildj(lambda x, params: both(x, params)[0], assume="monotone")
    found, ildj = jax.jit(jax.vmap(inverse))(y, params=params)
    assert np.isfinite(ildj).all()
    same(jax.jit(both)(found, params)[0], y, 2e-5)
    resolved = np.abs(ldj) < 2
    same(found[resolved], x[resolved], 1e-4)


@pytest.mark.slow
def test_a_gentle_stretch_is_valid_and_a_plateau_is_not():
    def table(x, slope):
        return jnp.interp(x, jnp.array([-9.0, -2, 2, 9]), jnp.array([-6, 1 - slope, 1 + slope, 8]))

    inverse = jax.jit(jh.inverse(table, assume="monotone"))
    assert abs(inverse(1.0, slope=2e-7)) <= 2
    assert np.isnan(inverse(1.0, slope=0.0))
