"""`accumulate` on GPT-2's neurons, against the forward passes alone.

Run with `make bench`. Downloads GPT-2.
"""

import functools

import gpt2
import jax
import numpy as np
from absl import app, logging
from timing import ROUNDS, compare, report

import jaxharvest as jh

TOKENS = dict(axes=(1, 2))  # The site is [layer, batch, position, neuron].
BOTH = {"mean": jh.stats.mean("mlp", **TOKENS), "best": jh.stats.top_k("mlp", 20, **TOKENS)}


def rows(params, rounds, shape=(8, 64), count=16):
    batches = np.random.default_rng(0).integers(len(params["tokens"]), size=(count, *shape))
    jitted = functools.partial(jax.jit(gpt2.forward), params)

    def logits(batch):
        """Python reads the result, so `accumulate` cannot skip it as it would for `jitted`."""
        return jitted(batch).block_until_ready()

    def versus(case, f, batches, limit=None):
        def bare():
            for batch in batches:
                f(batch).block_until_ready()

        ours = functools.partial(jh.accumulate, f, batches, BOTH, progress=False)
        return compare(case, ours, bare, rounds=rounds, limit=limit)

    yield versus(f"mean and top 20, {count} batches", logits, batches, 1.15)
    yield versus("the same, on the first batch alone", logits, batches[:1])
    yield versus("all batches, of a jit whose logits are not computed", jitted, batches)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(gpt2.load()[0], ROUNDS.value // 30 + 1), ("ours", "bare")))
