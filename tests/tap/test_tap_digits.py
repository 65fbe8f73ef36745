"""Arithmetic that the host does in 64 bits keeps them after a plant, or the plant is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, loop, refused, same

import jaxharvest as jh
from jaxharvest._host import needs_64_bits

ONE = jnp.ones(())
TIMES = 1.7e9 + np.array([0.0, 60.0, 180.0])
BETA = 1 - 1e-8
ROUNDS = (__file__, "loses too much in JAX's 32 bits", "jax_enable_x64")


def scoped(name, f):
    return jax.named_call(f, name=name)


def shifted_in_place(d, t):
    u = t + 0 * d
    u[1] += d
    return u[1] - u[0]


# Each is computed from a delay and the times.
GAPS = {
    "sum": lambda d, t: t[1] + d - t[0],
    "constants": lambda d, t: (1.7e9 + d) - 1.7e9,
    "through a site": lambda d, t: scoped("end", lambda: t[1] + d)() - t[0],
    "in place": shifted_in_place,
    "diff": lambda d, t: np.diff(t + d * np.arange(3)).sum(),
    "std": lambda d, t: (t + d * np.arange(3)).std(),
    "cumsum": lambda d, t: np.cumsum(np.concatenate([t[:1], np.ones(2) * d]))[2] - t[0],
    "sort": lambda d, t: np.sort(t - d * np.arange(3))[2] - t.min(),
    "near one": lambda d, t: 1e-8 / (1 - (1 - 1e-10 * d)),
    "tiny": lambda d, t: (d * 1e-60) * 1e60,
    "comparison": lambda d, t: d * (t + d > t[1] + 3).sum(),
}


def delayed(gap):
    return jh.tap(lambda x, delay, t: x * gap(scoped("delay", lambda: 2 * delay)(), t))


@pytest.mark.slow
@pytest.mark.sample(4)
@jitted_or_not
@pytest.mark.parametrize("gap", GAPS.values(), ids=GAPS)
def test_arithmetic_after_a_plant_has_64_bits(gap, wrap):
    planted = wrap(lambda v: jh.plant(delayed(gap))({"delay": v}, ONE, 1.0, TIMES))
    for value in (2.0, 5.0, 30.0, 100.0):
        same(out := planted(value), gap(value, TIMES))
        assert out.dtype == np.float32


@pytest.mark.slow
@pytest.mark.sample(2)
@jitted_or_not
@pytest.mark.parametrize("name", ["sum", "through a site", "diff", "std", "cumsum", "sort"])
def test_so_have_its_derivatives(name, wrap):
    gap = GAPS[name]
    slope = lambda d: (gap(d + 0.01, TIMES) - gap(d - 0.01, TIMES)) / 0.02  # noqa: E731
    loss, _, grads = wrap(lambda x: jh.reap_grads(delayed(gap))(x, 1.0, TIMES))(ONE)
    same((loss, grads["delay"]), (gap(2.0, TIMES), slope(2.0)), rtol=1e-4)
    planted = lambda v: jh.plant(delayed(gap))({"delay": v}, ONE, 1.0, TIMES)  # noqa: E731
    same(wrap(jax.grad(planted))(30.0), slope(30.0), rtol=1e-4)


@pytest.mark.slow
def test_forward_and_second_derivatives():
    f = delayed(lambda d, t: (t[1] + d - t[0]) ** 2)
    planted = lambda v: jh.plant(f)({"delay": v}, ONE, 1.0, TIMES)  # noqa: E731
    same(jax.jvp(planted, (5.0,), (1.0,)), (65**2, 130))
    same(jax.vmap(jax.grad(planted))(jnp.array([2.0, 5.0])), [124, 130])
    same((jax.hessian(planted)(5.0), jax.grad(jax.grad(planted))(5.0)), (2, 2))


@pytest.mark.slow
def test_under_vmap_sweep_and_cut():
    f = delayed(GAPS["through a site"])
    planted = lambda v: jh.plant(f)({"delay": v}, ONE, 1.0, TIMES)  # noqa: E731
    same(jax.vmap(planted)(jnp.array([2.0, 5.0, 100.0])), [62, 65, 160])
    same(jh.sweep(f, "delay", axes=(), value=5.0)(ONE, 1.0, TIMES), 65)
    same(jh.cut(f, "delay")(ONE, 1.0, TIMES)[1](5.0), 65)


def test_inside_a_loop_and_inside_another_tap():
    def f(x, delay, t):
        return loop(lambda h: h * (t[1] + scoped("delay", lambda: 2 * delay)() - t[0]), x, 1)

    same(jh.plant(jh.tap(f))({"delay": 5.0}, ONE, 1.0, TIMES), 65)
    inner = lambda x: jh.plant(delayed(GAPS["sum"]))({"delay": 5.0}, x, 1.0, TIMES)  # noqa: E731
    same(jh.reap(jh.tap(scoped("all", inner), "all", tag="outer"), tag="outer")(ONE), {"all": 65})


def test_digits_that_would_not_reach_a_loop_are_refused():
    def f(x, delay, t):
        end = t[1] + scoped("delay", lambda: 2 * delay)()
        return loop(lambda h: h * (end - t[0]), x, 1)

    with refused("'delay'", "JAX cannot repeat"):
        jh.plant(jh.tap(f))({"delay": 5.0}, ONE, 1.0, TIMES)


def test_a_tapped_site_that_needs_64_bits():
    def f(x, t):
        u = scoped("u", lambda: t + 30)()
        return x * (u[1] - u[0])

    for plant in (jh.at[2].set(0.0), lambda u: u, jh.on_grad(jnp.negative)):
        same(jh.plant(jh.tap(f))({"u": plant}, ONE, TIMES), 60)
    same(jh.plant(jh.tap(f))({"u": np.array([1.0, 4.0, 0.0])}, ONE, TIMES), 3)
    for plant in (jh.at[1].add(5.0), lambda u: u + 5, TIMES + 5, jh.at[1].set(1.7e9 + 5)):
        with refused("'u'", *ROUNDS):
            jh.plant(jh.tap(f))({"u": plant}, ONE, TIMES)
    with refused("'u'", *ROUNDS):
        jh.sweep(jh.tap(f), "u", axes=0, value=TIMES + 5)(ONE, TIMES)


def test_a_plant_that_needs_64_bits_is_refused_only_if_the_host_goes_on_with_it():
    decay = scoped("decay", lambda beta: beta**2)
    with refused("'decay'", "its plant holds", *ROUNDS[1:]):
        jh.plant(jh.tap(lambda x, b: x / (1 - decay(b))))({"decay": BETA}, ONE, 0.9)
    same(jh.plant(jh.tap(lambda x, b: x * decay(b)))({"decay": BETA}, ONE, 0.9), 1)


@pytest.mark.parametrize(
    ("use", "value", "other"),
    [(lambda t: t[1] - t[0], TIMES, np.array([0.0, 2.0, 0.0])), (lambda b: 1 / (1 - b), BETA, 0.5)],
)
def test_a_sown_value_that_needs_64_bits(use, value, other):
    def f(x):
        return jh.sow(x, "x") * use(jh.sow(value, "h"))

    for call in (
        jh.reap_grads(f),
        jh.sweep(f, "h", axes=()),
        jh.cut(f, "h"),
        lambda x: jh.plant(f)({"h": lambda h: h * 1}, x),
        lambda x: jh.plant(jax.jit(f))({"h": jh.at[...].add(0.0)}, x),
        lambda x: jh.plant(lambda x: x * use(jh.sow(other, "h")))({"h": value}, x),
    ):
        with refused("'h'", *ROUNDS):
            call(ONE)
    same(jh.plant(f)({"h": other}, ONE), 2)
    same(jh.reap_grads(f, blocklist=["h"])(ONE), (use(value), {"x": 1}, {"x": use(value)}))
    with jax.enable_x64(True):
        same(jh.reap_grads(f)(1.0)[0], use(value))


def test_which_values_need_64_bits():
    grid = np.linspace(-30, 30, 10_000)
    ordinary = [0.1, 1 / 3, 0.9999, 1 + 2e-16, 1e-30, 1e12, -1e30, np.inf, np.nan, 0.1j, 7]
    ordinary += [grid, np.exp(-(grid**2)), np.tanh(grid), np.random.default_rng(0).random(10**5)]
    ordinary += [np.zeros(0), np.full(3, 0.1), np.float32(BETA), jnp.asarray(TIMES)]
    assert [x for x in ordinary if needs_64_bits(x)] == []
    needy = [BETA, 1e-50, 1e300, 1.7e9 + 60, TIMES, TIMES * 1j, 1.7e9 + 60 * np.arange(10**5)]
    needy += [np.append(TIMES, 1.8e9), 1 + 1e-7 * np.arange(9) + 0.5]
    assert [x for x in needy if not needs_64_bits(x)] == []


def test_a_scope_of_large_integers_is_missing_for_that_reason():
    f = jh.tap(lambda x, t: x * np.diff(scoped("s", lambda: t + 30)()))
    with refused("matches no scope", "int64", "more than 32 bits", "jax_enable_x64"):
        jh.reap(f)(ONE, np.array([2**40, 2**40 + 60]))
    with jax.enable_x64(True):
        same(jh.reap(f)(ONE, np.array([2**40, 2**40 + 60]))["s"] - 2**40, [30, 90])
