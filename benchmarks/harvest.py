"""Harvests against the same programs written by hand."""

import functools

import jax
import jax.numpy as jnp
from absl import app, logging
from jax import lax
from timing import ROUNDS, compare, compare_temporaries, report

import jaxharvest as jh

LAYERS, WIDTH, BATCH = 24, 256, 128


def block(h, w):
    normal = (h - h.mean(-1, keepdims=True)) * lax.rsqrt(h.var(-1, keepdims=True) + 1e-5)
    return h + jax.nn.gelu(normal @ w[0]) @ w[1]


def mark(h):
    return jh.sow(h, "h", mode="append")


def unrolled(ws, h):
    for w in ws:
        h = mark(block(h, w))
    return h


def unrolled_by_hand(ws, h):
    kept = []
    for w in ws:
        h = block(h, w)
        kept.append(h)
    return h, {"h": jnp.stack(kept)}


def scanned(ws, h):
    return lax.scan(lambda h, w: (mark(block(h, w)), None), h, ws)[0]


def scanned_by_hand(ws, h, keep=lambda h: h):
    h, kept = lax.scan(lambda h, w: (y := block(h, w), keep(y)), h, ws)
    return h, {"h": kept}


def selected_by_hand(ws, h, layer):
    def step(carry, w):
        i, h, kept = carry
        h = block(h, w)
        return (i + 1, h, jnp.where(i == layer, h, kept)), None

    return lax.scan(step, (0, h, jnp.zeros_like(h)), ws)[0][1:]


def ablated_by_hand(ws, h, layer):
    def step(carry, w):
        i, h = carry
        h = block(h, w)
        return (i + 1, h.at[:, 7].set(jnp.where(i == layer, 0, h[:, 7]))), None

    return lax.scan(step, (0, h), ws)[0][1]


def nested(depth, h):
    if not depth:
        return mark(jnp.sin(h))
    return lax.scan(lambda h, _: (nested(depth - 1, h), None), h, length=2)[0]


def nested_by_hand(depth, h):
    if not depth:
        return (jnp.sin(h),) * 2
    return lax.scan(lambda h, _: nested_by_hand(depth - 1, h), h, length=2)


def rows(rounds):
    stacked = jax.random.normal(jax.random.key(0), (LAYERS, 2, WIDTH, WIDTH)) / WIDTH
    listed, x = [tuple(w) for w in stacked], jax.random.normal(jax.random.key(1), (BATCH, WIDTH))

    def jitted(case, ours, by_hand, *args, **options):
        ours, by_hand = (functools.partial(jax.jit(f), *args) for f in (ours, by_hand))
        return compare(case, ours, by_hand, rounds=rounds, limit=1.05, **options)

    def traced(case, ours, by_hand, *args, limit=2):
        # A new function each time, or JAX would answer from its cache.
        ours, by_hand = (
            lambda f=f: jax.jit(lambda *args: f(*args)).trace(*args) and None
            for f in (ours, by_hand)
        )
        return compare(case, ours, by_hand, rounds=rounds, limit=limit)

    def select(ws, h, layer):
        return jh.call_and_reap(scanned, select={"h": jh.at[layer]})(ws, h)

    def ablate(ws, h, layer):
        return jh.plant(scanned)({"h": jh.at[layer, :, 7].set(0.0)}, ws, h)

    reap_unrolled, reap_scanned = jh.call_and_reap(unrolled), jh.call_and_reap(scanned)
    reduced = jh.call_and_reap(scanned, reduce=jnp.linalg.norm)
    reduced_by_hand = functools.partial(scanned_by_hand, keep=jnp.linalg.norm)

    yield jitted("run: reap 24 layers", reap_unrolled, unrolled_by_hand, listed, x)
    yield jitted("run: reap a scan", reap_scanned, scanned_by_hand, stacked, x)
    yield jitted("run: reduce in a scan", reduced, reduced_by_hand, stacked, x)
    yield jitted("run: select one layer", select, selected_by_hand, stacked, x, 5)
    yield jitted("run: ablate one layer", ablate, ablated_by_hand, stacked, x, 5)
    yield compare_temporaries(
        "temporaries: reduce", reduced, reduced_by_hand, stacked, x, limit=1.05
    )
    yield compare_temporaries(
        "temporaries: select", select, selected_by_hand, stacked, x, 5, limit=1.05
    )
    small = jnp.ones(4)
    yield jitted(
        "dispatch: an unused sow", lambda h: mark(h + 1), lambda h: h + 1, small, calls=500
    )
    yield traced("trace: reap 24 layers", reap_unrolled, unrolled_by_hand, listed, x)
    yield traced("trace: reap a scan", reap_scanned, scanned_by_hand, stacked, x)
    yield traced("trace: ablate one layer", ablate, ablated_by_hand, stacked, x, 5)
    deep = (functools.partial(f, 8) for f in (jh.call_and_reap(nested), nested_by_hand))
    yield traced("trace: reap 8 nested scans", *deep, small, limit=None)

    tiny, x = [tuple(w) for w in stacked[:, :, :8, :8]], x[:2, :8]
    for case, wrap in (("un-jitted reap of a jit", jax.jit), ("un-jitted reap", lambda f: f)):
        pair = (jh.call_and_reap(wrap(unrolled)), wrap(unrolled_by_hand))
        yield compare(case, *(functools.partial(f, tiny, x) for f in pair), rounds=rounds)


def main(_):
    return report(rows(ROUNDS.value))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
