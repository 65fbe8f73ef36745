"""Code that asks whether two arrays are one object gets the same answer under `tap`."""

import collections
import dataclasses
import enum
import math
import operator

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same

import jaxharvest as jh

X = jnp.array([1.0, 2.0])
ON_HOST = np.array(X)
RATE = 0.5


def kernel(a, b):
    with jax.named_scope("outer"):
        gram = jnp.outer(a, b)
    return gram + jnp.eye(2) if a is b else gram


def decay(weights):
    with jax.named_scope("sum"):
        return sum((w**2).sum() for w in {id(w): w for w in weights.values()}.values())


def with_default(x, rate):
    with jax.named_scope("s"):
        return x * (7 if rate is RATE else 9 if rate is np.inf else rate)


def against_global(a):
    return kernel(a, X)


@pytest.mark.parametrize(
    ("f", "args"),
    [
        (kernel, (X, X)),
        (kernel, (X, X + 0)),
        (kernel, (np.array(X),) * 2),
        (decay, ({"embed": X, "head": X},)),
        (decay, ({"embed": X, "head": X + 0},)),
        (against_global, (X,)),
        (lambda a: kernel(a, ON_HOST), (ON_HOST,)),
        (against_global, (X + 0,)),
        (kernel, (RATE, RATE)),
        (kernel, (RATE, RATE + 0)),
        (with_default, (X, RATE)),
        (with_default, (X, RATE + 0)),
        (with_default, (X, np.inf)),
    ],
)
def test_arguments_keep_their_identity(f, args):
    same(jh.call_and_reap(jh.tap(f))(*args)[0], f(*args))


@dataclasses.dataclass
class Box:
    held: object


class Layer(eqx.Module):
    rate: float
    weight: jax.Array


LAYER, IDS = Layer(RATE, X), {id(ON_HOST), id(X)}
QUESTIONS = {
    "in a dict": (lambda a, d: a is d["k"], RATE, {"k": RATE}),
    "in an object": (lambda a, box: a is box.held, ON_HOST, Box(ON_HOST)),
    "in a module": (lambda a, layer: a is layer.rate, RATE, LAYER),
    "a default": (lambda a, *, default=ON_HOST: a is default, ON_HOST),
    "a pytree twice": (lambda a, b: a is b, LAYER, LAYER),
    "tied parts": (lambda pair: pair[0] is pair[1], [LAYER, LAYER]),
    "part of a tied part": (lambda a, b, c: a.weight is c, LAYER, LAYER, X),
    "a global pytree": (lambda a: a is LAYER, LAYER),
    "a table of ids": (lambda a, b: id(a) in IDS and id(b) in IDS, X, ON_HOST),
    "a NaN": (lambda a: a in (None, math.nan), math.nan),
    "by a function": (lambda a: operator.is_(a, ON_HOST), ON_HOST),
}


@pytest.mark.parametrize("name", QUESTIONS)
def test_an_argument_is_the_same_object_however_it_is_reached(name):
    question, *args = QUESTIONS[name]

    def f(x, *args):
        with jax.named_scope("s"):
            return x * (2 if question(*args) else 3)

    same(jh.call_and_reap(jh.tap(f))(X + 0, *args), (2 * X, {"s": 2 * X}))


def dense(weights, x):
    with jax.named_scope("dense"):
        return x @ weights["w"]


class Settings:
    def __eq__(one, other):  # noqa: N805
        return type(one) is type(other)

    __hash__ = None


@jitted_or_not
@pytest.mark.parametrize(
    ("question", "x"),
    [
        (lambda w, x: x is X, X),
        (lambda w, x: type(x) is np.ndarray, ON_HOST),
        (lambda w, x: type(w["w"]) is type(w["w"]), ON_HOST),
    ],
)
def test_data_that_is_passed_as_it_is_is_not_mistaken_for_a_weight(question, x, wrap):
    f, weights = lambda w, x: wrap(dense)(w, x) * question(w, x), {"w": jnp.eye(2)}
    with refused("dense:in", "cannot be told from a weight", "`jnp.array(x)`"):
        jh.reap(jh.tap(f, "dense:in"))(weights, x)
    same(jh.reap(jh.tap(f, "dense:in0"))(weights, x), {"dense:in0": X})
    same(jh.reap(jh.tap(f, "dense:in"))(weights, jnp.array(x)), {"dense:in": X})


def test_a_test_of_other_classes_leaves_the_data_followed():
    def f(weights, x, settings=Settings()):  # noqa: B008
        return dense(weights, x) * (type(settings) is not type(None))

    same(jh.reap(jh.tap(f, "dense:in"))({"w": jnp.eye(2)}, ON_HOST), {"dense:in": X})


class Mode(enum.Enum):
    FAST = 1


def test_otherwise_an_array_that_is_passed_twice_is_two_inputs():
    def f(a, b, mask=None, mode=Mode.FAST):
        tests = [mode is Mode.FAST, Mode.FAST is mode, type(mode) is not float, a.dtype is b.dtype]
        with jax.named_scope("s"):
            return a - b if mask is None and all(tests) else a

    same(jh.plant(jh.tap(f, "s:in1"))({"s:in1": 0.0}, X, X), X)


class Attention(eqx.Module):
    def __call__(self, q, k):
        return q * k + (100 if q is k else 0)


@pytest.mark.parametrize("name", ["a:in", "a:arg0", "a:k"])
def test_a_layer_that_compares_its_arguments(name):
    layer = jh.add_scopes({"a": Attention()})["a"]
    tapped = jh.tap(lambda h: layer(h, h), [name, "a"])
    same(jh.call_and_reap(tapped)(X), (X * X + 100, {name: X, "a": X * X + 100}))
    same(jh.plant(tapped)({"a": jnp.negative}, X), -X * X - 100)
    with refused(name, "`q is k`", "`jnp.copy`"):
        jh.plant(tapped)({name: 0.0}, X)
    same(jh.plant(jh.tap(lambda h: layer(h, jnp.copy(h)), name))({name: 3.0}, X), 3 * X)


def test_a_layer_that_compares_other_things():
    class Gated(eqx.Module):
        activation: object = jax.nn.relu
        id: int = 0

        def __call__(self, q, k):
            return q + 10 * k + self.id if self.activation is jax.nn.relu else q

    layer = jh.add_scopes({"a": Gated()})["a"]
    same(jh.plant(jh.tap(lambda h: layer(h, h), "a:in"))({"a:in": 0.0}, X), 10 * X)


def test_a_write_to_a_deque_is_kept():
    def f(x, recent):
        with jax.named_scope("s"):
            recent.append(2 * x)
        return recent[-1]

    recent = collections.deque([0, 1], maxlen=2)
    jh.reap(jh.tap(f))(X, recent)
    same(tuple(recent), (1, 2 * X))
