"""After a plant, the arithmetic on a sown Python or NumPy value is still that of the host."""

import contextvars
import math
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, loop, refused, same

import jaxharvest as jh
from jaxharvest._host import shadows

ONE = jnp.ones(())
TIMES = 1.7e9 + np.array([0.0, 60.0, 180.0])
T0, T1, _ = TIMES
BETA = 1 - 1e-8
ROUNDS = ("'delay'", __file__, "loses too much in JAX's 32 bits", "jax_enable_x64")


def unpacked(d):
    first, second, _ = TIMES + d * np.arange(3)
    return second - first


GAPS = {
    "sum": lambda d: T1 + d - T0,
    "floats": lambda d: (1.7e9 + d) - 1.7e9,
    "through a site": lambda d: jh.sow(T1 + d, "end") - T0,
    "index": lambda d: (TIMES + d)[2] - T0,
    "unpacked": unpacked,
    "std": lambda d: (TIMES + d * np.arange(3)).reshape(1, 3).T.std(),
    "near one": lambda d: 1e-8 / (1 - (1 - 1e-10 * d)),
    "comparison": lambda d: d * (TIMES + d > T1 + 3).sum(),
    "in a loop": lambda d: loop(lambda h: h * (T1 + d - T0), ONE, 1),
    # With `- T0` in the place of `%`, XLA may fold the constants and skip the rounding.
    "remainder": lambda d: (T1 + d) % 1000,
    "rounded by hand": lambda d: (T1 + jnp.asarray(d)) % 1000,
}


def delayed(gap, delay=2.0):
    return lambda x: x * gap(jh.sow(delay, "delay"))


@pytest.mark.sample(8)
@jitted_or_not
@pytest.mark.parametrize("gap", GAPS.values(), ids=GAPS)
def test_a_plant_gives_what_python_gives_with_that_value(gap, wrap):
    planted = wrap(lambda v: jh.plant(delayed(gap))({"delay": v}, ONE))
    for value in (2.0, 5.0, 100.0):
        same(planted(value), gap(value))


@pytest.mark.slow
@jitted_or_not
@pytest.mark.parametrize("delay", [2, np.int32(2), np.float32(2), np.float64(2), np.array(2.0)])
def test_of_any_type(delay, wrap):
    f = wrap(delayed(GAPS["sum"], delay))
    for plant in (5, lambda d: d + 3, jh.at[...].add(3)):
        same(jh.plant(f)({"delay": plant}, ONE), 65)


