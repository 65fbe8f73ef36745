"""`edge_effects` on GPT-2, in forward passes. `make peers` compares it with TransformerLens.

Run with `make bench`. Downloads GPT-2.
"""

import functools

import gpt2
import jax
import numpy as np
from absl import app, logging
from timing import ROUNDS, compare, report

import jaxharvest as jh

SENDERS = {"heads": (0, 3), "mlp": 0}
FEW = {"queries": (0, 3), "residual": jh.at[-1]}
ALL = FEW | {"keys": (0, 3), "values": (0, 3), "mlp_input": 0}


def metric(params, tokens):
    logits = gpt2.forward(params, tokens)[:, -1]
    return (logits[:, 0] - logits[:, 1]).mean()


def rows(params, rounds):
    for shape in (1, 15), (8, 15):
        tokens, donors = np.random.default_rng(0).integers(len(params["tokens"]), size=(2, *shape))
        values = jax.jit(jh.reap(gpt2.forward, allowlist=list(SENDERS)))(params, donors)
        forward = functools.partial(jax.jit(metric), params, tokens)
        for title, receivers, limit in ("queries and output", FEW, 15), ("all receivers", ALL, 25):
            edges = jh.edge_effects(metric, SENDERS, receivers, values=values)
            case = f"{shape[0]} x {shape[1]} tokens, {title}"
            ours = functools.partial(edges, params, tokens)
            yield compare(case, ours, forward, rounds=rounds, limit=limit)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows(gpt2.load()[0], ROUNDS.value // 20 + 1), ("ours", "one pass")))
