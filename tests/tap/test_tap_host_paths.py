"""The ways by which a float or a NumPy array goes on: a plant follows each, or is refused."""

import math
import pathlib
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import lax

import jaxharvest as jh

ONE = jnp.ones(())
each_kind = pytest.mark.parametrize("x", [1.5, np.float32([1, 2])], ids=["float", "array"])


def scoped(name, f):
    return jax.named_call(f, name=name)


def with_rule(h):
    f = jax.custom_jvp(lambda _: 3 * h)
    f.defjvp(lambda xs, dots: (f(*xs), 0 * h))
    return f(ONE)


PATHS = {
    "result of jit": lambda h: jax.jit(lambda: 3 * h)(),
    "result of a branch": lambda h: lax.cond(ONE > 0, lambda: 3 * h, lambda: h + 1),
    "result of a step": lambda h: lax.scan(lambda c, _: (c, 3 * h), 0, length=2)[1],
    "result of checkpoint": lambda h: jax.checkpoint(lambda: 3 * h)(),
    "result of custom_jvp": with_rule,
    "asarray with its dtype": lambda h: jnp.asarray(h, "float32"),
    "scalar type": jnp.float32,
}


@pytest.mark.sample(4)
@each_kind
@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
def test_a_plant_goes_on(path, x):
    f = jh.tap(lambda x: path(scoped("s", lambda: 2 * x)()))
    same(jh.plant(f)({"s": x + 7}, x), path(x + 7))


@each_kind
def test_a_plant_inside_a_body_reaches_its_result(x):
    f = jh.tap(lambda x: lax.cond(ONE > 0, scoped("s", lambda: 2 * x), lambda: x))
    same(jh.plant(f)({"s": x + 7}, x), x + 7)


def test_a_cast_does_not_hide_a_scopes_input():
    f = jh.tap(scoped("s", lambda w, x: jnp.asarray(x, "float32") * w[0]), "s:in")
    same(jh.reap(f)([jnp.ones(2)], np.float32([3, 4])), {"s:in": [3, 4]})


@pytest.mark.parametrize("name", ["outside", "inside"])
def test_a_plant_is_refused_if_its_value_escapes_a_jit(name):
    def f(x):
        h, kept = scoped("outside", lambda: 2 * x)(), []
        jax.jit(lambda: kept.append(scoped("inside", lambda: h + 1)()))()
        return ONE * kept[0]

    same(jh.call_and_reap(jh.tap(f, name))(1.0)[0], 3)
    with refused(name, "JAX cannot repeat"):
        jh.plant(jh.tap(f))({name: 0.0}, 1.0)


def named_then_read(t):
    twice = 2 * t
    return int(twice), twice


ENDINGS = {
    "float": lambda t: float(2 * t),
    "math": lambda t: math.exp(-t / 2),
    "array": lambda t: np.array([2 * t, 3 * t]),
    "kept": lambda t: named_then_read(t),
}


@pytest.mark.parametrize("ending", ENDINGS.values(), ids=ENDINGS)
def test_a_scope_that_ends_in_python_is_no_site(ending):
    def f(t):
        with jax.named_scope("s"):
            result = ending(t)
        return scoped("t", lambda: ONE * (result[0] if type(result) is tuple else result))()

    assert list(jh.reap(jh.tap(f))(1.5)) == ["t"]
    with refused("'s'"):
        jh.plant(jh.tap(f))({"s": 0.0}, 1.5)
    with refused("'rows'", "cannot follow"):
        jh.reap(jh.tap(f, {"rows": "*"}))(1.5)


def test_a_variable_that_c_code_reads_is_not_the_scopes_value():
    def f(t):
        with jax.named_scope("outer"):
            with jax.named_scope("decay"):
                u = -t / 2
                decay = math.exp(u)
            with jax.named_scope("rate"), jax.named_scope("twice"):
                rate = abs(2 * t)
        return scoped("y", lambda: ONE * decay * math.exp(rate))()

    for _ in range(10):  # CPython rewrites the bytecode of a function that runs often.
        reaps = jh.reap(jh.tap(f))(1.0)
        same(reaps, {"outer/rate/twice": 2, "outer/rate": 2, "outer": 2, "y": math.exp(1.5)})
    with refused("decay"):
        jh.reap(jh.tap(f, "outer/decay"))(1.0)


def is_a_float(rate):
    return type(rate) is float


MODULE = types.ModuleType("checks")
MODULE.is_a_float = is_a_float


class Checking:
    def __call__(self, x, rate):
        return scoped("s", lambda: x * self.factor(rate))()

    def factor(self, rate):
        return 2 if type(rate) in (float, np.ndarray) else 3


