"""Small generated models, and the definition of an edge's effect, with no jaxharvest in it."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxharvest as jh

LAYERS, ROWS, HEADS, WIDTH = 3, 2, 2, 4
STACKED = ("query", "heads", "hidden", "stream")
KINDS = ("residual", "parallel", "post-norm", "plain", "doubling", "dense")


def norm(x):
    return x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 0.1)


class Graph:
    """`mark(value, name, layer)` stands at each site. Only some kinds have a residual stream."""

    def __init__(self, kind, seed):
        random = np.random.default_rng(seed)
        self.kind = kind
        self.weights = jnp.asarray(random.normal(size=(LAYERS, 4, WIDTH, WIDTH)) / 2, jnp.float32)
        self.x, self.other = jnp.asarray(random.normal(size=(2, ROWS, WIDTH)), jnp.float32)

    def layer(self, x, w, mark):
        def join(x, y):
            joined = {"plain": y, "post-norm": norm(x + y), "doubling": (x + x + y) / 2}
            return joined.get(self.kind, x + y + (self.kind == "dense") * x * y / 4)

        query = mark((norm(x) @ w[0]).reshape(ROWS, HEADS, -1), "query")
        heads = mark(jnp.tanh(query + query[::-1] * x.mean()), "heads")
        y = join(x, heads.reshape(x.shape) @ w[1])
        hidden = mark(jax.nn.gelu(norm(x if self.kind == "parallel" else y) @ w[2]), "hidden")
        return mark(join(y, hidden @ w[3]), "stream")

    def run(self, x, mark):
        x = mark(2 * x, "embed", None)
        for i, w in enumerate(self.weights):
            x = self.layer(x, w, functools.partial(mark, layer=i))
        return jnp.sin(mark(x, "final", None)).sum()

    def unrolled(self, x):
        return self.run(x, lambda x, name, layer: jh.sow(x, name, mode=_mode(name)))

    def scanned(self, x, wrap=lambda f: f):
        layer = wrap(lambda x, w: self.layer(x, w, functools.partial(jh.sow, mode="append")))
        x = lax.scan(lambda x, w: (layer(x, w), None), jh.sow(2 * x, "embed"), self.weights)[0]
        return jnp.sin(jh.sow(x, "final")).sum()

    def patched(self, x, patches):
        """The metric and each site's values before its patch, which is `(mask, value)`."""
        seen = {}

        def mark(x, name, layer):
            seen.setdefault(name, []).append(x)
            if name not in patches:
                return x
            mask, value = (a if layer is None else a[layer] for a in patches[name])
            return jnp.where(mask, value, x)

        out = self.run(x, mark)
        return out, {name: jnp.stack(xs) if name in STACKED else xs[0] for name, xs in seen.items()}


def _mode(name):
    return "append" if name in STACKED else "strict"


def masks_of(part, shape):
    """One for each slice. A part is axes, or a list that holds an index."""
    if isinstance(part, list):
        mask = np.zeros(shape, bool)
        mask[part[0]] = True
        return mask
    axes = np.atleast_1d(part).astype(int)
    sizes = [shape[axis] for axis in axes]
    places = np.indices(shape)[axes]
    masks = [(i == places.T).all(-1).T for i in itertools.product(*map(range, sizes))]
    return np.reshape(masks, (*sizes, *shape))


def as_given(parts):
    return {name: jh.at[p[0]] if isinstance(p, list) else p for name, p in parts.items()}


def by_definition(graph, senders, receivers, values, method):
    """Each edge's two runs. The estimate is their derivative in how far the sender moves."""
    base, clean = graph.patched(graph.x, {})

    def effect(sender, receiver, sent, received, share=1.0):
        held = {name: (np.ones(clean[name].shape, bool), clean[name]) for name in senders}
        moved = clean[sender] + share * sent * (values.get(sender, 0) - clean[sender])
        record = graph.patched(graph.x, held | {sender: (held[sender][0], moved)})[1][receiver]
        return graph.patched(graph.x, {receiver: (received, record)})[0] - base

    def all_effects():
        found = {}
        for sender, receiver in itertools.product(senders, receivers):
            f = functools.partial(effect, sender, receiver)
            g = f if method == "exact" else lambda *m, f=f: jax.jacfwd(f, 2)(*m, 0.0)
            shapes = clean[sender].shape, clean[receiver].shape
            sent, received = map(masks_of, (senders[sender], receivers[receiver]), shapes)
            each = jax.vmap(jax.vmap(g, (None, 0)), (0, None))
            flat = each(sent.reshape(-1, *shapes[0]), received.reshape(-1, *shapes[1]))
            ranks = -len(shapes[0]), -len(shapes[1])
            found[sender, receiver] = flat.reshape(
                sent.shape[: ranks[0]] + received.shape[: ranks[1]]
            )
        return found

    return jax.jit(all_effects)()


def integrated(graph, senders, receivers, values, along, steps):
    """What each receiver gets to first order, times the mean of its gradients along the line."""
    clean = graph.patched(graph.x, {})[1]

    def metric(nudges, share):
        def mark(x, name, layer):
            own = lambda a: a if layer is None else a[layer]  # noqa: E731
            if name == along:
                point = own(clean[name] + share * (values[name] - clean[name]))
                x = x - lax.stop_gradient(x) + point
            return x + own(nudges[name]) if name in nudges else x

        return graph.run(graph.x, mark)

    zeros = {name: jnp.zeros_like(clean[name]) for name in receivers}
    each = jax.vmap(jax.grad(metric), (None, 0))(zeros, (jnp.arange(steps) + 0.5) / steps)

    def effects(sender, receiver):
        def record(shares):
            held = {name: (np.ones(clean[name].shape, bool), clean[name]) for name in senders}
            sent = jnp.tensordot(shares, masks.astype(float), shares.ndim)
            moved = clean[sender] + sent * (values[sender] - clean[sender])
            got = graph.patched(graph.x, held | {sender: (held[sender][0], moved)})[1][receiver]
            received = masks_of(receivers[receiver], got.shape).astype(float)
            return jnp.tensordot(received, got * each[receiver].mean(0), got.ndim)

        masks = masks_of(senders[sender], clean[sender].shape)
        shares = jnp.zeros(masks.shape[: -clean[sender].ndim])
        slopes = jax.jacrev(record)(shares)
        return jnp.moveaxis(
            slopes, range(slopes.ndim - shares.ndim, slopes.ndim), range(shares.ndim)
        )

    return {pair: effects(*pair) for pair in itertools.product(senders, receivers)}
