"""Calls, custom rules, `vmap`, control flow and devices on the way from the input to the output."""

import functools
import importlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import operations, refused, same
from jacobians import check, log_det, matrix, points, table
from jax import lax, nn
from jax.experimental import checkify
from jax.scipy import special
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

W, STACK = matrix(4, 4), matrix(3, 4, 4, seed=1)


def coupling(x, w=W):
    a, b = jnp.split(x, 2, axis=-1)
    h = jnp.tanh(a @ w[: a.shape[-1], : a.shape[-1]])
    return jnp.concatenate([b * jnp.exp(h) + h, a], axis=-1)


@jax.custom_jvp
def wrong_jvp(x):
    return 2 * jnp.sinh(x)


@jax.custom_vjp
def wrong_vjp(x):
    return 2 * jnp.sinh(x)


wrong_jvp.defjvps(lambda t, y, x: 7 * t)
wrong_vjp.defvjp(lambda x: (wrong_vjp(x), None), lambda _, g: (7 * g,))


def leapfrog(x):
    def step(i, state):
        q, p = state
        p = p - 0.05 * jax.grad(lambda q: (q**4).sum() + q.prod())(q)
        q = q + 0.1 * p
        return q, p - 0.05 * jax.grad(lambda q: (q**4).sum() + q.prod())(q)

    return lax.fori_loop(0, 20, step, (x[:2], x[2:]))


def recurrence(x, **options):
    def step(h, x):
        y = x * jnp.exp(jnp.tanh(h)) + h
        return jnp.sin(h + x), y

    return lax.scan(step, 0.3, x, **options)[1]


def scanned(layer, xs=None, **options):
    return lambda x: lax.scan(lambda x, w: (layer(x, w), None), x, xs, **options)[0]


def masked(x, mask, w=W):
    h = jnp.tanh(jnp.where(mask, x, 0) @ w)
    return jnp.where(mask, x, x * jnp.exp(h) + h)


CASES = {
    "jit": jax.jit(lambda x: jax.jit(coupling)(x) * 2),
    "remat": lambda x: jax.checkpoint(coupling)(jax.checkpoint(jnp.sinh)(x)),
    "remat around a conditioner": lambda x: x.at[2:].add(jax.checkpoint(jnp.cos)(x[:2])),
    "vmap": lambda x: jax.vmap(coupling)(x.reshape(2, 2)),
    "vmap over columns": lambda x: jax.vmap(jnp.matmul, (0, 1))(matrix(2, 2, 2), x.reshape(2, 2)),
    "vmap of softplus": jax.vmap(jax.nn.softplus),
    "vmap of cond": lambda x: jax.vmap(lambda p, x: lax.cond(p, jnp.exp, jnp.sinh, x))(W[0] > 0, x),
    "vmap of scan": lambda x: jax.vmap(recurrence)(x.reshape(2, 2)),
    "map": lambda x: lax.map(coupling, x.reshape(2, 2)),
    "map in batches": lambda x: lax.map(jnp.exp, x, batch_size=3),
    "cond": lambda x: lax.cond(jnp.sum(W) > 0, coupling, jnp.exp, x),
    "cond with a dead branch": lambda x: lax.cond(jnp.ones(()) > 0, coupling, jnp.floor, x),
    "cond on another part": lambda x: (x[0], lax.cond(x[0] > 0, jnp.exp, jnp.cumsum, x[1:])),
    "where on another part": lambda x: (x[0], jnp.where(x[0] > 0, jnp.exp(x[1:]), 2 * x[1:])),
    "cond on a conditioner": lambda x: x.at[1:].add(lax.cond(x[0] > 0, jnp.sin, jnp.cos, x[0])),
    "stack of layers": scanned(coupling, STACK),
    "reversed stack": scanned(coupling, STACK, reverse=True, unroll=2),
    "stack of matrices": scanned(lambda x, w: jnp.arcsinh(w @ x), STACK),
    "stack of masks": scanned(masked, STACK[:, 0] > 0),
    "stack of permutations": scanned(lambda x, i: coupling(x[i]), np.argsort(STACK[:, 0])),
    "stack of branches": scanned(
        lambda x, i: lax.switch(i, [coupling, jnp.sinh, jnp.flip], x), np.array([2, 0, 1])
    ),
    "rematted stack": scanned(jax.checkpoint(coupling), STACK),
    "nested stacks": scanned(lambda x, ws: scanned(coupling, ws)(x), matrix(2, 3, 4, 4)),
    "no layers": scanned(coupling, STACK[:0]),
    "fori with its index": lambda x: lax.fori_loop(1, 4, lambda i, x: coupling(x) * i, x),
    "fori over parameters": lambda x: lax.fori_loop(
        0, 3, lambda i, x: coupling(x, jnp.asarray(STACK)[i]), x
    ),
    "fori over elements": lambda x: lax.fori_loop(
        1, 4, lambda i, x: x.at[i].add(jnp.sin(x[i - 1])), x
    ),
    "leapfrog": leapfrog,
    "recurrence": recurrence,
    "reversed recurrence": functools.partial(recurrence, reverse=True),
    "recurrence of outputs": lambda x: lax.scan(lambda h, x: (0.5 * h + x,) * 2, 0.0, x)[1],
    "recurrence from an input": lambda x: (
        x[0],
        lax.scan(lambda h, x: (jnp.tanh(h) + x,) * 2, x[0], x[1:])[1],
    ),
    "shift register": lambda x: lax.scan(lambda h, x: (x, 2 * h), x[0], x[1:]),
    "conditioned scan": lambda x: (x[:2], scanned(lambda b, k: b * k + x[:2], W[0])(x[2:])),
    "associative scan": lambda x: lax.associative_scan(jnp.add, x),
}


