"""Inverses that take a loop, against flowjax's: autoregressive flows, and its numerical inverse."""

import functools

import bijectors
import equinox as eqx
import flowjax.bijections as fj
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from flowjax import distributions, flows, root_finding
from timing import ROUNDS, compare, report

import jaxharvest as jh

SIZE, LAYERS = 32, 4


def autoregressive_flow(size=SIZE):
    """Its layers are scanned, so that their masks and permutations are traced."""
    base = distributions.StandardNormal((size,))
    flow = flows.masked_autoregressive_flow(
        jax.random.key(0), base_dist=base, flow_layers=LAYERS, nn_width=64, invert=False
    )
    return bijectors.shaken(flow.bijection, np.random.default_rng(0), 0.05)


def inverses():
    """Ours and theirs, as fresh functions of `(bijection, y)` that JAX has cached nothing for."""
    return (
        lambda b, y: jh.inverse_and_ildj(b.transform, event_ndims=len(b.shape))(y),
        lambda b, y: jax.vmap(b.inverse_and_log_det)(y),
    )


def runs(case, pair, bijections, y, rounds, limit=None):
    def runner(f, bijection):
        arrays, rest = eqx.partition(bijection, eqx.is_array)
        return functools.partial(jax.jit(lambda a, y: f(eqx.combine(a, rest), y)), arrays, y)

    return compare(case, *map(runner, pair, bijections), rounds=rounds, limit=limit)


def autoregressive(rounds):
    flow = autoregressive_flow()
    for batch in (1024, 64, 1):
        y = jax.random.normal(jax.random.key(1), (batch, SIZE))
        yield runs(f"run: MAF, batch of {batch}", inverses(), (flow, flow), y, rounds, 1.5)

    def build(i):
        jax.clear_caches()
        eqx.filter_jit(inverses()[i]).lower(flow, y).compile()

    y = jnp.ones((1024, SIZE))
    builds = (functools.partial(build, i) for i in (0, 1))
    yield compare("trace and compile: MAF", *builds, rounds=rounds // 20 + 1, limit=3)


class Lambert(fj.AbstractBijection):
    """`x + exp(x)`, with no inverse."""

    shape = ()
    cond_shape = None

    def transform_and_log_det(self, x, condition=None):
        return x + jnp.exp(x), jax.nn.softplus(x)

    def inverse_and_log_det(self, y, condition=None):
        raise NotImplementedError


def numerical(bijection):
    """With the search and the settings that flowjax's own neural flows use."""
    search = functools.partial(
        root_finding.bisect_check_expand_search, midpoint=jnp.zeros(bijection.shape), width=5
    )
    return fj.NumericalInverse(bijection, root_finding.root_finder_to_inverter(search))


def searched():
    spline = fj.RationalQuadraticSpline(knots=8, interval=4)
    return {
        "x + exp(x)": Lambert(),
        "spline": bijectors.shaken(spline, np.random.default_rng(0), 0.5),
    }


def newton(rounds):
    y = 2 * jax.random.normal(jax.random.key(1), (16384,))
    for name, bijection in searched().items():
        pair, both = inverses(), (bijection, numerical(bijection))
        yield runs(f"run: {name}, against NumericalInverse", pair, both, y, rounds, 1.0)
    yield runs("run: spline, against its closed form", pair, (bijection,) * 2, y, rounds)


def rows(rounds):
    yield from autoregressive(rounds)
    yield from newton(rounds)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value)))
