"""`first_nan` and the Python side of a function: its checks, its callbacks and its NumPy values."""

import collections
import linecache
import math

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, loop, refused
from jax import lax
from jax.experimental import io_callback

import jaxharvest as jh

BAD, SCALAR = jnp.array([-1.0, 4.0]), jax.ShapeDtypeStruct((), jnp.float32)


def root(x):
    return jnp.sqrt(x)


def is_fine(x):
    return (root(x) < 9).all()


READS = {
    "bool": bool,
    "device_get": jax.device_get,
    "asarray": np.asarray,
    "array": lambda ok: np.array(ok).all(),
    "tolist": lambda ok: ok.tolist(),
    "int": lambda ok: int(ok) == 1,
    "item": lambda ok: ok.item(),
    "float": lambda ok: float(ok) > 0,
}


def more(x):
    """Work between a check and its `raise`, with an earlier kind of NaN that is read too."""
    return bool(jnp.isnan(jnp.log(x)).any()), float(jnp.log(x)[0])


def directly(x, read):
    if not read(is_fine(x)):
        more(x)
        raise ValueError("Stop.")


def by_name(x, read):
    more(x)
    ok = is_fine(x)
    more(x)
    assert read(ok), "Stop."


def stored(x, read):
    ok = read(is_fine(x))
    failed = not ok
    if more(x)[0]:
        x = x + 1
    if failed:
        raise ValueError("Stop.")


def returning_early(x, read):
    if read(is_fine(x)):
        return
    more(x)
    raise ValueError("Stop.")


def require(ok, details):
    if not ok:
        raise ValueError(f"Stop. {details}")


def in_a_helper(x, read):
    require(details=more(x), ok=read(is_fine(x)))


def fail(x):
    raise ValueError(f"Stop. {more(x)}")


def raised_by_a_helper(x, read):
    if not read(is_fine(x)):
        fail(x)


def among_results(x, read):
    stats = jax.jit(lambda x: {"other": jnp.log(x)[0] > 0, "ok": is_fine(x)})(x)
    if not read(stats["ok"]):
        raise ValueError("Stop.")


def retrying(x, read):
    for _ in range(2):
        if read(is_fine(x)):
            break
        more(x)
    else:
        raise ValueError("Stop.")


CHECKS = [
    *(directly, by_name, stored, returning_early),
    *(in_a_helper, raised_by_a_helper, among_results, retrying),
]


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    ("check", "read"),
    [
        pytest.param(check, read, marks=[pytest.mark.slow] * (i != j and read != "asarray"))
        for i, check in enumerate(CHECKS)
        for j, read in enumerate(READS)
    ],
)
def test_a_check_in_python(check, read):
    report = jh.first_nan(check)(BAD, READS[read])
    assert report.primitive == "sqrt"
    assert "Stop." in str(report.error)


def other_reason(x, name="sgd"):
    if is_fine(x):
        print("Fine.")
    if name != "adam":
        raise KeyError("Stop.")


def wrong_shape(x):
    y = root(x)
    if y.shape != (3,) or y is None:
        raise KeyError("Stop.")


def masked(x):
    y = root(x)[0]
    if jnp.nan_to_num(y) < 1:
        raise KeyError("Stop.")


def passed_earlier(x):
    for y in (root(x)[0], x[1]):
        if y > 3:
            raise KeyError("Stop.")


def other_argument(x):
    require(x.ndim == 2, bool(is_fine(x)))


def other_result(x):
    loss, accuracy = map(float, (root(x)[0], x[1]))
    if accuracy < 5:
        raise KeyError(f"Stop at {loss > 0}.")


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "f", [other_reason, wrong_shape, masked, passed_earlier, other_argument, other_result]
)
def test_a_nan_that_the_check_did_not_depend_on_is_not_blamed(f):
    with pytest.raises((KeyError, ValueError), match="Stop"):
        jh.first_nan(f)(BAD)


def test_a_check_without_its_source():
    names = {"is_fine": is_fine}
    exec("def f(x):\n  if not is_fine(x): raise ValueError('Stop.')", names)
    assert jh.first_nan(names["f"])(BAD).primitive == "sqrt"


