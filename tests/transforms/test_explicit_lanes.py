"""A `vmap` over an axis that an explicit mesh axis splits gives what it gives on one device."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, loop, normal, same
from jax import lax
from jax.experimental import io_callback
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)
X = np.asarray(normal(4, 4))


def step(h):
    return append(jnp.tanh(h) + h.sum())


def row(x):
    return jnp.sin(loop(step, x, 2)).sum()


def branching(x):
    return lax.cond(x[0] > 0, row, lambda x: row(2 * x), x)


PROGRAMS = {
    "scan": jax.vmap(row),
    "jit": jax.vmap(jax.jit(row)),
    "in a scan": lambda x: loop(jax.vmap(step), x, 2),
    "unrolled": jax.vmap(lambda x: step(step(x))),
    "nested": jax.vmap(jax.vmap(row)),
    "columns": lambda x: jax.vmap(row, 1)(x.T),
    "cond": jax.vmap(branching),
    "jvp": lambda x: jax.jvp(jax.vmap(row), (x,), (x,))[1],
    "grad inside": jax.vmap(jax.grad(row)),
    "grad outside": jax.grad(lambda x: jax.vmap(row)(x).sum()),
    "remat inside": jax.grad(lambda x: jax.vmap(jax.checkpoint(row))(x).sum()),
    "remat outside": jax.grad(jax.checkpoint(lambda x: jax.vmap(row)(x).sum())),
}


def plants(f, x, value):
    edits = (value, jh.at[:].add(value), jh.at[1].map(jnp.sin))
    return [jh.plant(f)({"h": edit}, x) for edit in edits]


def gradients(f, x, value):
    def loss(value):
        return jh.plant(f)({"h": jh.at[:].add(value)}, x).sum()

    return jh.reap_grads(lambda x: f(x).sum())(x)[2], jax.grad(loss)(value)


def sweeps(f, x, value):
    # A metric that takes a derivative through its site has no estimate.
    differentiates = any(f is PROGRAMS[n] for n in PROGRAMS if re.match("jvp|grad|remat", n))
    methods = ["exact", *["gradient"] * (not differentiates)]
    return [jh.sweep(f, "h", axes=(0, 1), value=value, method=method)(x) for method in methods]


def on_the_mesh(run, context=True):
    mesh = jax.make_mesh((2,), ("d",), (AxisType.Explicit,))
    with jax.set_mesh(mesh if context else None):
        return run(jax.device_put(X, NamedSharding(mesh, P("d"))))


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("use", [plants, gradients, sweeps])
def test_a_reap_goes_back_in(name, use):
    def run(x):
        return use(PROGRAMS[name], x, jh.reap(PROGRAMS[name])(x / 2)["h"])

    same(on_the_mesh(run), run(X), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["scan", "cond", "remat inside"])
@pytest.mark.parametrize("use", [plants, gradients, sweeps])
def test_a_mesh_that_is_not_set(name, use):
    @jax.jit  # JAX takes no gradient on such a mesh without it.
    def run(x):
        return use(PROGRAMS[name], x, jh.reap(PROGRAMS[name])(x / 2)["h"])

    same(on_the_mesh(run, context=False), run(X), 1e-4)


@pytest.mark.parametrize("name", ["scan", "cond", "remat inside"])
@pytest.mark.parametrize("use", [plants, gradients, sweeps])
def test_a_value_from_numpy(name, use):
    def run(x):
        return use(PROGRAMS[name], x, np.asarray(normal(4, 2, 4, seed=1)))

    same(on_the_mesh(run), run(X), 1e-4)


def test_a_batched_cond_that_jax_refuses_stays_refused():
    def logged(x):
        io_callback(lambda x: None, None, x)
        return x

    jh.reap(row)(X[0])  # This installs the hooks.
    f = jax.vmap(lambda x, y: lax.cond(x[0] > 0, logged, jnp.sin, y), (0, None))
    with pytest.raises(NotImplementedError, match="IO effect not supported in vmap-of-cond"):
        on_the_mesh(lambda x: f(x, X))
