"""`assume="bijective"`: a numerical search for whatever no proof covers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import mixing
from helpers import refused, same
from jacobians import check, check_derivatives, log_det, matrix, points, table
from jax import lax, nn
from jax.experimental import checkify

import jaxharvest as jh

X, W, ASSUME = points(3, seed=1), np.float32(matrix(3, 3)), dict(assume="bijective")
LOWER = np.tril_indices(2)

pytestmark = pytest.mark.unoptimised


def convex(x, w=W):
    return jax.grad(lambda x: jnp.cosh(w @ x).sum() + x @ x / 2)(x)


def divisive(x, w=W):
    return x / jnp.sqrt(1 + w**2 @ x**2)


def gram(v):
    factor = jnp.zeros((2, 2), v.dtype).at[LOWER].set(v)
    return factor @ factor.T


def polar(r, angle):
    return r * jnp.cos(angle), r * jnp.sin(angle)


def spherical(x):
    return jnp.stack([*polar(x[0] * jnp.sin(x[1]), x[2]), x[0] * jnp.cos(x[1])])


def homography(x):
    point = W @ jnp.append(x, 1)
    return point[:2] / point[2]


def ddim(x):
    def step(x, a):
        noise = jnp.tanh(W @ x + a)
        return (x - jnp.sqrt(1 - a) * noise) * jnp.sqrt(1 + 0.1 / a) + jnp.sqrt(0.9 - a) * noise, ()

    return lax.scan(step, x, np.linspace(0.2, 0.8, 4))[0]


def verlet(state):
    def force(q):
        return -jnp.sin(q) * q.sum()

    q = state["q"] + 0.3 * state["p"] + 0.045 * force(state["q"])
    return dict(q=q, p=state["p"] + 0.15 * (force(state["q"]) + force(q)))


def ball(x, unit=1.0):
    return jnp.tanh(jnp.linalg.norm(x) / unit) * x / jnp.linalg.norm(x)


def to_polar(x):
    return jnp.stack([jnp.hypot(*x), jnp.arctan2(x[1], x[0])])


def rays(width, lengths):
    xs = np.random.default_rng(0).normal(size=(len(lengths), width))
    return np.float32(xs / np.linalg.norm(xs, axis=1, keepdims=True) * np.array(lengths)[:, None])


def hidden_slope(x):
    return lax.scan(lambda x, _: (x + lax.stop_gradient(jnp.sin(x[::-1])) / 3, x), x, length=2)[1][
        1
    ]


CASES = {
    "convex": (convex, [X], {}),
    "batch": (jax.vmap(divisive), [points(4, 3)], {}),
    "gram": (lambda v: gram(v)[LOWER], [abs(X)], dict(domain=([0, -np.inf, 0], None))),
    "polar": (polar, [2.0, -2.5], dict(domain=((0, -np.pi), (None, np.pi)))),
    "homography": (homography, [X[:2]], {}),
    "ddim": (ddim, [X], {}),
    "verlet": (verlet, [dict(q=X, p=X[::-1])], {}),
    "branch": (lambda x, on: lax.cond(on, convex, divisive, x), [X], dict(kwargs=dict(on=True))),
    "dropout": (
        lambda x, keep: x + jnp.where(keep, W, 0) @ jnp.tanh(x) / 2,
        [X],
        dict(kwargs=dict(keep=W > -0.5)),
    ),
    "domain before a mix": (lambda x: (abs(W) @ x) ** 2, [-abs(X)], dict(domain=(None, 0))),
    "hidden slope": (
        hidden_slope,
        [X],
        dict(expected=np.log(np.linalg.det(np.eye(3) + np.diag(np.cos(X))[::-1] / 3))),
    ),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(CASES))
def test_values_and_log_dets(case):
    f, xs, options = case
    check(f, *xs, **options, **ASSUME)


@pytest.mark.slow
@pytest.mark.parametrize(**table(mixing.ASSUMED))
def test_generated_steps(case):
    check(case(np.random.default_rng(0), 3), X, kwargs=dict(p=points(8)), **ASSUME)


@pytest.mark.slow
def test_derivatives():
    check_derivatives(divisive, X, dict(w=np.float64(W)), **ASSUME)


FAR = np.float32(points(64, 3) * np.geomspace(1e-6, 1e6, 64)[:, None])
HARD = {
    "tails, and a singular origin": (
        jax.grad(lambda x: ((W @ x) ** 4).sum() + (x @ x) ** 2),
        FAR,
        None,
    ),
    "undefined at most starts": (
        lambda x: jnp.log(x) - jnp.log1p(-x.sum()) + x[::-1] / 9,
        nn.softmax(3 * points(64, 4))[:, :3],
        None,
    ),
    "across a pole": (
        lambda x: (x + x[::-1] / 5 + 30) / (1 + x @ np.float32([1e-3, 2e-3])),
        rays(2, np.geomspace(100, 1e4, 64)),
        None,
    ),
    "near a pole": (lambda x: x / (x @ x), rays(3, np.geomspace(1e-8, 1e8, 9)), None),
    "hypot": (to_polar, rays(2, np.geomspace(1e-8, 1e8, 64)), None),
    "angles": (spherical, points(64, 3, low=0.1, high=3) * [9, 1, 2], (0, [np.inf, np.pi, 6.28])),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(HARD))
def test_poor_starts(case):
    f, xs, domain = case
    found = jax.jit(jh.inverse(f, event_ndims=1, domain=domain, **ASSUME))(jax.vmap(f)(xs))
    assert (abs(found - xs) < 1e-4 * abs(xs).max(1, keepdims=True)).all()


@pytest.mark.slow
def test_a_traced_domain():
    def solve(low):
        return jh.inverse(polar, domain=((0, low), (None, low + 6)), **ASSUME)(*polar(2.0, 1.0))

    same(jax.jit(solve)(21.0), (2, 1 + 8 * np.pi), 1e-5)


@pytest.mark.slow
def test_surplus_outputs():
    inverse = jax.jit(jh.inverse(gram, X, domain=([0, -np.inf, 0], None), **ASSUME))
    same(inverse(y := gram(np.float32([1, -2, 3]))), [1, -2, 3], 1e-5)
    assert np.isnan(inverse(y.at[0, 1].add(0.01))).all()


@pytest.mark.slow
def test_events_fail_apart_and_spoil_no_gradient():
    def loss(w, ys):
        ildj = jh.ildj(divisive, event_ndims=1, on_invalid="-inf", **ASSUME)(ys, w=w)
        return jnp.where(ildj > -np.inf, ildj, 0).sum(), ildj

    ys = np.float32([divisive(X), [9, 9, 9], [np.nan, 0, 0]])
    run = jax.jit(jax.grad(loss, has_aux=True))
    gradient, ildj = run(W, ys)
    same(ildj, [-log_det(divisive, X), -np.inf, -np.inf], 1e-5)
    same(3 * gradient, run(W, ys[[0, 0, 0]])[0], 1e-5)


@pytest.mark.slow
@pytest.mark.slow
def test_a_slope_that_is_only_rounding_determines_no_root():
    """Far out the softmax is on a face of its range, and its Jacobian's terms cancel."""
    random = np.random.default_rng(0)
    w = np.float32(random.normal(size=(6, 3)))
    f = jax.grad(lambda x: nn.logsumexp(w @ x))
    xs = np.float32(random.normal(size=(3, 1000, 3)) * np.array([1, 3, 10])[:, None, None])
    found = jax.jit(jh.inverse(f, event_ndims=1, **ASSUME))(jax.vmap(jax.vmap(f))(xs))
    errors = (abs(found - xs) / np.maximum(abs(xs), 1)).max(-1)
    assert (errors[0] < 1e-2).all()
    assert np.nanmax(errors) < 0.25
    assert np.isnan(errors[1]).mean() < 0.2