@pytest.mark.parametrize(**table(CASES))
def test_inverts(case):
    check(case, points(4))


@pytest.mark.parametrize("f", [wrong_jvp, wrong_vjp, lambda x: jnp.sinh(x + lax.stop_gradient(x))])
def test_the_log_det_is_that_of_the_values_whatever_autodiff_says(f):
    x = points(4)
    slopes = 2 * np.cosh(x if f in (wrong_jvp, wrong_vjp) else 2 * x)
    check(f, x, expected=np.log(slopes).sum())


@pytest.mark.slow
@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_switch_with_a_traced_index(index):
    f = lambda x, i: lax.switch(i, [coupling, jnp.exp, lambda x: W @ x], x)  # noqa: E731
    check(f, points(4), kwargs={"i": index})


def test_a_scan_stays_a_scan():
    def program(length):
        f = scanned(coupling, matrix(length, 4, 4))
        return jax.make_jaxpr(jh.inverse_and_ildj(f))(jnp.ones(4))

    assert str(program(3)).count("\n") == str(program(3000)).count("\n")


@pytest.mark.slow
def test_the_inverse_of_a_remat_is_rematerialised():
    def saved(wrap):
        f = lambda x, w: wrap(coupling)(wrap(coupling)(x, w), w)  # noqa: E731
        _, back = jax.vjp(lambda w: jh.inverse(f)(jnp.ones((99, 4)), w=w), jnp.float32(W))
        return sum(x.size for x in jax.tree.leaves(back))

    assert saved(jax.checkpoint) < 0.6 * saved(lambda f: f)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # From Equinox's use of JAX.
def test_a_check_that_returns_its_operand():
    equinox = importlib.import_module("equinox")
    x = points(4)
    check(lambda x: jnp.exp(equinox.error_if(x, (x > 9).any(), "too large")), x, expected=x.sum())


# Devices

RING = [(i, (i + 1) % 4) for i in range(4)]


