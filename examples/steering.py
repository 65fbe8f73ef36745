"""Steers Hugging Face's SmolLM2, unmodified, by adding a vector at one layer while it generates.

The whole generation is one compiled program, with a cache of fixed size. It runs each block on the
prompt, and then in a loop for each further token. `split=True` makes those the sites `resid/0`
and `resid/1`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import transformers
from absl import app, flags, logging

import jaxharvest as jh

_MODEL = flags.DEFINE_string(
    "checkpoint", "HuggingFaceTB/SmolLM2-135M-Instruct", "A Llama on the Hub, or a folder."
)
_PROMPT = flags.DEFINE_string("prompt", "Yesterday I went out, and I saw", "The text to continue.")
_TOPIC = flags.DEFINE_string("topic", "wedding", "The word to steer towards.")
_LAYER = flags.DEFINE_integer("layer", 15, "The block after which to add it.", lower_bound=0)
_STRENGTH = flags.DEFINE_float("strength", 0.7, "The vector's multiplier.")
_TOKENS = flags.DEFINE_integer("tokens", 16, "How many tokens to generate.", lower_bound=2)
BLOCKS = {"resid": "model/layers/*"}


def generate(apply, config, count, weights, ids):
    """Greedy decoding. Returns the new tokens, `[count, batch]`."""

    def predict(ids, cache):
        out = apply(weights, ids, cache=cache, logits_to_keep=1)
        return out.logits.argmax(-1), out.cache

    def step(carry, _):
        token, cache = predict(*carry)
        return (token, cache), token[:, 0]

    first, cache = predict(ids, transformers.StaticCache(config, ids.shape[1] + count))
    _, later = jax.lax.scan(step, (first, cache), length=count - 1)
    return jnp.concatenate([first.T, later])


def steered(generate, weights, ids, layer, vector):
    """Returns the new tokens, and the residuals `[count, layer, width]` that made each."""
    # The first position is an attention sink, and is best left alone.
    plants = {"resid/0": jh.at[layer, :, 1:].add(vector), "resid/1": jh.at[:, layer].add(vector)}
    tokens, reaps = jh.harvest(jh.tap(generate, BLOCKS, split=True))(plants, weights, ids)
    on_prompt, in_loop = reaps["resid/0"][None, :, 0, -1], reaps["resid/1"][:, :, 0, 0]
    return tokens[:, 0], jnp.concatenate([on_prompt, in_loop])


def main(_):
    model = transformers.AutoModelForCausalLM.from_pretrained(_MODEL.value, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(_MODEL.value)
    apply, weights = jh.interop.from_torch(model)
    layer, ids = _LAYER.value, np.array([tokenizer.encode(_PROMPT.value)])
    if layer >= (depth := model.config.num_hidden_layers) or ids.shape[1] < 2:
        raise app.UsageError(f"Give a --layer below {depth}, and 2 or more tokens.")

    read = jax.jit(jh.reap(jh.tap(apply, BLOCKS), select=jh.at[layer, 0, -1]))
    topic, neutral = (
        read(weights, np.array([tokenizer.encode(f"It is about the {word}")]))["resid"]
        for word in (_TOPIC.value, "thing")
    )
    direction = topic - neutral
    decode = functools.partial(generate, apply, model.config, _TOKENS.value)
    run = jax.jit(functools.partial(steered, decode), static_argnums=2)
    for strength in (0.0, _STRENGTH.value):
        tokens, residuals = run(weights, ids, layer, strength * direction)
        along = residuals[:, layer] @ direction / (direction @ direction)
        print(f"Strength {strength}: {_PROMPT.value + tokenizer.decode(tokens)!r}")
        print("  Each new token's residual along the vector:", *(f"{x:.1f}" for x in along))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
