"""Nested programs that make, move and mask NaNs, against sets of origins in plain Python.

A program maps `(x, n)` to the next: four floats, and an integer that decides every path.
"""

import itertools
import random
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import jaxharvest as jh

STEPS = ("poison", "poison", "heal", "heal", "roll", "pairs", "convolve", "scatter")
BODIES = ("jit", "remat", "custom", "scan", "reverse", "while", "cond", "vmap", "devices")


class Node(NamedTuple):
    op: str
    name: str
    bodies: tuple = ()


def draw(rng, depth, names, on_devices=False):
    nodes = [Node(rng.choice(STEPS), f"s{next(names)}") for _ in range(rng.randint(1, 3))]
    if depth:
        op = rng.choice(BODIES[:-1] if on_devices else BODIES)
        depths = [depth - 1] + [0] * (op == "cond")
        bodies = tuple(draw(rng, d, names, on_devices or op == "devices") for d in depths)
        nodes.insert(rng.randint(0, len(nodes)), Node(op, "", bodies))
    return nodes


def in_jax(nodes):
    def run(x, n):
        for node in nodes:
            if node.bodies:
                x = _body(node.op, *map(in_jax, node.bodies), x=x, n=n)
            else:
                with jax.named_scope(node.name):
                    x = _step(node.op, x, n)
            n = (3 * n + 1) % 11
        return x

    return run


def _step(op, x, n):
    return {
        "poison": lambda: x + jnp.log(jnp.where(jnp.arange(4) == n % 7, -1.0, 1.0)),
        "heal": lambda: jnp.where(jnp.arange(4) == n % 4, 1.0, x),
        "roll": lambda: jnp.roll(x, n),
        "pairs": lambda: (x.reshape(2, 2) @ jnp.full((2, 2), 0.5)).ravel(),
        "convolve": lambda: jnp.convolve(x, jnp.full(2, 0.5), "same"),
        "scatter": lambda: x.at[n % 4].add(x[(n + 2) % 4]),
    }[op]()


def _body(op, f, other=None, *, x, n):
    if op in ("scan", "reverse"):
        step = lambda x, i: (f(x, n + i), None)  # noqa: E731
        return lax.scan(step, x, jnp.arange(2), reverse=op == "reverse")[0]
    if op == "while":
        step = lambda c: (c[0] + 1, f(c[1], n + c[0]))  # noqa: E731
        return lax.while_loop(lambda c: c[0] < n % 3, step, (0 * n, x + 0 * n))[1]
    if op == "cond":
        return lax.cond(n % 2 == 0, f, other, x, n)
    if op in ("vmap", "devices"):
        lanes = (jax.vmap if op == "vmap" else jax.pmap)(f)(jnp.stack([x, x]), n + jnp.arange(2))
        return jnp.concatenate([lanes[0, :2], lanes[1, 2:]])
    return {"jit": jax.jit, "remat": jax.checkpoint, "custom": _custom}[op](f)(x, n)


def _custom(f):
    g = jax.custom_jvp(f)
    g.defjvp(lambda xs, dots: (f(*xs), dots[0]))
    return g


def in_python(nodes, x, n, steps, clock):
    """Each element is the set of `(time, scope, steps)` of the NaNs that have reached it."""
    for op, name, bodies in nodes:
        at = n % 4
        if op == "poison":
            made = {(next(clock), name, steps)}
            x = [e | made if i == n % 7 else e for i, e in enumerate(x)]
        elif op in ("heal", "scatter"):
            x = [*x[:at], set() if op == "heal" else x[at] | x[(n + 2) % 4], *x[at + 1 :]]
        elif op == "roll":
            x = [x[(i - n) % 4] for i in range(4)]
        elif op == "pairs":
            x = [x[i] | x[i ^ 1] for i in range(4)]
        elif op == "convolve":
            x = [x[i] | x[max(i - 1, 0)] for i in range(4)]
        elif op in ("scan", "reverse", "while"):
            for i in {"scan": (0, 1), "reverse": (1, 0), "while": range(n % 3)}[op]:
                x = in_python(bodies[0], x, n + i, (*steps, i), clock)
        elif op in ("vmap", "devices"):
            first, second = (in_python(bodies[0], x, n + i, steps, clock) for i in range(2))
            x = first[:2] + second[2:]
        else:
            x = in_python(bodies[n % len(bodies)], x, n, steps, clock)
        n = (3 * n + 1) % 11
    return x


def check(seed):
    rng = random.Random(seed)
    program, n, kept = draw(rng, rng.randint(1, 4), itertools.count()), seed % 11, seed % 4
    origins = in_python(program, [set()] * 4, n, (), itertools.count())[kept]

    def f(x, n):
        return in_jax(program)(x, n)[kept]

    report = jh.first_nan(jax.jit(f) if seed % 3 else f)(jnp.ones(4), jnp.array(n))
    if not origins:
        assert report is None, seed
        return "healthy"
    if "vmap" not in str(program) and "devices" not in str(program):  # Lanes run side by side.
        origins = {min(origins)}
    assert (report.scope, report.steps) in {origin[1:] for origin in origins}, seed
    assert report.primitive == "log", seed
    return "found"
