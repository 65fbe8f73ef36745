"""Random hierarchical samplers, whose densities are checked with no inversion.

A density must integrate to 1, and give each cell of a grid the share of the sampler's own draws
that fall in it. Some programs hold a trap, and must then be refused or pass the same check.
"""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random

import jaxharvest as jh

DRAWS, NODES, CELLS = 200_000, 240, 6

# Each takes a key and a number between -1 and 1, which may depend on an earlier output.
CONTINUOUS = [
    lambda key, a: a + jnp.exp(a / 2) * random.normal(key),
    lambda key, a: random.laplace(key) / (2 + a),
    lambda key, a: random.t(key, 6 + a) - a,
    lambda key, a: random.gamma(key, 3 + a) / 3,
    lambda key, a: random.beta(key, 3 + a, 2.0),
    lambda key, a: random.uniform(key, minval=a - 2, maxval=1.5),
    lambda key, a: random.truncated_normal(key, a - 1, 2.5),
    lambda key, a: random.gumbel(key) * 0.5 + a,
    lambda key, a: random.normal(key, (3,))[1] + a,
    lambda key, a: random.dirichlet(key, jnp.array([2, 3 + a, 1]))[1],
]
DISCRETE = [
    lambda key, a: random.poisson(key, 3 + a),
    lambda key, a: random.binomial(key, 5, 0.5 + a / 3).astype(int),
    lambda key, a: 2 * random.geometric(key, 0.5 + a / 4) - 3,
    lambda key, a: random.categorical(key, jnp.array([0, a, -a])) ** 2,
    lambda key, a: random.bernoulli(key, 0.5 + a / 4, (3,)).sum(),
    lambda key, a: jnp.abs(random.poisson(key, 3 + a) - 2),
]
STEPS = [
    lambda x, a: 1.5 * x - a,
    lambda x, a: jnp.exp(x / 4),
    lambda x, a: jnp.tanh(x / 4),
    lambda x, a: jnp.arcsinh(x) / (a - 2),
    lambda x, a: jax.nn.softplus(x),
    lambda x, a: jnp.where(x > 0.3, x, 0.5 * x + 0.15),
    lambda x, a: x + x**3 / 9,
    lambda x, a: jnp.abs(x - 0.4),
    lambda x, a: (x + 3) ** 2 / 9,
]


def _pair(f, g, key, a):
    first, second, third = random.split(key, 3)
    return random.bernoulli(first, 0.4 + a / 4), f(second, a), g(third, a)


def _by_cond(f, g, key, a):
    return lax.cond(random.bernoulli(random.fold_in(key, 0), 0.3), f, g, random.fold_in(key, 1), a)


def _by_index(f, g, key, a):
    z, *values = _pair(f, g, key, a)
    return jnp.stack(values)[z.astype(int)]


def _by_parameter(f, g, key, a):
    z = random.categorical(random.fold_in(key, 0), jnp.array([0.0, a, 1]))
    return f(random.fold_in(key, 1), jnp.array([-0.9, a, 0.9])[z])


def _rejection(f, g, key, a):
    again = lambda state: (state[0] + 1, f(random.fold_in(key, state[0]), a))  # noqa: E731
    return lax.while_loop(lambda state: (state[0] < 2) & (state[1] < 1), again, again((0,)))[1]


def _callback(f, g, key, a):
    noise = lambda words: (words[..., 0] / 2**32).astype(np.float32)  # noqa: E731
    shape = jax.ShapeDtypeStruct((), np.float32)
    words = random.key_data(random.fold_in(key, 0))
    return f(random.fold_in(key, 1), a) + jax.pure_callback(
        noise, shape, words, vmap_method="expand_dims"
    )


MIXTURES = [lambda *args: jnp.where(*_pair(*args)), _by_cond, _by_index, _by_parameter]
TRAPS = [
    lambda *args: sum(_pair(*args)[1:]),
    lambda f, g, key, a: f(random.fold_in(key, 0), jnp.tanh(g(random.fold_in(key, 1), a))),
    lambda f, g, key, a: jnp.clip(f(key, a), 0.4, 3),
    lambda f, g, key, a: jnp.where(random.bernoulli(key), f(key, a), g(key, a)),
    lambda *args: (lambda z, x, _: z * x)(*_pair(*args)),
    _rejection,
    _callback,
]
CALLS = [
    lambda f: f,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda k, a: jax.vmap(f)(k[None], a[None])[0],
]


