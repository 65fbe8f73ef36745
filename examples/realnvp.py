"""Fits a RealNVP flow to two moons by maximum likelihood, and plots its density.

Only the forward function is written. Its inverse and log-determinant are derived.
"""

import functools

import jax
import jax.numpy as jnp
from absl import app, flags, logging
from matplotlib.figure import Figure

import jaxharvest as jh

_STEPS = flags.DEFINE_integer("updates", 2000, "Training steps.", lower_bound=1)
_PLOT = flags.DEFINE_string("plot", "realnvp.png", "Where to write the plot.")
LAYERS, WIDTH, BATCH, RATE = 8, 32, 256, 1e-2


def moons(key, count):
    angle_key, noise_key = jax.random.split(key)
    angle = jax.random.uniform(angle_key, (count,), maxval=jnp.pi)
    side = jnp.where(jnp.arange(count) % 2, 1, -1)[:, None]
    arc = jnp.stack([jnp.cos(angle) - 0.5, jnp.sin(angle) - 0.25], 1)
    return side * arc + 0.08 * jax.random.normal(noise_key, (count, 2))


def init(key):
    """The last matrices are zero, so that the flow starts as the identity."""
    first, bias = jax.random.normal(key, (2, LAYERS, WIDTH))
    return {"first": first, "bias": bias, "last": jnp.zeros((LAYERS, WIDTH, 2))}


def flow(z, params):
    """Takes one point of noise to one point of data."""

    def coupling(z, p):
        a, b = z
        shift, log_scale = jnp.tanh(a * p["first"] + p["bias"]) @ p["last"]
        return jnp.stack([b * jnp.exp(jnp.tanh(log_scale)) + shift, a]), None

    return jax.lax.scan(coupling, z, params)[0]


def log_density(params, x):
    z, ildj = jh.inverse_and_ildj(flow, event_ndims=1)(x, params=params)
    return jax.scipy.stats.norm.logpdf(z).sum(-1) + ildj


@functools.partial(jax.jit, static_argnames="steps")
def train(params, key, steps):
    """Adam, at a rate that falls to zero. Returns the parameters and each step's loss."""

    def step(state, i):
        params, mean, square = state
        batch = moons(jax.random.fold_in(key, i), BATCH)
        loss, grads = jax.value_and_grad(lambda p: -log_density(p, batch).mean())(params)
        mean = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, mean, grads)
        square = jax.tree.map(lambda s, g: 0.99 * s + 0.01 * g**2, square, grads)
        rate = RATE * (1 - i / steps)
        update = jax.tree.map(lambda m, s: rate * m / (jnp.sqrt(s) + 1e-8), mean, square)
        return (jax.tree.map(jnp.subtract, params, update), mean, square), loss

    zeros = jax.tree.map(jnp.zeros_like, params)
    (params, _, _), losses = jax.lax.scan(step, (params, zeros, zeros), jnp.arange(steps))
    return params, losses


def plot(params, key):
    """Returns the figure, and the integral of the density over it."""
    axis = jnp.linspace(-2.0, 2.0, 300)
    density = jnp.exp(jax.jit(log_density)(params, jnp.stack(jnp.meshgrid(axis, axis), -1)))
    samples = jax.vmap(flow, (0, None))(jax.random.normal(key, (2000, 2)), params)
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharex=True, sharey=True)
    left.scatter(*moons(key, 2000).T, s=1)
    middle.imshow(density, extent=(-2, 2, -2, 2), origin="lower")
    right.scatter(*samples.T, s=1)
    for panel, title in ((left, "data"), (middle, "density"), (right, "samples")):
        panel.set(title=title, xlim=(-2, 2), ylim=(-2, 2), aspect="equal")
    return figure, density.sum() * (axis[1] - axis[0]) ** 2


def main(_):
    keys = jax.random.split(jax.random.key(0), 3)
    params, losses = train(init(keys[0]), keys[1], _STEPS.value)
    print(f"The loss fell from {losses[0]:.2f} to {losses[-50:].mean():.2f} nats.")
    figure, mass = plot(params, keys[2])
    figure.savefig(_PLOT.value)
    print(f"The density in {_PLOT.value} integrates to {mass:.3f}.")


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
