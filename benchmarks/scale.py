"""Time and memory at ten times the size, and after ten times the calls."""

import functools
import gc
import resource
import sys
import tempfile
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from harvest import block, mark, scanned
from timing import Row, compare, report

import jaxharvest as jh


def named(count, h):
    return functools.reduce(lambda h, i: jh.sow(h + 1, f"h{i}"), range(count), h)


def layers(count, h):
    return functools.reduce(lambda h, _: mark(block(h, (h, h))), range(count), h).sum()


def planted(count, h):
    return jh.plant(named)({f"h{i}": jnp.sin for i in range(count)}, count, h)


def chained(count, h, traced=False):
    """A Python loop, and a chain of edits with a step for each of its executions."""
    edit = functools.reduce(lambda edit, i: edit.at[i].add(1.0), range(count), jh)
    plant = jh.plant(lambda h: functools.reduce(lambda h, _: mark(h + 1), range(count), h))
    return (jax.jit(plant) if traced else plant)({"h": edit}, h)


def long_scan(count, index, edits=False, grad=False):
    """Times the compiled program of an index array as long as its scan."""

    def run(at, xs):
        if edits:
            return jh.plant(lambda: jax.lax.map(mark, xs))({"h": at.add(1.0)})
        return jh.reap(lambda: jax.lax.map(mark, xs), select=at)()

    def loss(at, xs):
        return jnp.sin(jax.tree.leaves(run(at, xs))[0]).sum()

    rows = np.random.default_rng(0).integers(count, size=count)
    compiled = jax.jit(jax.grad(loss, 1) if grad else run)
    return functools.partial(compiled, jh.at[index(rows)], jnp.ones((count, 8)))


def indexed_scans(count=2_000, grad=False):
    for case, *how in (
        ("select rows", lambda rows: rows),
        ("select elements", lambda rows: (rows, rows % 8)),
        ("edit rows", lambda rows: rows, True),
    ):
        large, small = (long_scan(n, *how, grad=grad) for n in (10 * count, count))
        case = f"{'gradient' if grad else 'run'}: {case} of a scan, {10 * count:,} over {count:,}"
        yield compare(case, large, small, rounds=5, limit=15)  # Sorting and searching add a log.


def without_gc(case, large, small, limit):
    """Full collections begin only once a program is large, which would bend the line."""
    gc.disable()
    row = compare(case, large, small, rounds=3, limit=limit, tidy=gc.collect)
    gc.enable()
    return row


def nested_whiles(depth, x):
    def lane(x):
        step = lambda c: (c[0] + 1, nested_whiles(depth - 1, c[1]))  # noqa: E731
        return jax.lax.while_loop(lambda c: c[0] < x, step, (0.0, x))[1]

    return jax.vmap(lane)(x[None])[0] if depth else mark(x + 1)


def nesting(depth=6):
    """JAX itself batches all the inner loops again at each level, so it is the yardstick."""

    def trace(f, depth):
        jax.eval_shape(lambda x: f(depth, x), 1.0)

    for case, f in (("JAX alone", nested_whiles), ("reap", jh.reap(nested_whiles, capacity=2))):
        large, small = (functools.partial(trace, f, n) for n in (2 * depth, depth))
        case = f"trace: {2 * depth} nested vmap(while_loop) over {depth}, {case}"
        yield without_gc(case, large, small, limit=None if f is nested_whiles else 6)


def many_names(count=1_000):
    def reader(count, folder):
        names = [f"h{i}" for i in range(count)]
        f = functools.partial(dict.fromkeys, names)
        store = jh.collect(f, np.ones((2, 8, 4)), folder, outputs=True, missing="ignore")
        return lambda: list(store.rows([f"outputs/{name}" for name in names], 8))

    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        large, small = reader(10 * count, a), reader(count, b)
        yield without_gc(f"rows: {10 * count:,} names over {count:,}", large, small, limit=12)


def peak(f):
    """Of Python's own memory, in MiB."""
    tracemalloc.start()
    try:
        f()
        return tracemalloc.get_traced_memory()[1] / 2**20
    finally:
        tracemalloc.stop()


def growth(case, f, count):
    def trace(count):
        jax.eval_shape(lambda h: f(count, h), jnp.ones((8, 8)))

    large, small = (functools.partial(trace, n) for n in (10 * count, count))
    case = f"{10 * count:,} {case} over {count:,}"
    yield without_gc(f"trace: {case}", large, small, limit=12)
    a, b = peak(large), peak(small)
    yield Row(f"memory: {case}", a, b, a / b, "MiB", 12)


def repetition():
    ws, x, model, compiled = jnp.ones((2, 2, 8, 8)), jnp.ones((2, 8)), jax.jit(scanned), []

    def listener(event, duration, **_):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    def after(calls):
        for i in range(calls):
            jh.reap(model, allowlist=["h"])(ws, x)
            jh.harvest(lambda v=x + i: model(ws, v))({"h": lambda h, v=x * i: h + v})
        gc.collect()
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return sys.getallocatedblocks() / 1000, resident / 1024, len(compiled)

    jax.monitoring.register_event_duration_secs_listener(listener)
    measures = (
        ("Python's allocations", "k", 1.01),
        ("peak memory", "MiB", 1.02),
        ("programs", "", 1),
    )
    for (what, unit, limit), b, a in zip(measures, after(1_000), after(9_000), strict=True):
        yield Row(f"{what}: 10,000 calls over 1,000", a, b, a / b, unit, limit)


def rows():
    yield from repetition()  # First, while the process's peak is its own.
    yield from growth("sites", jh.reap(named), 1_000)
    yield from growth("plants", planted, 1_000)
    yield from growth("layers", jh.reap(layers), 100)
    yield from growth("layers with gradients", jh.reap_grads(layers), 100)
    yield from growth("chained edits", chained, 200)
    yield from growth("traced chained edits", functools.partial(chained, traced=True), 200)
    yield from indexed_scans()
    yield from indexed_scans(grad=True)
    yield from many_names()
    yield from nesting()


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(), sides=("large", "small")))
