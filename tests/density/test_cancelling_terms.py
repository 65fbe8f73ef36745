"""Probabilities whose terms cancel near 1, against the same formula in 300 decimal digits."""

import decimal
import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import table
from jax import lax, nn
from jax.random import bernoulli, uniform
from jax.scipy.special import logit

import jaxharvest as jh

exp, log = np.vectorize(decimal.Decimal.exp), np.vectorize(decimal.Decimal.ln)
EXACT = types.SimpleNamespace(
    s=lambda x: 1 / (1 + exp(-x)),
    softmax=lambda x, axis=-1: exp(x) / exp(x).sum(axis, keepdims=True),
    log_softmax=lambda x: x - log(exp(x).sum(-1, keepdims=True)),
    average=lambda x, weights: (x * weights).sum() / weights.sum(),
    logit=lambda p: log(p / (1 - p)),
    tanh=lambda x: 1 - 2 / (1 + exp(2 * x)),
    exp=exp,
    minimum=min,
    of=lambda *x: np.stack(x),
)
FLOATS = types.SimpleNamespace(
    s=nn.sigmoid,
    softmax=nn.softmax,
    log_softmax=nn.log_softmax,
    average=jnp.average,
    logit=logit,
    tanh=jnp.tanh,
    exp=jnp.exp,
    minimum=jnp.minimum,
    of=lambda *x: jnp.stack(x),
)
POINTS = list(itertools.product([0, 1], [-20, -0.5, 8, 14, 20, 40], [-15, -0.5, 0, 2, 16]))


def exact(formula, outcome, a, b):
    """The log-probability and its two derivatives."""

    def log_mass(a, b):
        p = np.ravel(formula(EXACT, a, b))
        return log(p if outcome else 1 - p).sum()

    with decimal.localcontext(prec=300):
        a, b, step = map(decimal.Decimal, (a, b, "1e-30"))
        here = log_mass(a, b)
        return here, (log_mass(a + step, b) - here) / step, (log_mass(a, b + step) - here) / step


def found_and_exact(formula, coin=bernoulli):
    shape = jax.eval_shape(lambda: formula(FLOATS, jnp.ones(()), jnp.ones(()))).shape
    density = jh.log_prob(lambda k, a, b: coin(k, formula(FLOATS, a, b)))

    def at(outcome, a, b):
        value, slopes = jax.value_and_grad(density, (1, 2))(jnp.full(shape, outcome > 0), a, b)
        return jnp.stack([value, *slopes])

    found = jax.jit(jax.vmap(at))(*jnp.array(POINTS).T)
    return np.asarray(found), np.array([exact(formula, *point) for point in POINTS], float)


def three(m, a, b):
    """Three logits of weights, and three probabilities."""
    return m.of(b, 0 * b, 1 - b), m.s(m.of(a, 2 * a, a + 1))


def rows(m, a, b):
    return m.of(m.of(a, b), m.of(2 * a, a + 1))


