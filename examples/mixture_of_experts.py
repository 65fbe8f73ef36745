"""Trains a small mixture of experts on 4 devices, an expert on each.

The layers are scanned and rematerialised inside a `shard_map`, and gradients are accumulated over
microbatches. The model returns only its prediction: the load-balancing loss leaves it under one
tag, and each layer's activation and gradient norms under another.
"""

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags, logging
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

_STEPS = flags.DEFINE_integer("steps", 60, "Training steps.", lower_bound=1)
EXPERTS, LAYERS, WIDTH, HIDDEN, MICROBATCHES, TOKENS = 4, 4, 64, 256, 4, 512
BALANCE, LEARNING_RATE = 0.01, 3.0
SPECS = {"router": P(), "up": P(None, "experts"), "down": P(None, "experts")}


def mesh():
    devices = jax.devices() if jax.device_count() >= EXPERTS else jax.devices("cpu")
    return jax.sharding.Mesh(np.array(devices[:EXPERTS]), ("experts",))


def init(key):
    shapes = {
        "router": (LAYERS, WIDTH, EXPERTS),
        "up": (LAYERS, EXPERTS, WIDTH, HIDDEN),
        "down": (LAYERS, EXPERTS, HIDDEN, WIDTH),
    }
    params = {
        name: 0.5 * jax.random.normal(key, shape) / shape[-2] ** 0.5
        for key, (name, shape) in zip(jax.random.split(key, 3), shapes.items(), strict=True)
    }
    return jax.device_put(params, {name: NamedSharding(mesh(), s) for name, s in SPECS.items()})


def make_batch(key):
    x = jax.random.normal(key, (MICROBATCHES, TOKENS, WIDTH))
    batch = x, x + jnp.tanh(jnp.roll(x, 1, -1))
    return jax.device_put(batch, NamedSharding(mesh(), P(None, "experts")))


def experts(weights, x):
    """Sends each of a device's tokens to one expert. Also returns how uneven the routing is."""
    probabilities = jax.nn.softmax(x @ weights["router"])
    chosen = jax.nn.one_hot(probabilities.argmax(1), EXPERTS)
    # Each expert has room for twice its share, and drops the rest.
    slots = jax.nn.one_hot(chosen.cumsum(0).astype(int) - 1, 2 * len(x) // EXPERTS)
    routes = chosen[..., None] * slots
    received = jax.lax.all_to_all(jnp.einsum("tes,td->esd", routes, x), "experts", 0, 0)
    computed = jax.nn.gelu(received @ weights["up"][0]) @ weights["down"][0]
    returned = jax.lax.all_to_all(computed, "experts", 0, 0)
    y = jnp.einsum("tes,esd->td", routes * probabilities[..., None], returned)
    return y, EXPERTS * chosen.mean(0) @ probabilities.mean(0)


def forward(params, x):
    @jax.checkpoint
    def layer(x, weights):
        y, imbalance = experts(weights, x)
        jh.sow(imbalance, "imbalance", tag="losses", mode="append")
        return jh.sow(x + y, "hidden", tag="metrics", mode="append"), None

    @jax.shard_map(mesh=mesh(), in_specs=(SPECS, P("experts")), out_specs=P("experts"))
    def layers(params, x):
        return jax.lax.scan(layer, x, params)[0]

    return layers(params, x)


def loss(params, x, target):
    prediction, losses = jh.call_and_reap(forward, tag="losses")(params, x)
    return jnp.mean((prediction - target) ** 2) + BALANCE * losses["imbalance"].mean()


def sum_of_squares(x):
    return jnp.sum(x * x)


def gradients(params, x, target):
    """The loss, its gradient, and `[device, layer]` sums of squared activations and gradients."""
    run = jh.reap_grads(loss, argnums=0, tag="metrics", reduce=sum_of_squares)
    value, reaps, grads, param_grads = run(params, x, target)
    return value, param_grads, reaps["hidden"], grads["hidden"]


def train_step(params, batch, gradients=gradients):
    """Returns the new parameters, the loss, and each layer's activation and gradient norm."""

    def accumulate(total, microbatch):
        value, grads, *squares = gradients(params, *microbatch)
        return jax.tree.map(jnp.add, total, grads), (value, squares)

    total, (values, squares) = jax.lax.scan(accumulate, jax.tree.map(jnp.zeros_like, params), batch)
    params = jax.tree.map(lambda p, g: p - LEARNING_RATE * g / MICROBATCHES, params, total)
    return params, values.mean(), *(jnp.sqrt(s.sum((0, 1))) for s in squares)


def main(_):
    jax.config.update("jax_num_cpu_devices", EXPERTS)
    params, step = init(jax.random.key(0)), jax.jit(train_step)
    for i in range(_STEPS.value):
        params, value, activations, grads = step(params, make_batch(jax.random.key(i + 1)))
        # CPU devices share threads, so collectives from steps that overlap can deadlock.
        jax.block_until_ready(params)
        if i % 10 == 0 or i == _STEPS.value - 1:
            norms = [" ".join(f"{x:.3g}" for x in np.array(xs)) for xs in (activations, grads)]
            print(f"step {i:3}  loss {value:.4f}  activations {norms[0]}  gradients {norms[1]}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