def test_large_integers():
    f = delayed(lambda d: (np.int64(2**40) + d) // 2**39, 2)
    same(jax.jit(jh.plant(f))({"delay": 5}, ONE), 2)


def test_a_concrete_plant_is_a_host_value_with_its_digits():
    for delay in (2.0, np.float64(2), np.array([2.0])):
        out = jh.plant(lambda: jh.sow(delay, "delay"))({"delay": 0.1})  # noqa: B023
        assert (type(out), out) == (type(delay), 0.1)
    f = delayed(lambda d: math.fsum([1.7e9, np.clip(d, 0, 9)]) - 1.7e9)
    same(jh.plant(f)({"delay": 5.0}, ONE), 5)
    same(jax.jit(jh.plant(delayed(lambda d: d == 0.1)))({"delay": 0.1}, ONE), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sum", "through a site"])
def test_gradients_sweeps_and_cuts(name):
    f = delayed(lambda d: GAPS[name](d) ** 2)
    loss, _, grads = jh.reap_grads(f)(ONE)
    same((loss, grads["delay"]), (62**2, 124))
    same(jh.sweep(f, "delay", axes=(), value=5.0)(ONE), 65**2)
    same(jh.cut(f, "delay")(ONE)[1](5.0), 65**2)
    planted = lambda v: jh.plant(f)({"delay": v}, ONE)  # noqa: E731
    same(jax.jit(jax.grad(lambda v: jax.vmap(planted)(v).sum()))(jnp.array([2.0, 5.0])), [124, 130])


def test_jax_is_left_as_it_was():
    before = jax.core.Tracer.__add__, type(ONE).__add__
    with jax.checking_leaks():
        jax.jit(jh.plant(delayed(GAPS["sum"])))({"delay": 5.0}, ONE)
    assert before == (jax.core.Tracer.__add__, type(ONE).__add__)


def test_the_hook_passes_its_check():
    with shadows._OPERATORS.applied():
        assert shadows._check()
    assert not shadows._check()


def tapped(use, value):
    site = jax.named_call(lambda d: d * 1, name="delay")
    return lambda x: jh.tap(lambda x, d: x * use(site(d)))(x, value)


@jitted_or_not
@pytest.mark.parametrize("marked", [delayed, tapped])
def test_a_function_plant_computes_in_64_bits(marked, wrap):
    f = wrap(marked(lambda d: d + 1, 2.0))
    for plant in (lambda d: T1 + d - T0, jh.at[...].map(lambda d: T1 + d - T0)):
        same(jh.plant(f)({"delay": plant}, ONE), 63)


@pytest.mark.parametrize("marked", [delayed, tapped])
def test_so_does_that_of_a_sweep(marked):
    same(jh.sweep(marked(lambda d: d + 1, 2.0), "delay", axes=(), value=GAPS["sum"])(ONE), 63)
    with refused(*ROUNDS):
        jh.sweep(marked(lambda t: t - T0, T1), "delay", axes=(), value=lambda t: t + 5)(ONE)


def test_also_where_the_value_goes_straight_to_jax_or_to_numpy():
    same(jh.plant(tapped(lambda d: d, 2.0))({"delay": GAPS["sum"]}, ONE), 62)
    with refused(*ROUNDS):
        jh.plant(tapped(lambda t: t, T1))({"delay": lambda t: t - T0}, ONE)
    plant = lambda d: np.diff(TIMES + d * np.arange(3))[0]  # noqa: E731
    same(jh.plant(delayed(lambda d: d))({"delay": plant}, ONE), 62)
    same(jh.reap_grads(delayed(lambda d: int(T1 + d) - T0))(ONE)[0], 62)


@pytest.mark.parametrize("marked", [delayed, tapped])
@pytest.mark.parametrize(
    "plant",
    [lambda d: d + T0, lambda d: 1 - 1e-9 * d, lambda d: T1, jh.at[...].add(T0)],
    ids=["time", "near one", "constant", "add"],
)
def test_a_plant_whose_result_needs_64_bits(plant, marked):
    f = marked(lambda d: d - T0, 2.0)
    with refused(*ROUNDS):
        jh.plant(f)({"delay": plant}, ONE)
    try:
        assert np.isnan(jh.plant(jax.jit(f))({"delay": plant}, ONE))
    except jh.HarvestError as error:
        assert ROUNDS[2] in str(error)  # noqa: PT017


@jitted_or_not
def test_a_site_that_a_plant_only_seems_to_match_keeps_its_digits(wrap):
    f = wrap(lambda x: jh.sow(x, "x") * (jh.sow(T1, "end") - T0))
    same(jh.plant(f, blocklist="end")({"*": lambda x: 2 * x}, ONE), 120)


def test_planting_the_rounding_of_a_value_that_needs_64_bits():
    use = lambda beta: 1e8 * (1 - beta)  # noqa: E731
    for wrap in (lambda f: f, jax.jit):
        same(wrap(jh.plant(delayed(use, BETA)))({"delay": 1.0}, ONE), 0)
    f = tapped(use, BETA)
    for call in (
        lambda x: jh.plant(f)({"delay": 1.0}, x),
        lambda x: jh.plant(f)({"delay": jh.at[...].set(1.0)}, x),
        jh.sweep(f, "delay", axes=(), value=1.0),
        jh.cut(f, "delay"),
    ):
        with refused(*ROUNDS):
            call(ONE)
    planted = jax.jit(jh.plant(f))
    assert np.isnan(planted({"delay": 1.0}, ONE))
    same(planted({"delay": 0.5}, ONE), 5e7)


RARER = {
    "complex": lambda d: ((T1 + d * (1 + 1j)) - T0).real,
    "conjugate": lambda d: T0 + (1j * (TIMES + d)).conj().imag[1],
    "matrix": lambda d: (TIMES + d).reshape(1, 3).mT.real[1, 0] - T0,
    "divmod": lambda d: divmod(T1 + d, 7)[1],
    "any": lambda d: d * (1e-60 * (TIMES + d)).any(),
}


@pytest.mark.sample(3)
@pytest.mark.parametrize("gap", RARER.values(), ids=RARER)
def test_complex_numbers_and_rarer_methods_keep_their_digits(gap):
    same(jax.jit(lambda v: jh.plant(delayed(gap))({"delay": v}, ONE))(5.0), gap(5.0))


@pytest.mark.slow
def test_a_tapped_complex_number_keeps_its_digits():
    f = tapped(lambda d: ((T1 + d * (1 + 1j)) - T0).real, 2.0)
    same(jax.jit(lambda v: jh.plant(f)({"delay": v}, ONE))(5.0), 65)
    same(jax.grad(lambda v: jh.plant(delayed(RARER["complex"]))({"delay": v}, ONE))(5.0), 1)


def test_a_traced_plant_cannot_be_sorted_in_place():
    f = delayed(lambda d: (d.sort(), d[0])[1], np.array([2.0, 1.0]))
    with refused("`.sort()`", __file__, "in place", "argsort"):
        jax.jit(lambda v: jh.plant(f)({"delay": v}, ONE))(jnp.array([4.0, 3.0]))


def test_plain_code_never_notices_the_patched_operators():
    def operators():
        return [getattr(patch.owner, patch.key) for patch in shadows._patches()]

    def elsewhere():
        (eqn,) = jax.make_jaxpr(lambda x: -x)(ONE).eqns
        frames = jax.extend.source_info_util.summarize(eqn.source_info)
        found.append(__file__ in frames and float(T1 + ONE - T0) == 0)

    def interrupted(d):
        contexts.append(contextvars.copy_context())
        (thread := threading.Thread(target=elsewhere)).start()
        thread.join()
        raise KeyboardInterrupt

    def planted(gap):
        return jax.jit(lambda v: jh.plant(delayed(gap))({"delay": v}, ONE))(5.0)

    planted(GAPS["sum"])
    before, contexts, found = operators(), [], []
    with pytest.raises(KeyboardInterrupt):
        planted(interrupted)
    assert found == [True]
    assert operators() == before
    # A copy of the context, as an asyncio task has, outlives a harvest that has no shadows.
    jh.plant(lambda: contexts.append(jh.sow(ONE, "h") and contextvars.copy_context()))({"h": 1.0})
    same(contexts[-1].run(planted, GAPS["sum"]), 65)
    assert operators() == before


def test_reduce_does_not_compute_with_rounded_timestamps():
    f, gap = lambda t: jh.sow(t, "delay"), lambda t: t[1] - t[0]
    same(jh.reap(f, reduce=gap)(TIMES - T0), {"delay": 60})
    with refused("'delay'", "loses too much", "`reduce` would compute with other numbers"):
        jh.reap(f, reduce=gap)(TIMES)


def test_a_lone_number_is_rounded_by_a_variable_and_an_inverse_as_by_jax():
    same(jh.state.pure(lambda: jh.state.assign("v", 1 - 0.9**150))({}, 0)[1], {"v": 1})
    same(jh.inverse(lambda x: 2 * x)(0.999999), 0.4999995)


def test_a_variable_does_not_hold_them_rounded():
    value = TIMES
    for run in (
        lambda: jh.state.pure(lambda: jh.state.variable("v", lambda: value))({}, 0),
        lambda: jh.state.pure(lambda: jh.state.assign("v", value))({}, 0),
        lambda: jh.state.pure(lambda: jh.state.variable("v", float))({"v": value}, 0),
    ):
        with refused("'v'", "loses too much in JAX's 32 bits", "jax_enable_x64"):
            run()


@pytest.mark.parametrize("value", [TIMES, list(TIMES), np.array([2**32 + 5])])
@pytest.mark.parametrize("transform", [jh.inverse, jh.call_and_ldj])
def test_an_inversion_does_not_take_them_rounded(transform, value):
    with refused("An argument holds", "loses too much in JAX's 32 bits", "jax_enable_x64"):
        transform(lambda t: t - 1)(value)