@pytest.mark.slow
def test_an_asymptote_is_invalid_and_checkify_says_why():
    inverse = jh.inverse(lambda x: x / jnp.sqrt(1 + x**2), **ASSUME)
    error, x = jax.jit(checkify.checkify(inverse))(1.0)
    assert np.isnan(x)
    assert "The search found no input" in error.get()


SATURATED = {
    "ball": (ball, 3, [1, 5], np.geomspace(9, 100, 64)),
    "small ball": (lambda x: ball(x, 1e-3), 3, [1e-3, 5e-3], np.geomspace(0.009, 0.1, 64)),
    "small divisive": (lambda x: divisive(1e5 * x), 3, [1e-5, 1e-4], np.geomspace(1, 10, 64)),
    "no Jacobian": (ball, 1100, [1, 5], [12, 50]),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(SATURATED))
def test_a_saturated_value_is_invalid_in_any_units(case):
    f, width, near, far = case
    xs = rays(width, [*near, *far])
    found = jax.jit(jh.inverse(f, event_ndims=1, **ASSUME))(jax.vmap(f)(xs))
    assert (abs(found - xs)[:2] < 1e-2 * abs(xs[:2]).max(1, keepdims=True)).all()
    assert np.isnan(found[2:]).all()


@pytest.mark.slow
@pytest.mark.parametrize("domain", [None, (0, None)])
def test_a_kink_or_a_bound_beside_the_root_is_no_asymptote(domain):
    def f(x):
        return nn.leaky_relu(x) + (1 + jnp.sin(x[::-1]) / 1000)

    xs = abs(rays(2, [0, *np.geomspace(1e-9, 1, 32)]))
    found = jax.jit(jh.inverse(f, event_ndims=1, domain=domain, **ASSUME))(jax.vmap(f)(xs))
    assert (abs(found - xs) < 5e-5).all()


