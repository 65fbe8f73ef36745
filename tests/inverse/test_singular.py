"""A singular matrix that the function computes is told from its rounding errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import table
from jax import lax, nn

import jaxharvest as jh


def projection(k, times=1):
    return jnp.eye(len(k)) - times * jnp.outer(k[0], k[0]) / (k[0] @ k[0])


SINGULAR = {
    "projection": projection,
    "generator": lambda k: jnp.eye(len(k)) - nn.softmax(k),
    "covariance": lambda k: jnp.diag(p := nn.softmax(k[0])) - jnp.outer(p, p),
    "centred": lambda k: k - k.mean(0),
    "laplacian": lambda k: jnp.diag(jnp.exp(k).sum(1)) - jnp.exp(k),
    "triangular": lambda k: jnp.tril(k).at[0, 0].set(nn.softmax(k[0]).sum() - 1),
}


def shifted(matrix, by):
    return matrix - by(matrix) * jnp.eye(len(matrix))


def beside(basis, left_inverse):
    return jnp.eye(len(basis)) - basis @ left_inverse(basis)


def deflated(k):
    u, s, vt = jnp.linalg.svd(k)
    return k - s[-1] * jnp.outer(u[:, -1], vt[-1])


FACTORISED = {
    "eigenvalue": lambda k: shifted(k + k.T, lambda s: jnp.linalg.eigvalsh(s)[0]),
    "small eigenvalue": lambda k: shifted(k @ k.T, lambda s: jnp.linalg.eigvalsh(s).min()),
    "spectral radius": lambda k: shifted(jnp.exp(k), lambda p: abs(jnp.linalg.eigvals(p)).max()),
    "norm": lambda k: shifted(k.T @ k, lambda _: jnp.linalg.norm(k, 2) ** 2),
    "deflated": deflated,
    "qr": lambda k: beside(jnp.linalg.qr(k)[0][:, :1], jnp.transpose),
    "solve": lambda k: beside(k[:, 1:], lambda b: jnp.linalg.solve(b.T @ b, b.T)),
    "pinv": lambda k: beside(k[:, 1:], jnp.linalg.pinv),
}
REGULAR = {
    "cayley": lambda k: 2 * jnp.linalg.inv(jnp.eye(len(k)) + k - k.T) - jnp.eye(len(k)),
    "above the spectrum": lambda k: shifted(k + k.T, lambda s: jnp.linalg.eigvalsh(s)[0] - 0.1),
    "reflection": lambda k: projection(k, 2),
    "gram": lambda k: k @ k.T + jnp.eye(len(k)) / 100,
    "factors": lambda k: (jnp.tril(k, -1) + jnp.eye(len(k))) @ jnp.triu(jnp.exp(k / 3)),
}
USES = {
    "product": lambda a, x: a @ x,
    "region": lambda a, x: a @ x + (a @ x) / 2,
    "solve": jnp.linalg.solve,
    "scan": lambda a, x: lax.scan(lambda x, a: (a @ x, None), x, a[None])[0],
}


def log_dets(matrix, use, size):
    def f(x, k):
        return USES[use](matrix(k), x)

    def both(k):
        return -jh.ildj(f)(x, k=k), jh.call_and_ldj(f)(x, k=k)[1]

    x, ks = jnp.ones(size), np.random.default_rng(0).normal(size=(2000, size, size))
    return ks, jax.jit(jax.vmap(both))(np.float32(ks))


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "use", "size"),
    [
        (name, use, size) if (i, size) == (j, 2) else slow(name, use, size)
        for i, name in enumerate(SINGULAR)
        for j, use in enumerate(USES)
        for size in (2, 5)[: 1 + (j == 0)]
    ],
)
def test_a_computed_singular_matrix_is_invalid(name, use, size):
    assert np.isnan(log_dets(SINGULAR[name], use, size)[1]).all()


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(**table(FACTORISED))
def test_so_is_one_that_linear_algebra_computes(case, size):
    assert np.isnan(log_dets(case, "product", size)[1]).all()


@pytest.mark.slow
def test_so_is_one_with_an_entry_that_cancels_wholly():
    ks = np.zeros((2000, 2, 2), np.float32)
    ks[:, 0] = np.stack([np.ones(2000), np.geomspace(1e-5, 1e-2, 2000)], -1)
    inverse = jh.inverse(lambda x, k: projection(k) @ x)
    assert np.isnan(jax.jit(jax.vmap(lambda k: inverse(jnp.ones(2), k=k)))(ks)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("use", "size"), [("product", 2), *(slow(use, 5) for use in USES)])
@pytest.mark.parametrize(**table(REGULAR))
def test_a_computed_regular_matrix_is_not(case, use, size):
    ks, found = log_dets(case, use, size)
    with jax.enable_x64():
        jacobians = jax.vmap(lambda k: jax.jacfwd(USES[use], 1)(case(k), np.ones(size)))(ks)
    expected = np.linalg.slogdet(np.asarray(jacobians))[1]
    same(found, (expected, expected), 1e-3)


@pytest.mark.sample(1)
@pytest.mark.parametrize("use", ["product", "region"])
@pytest.mark.slow
def test_one_that_is_computed_from_constants_is_refused(use):
    k = np.float32([[1, 0.03], [0, 0]])
    with refused("singular"):
        jh.inverse(lambda x: USES[use](projection(jnp.asarray(k)), x))(jnp.ones(2))
