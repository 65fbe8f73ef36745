"""A density as a JAX function: its arguments, its transformations, harvests and other libraries."""

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, jitted_or_not, refused, same
from jax import lax, random
from jax.scipy import stats

import jaxharvest as jh

N = stats.norm.logpdf


def model(key, loc, *, size=3):
    """A scale, and data."""
    a, b = random.split(key)
    variance = jh.sow(jnp.exp(loc + random.normal(a)), "variance")
    return jh.sow(jnp.sqrt(variance) * random.normal(b, (size,)), "x")


def by_hand(value, loc):
    log = jnp.log(value["variance"])
    return N(log, loc) - log + N(value["x"], 0, jnp.exp(log / 2)).sum()


joint = jh.log_prob(jh.reap(model))
VALUE = {"variance": jnp.array(2.0), "x": jnp.array([0.5, -1.0, 2.0])}


@pytest.mark.slow
@jitted_or_not
def test_the_joint_density_of_sites_and_its_derivatives(wrap):
    for transform in (lambda f: f, lambda f: jax.grad(f, (0, 1)), lambda f: jax.hessian(f, (0, 1))):
        same(wrap(transform(joint))(VALUE, 0.3), transform(by_hand)(VALUE, 0.3), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("variance", [-1.0, 0.0, np.inf])
def test_outside_the_support_it_is_minus_infinity_with_zero_gradients(variance):
    values = {"variance": jnp.array([2, variance]), "x": jnp.stack([VALUE["x"]] * 2)}
    found, grads = jax.vmap(jax.value_and_grad(joint, (0, 1)), (0, None))(values, 0.3)
    same(found, [by_hand(VALUE, 0.3), -np.inf])
    assert all(np.all(grad[1] == 0) for grad in jax.tree.leaves(grads))


def mixture(key, raw):
    a, b = random.split(key)
    z = random.categorical(a, jnp.zeros(2), shape=(20,))
    return jnp.array([0, 1.0])[z] + jax.nn.softplus(raw[z]) * random.exponential(b, (20,))


@pytest.mark.slow
def test_a_case_outside_its_support_spoils_no_gradient():
    def oracle(x, raw):
        scales, far = jax.nn.softplus(raw), x[:, None] - jnp.array([0, 1.0])
        return jnp.log(jnp.where(far > 0, jnp.exp(-far / scales) / scales, 0).mean(1)).sum()

    x, raw = jnp.linspace(0.1, 3, 20), jnp.zeros(2)
    both = jax.jit(jax.value_and_grad(jh.log_prob(mixture), (0, 1)))
    same(both(x, raw), jax.value_and_grad(oracle, (0, 1))(x, raw), 1e-5)
    same(both(x - 1, raw), (-np.inf, (0 * x, 0 * raw)))


@pytest.mark.slow
def test_an_invalid_step_of_a_loop_spoils_no_gradient():
    def series(key, a):
        step = lambda x, key: (jnp.sqrt(x) * random.gamma(key, a),) * 2  # noqa: E731
        return lax.scan(step, 1.0, random.split(key, 3))[1]

    found = jax.value_and_grad(jh.log_prob(series), (0, 1))(jnp.array([1.0, -1, 2]), 2.0)
    same(found, (-np.inf, (np.zeros(3), 0)))


def test_far_tails():
    lognormal = jh.log_prob(lambda key: jnp.exp(random.normal(key)))
    same(lognormal(1e-30), N(np.log(1e-30)) - np.log(1e-30), 1e-5)
    same(jh.log_prob(lambda key: jnp.abs(random.normal(key)))(500.0), N(500.0) + np.log(2), 1e-6)
    far = jh.log_prob(lambda k: 9 * random.bernoulli(random.fold_in(k, 0)) + random.normal(k))
    same(far(-500.0), N(500.0) - np.log(2), 1e-6)


@pytest.mark.slow
def test_a_plant_inside_intervenes_and_one_outside_is_refused():
    forced = jh.reap(lambda key: jh.plant(model)({"variance": 4.0}, key, 0.3), allowlist=["x"])
    same(jh.log_prob(forced)({"x": VALUE["x"]}), N(VALUE["x"], 0, 2).sum(), 1e-5)

    def both(key):
        x = jh.sow(random.normal(random.fold_in(key, 0)), "x")
        return x, jh.sow(2 * x, "mean") + random.normal(random.fold_in(key, 1))

    value, reaps = jh.call_and_reap(jh.log_prob(both))((1.0, 0.5))
    same((value, reaps), (N(1.0) + N(0.5, 2), {"x": 1.0, "mean": 2.0}))
    with refused("'mean'", "put the plant inside"):
        jh.plant(jh.log_prob(both))({"mean": 0.0}, (1.0, 0.5))


@pytest.mark.slow
def test_sites_in_loops_inside_and_outside():
    def series(key):
        def step(x, key):
            x = jh.sow(x + random.normal(key), "x", mode="append")
            return x, 2 * x

        return lax.scan(step, 0.0, random.split(key, 300))[1]

    x = jnp.sin(jnp.arange(300.0))
    want = N(jnp.diff(x, prepend=0)).sum()
    same(jh.log_prob(jh.reap(series))({"x": x}), want, 1e-5)
    same(jh.call_and_reap(jh.log_prob(series))(2 * x), (want - 300 * np.log(2), {"x": x}), 1e-5)


def test_a_site_that_the_value_does_not_determine():
    sampler = lambda key: jnp.abs(jh.sow(random.normal(key), "signed"))  # noqa: E731
    with refused("does not determine the site 'signed'"):
        jh.reap(jh.log_prob(sampler))(1.0)


def test_values_as_people_give_them():
    want = by_hand(VALUE, 1.0)
    same(joint({"x": [0.5, -1, 2], "variance": 2}, loc=1), want, 1e-5)
    same(joint({"x": np.array([0.5, -1, 2]), "variance": np.float64(2)}, 1, size=3), want, 1e-5)
    pair = jh.log_prob(lambda key: tuple(random.bernoulli(key, 0.25, (2,))))
    same((pair([True, 0]), pair((1.0, 0)), pair((2, 0))), (*[np.log(3 / 16)] * 2, -np.inf))
    half = jh.log_prob(lambda key: 2 * random.normal(key, (500,), jnp.bfloat16))
    found = half(jnp.ones(500, jnp.bfloat16))
    assert found.dtype == np.float32
    same(found, 500 * N(1.0, 0, 2), 1e-5)


def test_batches():
    values = jax.tree.map(lambda x: jnp.stack([x, 2 * x]), VALUE)
    batched = jh.log_prob(jh.reap(model), event_ndims={"variance": 0, "x": 1})
    same(batched(values, 0.3), jax.vmap(by_hand, (0, None))(values, 0.3), 1e-5)
    locs = jnp.arange(2.0)
    same(jax.vmap(joint)(values, locs), jax.vmap(by_hand)(values, locs), 1e-5)


def test_a_traced_mask_or_flag_chooses():
    padded = jh.log_prob(lambda key, real: jnp.where(real, 2 * random.normal(key, (20,)), 0))
    real, x = np.arange(20) < 7, np.ones(20)
    same(jax.jit(padded)(x * real, real), 7 * N(1.0, 0, 2), 1e-5)
    assert jax.jit(padded)(x, real) == -np.inf
    either = jh.log_prob(lambda key, p: lax.cond(p, random.normal, random.exponential, key))
    same(jax.vmap(either, (None, 0))(2.0, jnp.array([True, False])), [N(2.0), -2])
    same(either(2.0, False), -2)


@pytest.mark.slow
def test_an_assumption_reaches_the_inverse():
    sampler = lambda key: (x := random.normal(key, (2,))) + jnp.tanh(x[::-1] @ x) / 9  # noqa: E731
    with refused('`assume="bijective"`'):
        jh.log_prob(sampler)(jnp.ones(2))
    x = random.normal(random.key(0), (2,))
    f = lambda x: x + jnp.tanh(x[::-1] @ x) / 9  # noqa: E731
    want = N(x).sum() - jnp.linalg.slogdet(jax.jacfwd(f)(x))[1]
    same(jax.jit(jh.log_prob(sampler, assume="bijective"))(f(x)), want, 1e-4)


def test_it_is_an_ordinary_function():
    assert (joint.__name__, joint.__doc__) == ("model", model.__doc__)
    same(cloudpickle.loads(cloudpickle.dumps(joint))(VALUE, 0.3), by_hand(VALUE, 0.3), 1e-5)
    exported = jax.export.export(jax.jit(joint))(VALUE, 0.3)
    same(exported.call(VALUE, 0.3), by_hand(VALUE, 0.3), 1e-5)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.debug_nans():
        same(joint(VALUE, 0.3), by_hand(VALUE, 0.3), 1e-5)


def test_a_sharded_value():
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    x = jax.device_put(jnp.linspace(0.1, 3, 20), jax.NamedSharding(mesh, jax.P("data")))
    density = jax.jit(jh.log_prob(mixture))
    same(density(x, jnp.zeros(2)), density(np.asarray(x), jnp.zeros(2)), 1e-5)


@pytest.mark.slow
def test_a_jitted_sampler_still_samples_and_nothing_compiles_twice():
    sampler = jax.jit(lambda key: random.gamma(key, 2.0, (3,)))
    before = sampler(random.key(0))
    for _ in range(2):
        with compilations() as events:
            jh.log_prob(sampler)(before)
            joint(VALUE, 0.3)
    assert not events
    assert "mark" not in str(jax.make_jaxpr(sampler)(random.key(0)))
    same(sampler(random.key(0)), before)


@pytest.mark.slow
def test_the_program_does_not_grow_with_a_loop_and_needs_none_if_the_carry_is_seen():
    def program(length):
        def series(key):
            step = lambda x, key: (x + random.normal(key),) * 2  # noqa: E731
            return lax.scan(step, 0.0, random.split(key, length))[1]

        return [
            eqn.primitive.name for eqn in jax.make_jaxpr(jh.log_prob(series))(np.zeros(length)).eqns
        ]

    assert program(10) == program(10_000)
    assert "scan" not in program(10)


@pytest.mark.slow
def test_a_wrapped_spline_has_no_density_outside_its_period():
    def sampler(key):
        knots = jnp.array([[0.0, 0.5, 1.0], [0.0, 0.2, 1.0]])
        return (jnp.interp(random.uniform(key), *knots) + 0.3) % 1.0

    found = jax.vmap(jh.log_prob(sampler))(jnp.array([0.4, 0.1, 1.5, -0.5]))
    same(found, [np.log(0.5 / 0.2), np.log(0.5 / 0.8), -np.inf, -np.inf], 1e-5)
