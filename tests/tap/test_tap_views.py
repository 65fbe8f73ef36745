"""`jh.view`, against the same edits written by hand."""

import functools

import einops
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxharvest as jh

LAYERS, WIDTH = 3, 6
_RANDOM = np.random.default_rng(0)
WS = jnp.asarray(_RANDOM.normal(size=(LAYERS, WIDTH, WIDTH)) / 3, jnp.float32)
X = jnp.asarray(_RANDOM.normal(size=(2, 4, WIDTH)), jnp.float32)
BASIS = jnp.asarray(np.eye(WIDTH) + _RANDOM.normal(size=(WIDTH, WIDTH)) / 4, jnp.float32)
ROTATION = jnp.asarray(np.linalg.qr(BASIS)[0])

# Each function, and its inverse as someone would write it.
VIEWS = {
    "reshape": (
        lambda h: h.reshape(*h.shape[:-1], 2, 3),
        lambda y: y.reshape(*y.shape[:-2], WIDTH),
    ),
    "basis": (lambda h: h @ BASIS, lambda y: y @ jnp.linalg.inv(BASIS)),
    "transpose": (lambda h: h.T, lambda y: y.T),
    "einops": (
        lambda h: einops.rearrange(h, "b t (n d) -> n b t d", n=2),
        lambda y: einops.rearrange(y, "n b t d -> b t (n d)"),
    ),
    "pytree": (
        lambda h: {"q": h[..., :2], "k": h[..., 2:]},
        lambda y: jnp.concatenate([y["q"], y["k"]], -1),
    ),
    "elementwise": (lambda h: jnp.sinh(2 * h + 1), lambda y: (jnp.arcsinh(y) - 1) / 2),
    "rotation": (lambda h: h @ ROTATION, lambda y: y @ ROTATION.T),
}
rotate, unrotate = VIEWS["basis"]


def layer(h, w, edit=lambda h: h):
    with jax.named_scope("mix"):
        z = h @ w
    return h + jnp.tanh(edit(z))


def unrolled(x, step=layer):
    for w in WS:
        x = step(x, w)
    return (x**2).mean()


def scanned(x):
    return (lax.scan(lambda h, w: (layer(h, w), None), x, WS)[0] ** 2).mean()


def by_hand(x, edit):
    """The model, with `edit(z, i)` in the place of layer i's product."""
    for i, w in enumerate(WS):
        x = layer(x, w, functools.partial(edit, i=i))
    return (x**2).mean()


def products(x):
    found = []
    by_hand(x, lambda z, i: found.append(z) or z)
    return found


def viewed(f, fn, **options):
    return jh.tap(f, {"v": jh.view("**/mix", fn, **options)})


def stacked(trees):
    return jax.tree.map(lambda *xs: jnp.stack(xs), *trees)


def close(actual, expected, tolerance=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert a.shape == b.shape
        assert np.isfinite(b).all()
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


def same(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def halve(y):
    return jax.tree.map(lambda a: a.at[0].multiply(0.5), y)


@pytest.mark.sample(2)
@pytest.mark.parametrize("model", [scanned, unrolled])
@pytest.mark.parametrize("name", VIEWS)
def test_reap_and_plant(name, model):
    fn, back = VIEWS[name]
    f = viewed(model, fn)
    close(jh.reap(f)(X)["v"], stacked(map(fn, products(X))))
    expected = by_hand(X, lambda z, i: back(halve(fn(z))))
    close(jh.plant(f)({"v": halve}, X), expected)
    close(jax.jit(lambda x: jh.plant(f)({"v": halve}, x))(X), expected)