SCALED = {
    "hypot": (to_polar, lambda x: -np.log(np.hypot(*x))),
    "determinant": (lambda x: x * (x @ x), lambda x: np.log(3 * (x @ x) ** 2)),
    "kinks": (lambda x: x * abs(x).sum(), lambda x: np.log(2 * abs(x).sum() ** 2)),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(SCALED))
def test_log_dets_at_any_scale(case):
    f, expected = case
    xs = rays(2, np.geomspace(1e-14, 1e12, 27))
    found = jax.jit(jh.call_and_ldj(f, event_ndims=1, **ASSUME))(xs)[1]
    np.testing.assert_allclose(found, [expected(x) for x in np.float64(xs)], atol=1e-3)


@pytest.mark.slow
def test_a_false_rule_for_a_function_of_jax_is_not_trusted():
    def twice(step, x):
        return lax.scan(lambda x, _: (step(x), ()), x, length=2)[0]

    def f(x, step):
        return twice(step, x) + jnp.sin(x[::-1]) / 3

    sinh = jax.custom_jvp(jnp.sinh)
    sinh.defjvps(lambda tangent, *_: tangent)
    found = jax.jit(jh.call_and_ldj(lambda x: f(x, sinh), **ASSUME))(X)[1]
    same(found, log_det(lambda x: f(x, jnp.sinh), X), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("kink", [nn.relu, lambda x: jnp.maximum(x, 0)])
def test_a_kink_in_a_loop_has_the_slope_of_one_side(kink):
    def f(x):
        return lax.scan(lambda x, _: (x + kink(x.sum()), ()), x, length=2)[0]

    found = jax.jit(jh.call_and_ldj(f, **ASSUME))(np.zeros(3))[1]
    assert min(abs(found), abs(found - np.log(16))) < 1e-5


@pytest.mark.slow
def test_a_wide_block_needs_no_jacobian():
    f, x = lambda x: 2 * x + jnp.sin(x.mean() + jnp.roll(x, 1)), np.float32(points(5000))
    found = jax.jit(jax.value_and_grad(lambda x: jh.inverse(f, **ASSUME)(f(x))[7]))(x)
    same(found, (x[7], np.arange(5000) == 7), 1e-4)
    with refused("ties 5000 unknowns together", "event_ndims"):
        jh.call_and_ldj(f, **ASSUME)(x)


@pytest.mark.slow
def test_an_ode():
    diffrax = pytest.importorskip("diffrax")

    def flow(x, w):
        term = diffrax.ODETerm(lambda t, x, _: jnp.tanh(w @ x))
        return diffrax.diffeqsolve(term, diffrax.Euler(), 0, 1, 0.125, x, max_steps=8).ys[0]

    def euler(x, w):
        return lax.fori_loop(0, 8, lambda _, x: x + jnp.tanh(w @ x) / 8, x)

    def ours(w):
        x, ildj = jh.inverse_and_ildj(flow, event_ndims=1, **ASSUME)(euler(X, w)[None], w=w)
        return jnp.sin(x).sum() + ildj[0]

    def exact(w):
        return jnp.sin(X).sum() - log_det(euler, X, w=w)

    same(*(jax.jit(jax.value_and_grad(loss))(W) for loss in (ours, exact)), 1e-5)


@pytest.mark.slow
def test_a_false_rule_around_a_loop_gives_no_number():
    @jax.custom_jvp
    def f(x):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (1, convex(s[1])), (0, x))[1]

    f.defjvps(lambda tangent, *_: tangent)
    assert np.isnan(jax.jit(jh.call_and_ldj(f, **ASSUME))(X)[1])


