"""Size, repetition and threads. Work is counted in calls and objects, never timed."""

import concurrent.futures
import functools
import gc
import sys
import threading
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, eager, loop, same
from jax import lax

import jaxharvest as jh
from jaxharvest import state

X = np.ones(2, np.float32)


def unrolled(n, layer):
    return lambda x: functools.reduce(lambda h, i: layer(h + 1, f"s{i}_"), range(n), x).sum()


def in_scope(h, name):
    return jh.nest(jh.sow, scope=name)(h, "h")


def names(n, form="{}"):
    return dict.fromkeys((form.format(f"s{i}_") for i in range(n)), 0.0)


SIZED = {
    "sites": lambda n: jh.reap(unrolled(n, jh.sow), allowlist=list(names(n))),
    "sites in a jit": lambda n: jh.reap(jax.jit(unrolled(n, jh.sow))),
    "executions": lambda n: jh.reap(unrolled(n, lambda h, _: append(h))),
    "plants": lambda n: functools.partial(jh.plant(unrolled(n, jh.sow)), names(n)),
    "patterns": lambda n: functools.partial(jh.plant(unrolled(n, in_scope)), names(n, "{}*/h")),
    "taps": lambda n: jh.reap(jh.tap(unrolled(n, lambda h, s: jax.named_call(jnp.sin, name=s)(h)))),
    "variables": lambda n: functools.partial(
        state.pure(unrolled(n, lambda h, s: h * state.variable(s, lambda: 1.0))), {}, 0
    ),
}


def calls_made(f):
    """Of Python functions and of builtins."""
    count = [0]

    def profile(frame, event, arg):
        count[0] += 1

    sys.setprofile(profile)
    try:
        f()
    finally:
        sys.setprofile(None)
    return count[0]


@pytest.mark.sample(1)
@pytest.mark.parametrize("case", SIZED)
def test_work_grows_linearly(case):
    def work(n):
        return calls_made(lambda: jax.make_jaxpr(SIZED[case](n))(X))

    _, small, large = map(work, (2, 30, 300))
    assert large < 10.3 * small


def test_an_unjitted_buffer_is_written_in_place():
    def f(x):
        for _ in range(4):
            append(x)
            (buffer,) = (a for a in jax.live_arrays() if a.shape == (7, 13))
            addresses.add(buffer.unsafe_buffer_pointer())

    addresses = set()
    same(jh.reap(f, capacity=7)(jnp.ones(13))["h"].values[:, 0], [1, 1, 1, 1, 0, 0, 0])
    assert len(addresses) == 1


NESTS = [
    lambda f: lambda x: loop(f, x, 1),
    jax.jit,
    lambda f: lambda x: lax.cond(x.sum() > 0, f, lambda x: x, x),
    jax.checkpoint,
    lambda f: lambda x: lax.while_loop(lambda s: s[0], lambda s: (~s[0], f(s[1])), (True, x))[1],
]


def test_control_flow_nests_thirty_deep():
    def innermost(x):
        return jh.sow(x + 1, "h", mode="clobber") * 2

    f = functools.reduce(lambda f, nest: nest(f), NESTS * 6, innermost)
    with jax.checking_leaks():
        same(jh.harvest(f)({"h": lambda h: h + 5}, X), (14 * X, {"h": 7 * X}))


@jax.jit
def model(x):
    return loop(lambda h: append(h + 1), x, 3)


def tapped(x):
    return jax.named_call(jnp.sin, name="s")(x)


FRESH = {
    "reap": lambda v: jh.reap(model, allowlist=["h"])(v),
    "reap of a closure": lambda v: jh.reap(lambda: model(v), reduce=lambda h: h + v)(),
    "function plant": lambda v: jh.plant(model)({"h": lambda h: h * v}, X),
    "edit": lambda v: jh.harvest(model)({"h": jh.at[1].set(v)}, X),
    "tap": lambda v: jh.reap(jh.tap(lambda x: tapped(x * v)))(X),
    "gradients": lambda v: jh.reap_grads(lambda x: jh.sow(x * v, "h").sum())(X),
    "inverse": lambda v: jh.inverse_and_ildj(lambda x: jnp.exp(x * v))(X),
    "state": lambda v: state.pure(lambda: state.variable("w", lambda: v) + v)({}, 0),
    "handler": lambda v: jh.handle(tapped, {"sin": lambda n, x, **_: (x * v, n + 1)})(0, X),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", FRESH)
def test_calls_with_fresh_closures_leave_nothing_behind(case):
    def run(times):
        refs = []
        for i in range(times):
            FRESH[case](v := jnp.asarray(X + i))
            refs.append(weakref.ref(v))
        return refs

    def objects():
        gc.collect()
        return len(gc.get_objects())

    run(3)
    before = objects()
    with compilations() as events:
        refs = run(60)
    assert objects() - before < 2 * len(refs)  # The weak references count once.
    assert (events, [ref() for ref in refs]) == ([], [None] * len(refs))


# An inverse's graph refers to itself, so what that captures waits for the collector.
PROMPT = {case: f for case, f in FRESH.items() if case != "inverse"} | {
    "first_nan": lambda v: jh.first_nan(lambda x: jnp.log(-x * v))(X),
    "sweep": lambda v: jh.sweep(lambda x: jh.sow(x * v, "h").sum(), "h", axes=0)(X),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("case", PROMPT)
def test_captured_arrays_are_freed_without_the_garbage_collector(case):
    PROMPT[case](jnp.asarray(X + 1))
    gc.disable()
    try:
        PROMPT[case](v := jnp.asarray(X + 2))
        ref = weakref.ref(v)
        del v
        assert ref() is None
    finally:
        gc.enable()


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrap", [eager, jax.jit])
def test_threads_see_only_their_own_harvests(wrap):
    together = threading.Barrier(8, timeout=120)

    @jax.jit
    def shared(x):
        return functools.reduce(lambda h, tag: jh.sow(h + 1, "h", tag=tag), range(4), x)

    def f(x):
        together.wait()  # So that all eight harvests are open at once.
        return shared(jh.sow(x, "own", tag=0))

    def work(i):
        tag, x = i % 4, 100.0 * i
        for turn in range(3):
            harvest = jh.harvest(f, tag=tag, allowlist="h")
            out, reaps = wrap(lambda v, run=harvest: run({"h": lambda h: h + v}, x))(i + turn)
            same((out, reaps), (x + 4 + i + turn, {"h": x + tag + 1 + i + turn}))
            same(jh.reap(shared, tag=tag)(x), {"h": x + tag + 1})

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
