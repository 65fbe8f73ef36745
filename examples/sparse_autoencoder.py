"""Trains a sparse autoencoder on a layer of GPT-2, splices it back in, and reads its features.

The activations go to a store once, and training streams shuffled rows from there. The autoencoder
keeps the few largest of its features for each token.
"""

import functools
import itertools
import pathlib
import pydoc_data.topics
import re
import tempfile

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import app, flags, logging

import jaxharvest as jh

_MODEL = flags.DEFINE_string("weights", "openai-community/gpt2", "A model on the Hub, or a folder.")
_TEXT = flags.DEFINE_string("text", None, "A UTF-8 file. By default, Python's language reference.")
_STORE = flags.DEFINE_string("store", None, "A folder in which to keep the activations.")
_LAYER = flags.DEFINE_integer("block", 6, "The block whose residual stream to read.", lower_bound=0)
_BATCHES = flags.DEFINE_integer("batches", 64, "Batches of paragraphs to collect.", lower_bound=1)
_FEATURES = flags.DEFINE_integer("features", 2048, "The size of the dictionary.", lower_bound=32)
_STEPS = flags.DEFINE_integer("train_steps", 1500, "Steps of training.", lower_bound=1)
PARAGRAPHS, LENGTH, ROWS, ACTIVE, PADDING = 16, 64, 512, 32, -1


def token_batches(text, tokenizer):
    """Paragraphs in a random order, each after the start token, cut or padded to one length."""
    paragraphs = dict.fromkeys(" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
    paragraphs = [paragraph for paragraph in paragraphs if paragraph.count(" ") >= 20]
    tokens = np.full((len(paragraphs) // PARAGRAPHS * PARAGRAPHS, LENGTH), PADDING)
    for row, i in zip(tokens, np.random.default_rng(0).permutation(len(paragraphs)), strict=False):
        ids = [tokenizer.token_to_id("<|endoftext|>"), *tokenizer.encode(paragraphs[i]).ids]
        row[: len(ids)] = ids[:LENGTH]
    return tokens.reshape(-1, PARAGRAPHS, LENGTH)


@jax.jit
def read(params, tokens):
    """The start token's stream is huge, so it is masked out with the padding."""
    jh.sow((tokens != PADDING).at[:, 0].set(False), "real")
    gpt2.forward(params, tokens)


def autoencode(sae, x):
    scores = (x - sae["mean"]) @ sae["encoder"]
    kept = scores >= jax.lax.top_k(jax.lax.stop_gradient(scores), ACTIVE)[0].min(-1, keepdims=True)
    features = jh.sow(jnp.where(kept, jax.nn.relu(scores), 0), "features", mode="clobber")
    return features @ sae["decoder"] + sae["mean"]


def unexplained(sae, x):
    return jnp.square(autoencode(sae, x) - x).mean() / x.var(0).mean()


def train(store, size, steps):
    epochs = (store.rows("residual", ROWS, where="real", seed=seed) for seed in itertools.count())
    batches = itertools.chain.from_iterable(epochs)
    first = next(batches)
    decoder = jax.random.normal(jax.random.key(0), (size, first.shape[1])) / first.shape[1] ** 0.5
    sae = {"mean": first.mean(0), "encoder": decoder.T, "decoder": decoder}
    optimiser = optax.adam(optax.cosine_decay_schedule(3e-3, steps))

    @jax.jit
    def step(sae, state, x):
        updates, state = optimiser.update(jax.grad(unexplained)(sae, x), state)
        sae = optax.apply_updates(sae, updates)
        sae["decoder"] /= jnp.linalg.norm(sae["decoder"], axis=1, keepdims=True)
        return sae, state

    state = optimiser.init(sae)
    for x in itertools.islice(batches, steps):
        sae, state = jax.block_until_ready(step(sae, state, x))
    return sae


def loss(params, tokens):
    logits, targets = gpt2.forward(params, tokens)[:, :-1], tokens[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return losses.mean(where=targets != PADDING)


@jax.jit
def spliced(sae, layer, params, tokens):
    """The loss with the autoencoder in place of the stream, and the features that it sows."""
    plants = {"residual": jh.at[layer, :, 1:].map(functools.partial(autoencode, sae))}
    return jh.call_and_reap(jh.plant(loss), allowlist="features")(plants, params, tokens)


def show_features(features, tokens, tokenizer, count=8):
    """Prints the three strongest contexts of the features that fire hardest, but not always."""
    features = np.where((tokens != PADDING)[..., None], features, 0).reshape(tokens.size, -1)
    strength = np.sort(features, 0)[-3] * ((features > 0).mean(0) < 0.1)
    for feature in np.argsort(-strength)[:count]:
        contexts = []
        for row, end in zip(
            *np.divmod(np.argsort(-features[:, feature])[:3], LENGTH - 1), strict=True
        ):
            before, token = tokens[row, max(end - 3, 0) : end], tokens[row, end : end + 1]
            contexts.append(
                f"{tokenizer.decode(before.tolist())}[{tokenizer.decode(token.tolist())}]"
            )
        print(f"feature {feature:4}: {' | '.join(map(str.strip, contexts))}")


def main(_):
    params, tokenizer = gpt2.load(_MODEL.value)
    if (layer := _LAYER.value) >= len(params["layers"]["ln_1"][0]):
        raise app.UsageError(f"This model has no block {layer}.")
    text = "\n\n".join(pydoc_data.topics.topics.values())
    text = pathlib.Path(_TEXT.value).read_text("utf-8") if _TEXT.value else text
    batches = token_batches(text, tokenizer)
    if len(batches) < 2:
        raise app.UsageError(f"The text needs at least {2 * PARAGRAPHS} paragraphs of 20 words.")
    held_out, *batches = batches[: _BATCHES.value + 1]

    with tempfile.TemporaryDirectory() as scratch:
        store = jh.collect(
            functools.partial(read, params),
            batches,
            _STORE.value or scratch,
            resume=True,
            allowlist=["residual", "real"],
            select={"residual": jh.at[layer]},  # So the later blocks do not run.
        )
        print(f"Stored {sum(batch['real'].sum() for batch in store)} tokens.")
        sae = train(store, _FEATURES.value, _STEPS.value)

    reaps = jh.reap(read, allowlist=["residual", "real"])(params, held_out)
    explained = 1 - unexplained(sae, reaps["residual"][layer][reaps["real"]])
    print(f"Variance explained, on held-out text: {explained:.2f}")
    with_sae, reaps = spliced(sae, layer, params, held_out)
    with_mean, _ = spliced({**sae, "decoder": 0 * sae["decoder"]}, layer, params, held_out)
    print(f"Loss as it is: {jax.jit(loss)(params, held_out):.2f}")
    print(f"Loss through the autoencoder: {with_sae:.2f}")
    print(f"Loss with the stream replaced by its mean: {with_mean:.2f}\n")
    show_features(reaps["features"], held_out[:, 1:], tokenizer)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
