"""Pickling copies the primitive that a handler closes over, and JAX cannot compile a copy."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jaxharvest as jh

triple_p = Primitive("triple")
triple_p.def_impl(lambda x: 3 * x)
triple_p.def_abstract_eval(lambda x: x)
mlir.register_lowering(triple_p, mlir.lower_fun(lambda x: 3 * x, multiple_results=False))


def counting(primitive):
    return lambda n, *xs, **params: (primitive.bind(*xs, **params), n + 1)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("f", "key", "primitive"),
    [
        (lambda x: jnp.sin(x), lax.sin_p, lax.sin_p),
        (lambda x: jnp.dot(x, x), "dot_general", lax.dot_general_p),
        (jax.vmap(lambda x: lax.psum(x, "i"), axis_name="i"), lax.psum_p, lax.psum_p),
        (lambda x: triple_p.bind(x), triple_p, triple_p),
    ],
)
def test_a_handler_that_closes_over_its_primitive(f, key, primitive):
    x, copy = np.arange(2, dtype=np.float32), jh.handle(f, {key: counting(primitive)})
    want = f(x), 1
    for _ in range(2):
        copy = cloudpickle.loads(cloudpickle.dumps(copy))
        same(copy(0, x), want)
        same(jax.jit(copy)(0, x), want)
    assert "bind" not in vars(primitive)
