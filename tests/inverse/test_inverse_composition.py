"""Inverses under JAX's transformations and under `harvest`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, jitted_or_not, operations, refused, same
from jacobians import log_det, matrix, points
from jax import lax

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = jnp.array([0.3, -0.7, 1.1, 0.9])
PARAMS = {"mix": jnp.float32(matrix(3, 4, 4)), "net": jnp.float32(points(3, 2, 2))}


def layer(x, p):
    a, b = jnp.split(p["mix"] @ x, 2)
    return jnp.concatenate([b * jnp.exp(jnp.tanh(p["net"] @ a)), jnp.arcsinh(a)])


def flow(x, params):
    return lax.scan(lambda x, p: (layer(x, p), None), x, params)[0]


def by_hand(y, params):
    ildj = 0
    for i in (2, 1, 0):
        a = jnp.sinh(y[2:])
        s = jnp.tanh(params["net"][i] @ a)
        ildj += jnp.log(jnp.cosh(y[2:])).sum() - s.sum() - jnp.linalg.slogdet(params["mix"][i])[1]
        y = jnp.linalg.solve(params["mix"][i], jnp.concatenate([a, y[:2] * jnp.exp(-s)]))
    return y, ildj


def derived(y, params):
    return jh.inverse_and_ildj(flow)(y, params=params)


def loss(inverse):
    def negative_log_density(y, params):
        x, ildj = inverse(y, params)
        return (x**2).sum() / 2 - ildj

    return negative_log_density


def along_itself(f):
    return lambda *args: jax.jvp(f, args, args)[1]


TRANSFORMS = {
    "grad": lambda f: jax.grad(loss(f), (0, 1)),
    "jvp": along_itself,
    "second order": lambda f: along_itself(jax.grad(loss(f), (0, 1))),
    "grad of grad": lambda f: jax.grad(lambda y, p: jax.grad(loss(f))(y, p).sum(), 1),
    "vmap of y": lambda f: lambda y, p: jax.vmap(f, (0, None))(jnp.stack([y, -y]), p),
    "vmap of parameters": lambda f: (
        lambda y, p: jax.vmap(f, (None, 0))(y, jax.tree.map(lambda w: jnp.stack([w, 2 * w]), p))
    ),
    "remat": lambda f: jax.grad(jax.checkpoint(loss(f)), 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations_agree_with_a_hand_written_inverse(name):
    with jax.enable_x64():
        args = jax.tree.map(np.float64, (flow(X, PARAMS), PARAMS))
        same(*(jax.jit(TRANSFORMS[name](f))(*args) for f in (derived, by_hand)), 1e-9)


@pytest.mark.slow
def test_a_log_det_has_a_gradient_where_the_matrix_looks_diagonal():
    gradient = jax.grad(lambda w: jh.ildj(lambda x: x + w @ x)(X))
    same(gradient(jnp.zeros((4, 4))), -np.eye(4))
    expected = jax.hessian(lambda w: -jnp.linalg.slogdet(jnp.eye(4) + w)[1])(jnp.zeros((4, 4)))
    same(jax.jit(jax.jacfwd(gradient))(jnp.zeros((4, 4))), expected)


@pytest.mark.slow
def test_a_conditioner_keeps_its_custom_gradient():
    def f(x, w):
        return x.at[2:].add(lax.stop_gradient(w) + halved(w))

    halved = jax.custom_vjp(lambda w: w)
    halved.defvjp(lambda w: (w, None), lambda _, ct: (ct / 2,))
    same(jax.grad(lambda w: jh.inverse(f)(X, w=w).sum())(1.0), -1.0)


@pytest.mark.parametrize("size", [3, 9])
def test_so_does_one_that_is_known_a_few_elements_at_a_time(size):
    halved = jax.custom_jvp(jnp.sin)
    halved.defjvp(lambda xs, dots: (halved(*xs), jnp.cos(*xs) * dots[0] / 2))

    def shift(x, b):
        return halved(jnp.append(0, x[:-1]) + b)

    def in_turn(b):
        x = y
        for _ in range(size):
            x = y - shift(x, b)
        return x

    y, b = jnp.float32(points(2, size))
    ours = jax.jacrev(lambda b: jh.inverse(lambda x: x + shift(x, b))(y))
    same(jax.jit(ours)(b), jax.jit(jax.jacrev(in_turn))(b), 1e-5)


@pytest.mark.slow
def test_each_conditioner_runs_once():
    def f(x, ws):
        for w in ws:
            a, b = jnp.split(x, 2, -1)
            x = jnp.concatenate([b * jnp.exp(jnp.tanh(a @ w) @ w), a], -1)
        return x

    y, ws = jnp.ones((64, 64)), list(jnp.float32(points(3, 32, 32)))
    for inversion in (jh.inverse_and_ildj, jh.call_and_ldj):
        assert operations(lambda y, ws, g=inversion: g(f)(y, ws=ws), y, ws)["dot"] == 6


@pytest.mark.slow
def test_new_parameters_do_not_compile_again():
    inverse, other = jax.jit(derived), jax.tree.map(lambda w: 2 * w, PARAMS)
    inverse(X, PARAMS)
    with compilations() as compiled:
        inverse(X, other)
    assert not compiled


# Sows


def sown(x):
    a, b = jnp.split(jh.sow(jnp.exp(x), tag="t", name="on the path"), 2)
    shift = jh.sow(jnp.sin(a), tag="t", name="shift")
    jh.sow(b.sum(), tag="t", name="aside")
    return jnp.concatenate([a, b + shift])


@jitted_or_not
@pytest.mark.parametrize("inversion", [jh.inverse, jh.ildj, jh.inverse_and_ildj])
def test_an_inverse_has_the_reaps_of_the_function(wrap, inversion):
    same(wrap(jh.reap(inversion(sown), tag="t"))(sown(X)), jh.reap(sown, tag="t")(X), 1e-5)


def test_call_and_ldj_has_them_too():
    same(jh.reap(jh.call_and_ldj(sown), tag="t")(X), jh.reap(sown, tag="t")(X))


def test_a_plant_in_a_conditioner_changes_the_inverse():
    y = jnp.exp(X)
    same(jh.plant(jh.inverse(sown), tag="t")({"shift": jnp.zeros(2)}, y), X, 1e-5)


def test_a_plant_on_the_path_replaces_what_was_solved_for():
    planted = jh.plant(jh.inverse(sown), tag="t")({"on the path": jnp.ones(4)}, sown(X))
    same(planted, np.zeros(4))


def test_a_planted_function_can_be_inverted():
    ablated = lambda x: jh.plant(sown, tag="t")({"shift": jnp.zeros(2)}, x)  # noqa: E731
    same(jh.inverse_and_ildj(ablated)(jnp.exp(X)), (X, -X.sum()), 1e-5)


def test_a_harvest_inside_gives_the_auxiliary_result():
    (_, reaps), ldj = jh.call_and_ldj(jh.call_and_reap(sown, tag="t"), has_aux=True)(X)
    same((reaps, ldj), (jh.reap(sown, tag="t")(X), log_det(sown, X)), 1e-5)


def stack(mode, scanned):
    def step(x, p):
        return jh.sow(layer(x, p), tag="t", name="h", mode=mode), None

    def f(x):
        if scanned:
            return lax.scan(step, x, PARAMS)[0]
        for i in range(3):
            x, _ = step(x, jax.tree.map(lambda w, i=i: w[i], PARAMS))
        return x

    return f


@pytest.mark.slow
@pytest.mark.parametrize("scanned", [True, False])
@pytest.mark.parametrize("mode", ["append", "clobber"])
def test_repeated_sows_keep_the_order_of_the_function(mode, scanned):
    f = stack(mode, scanned)
    y, reaps = jax.jit(jh.call_and_reap(f, tag="t"))(X)
    same(jax.jit(jh.reap(jh.inverse(f), tag="t"))(y), reaps, 1e-4)


def test_a_plant_that_could_change_nothing_is_refused():
    with refused("'h'", "invert"):
        jh.plant(jh.inverse(stack("append", False)), tag="t")({"h": jnp.ones((3, 4))}, X)


def test_reaps_have_the_batch_axes():
    x = jnp.stack([X, X / 2])
    got = jh.reap(jh.inverse(sown, event_ndims=1), tag="t")(jax.vmap(sown)(x))
    same(got, jh.reap(jax.vmap(sown), tag="t")(x), 1e-5)


def test_a_print_runs_once():
    seen = []

    def f(x):
        jax.debug.callback(seen.append, x)
        return x**2

    jax.block_until_ready(jax.jit(jh.inverse_and_ildj(f, domain=(0, 9)))(4.0))
    jax.effects_barrier()
    assert seen == [2.0]
