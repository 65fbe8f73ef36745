"""What the tests of all frameworks share: one small network, and its values by hand."""

import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal, same

import jaxharvest as jh

X = normal(4, 3)


def check_inner_layer(f, args, name, first, second, tap=True):
    """`f(*args)` is `tanh(X @ w1 + b1) @ w2 + b2`, and `name` is the scope of the first layer."""
    (w1, b1), (w2, b2) = jax.tree.map(np.asarray, (tuple(first), tuple(second)))
    hidden = np.asarray(X) @ w1 + b1
    tapped = jh.tap(f, [name, f"{name}:in"]) if tap else f
    for read in (jh.call_and_reap(tapped), jax.jit(jh.call_and_reap(tapped))):
        same(read(*args), (np.tanh(hidden) @ w2 + b2, {name: hidden, f"{name}:in": X}), 1e-5)

    ablated = np.tanh(hidden * [1, 0, 1, 1, 1]) @ w2 + b2
    same(jh.plant(tapped)({name: jh.at[:, 1].set(0.0)}, *args), ablated, 1e-5)

    _, _, grads = jh.reap_grads(lambda *args: tapped(*args).sum())(*args)
    slope = (1 - np.tanh(hidden) ** 2) * w2.sum(1)
    same(grads, {name: slope, f"{name}:in": slope @ w1.T}, 1e-5)


def steps_by_hand(weights, biases=None):
    """The output of each layer `tanh(h @ w + b)` of a stack."""
    h, rows = X, []
    for i, w in enumerate(weights):
        rows.append(h := jnp.tanh(h @ w + (0 if biases is None else biases[i])))
    return jnp.stack(rows)


def holds_no_tracer(tree):
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
