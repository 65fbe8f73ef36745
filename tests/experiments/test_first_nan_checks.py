"""`first_nan` of functions that raise, and of values that pass through Python."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, loop, refused
from jax import lax
from jax.experimental import checkify, io_callback
from test_first_nan import blames, countdown, decoy, demand, root

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)


def checked(x):
    error, _ = jax.jit(checkify.checkify(lambda x: checkify.check(x < 9, "It is too large.")))(x)
    error.throw()


def by_equinox(x):
    return pytest.importorskip("equinox").error_if(x, ~(x < 9), "It is too large.")


CHECKS = {
    "python": (False, lambda x: demand(x < 9)),
    "checkify": (False, checked),
    "eager check": (False, lambda x: checkify.check(x < 9, "It is too large.")),
    "pure callback": (True, lambda x: jax.pure_callback(demand, x < 9, x < 9)),
    "io callback": (True, lambda x: io_callback(demand, x < 9, x < 9, ordered=True)),
    "debug callback": (True, lambda x: jax.debug.callback(demand, x < 9)),
    "equinox": (True, by_equinox),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_a_function_that_raises(name):
    jits, check = CHECKS[name]

    def f(x):
        hidden = jnp.nan_to_num(decoy(-x))
        return check(loop(countdown, x, 5) + hidden), decoy(-x)

    hunt = jh.first_nan(jax.jit(f) if jits else f)
    report = hunt(jnp.array(3.0))
    blames(report, "sqrt", (3,))
    assert "It is too large." in str(report.error)
    assert "It is too large." in str(report)
    with pytest.raises(type(report.error), match="It is too large"):
        hunt(jnp.array(99.0))
    jax.effects_barrier()


@jitted_or_not
def test_a_check_in_numpy_that_speaks_of_nan(wrap):
    def f(x):
        assert np.isfinite(wrap(root)(x)).all(), "The loss is NaN."

    blames(jh.first_nan(f)(-jnp.ones(2)), "sqrt")
    blames(jh.first_nan(lambda x: np.asarray(wrap(root)(x)))(-jnp.ones(2)), "sqrt")
    with pytest.raises(AssertionError):
        jh.first_nan(f)(jnp.full(2, jnp.inf))


@jax.jit
def train(w):
    return countdown(w), decoy(-w)


@pytest.mark.parametrize("convert", [float, lambda w: w.item(), jax.device_get, np.asarray])
def test_a_nan_that_is_only_logged_is_not_blamed(convert):
    def f(w, checks):
        for _ in range(5):
            w, metric = train(w)
            log.append(float(metric))
            if checks and math.isnan(float(w + 0)):
                raise ValueError("Stop.")
        return convert(w)

    log = []
    for checks in (False, True):
        blames(jh.first_nan(f)(jnp.array(3.0), checks), "sqrt")


def test_what_python_computes_is_not_guessed():
    with refused("computed by NumPy or Python", "It may come from", "`sqrt`"):
        jh.first_nan(lambda x: 2 * float(root(x)))(-1.0)
    assert jh.first_nan(lambda x: float(root(x)) * math.nan)(1.0).primitive == "constant"

    def f(w, message):
        [float(x) for x in train(w)[: 1 + ("NaN" in message)]]
        raise ValueError(message)

    for message, count in [("Unknown optimiser.", 1), ("One is NaN.", 2)]:
        with pytest.raises(ValueError, match=message) as caught:
            jh.first_nan(f)(jnp.array(0.25), message)
        assert len(caught.value.__notes__) == count
        assert "cannot tell whether this led to the error" in caught.value.__notes__[0]


@pytest.mark.parametrize("convert", [np.asarray, jax.device_get])
@jitted_or_not
def test_a_nan_that_comes_back_from_numpy_as_it_left(convert, wrap):
    blames(jh.first_nan(lambda x: wrap(lambda y: y + x)(convert(root(x))))(-jnp.ones(2)), "sqrt")


READS = [lambda y: float(y[0, 0]), lambda y: 2 * y[0, 0].item(), lambda y: 2 * jax.device_get(y)]
VIEWS = [lambda y: np.asarray(y).T, lambda y: np.asarray(y)[::-1]]


@pytest.mark.parametrize(
    ("convert", "closes_over"), [*((c, False) for c in READS + VIEWS), *((c, True) for c in READS)]
)
def test_a_nan_that_python_changed_is_not_called_a_constant(convert, closes_over):
    def f(x):
        y = convert(root(x))
        return jax.jit(lambda x: x + y)(x) if closes_over else x + y

    with refused("or was computed by NumPy or Python", "Python had read", "`sqrt`"):
        jh.first_nan(f)(jnp.array([[-1.0, -1.0], [1.0, 1.0]]))


def test_a_constant_stays_one_if_python_reads_it_later():
    def f(x):
        hidden = decoy(x)
        for _ in range(2):
            x = x * math.nan  # Here.
            float(x), float(hidden)
        return x

    blames(jh.first_nan(f)(jnp.array(-1.0)), "constant")


def solver(x, is_stuck):
    """Rejects a step that gives a NaN, and fails unless it has accepted 100 of its 40 tries."""

    def step(state):
        i, accepted = state
        once, always = jnp.log(jnp.where(i == 3, -x, x)), jnp.sqrt(jnp.where(is_stuck, 20 - i, x))
        return i + 1, accepted + jnp.isfinite(once + always)

    return lax.while_loop(lambda state: state[0] < 40, step, (0, 0))[1] >= 100


def in_python(ok):
    if not ok:
        raise ValueError("Too many steps.")


@pytest.mark.parametrize("check", [in_python, lambda ok: jax.debug.callback(in_python, ok)])
def test_the_last_nan_shows_whether_a_solver_recovered(check):
    hunt = jh.first_nan(lambda *args: check(solver(*args)))
    recovered, stuck = hunt(jnp.array(2.0), False), hunt(jnp.array(2.0), True)
    assert (recovered.primitive, recovered.steps) == (stuck.primitive, stuck.steps) == ("log", (3,))
    assert str(recovered).splitlines()[-1].startswith("  last     this one: no later step")
    assert (
        str(stuck).splitlines()[-1] == f"  last     made by `sqrt` at {stuck.source}, at steps 39"
    )


def by_index(x):
    if np.isnan(np.asarray(x)[1]):
        raise ValueError("A NaN.")


def by_unpacking(x):
    _, second = x.tolist()
    if np.isnan(second):
        raise ValueError("A NaN.")


def by_flags(x):
    flags = np.asarray(jnp.isnan(x))
    assert not flags.take(1), "A NaN."


def by_name(x):
    metrics = dict(zip(["norm", "loss"], np.asarray(x), strict=True))
    assert not np.isnan(metrics["loss"]), "A NaN."


def by_helper(x):
    def second(a):
        return a[1]

    assert not np.isnan(second(np.asarray(x))), "A NaN."


def by_mask(x):
    a, counts = np.asarray(x), np.array([False, True])
    assert not (np.isnan(a) & counts).any(), "A NaN."


def by_overwriting(x):
    a = np.array(x)
    a[0] = 0
    assert not np.isnan(a).any(), "A NaN."


def by_a_star(x):
    _, *rest = x.tolist()
    assert not np.isnan(rest).any(), "A NaN."


def at_once(x):
    assert np.isfinite(np.asarray(jnp.tanh(x))).all(), "A NaN."


def row_by_row(x):
    a = np.asarray(x)
    for i in range(len(a)):
        assert not np.isnan(a[i]), "A NaN."


def by_count(x):
    a, n = np.asarray(x), 2
    for i in range(n):
        assert not np.isnan(a[i]), "A NaN."


def by_shape(x):
    a = np.asarray(x)
    for i in range(x.shape[0]):
        assert not np.isnan(a[i]), "A NaN."


@pytest.mark.parametrize("check", [at_once, row_by_row, by_count, by_shape])
def test_python_tests_every_element(check):
    hunt = jh.first_nan(lambda a, b: check(jnp.stack([jnp.log(a), jnp.sqrt(b)])))
    assert hunt(-1.0, -1.0).primitive == "log"


def test_a_loop_that_stops_short_may_not_reach_the_earliest_nan():
    def f(x):
        early = jnp.log(x)
        a = np.asarray(jnp.stack([jnp.sqrt(x), early]))
        for i in range(len(a) - 1):
            assert not np.isnan(a[i]), "A NaN."

    with pytest.raises(AssertionError, match="A NaN") as error:
        jh.first_nan(f)(-1.0)
    assert "cannot tell whether" in error.value.__notes__[0]


def test_an_infinity_may_be_what_python_picked():
    def f(x):
        assert np.isfinite(np.asarray(jnp.log(x))[1]), "Not finite."

    with pytest.raises(AssertionError, match="Not finite"):
        jh.first_nan(f)(jnp.array([-1.0, 0.0]))


PICKS = by_index, by_unpacking, by_flags, by_name, by_helper, by_mask, by_overwriting, by_a_star


@pytest.mark.parametrize("check", PICKS)
def test_python_picks_one_element(check):
    hunt = jh.first_nan(lambda a, b: check(jnp.stack([jnp.log(a), jnp.sqrt(b)])))
    assert hunt(1.0, -1.0).primitive == "sqrt"
    with pytest.raises((ValueError, AssertionError), match="A NaN") as error:
        hunt(-1.0, -1.0)
    first, second = error.value.__notes__
    assert "cannot tell whether" in first
    assert "`log`" in first
    assert "`sqrt`" in second


def test_a_nan_beside_the_flag_that_failed_is_not_blamed():
    def f(x):
        is_small = np.asarray(jnp.sqrt(x) < 2)
        if not is_small[1]:
            raise ValueError("Too large.")

    with pytest.raises(ValueError, match="Too large"):
        jh.first_nan(f)(jnp.array([-1.0, 9.0]))
