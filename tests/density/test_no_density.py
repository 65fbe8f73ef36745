"""Programs that have no density, or none that can be derived. Each error names the draw's line."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax
from jax.experimental import checkify, io_callback
from jax.random import (
    bernoulli,
    bits,
    categorical,
    exponential,
    fold_in,
    gamma,
    key,
    key_data,
    normal,
    poisson,
    split,
    t,
    uniform,
    wrap_key_data,
)
from scipy import stats

import jaxharvest as jh

SCALAR = jax.ShapeDtypeStruct((), np.float32)


def two(f, first=normal, second=normal):
    return lambda k: f(first(fold_in(k, 0)), second(fold_in(k, 1)))


def steps(step, k, length=300):
    return lax.scan(step, 0.0, split(k, length))


def rejection(k):
    again = lambda state: (split(state[0])[0], normal(split(state[0])[1]))  # noqa: E731
    return lax.while_loop(lambda state: state[1] < 0, again, (k, -1.0))[1]


def reused_after_a_branch(k):
    a, b = split(k)
    z = bernoulli(a)
    b, x = lax.cond(z, lambda b: (b, normal(b)), lambda b: (split(b)[0], normal(split(b)[1])), b)
    return z, x, normal(b)


def hidden_chain(k):
    def step(z, k):
        z = categorical(split(k)[0], jnp.eye(2)[z])
        return z, z + normal(split(k)[1])

    return lax.scan(step, 0, split(k, 300))[1]


def crossed(k):
    """Alternatives that share a key, but not in the same element."""
    a, b = split(k)
    return jnp.where(bernoulli(a, 0.5, (5, 5)), normal(b, (5, 5)), normal(b, (5, 5)).T)


HIDDEN, REUSED = (
    ("does not determine", "Return that draw too"),
    ("one key is used", "`jax.random.split`"),
)
SURPLUS = ("fill no volume",)
REFUSED = {
    "a sum": (two(jnp.add), HIDDEN),
    "a product": (two(jnp.multiply, second=exponential), HIDDEN),
    "a mean": (lambda k: normal(k, (3,)).mean(), HIDDEN),
    "a maximum": (two(jnp.maximum), HIDDEN),
    "a norm": (lambda k: (normal(k, (2,)) ** 2).sum(), HIDDEN),
    "a count plus noise": (two(jnp.add, second=lambda k: poisson(k, 2.0)), HIDDEN),
    "a hidden scale": (two(lambda a, b: jnp.exp(a) * b), HIDDEN),
    "a hidden rate": (lambda k: poisson(fold_in(k, 0), gamma(fold_in(k, 1), 2.0)), HIDDEN),
    "a hidden predicate": (two(lambda a, b: jnp.where(a > 0, b, 2 * b)), HIDDEN),
    "a hidden element": (
        lambda k: ((z := normal(fold_in(k, 0), (2,)))[0], poisson(fold_in(k, 1), z[1] ** 2)),
        ("only some elements",),
    ),
    "the end of a walk": (lambda k: steps(lambda x, k: (x + normal(k), ()), k)[0], HIDDEN),
    "a hidden state": (
        lambda k: steps(lambda x, k: (x + normal(fold_in(k, 0)), x + normal(fold_in(k, 1))), k)[1],
        ("carries", "Return the carry"),
    ),
    "a hidden chain": (hidden_chain, ("carries",)),
    "many coins": (lambda k: bernoulli(k, 0.5, (40,)).sum(), ("too many cases",)),
    "one key twice": (lambda k: (normal(k), uniform(k)), REUSED),
    "one split twice": (lambda k: (normal(split(k)[1]), normal(split(k, 3)[1])), REUSED),
    "a split and its fold": (lambda k: (normal(split(k)[1]), normal(fold_in(k, 1))), REUSED),
    "a key and its child": (lambda k: (t(k, 3.0), normal(split(k)[0])), REUSED),
    "a key in each step": (lambda k: steps(lambda x, _: (x, normal(k)), k)[1], REUSED),
    "a key in a jit twice": (lambda k: [jax.jit(normal)(k) for _ in range(2)], REUSED),
    "a key in each lane": (lambda k: jax.vmap(lambda m: m + normal(k))(jnp.ones(2)), SURPLUS),
    "a key for each parameter": (lambda k: jax.vmap(gamma, (None, 0))(k, jnp.ones(2)), REUSED),
    "a counter that wraps": (
        lambda k: lax.map(lambda i: normal(fold_in(k, i % 299)), jnp.arange(300)),
        REUSED,
    ),
    "a key after a branch": (reused_after_a_branch, REUSED),
    "crossed alternatives": (crossed, ("too many cases",)),
    "a key that chooses": (lambda k: jnp.where(bernoulli(k), normal(k), 1 + normal(k)), REUSED),
    "a constant key in one lane": (
        lambda k: jax.vmap(normal)(jnp.stack([k, key(0)])),
        ("constant key",),
    ),
    "a drawn key": (lambda k: (z := poisson(k, 1.0), normal(fold_in(k, z))), ("depends on",)),
    "a clip": (lambda k: jnp.clip(normal(k), -1, 1), ("point mass",)),
    "a relu": (lambda k: jnp.log1p(jax.nn.relu(normal(k, (2,)))), ("point mass",)),
    "a flat piece": (lambda k: jnp.where((x := normal(k)) > 0, x, 0), ("point mass",)),
    "a clipped uniform": (lambda k: jnp.minimum(uniform(k), 0.999), ("point mass",)),
    "spike and slab": (two(lambda z, x: jnp.where(z, 0, 2 * x), bernoulli), ("point mass",)),
    "a masked draw": (two(lambda z, x: 1 + z * x, bernoulli), ("point mass",)),
    "either axis": (
        two(
            lambda z, x: lax.cond(z, lambda: jnp.array([0, x]), lambda: jnp.array([x, 0])),
            bernoulli,
        ),
        ("point mass",),
    ),
    "rounding": (lambda k: jnp.floor(normal(k)), ("`floor`",)),
    "a product that wraps": (lambda k: 2 * bits(k).astype(int), ("does not determine",)),
    "a cast that wraps": (lambda k: poisson(k, 300.0).astype(np.uint8), ("does not determine",)),
    "a threshold": (lambda k: normal(k) > 0, ("does not determine",)),
    "an order": (lambda k: jnp.sort(normal(k, (2,))), ("`sort`",)),
    "a sine": (lambda k: jnp.sin(normal(k)), ("`sin`",)),
    "a rejection loop": (rejection, ("`while_loop`", "`truncated_normal`")),
    "a draw twice": (lambda k: (x := normal(k), x), SURPLUS),
    "a function of another output": (lambda k: (x := normal(k), jnp.exp(x)), SURPLUS),
    "a copy in an array": (
        two(lambda a, b: (a, jnp.zeros(2).at[0].set(a).at[1].set(b))),
        SURPLUS,
    ),
    "a broadcast": (lambda k: normal(k) + jnp.zeros(2), SURPLUS),
    "the last step twice": (lambda k: steps(lambda x, k: (x + normal(k),) * 2, k), SURPLUS),
    "a simplex": (lambda k: jax.nn.softmax(normal(k, (3,))), ("does not determine",)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_refusal_names_the_line_and_the_cause(name):
    sampler, phrases = REFUSED[name]
    value = jax.eval_shape(sampler, key(0))
    with refused(*phrases) as error:
        jax.eval_shape(jh.log_prob(sampler), value)
    assert f"at {__file__}:" in str(error.value)
    assert "the draw from `" in str(error.value)


def test_the_line_is_that_of_the_hidden_draw():
    def model(k):
        a, b = split(k)
        rate = gamma(a, 2.0)
        return poisson(b, rate)

    line = inspect.getsourcelines(model)[1]
    with refused(f"`gamma` at {__file__}:{line + 2}", f"`poisson` at {__file__}:{line + 3}"):
        jh.log_prob(model)(1)


@pytest.mark.parametrize(
    "hidden",
    [
        lambda k: jax.pure_callback(lambda seed: np.float32(seed[0]), SCALAR, key_data(k)),
        lambda k: jax.pure_callback(lambda: np.float32(np.random.normal()), SCALAR),
        lambda k: io_callback(lambda: np.float32(np.random.normal()), SCALAR),
    ],
)
def test_a_draw_in_a_callback(hidden):
    with refused(f"_callback` at {__file__}", "may draw", "pass it as an argument"):
        jh.log_prob(lambda k: normal(split(k)[0]) + hidden(split(k)[1]))(0.0)


def test_randomness_that_is_no_known_draw():
    earlier = jax.make_jaxpr(normal)(key(0))
    with refused("reads the key", "traced during the call"):
        jh.log_prob(lambda k: jax.core.eval_jaxpr(earlier.jaxpr, earlier.consts, k)[0])(0.0)
    with refused("reads the key"):
        jh.log_prob(lambda k: normal(k) + key_data(k)[0])(0.0)
    with refused("makes a key by arithmetic"):
        jh.log_prob(lambda k: normal(wrap_key_data(key_data(k) & 1)))(0.0)
    with refused("depends on no draw", "first argument must be its key"):
        jh.log_prob(lambda mean, k: normal(k))(0.0, key(0))


@pytest.mark.slow
def test_keys_that_depend_on_traced_arguments_are_checked_when_it_runs():
    def sampler(k, ids):
        return jax.vmap(lambda i: normal(fold_in(k, i)))(ids)

    density, x = checkify.checkify(jax.jit(jh.log_prob(sampler))), np.zeros(3)
    error, value = density(x, jnp.array([4, 0, 2]))
    assert error.get() is None
    same(value, stats.norm.logpdf(x).sum())
    error, value = density(x, jnp.array([4, 0, 4]))
    assert np.isnan(value)
    assert "one key is used twice" in error.get()
    with refused("one key is used"):
        jh.log_prob(sampler)(x, np.array([4, 0, 4]))


@pytest.mark.slow
def test_a_parameter_that_makes_a_step_lossy_gives_nan():
    bent = jax.jit(jh.log_prob(lambda k, a: jnp.where((x := normal(k)) > 0, x, a * x)))
    same(bent(1.0, 2.0), stats.norm.logpdf(1))
    assert np.isnan(bent(1.0, -2.0))
    assert np.isnan(jh.log_prob(lambda k: bits(k).astype(float))(2.0**30))
    assert np.isnan(jax.jit(jh.log_prob(lambda k, s: s * normal(k)))(0.0, 0.0))
    assert np.isnan(
        jax.jit(jh.log_prob(lambda k, m: m @ normal(k, (2,))))(jnp.ones(2), jnp.ones((2, 2)))
    )


def test_mistakes_in_the_call():
    density = jh.log_prob(lambda k, scale: {"x": scale * normal(k, (2,))})
    with refused("laid out as", "{'x': 'float32[2]'}", "in the place of the key"):
        density({"y": [0, 0]}, 1.0)
    with refused("laid out as"):
        jh.log_prob(normal)(key(0))
    with refused("The value['x'] has the shape (3, 2)", "`event_ndims`"):
        density({"x": np.zeros((3, 2))}, 1.0)
    with refused("with a key and the 0 positional arguments", "scale"):
        density({"x": [0, 0]})
    with refused("no option 'domain'"):
        jh.log_prob(normal, domain=(0, 1))
    with refused("second call"):
        jh.log_prob(normal, 0.0)
