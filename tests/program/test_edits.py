"""`insert` and `split`, against the same programs in plain Python.

A program marks values with `mark`. Run plainly, it has Python loops, and `mark` records or replaces
the value of one execution. Traced, it has JAX's loops, and `mark` is an equation to address.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Var, jaxpr_as_fun

import jaxharvest as jh
from jaxharvest import _jax
from jaxharvest._program.addresses import BodyAddress, EquationAddress
from jaxharvest._program.inserting import Gap, Insertion, insert
from jaxharvest._program.registry import bodies_of
from jaxharvest._program.splitting import split
from jaxharvest._program.view import Program

X, W = np.float32(0.5), np.array([[0.5, 1.5], [2.0, -1.0], [0.25, 3.0]], np.float32)


@dataclasses.dataclass
class Plain:
    """Runs a program in Python, and puts `new` in the place of the mark at `steps`."""

    steps: tuple
    new: object = None
    value: object = None
    now: tuple = ()
    log: list = dataclasses.field(default_factory=list)
    logged_before: int | None = None

    jit = checkpoint = staticmethod(lambda f: f)

    def mark(self, x):
        if self.now != self.steps:
            return x
        self.value, self.logged_before = x, len(self.log)
        return x if self.new is None else self.new

    def effect(self, x):
        self.log.append(float(x))

    def scan(self, f, carry, xs, reverse=False):
        ys, around = [None] * len(xs), self.now
        for i in range(len(xs))[:: -1 if reverse else 1]:
            self.now = (*around, i)
            carry, ys[i] = f(carry, xs[i])
        self.now = around
        return carry, np.stack(ys)

    def while_loop(self, test, step, carry):
        i, around = 0, self.now
        while test(carry):
            self.now, i = (*around, i), i + 1
            carry = step(carry)
        self.now = around
        return carry


class Traced:
    jit, checkpoint = staticmethod(jax.jit), staticmethod(jax.checkpoint)
    scan, while_loop = staticmethod(lax.scan), staticmethod(lax.while_loop)

    def __init__(self, effects=False):
        self.log, self._effects = [], effects

    def mark(self, x):
        return checkpoint_name(x, "mark")

    def effect(self, x):
        if self._effects:
            jax.debug.callback(lambda x: self.log.append(float(x)), x, ordered=True)


def block(ops, x, w):
    ops.effect(skip := x * w)
    ops.effect(y := ops.mark(skip + 1) * 0.5)
    return y + skip


def flat(ops, x, w):
    return [block(ops, x, w[0, 0]) * x]


def calls(ops, x, w):
    inner = ops.checkpoint(lambda x: block(ops, x, w[0, 1]) - x)
    return [ops.jit(lambda x, y: inner(x + 1) * y)(x, x * W.sum()) + x]


def scanned(ops, x, w, reverse=False):
    def step(carry, row):
        y = ops.jit(functools.partial(block, ops))(carry, row[0])
        return y + x, y * row[1]

    return list(ops.scan(step, x * 2, w, reverse=reverse))


def nested(ops, x, w):
    def layer(carry, row):
        return ops.scan(lambda c, w: (block(ops, c, w), c), carry, row, reverse=True)

    return list(ops.scan(layer, x, w))


def until(ops, x, w):
    def test(carry):
        ops.effect(carry[1])
        return carry[0] < w[2, 1]

    def step(carry):
        return carry[0] + 1, block(ops, carry[1], w[0, 0]) + x

    return [ops.while_loop(test, step, (x * 0, x))[1] * 2]


def scan_of_whiles(ops, x, w):
    def step(carry, bound):
        inner = lambda c: (c[0] + 1, block(ops, c[1], x))  # noqa: E731
        return ops.while_loop(lambda c: c[0] < bound, inner, (x * 0, carry))[1], carry

    return list(ops.scan(step, x, w[:, 1]))


def while_of_scans(ops, x, w):
    def step(carry):
        return carry[0] + 1, ops.scan(lambda c, w: (block(ops, c, w), c), carry[1], w[0])[0]

    return [ops.while_loop(lambda carry: carry[0] < 2, step, (x * 0, x))[1]]


backwards = functools.partial(scanned, reverse=True)
CASES = [
    (flat, ()),
    (calls, ()),
    *((program, (step,)) for program in (scanned, backwards) for step in range(3)),
    *((nested, steps) for steps in [(0, 1), (1, 0), (2, 0)]),
    *((until, (step,)) for step in (0, 1, 2, 3, 7)),
    *((scan_of_whiles, steps) for steps in [(0, 1), (1, 0), (2, 2)]),
    *((while_of_scans, steps) for steps in [(1, 0), (2, 1)]),
]
cases = pytest.mark.parametrize(
    ("program", "steps"),
    CASES,
    ids=lambda x: getattr(x, "__name__", "reverse" if callable(x) else str(x)),
)


def traced(program, ops=None):
    return jax.make_jaxpr(functools.partial(program, ops or Traced()))(X, W)


def find(jaxpr, primitive, steps=()):
    """The first equation of a primitive, at these steps of the loops around it."""
    program, steps = Program(jaxpr), list(steps)
    path, index, _ = next(e for e in program.equations() if e[2].primitive.name == primitive)
    bodies = (bodies_of(program.jaxpr_at(path[:i]).eqns[at.eqn]) for i, at in enumerate(path))
    path = tuple(
        at._replace(step=steps.pop(0)) if steps and own[0].repeats else at
        for at, own in zip(path, bodies, strict=True)
    )
    return EquationAddress(path, index)


def split_after(jaxpr, address):
    return split(jaxpr, [address], lambda *_: False)


def negated_after(jaxpr, address):
    results = Program(jaxpr).jaxpr_at(address.path).eqns[address.eqn].outvars
    return insert(jaxpr, [Insertion(address.path, Gap.over(address.eqn + 1, [results]), negation)])


def run(jaxpr, *args):
    outs = jax.jit(jaxpr_as_fun(jaxpr))(*args)
    jax.effects_barrier()
    return outs


def resume(halves, value, residuals, args=(X, W)):
    return run(halves.after, value, *residuals, *(args[i] for i in halves.inputs))


def assert_close(got, want):
    for one, other in zip(got, want, strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.sample(3)
@cases
def test_split_is_a_plant_at_one_execution_and_repeats_no_effect(program, steps):
    ops, plain, new = Traced(effects=True), Plain(steps, np.float32(7)), np.float32(7)
    want, jaxpr = program(plain, X, W), traced(program, ops)
    halves = split_after(jaxpr, find(jaxpr, "name", steps))
    value, reached, *residuals = run(halves.before, X, W)
    assert reached == (plain.value is not None)
    np.testing.assert_allclose(value, plain.value if reached else 0, rtol=1e-5)
    if reached:
        assert len(ops.log) == plain.logged_before
    assert_close(resume(halves, new, residuals), want)
    assert_close(ops.log, plain.log)
    assert_close(resume(halves, value, residuals), program(Plain(steps), X, W))


@pytest.mark.sample(1)
@pytest.mark.parametrize(("program", "steps"), [(calls, ()), (backwards, (1,)), (nested, (1, 0))])
def test_derivatives_flow_through_both_halves(program, steps):
    jaxpr = traced(program)
    halves = split_after(jaxpr, find(jaxpr, "name", steps))

    def joined(*args):
        value, _, *residuals = jaxpr_as_fun(halves.before)(*args)
        return jaxpr_as_fun(halves.after)(value, *residuals, *(args[i] for i in halves.inputs))[0]

    got, want = (
        jax.jit(jax.grad(f, (0, 1)))(X, W) for f in (joined, lambda *a: jaxpr_as_fun(jaxpr)(*a)[0])
    )
    assert_close(got, want)


def primitives(jaxpr):
    return [eqn.primitive.name for _, _, eqn in Program(jaxpr).equations()]


def test_the_rest_takes_weights_as_inputs_and_only_what_it_needs():
    def model(ops, x, w):
        return [ops.scan(lambda c, row: (ops.mark(c * row[0]) + row[1], None), x, w)[0]]

    jaxpr = traced(model)
    halves = split_after(jaxpr, find(jaxpr, "name", [-2]))
    assert halves.inputs == (1,)
    assert [aval.shape for aval in halves.before.out_avals] == [(), ()]
    assert_close(resume(halves, np.float32(1), []), [(1 - 1) * 0.25 + 3])


def test_both_halves_stay_inside_their_calls():
    jaxpr = traced(calls)
    for half in split_after(jaxpr, find(jaxpr, "name"))[:2]:
        assert {"jit", "remat2"} <= set(primitives(half))


def test_a_use_is_replaced_alone():
    jaxpr = jax.make_jaxpr(jax.jit(lambda x: [lax.sub(x, x) + x, x + 1]))(X)
    edited = insert(jaxpr, [Insertion((BodyAddress(0),), Gap(0, operands=(1,)), negation)])
    assert_close(run(edited, X), [3 * X, X + 1])


def negation(beside, atoms):
    return _jax.new_eqn(beside, lax.neg_p, atoms, [Var(atoms[0].aval)])


@pytest.mark.sample(1)
@pytest.mark.parametrize("program", [calls, nested, until])
def test_insert_reaches_every_step(program):
    class Negated(Plain):
        def mark(self, x):
            return -x

    jaxpr = traced(program)
    edited = negated_after(jaxpr, find(jaxpr, "name"))
    assert_close(run(edited, X, W), program(Negated(()), X, W))


def marked(x):
    return checkpoint_name(x + 1, "mark")


def custom(x):
    f = jax.custom_jvp(marked)
    f.defjvps(lambda dot, *_: dot)
    return f(x)


def with_ref(x):
    ref = jax.new_ref(x)
    return marked(x) + ref[...]


def looped(x):
    return lax.while_loop(lambda x: x < 3, marked, x)


def scan3(x):
    return lax.scan(lambda c, _: (marked(c), None), x, length=3)[0]


@pytest.mark.parametrize(
    ("f", "steps", "message"),
    [
        (custom, (), "inside the `custom_jvp_call` at .*test_edits.py"),
        (lambda x: jax.vmap(looped)(jnp.stack([x, x])), [0], "each lane its own steps"),
        (scan3, (), "inside the `scan` .* one step of a loop"),
    ],
)
def test_refusals(f, steps, message):
    jaxpr = jax.make_jaxpr(f)(X)
    with pytest.raises(jh.HarvestError, match=message):
        split_after(jaxpr, find(jaxpr, "name", steps))


def test_other_refusals():
    jaxpr = jax.make_jaxpr(with_ref)(X)
    with pytest.raises(jh.HarvestError, match="while a `Ref` that it made is in use"):
        split_after(jaxpr, find(jaxpr, "name"))
    with pytest.raises(jh.HarvestError, match="The program has nothing at"):
        Program(jaxpr).jaxpr_at((BodyAddress(0),))
    jaxpr = jax.make_jaxpr(scan3)(X)
    with pytest.raises(jh.HarvestError, match="step 1 cannot be edited alone"):
        negated_after(jaxpr, find(jaxpr, "name", [1]))


@pytest.mark.slow
def test_halves_keep_keys_constants_and_sites():
    def f(key, x):
        def step(carry, _):
            key, x = carry
            key, noise = jax.random.split(key)
            y = checkpoint_name(x * W[0], "mark") + jax.random.normal(noise)
            return (key, jh.sow(y.sum(), "sum", mode="append")), 1.0

        layer = jax.checkpoint(
            lambda key, x: lax.scan(step, (key, x), length=3), prevent_cse=(True, False)
        )
        (_, x), ones = layer(key, x)
        return [x, ones]

    def resumed(key, x):
        jaxpr = jax.make_jaxpr(functools.partial(f, key))(x)  # It closes over a tracer.
        halves = split_after(jaxpr, find(jaxpr, "name", [1]))
        value, _, *residuals = jaxpr_as_fun(halves.before)(x)
        return jaxpr_as_fun(halves.after)(value, *residuals, *[x] * len(halves.inputs))

    got, want = (jax.jit(jh.call_and_reap(g))(jax.random.key(0), X) for g in (resumed, f))
    assert_close(got[0], want[0])
    np.testing.assert_allclose(got[1]["sum"], want[1]["sum"], rtol=1e-5)
