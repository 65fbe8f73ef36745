"""Trains a deep reversible transformer, and plots the memory of its gradient against its depth.

Only the forward layer is written. The task is to repeat a sequence of random tokens.
"""

import functools

import jax
import jax.numpy as jnp
from absl import app, flags
from jax import lax
from matplotlib.figure import Figure

import jaxharvest as jh

DEPTH = flags.DEFINE_integer("depth", 24, "Layers of the model that is trained.")
STEPS = flags.DEFINE_integer("train_for", 150, "Training steps.")
PICTURE = flags.DEFINE_string("memory_plot", "memory.png", "Where to save the plot.")
TOKENS, LENGTH, HEADS = 16, 16, 4


def layer(carry, weights):
    (a, b), (qkv, out, up, down) = carry, weights
    heads = (jax.nn.standardize(b) @ qkv).reshape(*b.shape[:2], 3, HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    a = a + mixed.reshape(a.shape) @ out
    b = b + jax.nn.gelu(jax.nn.standardize(a) @ up) @ down
    return (a, b), None


def checkpointed_scan(f, init, xs):
    return lax.scan(jax.checkpoint(f, prevent_cse=False), init, xs)


SCANS = {
    "lax.scan": lax.scan,
    "jax.checkpoint on each layer": checkpointed_scan,
    "jh.reversible_scan": jh.reversible_scan,
}


def init(key, depth, width=32):
    keys = iter(jax.random.split(key, 7))

    def normal(*shape, scale):
        return scale * jax.random.normal(next(keys), shape)

    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    scales = [(n * depth**i) ** -0.5 for (n, _), i in zip(shapes, (0, 1, 0, 1), strict=True)]
    return {
        "tokens": normal(TOKENS, width, scale=1),
        "positions": normal(LENGTH, width, scale=1),
        "layers": [normal(depth, *x, scale=s) for x, s in zip(shapes, scales, strict=True)],
        "logits": normal(width, TOKENS, scale=0.01),
    }


def make_batch(key, size=32):
    return jnp.tile(jax.random.randint(key, (size, LENGTH // 2), 0, TOKENS), 2)


def loss(scan, params, tokens):
    x = params["tokens"][tokens] + params["positions"]
    (a, b), _ = scan(layer, (x, x), params["layers"])
    log_probs = jax.nn.log_softmax(jax.nn.standardize(a + b) @ params["logits"])
    half = LENGTH // 2
    return -jnp.take_along_axis(log_probs[:, half - 1 : -1], tokens[:, half:, None], 2).mean()


def gradient(scan):
    return jax.jit(jax.value_and_grad(functools.partial(loss, scan)))


def temporary_bytes(scan, depth, width=32):
    """What the compiled gradient needs besides the weights and their gradients."""
    params = jax.eval_shape(functools.partial(init, depth=depth, width=width), jax.random.key(0))
    compiled = gradient(scan).lower(params, make_batch(jax.random.key(0))).compile()
    return compiled.memory_analysis().temp_size_in_bytes


def main(_):
    params, step = init(jax.random.key(0), DEPTH.value), gradient(jh.reversible_scan)
    for i in range(STEPS.value):
        value, grads = step(params, make_batch(jax.random.key(i)))
        params = jax.tree.map(lambda p, g: p - 0.004 * jnp.sign(g), params, grads)
        if i % 25 == 0 or i == STEPS.value - 1:
            print(f"step {i}: loss {value:.3f}")

    ax, depths = Figure(layout="constrained").subplots(), [8, 64, 512]
    for name, scan in SCANS.items():
        sizes = [temporary_bytes(scan, depth) / 2**20 for depth in depths]
        print(f"{name}: {' '.join(f'{size:.1f}' for size in sizes)} MiB at {depths} layers")
        ax.loglog(depths, sizes, "o-", label=name)
    ax.set(xlabel="layers", ylabel="temporary memory of a gradient (MiB)")
    ax.legend()
    ax.figure.savefig(PICTURE.value)


if __name__ == "__main__":
    app.run(main)