def sharded(f, check_vma=True, ins=P("d"), outs=P("d")):  # noqa: B008
    mesh = jax.make_mesh((4,), ("d",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=ins, out_specs=outs, check_vma=check_vma)


leaky = jh.custom_inverse(lambda x: jnp.where(x > 0, x, 0.3 * x))
leaky.def_inverse_unary(lambda y: jnp.where(y > 0, y, y / 0.3))

ON_DEVICES = {
    "coupling": coupling,
    "recognised": lambda x: special.ndtri(nn.sigmoid(nn.softplus(x))),
    "custom inverse": leaky,
    "by device": lambda x: x * (2.0 + lax.axis_index("d")),
    "ppermute": lambda x: coupling(lax.ppermute(jnp.exp(x), "d", RING)),
    "half of it sent": lambda x: x.at[:, 2:].set(lax.ppermute(x[:, 2:], "d", RING)),
    "all_to_all": lambda x: 3 * lax.all_to_all(x, "d", 1, 0, tiled=True),
    "psum in a conditioner": lambda x: x.at[:, 2:].multiply(jnp.exp(lax.psum(x[:, :2], "d"))),
    "gather in a conditioner": lambda x: x.at[:, 0].add(lax.all_gather(x[:, 1], "d").prod()),
    "ring in a scan": scanned(lambda x, w: lax.ppermute(coupling(x, w), "d", RING), STACK),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(**table(ON_DEVICES))
def test_shard_map(case, check_vma):
    check(sharded(case, check_vma), points(4, 4))


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_replicated_element_counts_once(check_vma):
    specs = (P(), P("d"))
    f = sharded(lambda a, x: (jnp.exp(a), x * jnp.exp(a[0])), check_vma, specs, specs)
    check(f, points(3), points(8, seed=1))


def test_checkify_around_a_shard_map():
    checked = jax.jit(checkify.checkify(jh.inverse(sharded(jnp.tanh))))
    assert checked(jnp.zeros(4))[0].get() is None
    assert "invalid" in checked(jnp.arange(4.0))[0].get()


@pytest.mark.slow
def test_pmap():
    def f(x):
        return lax.all_to_all(lax.ppermute(coupling(x), "d", RING), "d", 0, 0)

    x = jnp.float32(points(4, 4))
    ldj = sum(log_det(coupling, row) for row in x)
    y = jax.pmap(f, "d")(x)
    same(jh.inverse_and_ildj(jax.pmap(f, "d"))(y), (x, -ldj), 1e-5)
    same(jh.call_and_ldj(jax.pmap(f, "d"))(x), (y, ldj), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("mapped", [lambda f: jax.jit(sharded(f)), jax.pmap])
def test_an_inverse_inside_a_map_over_devices(mapped):
    x = jnp.float32(points(4, 2, 4))
    f = scanned(lambda x, w: coupling(x @ w, w), jnp.float32(STACK))
    ldj = jax.vmap(jax.vmap(lambda x: log_det(f, x)))(x)
    same(mapped(jh.inverse_and_ildj(f, event_ndims=1))(f(x)), (x, -ldj), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("event_ndims", [None, 1])
def test_a_sharded_batch_stays_sharded(kind, event_ndims):
    w = np.float32(W)  # JAX remembers the type that it first gave a NumPy array.
    f = lambda x: masked(coupling(jnp.exp(x) @ w, w), w[0] > 0, w)  # noqa: E731
    rows = NamedSharding(jax.make_mesh((4,), ("d",), (kind,)), P("d"))
    x = jnp.float32(points(8, 4))
    y = jax.device_put(f(x), rows)
    inverse = jh.inverse_and_ildj(f, event_ndims=event_ndims)
    got, ildj = jax.jit(inverse)(y)
    same((got, ildj.sum()), (x, -log_det(f, x)), 1e-4)
    assert got.sharding.is_equivalent_to(rows, 2)
    assert not operations(inverse, y)["all-gather"]


EXPLICITLY_SHARDED = {
    "affine region": lambda x: x + 0.3 * jnp.roll(x, 1, 1),
    "a matrix for each row": jax.vmap(lambda x: (x[:2], (jnp.eye(2) + x[:2] ** 2) @ x[2:])),
    "triangle": jax.vmap(
        lambda x: jnp.zeros((3, 3)).at[np.array([0, 1, 2, 2]), [0, 1, 0, 2]].set(x)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(EXPLICITLY_SHARDED))
def test_what_cannot_stay_sharded_is_gathered(case):
    x = jnp.float32(points(8, 4))
    expected = jax.jit(lambda x: jh.inverse_and_ildj(case, x)(case(x))[1])(x)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), (AxisType.Explicit,))):
        rows = jax.device_put(x, P("d"))
        got = jax.jit(lambda x: jh.inverse_and_ildj(case, x)(case(x)))(rows)
    same(got, (x, expected), 1e-5)
    assert jax.typeof(got[0]) == jax.typeof(rows)


@pytest.mark.parametrize(
    ("f", "phrases"),
    [
        (lambda x: lax.ppermute(x, "d", RING[1:]), ["`ppermute`", "is not injective", "nowhere"]),
        (lambda x: x + lax.psum(x, "d"), ["could not prove"]),
        (lambda x: x[0] * lax.psum(x, "d"), ["could not prove"]),
    ],
)
def test_collectives_that_are_refused(f, phrases):
    with refused(*phrases):
        jh.inverse(sharded(f))(jnp.ones(8))