RIGHT = {
    "a gate": lambda m, a, b: (g := m.s(b)) * m.s(a) + (1 - g) * m.s(2 * a),
    "weights from a softmax": lambda m, a, b: (
        m.softmax(three(m, a, b)[0]) * three(m, a, b)[1]
    ).sum(),
    "a gate written twice": lambda m, a, b: m.s(b / 2) * m.s(a) + (1 - m.s(b / 2)) * m.s(2 * a),
    "a gate and its mirror": lambda m, a, b: m.s(-b) * m.s(a) + m.s(b) * m.s(2 * a),
    "a gate that is a plain number": lambda m, a, b: (
        (g := (b + 16) / 64) * m.s(a) + (1 - g) * m.s(a + 1)
    ),
    "a gate that starts at 0": lambda m, a, b: (g := b * b / 256) * m.s(a + 1) + (1 - g) * m.s(a),
    "a gate for each row": lambda m, a, b: (
        (g := m.s(m.of(b, -b)))[:, None] * m.s(rows(m, a, b)) + (1 - g)[:, None] * m.s(a)
    ),
    "gates along different axes": lambda m, a, b: (
        ((g := m.s(m.of(b / 8, -b / 8)))[:, None] * m.s(a) + (1 - g)[None] * m.s(a)) / 2
    ),
    "a gate for each item": lambda m, a, b: (
        (g := m.s(m.of(b, b / 2)))[i := np.array([1, 0, 1])] * m.s(a) + (1 - g)[i] * m.s(a + 1)
    ),
    "a gate from a table": lambda m, a, b: (
        m.s(t := rows(m, b, -b))[0, 1] * m.s(a) + m.s(-t)[0, 1] * m.s(a + 1)
    ),
    "the gates of two items": lambda m, a, b: (
        ((g := m.s(m.of(b, b / 2)))[0] * m.s(a) + (1 - g)[1] * m.s(a + 1)) / 2
    ),
    "a product with a share of a rounded number": lambda m, a, b: (
        m.s(b - 8) * (3 - 2 * (q := m.s(2 * a + 4)) / (q + (1 + m.tanh(a)) / 2)) / 4
    ),
    "an interpolation": lambda m, a, b: (q := m.s(2 * a)) + m.s(b) * (m.s(a) - q),
    "a rate of guessing": lambda m, a, b: (g := m.s(b)) + (1 - g) * m.s(a),
    "a floor and a ceiling": lambda m, a, b: (g := m.s(b - 3)) + (m.s(a + b) - g) * m.s(a),
    "a union": lambda m, a, b: m.s(a) + m.s(b) - m.s(a) * m.s(b),
    "either of two tries": lambda m, a, b: 2 * (p := m.s(a + b)) - p**2,
    "a gate inside a gate": lambda m, a, b: (
        (g := m.s(b)) * ((h := m.s(-a)) * m.s(2 * a) + (1 - h) * m.s(a)) + (1 - g) * m.s(a + 1)
    ),
    "Bayes' rule": lambda m, a, b: (p := m.s(a)) * (q := m.s(b)) / (p * q + (1 - p) * (1 - q)),
    "a share of a rounded number": lambda m, a, b: (
        (p := (1 + m.tanh(a)) / 2) / (p + m.s(2 * a + b / 8))
    ),
    "a product with a softmax": lambda m, a, b: m.softmax(three(m, a, b)[0]) @ three(m, a, b)[1],
    "a softmax for each row": lambda m, a, b: m.softmax(rows(m, b, 0 * b)) @ m.s(rows(m, a, a)),
    "a softmax on the right": lambda m, a, b: m.s(rows(m, a, a)) @ m.softmax(rows(m, b, 0 * b), 0),
    "one softmax for all rows": lambda m, a, b: (m.s(rows(m, a, a)) * m.softmax(m.of(b, -b))).sum(
        1
    ),
    "a softmax along the other axis": lambda m, a, b: (
        m.softmax(rows(m, b / 8, 0 * b), 0) @ m.s(m.of(a, a)) / 2
    ),
    "part of a softmax": lambda m, a, b: (
        m.softmax(m.of(b, -b, b / 8))[:2] @ m.s(m.of(a, a)) * 7 / 8
    ),
    "weights from their logarithms": lambda m, a, b: (
        m.exp(m.log_softmax(three(m, a, b)[0])) @ three(m, a, b)[1]
    ),
    "a weight and the rest": lambda m, a, b: m.of(g := m.s(b), 1 - g) @ m.s(m.of(a, 2 * a)),
    "an average": lambda m, a, b: m.average(three(m, a, b)[1], weights=m.exp(three(m, a, b)[0])),
    "a running sum": lambda m, a, b: (m.s(m.of(a, a + b)) / 2).cumsum(),
    "a row of a softmax": lambda m, a, b: m.softmax(rows(m, b, 0 * b))[1] @ m.s(m.of(a, a + 1)),
    "rows of a softmax by an array": lambda m, a, b: (
        m.softmax(rows(m, b, 0 * b))[np.array([1, 1, 0])] @ m.s(m.of(a, a + 1))
    ),
    "a column of a softmax": lambda m, a, b: (
        m.softmax(rows(m, b, 0 * b))[:, 1] @ m.s(m.of(a, a + 1)) / 2
    ),
    "a softmax, transposed": lambda m, a, b: (
        m.softmax(rows(m, b, 0 * b), 0).T[:, ::-1] @ m.s(m.of(a, a + 1))
    ),
    "a softmax, flattened": lambda m, a, b: (
        m.softmax(rows(m, b, 0 * b), (0, 1)).ravel() @ m.s(m.of(a, a + 1, a + 2, 2 * a))
    ),
    "a step of a Markov chain": lambda m, a, b: (
        m.softmax(m.of(b, -b)) @ m.softmax(rows(m, b, 0 * b)) @ m.s(m.of(a, a + 1))
    ),
    "a softmax in two levels": lambda m, a, b: (
        m.softmax(m.of(b, -b))[:, None] * m.softmax(rows(m, b, 0 * b)) * m.s(rows(m, a, a))
    ).sum(),
    "a tree of gates": lambda m, a, b: (
        m.s(b) * m.s(b / 2) * m.s(a)
        + m.s(b) * (1 - m.s(b / 2)) * m.s(a + 1)
        + (1 - m.s(b)) * m.s(b - 1) * m.s(a + 2)
        + (1 - m.s(b)) * (1 - m.s(b - 1)) * m.s(2 * a)
    ),
    "a moving average": lambda m, a, b: functools.reduce(
        lambda h, i: h + m.s(b) * (m.s(a + i) - h), range(4), m.s(2 * a)
    ),
    "a shift of the logit": lambda m, a, b: m.s(m.logit(m.s(a)) + b),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize(**table(RIGHT))
def test_terms_that_cancel_by_algebra(case):
    np.testing.assert_allclose(*found_and_exact(case), rtol=2e-4, atol=2e-4)


@pytest.mark.slow
def test_a_gate_in_a_comparison_with_a_uniform_draw():
    results = found_and_exact(RIGHT["a gate"], lambda k, p: uniform(k) < p)
    np.testing.assert_allclose(*results, rtol=2e-4, atol=2e-4)


def hidden_gate(m, a, b):
    return m.s(b) * m.s(a) + (1 - m.tanh(b / 2)) / 2 * m.s(2 * a)


# Each with a point at which the digits are lost.
LOST = {
    "one gate in two forms": (hidden_gate, (0, 40, -15)),
    "that, clipped": (lambda m, a, b: m.minimum(hidden_gate(m, a, b), 1), (0, 40, -15)),
    "one minus that": (lambda m, a, b: 1 - hidden_gate(m, a, b), (1, 40, -15)),
    "a running sum of a softmax": (
        lambda m, a, b: m.softmax(m.of(a, a + b, 0 * b)).cumsum()[1],
        (0, 40, -15),
    ),
    "a product of matrices": (
        lambda m, a, b: m.of(m.s(b), (1 - m.tanh(b / 2)) / 2) @ m.s(m.of(a, 2 * a)),
        (0, 40, -15),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(LOST))
def test_other_terms_that_cancel_give_nan_for_the_rare_outcome(case):
    formula, point = case
    (found, *slopes), (wanted, *_) = map(np.transpose, found_and_exact(formula))
    is_lost = np.isnan(found)
    assert (np.isnan(slopes) == is_lost).all()
    assert is_lost[POINTS.index(point)]
    assert (wanted[is_lost] < np.log(1e-6)).all()
    # Just short of NaN, a probability of a few roundings has only its first digit.
    np.testing.assert_allclose(found[~is_lost], wanted[~is_lost], atol=0.15)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_saturated_values_that_are_equal_in_floats_are_not_one_factor(dtype):
    either = jax.jit(lambda p, q: p + q - p * q)
    density = jh.log_prob(lambda k, a, b: bernoulli(k, either(nn.sigmoid(a), nn.sigmoid(b))))
    same(density(False, dtype(30), dtype(40)), -70.0)


@pytest.mark.slow
@pytest.mark.parametrize("mean", [jnp.dot, lambda w, p: (w * p).sum()])
def test_a_mean_in_half_precision(mean):
    density = jh.log_prob(lambda k, w, a: bernoulli(k, mean(nn.softmax(w), nn.sigmoid(a))))
    found = density(False, *jnp.bfloat16([[0, 1], [10, 12]]))
    same(found, np.log(nn.softmax(np.arange(2.0)) @ nn.sigmoid(-np.array([10.0, 12.0]))), 2**-8)


@pytest.mark.slow
@pytest.mark.parametrize("total", [lambda p: jnp.zeros(0) @ p, jnp.sum])
def test_a_sum_of_no_terms(total):
    density = jh.log_prob(lambda k, a: bernoulli(k, total(nn.sigmoid(a))))
    assert density(False, jnp.zeros(0)) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "step", [lambda g, h, p: h + g * (p - h), lambda g, h, p: (1 - g) * h + g * p]
)
def test_each_step_of_an_unrolled_average_costs_the_same(step):
    def size(steps):
        def p(b, a):
            return functools.reduce(functools.partial(step, nn.sigmoid(b)), nn.sigmoid(a))

        density = jh.log_prob(lambda k, b, a: bernoulli(k, p(b, a)))
        return len(jax.make_jaxpr(density)(False, 0.0, jnp.zeros(steps + 1)).eqns)

    assert size(8) - size(7) <= size(3) - size(2)


@pytest.mark.slow
def test_a_probability_from_a_checkpoint():
    density = jh.log_prob(lambda k, a: bernoulli(k, jax.checkpoint(nn.sigmoid)(a)))
    same(jax.value_and_grad(density, 1)(False, 20.0), (-20.0, -1.0))


@pytest.mark.slow
def test_a_stopped_gate_keeps_its_own_derivative():
    def p(b):
        return (g := nn.sigmoid(b)) * nn.sigmoid(2.0) + (1 - lax.stop_gradient(g)) * 0.25

    found = jax.grad(jh.log_prob(lambda k, b: bernoulli(k, p(b))), 1)(False, 3.0)
    same(found, jax.grad(lambda b: jnp.log1p(-p(b)))(3.0))
