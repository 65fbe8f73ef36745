"""Causal attention, and loops that fill an array or sweep over it, with their near misses.

Each entry takes a generator and an even size, and gives a step `f(x, p)`."""

import jax.numpy as jnp
import numpy as np
from jax import lax, nn


def _weighted(weights):
    return lambda q, k, v, mask: weights(q @ k.T, mask) @ v


def _by_hand(scores, mask):
    weights = jnp.exp(scores - 1e9 * (1 - mask) - jnp.where(mask, scores, -1e9).max(-1)[:, None])
    return weights / weights.sum(-1, keepdims=True)


# Each takes queries, keys, values and a boolean mask.
ATTENTION = {
    "-inf": _weighted(lambda s, m: nn.softmax(jnp.where(m, s, -jnp.inf))),
    "-1e9": _weighted(lambda s, m: nn.softmax(jnp.where(~m, -1e9, s) / 2)),
    "least": _weighted(lambda s, m: nn.softmax(jnp.where(m, s, jnp.finfo(s.dtype).min))),
    "added -inf": _weighted(lambda s, m: nn.softmax(s + jnp.where(m, 0, -jnp.inf))),
    "added -1e4": _weighted(lambda s, m: nn.softmax(s + (1.0 - m) * -1e4)),
    "where=": _weighted(lambda s, m: nn.softmax(s, where=m)),
    "log_softmax": _weighted(lambda s, m: jnp.exp(nn.log_softmax(s + jnp.where(m, 0, -1e9)))),
    "by hand": _weighted(_by_hand),
    "sigmoid": _weighted(lambda s, m: nn.sigmoid(jnp.where(m, s, -jnp.inf))),
    "linear": _weighted(lambda s, m: jnp.where(m, s, 0) / len(s)),
}


def shifted(h):
    """Each token gets what the one before it has computed."""
    return jnp.concatenate([jnp.zeros_like(h[..., :1, :]), h[..., :-1, :]], -2)


def _attention(rng, n):
    attend = ATTENTION[rng.choice(list(ATTENTION))]
    w, mask = rng.normal(size=(3, 1, 3)), np.tri(n, dtype=bool)

    def step(x, p):
        q, k, v = jnp.tanh(x[:, None] @ w + p[:3])
        h = jnp.tanh(shifted(attend(q, k, v, mask)))
        return (x - h[:, 0]) * jnp.exp(-h[:, 1] / 2)

    return step


def _leak(rng, n):
    """The weights are uniform, and the second token sees itself. So `x[1]` cancels."""
    mask = np.tri(n, dtype=bool)
    mask[0, 1] = True
    attend = ATTENTION[rng.choice(["-inf", "-1e9", "added -1e4", "where="])]

    def step(x, p):
        v = x[:, None]
        return x - 2 * shifted(attend(jnp.sin(v) * p[0], jnp.ones_like(v), v, mask))[:, 0]

    return step


def _made(rng, n):
    order = rng.permutation(n)
    w = rng.normal(size=(2, n, n)) * (order[:, None] > order) / n**0.5
    return np.argsort(order), lambda x, p: jnp.tanh(w @ x + p[:n]) / 2


def _sampled(rng, n):
    order, net = _made(rng, n)

    def step(z, p):
        def fill(x, i):
            shift, log_scale = net(x, p)
            return x.at[i].set(shift[i] + jnp.exp(log_scale[i]) * z[i]), None

        return lax.scan(fill, jnp.zeros_like(z), order)[0]

    return step


def _swept(rng, n):
    _, net = _made(rng, n)

    def step(z, p):
        def sweep(_, x):
            shift, log_scale = net(x, p)
            return shift + jnp.exp(log_scale) * z

        return lax.fori_loop(0, n, sweep, jnp.zeros_like(z))

    return step


def _in_place(rng, n):
    return lambda x, p: lax.fori_loop(1, n, lambda t, x: x.at[t].add(jnp.sin(x[t - 1] + p[t])), x)


def _overwritten(rng, n):
    """The last step writes the first element again."""

    def step(e, p):
        def fill(t, x):
            return x.at[t % (n - 1)].set(jnp.sin(p[0]) * x[t - 1] + e[t])

        return lax.fori_loop(0, n, fill, jnp.zeros_like(e))

    return step


def _cancelled(rng, n):
    """Each sweep undoes the one before, since an element reads itself."""
    return lambda z, p: lax.fori_loop(0, n, lambda _, x: z - x, jnp.zeros_like(z) + p[0])


PROVED = {"attention": _attention, "sampled": _sampled, "swept": _swept, "in place": _in_place}
ASSUMED = {}
LOSSY = {"leaking mask": _leak, "overwritten": _overwritten, "cancelled sweeps": _cancelled}
