"""Rounding that is a parameter of a primitive is refused, as a cast is."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import matrix, points, table
from jax import lax

import jaxharvest as jh

pytestmark = pytest.mark.filterwarnings("ignore:Input type is incompatible:DeprecationWarning")

X, A = np.float32(points(4)), np.float32(matrix(4, 4))
LOWER = np.tril(np.abs(A))
HALF, PREFERRED = jnp.bfloat16, "preferred_element_type"


def dot(x, dtype, a=A):
    return lax.dot(a, x, preferred_element_type=dtype)


def convolved(x, kernel, dtype):
    x = x.reshape(1, kernel.shape[1], -1)
    return lax.conv(x, kernel, (1,), "SAME", preferred_element_type=dtype).ravel()


def scaled(x, dtype):
    return lax.mul(x, np.float32(3), out_dtype=dtype)


CASTS = {
    "product": (dot, PREFERRED),
    "einsum": (lambda x, t: jnp.einsum("ij,j", A, x, preferred_element_type=t), PREFERRED),
    "outer": (lambda x, t: dot(x[None], t, A[:1, :1])[0], PREFERRED),
    "scale": (scaled, "out_dtype"),
    "in a scan": (
        lambda x, t: lax.map(functools.partial(scaled, dtype=t), x.reshape(2, 2)).ravel(),
        "out_dtype",
    ),
}


@pytest.mark.parametrize("dtype", [jnp.int32, HALF])
@pytest.mark.parametrize(**table(CASTS))
def test_a_narrower_result_is_refused(case, dtype):
    f, name = functools.partial(lambda t, x: case[0](x, t), dtype), case[1]
    y = jnp.ones(4, dtype)
    for call in (lambda: jh.inverse(f, X)(y), lambda: jh.call_and_ldj(f)(X)):
        with refused(__file__, "is not injective", f"`{name}` rounds float32 to {y.dtype}"):
            call()


@pytest.mark.parametrize("kernel", [A[..., None], A[:1, None, :3]])
def test_a_convolution_that_rounds_is_refused(kernel):
    with refused("`conv_general_dilated`", "rounds float16 to bfloat16"):
        jh.call_and_ldj(lambda x: convolved(x, np.float16(kernel), HALF))(np.float16(X))


ON_THE_WAY = {
    "affine": lambda x, t: x + dot(x, t),
    "monotone": lambda x, t: jnp.exp(x) + scaled(x, t),
    "ratio": lambda x, t: scaled(x, t) / (x + 5),
    "piecewise": lambda x, t: jnp.where(x > 0, scaled(x, t), x),
    "autoregressive": lambda x, t: scaled(x, t) + jnp.tanh(np.tril(A, -1) @ x),
    "square": lambda x, t: lax.mul(h := jnp.exp(x), h, out_dtype=t),
}


@pytest.mark.parametrize("dtype", [jnp.int32, HALF])
@pytest.mark.parametrize(**table(ON_THE_WAY))
def test_no_solver_passes_through_one(case, dtype):
    with refused("Cannot invert"):
        jh.inverse(lambda x: case(x, dtype).astype(x.dtype))(X)


def test_an_assumption_does_not_excuse_one():
    with refused("`preferred_element_type` rounds"):
        jh.inverse(lambda x: dot(jnp.tanh(x), HALF, LOWER), X, assume="monotone")(X)


@pytest.mark.parametrize(
    "algorithm",
    ["F16_F16_F16", "BF16_BF16_BF16", lax.DotAlgorithm(*[jnp.float8_e5m2] * 2, jnp.float32)],
)
def test_a_narrower_algorithm_is_refused(algorithm):
    with refused("is not injective", "`precision` rounds float32"):
        jh.inverse(lambda x: lax.dot(A, x, precision=algorithm))(X)


def test_narrower_integers_are_refused():
    with refused("`out_dtype` rounds int32 to int8"):
        jh.inverse(lambda x: lax.mul(x, -1, out_dtype=jnp.int8), jnp.int32(0))(jnp.int8(1))


@pytest.mark.slow
def test_a_wider_result_and_a_return_to_the_input_invert():
    x, a = HALF(X), HALF(A)
    same(jh.inverse(lambda x: dot(x, jnp.float32, a), x)(dot(x, jnp.float32, a)), x)
    f = lambda x: dot(x.astype(jnp.float32), HALF)  # noqa: E731
    same(jh.inverse(f)(f(x)), x, 0.03)


def test_a_conditioner_may_round():
    def f(x):
        h = lax.mul(x[:2], x[:2], out_dtype=HALF)
        return x.at[2:].add(h + dot(x[:2], HALF, A[:2, :2]))

    same(jax.jit(jh.inverse(f))(jax.jit(f)(X)), X)
