"""The planner's bounds hold for every input, and do not depend on how they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jacobians import table
from jax import lax

from jaxharvest._inverse.facts.bounds import bounds, declare
from jaxharvest._inverse.facts.intervals import CURVES
from jaxharvest._inverse.graph.graph import GraphSetting, Var
from jaxharvest._inverse.lowering.normalise import normalise


def bounds_of(f, low, high, shape):
    x = Var(jax.core.ShapedArray(shape, np.float32), live=True)
    declare(x, low, high)
    (y,) = normalise(jax.make_jaxpr(f)(x.aval), [x], GraphSetting()).outputs
    return [np.broadcast_to(field, y.shape) for field in bounds(y)]


FUNCTIONS = {name: getattr(lax, name) for name in [*CURVES, "sin", "cos"] if hasattr(lax, name)} | {
    "ndtr": jax.scipy.special.ndtr,
    "logit": jax.scipy.special.logit,
    "softplus": jax.nn.softplus,
    "abs": jnp.abs,
    "inverse square": lambda x: x**-2,
    "cube": lambda x: x**3,
}


@pytest.mark.sample(4)
@pytest.mark.parametrize(**table(FUNCTIONS))
def test_bounds_hold_every_value(case):
    low, high = np.float32([[-3, -0.9, -0.5, 0, 0.25, 1], [-1, 0, 0.75, 0.5, 2, 5]])
    least, most, nonzero = bounds_of(case, low, high, low.shape)
    values = np.asarray(case(jnp.asarray(np.linspace(low, high, 101))))
    slack = 1e-5 * (1 + abs(values))
    with np.errstate(invalid="ignore"):
        assert not ((values + slack < least) | (values - slack > most)).any()
    assert not (nonzero & (values == 0)).any()


MASKED = {
    "products": lambda x, a, b: jnp.exp(x * a) * (1 - b) - a,
    "choices": lambda x, a, b: jnp.where(a > 0, x * b, jnp.where(b > 0, 0, -x)),
    "movement": lambda x, a, b: jnp.stack([(x * a)[::-1], x + b], -1).ravel()[::2] * b,
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(MASKED))
def test_a_large_array_has_the_bounds_of_a_small_one(case):
    def found(repeats):
        a, b = (jnp.asarray(np.tile(np.float32(m), repeats)) for m in ([0, 0, 1, 1], [0, 1, 0, 1]))
        return bounds_of(lambda x: case(x, a, b), 1, 2, a.shape)

    for small, large in zip(found(1), found(2**15), strict=True):
        np.testing.assert_array_equal(large, np.tile(small, 2**15))