@pytest.mark.slow
def test_a_rule_that_is_slightly_false_gives_no_number():
    units = np.float32([1, 1, 1e-3])

    @jax.custom_jvp
    def f(x, error):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (1, units * convex(s[1])), (0, x))[1]

    f.defjvps(lambda t, _, x, error: units * (1 + error) * jax.jvp(convex, (x,), (t,))[1], None)
    measure = jax.jit(jh.call_and_ldj(lambda x, error: f(x, error), **ASSUME))
    same(measure(X, error=np.zeros(3))[1], log_det(convex, X) + np.log(1e-3), 1e-5)
    for error in ([0.005] * 3, [0, 0, 0.02]):
        assert np.isnan(measure(X, error=np.array(error))[1])


@pytest.mark.slow
def test_an_adaptive_solver_keeps_its_steps_fixed():
    diffrax = pytest.importorskip("diffrax")

    def flow(x):
        term = diffrax.ODETerm(lambda t, x, _: jnp.tanh(W @ x))
        options = dict(stepsize_controller=diffrax.PIDController(1e-5, 1e-5), max_steps=64)
        options |= dict(adjoint=diffrax.ForwardMode())
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, None, x, **options).ys[0]

    def both(x):
        return jh.call_and_ldj(flow, **ASSUME)(x)[1], jnp.linalg.slogdet(jax.jacfwd(flow)(x))[1]

    with jax.enable_x64():  # In single precision, rounding picks other steps in each program.
        same(*jax.jit(jax.vmap(both))(points(64, 3) * np.geomspace(1e-6, 1, 64)[:, None]), 1e-8)


@pytest.mark.slow
def test_a_batch_costs_in_proportion():
    def flops(rows):
        measure = jh.call_and_ldj(jax.vmap(divisive), **ASSUME)
        return jax.jit(measure).lower(jnp.ones((rows, 3))).cost_analysis()["flops"]

    assert flops(1000) < 11 * flops(100)


@pytest.mark.slow
def test_only_what_needs_a_search_gets_one():
    def loops(f, how):
        return str(jax.make_jaxpr(how(f, **ASSUME))(X)).count("while[")

    assert not loops(lambda x: jnp.exp(W @ x), jh.inverse)
    assert not loops(convex, jh.call_and_ldj)


@pytest.mark.slow
def test_refusals_suggest_it_only_where_it_would_help():
    with refused("could not prove", 'assume="bijective"'):
        jh.inverse(convex)(X)
    for f in (jnp.floor, lambda x: x - x.mean(), lambda x: jax.pure_callback(np.exp, x, x)):
        for assume in ((), "bijective"):
            with refused("Cannot invert") as caught:
                jh.inverse(f, assume=assume)(X)
            assert 'assume="bijective"' not in str(caught.value)