@pytest.mark.slow
def test_numpyro_cannot_find_initial_parameters():
    import numpyro
    from numpyro import distributions, infer

    def model(t):
        rate = numpyro.sample("rate", distributions.Exponential(1.0))
        mean = jnp.sqrt(rate * t)
        numpyro.sample("y", distributions.Normal(mean, 1.0), obs=jnp.ones(2))

    mcmc = infer.MCMC(infer.NUTS(model), num_warmup=1, num_samples=1, progress_bar=False)
    report = jh.first_nan(mcmc.run)(jax.random.key(0), jnp.arange(2.0))
    file, _, line = report.source.rpartition(":")
    assert "jnp.sqrt(rate * t)" in linecache.getline(file, int(line))
    assert report.backward
    assert "Cannot find valid initial parameters" in str(report.error)


# Effects


@pytest.mark.sample(1)
@jitted_or_not
@pytest.mark.parametrize(
    "kind",
    ["ordered", *(pytest.param(k, marks=pytest.mark.slow) for k in ("unordered", "pure", "debug"))],
)
@pytest.mark.parametrize("fails", [False, True])
def test_a_callback_runs_once(kind, fails, wrap):
    calls = collections.Counter()

    def take(i):
        calls[int(i)] += 1
        return np.float32(2 - calls.total())

    def demand(ok):
        calls["check"] += 1
        require(ok, "")

    def step(total, i):
        if kind == "debug":
            jax.debug.callback(take, i)
            return total + root(1.0 - i), None
        if kind == "pure":
            return total + root(jax.pure_callback(take, SCALAR, i)), None
        return total + root(io_callback(take, SCALAR, i, ordered=kind == "ordered")), None

    def f():
        total = lax.scan(step, 0.0, jnp.arange(4))[0]
        if fails:
            io_callback(demand, None, total < 9)
        return total

    report = jh.first_nan(wrap(f))()
    assert (report.primitive, report.steps) == ("sqrt", (2,))
    assert calls == collections.Counter([*range(4), *["check"] * fails])


@pytest.mark.sample(1)
@jitted_or_not
def test_calls_that_look_alike_keep_their_own_answers(wrap):
    def draw():
        return np.float32(answers.pop())

    def f():
        first, second = (io_callback(draw, SCALAR, ordered=True) for _ in range(2))
        return root(second) + jnp.log(first)

    hunt = jh.first_nan(wrap(f))
    for answers, primitive in (([-1, 1], "sqrt"), ([1, -1], "log")):  # noqa: B007
        assert hunt().primitive == primitive


def test_another_effect_is_not_repeated():
    class Beep(jax.extend.core.Effect):
        pass

    beeps, beep = [], jax.extend.core.Primitive("beep")
    beep.def_impl(lambda x: beeps.append(1) or x + 0)
    beep.def_effectful_abstract_eval(lambda x: (x, {Beep()}))
    assert jh.first_nan(lambda x: (beep.bind(x), root(x))[1])(BAD).primitive == "sqrt"
    with refused("`beep`", __file__, "repeat its effect", "`io_callback`"):
        jh.first_nan(lambda x: root(beep.bind(x)))(BAD)
    assert len(beeps) == 2


# Arguments


@pytest.mark.slow
def test_a_numpy_argument_with_a_nan_keeps_its_digits():
    times = np.array([1.7e9, 1.7e9 + 60, math.nan])

    def rate(t):
        assert isinstance(t, np.ndarray)
        return jnp.zeros(2) / np.diff(t)

    assert jh.first_nan(lambda t: rate(t)[0])(times) is None
    assert jh.first_nan(rate)(times).argument == "args[0]"
    assert jh.first_nan(lambda t: loop(jnp.sin, t[1:] - t[0], 2))(times).argument == "args[0]"


def test_it_survives_cloudpickle():
    hunt = cloudpickle.loads(cloudpickle.dumps(jh.first_nan(lambda x: root(x))))
    assert hunt(BAD).primitive == "sqrt"


def written_out(x, key):
    logs = {"aux": float(jnp.log(x).sum()), "n": int(x.size + x.sum())}
    if key == "n" and logs["n"] < 9:
        raise RuntimeError("too few")
    if not logs["aux"] < 9:
        raise RuntimeError("too large")


def filled_in(x, key):
    logs = {}
    logs["aux"] = float(jnp.log(x).sum())
    logs["n"] = int(x.size + x.sum())
    if key == "n" and logs["n"] < 9:
        raise RuntimeError("too few")
    if not logs["aux"] < 9:
        raise RuntimeError("too large")


@pytest.mark.parametrize("f", [written_out, filled_in])
def test_a_check_of_one_item_of_a_dict_blames_no_other(f):
    assert jh.first_nan(f)(BAD, "aux").primitive == "log"
    with pytest.raises(RuntimeError, match="too few"):
        jh.first_nan(f)(BAD, "n")
