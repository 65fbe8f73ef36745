"""Keys that depend on which branches are taken. No choice of branches may reuse one unnoticed."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import compilations, refused, same
from jax import lax
from jax.random import PRNGKey, bernoulli, fold_in, gamma, key, normal, split
from scipy import stats

import jaxharvest as jh
from jaxharvest import state


def density_of(value):
    """For pairs of fair coins and standard normal draws."""
    z, x = value
    return np.size(z) * np.log(0.5) + stats.norm.logpdf(x).sum()


def drawn(k):
    k, own = split(k)
    return k, normal(own)


def drawn_later(k):
    return drawn(split(k, 3)[2])


@pytest.mark.parametrize("make_key", [key, PRNGKey])
@pytest.mark.parametrize("second", [drawn, drawn_later])
def test_branches_that_pass_the_key_on_in_a_long_loop(second, make_key):
    def step(k, _):
        k, own = split(k)
        z = bernoulli(own)
        k, x = lax.cond(z, drawn, second, k)
        return k, (z, x)

    def sampler(k):
        k = jax.random.key_data(k) if make_key is PRNGKey else k
        return lax.scan(step, k, length=500)[1]

    value = sampler(key(0))
    same(jax.jit(jh.log_prob(sampler))(value), density_of(value))


@pytest.mark.parametrize("batched", [False, True])
def test_branches_that_take_unequal_numbers_of_keys_from_a_stream(batched):
    def one():
        return normal(state.next_key())

    def step(*_):
        z = bernoulli(state.next_key())
        return None, (z, lax.cond(z, one, lambda: (state.next_key(), one())[1]))

    def series(_):
        return lax.scan(step, None, length=200)[1]

    def sampler(k):
        return state.pure(jax.vmap(series) if batched else series)({}, k, jnp.zeros(3))[0]

    value = sampler(key(0))
    same(jax.jit(jh.log_prob(sampler))(value), density_of(value))


@pytest.mark.parametrize("choose", [lax.cond, lambda z, f, g: jnp.where(z, f(), g())])
def test_reuse_after_one_sequence_of_branches_in_a_thousand(choose):
    def sampler(k, last):
        k, coins = split(k)
        z, rare = bernoulli(coins, shape=(10,)), k
        for i in range(10):
            rare = fold_in(rare, i % 2)
            k = choose(z[i], lambda k=k: fold_in(k, 1), lambda k=k: fold_in(k, 0))
        return z, jnp.stack([normal(k), normal(last(rare, coins))])

    value = np.arange(10) % 2 == 1, np.array([0.5, -1.0])
    with refused("one key is used", f"at {__file__}:", "before the choice"):
        jh.log_prob(sampler)(value, lambda rare, _: rare)
    same(jh.log_prob(sampler)(value, lambda _, coins: fold_in(coins, 99)), density_of(value))


def test_reuse_under_one_combination_of_nested_branches():
    def sampler(k):
        coins, shared, spare = split(k, 3)
        z = bernoulli(coins, shape=(8,))

        def nested(i):
            if i == 8:
                return normal(shared)
            branches = [lambda: nested(i + 1), lambda: normal(spare)]
            return lax.cond(z[i], *branches[:: 1 if i % 2 else -1])

        return z, nested(0), normal(shared)

    with refused("one key is used for two draws"):
        jh.log_prob(sampler)((np.arange(8) % 2 == 1, 0.0, 0.0))


def test_branches_share_a_key_only_within_one_step():
    def sampler(k, shift):
        coins, keys = split(k)
        z, keys = bernoulli(coins, shape=(50,)), split(keys, 51)
        rows = z, keys[:50], keys[shift : 50 + shift]
        return z, lax.map(
            lambda r: lax.cond(r[0], lambda: normal(r[1]), lambda: normal(r[2])), rows
        )

    value = sampler(key(0), 0)
    same(jh.log_prob(sampler)(value, 0), density_of(value))
    with refused("one key is used for two draws"):
        jh.log_prob(sampler)(value, 1)


def test_a_number_that_branches_compute_for_a_key():
    def sampler(k, second):
        coin, k = split(k)
        i = lax.cond(z := bernoulli(coin), lambda: 1, lambda: second)
        return z, jnp.stack([normal(fold_in(k, i)), normal(fold_in(k, 2))])

    value = True, np.array([0.5, -1.0])
    for second in 1, 3:
        same(jh.log_prob(sampler)(value, second), density_of(value))
    with refused("one key is used for two draws"):
        jh.log_prob(sampler)(value, 2)


def counting(k, flags, skip=2):
    """A draw at each step, from a counter that the branches move on by different amounts."""

    def step(count, flag):
        def branch(more):
            return lambda: (count + more, normal(fold_in(k, count)))

        return lax.cond(flag, branch(1), branch(skip))

    return lax.scan(step, 0, flags)[1]


def test_a_counter_of_the_users_own_under_draws():
    def sampler(k, length, skip):
        coins, k = split(k)
        return (z := bernoulli(coins, shape=(length,))), counting(k, z, skip)

    value = sampler(key(0), 10, 2)
    same(jh.log_prob(sampler)(value, 10, 2), density_of(value))
    with refused("one key is used"):  # Only after True and then False.
        jh.log_prob(sampler)(value, 10, -1)
    value = sampler(key(0), 11, 1)
    same(jh.log_prob(sampler)(value, 11, 1), density_of(value))
    with refused(f"a number that `cond` at {__file__}:", "over 1,024 sequences", "next_key"):
        jh.log_prob(sampler)(value, 11, 2)


def test_a_counter_of_the_users_own_under_traced_flags():
    flags, x = np.arange(100) % 3 == 0, np.linspace(-1, 1, 100)
    density = jax.jit(jh.log_prob(counting))
    same(density(x, flags, 2), stats.norm.logpdf(x).sum())
    assert np.isnan(density(x, flags, 0))
    same(density(x, np.ones(100, bool), 0), stats.norm.logpdf(x).sum())


def test_tracing_again_compiles_no_check_again():
    def trace():
        jax.eval_shape(
            lambda x, flags: jh.log_prob(counting)(x, flags), np.ones(5), np.ones(5, bool)
        )

    trace()
    with compilations() as compiled:
        trace()
    assert not compiled


def test_traced_flags_choose_a_draw_that_splits_its_key():
    def sampler(k, flags):
        def step(count, flag):
            plain = lambda: (count + 1, normal(fold_in(k, count)))  # noqa: E731
            return lax.cond(flag, plain, lambda: (count + 2, gamma(fold_in(k, count + 1), 2.0)))

        return lax.scan(step, 0, flags)[1]

    flags, x = np.array([True, False, False, True]), np.array([0.3, 1.2, 0.7, 2.0])
    expected = np.where(flags, stats.norm.logpdf(x), stats.gamma.logpdf(x, 2)).sum()
    same(jax.jit(jh.log_prob(sampler))(x, flags), expected)


def test_numbers_that_each_element_chooses():
    def sampler(k, others):
        coins, k = split(k)
        ids = jnp.where(z := bernoulli(coins, shape=(3,)), jnp.arange(3), others)
        return z, jax.vmap(lambda i: normal(fold_in(k, i)))(ids)

    value = np.ones(3, bool), np.array([0.5, -1.0, 2.0])
    density = jh.log_prob(sampler)
    for f in density, jax.jit(density):
        same(f(value, np.array([5, 6, 7])), density_of(value))
    assert np.isnan(jax.jit(density)(value, np.array([5, 6, 0])))
    with refused("one key is used"):
        density(value, np.array([5, 6, 0]))


def test_a_traced_argument_that_chooses_a_key_is_checked_as_it_is():
    def sampler(k, flag):
        i = lax.cond(flag, lambda: 1, lambda: 2)
        return jnp.stack([normal(fold_in(k, i)), normal(fold_in(k, 2))])

    density, x = jax.jit(jh.log_prob(sampler)), np.array([0.5, -1.0])
    same(density(x, True), stats.norm.logpdf(x).sum())
    assert np.isnan(density(x, False))


def test_traced_arguments_are_checked_in_every_branch():
    def sampler(k, i):
        coin, k = split(k)
        z = bernoulli(coin)
        x = lax.cond(z, lambda: normal(fold_in(k, i)), lambda: normal(fold_in(k, 0)))
        return z, jnp.stack([x, normal(fold_in(k, 1))])

    density, value = jax.jit(jh.log_prob(sampler)), (True, np.array([0.5, -1.0]))
    same(density(value, 2), density_of(value))
    assert np.isnan(density(value, 1))


def test_traced_groups_may_repeat_if_their_members_differ():
    def sampler(k, groups, members):
        return jax.vmap(lambda i, j: gamma(fold_in(fold_in(k, i), j), 2.0))(groups, members)

    density, x = jax.jit(jh.log_prob(sampler)), np.array([0.5, 1.0, 2.0])
    groups = np.array([0, 0, 1])
    same(density(x, groups, np.array([0, 1, 0])), stats.gamma.logpdf(x, 2).sum())
    assert np.isnan(density(x, groups, np.array([0, 0, 1])))


def random_program(rng):
    """Choices that each draw once, from the keys in two slots, and may put new keys there.

    A key is a slot and a path of `fold_in`s. Careful branches use each key once.
    """

    def any_key():
        return rng.integers(2), tuple(rng.integers(2, size=rng.integers(3)))

    def branch():
        slot, paths = rng.integers(2), [(0,), (1, 0), (1, 1)]
        first, second = (paths[i] for i in rng.permutation(3)[:2])
        keys = [(slot, first), *[(slot, second), (1 - slot, ())][:: rng.choice([1, -1])]]
        if rng.random() < 0.15:
            keys[rng.integers(3)], careful[0] = any_key(), False
        return keys

    careful = [True]
    return [[branch(), branch()] for _ in range(3)], careful[0]


def reuses_a_key(program):
    """Whether any sequence of branches draws twice from one key, in plain Python."""
    for path in itertools.product(*program):
        slots, used = [(0,), (1,)], []
        for branch in path:
            own, *slots = (slots[slot] + folds for slot, folds in branch)
            used.append(own)
        if len(set(used)) < len(used):
            return True
    return False


@pytest.mark.parametrize("seed", [0, *(pytest.param(i, marks=pytest.mark.slow) for i in (1, 2, 3))])
def test_random_programs_against_all_their_paths(seed):
    def sampler(k, program):
        def run(branch, slots):
            keys = [slots[slot] for slot, _ in branch]
            for i, (_, folds) in enumerate(branch):
                for number in folds:
                    keys[i] = fold_in(keys[i], number)
            return normal(keys[0]), keys[1:]

        coins, *slots = split(k, 3)
        z, xs = bernoulli(coins, shape=(3,)), []
        for i, branches in enumerate(program):
            x, slots = lax.cond(z[i], *(jax.tree_util.Partial(run, b) for b in branches), slots)
            xs.append(x)
        return z, xs

    rng, value = np.random.default_rng(seed), (np.ones(3, bool), [0.5, -1.0, 2.0])
    programs = (random_program(rng) for _ in itertools.count())
    faulty = (program for program, _ in programs if reuses_a_key(program))
    for program in itertools.islice(faulty, 6 if seed else 3):
        with refused("one key is used"):
            jh.log_prob(sampler)(value, program)
    for program in itertools.islice(
        (own for own, careful in programs if careful), 3 if seed else 1
    ):
        assert not reuses_a_key(program)
        same(jh.log_prob(sampler)(value, program), density_of(value))
