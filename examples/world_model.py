"""Trains a small recurrent world model of a pendulum, with its state in `jaxharvest.state`.

Weights, running statistics, the slow encoder and the optimiser are all variables, made where they
are first used. Time and training are plain `lax.scan`s. The model learns to predict what a slow
copy of its encoder makes of the next observation, and that observation itself.
"""

import functools

import jax
import jax.numpy as jnp
from absl import app, flags, logging
from jax import lax

import jaxharvest as jh
from jaxharvest import state

try:
    import flax.linen
    import haiku
    import optax
except ImportError as error:
    raise ImportError(f'This needs {error.name}. In a clone: pip install ".[models]"') from error

_UPDATES = flags.DEFINE_integer("world_updates", 500, "Steps of training.", lower_bound=10)
BATCH, LENGTH, WIDTH, DROPOUT = 32, 24, 64, 0.1
OPTIMISER = optax.adam(3e-3)
CELL = flax.linen.GRUCell(WIDTH)
DECODER = haiku.without_apply_rng(haiku.transform(lambda x: haiku.nets.MLP([WIDTH, 2])(x)))


def episodes(key):
    """Positions `[time, batch, 2]` and pushes `[time, batch, 1]`. The velocity is hidden."""
    start, pushes = jnp.split(jax.random.normal(key, (LENGTH + 3, BATCH)), [2])

    def step(carry, push):
        angle, velocity = carry
        velocity += 0.3 * (push - jnp.sin(angle))
        return (angle + 0.3 * velocity, velocity), jnp.stack([jnp.sin(angle), jnp.cos(angle)], -1)

    return 5 * lax.scan(step, tuple(start), pushes)[1], pushes[..., None]


def module(f):
    """Makes `f(*args)` a function of `(scope, *args)`. Calls with one scope share their weights."""
    return lambda scope, *args: jh.nest(f, scope=scope)(*args)


@module
def linear(x, size):
    shape = (x.shape[-1], size)
    w = state.variable("w", lambda: jax.nn.initializers.lecun_normal()(state.next_key(), shape))
    return x @ w + state.variable("b", jnp.zeros, size)


@module
def encoder(x):
    return jnp.tanh(linear("out", jax.nn.silu(linear("in", x, WIDTH)), WIDTH))


@module
def flax_module(model, *args):
    examples = jax.tree.map(jax.typeof, args)  # Initialisation needs their shapes alone.
    init = lambda: model.init(state.next_key(), *map(jnp.zeros_like, examples))  # noqa: E731
    return model.apply(state.variable("params", init), *args)


haiku_module = flax_module  # A transformed Haiku function has the same `init` and `apply`.


@module
def normalise(x):
    square = 0.9 * state.variable("square", jnp.ones, ()) + 0.1 * jnp.square(x).mean()
    state.assign("square", square)
    return x * lax.rsqrt(square)


def dropout(x):
    return x * jax.random.bernoulli(state.next_key("dropout"), 1 - DROPOUT, x.shape) / (1 - DROPOUT)


def loss(positions, pushes):
    def step(h, inputs):
        position, push = inputs
        x = jnp.concatenate([dropout(encoder("model/encoder", position)), push], -1)
        return flax_module("model/cell", CELL, h, x)

    positions = normalise("statistics", positions)
    _, hs = lax.scan(step, jnp.zeros((BATCH, WIDTH)), (positions[:-1], pushes[:-1]))
    for path, value in state.variables("model/encoder").items():
        state.variable(path.replace("model", "slow"), lambda x: x, value)
    latent = linear("model/predictor", hs, WIDTH) - encoder("slow/encoder", positions[1:])
    error = jnp.square(haiku_module("model/decoder", DECODER, hs) - positions[1:]).mean()
    return error + jnp.square(latent).mean(), error


def train_step(batch):
    (_, error), grads = state.value_and_grad(loss, "model", has_aux=True)(*batch)
    weights = state.variables("model")
    updates, optimiser = OPTIMISER.update(grads, state.variable("adam", OPTIMISER.init, weights))
    state.assign("adam", optimiser)
    state.update(weights := optax.apply_updates(weights, updates))
    for path, slow in state.variables("slow").items():
        state.assign(path, 0.98 * slow + 0.02 * weights[path.replace("slow", "model")])
    return error


@functools.partial(jax.jit, static_argnums=2)
@state.pure
def train(updates):
    return lax.map(lambda _: train_step(episodes(state.next_key("data"))), jnp.arange(updates))


def main(_):
    errors, variables = train({}, 0, _UPDATES.value)
    print("Variables:", ", ".join(variables))
    print(f"Error of the next position: from {errors[:5].mean():.3f} to {errors[-5:].mean():.3f}")
    positions, _ = episodes(jax.random.key(1))
    still = jnp.square(jnp.diff(positions, axis=0)).mean() / variables["statistics/square"]
    print(f"Guessing that nothing moves: {still:.3f}")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)
    app.run(main)
