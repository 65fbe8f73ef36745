"""Trains a small residual network on two spirals, then looks inside it and ablates its layers.

Then it inverts a function that distorts the spirals, and draws all three.
"""

import jax
import jax.numpy as jnp
from absl import app, flags, logging
from matplotlib.figure import Figure

import jaxharvest as jh

_STEPS = flags.DEFINE_integer("steps", 600, "Training steps.")
_PICTURE = flags.DEFINE_string("picture", "demo.png", "Where to save the picture.")
LAYERS, WIDTH = 4, 32


def spirals(count=400):
    labels = jnp.arange(count) % 2
    radius = jnp.linspace(0.2, 2.0, count)
    angle = 3.5 * radius + jnp.pi * labels
    return jnp.stack([radius * jnp.cos(angle), radius * jnp.sin(angle)], 1), labels


def init(key):
    keys = jax.random.split(key, 4)
    return {
        "embed": jax.random.normal(keys[0], (2, WIDTH)),
        "up": jax.random.normal(keys[1], (LAYERS, WIDTH, WIDTH)) / WIDTH**0.5,
        "bias": jax.random.normal(keys[2], (LAYERS, WIDTH)),
        "down": jnp.zeros((LAYERS, WIDTH, WIDTH)),
        "readout": jax.random.normal(keys[3], (WIDTH,)) / WIDTH,
    }


def model(params, points):
    def layer(h, weights):
        up, bias, down = weights
        update = jh.sow(jnp.tanh(h @ up + bias) @ down, "update", mode="append")
        return jh.sow(h + update, "residual", mode="append"), None

    weights = (params["up"], params["bias"], params["down"])
    h, _ = jax.lax.scan(layer, points @ params["embed"], weights)
    return jh.sow(h @ params["readout"], "logits")


def loss(params, points, labels):
    return jax.nn.softplus((1 - 2 * labels) * model(params, points)).mean()


@jax.jit
def train(params, points, labels, steps):
    def step(_, state):
        params, velocity = state
        grads = jax.grad(loss)(params, points, labels)
        velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, grads)
        return jax.tree.map(lambda p, v: p - 0.05 * v, params, velocity), velocity

    return jax.lax.fori_loop(0, steps, step, (params, jax.tree.map(jnp.zeros_like, params)))[0]


def warp(x):
    """Stretches the plane and shears it, again and again."""

    def shear(_, x):
        return jnp.stack([x[1], 0.3 * jnp.sin(3 * x[1]) - 1.1 * x[0]])

    return jax.lax.fori_loop(0, 5, shear, jnp.sinh(x))


def invert(points):
    warped = jax.vmap(warp)(points)
    restored, ildj = jax.jit(jh.inverse_and_ildj(warp, event_ndims=1))(warped)
    by_autodiff = -jnp.linalg.slogdet(jax.vmap(jax.jacfwd(warp))(points))[1]
    print("\nThe inverse of `warp`, derived from its code:")
    print(f"  the points come back to within {abs(restored - points).max():.0e}")
    print(f"  the log-determinants match autodiff's to within {abs(ildj - by_autodiff).max():.0e}")
    try:
        jh.inverse(lambda x: warp(x) ** 2)(warped[0])
    except jh.NonInvertibleError as error:
        print(f"\nIts square has none:\n  {error}")
    return warped, restored


def draw(params, points, labels, warped, restored):
    side = jnp.linspace(-2.2, 2.2, 200)
    grid = jnp.stack(jnp.meshgrid(side, side), -1).reshape(-1, 2)
    lens = jh.reap(model, allowlist="residual", reduce=lambda h: h @ params["readout"])
    so_far = lens(params, grid)["residual"]
    without = [jh.plant(model)({"update": jh.at[i].set(0.0)}, params, grid) for i in (1, 3)]
    groups = {
        "jh.reap": {"after layer 0": (points, so_far[0]), "after layer 3": (points, so_far[3])},
        "jh.plant": {
            f"without layer {i}": (points, z) for i, z in zip((1, 3), without, strict=True)
        },
        "jh.inverse": {"y = warp(x)": (warped, None), "x again": (restored, None)},
    }
    figure = Figure((12, 2.6), layout="constrained")
    for part, (call, panels) in zip(
        figure.subfigures(1, 3, wspace=0.05), groups.items(), strict=True
    ):
        part.suptitle(call, family="monospace", weight="bold")
        for axes, (title, (dots, logits)) in zip(part.subplots(1, 2), panels.items(), strict=True):
            if logits is not None:
                belief = jax.nn.sigmoid(logits).reshape(200, 200)
                axes.pcolormesh(side, side, belief, cmap="coolwarm", vmin=-0.6, vmax=1.6)
            axes.scatter(*dots.T, c=labels, s=3, cmap="coolwarm")
            axes.set(title=title, xticks=[], yticks=[], box_aspect=1)
    figure.savefig(_PICTURE.value)
    print(f"\nThe picture is in {_PICTURE.value}.")


def main(_):
    points, labels = spirals()
    params = train(init(jax.random.key(0)), points, labels, _STEPS.value)

    def accuracy(logits):
        return ((logits > 0) == labels).mean()

    print(f"The model's accuracy is {accuracy(model(params, points)):.0%}. Its sites:\n")
    print(jh.sites(model)(params, points))

    # Read: apply the readout to the residual stream after each layer, inside the scan.
    lens = jh.reap(model, allowlist="residual", reduce=lambda h: accuracy(h @ params["readout"]))
    so_far = jax.jit(lens)(params, points)["residual"]

    # Replace: zero one layer's update. The layer is traced, so this compiles once.
    ablate = jax.jit(jh.plant(model))
    print("\nlayer  accuracy after it  accuracy without it")
    for layer in range(LAYERS):
        without = accuracy(ablate({"update": jh.at[layer].set(0.0)}, params, points))
        print(f"{layer:5}  {so_far[layer]:17.0%}  {without:19.0%}")

    draw(params, points, labels, *invert(points))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