@pytest.mark.parametrize(
    ("f", "rate"),
    [
        (scoped("s", lambda x, rate: x * (2 if type(rate) is float else 3)), 0.5),
        (scoped("s", lambda x, rate: x * (2 if is_a_float(rate / 2) else 3)), 0.5),
        (scoped("s", lambda x, rate: x * (2 if rate.__class__ is float else 3)), 0.5),
        (scoped("s", lambda x, rate: x * (2 if MODULE.is_a_float(rate) else 3)), 0.5),
        (scoped("s", lambda x, rate: x * (2 if type(rate) is type(np.pi) else 3)), 0.5),
        (scoped("s", lambda x, rate, kind=float: x * (2 if type(rate) is kind else 3)), 0.5),
        (lambda x, rate: Checking()(x, rate), 0.5),
        (Checking(), 0.5),
        (Checking(), np.ones(2)),
    ],
)
def test_code_that_tests_for_an_exact_type_gets_the_value_itself(f, rate):
    same(jh.call_and_reap(jh.tap(f))(ONE, rate), (2, {"s": 2}))


LIBRARY = """
import numpy as np

SCALARS = {float: 2, np.ndarray: 2}

def direct(rate):
    return 2 if type(rate) is float or type(rate) is np.ndarray else 3

def by_table(rate):
    return SCALARS.get(type(rate), 3)

class Schedule:
    @staticmethod
    def factor(rate):
        kind = type(rate)
        return 2 if kind in (float, np.ndarray) else 3

def by_method(rate):
    return Schedule().factor(rate)

def harmless(rate):
    if not isinstance(rate, (float, np.ndarray)):
        raise TypeError(type(rate))
    return 4 * rate
"""


@pytest.mark.parametrize("rate", [0.5, np.full(1, 0.5)], ids=["float", "array"])
def test_a_library_that_tests_for_an_exact_type_gets_the_value_itself(rate, monkeypatch):
    library = types.ModuleType("schedules")
    library.__file__ = str(pathlib.Path("lib", "site-packages", "schedules.py"))
    exec(compile(LIBRARY, library.__file__, "exec"), vars(library))
    monkeypatch.setitem(sys.modules, "schedules", library)
    for f in (
        lambda x, rate: x * library.direct(rate),
        lambda x, rate: x * library.by_table(rate),
        lambda x, rate: x * library.by_method(rate),
    ):
        same(jh.call_and_reap(jh.tap(scoped("s", f)))(ONE, rate), (2, {"s": 2}))
    followed = jh.tap(scoped("s", lambda rate: library.harmless(rate)))
    same(jh.reap(followed)(rate), {"s": 4 * rate})


def test_a_type_in_a_message_does_not_stop_tap_from_following():
    def f(rate):
        if not isinstance(rate, float):
            raise TypeError(f"Got {type(rate)}, a {type(rate).__name__}.")
        return scoped("s", lambda: 2 * rate)() * ONE

    same(jh.reap(jh.tap(f))(0.5), {"s": 1})


def test_a_value_that_python_takes_after_its_scope_is_read():
    def f(t):
        scoped("unused", lambda: 3 * t)()
        return scoped("outer", lambda: math.exp(scoped("inner", lambda: 2 * t)()))()

    same(jh.reap(jh.tap(f))(1.0), {"unused": 3, "outer/inner": 2})


def test_an_argument_indexes_a_float64_table_exactly():
    def f(table, ids):
        return ONE * (scoped("rows", lambda: table[ids])() - table[0])

    table, ids = 1.7e9 + np.array([0.0, 60.0, 125.0]), jnp.array([2, 1])
    same(jh.call_and_reap(jh.tap(f))(table, ids)[0], [125, 60])
    planted = jh.plant(jh.tap(f, "rows:in1"))
    same(planted({"rows:in1": jnp.array([1, 0])}, np.array([1.0, 2.0, 4.0]), ids), [1, 0])


def test_a_value_that_is_left_behind_is_refused_after_a_plant():
    def f(x):
        kept.append(h := scoped("s", lambda: 2 * x)())
        return ONE * h

    kept = []
    jh.plant(jh.tap(f))({}, 1.0)
    jh.reap_grads(jh.tap(f))(1.0)
    jh.plant(jh.tap(f))({"s": 0.0}, 1.0)
    assert kept[0] + kept[1] == 4
    with refused("used after", "plants", "test_tap_host_paths.py"):
        float(kept[2])


def test_a_rule_that_closes_over_a_planted_value_is_refused():
    def f(x, rate):
        rate = scoped("s", lambda: 2 * rate)()
        scale = jax.custom_jvp(lambda x: x * rate)
        scale.defjvp(lambda xs, dots: (scale(*xs), dots[0] * rate))
        return scale(x)

    with refused("used after", "custom rule"):
        jax.grad(lambda x: jh.plant(jh.tap(f))({"s": 5.0}, x, 1.0))(ONE)
