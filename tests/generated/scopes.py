"""Random programs of nested scopes and control flow, tapped, against the same in plain Python."""

import collections
import functools
import random
import re

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxharvest as jh

Node = collections.namedtuple("Node", "kind body label")


def _custom(decorator, f):
    g = decorator(f)
    if decorator is jax.custom_jvp:
        g.defjvp(lambda xs, dots: (g(*xs), dots[0]))
    else:
        g.defvjp(lambda x: (g(x), None), lambda _, ct: (ct,))
    return g


# How each construct wraps a function in JAX, and how often it runs it.
WRAPPERS = {
    "jit": (jax.jit, 1),
    "inline": (functools.partial(jax.jit, inline=True), 1),
    "remat": (jax.checkpoint, 1),
    "custom_jvp": (functools.partial(_custom, jax.custom_jvp), 1),
    "custom_vjp": (functools.partial(_custom, jax.custom_vjp), 1),
    "cond": (lambda f: lambda x: lax.cond(x[0] < 1e9, f, lambda x: f(-x), x), 1),
    "scan": (lambda f: lambda x: lax.scan(lambda h, _: (f(h), h), x, length=2)[0], 2),
    "while": (
        lambda f: lambda x: lax.fori_loop(0, jnp.int32(x[0] < 1e9) + 1, lambda _, h: f(h), x),
        2,
    ),
    "twice": (lambda f: lambda x: f(f(x)), 2),
    "twice inlined": (lambda f: WRAPPERS["twice"][0](jax.jit(f, inline=True)), 2),
}


def draw(rng, depth):
    kind = rng.choice(["scope", "scope", "chain", "skip", "wrap", "wrap"]) if depth else "step"
    if kind == "step":
        return Node(kind, (), rng.uniform(0.5, 1.5))
    body = tuple(draw(rng, rng.randrange(depth // 2, depth)) for _ in range(1 + (kind == "chain")))
    label = rng.choice("ab" if kind == "scope" else list(WRAPPERS))
    return Node(kind, body, label)


def as_function(node):
    first, *rest = [*map(as_function, node.body)] or [None]
    if node.kind == "step":
        return lambda x: jnp.sin(node.label * x) + 0.1
    if node.kind == "chain":
        return lambda x: rest[0](first(x))
    if node.kind == "skip":
        return lambda x: x - first(x)
    return (
        jax.named_call(first, name=node.label)
        if node.kind == "scope"
        else WRAPPERS[node.label][0](first)
    )


def run(node, x, scopes, visit):
    """The oracle. `visit(name, value)` gives the value to go on with.

    `scopes` has the spellings of the open scope, one with each choice of a `#n`, and its tally.
    """
    paths, tally = scopes

    def spelt(tail):
        number = tally[tail]
        tally[tail] += 1
        return [path + tail for path in paths] + [f"{paths[0]}{tail}#{number}"]

    def visits(names, value):
        return functools.reduce(lambda value, name: visit(name.lstrip("/"), value), names, value)

    if node.kind == "step":
        return visits(spelt(":sin")[-1:], np.sin(node.label * x)) + 0.1
    first, *rest = (functools.partial(run, part, visit=visit) for part in node.body)
    if node.kind == "chain":
        return rest[0](first(x, scopes), scopes)
    if node.kind == "skip":
        return x - first(x, scopes)
    if node.kind == "scope":
        own = spelt(f"/{node.label}")
        x = visits([f"{path}:in" for path in own], x)
        return visits(own, first(x, (own, collections.Counter())))
    for _ in range(WRAPPERS[node.label][1]):
        x = first(x, scopes)
    return x


def _top():
    return [""], collections.Counter()


def check(seed):
    """Reads the input and output of every scope, with one of them edited, and then one `#n`."""
    rng = random.Random(seed)
    program, x = Node("scope", (draw(rng, 6),), "a"), np.array([0.3, -0.8], np.float32)
    met = {}
    run(program, x, _top(), lambda name, value: (met.setdefault(name), value)[1])
    names = [name for name in met if "#" not in name]
    outcome = _compare(seed, program, x, names, rng.choice(names))
    numbered = rng.choice([name for name in met if "#" in name])
    try:
        return outcome if outcome == "refused" else _compare(seed, program, x, [numbered], numbered)
    except jh.HarvestError as error:
        in_loop = "`scan` or `while_loop`" in str(error) and re.search("scan|while", str(program))
        if in_loop or ("#0" not in numbered and "counts from 0" in str(error)):
            return outcome
        if "never runs" in str(error):  # Another run of the scope around it has none.
            return outcome
        raise


def _compare(seed, program, x, names, edited):
    log = collections.defaultdict(list)

    def visit(name, value):
        log[name].append(value := 0.5 * value + 1 if name == edited else value)
        return value

    expected = run(program, x.astype(float), _top(), visit)
    f = jh.tap(as_function(program), {name: name for name in names})
    # One site may sit in loops of different depths, so its executions are gathered by callbacks.
    got = collections.defaultdict(list)

    def plant(name, value):
        value = 0.5 * value + 1 if name == edited else value
        jax.debug.callback(got[name].append, value)
        return value

    planted = functools.partial(
        jh.plant(f), {name: functools.partial(plant, name) for name in names}
    )
    try:
        out = (jax.jit(planted) if seed % 2 else planted)(x)
    except jh.HarvestError as error:
        # Inlined, a function that repeats itself looks like a jaxpr that is evaluated twice.
        if "several times in a row" in str(error) and "inline" in str(program):
            return "refused"
        raise
    jax.effects_barrier()
    np.testing.assert_allclose(out, expected, 1e-3, 1e-4)
    for name in names:
        rows = (np.sort(np.array(rows), 0) for rows in (got[name], log[name]))
        np.testing.assert_allclose(*rows, 1e-3, 1e-4, err_msg=f"{name} in seed {seed}")
    return "right"
