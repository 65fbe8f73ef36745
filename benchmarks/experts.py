"""The train step of examples/mixture_of_experts.py, against one written without sites.

Run with `examples/` on the path, as `make bench` does.
"""

import functools

import jax
import jax.numpy as jnp
import mixture_of_experts as moe
from absl import app, logging
from jax.sharding import PartitionSpec as P
from timing import ROUNDS, compare, compare_temporaries, report


@jax.custom_vjp
def measure_gradient(x, meter):
    """Returns `x`. The gradient of `meter` is the sum of squares of the gradient of `x`."""
    return x


measure_gradient.defvjp(lambda x, meter: (x, None), lambda _, g: (g, moe.sum_of_squares(g)))


def loss_by_hand(params, meters, x, target):
    @jax.checkpoint
    def layer(x, inputs):
        weights, meter = inputs
        y, imbalance = moe.experts(weights, x)
        x = measure_gradient(x + y, meter)
        return x, (imbalance, moe.sum_of_squares(x))

    split = P("experts")

    @jax.shard_map(mesh=moe.mesh(), in_specs=(moe.SPECS, split, split), out_specs=split)
    def layers(params, meters, x):
        x, (imbalances, squares) = jax.lax.scan(layer, x, (params, meters[0]))
        return x, imbalances[None], squares[None]

    prediction, imbalances, squares = layers(params, meters, x)
    return jnp.mean((prediction - target) ** 2) + moe.BALANCE * imbalances.mean(), squares


def gradients_by_hand(params, x, target):
    meters = jnp.zeros((moe.EXPERTS, moe.LAYERS))
    run = jax.value_and_grad(loss_by_hand, (0, 1), has_aux=True)
    (value, squares), (param_grads, grad_squares) = run(params, meters, x, target)
    return value, param_grads, squares, grad_squares


train_step_by_hand = functools.partial(moe.train_step, gradients=gradients_by_hand)


def rows(rounds):
    args = moe.init(jax.random.key(0)), moe.make_batch(jax.random.key(1))
    steps = moe.train_step, train_step_by_hand
    jitted = (functools.partial(jax.jit(step), *args) for step in steps)
    yield compare("run: a train step", *jitted, rounds=rounds, limit=1.1)
    yield compare_temporaries("temporaries: a train step", *steps, *args, limit=1.1)


def main(_):
    jax.config.update("jax_num_cpu_devices", moe.EXPERTS)
    return report(rows(ROUNDS.value))


if __name__ == "__main__":
    logging.set_verbosity(logging.WARNING)  # Pass -v 0 for more.
    app.run(main)
