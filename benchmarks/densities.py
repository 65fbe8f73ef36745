"""The joint densities of five models that are written as samplers, against NumPyro's `log_density`.

Run with `make bench`.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from absl import app, logging
from jax import lax, random
from numpyro.infer.util import log_density
from timing import ROUNDS, compare, report

import jaxharvest as jh

_rng = np.random.default_rng(0)
ERRORS = np.float32([15, 10, 16, 11, 9, 11, 10, 18])
FEATURES = _rng.normal(size=(1000, 20)).astype(np.float32)
GROUPS, EXPOSURES = _rng.integers(50, size=1000), _rng.uniform(1, 3, 1000).astype(np.float32)


def schools(key):
    keys = random.split(key, 4)
    mu = jh.sow(5 * random.normal(keys[0]), "mu")
    tau = jh.sow(5 * jnp.abs(random.cauchy(keys[1])), "tau")
    theta = jh.sow(mu + tau * random.normal(keys[2], (8,)), "theta")
    return jh.sow(theta + ERRORS * random.normal(keys[3], (8,)), "y")


def schools_in_numpyro():
    mu = numpyro.sample("mu", dist.Normal(0, 5))
    tau = numpyro.sample("tau", dist.HalfCauchy(5))
    with numpyro.plate("schools", 8):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("y", dist.Normal(theta, ERRORS))


def regression(key):
    keys = random.split(key, 4)
    weights = jh.sow(random.normal(keys[0], (20,)), "weights")
    bias = jh.sow(10 * random.normal(keys[1]), "bias")
    noise = jh.sow(random.exponential(keys[2]), "noise")
    return jh.sow(FEATURES @ weights + bias + noise * random.normal(keys[3], (1000,)), "y")


def regression_in_numpyro():
    weights = numpyro.sample("weights", dist.Normal().expand([20]).to_event())
    bias = numpyro.sample("bias", dist.Normal(0, 10))
    noise = numpyro.sample("noise", dist.Exponential())
    numpyro.sample("y", dist.Normal(FEATURES @ weights + bias, noise).to_event())


def mixture(key):
    keys = random.split(key, 5)
    shares = jh.sow(random.dirichlet(keys[0], jnp.full(3, 2.0)), "shares")
    means = jh.sow(5 * random.normal(keys[1], (3,)), "means")
    scales = jh.sow(jnp.exp(0.5 * random.normal(keys[2], (3,))), "scales")
    z = random.categorical(keys[3], jnp.log(shares), shape=(1000,))
    return jh.sow(means[z] + scales[z] * random.normal(keys[4], (1000,)), "y")


def mixture_in_numpyro():
    shares = numpyro.sample("shares", dist.Dirichlet(jnp.full(3, 2.0)))
    means = numpyro.sample("means", dist.Normal(0, 5).expand([3]).to_event())
    scales = numpyro.sample("scales", dist.LogNormal(0, 0.5).expand([3]).to_event())
    each = dist.MixtureSameFamily(dist.Categorical(shares), dist.Normal(means, scales))
    numpyro.sample("y", each.expand([1000]).to_event())


def volatility(key, steps=1000):
    keys = random.split(key, 3)
    size = jh.sow(random.exponential(keys[0]) / 50, "size")
    df = jh.sow(10 * random.gamma(keys[1], 2.0), "df")

    def step(level, key):
        drift, shock = random.split(key)
        level = jh.sow(level + size * random.normal(drift), "levels", mode="append")
        return level, jh.sow(jnp.exp(level) * random.t(shock, df), "y", mode="append")

    return lax.scan(step, 0.0, random.split(keys[2], steps))[1]


def volatility_in_numpyro():
    """With no loop, which is the quickest way to write it there."""
    size = numpyro.sample("size", dist.Exponential(50))
    df = numpyro.sample("df", dist.Gamma(2, 0.1))
    levels = numpyro.sample("levels", dist.GaussianRandomWalk(size, 1000))
    numpyro.sample("y", dist.StudentT(df, 0, jnp.exp(levels)).to_event())


def counts(key):
    keys = random.split(key, 4)
    shape = jh.sow(2 * random.gamma(keys[0], 3.0), "shape")
    rate = jh.sow(jnp.exp(random.normal(keys[1])), "rate")
    rates = jh.sow(random.gamma(keys[2], shape, (50,)) / rate, "rates")
    return jh.sow(random.poisson(keys[3], rates[GROUPS] * EXPOSURES), "y")


def counts_in_numpyro():
    shape = numpyro.sample("shape", dist.Gamma(3, 0.5))
    rate = numpyro.sample("rate", dist.LogNormal())
    rates = numpyro.sample("rates", dist.Gamma(shape, rate).expand([50]).to_event())
    numpyro.sample("y", dist.Poisson(rates[GROUPS] * EXPOSURES).to_event())


class Model(NamedTuple):
    """Both sides take the latent values, and the data."""

    sampler: Any
    in_numpyro: Any

    def example(self, seed=0):
        latent = jax.jit(jh.reap(self.sampler))(random.key(seed))
        return latent, latent.pop("y")

    def ours(self, latent, y):
        return jh.log_prob(jh.reap(self.sampler))(latent | {"y": y})

    def theirs(self, latent, y):
        return log_density(self.in_numpyro, (), {}, latent | {"y": y})[0]


MODELS = {
    "eight schools": Model(schools, schools_in_numpyro),
    "regression": Model(regression, regression_in_numpyro),
    "mixture": Model(mixture, mixture_in_numpyro),
    "stochastic volatility": Model(volatility, volatility_in_numpyro),
    "hierarchical counts": Model(counts, counts_in_numpyro),
}


def tracing(density, *args):
    """A new function each time, so that JAX cannot reuse the outermost trace."""
    return lambda: jax.make_jaxpr(jax.value_and_grad(lambda *xs: density(*xs)))(*args) and None


def rows(rounds):
    for name, model in MODELS.items():
        args, sides = model.example(), (model.ours, model.theirs)
        runs = (functools.partial(jax.jit(jax.value_and_grad(f)), *args) for f in sides)
        yield compare(f"run: {name}", *runs, rounds=rounds, calls=200, limit=1.1)
        traces = (tracing(f, *args) for f in sides)
        yield compare(f"trace: {name}", *traces, rounds=rounds // 5 + 1, limit=3)
    long, short = (Model(functools.partial(volatility, steps=n), None) for n in (10_000, 10))
    traces = (tracing(model.ours, *model.example()) for model in (long, short))
    yield compare("trace: 10,000 steps, over 10", *traces, rounds=rounds // 5 + 1, limit=1.1)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value), ("ours", "NumPyro")))
