"""Densities where a function on the way has saturated, against formulas in double precision."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
import pytest
from helpers import refused, same
from jacobians import table
from jax import lax, nn, random
from jax.experimental import checkify
from jax.random import bernoulli, beta, binomial, fold_in, geometric, normal, poisson, uniform
from jax.scipy.special import log_ndtr, logit, ndtr, ndtri
from scipy import special, stats

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

N, log, log_expit = stats.norm.logpdf, np.log, special.log_expit


def slope(f, x, order=1):
    step = 1e-5 * abs(x) + 1e-7 * (x == 0) if order == 1 else 1e-3
    ahead, behind = f(x + step), f(x - step)
    return (ahead - behind) / (2 * step) if order == 1 else (ahead + behind - 2 * f(x)) / step**2


def of_logit(a, b):
    return lambda y: a * log_expit(y) + b * log_expit(-y) - special.betaln(a, b)


def laplace_by_sign(k):
    u = uniform(k) - 0.5
    return -jnp.sign(u) * jnp.log1p(-2 * abs(u))


def laplace_by_cases(k):
    u = uniform(k)
    return jnp.where(u < 0.5, jnp.log(2 * u), -jnp.log(2 - 2 * u))


def logistic(k):
    return jnp.log((u := uniform(k)) / (1 - u))


def odds(p):
    return p / (1 - p)


def of_log_gamma(y):
    return stats.loggamma.logpdf(y, 1.3)


def gamma(k):
    return random.gamma(k, 1.3)


def log_half_cauchy(y):
    return log(2 / np.pi) - np.logaddexp(y, -y)


def either(k, first, second, shape=()):
    return jnp.where(bernoulli(k, 0.5, shape), first(fold_in(k, 1)), second(fold_in(k, 2)))


FAR = [-200.0, -30.0, -0.2, 3.0, 17.0, 200.0]
# A sampler, its log-density, and values.
VALUES = {
    "logit of beta": (lambda k: logit(beta(k, 2.0, 0.1)), of_logit(2, 0.1), FAR),
    "by logarithms": (
        lambda k: jnp.log(p := beta(k, 1.3, 2.0)) - jnp.log1p(-p),
        of_logit(1.3, 2),
        FAR,
    ),
    "arctanh of beta": (
        lambda k: jnp.arctanh(2 * beta(k, 0.5, 3.0) - 1),
        lambda y: of_logit(0.5, 3)(2 * y) + log(2),
        FAR,
    ),
    "probit of beta": (
        lambda k: ndtri(beta(k, 0.5, 0.2)),
        lambda y: (
            N(y) - special.log_ndtr(y) / 2 - 0.8 * special.log_ndtr(-y) - special.betaln(0.5, 0.2)
        ),
        [-20.0, -0.5, 2.0, 7.0, 20.0],
    ),
    "logistic": (logistic, stats.logistic.logpdf, FAR),
    "Laplace by sign": (laplace_by_sign, stats.laplace.logpdf, [-60.0, -0.2, 16.0, 60.0]),
    "Laplace by cases": (laplace_by_cases, stats.laplace.logpdf, [-60.0, -0.2, 16.0, 60.0]),
    "a reciprocal": (lambda k: jnp.log(1 / uniform(k)), np.negative, [0.1, 3.0, 100.0]),
    "a copula": (lambda k: -jnp.log1p(-ndtr(normal(k))), np.negative, [0.1, 3.0, 20.0, 150.0]),
    "there and back": (lambda k: logit(nn.sigmoid(50 * normal(k))), lambda y: N(y, 0, 50), FAR),
    "tanh": (lambda k: jnp.arctanh(jnp.tanh(50 * normal(k))), lambda y: N(y, 0, 50), FAR),
    "softplus by hand": (
        lambda k: jnp.log(1 + jnp.exp(50 * normal(k))),
        lambda y: N(y + log(-np.expm1(-y)), 0, 50) - log(-np.expm1(-y)),
        [1e-12, 0.3, 2.0, 95.0],
    ),
    "erf": (
        lambda k: (1 + lax.erf(normal(k))) / 2,
        lambda y: N(x := special.ndtri(y) / 2**0.5) + x**2 + log(np.pi) / 2,
        [1e-12, 0.01, 0.6],
    ),
    "odds": (
        lambda k: odds(uniform(k)) ** 0.5,
        lambda y: log(2 * y) - 2 * np.logaddexp(0, 2 * log(y)),
        [1e-30, 0.3, 2.0, 1e30],
    ),
    "Kumaraswamy": (
        lambda k: (1 - (1 - uniform(k)) ** (1 / 3)) ** 0.5,
        lambda y: log(6 * y) + 2 * np.log1p(-(y**2)),
        [1e-30, 1e-4, 0.5],
    ),
    "beta prime": (
        lambda k: 1 / beta(k, 1.3, 2.0) - 1,
        lambda y: stats.betaprime.logpdf(y, 2, 1.3),
        [1e-20, 1e-6, 0.3, 1e20],
    ),
    "half Cauchy": (lambda k: jnp.log(abs(2 * random.cauchy(k)) / 2), log_half_cauchy, FAR),
    "by its tangent": (lambda k: jnp.log(jnp.tan(np.pi / 2 * uniform(k))), log_half_cauchy, FAR),
    "arcsinh": (
        lambda k: jnp.arcsinh(random.cauchy(k)),
        log_half_cauchy,
        FAR,
    ),
    "Pareto": (lambda k: jnp.log(random.pareto(k, 2.0)), lambda y: log(2) - 2 * y, [0.1, 200.0]),
    "F": (
        lambda k: jnp.log(random.f(k, 3.0, 3.0)),
        of_logit(1.5, 1.5),
        FAR,
    ),
    "a triangle": (
        lambda k: logit(random.triangular(k, 0.0, 0.5, 1.0)),
        lambda y: log(4) + log_expit(y) + log_expit(-y) + log_expit(-abs(y)),
        FAR,
    ),
    "a cube": (lambda k: jnp.log(gamma(k) ** 3), lambda y: of_log_gamma(y / 3) - log(3), FAR[:-1]),
    "Nakagami": (
        lambda k: jnp.sqrt(gamma(k)),
        lambda y: of_log_gamma(2 * log(y)) + log(2 / y),
        [1e-30, 0.3, 5.0],
    ),
    "the inverse of softplus": (
        lambda k: jnp.log(jnp.expm1(gamma(k))),
        lambda y: of_log_gamma(x := log(np.logaddexp(0, y))) - x + log_expit(y),
        FAR,
    ),
    "softplus": (
        lambda k: jnp.log(nn.softplus(50 * normal(k))),
        lambda y: N(x := log(np.expm1(np.exp(y))), 0, 50) + y - log_expit(x),
        FAR[:-2],
    ),
    "elu": (
        lambda k: nn.elu(10 * normal(k)) + 1,
        lambda y: N(log(y), 0, 10) - log(y) if y < 1 else N(y - 1, 0, 10),
        [1e-30, 1e-8, 0.5, 3.0],
    ),
    "log_ndtr": (lambda k: log_ndtr(normal(k)), lambda y: y, [-200.0, -3.0, -0.01]),
    "in a loop": (
        lambda k: logit(lax.map(lambda k: beta(k, 1.3, 2.0), random.split(k, 1)))[0],
        of_logit(1.3, 2),
        FAR,
    ),
    "in a mixture of each element": (
        lambda k: logit(either(k, *[lambda k: beta(k, 1.3, 2.0, (2,))] * 2, (2,)))[0],
        of_logit(1.3, 2),
        FAR,
    ),
    "a mixture of inverse CDFs": (
        lambda k: either(k, lambda k: -jnp.log1p(-uniform(k)), lambda k: -jnp.log(uniform(k)) / 2),
        lambda y: np.logaddexp(-y, log(2) - 2 * y) - log(2),
        [0.1, 30.0, 200.0],
    ),
    "a root": (
        lambda k: random.exponential(k) ** (1 / 30),
        lambda y: log(30) + 29 * log(y) - y**30,
        [0.01, 0.9],
    ),
    "an exponent": (
        lambda k: 2.0 ** normal(k),
        lambda y: N(np.log2(y)) - log(y * log(2)),
        [1e-9, 3.0],
    ),
    "log1p of exp": (lambda k: jnp.log1p(jnp.exp(50 * normal(k))), lambda y: N(y, 0, 50), [95.0]),
    "Weibull by its CDF": (
        lambda k: jnp.log(1 / uniform(k)) ** 0.75,
        lambda y: stats.weibull_min.logpdf(y, 4 / 3),
        [1e-30, 0.3, 50.0],
    ),
    "a square": (
        lambda k: jnp.log(normal(k) ** 2),
        lambda y: y / 2 + N(np.exp(y / 2)),
        [-200.0, -95.0, 0.1, 2.0],
    ),
    "an overflow": (
        lambda k: jnp.log(random.lognormal(k, 50.0)),
        lambda y: N(y, 0, 50),
        FAR,
    ),
    "NumPyro's truncated normal": (
        dist.TruncatedNormal(0.0, 1.0, low=0.0).sample,
        stats.halfnorm.logpdf,
        [0.5, 5.5, 10.0],
    ),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize(**table(VALUES))
def test_a_value_far_in_a_tail(case):
    sampler, oracle, ys = case
    found, slopes = jax.jit(jax.vmap(jax.value_and_grad(jh.log_prob(sampler))))(jnp.array(ys))
    same(found, [oracle(y) for y in ys], 2e-5)
    same(slopes, [slope(oracle, y) for y in ys], 1e-3)


def binomial_of(log_p):
    return lambda a: log(10) + 9 * log_p(a) + log_p(-a)


def cloglog(k, a):
    return bernoulli(k, 1 - jnp.exp(-jnp.exp(a)))


def middle(a):
    return nn.softmax(a * jnp.array([1.0, 0.0, 1.0]))


def of_middle(a):
    return -np.logaddexp(0, a + log(2))


def of_ordinal(a):
    return log_expit(a) + log_expit(-a - 1) + log(np.e - 1)


def with_its_logit(use):
    """A beta draw that only its logit shows, and another draw that depends on it."""
    return lambda k: (logit(u := beta(fold_in(k, 0), 1.3, 2.0)), use(fold_in(k, 1), u))


LOGITS = [-120.0, -20.0, -0.5, 2.0, 6.0, 20.0, 120.0]
# A sampler with a parameter, a value, its log-mass, and parameters.
LINKS = {
    "indexed": (
        lambda k, a: bernoulli(k, nn.sigmoid(a * jnp.ones((1, 2)))[:, 0]),
        [False],
        lambda a: log_expit(-a),
        LOGITS,
    ),
    "distrax": (
        lambda k, a: distrax.Bernoulli(logits=a).sample(seed=k),
        0,
        lambda a: log_expit(-a),
        LOGITS,
    ),
    "a comparison": (
        lambda k, a: uniform(k, (3,)) > nn.sigmoid(a),
        [True, False, True],
        lambda a: 2 * log_expit(-a) + log_expit(a),
        LOGITS,
    ),
    "by hand": (
        lambda k, a: bernoulli(k, 1 / (1 + jnp.exp(-a)), (2,)),
        [False, True],
        lambda a: log_expit(-a) + log_expit(a),
        LOGITS[1:],
    ),
    "in a jit": (
        lambda k, a: bernoulli(k, jax.jit(lambda a: (1 + jnp.tanh(a / 2)) / 2)(a), (2,)),
        [False, True],
        lambda a: log_expit(-a) + log_expit(a),
        LOGITS,
    ),
    "probit": (
        lambda k, a: bernoulli(k, ndtr(a), (2,)),
        [False, True],
        lambda a: special.log_ndtr(-a) + special.log_ndtr(a),
        [-20.0, -6.0, 0.3, 3.0, 6.0, 20.0],
    ),
    "a failure of cloglog": (cloglog, False, lambda a: -np.exp(a), [-20.0, 0.1, 3.0, 6.0]),
    "a success": (cloglog, True, lambda a: log(-np.expm1(-np.exp(a))), [-120.0, -20.0, 0.1, 2.0]),
    "a product of two": (
        lambda k, a: bernoulli(k, nn.sigmoid(a) * nn.sigmoid(a + 1), (2,)),
        [False, True],
        lambda a: (both := log_expit(a) + log_expit(a + 1)) + log(-np.expm1(both)),
        LOGITS,
    ),
    "a mean of two": (
        lambda k, a: bernoulli(k, nn.sigmoid(a) / 4 + 3 * nn.sigmoid(a + 1) / 4, (2,)),
        [False, True],
        lambda a: sum(
            np.logaddexp(log_expit(s * a), log(3) + log_expit(s * (a + 1))) - log(4)
            for s in (1, -1)
        ),
        LOGITS,
    ),
    "a quotient of two": (
        lambda k, a: bernoulli(k, nn.sigmoid(a) / nn.sigmoid(a + 1)),
        False,
        lambda a: log(-np.expm1(log_expit(a) - log_expit(a + 1))),
        LOGITS[1:],
    ),
    "a power": (
        lambda k, a: bernoulli(k, 1 - (1 - nn.sigmoid(a)) ** 3, (2,)),
        [False, True],
        lambda a: 3 * log_expit(-a) + log(-np.expm1(3 * log_expit(-a))),
        LOGITS,
    ),
    "the logarithm of a softmax": (
        lambda k, a: random.categorical(k, jnp.log(middle(a))),
        1,
        of_middle,
        LOGITS,
    ),
    "choice": (lambda k, a: random.choice(k, 3, p=middle(a)), 1, of_middle, LOGITS),
    "without replacement": (
        lambda k, a: random.choice(k, 3, (1,), False, middle(a)),
        [1],
        of_middle,
        LOGITS,
    ),
    "multinomial": (lambda k, a: random.multinomial(k, 1, middle(a)), [0, 1, 0], of_middle, LOGITS),
    "a failure of a softmax": (
        lambda k, a: bernoulli(k, middle(-a)[1]),
        False,
        lambda a: log_expit(log(2) - a),
        LOGITS,
    ),
    "a cumulative sum": (
        lambda k, a: (uniform(k) < jnp.cumsum(middle(a))).argmax(),
        1,
        of_middle,
        LOGITS,
    ),
    "NumPyro's categorical": (
        lambda k, a: dist.Categorical(middle(a)).sample(k, (3,)),
        [1, 1, 1],
        lambda a: 3 * of_middle(a),
        LOGITS,
    ),
    "ordinal": (
        lambda k, a: (uniform(k) < nn.sigmoid(a + jnp.array([1.0, 0.0]))).sum(),
        1,
        of_ordinal,
        LOGITS,
    ),
    "a chain of tests": (
        lambda k, a: jnp.where(
            (u := uniform(k)) < nn.sigmoid(a), 0, jnp.where(u < nn.sigmoid(a + 1), 1, 2)
        ),
        1,
        of_ordinal,
        LOGITS,
    ),
    "falling sums on the first axis": (
        lambda k, a: (uniform(k, (2,)) < 1 - jnp.cumsum(jnp.stack([middle(a)] * 2, 1), 0)).sum(0),
        [1, 1],
        lambda a: 2 * of_middle(a),
        LOGITS,
    ),
    "a row of sums for each state": (
        lambda k, a: lax.scan(
            lambda s, k: [(uniform(k) > jnp.cumsum(jnp.stack([middle(a)] * 3), 1)[s]).sum()] * 2,
            0,
            random.split(k, 2),
        )[1],
        [1, 1],
        lambda a: 2 * of_middle(a),
        LOGITS,
    ),
    "a carry": (
        lambda k, a: lax.scan(
            lambda p, k: (nn.sigmoid(a + 1), bernoulli(k, p)), nn.sigmoid(a), random.split(k, 2)
        )[1],
        [False, False],
        lambda a: log_expit(-a) + log_expit(-a - 1),
        LOGITS,
    ),
    "noisy or": (
        lambda k, a: bernoulli(k, 1 - jnp.prod(1 - nn.sigmoid(a + jnp.arange(2)))),
        False,
        lambda a: log_expit(-a) + log_expit(-a - 1),
        LOGITS,
    ),
    "a success of noisy or": (
        lambda k, a: bernoulli(k, 1 - jnp.prod(1 - nn.sigmoid(a + jnp.arange(2)))),
        True,
        lambda a: log(-np.expm1(log_expit(-a) + log_expit(-a - 1))),
        LOGITS,
    ),
    "what sticks have taken": (
        lambda k, a: bernoulli(k, 1 - jnp.cumprod(1 - nn.sigmoid(a + jnp.arange(3)))[1]),
        True,
        lambda a: log(-np.expm1(log_expit(-a) + log_expit(-a - 1))),
        LOGITS,
    ),
    "a mean with weights from a softmax": (
        lambda k, a: bernoulli(k, nn.softmax(w := jnp.arange(2.0)) @ nn.sigmoid(a + w), (2,)),
        [False, True],
        lambda a: sum(
            np.logaddexp(log_expit(s * a), 1 + log_expit(s * (a + 1))) - log(1 + np.e)
            for s in (1, -1)
        ),
        LOGITS,
    ),
    "the larger of two": (
        lambda k, a: bernoulli(k, jnp.maximum((1 + jnp.tanh(a / 2)) / 2, nn.sigmoid(a - 1)), (2,)),
        [False, True],
        lambda a: log_expit(-a) + log_expit(a),
        LOGITS,
    ),
    "a sum of logarithms": (
        lambda k, a: bernoulli(k, jnp.exp(jnp.log(nn.sigmoid(a + jnp.arange(2))).sum()), (2,)),
        [False, True],
        lambda a: (both := log_expit(a) + log_expit(a + 1)) + log(-np.expm1(both)),
        LOGITS[1:],
    ),
    "a hazard from a softmax": (
        lambda k, a: bernoulli(k, -jnp.expm1(middle(-a)[1] - 1)),
        True,
        lambda a: log(-np.expm1(-special.expit(log(2) - a))),
        LOGITS,
    ),
    "a weighted mean, clipped": (
        lambda k, a: bernoulli(k, jnp.clip(jnp.full(2, 0.5) @ nn.sigmoid(a + jnp.arange(2)), 0, 1)),
        False,
        lambda a: np.logaddexp(log_expit(-a), log_expit(-a - 1)) - log(2),
        LOGITS,
    ),
    "a mean of three": (
        lambda k, a: bernoulli(k, nn.sigmoid(a + jnp.arange(3)).mean()),
        False,
        lambda a: special.logsumexp(log_expit(-a - np.arange(3))) - log(3),
        LOGITS,
    ),
    "two exponentials": (
        lambda k, a: bernoulli(k, jnp.exp(a) / (1 + jnp.exp(a))),
        False,
        lambda a: log_expit(-a),
        LOGITS[1:-1],
    ),
    "NumPyro's ordinal": (
        lambda k, a: dist.OrderedLogistic(-a, jnp.array([0.0, 1.0])).sample(k),
        1,
        of_ordinal,
        LOGITS,
    ),
    "zeros for each example": (
        lambda k, a: jnp.where(
            bernoulli(k, nn.sigmoid(a * jnp.ones(3))), 0, poisson(fold_in(k, 1), 2.0, (3,))
        ),
        [1, 1, 1],
        lambda a: 3 * (log_expit(-a) + log(2) - 2),
        LOGITS,
    ),
    "a row of a loop": (
        lambda k, a: lax.map(
            lambda x: bernoulli(*x), (random.split(k, 3), nn.sigmoid(a * jnp.ones(3)))
        ),
        [False] * 3,
        lambda a: 3 * log_expit(-a),
        LOGITS,
    ),
    "a softplus": (
        lambda k, a: poisson(k, 3 * nn.softplus(a)),
        2,
        lambda a: 2 * log(rate := 3 * np.logaddexp(0, a)) - rate - log(2),
        LOGITS,
    ),
    "a scale beside a sign": (
        lambda k, a: -a * jnp.sign(u := uniform(k) - 0.5) * jnp.log1p(-2 * abs(u)),
        60.0,
        lambda a: stats.laplace.logpdf(60, 0, a),
        [0.5, 20.0],
    ),
    "NumPyro's truncated Cauchy": (
        lambda k, a: dist.TruncatedCauchy(a, 1.0, low=0.0).sample(k, (3,)),
        [0.1, 5.0, 1e12],
        lambda a: (stats.cauchy.logpdf([0.1, 5, 1e12], a) - stats.cauchy.logsf(0, a)).sum(),
        [-3.0, 0.1, 3.0],
    ),
    "binomial": (lambda k, a: binomial(k, 10, nn.sigmoid(a)), 9, binomial_of(log_expit), LOGITS),
    "geometric": (
        lambda k, a: geometric(k, nn.sigmoid(a)),
        3,
        lambda a: log_expit(a) + 2 * log_expit(-a),
        LOGITS,
    ),
    "poisson": (
        lambda k, a: poisson(k, jnp.exp(a), (3,)),
        [0, 2, 500],
        lambda a: 502 * a - 3 * np.exp(a) - special.gammaln([3, 501]).sum(),
        [-120.0, 0.1, 6.0],
    ),
    "a rate of lapses that starts at 0": (
        lambda k, a: bernoulli(k, a + (1 - 2 * a) * nn.sigmoid(jnp.array([-6.0, 6.0]))),
        [True, False],
        lambda a: 2 * log(a + (1 - 2 * a) * special.expit(-6)),
        [0.0, 0.01],
    ),
    "a shift that starts at 0": (
        lambda k, a: jnp.log(a + random.gamma(k, 0.5)),
        -6.0,
        lambda a: stats.gamma.logpdf(np.exp(-6) - a, 0.5) - 6,
        [0.0, 0.001],
    ),
    "NumPyro's truncated normal": (
        lambda k, a: dist.TruncatedNormal(a, 1.0, low=-1.0, high=2.0).sample(k),
        0.5,
        lambda a: stats.truncnorm.logpdf(0.5, -1 - a, 2 - a, a),
        [-3.0, 0.1, 3.0],
    ),
    "NumPyro's Kumaraswamy": (
        lambda k, a: dist.Kumaraswamy(a, 3.0).sample(k),
        0.4,
        lambda a: log(3 * a) + (a - 1) * log(0.4) + 2 * np.log1p(-(0.4**a)),
        [0.5, 2.0],
    ),
    "a component that underflows": (
        lambda k, a: jnp.where(
            bernoulli(k), random.gumbel(fold_in(k, 1)) / 20 + a, normal(fold_in(k, 2))
        ),
        0.0,
        lambda a: N(0) - log(2),
        [5.0],
    ),
    "Weibull at 0": (lambda k, a: random.weibull_min(k, a, 1.0), 0.0, lambda a: -log(a), [1.3]),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize(**table(LINKS))
def test_a_parameter_that_saturates(case):
    sampler, value, oracle, parameters = case
    density = jax.value_and_grad(lambda a: jh.log_prob(sampler)(value, a))
    found, slopes = jax.jit(jax.vmap(density))(jnp.array(parameters))
    same(found, [oracle(a) for a in parameters], 2e-5)
    same(slopes, [slope(oracle, a) for a in parameters], 1e-3)


# The draw that depends on `u`, its value, and its log-density given the logit of `u`.
READERS = {
    "a count": (lambda k, u: binomial(k, 10, u), 9.0, binomial_of(log_expit)),
    "a shape": (
        lambda k, u: beta(k, u, 1 - u),
        0.3,
        lambda y: stats.beta.logpdf(0.3, special.expit(y), special.expit(-y)),
    ),
    "a location": (lambda k, u: normal(k) + jnp.log(1 - u), -9.0, lambda y: N(-9, log_expit(-y))),
    "a loop": (
        lambda k, u: lax.map(lambda k: bernoulli(k, u), random.split(k, 2)),
        [False, True],
        lambda y: log_expit(y) + log_expit(-y),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(READERS))
def test_a_later_draw_reads_the_digits_of_an_earlier_one(case):
    use, value, given = case
    density = jax.value_and_grad(lambda y: jh.log_prob(with_its_logit(use))((y, value)))
    found, slopes = jax.jit(jax.vmap(density))(jnp.array(ys := [-30.0, -0.2, 3.0, 17.0, 30.0]))
    oracle = lambda y: of_logit(1.3, 2)(y) + given(y)  # noqa: E731
    same(found, [oracle(y) for y in ys], 2e-5)
    same(slopes, [slope(oracle, y) for y in ys], 1e-3)


@pytest.mark.slow
def test_a_tangent_across_a_pole():
    def sampler(k, width):
        return jnp.tan(width * uniform(k))

    same(jax.jit(jh.log_prob(sampler))(1.0, 1.5), -log(3))
    same(jax.jit(jh.log_prob(sampler))(-2.0, 3.0), -log(15))
    assert jax.jit(jh.log_prob(sampler))(-0.1, 3.0) == -np.inf
    for value in (1.0, -1.0):
        error, found = jax.jit(checkify.checkify(jh.log_prob(sampler)))(value, 4.0)
        assert np.isnan(found)
        assert "spans more than a period" in error.get()
    with refused("`tan`", "pole"):
        jh.log_prob(sampler)(1.0, 4.0)


@pytest.mark.slow
@pytest.mark.parametrize("start", [-4.0, 1.0, 2.0, 3.0])
def test_a_tangent_on_any_branch(start):
    y = np.tan(start + 0.3)
    for sampler in (
        lambda k, start: jnp.tan(start + uniform(k)),
        lambda k, start: jnp.tan(uniform(k, minval=start, maxval=start + 1)),
    ):
        density = jax.jit(jh.log_prob(sampler))
        same(density(y, start), -np.log1p(y**2), 1e-5)
        assert density(np.tan(start - 0.3), start) == -np.inf


@pytest.mark.slow
def test_a_failed_premise_is_not_taken_for_a_density_of_zero():
    density = jax.jit(jh.log_prob(lambda k, a: (uniform(k) - a) ** jnp.float32(3 + 0 * a)))
    assert np.isnan(density(-0.001, 0.5))


@pytest.mark.slow
def test_the_gradient_of_a_multinomial_with_a_rare_outcome():
    logits, counts = np.float32([0, -2, 2, -1]), np.float32([1, 1, 1, 2])
    density = jh.log_prob(lambda k, logits: random.multinomial(k, 5, nn.softmax(logits)))
    same(jax.grad(density, 1)(counts, logits), counts - 5 * special.softmax(logits), 1e-5)


@pytest.mark.slow
def test_weights_that_sum_to_one_within_rounding_hide_how_rare_a_failure_is():
    weights = np.float32([0.5, 0.25, 0.25 - 2**-24])
    density = jh.log_prob(lambda k, w, a: bernoulli(k, (w * nn.sigmoid(a)).sum()))
    same(jax.jit(density)(True, weights, 40.0), 0.0)
    same(jax.grad(density, 1)(True, weights, 40.0), np.ones(3))
    assert np.isnan(jax.jit(density)(False, weights, 40.0))


@pytest.mark.slow
def test_a_rate_that_underflows_keeps_the_support():
    def sampler(k):
        return jnp.log(rate := gamma(fold_in(k, 0))), random.exponential(fold_in(k, 1)) / rate

    density = jax.jit(jh.log_prob(sampler))
    same(density((-95.0, 2.0)), of_log_gamma(-95) - 95, 1e-5)
    assert density((-95.0, -2.0)) == -np.inf


@pytest.mark.slow
def test_limits_that_only_look_like_a_cumulative_sum():
    p = jnp.array([0.1, 0.2, 0.3])
    density = jh.log_prob(lambda k: (uniform(k) > jnp.cumsum(p) * jnp.array([5, 1, 1])).sum())
    same(jnp.exp(jax.vmap(density)(jnp.arange(4))), [0.3, 0.2, 0.1, 0.4], 1e-5)


@pytest.mark.slow
def test_second_derivatives_in_a_scale():
    density = jh.log_prob(lambda k, scale: jnp.log(scale * random.gamma(k, 3.0)))
    for y in (-200.0, -50.0, 0.1, 2.0):
        oracle = lambda scale, y=y: stats.loggamma.logpdf(y - log(scale), 3)  # noqa: E731
        same(jax.hessian(density, 1)(y, 2.0), slope(oracle, 2.0, order=2), 1e-3)


@pytest.mark.slow
def test_logarithms_of_a_sparse_dirichlet():
    y, alpha = np.array([-120.0, -1.0]), np.full(3, 0.05, np.float32)
    logs = np.append(y, np.log1p(-np.exp(y).sum()))
    norm = special.gammaln(0.15) - 3 * special.gammaln(0.05)
    found = jh.log_prob(lambda k: jnp.log(random.dirichlet(k, alpha)[:-1]))(y)
    same(found, norm - 0.95 * logs.sum() + y.sum(), 1e-5)


@pytest.mark.slow
def test_a_function_with_a_rule_is_not_taken_for_the_logit():
    @jax.custom_jvp
    def logit(p):
        return jnp.log((1 - p) / p)

    logit.defjvps(lambda dot, _, p: -dot / p / (1 - p))
    same(jh.log_prob(lambda k: logit(beta(k, 2.0, 0.5)))(1.0), of_logit(0.5, 2)(1.0), 1e-5)


OUTSIDE = {
    "a ball": (lambda k: (z := normal(k, (2,))) / jnp.sqrt(1 + z @ z), [0.9, 0.8]),
    "an overflow": (lambda k: -jnp.log(uniform(k)) / 100, -1.0),
    "just below": (lambda k: jnp.log(1 + jnp.exp(normal(k))), -1e-9),
    "a root": (lambda k: uniform(k) ** 0.3, -0.5),
    "near a limit": (lambda k: logit(nn.sigmoid(10 * random.truncated_normal(k, -1, 1))), 20.0),
    "near 0": (lambda k: jnp.log(nn.sigmoid(50 * random.truncated_normal(k, -1, 1))), -60.0),
    "past a far truncation": (dist.TruncatedNormal(-8.0, 1.0, low=1.0, high=3.0).sample, 3.5),
    "past an end that rounds to 1": (
        dist.TruncatedNormal(0.0, 1.0, low=-1.0, high=9.0).sample,
        10.0,
    ),
    "a shifted gamma": (lambda k: jnp.log(1 + random.gamma(k, 0.5)), -1e-3),
}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(OUTSIDE))
def test_outside_the_support(case):
    sampler, value = case
    found, gradient = jax.value_and_grad(jh.log_prob(sampler))(jnp.array(value))
    assert found == -np.inf
    assert not gradient.any()


@pytest.mark.slow
def test_what_rounding_hides_from_the_planner_is_not_called_impossible():
    assert np.isnan(jh.log_prob(lambda k: nn.celu(10 * normal(k)) + 1)(1e-8))


@pytest.mark.slow
def test_a_point_mass_that_shows_only_when_the_program_runs():
    knots = jnp.array([0.0, 1.0])
    assert np.isnan(jh.log_prob(lambda k: jnp.interp(normal(k), knots, 2 * knots))(0.5))
    density = jh.log_prob(lambda k, scale: jnp.minimum(scale * uniform(k), 1 - 2**-23))
    same(density(0.25, 0.5), log(2))
    error, found = jax.jit(checkify.checkify(density))(0.25, 2.0)
    assert np.isnan(found)
    assert "makes a point mass" in error.get()
    with refused("point mass"):
        jh.log_prob(lambda k: jnp.minimum(2 * uniform(k), 1.0))(0.25)


@pytest.mark.slow
def test_a_divisor_that_ends_at_minus_zero_hides_no_point_mass():
    with refused("point mass"):
        jh.log_prob(lambda k: jnp.minimum(1 / -jnp.log(uniform(k)), 1.0))(0.5)
