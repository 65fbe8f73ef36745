"""What only XLA's optimisations can get wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import points, table
from jax import lax

import jaxharvest as jh


def in_a_window(g):
    return lambda x, i: lax.dynamic_update_slice(x, g(lax.dynamic_slice(x, (i,), (2,))), (i,))


UPDATES = {
    "mixed": in_a_window(lambda b: b + 0.5 * b[::-1]),
    "flipped": in_a_window(lambda b: 2 * b[::-1]),
    "row": lambda x, i: (m := x.reshape(2, 2)).at[i].add(0.5 * m[i, ::-1]).ravel(),
    "added": lambda x, i: x + lax.dynamic_update_slice(jnp.zeros(4), 0.5 * x[:2], (i,)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(UPDATES))
@pytest.mark.slow
def test_an_update_that_overlaps_its_source(case):
    x = points(4)
    # The oracle runs without `jit`, since it is open to the same fault.
    jacobian = np.stack([case(jnp.asarray(column), 1) for column in np.eye(4)], 1)
    inverse = jax.jit(jh.inverse_and_ildj(case))
    expected = np.linalg.slogdet(jacobian)[1]
    same(inverse(jacobian @ x, i=1), (x, -expected), 1e-5)
    same(jax.jit(jh.call_and_ldj(case))(x, i=1), (jacobian @ x, expected), 1e-5)
