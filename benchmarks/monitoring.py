"""A training step that logs the norms of 36 activations and of their gradients.

Run with `make bench`. The model is a transformer of 12 layers, with three sites in each.
"""

import functools

import jax
import jax.numpy as jnp
from absl import app
from jax import lax
from timing import ROUNDS, compare, compare_temporaries, report

import jaxharvest as jh

LAYERS, HEADS, NAMES = 12, 4, ("attention", "mlp", "residual")


def norm(x):
    return jnp.linalg.norm(x)


def layer(x, weights, mark):
    qkv, out, up, down = weights
    heads = (jax.nn.standardize(x) @ qkv).reshape(*x.shape[:2], 3, HEADS, -1)
    mixed = jax.nn.dot_product_attention(*jnp.unstack(heads, axis=2), is_causal=True)
    x = x + mark(mixed.reshape(x.shape) @ out, "attention")
    return mark(x + mark(jax.nn.gelu(jax.nn.standardize(x) @ up), "mlp") @ down, "residual")


def unrolled(step, x, layers):
    ys = []
    for one in layers:
        x, y = step(x, one)
        ys.append(y)
    return x, ys


def loss(loop, params, x):
    mark = functools.partial(jh.sow, mode="append")
    return (loop(lambda x, weights: (layer(x, weights, mark), None), x, params)[0] ** 2).mean()


@jax.custom_vjp
def watched(x, probe):
    """The gradient of `probe` is the norm of that of `x`."""
    return x


watched.defvjp(lambda x, _: (x, None), lambda _, gradient: (gradient, norm(gradient)))


def loss_by_hand(loop, layers, x):
    def step(x, inputs):
        (weights, probes), norms = inputs, {}

        def mark(x, name):
            norms[name] = norm(x)
            return watched(x, probes[name]) if probes else x

        return layer(x, weights, mark), norms

    x, norms = loop(step, x, layers)
    return (x**2).mean(), norms


def steps(loop, with_gradients):
    """Each returns the new weights, the loss and the statistics."""
    own_loss = functools.partial(loss, loop)

    def updated(params, gradients, *others):
        return jax.tree.map(lambda p, g: p - 0.01 * g, params, gradients), *others

    def plain(params, x):
        value, gradients = jax.value_and_grad(own_loss)(params, x)
        return updated(params, gradients, value)

    def ours(params, x):
        if with_gradients:
            value, *norms, gradients = jh.reap_grads(own_loss, argnums=0, reduce=norm)(params, x)
        else:
            reaping = jh.call_and_reap(own_loss, reduce=norm)
            (value, norms), gradients = jax.value_and_grad(reaping, has_aux=True)(params, x)
        return updated(params, gradients, value, norms)

    def by_hand(params, x):
        def f(params, probes):
            layers = (params, probes) if loop is lax.scan else [(p, probes) for p in params]
            if loop is unrolled and probes:
                layers = [(p, {n: probes[n][i] for n in NAMES}) for i, p in enumerate(params)]
            return loss_by_hand(loop, layers, x)

        probes = dict.fromkeys(NAMES * with_gradients, jnp.zeros(LAYERS))
        (value, norms), (gradients, more) = jax.value_and_grad(f, (0, 1), True)(params, probes)
        return updated(params, gradients, value, norms, more)

    return ours, by_hand, plain


def rows(rounds, width=128):
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    normal = functools.partial(jax.random.normal, jax.random.key(0))
    stacked = [normal((LAYERS, *shape)) / shape[0] ** 0.5 for shape in shapes]
    listed, x = list(zip(*stacked, strict=True)), normal((8, 64, width))
    for title, loop, params in ("scanned", lax.scan, stacked), ("unrolled", unrolled, listed):
        for what, with_gradients in ("activations", False), ("and gradients", True):
            all_steps = steps(loop, with_gradients)
            ours, by_hand, plain = (functools.partial(jax.jit(f), params, x) for f in all_steps)
            case = f"{title}, {what}"
            yield compare(f"{case}: by hand", ours, by_hand, rounds=rounds, limit=1.05)
            yield compare(f"{case}: the plain step", ours, plain, rounds=rounds)
            yield compare_temporaries(f"{case}: temporaries", *all_steps[:2], params, x, limit=1.05)


if __name__ == "__main__":
    app.run(lambda _: report(rows(ROUNDS.value // 3 + 1), ("ours", "other")))