class Case:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.trap = self.pick(["draw", "key"]) if seed % 3 == 2 else None
        count = 2 if self.trap == "key" else self.pick([1, 2])
        self.form = self.pick(["chain", "array", "scan", "lanes"]) if count == 2 else "chain"
        is_discrete = [self.random.random() < 0.25 for _ in range(count)]
        self.nodes = [self.node(own) for own in is_discrete]
        if self.form != "chain":
            self.nodes, is_discrete = self.nodes[:1] * 2, is_discrete[:1] * 2
        self.is_discrete = is_discrete

    def pick(self, options):
        return options[self.random.integers(len(options))]

    def leaf(self, is_discrete):
        draw = self.pick(DISCRETE if is_discrete else CONTINUOUS)
        steps = [self.pick(STEPS) for _ in range(0 if is_discrete else self.random.integers(3))]

        def leaf(key, a):
            x = draw(key, a)
            for step in steps:
                x = step(x, a)
            return x

        return self.pick(CALLS)(leaf)

    def node(self, is_discrete):
        f, g = self.leaf(is_discrete), self.leaf(is_discrete)
        if self.trap == "draw":
            join = self.pick(TRAPS[:2] if is_discrete else TRAPS)
        elif self.random.random() < 0.5:
            join = self.pick(MIXTURES)
        else:
            return f
        return lambda key, a: join(f, g, key, a)

    def __call__(self, key, a):
        keys = jnp.stack([key] * 2) if self.trap == "key" else random.split(key)
        if self.form == "lanes":
            return list(jax.vmap(self.nodes[0])(keys, jnp.array([a, -a])))
        if self.form == "scan":
            step = lambda a, key: (jnp.tanh((x := self.nodes[0](key, a)) / 2), x)  # noqa: E731
            return list(lax.scan(step, a, keys)[1])
        values = []
        for node, key in zip(self.nodes, keys, strict=False):
            values.append(node(key, jnp.tanh(values[-1] / 2) if values else a))
        return list(jnp.stack(values)[::-1])[::-1] if self.form == "array" else values


def _axis(draws, is_discrete):
    """The nodes and weights of a quadrature that is finest where the draws are, and cell edges."""
    if is_discrete:
        nodes = np.arange(draws.min(), draws.max() + 1)
        return nodes, np.ones(len(nodes)), np.unique(np.quantile(draws, [0.3, 0.7]) // 1 + 0.5)
    shares = (1 - np.cos(np.linspace(0, np.pi, NODES + 1))) / 2
    knots = np.unique(np.quantile(draws.astype(float), shares))
    fine = np.interp(np.arange(0, len(knots) - 0.9, 0.5), np.arange(len(knots)), knots)
    edges = knots[len(knots) // CELLS :: len(knots) // CELLS]
    return ((fine[1:] + fine[:-1]) / 2).astype(np.float32), np.diff(fine), edges


def _refusal(density, *args):
    try:
        jax.eval_shape(density, *args)
    except jh.HarvestError as error:
        return str(error)


def check(seed):
    case, a = Case(seed), jnp.float32(np.random.default_rng(seed).uniform(-1, 1))
    density = jh.log_prob(case)
    if refusal := _refusal(density, jax.eval_shape(case, random.key(0), a), a):
        assert case.trap, refusal
        assert __file__ in refusal, refusal
        return "refused"
    draws = jax.jit(jax.vmap(case, (0, None)))(random.split(random.key(seed), DRAWS), a)
    draws = list(map(np.asarray, draws))
    nodes, weights, edges = zip(*map(_axis, draws, case.is_discrete), strict=True)
    grid = [x.ravel() for x in np.meshgrid(*nodes, indexing="ij")]
    mass = np.exp(np.asarray(jax.jit(jax.vmap(density, (0, None)))(grid, a), float))
    mass *= np.prod(np.meshgrid(*weights, indexing="ij"), 0).ravel()
    assert abs(mass.sum() - 1) < 0.02, f"The total mass is {mass.sum()}."
    bins = [[*itertools.chain([-np.inf], own, [np.inf])] for own in edges]
    found, want = (np.histogramdd(x, bins, weights=w)[0] for x, w in ((grid, mass), (draws, None)))
    assert np.abs(found - want / DRAWS).max() < 0.01, "The mass of a cell is not its share."
    return "right"
