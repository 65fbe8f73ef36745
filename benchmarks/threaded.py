"""The train step of the world model example, against one whose state is threaded by hand."""

import functools

import jax
import jax.numpy as jnp
import optax
import world_model as wm
from absl import app, logging
from jax import lax
from timing import ROUNDS, compare, compare_temporaries, report

from jaxharvest import state


def step_by_hand(variables, key, batch, rate=wm.DROPOUT):
    def linear(v, scope, x):
        return x @ v[f"{scope}/w"] + v[f"{scope}/b"]

    def encoder(v, scope, x):
        return jnp.tanh(linear(v, f"{scope}/out", jax.nn.silu(linear(v, f"{scope}/in", x))))

    square = 0.9 * variables["statistics/square"] + 0.1 * jnp.square(batch[0]).mean()
    positions, pushes = batch[0] * lax.rsqrt(square), batch[1]

    def loss(v):
        def step(h, inputs):
            position, push, key = inputs
            x = encoder(v, "model/encoder", position)
            x = x * jax.random.bernoulli(key, 1 - rate, x.shape) / (1 - rate)
            return wm.CELL.apply(v["model/cell/params"], h, jnp.concatenate([x, push], -1))

        inputs = positions[:-1], pushes[:-1], jax.random.split(key, wm.LENGTH)
        _, hs = lax.scan(step, jnp.zeros((wm.BATCH, wm.WIDTH)), inputs)
        latent = linear(v, "model/predictor", hs) - encoder(
            variables, "slow/encoder", positions[1:]
        )
        error = jnp.square(wm.DECODER.apply(v["model/decoder/params"], hs) - positions[1:]).mean()
        return error + jnp.square(latent).mean(), error

    weights = {path: x for path, x in variables.items() if path.startswith("model/")}
    (_, error), grads = jax.value_and_grad(loss, has_aux=True)(weights)
    updates, adam = wm.OPTIMISER.update(grads, variables["adam"])
    weights = optax.apply_updates(weights, updates)
    slow = {
        path: 0.98 * x + 0.02 * weights[path.replace("slow", "model")]
        for path, x in variables.items()
        if path.startswith("slow/")
    }
    return error, {**weights, **slow, "adam": adam, "statistics/square": square}


def arguments():
    init, _ = state.unzip(wm.train_step)
    batch = wm.episodes(jax.random.key(0))
    return jax.jit(init)(0, batch), jax.random.key(1), batch


def rows():
    args, steps = arguments(), (state.pure(wm.train_step), step_by_hand)
    pair = (functools.partial(jax.jit(step), *args) for step in steps)
    yield compare("run: a train step", *pair, rounds=ROUNDS.value, calls=5, limit=1.05)
    yield compare_temporaries("temporaries: a train step", *steps, *args, limit=1.05)


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(lambda _: report(rows()))
