"""Densities of whole programs, against formulas that are written by hand with SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jax import lax
from jax.random import (
    PRNGKey,
    bernoulli,
    binomial,
    categorical,
    cauchy,
    choice,
    exponential,
    fold_in,
    gamma,
    key,
    normal,
    poisson,
    rademacher,
    randint,
    split,
    uniform,
)
from scipy import special, stats

import jaxharvest as jh
from jaxharvest import state

N, lse = stats.norm.logpdf, special.logsumexp
W, MU, SD = np.array([0.2, 0.5, 0.3]), np.array([-2.0, 0.5, 3.0]), np.array([0.5, 1.0, 2.0])
L = np.array([[2.0, 0], [-1, 0.5]])
CASES = {}


def case(oracle):
    """Registers a sampler with its log-density."""

    def register(sampler):
        CASES[sampler.__name__] = sampler, oracle
        return sampler

    return register


def mix(x, weights=W, means=MU, scales=SD):
    return lse(N(np.asarray(x)[..., None], means, scales), -1, weights).sum()


def ar(x, first=0.0):
    return N(x, 0.9 * np.append(first, x[:-1]), 0.5).sum()


def pick(table, z):
    return jnp.asarray(table)[z]


# Changes of variables


@case(lambda x: stats.lognorm(2, scale=np.e).logpdf(x).sum())
def lognormal(k):
    return jnp.exp(1 + 2 * normal(k, (3,)))


@case(lambda x: stats.invgamma(3, scale=2).logpdf(x))
def inverse_gamma(k):
    return 2 / gamma(k, 3.0)


@case(lambda x: stats.logistic.logpdf(x).sum())
def logit_of_uniform(k):
    return jax.scipy.special.logit(uniform(k, (2,)))


@case(lambda x: N(np.log(np.expm1(x))) - np.log(-np.expm1(-x)))
def softplus(k):
    return jax.nn.softplus(normal(k))


@case(lambda x: stats.multivariate_normal(MU[:2], L @ L.T).logpdf(x))
def matrix(k):
    return MU[:2] + L @ normal(k, (2,))


@case(lambda x: N(np.diff(x, prepend=0)).sum())
def random_walk(k):
    return jnp.cumsum(normal(k, (5,)))


@case(lambda x: N((x[0] + x[1]) / 2) + N((x[0] - x[1]) / 2) - np.log(2))
def sum_and_difference(k):
    a, b = map(normal, split(k))
    return a + b, a - b


@case(lambda x: -np.log(2 * np.sqrt(1 - x**2)))
def sine_within_its_bounds(k):
    return jnp.sin(uniform(k, minval=-1, maxval=1))


@case(lambda x: N(np.where(x > 0, x, 5 * x)).sum() + np.log(5) * (x < 0).sum())
def leaky(k):
    return jax.nn.leaky_relu(normal(k, (4,)), 0.2)


@case(lambda x: N(x[0], 0, 3) + N(x[1:], 0, np.exp(x[0] / 2)).sum())
def funnel_from_one_draw(k):
    z = normal(k, (4,))
    return jnp.append(3 * z[0], jnp.exp(1.5 * z[0]) * z[1:])


@case(
    lambda x: (
        N(x["a"])
        + stats.gamma(np.exp(x["a"])).logpdf(x["b"])
        + stats.poisson(x["b"]).logpmf(x["c"])
    )
)
def hierarchy(k):
    a = normal(fold_in(k, 1))
    b = gamma(fold_in(k, 2), jnp.exp(a))
    return {"c": poisson(fold_in(k, 3), b), "b": b, "a": a}


# Draws that do not reach the output


@case(lambda x: N(x).sum())
def unused(k):
    gamma(k, 1.0)  # Its key does not matter either.
    return normal(k, (3, 4))[1:, ::2]


@case(lambda x: N(x[0]) + stats.poisson(np.exp(x[0])).logpmf(x[1]))
def one_element_sets_a_parameter(k):
    a, b = split(k)
    z = normal(a, (3,))
    return z[1], poisson(b, jnp.exp(z[1]))


@case(lambda x: stats.halfnorm.logpdf(x[0]).sum() + mix(x[1]) + mix(x[2]))
def parts_of_a_fold_and_of_a_mixture(k):
    both = by_index(fold_in(k, 1))
    return jnp.abs(normal(fold_in(k, 0), (9, 9)) + 0)[1:, ::2], both[:20], both[30:]


@case(lambda x: N(x - float(normal(key(5), dtype=np.float32))))
def a_constant_key_is_no_draw(k):
    return normal(k) + normal(key(5), dtype=np.float32)


# Discrete draws


@case(lambda x: stats.poisson(4).logpmf(np.round((x - 1000) / 0.1)).sum())
def no_jacobian_for_counts(k):
    return 1000 + 0.1 * poisson(k, 4.0, (5,))


@case(lambda x: stats.binom(9, 0.3).logpmf((x - 1) // 2).sum())
def odd_integers(k):
    return 2 * binomial(k, 9, 0.3, (3,)).astype(int) + 1


@case(lambda x: stats.poisson(3).logpmf(x[0] / 2) + N(x[1], 0, 2))
def a_count_beside_a_float(k):
    a, b = split(k)
    return 2 * jnp.array([poisson(a, 3.0), normal(b)])


@case(lambda x: -5 * np.log(2))
def walk_on_integers(k):
    return jnp.cumsum(rademacher(k, (5,), float) * 0.5)


@case(lambda x: np.log(W @ x.T).sum())
def one_hot(k):
    return jax.nn.one_hot(categorical(k, np.log(W), shape=(20,)), 3)


@case(lambda x: np.log((6 - abs(x - 7)) / 36))
def two_dice(k):
    return randint(k, (2,), 1, 7).sum()


@case(lambda x: N(x[0]))
def its_own_sign(k):
    return (x := normal(k)), x > 0


# Several preimages


@case(lambda x: stats.halfcauchy(0, 5).logpdf(x).sum())
def half_cauchy(k):
    return 5 * jnp.abs(cauchy(k, (30,)))


@case(lambda x: stats.ncx2(1, MU**2).logpdf(x).sum())
def square(k):
    return (MU + normal(k, (2, 3))) ** 2


@case(lambda x: (stats.halfnorm.logpdf(np.log(np.expm1(x))) - np.log(-np.expm1(-x))).sum())
def a_fold_under_softplus(k):
    return jax.nn.softplus(jnp.abs(normal(k, (3,))))


@case(lambda x: lse([N(s * x[0], 1) + N(x[1], s * x[0]) for s in (1, -1)]))
def a_hidden_sign_that_matters(k):
    a, b = map(normal, split(k))
    return jnp.abs(a + 1), a + 1 + b


@case(lambda x: np.log([stats.poisson(2).pmf(list({2 - n, 2 + n})).sum() for n in x]).sum())
def folded_counts(k):
    return jnp.abs(poisson(k, 2.0, (12,)) - 2)


@case(lambda x: N(np.sign(x) * np.sqrt(abs(x))) - np.log(2 * np.sqrt(abs(x))))
def an_even_part_of_a_bijection(k):
    return jnp.where((x := normal(k)) > 0, x**2, -(x**2))


# Mixtures


@case(mix)
def by_index(k):
    a, b = split(k)
    z = categorical(a, np.log(W), shape=(50, 2))
    return pick(MU, z) + pick(SD, z) * normal(b, (50, 2))


@case(mix)
def by_taking_a_component(k):
    a, b = split(k)
    z, each = choice(a, 3, (40,), p=W), MU + SD * normal(b, (40, 3))
    return jnp.take_along_axis(each, z[:, None], 1)[:, 0]


@case(mix)
def by_one_hot(k):
    a, b = split(k)
    mask = jax.nn.one_hot(categorical(a, np.log(W), shape=(40,)), 3)
    return (mask * (MU + SD * normal(b, (40, 3)))).sum(1)


@case(mix)
def by_switch_under_vmap(k):
    def one(k):
        a, b = split(k)
        branches = [lambda k, m=m, s=s: m + s * normal(k) for m, s in zip(MU, SD, strict=True)]
        return lax.switch(categorical(a, np.log(W)), branches, b)

    return jax.vmap(one)(split(k, 30))


@case(lambda x: np.log(0.3 * stats.expon.pdf(x) + 0.7 * stats.norm.pdf(x)))
def by_cond(k):
    a, b = split(k)
    return lax.cond(bernoulli(a, 0.3), exponential, normal, b)


@case(lambda x: np.log(0.3 * (x == 0) + 0.7 * stats.poisson(2).pmf(x)).sum())
def zero_inflated(k):
    a, b = split(k)
    return jnp.where(bernoulli(a, 0.3, (40,)), 0, poisson(b, 2.0, (40,)))


@case(lambda x: lse(stats.poisson(SD).logpmf(x[:, None]), 1, W).sum())
def of_parameters(k):
    a, b = split(k)
    return poisson(b, pick(SD, categorical(a, np.log(W), shape=(40,))))


@case(lambda x: stats.laplace.logpdf(x).sum())
def random_signs(k):
    a, b = split(k)
    return rademacher(a, (40,)) * exponential(b, (40,))


@case(lambda x: lse(N(x[:, None], MU).sum(0), b=W))
def one_choice_for_all(k):
    a, b = split(k)
    return pick(MU, categorical(a, np.log(W))) + normal(b, (6,))


@case(
    lambda x: lse(
        [
            stats.multivariate_normal([m, m], s * s * L @ L.T).logpdf(x)
            for m, s in zip(MU, SD, strict=True)
        ],
        0,
        W[:, None],
    ).sum()
)
def of_vectors(k):
    a, b = split(k)
    z = categorical(a, np.log(W), shape=(30,))
    noise = jnp.einsum("nij,nj->ni", pick(SD[:, None, None] * L, z), normal(b, (30, 2)))
    return pick(MU, z)[:, None] + noise


@case(lambda x: lse([[mix(row, W, MU + m, 1) for m in (0, 10)] for row in x], 1, [0.6, 0.4]).sum())
def nested(k):
    a, b, c = split(k, 3)
    z = categorical(b, np.log(W), shape=(20, 25))
    return 10 * bernoulli(a, 0.4, (20, 1)) + pick(MU, z) + normal(c, (20, 25))


@case(lambda x: np.where(x[0], np.log(0.3) + stats.expon.logpdf(x[1]), np.log(0.7) + N(x[1])).sum())
def with_its_choice(k):
    a, b, c = split(k, 3)
    z = bernoulli(a, 0.3, (30,))
    return z, jnp.where(z, exponential(b, (30,)), normal(c, (30,)))


@case(lambda x: lse([np.log(p if x[0] else 1 - p) + N(x[1], 5 * p, 1 + x[0]) for p in W], b=1 / 3))
def a_returned_choice_under_a_hidden_one(k):
    a, b, c, d = split(k, 4)
    p = pick(W, randint(a, (), 0, 3))
    z = bernoulli(b, p)
    return z, 5 * p + jnp.where(z, 2 * normal(c), normal(d))


@case(lambda x: np.where(x[0], np.log(0.3) + N(x[1], 0, 2), np.log(0.7)).sum())
def spike_and_slab_with_its_choice(k):
    a, b = split(k)
    z = bernoulli(a, 0.3, (30,))
    return z, z * normal(b, (30,)) * 2


@case(lambda x: mix(x, W, MU, 1))
def by_three_intervals(k):
    u = uniform(fold_in(k, 0), (40,))
    return jnp.where(u < 0.2, -2, jnp.where(u >= 0.7, 3, 0.5)) + normal(k, (40,))


@case(lambda x: mix(x, [0.3, 0.7], [0, 2], 1))
def by_arithmetic(k):
    a, b, c = split(k, 3)
    z = bernoulli(a, 0.3, (40,)) * 1.0
    return z * normal(b, (40,)) + (1 - z) * (2 + normal(c, (40,)))


@case(lambda x: np.log(0.3 * (x == 0) + 0.7 * stats.poisson(2).pmf(x)).sum())
def zero_inflated_by_products(k):
    z, counts = bernoulli(fold_in(k, 0), 0.3, (3, 9)), poisson(fold_in(k, 1), 2.0, (3, 9))
    return jnp.array([1, 0])[z.astype(int)] * counts


@case(lambda x: mix(x, [0.25, 0.75], [3, 0], 1))
def by_a_uniform_threshold(k):
    a, b = split(k)
    return 3 * (uniform(a, (40,), minval=-2, maxval=2) > 1) + normal(b, (40,))


# Loops


def ar_step(x, k):
    return (x := 0.9 * x + 0.5 * normal(k)), x


@case(ar)
def series(k):
    return lax.scan(ar_step, 0.0, split(k, 400))[1]


@case(lambda x: ar(x[::-1]))
def reversed_series(k):
    return lax.scan(ar_step, 0.0, split(k, 400), reverse=True)[1]


@case(lambda x: ar(np.log(x)) - np.log(x).sum())
def with_the_key_in_the_carry(k):
    def step(carry, _):
        k, own = split(carry[0])
        x = ar_step(carry[1], own)[0]
        return (k, x), jnp.exp(x)

    return lax.scan(step, (k, 0.0), length=400)[1]


@case(lambda x: N(x[0], 0, 3) + ar(x[1:], x[0]))
def returning_the_carry_on_entry(k):
    first, rest = split(k)
    return lax.scan(lambda x, k: (ar_step(x, k)[0], x), 3 * normal(first), split(rest, 400))[1]


@case(lambda x: N(x[0][0]) + ar(x[0][1:], x[0][0]) + stats.poisson(np.exp(x[0])).logpmf(x[1]).sum())
def state_space(k):
    def step(x, k):
        a, b = split(k)
        return ar_step(x, a)[0], (x, poisson(b, jnp.exp(x)))

    first, rest = split(k)
    return lax.scan(step, normal(first), split(rest, 400))[1]


@case(lambda x: N(x[0]) + ar(x[1:], x[0]))
def without_its_last_step(k):
    first, rest = split(k)
    x = normal(first)
    return jnp.append(x, lax.scan(ar_step, x, split(rest, 400))[1][:-1])


@case(lambda x: ar(x[0]) + N(np.diff(x[1], prepend=0)).sum())
def with_an_output_that_is_mixed_afterwards(k):
    step = lambda x, k: ((x := ar_step(x, fold_in(k, 0))[0]), (x, normal(fold_in(k, 1))))  # noqa: E731
    xs, noise = lax.scan(step, 0.0, split(k, 400))[1]
    return xs, jnp.cumsum(noise)


@case(ar)
def noise_drawn_beforehand(k):
    return lax.scan(lambda x, e: (0.9 * x + 0.5 * e,) * 2, 0.0, normal(k, (400,)))[1]


@case(ar)
def filling_an_array(k, length=6):
    def step(i, x):
        return x.at[i].set(0.9 * jnp.where(i > 0, x[i - 1], 0) + 0.5 * normal(fold_in(k, i)))

    return lax.fori_loop(0, length, step, jnp.zeros(length))


@case(ar)
def filling_a_long_array(k):
    return filling_an_array(k, 400)


@case(lambda x: N(x, 0, np.sqrt(list(garch_variances(x)))).sum())
def garch(k):
    def step(variance, k):
        x = jnp.sqrt(variance) * normal(k)
        return 0.1 + 0.3 * x**2 + 0.5 * variance, x

    return lax.scan(step, 1.0, split(k, 400))[1]


def garch_variances(xs, variance=1.0):
    for x in xs:
        yield variance
        variance = 0.1 + 0.3 * x**2 + 0.5 * variance


CHAIN = np.array([W, W[::-1], np.roll(W, 1)])


@case(lambda z: np.log(CHAIN[np.r_[0, z[:-1]], z]).sum())
def markov_chain(k):
    step = lambda z, k: (categorical(k, pick(np.log(CHAIN), z)),) * 2  # noqa: E731
    return lax.scan(step, 0, split(k, 400))[1]


@case(lambda x: mix(np.diff(x, prepend=0)))
def a_mixture_at_each_step(k):
    def step(x, k):
        a, b = split(k)
        z = categorical(a, np.log(W))
        return (x := x + pick(MU, z) + pick(SD, z) * normal(b)), x

    return lax.scan(step, 0.0, split(k, 300))[1]


@case(lambda x: lse([[ar(row, 9 * m) for m in MU] for row in x], 1, W).sum())
def a_choice_for_each_series(k):
    def one(k):
        a, b = split(k)
        return lax.scan(ar_step, 9 * pick(MU, categorical(a, np.log(W))), split(b, 300))[1]

    return jax.vmap(one)(split(k, 20))


# Keys


@case(lambda x: N(x).sum())
def legacy_keys(k):
    return jax.vmap(normal)(split(k, 6).reshape(3, 2, 2)[:, 1])


@case(lambda x: sum(map(ar, x)))
def keys_from_state(k):
    def one(_):
        return lax.scan(lambda x, _: ar_step(x, state.next_key()), 0.0, length=300)[1]

    return state.pure(lambda: jax.vmap(one)(jnp.arange(3)))({}, k)[0]


@case(lambda x: np.log(0.3 if x[0] else 0.7) + N(x[1]) * x[0] + N(x[2]))
def state_in_a_branch(k):
    def model():
        z = bernoulli(state.next_key(), 0.3)
        return (
            z,
            lax.cond(z, lambda: normal(state.next_key()), lambda: 0.0),
            normal(state.next_key()),
        )

    return state.pure(model)({}, k)[0]


@case(lambda x: N(x, 1, 2).sum())
def inside_calls(k):
    @jax.custom_jvp
    def shifted(x):
        return x + 1

    shifted.defjvps(lambda t, *_: t)
    return jax.jit(jax.checkpoint(lambda k: shifted(2 * normal(k, (2,)))))(k)


@pytest.mark.slow
@pytest.mark.sample(6)
@pytest.mark.parametrize("name", CASES)
def test_the_density_of_its_own_draws(name):
    sampler, oracle = CASES[name]
    draw, density = jax.jit(sampler), jax.jit(jh.log_prob(sampler))
    for seed in range(3):
        x = draw(PRNGKey(seed))
        wide = jax.tree.map(lambda x: np.asarray(x, float if x.dtype.kind == "f" else None), x)
        same(density(x), oracle(wide), 1e-4)


# These have floats that take isolated values, and so no gradient.
ISOLATED = {
    "no_jacobian_for_counts",
    "a_count_beside_a_float",
    "one_hot",
    "spike_and_slab_with_its_choice",
    "state_in_a_branch",
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", [name for name in CASES if name not in ISOLATED])
def test_the_gradient_in_the_value(name):
    sampler, oracle = CASES[name]
    with jax.enable_x64():
        x = jax.device_get(jax.jit(sampler)(PRNGKey(0)))
        grads = jax.jit(jax.grad(jh.log_prob(sampler), allow_int=True))(x)
    random = np.random.default_rng(0)
    step = jax.tree.map(lambda x: 1e-6 * random.normal(size=x.shape) * (x.dtype.kind == "f"), x)
    moved = [jax.tree.map(lambda x, d, s=s: x + (s * d).astype(x.dtype), x, step) for s in (-1, 1)]
    change = sum(
        np.vdot(g, d) for g, d in zip(*map(jax.tree.leaves, (grads, step)), strict=True) if d.any()
    )
    same(1e6 * change, 1e6 * np.diff(list(map(oracle, moved)))[0] / 2, 1e-3)


def test_where_the_pieces_of_a_mixture_touch():
    def sampler(k):
        a, b = split(k)
        return jnp.where(bernoulli(a, 0.25), -exponential(b), 2 * exponential(b))

    piece, x = stats.make_distribution(stats.expon)(), np.array([-1e-3, 0.0, 1e-3])
    mixture = stats.Mixture([-1 * piece, 2 * piece], weights=[0.25, 0.75])
    same(jax.vmap(jh.log_prob(sampler))(x), mixture.logpdf(x))
