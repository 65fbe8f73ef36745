"""Hugging Face's Flax GPT-2 under `tap`, against the model alone and `output_hidden_states`.

Run with `make bench`. Downloads GPT-2, and needs transformers 4.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import transformers
from absl import app, logging
from timing import ROUNDS, compare, compare_temporaries, report

import jaxharvest as jh

CHECKPOINT = "openai-community/gpt2"
BLOCKS = {"resid": "**/h/*"}


def load():
    transformers.logging.set_verbosity_error()
    model = transformers.FlaxGPT2LMHeadModel.from_pretrained(CHECKPOINT)
    return model, jax.tree.map(jnp.asarray, model.params)


def plain(model, params, ids):
    return model(ids, params=params).logits


def own_hidden_states(model, params, ids):
    out = model(ids, params=params, output_hidden_states=True)
    return out.logits, out.hidden_states


def tapped(model, params, ids, scopes=("**/h/*:in", "**/ln_f")):
    """By default the same values: what enters each block, and what leaves the last norm."""
    f = jh.tap(functools.partial(plain, model), scopes)
    logits, reaps = jh.call_and_reap(f)(params, ids)
    return logits, tuple(reaps.values())


def rows(rounds):
    model, params = load()
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(2, 32))
    stacked, every = (functools.partial(tapped, scopes=s) for s in (BLOCKS, "**"))

    def tracing(f):  # A new function each time, so that JAX's cache misses.
        return lambda: jax.make_jaxpr(lambda *args: f(model, *args))(params, ids) and None

    # A full garbage collection takes half as long as a trace. Each round must get its share.
    for case, f in (("12 blocks under one name", stacked), ("every scope", every)):
        pair = tracing(f), tracing(plain)
        yield compare(f"trace: {case}", *pair, rounds=rounds // 12 + 1, calls=8, limit=2)
    theirs = functools.partial(own_hidden_states, model)
    for case, f in (("the hidden states", tapped), ("12 blocks under one name", stacked)):
        ours = functools.partial(f, model)
        jitted = (functools.partial(jax.jit(g), params, ids) for g in (ours, theirs))
        yield compare(f"run: {case}", *jitted, rounds=rounds, limit=1.05)
    ours = functools.partial(tapped, model)
    yield compare_temporaries(
        "temporaries: the hidden states", ours, theirs, params, ids, limit=1.05
    )


def main(_):
    return report(rows(ROUNDS.value))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
