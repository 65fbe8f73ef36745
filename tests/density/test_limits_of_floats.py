"""Values and parameters at the limits of what floats hold: infinities, underflow and rounding."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jax.random import (
    bernoulli,
    beta,
    binomial,
    categorical,
    chisquare,
    choice,
    dirichlet,
    exponential,
    fold_in,
    gamma,
    loggamma,
    multinomial,
    normal,
    poisson,
    rademacher,
    randint,
    uniform,
    weibull_min,
)
from scipy import stats

import jaxharvest as jh

log, inf, nan, N = np.log, np.inf, np.nan, stats.norm.logpdf
BF16_NEAR_600 = np.sum(np.arange(1000).astype(jnp.bfloat16) == 600)


def cured(k):
    return (z := bernoulli(fold_in(k, 0), 0.3)), 2 * jnp.where(z, inf, exponential(k))


def padded(k):
    return jnp.zeros(2).at[0].set(normal(k)).at[1].set(-inf)


def logistic(k):
    return jnp.log(u := uniform(k)) - jnp.log1p(-u)


# A sampler, and pairs of a value and its log-density. NaN stands where floats cannot tell.
CASES = {
    "a mask": (
        lambda k: jnp.where(bernoulli(k, 0.3), 0.0, -inf),
        {0.0: log(0.3), 5.0: -inf, -inf: log(0.7)},
    ),
    "an infinite choice": (
        lambda k: choice(k, jnp.array([1.0, 2, inf])),
        {1.0: -log(3), 7.0: -inf, inf: -log(3)},
    ),
    "an infinite constant": (lambda k: (normal(k), inf), {(0.0, inf): N(0), (0.0, 2.0): -inf}),
    "a NaN constant": (lambda k: (normal(k), nan), {(0.0, nan): N(0), (0.0, 2.0): -inf}),
    "a cure": (cured, {(True, inf): log(0.3), (True, 1.0): -inf, (False, inf): -inf}),
    "padding": (padded, {(0.0, -inf): nan, (0.0, 1.0): -inf}),
    "the log of a count": (lambda k: jnp.log(1.0 * poisson(k, 2.0)), {-inf: -2, 0.0: log(2) - 2}),
    "a saturated count": (lambda k: jnp.tanh(1.0 * poisson(k, 20.0)), {1.0: nan, 2.0: -inf}),
    "a saturated choice": (
        lambda k: jnp.exp(-200.0 * randint(k, (), 0, 40)),
        {0.0: log(39 / 40), 1.0: -log(40)},
    ),
    "counts in bfloat16": (lambda k: poisson(k, 600.0).astype(jnp.bfloat16), {592.0: nan}),
    "floats in bfloat16": (lambda k: binomial(k, 900, 0.7).astype(jnp.bfloat16), {592.0: nan}),
    "choices in bfloat16": (
        lambda k: categorical(k, jnp.zeros(1000)).astype(jnp.bfloat16),
        {600.0: log(BF16_NEAR_600 / 1000)},
    ),
    "bytes that wrap": (lambda k: 2 * randint(k, (), 0, 256, np.uint8), {4: -log(128)}),
    "terms that cancel": (lambda k: (0.1 * rademacher(k, (6,))).sum(), {0.0: log(20 / 64)}),
    "dequantised": (
        lambda k: (randint(fold_in(k, 0), (), 0, 255) + uniform(k)) / 255,
        dict.fromkeys([0.0, 3 / 255, 100 / 255, 0.5], 0),
    ),
    "a log of gamma": (
        lambda k: jnp.log(gamma(k, 0.01) / 3),
        {y: stats.loggamma(0.01).logpdf(y + log(3)) for y in (-300.0, -100.0, 0.0)},
    ),
    "a log of beta": (lambda k: jnp.log(beta(k, 2.0, 3.0)), {-200.0: log(12) - 400, 1.0: -inf}),
    "a log of Weibull": (lambda k: jnp.log(weibull_min(k, 1.0, 2.0)), {-200.0: log(2) - 400}),
    "a log of an exponential": (
        lambda k: jnp.log(2 * jnp.exp(normal(k))),
        {-200.0: N(200 + log(2))},
    ),
    "a logit by hand": (logistic, {18.0: -18, 50.0: -50, -50.0: -50}),
    "next to a pole": (lambda k: 1 - beta(k, 2.0, 0.5), {1e-8: stats.beta(0.5, 2).logpdf(1e-8)}),
    "rounded onto a pole": (lambda k: 1 + gamma(k, 0.5), {1.0: nan}),
    "a true pole": (lambda k: 2 * gamma(k, 0.5), {0.0: inf}),
    "rare events": (lambda k: binomial(k, 1e7, 1e-6), {12: stats.binom(10**7, 1e-6).logpmf(12)}),
    "many events": (
        lambda k: poisson(k, 1e6),
        {n: stats.poisson(1e6).logpmf(n) for n in (0, 500, 10**6, 10**6 + 3000)},
    ),
    "a large shape": (lambda k: gamma(k, 1e7), {1e7: stats.gamma(1e7).logpdf(1e7)}),
    "a large log shape": (lambda k: loggamma(k, 1e3), {7.0: stats.loggamma(1e3).logpdf(7)}),
    "a sharp beta": (lambda k: beta(k, 1e6, 3e6), {0.25: stats.beta(1e6, 3e6).logpdf(0.25)}),
    "a sharp Dirichlet": (
        lambda k: dirichlet(k, jnp.array([1e6, 3e6])),
        {(0.25, 0.75): stats.beta(1e6, 3e6).logpdf(0.25)},
    ),
    "many trials": (
        lambda k: multinomial(k, 4e6, jnp.array([0.25, 0.75, 0])),
        {(1e6, 3e6, 0): stats.binom(4 * 10**6, 0.25).logpmf(1e6)},
    ),
}


@pytest.mark.slow
@pytest.mark.sample(8)
@pytest.mark.parametrize("name", CASES)
def test_the_density(name):
    sampler, table = CASES[name]
    density = jax.jit(jh.log_prob(sampler))
    is_array = hasattr(jax.eval_shape(sampler, jax.random.key(0)), "shape")
    for value, want in table.items():
        same(density(np.array(value) if is_array else value), want, 1e-4)


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("sampler", "x", "slope"),
    [
        (lambda k: gamma(k, 1.0), 0.0, -1),
        (lambda k: chisquare(k, 2.0), 0.0, -0.5),
        (lambda k: beta(k, 1.0, 3.0), 0.0, -2),
        (lambda k: beta(k, 3.0, 1.0), 1.0, 2),
        (lambda k: dirichlet(k, jnp.ones(2)), np.array([0.0, 1]), [0, 0]),
    ],
)
def test_the_gradient_at_an_edge_where_the_density_is_finite(sampler, x, slope):
    same(jax.grad(jh.log_prob(sampler))(x), slope)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("p", [0.0, 0.4, 1.0])
@pytest.mark.parametrize(
    "coin",
    [bernoulli, lambda k, p: choice(k, 2, p=jnp.array([1 - p, p])), lambda k, p: uniform(k) < p],
)
def test_the_gradient_in_a_weight_of_zero(coin, p):
    density = jh.log_prob(lambda k, p: 2 * coin(fold_in(k, 0), p) + normal(k))
    a, b = stats.norm.pdf([2, 0])
    same(jax.grad(density, 1)(2.0, p), (b - a) / (p * b + (1 - p) * a), 1e-5)
