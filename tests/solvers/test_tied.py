"""Unknowns that one shared number ties together invert with no assumption."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from generated import mixing
from helpers import refused, same
from jacobians import check, check_derivatives, matrix, points, table
from jax import lax, nn
from jax.scipy.special import logsumexp

import jaxharvest as jh

X, ROWS, W = points(4, seed=2), points(3, 4, seed=3), points(4)
U = points(4, seed=1) * np.sign(W @ points(4, seed=1))


def planar(x, w, u):
    return x + u * jnp.tanh(w @ x + 0.3)


def constrained(x, w, u):
    return planar(x, w, u + (nn.softplus(w @ u) - 1 - w @ u) * w / (w @ w))


def simplex(x):
    return nn.softmax(jnp.append(x, 0.0))[:-1]


def by_hand(x):
    top = jnp.maximum(x.max(), 0)
    return jnp.exp(x - top) / (jnp.exp(-top) + jnp.exp(x - top).sum())


def stack(x, w, u):
    return lax.scan(lambda x, p: (constrained(x, *p), None), x, (w * ROWS, u + ROWS))[0]


SHIFTED = {
    "constrained": (constrained, X),
    "constant": (lambda x, w, u: planar(x, W, -0.99 * W / (W @ W)), X),
    "batch": (lambda x, w, u: x + u * jnp.tanh(x @ w + 0.3)[:, None], ROWS),
    "columns": (lambda x, w, u: x + jnp.tanh(x @ w[:, None]) @ u[None], ROWS),
    "leaky": (lambda x, w, u: x + jnp.outer(nn.leaky_relu((x * w).sum(-1)), u), ROWS),
    "scaled": (lambda x, w, u: 2 * x + u * nn.sigmoid(jnp.vdot(w, x)), X),
    "coupled": (lambda x, w, u: x.at[1:].set(constrained(x[1:], w[1:] * x[0], u[1:])), X),
    "float mask": (lambda x, w, u: x + (u > 0) * u * jnp.sin(((u < 0) * w * x).sum()), X),
    "stack": (stack, X),
}
SCALED = {
    "softmax": (simplex, X),
    "quotient": (lambda x: jnp.exp(x) / (1 + jnp.exp(x).sum()), X),
    "batch": (lambda x: nn.softmax(jnp.pad(x, ((0, 0), (0, 1))))[:, :-1], ROWS),
    "reciprocal": (lambda x: jnp.exp(x) * (1 / (1 + jnp.exp(x).sum(-1, keepdims=True))), ROWS),
    "log_softmax": (lambda x: nn.log_softmax(jnp.append(0.0, x))[1:], X),
    "logsumexp": (lambda x: jnp.exp(x - logsumexp(jnp.append(x, 0.0))), X),
    "logaddexp": (lambda x: jnp.exp(x - jnp.logaddexp(0, logsumexp(x))), X),
    "log1p": (lambda x: x - jnp.log1p(jnp.exp(x).sum()), X),
    "by hand": (by_hand, X),
    "ball": (lambda x: x / jnp.sqrt(1 + x @ x), X),
    "ball by its norm": (lambda x: x / (1 + jnp.linalg.norm(x, axis=1, keepdims=True)), ROWS),
    "diamond": (lambda x: x / (1 + jnp.abs(x).sum()), X),
    "projective": (lambda x: (matrix(4, 4) @ x + U) / (W @ x - 3), X),
}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(SHIFTED))
def test_planar_flows(case):
    check(*case, kwargs=dict(w=W, u=U))


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(**table(SCALED))
def test_normalisations(case):
    check(*case)


@pytest.mark.slow
@pytest.mark.parametrize("f", [constrained, lambda x, w, u: simplex(x * w + u)])
def test_derivatives(f):
    check_derivatives(f, X, dict(w=W, u=U))


def test_a_folded_planar_flow_is_refused_and_not_called_contractive():
    with refused("could not prove", "keep `w @ u` above -1") as caught:
        jh.inverse(lambda x: planar(x, W, -1.01 * W / (W @ W)))(X)
    assert "contract" not in str(caught.value)


@pytest.mark.slow
@pytest.mark.parametrize("assume", [(), ("monotone", "bijective")])
def test_a_folded_planar_flow_with_traced_weights_is_invalid(assume):
    both = jh.inverse_and_ildj(planar, assume=assume), jh.call_and_ldj(planar, assume=assume)
    results = jax.jit(lambda u: [g(9 * X, w=W, u=u) for g in both])(-1.001 * W / (W @ W))
    assert all(np.isnan(x).all() for x in jax.tree.leaves(results))


@pytest.mark.slow
def test_rounding_does_not_fold_a_constrained_flow():
    def round_trip(w, u):
        y, _ = jh.call_and_ldj(constrained)(2 * jnp.sign(w), w=w, u=u)
        return jh.inverse(constrained)(y, w=w, u=u)

    w = np.float32(points(64, 32))
    same(jax.jit(jax.vmap(round_trip))(w, points(64, 32, seed=1) - w), 2 * np.sign(w), 1e-4)


@pytest.mark.parametrize("f", [nn.softmax, nn.log_softmax, lambda x: x / jnp.linalg.norm(x)])
def test_what_normalises_all_of_its_elements_is_refused(f):
    with refused("is not injective: it normalises") as caught:
        jh.inverse(f)(X)
    assert "assume" not in str(caught.value)


@pytest.mark.slow
def test_a_softmax_far_out_and_out_of_range():
    x = np.float32([60, 0, -30, 59])
    same(jh.call_and_ldj(simplex)(x)[1], nn.log_softmax(jnp.append(x, 0)).sum())
    whole = lambda x: nn.softmax(jnp.append(x, 0.0))  # noqa: E731
    same(jh.inverse(whole, X)(whole(X)), X, 1e-5)

    def density(y):
        return jh.ildj(simplex, event_ndims=1, on_invalid="-inf")(y)

    ys = np.float32([[0.2, 0.3], [0.5, 0.5], [0.7, 0.6], [-0.1, 0.5]])
    same(jax.jit(density)(ys), [-np.log(0.03), *[-np.inf] * 3])
    gradient = jax.jit(jax.grad(lambda y: jnp.exp(-density(y)).clip(max=1).sum()))(ys)
    same(gradient[0], [0.09, 0.04])


@pytest.mark.slow
def test_a_sharded_batch():
    w, u, x = map(np.float32, (W, U, points(4, 4)))
    f = lambda x: planar(x, w, u)  # noqa: E731
    inverse, y = jh.inverse(f, event_ndims=1), jax.vmap(f)(x)
    with jax.set_mesh(jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,))):
        y, rows = jax.device_put(y, jax.P("d")), jax.P("d")
        same(jax.jit(jax.shard_map(inverse, in_specs=rows, out_specs=rows))(y), x, 1e-5)


@pytest.mark.slow
def test_the_cost_is_linear():
    def flops(n):
        x = jnp.ones(n)
        lowered = jax.jit(jh.inverse_and_ildj(planar)).lower(x, w=x, u=x)
        return lowered.cost_analysis()["flops"]

    assert flops(20_000) < 11 * flops(2_000)


@pytest.mark.slow
@pytest.mark.parametrize(**table(mixing.PROVED))
def test_generated_steps(case):
    check(case(np.random.default_rng(0), 4), X, kwargs=dict(p=points(8)))


@pytest.mark.slow
@pytest.mark.parametrize(**table(mixing.LOSSY))
def test_generated_near_misses_give_no_number(case):
    f, p = case(np.random.default_rng(0), 4), points(8)
    try:
        x = jax.jit(jh.inverse(f))(f(X, p), p=p)
    except jh.NonInvertibleError:
        return
    assert np.isnan(x).all()


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_traced_scale_must_be_positive():
    def ball(x, c, k):
        return x / (c + k * jnp.linalg.norm(x))

    def both(c, k):
        x, ildj = jh.inverse_and_ildj(ball)(ball(X, c, k), c=c, k=k)
        return x, -ildj, jh.call_and_ldj(ball)(X, c=c, k=k)[1]

    run, expected = jax.jit(both), jnp.linalg.slogdet(jax.jacfwd(ball)(X, 2.0, 0.5))[1]
    same(run(2.0, 0.5), (X, expected, expected), 1e-5)
    for c, k in ((-0.5, 1.0), (0.0, 1.0), (9.0, -1.0)):
        assert all(np.isnan(own).all() for own in run(c, k))
