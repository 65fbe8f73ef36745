"""Tolerances follow the precision of the program's matrix products.

A CPU rounds as a TPU does only under an explicit algorithm, and only products with a vector. So
these tests go through a batch with `lax.map`.
"""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import log_det, matrix, points
from jax import lax, nn
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

N = 6
X = np.float32(points(200, N))
V = np.float32([matrix(N, N, seed=seed) / 1.8 for seed in range(2)])
ROTATION = np.float32(np.linalg.qr(points(N, N))[0])
ILL = np.float32(1 + points(N, N, seed=4) / 100)
TALL = np.float32(points(N + 3, N, seed=3))
LOWER = np.float32(np.tril(np.ones((N, N))) * np.exp(points(2, N, N) - 1.5) + np.eye(N))


@pytest.fixture(autouse=True)
def _as_on_a_tpu():
    with jax.default_matmul_precision("BF16_BF16_F32"):
        yield


def each(f, xs):
    return jax.jit(lambda xs: lax.map(f, xs))(xs)


@pytest.mark.skipif(jax.__version_info__ < (0, 12, 2), reason="An older CPU backend may not round.")
def test_the_products_here_do_round():
    assert 1e-3 < np.abs(each(lambda x: jnp.dot(TALL, x), X) - X @ TALL.T).max() < 1e-1


def block(x):
    return x + jnp.dot(V[1], jnp.tanh(jnp.dot(V[0], x) + 0.3))


def neural(x):
    return jnp.dot(LOWER[1], jnp.arcsinh(jnp.dot(LOWER[0], x)))


def in_half_precision(x):
    return x + jnp.tanh(jnp.dot(jnp.bfloat16(V[0]), x.astype(jnp.bfloat16))).astype(x.dtype)


SQUARE = {
    "contraction": (block, "contractive"),
    "mixed precision": (in_half_precision, "contractive"),
    "oscillating": (lambda x: x + 0.95 * jnp.dot(ROTATION, 9 * jnp.sin(x / 9)), "contractive"),
    "neural": (neural, "monotone"),
    "branches": (lambda x: x + nn.leaky_relu(jnp.dot(V[0, :2], x)[0], 0.2) * V[0, 0], ()),
    "region": (lambda x: x + jnp.dot(V[0], x), ()),
}


def first_is_quick(cases):
    first, *others = cases
    return [first, *(pytest.param(name, marks=pytest.mark.slow) for name in others)]


@pytest.mark.slow
@pytest.mark.parametrize("name", first_is_quick(SQUARE))
def test_valid_values_invert(name):
    f, assume = SQUARE[name]
    x, ildj = each(jh.inverse_and_ildj(f, assume=assume), each(f, X))
    same(x, X, 0.05)
    with jax.default_matmul_precision("highest"):
        same(-ildj, each(lambda x: log_det(f, x), x), 0.05)


@pytest.mark.slow
def test_a_contraction_has_its_gradient():
    gradient = jax.grad(lambda y: jh.inverse(block, assume="contractive")(y).sum())
    jacobians = np.asarray(each(jax.jacfwd(block), X))
    same(each(gradient, each(block, X)), np.linalg.inv(jacobians).sum(1), 0.03)


@pytest.mark.slow
def test_what_is_no_contraction_or_out_of_range_stays_invalid():
    wild = jh.inverse(lambda x: x + 30 * jnp.dot(V[1], jnp.sin(x)), assume="contractive")
    assert np.isnan(each(wild, X)).all()
    bounded = jh.inverse(
        lambda x: jnp.dot(LOWER[1], jnp.tanh(jnp.dot(LOWER[0], x))), assume="monotone"
    )
    assert np.isnan(each(bounded, jnp.asarray(X).at[:, 0].set(1.01 * LOWER[1, 0, 0]))).all()


SURPLUS = {
    "tall": lambda x: jnp.dot(TALL, x),
    "tall, and more": lambda x: jnp.sinh(jnp.dot(TALL, x) / 2 + 0.1),
    "ill-conditioned": lambda x: jnp.append(jnp.sinh(x), jnp.tanh(jnp.dot(ILL, x))),
    "two matrices": lambda x: jnp.append(jnp.dot(V[0], x), jnp.dot(ILL, x)),
    "features": lambda x: jnp.append(jnp.dot(V[0], x), jnp.tanh(jnp.dot(TALL[:3], x))),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", first_is_quick(SURPLUS))
def test_surplus_outputs_agree_to_within_the_rounding_and_no_further(name):
    inverse, y = jh.inverse(SURPLUS[name], X[0]), each(SURPLUS[name], X)
    found = each(
        inverse,
        np.concatenate([y, y + 0.3 * np.abs(y).max(1, keepdims=True) * np.eye(y.shape[1])[-1]]),
    )
    same(found[: len(X)], X, 0.05)
    assert np.isnan(found[len(X) :]).all()


@pytest.mark.slow
def test_full_precision_keeps_the_tight_check():
    with jax.default_matmul_precision(None):
        y = each(SURPLUS["tall"], X).at[:, -1].add(1e-3)
        assert np.isnan(each(jh.inverse(SURPLUS["tall"], X[0]), y)).all()


@pytest.mark.slow
def test_the_edge_of_a_domain_is_valid():
    f, x = lambda x: jnp.dot(V[0], x), np.maximum(X, -1)
    inverse = jh.inverse(f, domain=(-1, None))
    same(each(inverse, each(f, x)), x, 0.03)
    assert np.isnan(each(inverse, each(f, jnp.asarray(x).at[:, 0].set(-1.2)))).all()


@pytest.mark.slow
def test_a_flat_piece_before_a_product():
    f, x = lambda x: jnp.dot(V[0], jnp.clip(x, -2, 2)), jnp.asarray(X)
    same(each(jh.inverse(f), each(f, x)), X, 0.03)
    assert np.isnan(each(jh.inverse(f), each(f, x.at[:, 0].set(3)))).all()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("platform", "precision", "bits"),
    [("tpu", None, 8), ("cuda", None, 11), ("tpu", "high", 15)],
)
def test_where_the_program_says_nothing_the_platform_decides(platform, precision, bits):
    def lowered(platform):
        with jax.default_matmul_precision(precision):
            inverse = jax.jit(jh.inverse(block, assume="contractive"))
            return inverse.trace(X[0]).lower(lowering_platforms=(platform,)).compiler_ir()

    def has_roundoff(module):
        constants = re.findall(r"constant dense<([\d.eE+-]+)> : tensor<f32>", str(module))
        return np.float32(2.0**-bits) in np.float32(constants)

    assert has_roundoff(lowered(platform))
    assert not has_roundoff(lowered("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_surplus_outputs_on_a_mesh(kind):
    f = SURPLUS["tall"]
    inverse, y = jh.inverse(f, X[0], event_ndims=1), each(f, X)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (kind,))):
        for g in (inverse, jax.shard_map(inverse, in_specs=P("d"), out_specs=P("d"))):
            same(jax.jit(g)(jax.device_put(y, P("d"))), X, 0.05)
