"""Finds GPT-2's induction heads from its attention patterns, and ablates them.

An induction head looks back at the token that followed the current one last time. On random
tokens that are repeated, that is the only way to predict the second half.
"""

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxharvest as jh

_MODEL = flags.DEFINE_string("model", "openai-community/gpt2", "A model on the Hub, or a folder.")
_TOP = flags.DEFINE_integer("top", 5, "How many heads to ablate.", lower_bound=1)
_SEED = flags.DEFINE_integer("seed", 0, "Seeds the tokens, and the heads chosen for comparison.")
LENGTH, BATCH = 32, 4


def repeated_tokens(tokenizer, rng):
    """The start token, then random tokens twice."""
    start = tokenizer.token_to_id("<|endoftext|>")
    tokens = rng.integers(start, size=(BATCH, LENGTH))
    return np.concatenate([np.full((BATCH, 1), start), tokens, tokens], 1)


def repeat_loss(params, tokens):
    """The loss on the repeated half, but for its first token, which nothing predicts."""
    logits = gpt2.forward(params, tokens)[:, LENGTH + 1 : -1]
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[:, LENGTH + 2 :, None], 2).mean()


@jax.jit
def induction_scores(params, tokens):
    """For each `[layer, head]`, the mean attention to the token after the previous occurrence."""

    def score(attention):  # Runs inside the scan, so no layer's pattern is kept.
        return jnp.diagonal(attention[:, :, LENGTH + 1 :, 2:], axis1=2, axis2=3).mean((0, 2))

    return jh.reap(gpt2.forward, allowlist="attention", reduce=score)(params, tokens)["attention"]


@jax.jit
def loss_without(params, tokens, layers, heads):
    """The layers and heads are traced, so one compiled program serves them all."""
    return jh.plant(repeat_loss)({"heads": jh.at[layers, :, :, heads].set(0.0)}, params, tokens)


def main(_):
    logging.info("Loading %s", _MODEL.value)
    params, tokenizer = gpt2.load(_MODEL.value)
    rng, count = np.random.default_rng(_SEED.value), _TOP.value
    tokens = repeated_tokens(tokenizer, rng)

    scores = np.asarray(induction_scores(params, tokens))
    if 2 * count > scores.size:
        raise app.UsageError(f"--top can be at most {scores.size // 2} for this model.")
    best, others = np.split(np.argsort(-scores, axis=None), [count])

    def ablate(heads):
        return loss_without(params, tokens, *np.unravel_index(heads, scores.shape))

    print("head   score  loss without it")
    for index in best:
        layer, head = np.unravel_index(index, scores.shape)
        print(f"{f'{layer}.{head}':5}  {scores[layer, head]:5.2f}  {ablate([index] * count):15.2f}")
    print(f"\nLoss on the repeated half: {jax.jit(repeat_loss)(params, tokens):.2f}")
    print(f"Without these {count} heads: {ablate(best):.2f}")
    chance = [f"{ablate(rng.choice(others, count, replace=False)):.2f}" for _ in range(3)]
    print(f"Without {count} others, chosen at random: {', '.join(chance)}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
