"""Steers Hugging Face's GPT-2, unmodified, by adding a vector at one layer while it generates.

`generate` runs each block three times over: to set up its cache, on the prompt, and in a loop for
each further token. `split=True` makes those the sites `resid/0`, `resid/1` and `resid/2`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging

import jaxharvest as jh

try:
    import transformers
    from transformers import FlaxGPT2LMHeadModel
except ImportError as error:
    raise ImportError('This needs transformers 4. In a clone: pip install ".[models]"') from error

_MODEL = flags.DEFINE_string("checkpoint", "openai-community/gpt2", "On the Hub, or a folder.")
_PROMPT = flags.DEFINE_string("prompt", "Yesterday I went out, and I saw", "The text to continue.")
_TOPIC = flags.DEFINE_string("topic", "wedding", "The word to steer towards.")
_LAYER = flags.DEFINE_integer("layer", 6, "The block after which to add the vector.", lower_bound=0)
_STRENGTH = flags.DEFINE_float("strength", 0.7, "The vector's multiplier.")
_TOKENS = flags.DEFINE_integer("tokens", 16, "How many tokens to generate.", lower_bound=2)
BLOCKS = {"resid": "**/h/*"}


def load(source="openai-community/gpt2"):
    """Returns the model, its parameters and the tokenizer."""
    transformers.logging.set_verbosity_error()
    model = FlaxGPT2LMHeadModel.from_pretrained(source)
    params = jax.tree.map(jnp.asarray, model.params)
    return model, params, transformers.AutoTokenizer.from_pretrained(source)


@functools.partial(jax.jit, static_argnums=0)
def last_residuals(model, params, ids):
    """`[layer, width]` at the last token."""
    read = jh.reap(jh.tap(model, BLOCKS), select=jh.at[:, 0, -1])
    return read(ids, params=params)["resid"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def steered(model, count, params, ids, layer, vector):
    """Returns the tokens, and the residuals `[count, layer, width]` that made each new one."""

    def generate(params, ids):
        options = dict(max_new_tokens=count, pad_token_id=model.config.eos_token_id)
        return model.generate(ids, params=params, **options).sequences

    # The first position is an attention sink, and is best left alone.
    plants = {"resid/1": jh.at[layer, :, 1:].add(vector), "resid/2": jh.at[:, layer].add(vector)}
    f = jh.tap(generate, BLOCKS, split=True)
    out, reaps = jh.harvest(f, blocklist="resid/0", capacity={"resid/2": count - 1})(
        plants, params, ids
    )
    return out[0], jnp.concatenate(
        [reaps["resid/1"][None, :, 0, -1], reaps["resid/2"].values[:, :, 0, 0]]
    )


def main(_):
    model, params, tokenizer = load(_MODEL.value)
    layer, ids = _LAYER.value, np.array([tokenizer.encode(_PROMPT.value)])
    if layer >= model.config.n_layer or ids.shape[1] < 2:
        raise app.UsageError(f"Give a --layer below {model.config.n_layer}, and 2 or more tokens.")
    topic, neutral = (
        last_residuals(model, params, np.array([tokenizer.encode(f"It is about the {word}")]))
        for word in (_TOPIC.value, "thing")
    )
    direction = (topic - neutral)[layer]
    for strength in (0.0, _STRENGTH.value):
        tokens, residuals = steered(model, _TOKENS.value, params, ids, layer, strength * direction)
        along = residuals[:, layer] @ direction / (direction @ direction)
        print(f"Strength {strength}: {tokenizer.decode(tokens)!r}")
        print(
            f"  Each new token's residual along the vector: {' '.join(f'{x:.1f}' for x in along)}"
        )


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
