"""Exact sweeps, against whole runs of the metric and against a hand-written `lax.map`."""

import functools

import harvest
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, logging
from jax import lax
from timing import ROUNDS, compare, compare_temporaries, report

import jaxharvest as jh


def metric(ws, h):
    return jnp.square(harvest.scanned(ws, h)).mean()


def unrolled(ws, h):
    for w in ws:
        h = jh.sow(harvest.block(h, w), "h", mode="append")
    return jnp.square(h).mean()


def at_the_input(ws, h):
    return metric(ws, jh.sow(h, "input"))


def recurrent(w, xs):
    def step(h, x):
        return jh.sow(jnp.tanh(h @ w + x), "h", mode="append"), None

    return lax.scan(step, xs[0], xs)[0].sum()


def slices_by_hand(ws, h, batch_size):
    def run(index):
        layer, row = jnp.divmod(index, len(h))

        def step(carry, w):
            i, h = carry
            h = harvest.block(h, w)
            return (i + 1, h.at[row].set(jnp.where(i == layer, 0, h[row]))), None

        return jnp.square(lax.scan(step, (0, h), ws)[0][1]).mean()

    return lax.map(run, jnp.arange(len(ws) * len(h)), batch_size=batch_size).reshape(len(ws), -1)


def inputs_by_hand(ws, h):
    return jax.vmap(lambda unit: metric(ws, h.at[:, unit].set(0)))(jnp.arange(h.shape[1]))


def steps_by_hand(w, xs):
    def run(zeroed):
        def step(h, row):
            return jnp.where(row[0] == zeroed, 0, jnp.tanh(h @ w + row[1])), None

        return lax.scan(step, xs[0], (jnp.arange(len(xs)), xs))[0].sum()

    return jax.vmap(run)(jnp.arange(len(xs)))


def normal(*shape):
    return jax.random.normal(jax.random.key(len(shape)), shape)


def layers(rounds):
    """A patch for each of 24 layers. The runs that it is compared with patch nothing."""
    ws, h = normal(24, 2, 512, 512) / 45, normal(256, 512)
    for case, f, args in [("scanned", metric, (ws, h)), ("unrolled", unrolled, (list(ws), h))]:
        ours, whole = jh.sweep(f, "h", axes=0, value=h, progress=False), jax.jit(f)
        pair = functools.partial(ours, *args), lambda f=whole, a=args: [f(*a) for _ in ws]
        yield compare(f"run: 24 {case} layers, over 24 runs", *pair, rounds=rounds, limit=0.6)
        yield compare_temporaries("temporaries: the same, over one run", ours, f, *args)


def against_hand_written(case, ours, by_hand, args, rounds, limit):
    runs = [functools.partial(f, *args) for f in (ours, jax.jit(by_hand))]
    np.testing.assert_allclose(runs[0](), runs[1](), rtol=1e-3, atol=1e-4)
    yield compare(f"run: {case}", *runs, rounds=rounds, limit=limit)
    yield compare_temporaries("temporaries: the same", ours, by_hand, *args)


def rows():
    rounds = ROUNDS.value // 10 + 1
    yield from layers(rounds)
    sweep = functools.partial(jh.sweep, progress=False)
    ws, h = normal(12, 2, 256, 256) / 32, normal(12, 16, 256)
    for size in (None, 8):
        ours = sweep(metric, "h", axes=(0, 1), batch_size=size)
        by_hand = functools.partial(slices_by_hand, batch_size=size)
        case = f"12 x 12 slices, batch_size={size}"
        yield from against_hand_written(case, ours, by_hand, (ws, h), rounds, 1.1)

    # The hard cases: nothing lies before the patch, or a step costs less than its bookkeeping.
    ours, args = sweep(at_the_input, "input", axes=1), (ws, h[0])
    for case, f, limit in [("256 inputs", jax.jit(ours), 1.1), ("un-jitted", ours, None)]:
        yield from against_hand_written(case, f, inputs_by_hand, args, rounds, limit)
    ours, args = jax.jit(sweep(recurrent, "h", axes=0)), (normal(16, 16) / 4, normal(1000, 16))
    yield from against_hand_written("1,000 tiny steps", ours, steps_by_hand, args, rounds, None)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows()))
