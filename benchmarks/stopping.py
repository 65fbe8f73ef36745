"""Reading an early layer of a scan, against the whole run and against code that stops by hand.

With `--gpt2` it also measures `examples/gpt2.py`, whose weights it downloads.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax import lax
from timing import ROUNDS, compare, compare_temporaries, report

import jaxharvest as jh

GPT2 = flags.DEFINE_bool("gpt2", False, "Whether to measure GPT-2 too.")
LAYERS, WIDTH, BATCH = 24, 512, 128


def layer(h, weights):
    up, down = weights
    h = h + jh.sow(jnp.tanh(h @ up), "hidden", mode="append") @ down
    return jh.sow(h, "residual", mode="append"), None


def model(weights, h):
    return lax.scan(layer, h, weights)[0]


def first(layer, count, weights, h):
    """Runs some layers, and reads each one's weights where they are."""

    def step(i, h):
        return layer(h, jax.tree.map(lambda w: w[i], weights))[0]

    return lax.fori_loop(0, count, step, h)


def third_hidden(weights, h):
    return jnp.tanh(first(layer, 2, weights, h) @ weights[0][2])


def sliced(weights, h):
    """The quickest way to differentiate three layers."""
    return model(jax.tree.map(lambda w: w[:3], weights), h)


def kept(weights, h):
    """Runs every layer, and keeps the result of the third."""

    def step(carry, row):
        h = layer(carry[0], row[1])[0]
        return (h, jnp.where(row[0] == 2, h, carry[1])), None

    return lax.scan(step, (h, jnp.zeros_like(h)), (jnp.arange(LAYERS), weights))[0]


def reading(f, name, index):
    return lambda *args: jh.reap(f, allowlist=name, select=jh.at[index])(*args)[name]


def gradient(f):
    return jax.grad(lambda *args: jax.tree.leaves(f(*args))[0].sum())


def measured(case, ours, by_hand, args, rounds, limit):
    """Checks that both give the same numbers, and compares their time and their memory."""
    runs = [functools.partial(jax.jit(f), *args) for f in (ours, by_hand)]
    for a, b in zip(*(jax.tree.leaves(run()) for run in runs), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-4 * np.abs(b).max())
    yield compare(f"run: {case}", *runs, rounds=rounds, limit=limit)
    yield compare_temporaries(f"memory: {case}", ours, by_hand, *args)


def equal_layers(rounds):
    rng = np.random.default_rng(0)
    shapes = (LAYERS, WIDTH, 4 * WIDTH), (LAYERS, 4 * WIDTH, WIDTH), (BATCH, WIDTH)
    *weights, h = (jnp.asarray(rng.normal(size=s) / 32, jnp.float32) for s in shapes)
    args, third = (weights, h), reading(model, "residual", 2)
    whole = functools.partial(jax.jit(model), *args)
    for case, f in [
        ("jit of reap", jax.jit(third)),
        ("reap of jit", reading(jax.jit(model), "residual", 2)),
    ]:
        run = functools.partial(f, *args)
        yield compare(f"run: third of 24, {case}, over all", run, whole, rounds=rounds, limit=0.2)

    # With light layers, the fixed cost of an un-jitted `reap` shows.
    light = [w[:, :256, :256] for w in weights], h[:, :256]
    pair = (functools.partial(f, *light) for f in (f, jax.jit(model)))
    yield compare("run: the same, with layers a sixteenth as heavy", *pair, rounds=rounds)

    def traced(i, *args):
        return reading(model, "residual", i)(*args)

    def and_result(*args):
        return jh.call_and_reap(model, allowlist="residual", select=jh.at[2])(*args)

    by_hand = functools.partial(first, layer)
    for case, ours, theirs, own in [
        ("third of 24", third, functools.partial(by_hand, 3), ()),
        ("inside the third", reading(model, "hidden", 2), third_hidden, ()),
        ("traced index", traced, lambda i, *args: by_hand(i + 1, *args), (2,)),
        ("gradient of the third", gradient(third), gradient(sliced), ()),
        ("third and the result", and_result, kept, ()),
    ]:
        yield from measured(case, ours, theirs, (*own, *args), rounds, 1.15)

    def build(f):
        jax.clear_caches()
        jax.jit(f).lower(*args).compile()

    builds = (functools.partial(build, f) for f in (and_result, kept))
    yield compare("trace and compile: third and the result", *builds, rounds=rounds // 10 + 1)


def real_model(rounds):
    import gpt2

    def by_hand(params, tokens):
        x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
        return first(gpt2._layer, 4, params["layers"], x)

    args = gpt2.load()[0], jax.random.randint(jax.random.key(0), (8, 64), 0, 50257)
    ours = reading(gpt2.forward, "residual", 3)
    yield from measured("layer 3 of GPT-2, 8 x 64 tokens", ours, by_hand, args, rounds, 1.15)


def rows(rounds):
    yield from equal_layers(rounds)
    if GPT2.value:
        yield from real_model(rounds // 5 + 1)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(ROUNDS.value)))
