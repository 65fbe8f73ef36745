"""Harvests against the same programs written by hand, and with Flax linen's own `sow`."""

import functools
import itertools

import flax.linen as nn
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


class Unrolled(nn.Module):
    def __call__(self, ws, h):
        for w in ws:
            self.sow("intermediates", "h", h := block(h, w))
        return h


class Scanned(nn.Module):
    keep: object = lambda h: h

    def __call__(self, ws, h):
        def step(module, h, w):
            module.sow("intermediates", "h", self.keep(h := block(h, w)))
            return h, None

        return nn.scan(step, variable_axes={"intermediates": 0})(self, h, ws)[0]


class Nested(nn.Module):
    def __call__(self, depth, h):
        if depth:
            scan = functools.partial(nn.scan, variable_axes={"intermediates": 0}, length=2)
            return scan(lambda module, h, _: (module(depth - 1, h), None))(self, h, None)[0]
        self.sow("intermediates", "h", h := jnp.sin(h))
        return h


class Unused(nn.Module):
    def __call__(self, h):
        self.sow("intermediates", "h", h := h + 1)
        return h


def by_flax(module):
    def run(*args):
        h, state = module.apply({}, *args, mutable="intermediates")
        kept = state["intermediates"]["h"]
        return h, {"h": jnp.stack(kept) if len(kept) > 1 else kept[0]}

    return run


def tracing(f):
    # A new function each time, or JAX would answer from its cache.
    return lambda *args: jax.jit(lambda *args: f(*args)).trace(*args) and None


def rows(rounds):
    stacked = jax.random.normal(jax.random.key(0), (LAYERS, 2, WIDTH, WIDTH)) / WIDTH
    listed, x = [tuple(w) for w in stacked], jax.random.normal(jax.random.key(1), (BATCH, WIDTH))

    def called(case, functions, *args, wrap=lambda f: f, rounds=rounds, **options):
        """`functions` are ours, the one by hand, and Flax's if it can do the job."""
        ours, by_hand, *flax = (functools.partial(wrap(f), *args) for f in functions)
        return compare(case, ours, by_hand, flax=flax and flax[0], rounds=rounds, **options)

    jitted = functools.partial(called, wrap=jax.jit, limit=1.05)
    traced = functools.partial(called, wrap=tracing, limit=2)

    def select(ws, h, layer):
        return jh.call_and_reap(scanned, select={"h": jh.at[layer]})(ws, h)

    def ablate(ws, h, layer):
        return jh.plant(scanned)({"h": jh.at[layer, :, 7].set(0.0)}, ws, h)

    layers = jh.call_and_reap(unrolled), unrolled_by_hand, by_flax(Unrolled())
    scans = jh.call_and_reap(scanned), scanned_by_hand, by_flax(Scanned())
    reduced = (
        jh.call_and_reap(scanned, reduce=jnp.linalg.norm),
        functools.partial(scanned_by_hand, keep=jnp.linalg.norm),
        by_flax(Scanned(jnp.linalg.norm)),
    )
    unused = lambda h: mark(h + 1), lambda h: h + 1, functools.partial(Unused().apply, {})
    deep = jh.call_and_reap(nested), nested_by_hand, by_flax(Nested())
    deep, small = [functools.partial(f, 8) for f in deep], jnp.ones(4)

    yield jitted("run: reap 24 layers", layers, listed, x, limit=1.03, rounds=3 * rounds)
    yield jitted("run: reap a scan", scans, stacked, x)
    yield jitted("run: reduce in a scan", reduced, stacked, x)
    yield jitted("run: select one layer", (select, selected_by_hand), stacked, x, 5)
    yield jitted("run: ablate one layer", (ablate, ablated_by_hand), stacked, x, 5)
    yield compare_temporaries("temporaries: reduce", *reduced[:2], stacked, x, limit=1.05)
    yield compare_temporaries(
        "temporaries: select", select, selected_by_hand, stacked, x, 5, limit=1.05
    )
    yield jitted("dispatch: an unused sow", unused, small, calls=500)
    yield traced("trace: reap 24 layers", layers, listed, x, limit=1.5)
    yield traced("trace: reap a scan", scans, stacked, x)
    yield traced("trace: ablate one layer", (ablate, ablated_by_hand), stacked, x, 5)
    yield traced("trace: reap 8 nested scans", deep, small, limit=4, rounds=rounds // 5 + 1)

    tiny, x = [tuple(w) for w in stacked[:, :, :8, :8]], x[:2, :8]
    inner, by_hand = jax.jit(unrolled), jax.jit(unrolled_by_hand)
    of_a_jit = jh.call_and_reap(inner), by_hand, by_flax(nn.jit(Unrolled)())
    around = jh.call_and_reap(lambda *args: inner(*args)), by_hand
    yield called("un-jitted: reap a jit", of_a_jit, tiny, x, calls=10, limit=3)
    yield called("un-jitted: reap code that calls a jit", around, tiny, x, calls=10, limit=10)
    yield called("un-jitted: reap 24 layers", layers, tiny, x, limit=10)


def light_layers(rounds):
    """Layers so small that the cost of each sow shows, against the same code outside a harvest."""
    ws, x = list(jax.random.normal(jax.random.key(0), (LAYERS, 128, 128)) / 11), jnp.ones((16, 128))

    def stacked(ws, x):
        for w in ws:
            x = mark(jnp.tanh(x @ w))
        return x

    def named(ws, x):
        for i, w in enumerate(ws):
            x = jh.sow(jnp.tanh(x @ w), f"h{i}")
        return x

    def edited(ws, x):
        return jh.plant(stacked)({"h": jh.at[5].multiply(1.0)}, ws, x)

    def compared(case, ours, plain, wrap, limit=None):
        ours, plain = (functools.partial(wrap(f), ws, x) for f in (ours, plain))
        return compare(case, ours, plain, rounds=rounds, calls=5, limit=limit)

    for what, wrap, limit in (("un-jitted", lambda f: f, 3), ("trace", tracing, 1.7)):
        for how, f in (("one name", stacked), ("24 names", named)):
            ours = lambda ws, x, f=f: jh.call_and_reap(f)(ws, x)[0]  # noqa: E731
            yield compared(f"{what}: reap 24 light layers, {how}", ours, f, wrap, limit)
        yield compared(f"{what}: edit one of 24 light layers", edited, stacked, wrap)


def main(_):
    return report(itertools.chain(rows(ROUNDS.value), light_layers(ROUNDS.value)), flax=True)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
