"""Draws nested programs, and turns them into JAX functions.

A program is a list of nodes. Each maps a state `(x, n)` to the next: `x` is two floats and `n` an
integer. Every branch and trip count depends on `n` alone, so rounding cannot change the path.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

CONTROL = ("jit", "remat", "scan", "reverse", "fori", "python", "while", "cond", "switch", "nest")
CUSTOM = ("custom_jvp", "custom_vjp")
FORWARD = ("jvp", "jacfwd", "linearize")
REVERSE = ("grad", "vjp", "jacrev")
DEVICES = {"shard_map": (4,), "mesh": (2, 2), "unchecked": (4,), "pmap": (4,)}
LANES = {"vmap": (2,), "vmap_x": (3,), "jacfwd": (2,), "hessian": (2,), **DEVICES}
TRANSFORMS = (*FORWARD, *REVERSE, "hessian", "vmap", "vmap", "vmap", "vmap_x", *DEVICES)
KINDS = ("x", "x", "x", "tree", "int", "bf16", "key", "const")
MODES = ("append", "append", "append", "append", "strict", "clobber", "cond_clobber")
DIRECTION = np.array([1.0, -0.5], np.float32)


@dataclasses.dataclass(frozen=True)
class Sow:
    name: str
    mode: str
    kind: str
    used: bool


@dataclasses.dataclass(frozen=True)
class Step:
    a: float
    b: int


@dataclasses.dataclass(frozen=True)
class Node:
    """`bodies` are a cond's branches, a while's condition and body, or else just one."""

    op: str
    bodies: tuple
    size: int = 0  # A loop's length, or which side of a while stops the gradient: 1 or 2.


class Around(NamedTuple):
    """What encloses a node, and so what JAX allows there."""

    lanes: tuple = ()
    forward: bool = False
    reverse: bool = False
    devices: bool = False
    outer_grad: bool = False


def draw(rng, depth, transforms, around):
    """A program whose deepest nesting is `depth`."""
    pool = {}
    # JAX cannot name the sharding of a result of one jit unless all its meshes have one shape.
    other_mesh = rng.choice([(2, 2), (2, 2), (4,)])

    def site(around):
        known = pool.setdefault(around.lanes, [])
        if known and rng.random() < 0.45:
            return dataclasses.replace(rng.choice(known), used=rng.random() < 0.85)
        name = f"s{sum(map(len, pool.values()))}"
        known.append(Sow(name, rng.choice(MODES), rng.choice(KINDS), rng.random() < 0.85))
        return known[-1]

    def body(depth, around):
        nodes = [site(around) for _ in range(rng.choice([0, 1, 1, 2] if depth else [1, 1, 2]))]
        nodes.append(Step(round(rng.uniform(0.5, 1.0), 2), rng.randrange(17)))
        if depth:
            nodes.append(node(depth, around))
            if rng.random() < 0.25:
                nodes.append(node(1, around))
        rng.shuffle(nodes)
        return tuple(nodes)

    def allowed(op, around):
        if op in DEVICES:
            return not around.devices and DEVICES[op] != other_mesh
        return not (op == "custom_vjp" and around.forward)

    def node(depth, around):
        ops = TRANSFORMS if transforms and rng.random() < 0.5 else CONTROL + CUSTOM
        op = rng.choice([op for op in ops if allowed(op, around)])
        inside = around._replace(
            lanes=around.lanes + tuple((op in DEVICES, n) for n in LANES.get(op, ())),
            forward=around.forward or op in (*FORWARD, "hessian"),
            reverse=around.reverse or op in (*REVERSE, "hessian"),
            devices=around.devices or op in DEVICES,
        )
        if op == "while":
            test = (site(inside),) if rng.random() < 0.3 else ()
            stop = 0 if not around.reverse else 1 if around.outer_grad else rng.choice([1, 1, 2])
            return Node(op, (test, body(depth - 1, inside)), stop)
        first = body(depth - 1, inside)
        if op in ("cond", "switch"):
            # Branches that sow alike have a layout that does not depend on data.
            others = [
                (*first, Step(0.9, i)) if rng.random() < 0.4 and depth < 3 else body(0, inside)
                for i in range(1 if op == "cond" else 2)
            ]
            return Node(op, (first, *others))
        return Node(op, (first,), rng.choice([0, 1, 2, 2, 3, 3]))

    return body(depth, around)


def walk(nodes):
    for node in nodes:
        yield node
        for body in getattr(node, "bodies", ()):
            yield from walk(body)


def as_function(nodes, site=None):
    """`site(node, x, n)` takes the place of each sow."""

    def run(x, n):
        for node in nodes:
            if isinstance(node, Step):
                x, n = jnp.sin(node.a * x + 0.1 * n) + 0.25 * x[::-1], (5 * n + node.b) % 17
            elif isinstance(node, Sow):
                x, n = (site or sow)(node, x, n)
            else:
                x, n = _OPS[node.op](node, *(as_function(b, site) for b in node.bodies), x=x, n=n)
        return x, n

    return run


def sow(node, x, n):
    value = {
        "x": lambda: x,
        "tree": lambda: {"n": n, "x": (x, None)},
        "int": lambda: n,
        "bf16": lambda: n.astype(jnp.bfloat16),
        "key": lambda: jax.random.wrap_key_data(jnp.stack([n, n + 1]).astype(jnp.uint32)),
        "const": lambda: jnp.array([0.5, -0.25]),
    }[node.kind]()
    if node.mode == "cond_clobber":
        value = jh.sow_cond(value, n % 3 != 0, node.name)
    else:
        value = jh.sow(value, node.name, mode=node.mode)
    if not node.used:
        return x, n
    if node.kind == "tree":
        return value["x"][0], value["n"]
    if node.kind == "key":
        return x, jax.random.key_data(value)[0].astype(jnp.int32)
    if node.kind in ("int", "bf16"):
        return x, value.astype(jnp.int32)
    return (value if node.kind == "x" else x * value + value), n


def _scan(node, f, x, n):
    def step(state, i):
        return f(state[0], state[1] + i), None

    return lax.scan(step, (x, n), jnp.arange(node.size), reverse=node.op == "reverse")[0]


def _python(node, f, x, n):
    for i in range(node.size):
        x, n = f(x, n + i)
    return x, n


def _while(node, test, f, x, n):
    trips = n % 3

    def step(state):
        i, x, n = state
        return i + 1, *f(x, n + i)

    def go_on(state):
        test(*state[1:])
        return state[0] < trips

    start = lax.stop_gradient(x) if node.size == 1 else x
    _, y, n = lax.while_loop(go_on, step, (trips * 0, start, n))
    return (x + 0.5 * lax.stop_gradient(y) if node.size else y), n


def _custom(node, f, x, n):
    """Both rules claim a slope of 2, which no body has."""
    if node.op == "custom_jvp":
        g = jax.custom_jvp(lambda x, n: f(x, n))
        float0 = np.zeros((), jax.dtypes.float0)
        g.defjvp(lambda xs, dots: (g(*xs), (2 * dots[0], float0)))
    else:
        g = jax.custom_vjp(lambda x, n: f(x, n))
        g.defvjp(lambda x, n: (g(x, n), None), lambda _, cts: (2 * cts[0], None))
    return g(x, n)


def _derivative(node, f, x, n):
    """Each adds half of a first or second derivative of `f` to `x`."""

    def vector(x):
        return f(x, n)

    def scalar(x):
        y, m = f(x, n)
        return (y * DIRECTION).sum(), m

    direction = 0 * lax.stop_gradient(x) + DIRECTION  # Varies over devices as x does.
    if node.op == "jvp":
        _, d, m = jax.jvp(vector, (x,), (direction,), has_aux=True)
    elif node.op == "linearize":
        _, linear, m = jax.linearize(vector, x, has_aux=True)
        d = linear(direction)
    elif node.op == "vjp":
        _, pullback, m = jax.vjp(vector, x, has_aux=True)
        (d,) = pullback(direction)
    elif node.op == "hessian":
        d, m = jax.hessian(scalar, has_aux=True)(x)
        d = d @ DIRECTION
    else:
        d, m = getattr(jax, node.op)(scalar, has_aux=True)(x)
    return x + 0.5 * jnp.sin(d), m


def _map(node, f, x, n):
    sizes = LANES[node.op]
    lane = jnp.arange(np.prod(sizes)).reshape(sizes)
    xs, ns = x * (1 - 0.25 * lane[..., None]), n + lane
    if node.op == "vmap":
        ys, ms = jax.vmap(f, in_axes=(1, 0))(xs.T, ns)
    elif node.op == "vmap_x":
        ys, ms = jax.vmap(f, in_axes=(0, None))(xs, n)
    elif node.op == "pmap":
        ys, ms = jax.pmap(f)(xs, ns)
    else:
        names = ("a", "b")[: len(sizes)]
        mesh, ones = Mesh(np.reshape(jax.devices(), sizes), names), (1,) * len(sizes)

        def block(x, n):
            y, m = f(x.reshape(2), n.reshape(()))
            return y.reshape(*ones, 2), m.reshape(ones)

        specs = {"in_specs": P(*names), "out_specs": P(*names)}
        ys, ms = jax.shard_map(block, mesh=mesh, check_vma=node.op != "unchecked", **specs)(xs, ns)
    return ys.reshape(-1, 2).mean(0), ms.sum() % 17


def _fori(node, f, x, n):
    return lax.fori_loop(0, node.size, lambda i, state: f(state[0], state[1] + i), (x, n))


def _wrapped(wrap, node, f, x, n):
    return wrap(f)(x, n)


_OPS = {
    "jit": functools.partial(_wrapped, jax.jit),
    "remat": functools.partial(_wrapped, jax.checkpoint),
    "nest": functools.partial(_wrapped, functools.partial(jh.nest, scope="in")),
    "scan": _scan,
    "reverse": _scan,
    "fori": _fori,
    "python": _python,
    "while": _while,
    "cond": lambda node, f, g, x, n: lax.cond(n % 2 == 0, f, g, x, n),
    "switch": lambda node, *fs, x, n: lax.switch(n % 3, fs, x, n),
    **dict.fromkeys(("vmap", "vmap_x", *DEVICES), _map),
    **dict.fromkeys(CUSTOM, _custom),
    **dict.fromkeys((*FORWARD, *REVERSE, "hessian"), _derivative),
}
