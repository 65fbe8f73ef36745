"""Cuts a random program at a random execution, and compares with a plant there and the oracle."""

import collections
import functools
import math
import random

import jax
import jax.numpy as jnp

import jaxharvest as jh
from jaxharvest import _jax

from . import duals, layouts, programs
from .cases import N, X, _jax_refuses, as_leaves, assert_close, outer_tangent
from .oracle import Oracle

DERIVATIVES = {*programs.FORWARD, *programs.REVERSE, "hessian"}
BRANCHING = {"while", "cond", "switch"}

# The documented refusals, and the nodes of which each needs one around the site.
REFUSALS = {
    "under a derivative inside": DERIVATIVES,
    "function with a custom derivative": set(programs.CUSTOM),
    "inside a `shard_map`": set(programs.DEVICES),
    "as data decides": BRANCHING,
    "which that is depends on data": BRANCHING,
}


def around(nodes, name, ops=frozenset()):
    """The kinds of node that enclose a sow of this name."""
    found = set()
    for node in nodes:
        if getattr(node, "name", None) == name:
            found |= ops
        for body in getattr(node, "bodies", ()):
            found |= around(body, name, ops | {node.op})
    return found


def steps_in(nodes):
    """How many steps a program has once its loops are unrolled."""
    repeats = lambda node: node.size if node.op in ("python", "fori", "scan", "reverse") else 1  # noqa: E731
    bodies = ((repeats(node), body) for node in nodes for body in getattr(node, "bodies", ()))
    own = sum(isinstance(node, programs.Step) for node in nodes)
    return own + sum(count * steps_in(body) for count, body in bodies)


def changed(kind, leaves):
    """What the program is resumed with, as leaves of NumPy, dual or JAX arrays."""
    if kind in ("x", "const"):
        return [0.5 * leaves[0] + 0.25]
    return [leaves[0] + 1, -1.0 * leaves[1]] if kind == "tree" else [leaves[0] + 1]


def change(kind, value):
    if kind == "key":
        return jax.random.wrap_key_data(jax.random.key_data(value) + 1)
    leaves, tree = jax.tree.flatten(value)
    return jax.tree.unflatten(tree, changed(kind, leaves))


class Case:
    """A program, and one execution that it runs. Each sow is followed by an effect."""

    def __init__(self, seed, transforms):
        rng = random.Random(seed)
        self.outer = rng.choice(["eager", "jit", "apart", "grad", "grad", "harvest"])
        grad = self.outer == "grad"
        self.program = programs.draw(
            rng,
            rng.choice([2, 3, 3, 4]),
            transforms,
            programs.Around(reverse=grad, outer_grad=grad),
        )
        self.ops = {getattr(node, "op", None) for node in programs.walk(self.program)}
        self.infos, self.log = layouts.analyse(self.program), []
        self.f = programs.as_function(self.program)
        self.logged = programs.as_function(self.program, self._sow_and_log)
        self.path = None
        runs = self.oracle(X.astype(float))[1]
        enclosing = {path: around(self.program, self.infos[path].sow.name) for path in runs}
        refused = {*DERIVATIVES, *programs.CUSTOM, *programs.DEVICES}
        # Most of the cuts are deep, and where they should succeed.
        weights = [
            (1 + len(ops)) ** 3 / (200 if ops & refused else 1) for ops in enclosing.values()
        ]
        if not runs:
            return
        (self.path,) = rng.choices(list(runs), weights)
        self.info, self.enclosing = self.infos[self.path], enclosing[self.path]
        self.steps = rng.choice(runs[self.path]).steps
        # On each lane, the number of the last execution with these steps.
        self.chosen = {r.lanes: i for i, r in enumerate(runs[self.path]) if r.steps == self.steps}
        self.is_repeated = len(self.chosen) < sum(r.steps == self.steps for r in runs[self.path])
        sizes = zip(self.steps, self.info.append, strict=True)
        self.step = tuple(i - (size or 0) * rng.randrange(2) for i, size in sizes)

    @property
    def lacks_integers(self):
        """Whether some lane misses the execution, and the value has no NaN to show that."""
        is_float = self.info.sow.kind in ("x", "const")
        return not is_float and len(self.chosen) < math.prod(self.info.lanes)

    def _sow_and_log(self, node, x, n):
        x, n = programs.sow(node, x, n)
        jax.debug.callback(lambda n: self.log.append((node.name, int(n))), n)
        return x, n

    def oracle(self, x, scale=1.0):
        """The results, the runs, and the values at the cut. `scale` edits all "x" sites first."""
        values, self.earlier = {}, 0

        def edit(path, run, serial):
            leaves, kind = run.leaves, self.infos[path].sow.kind
            leaves = [scale * leaves[0]] if kind == "x" else leaves
            if path != self.path or self.chosen.get(run.lanes) != serial:
                self.earlier += not values
                return leaves
            values[run.lanes] = list(map(duals.value, leaves))
            return changed(kind, leaves)

        oracle = Oracle(self.infos, edit)
        return oracle.run(self.program, x, int(N)), oracle.runs, values

    def effects(self, f, *args):
        self.log.clear()
        out = f(*args)
        jax.effects_barrier()
        return out, collections.Counter(self.log)

    def whole(self, x, n):
        value, resume = jh.cut(self.f, self.path, step=self.step)(x, n)
        return resume(change(self.info.sow.kind, value)), value

    def check(self):
        x, n = jnp.asarray(X), jnp.asarray(N)
        if self.outer == "grad":
            grad, (out, value) = jax.jit(jax.grad(self._loss, has_aux=True))(x, n)
            (y, _), _, _ = self.oracle(duals.Dual(duals.OUTER, X.astype(float), programs.DIRECTION))
            assert_close([grad @ programs.DIRECTION], [outer_tangent(y).sum()], "the gradient")
        elif self.outer == "harvest":  # An edit that is applied twice, or not at all, would show.
            paths = [p for p, info in self.infos.items() if info.valid and info.sow.kind == "x"]
            plant = jh.plant(self.whole, missing="ignore")
            out, value = jax.jit(lambda: plant(dict.fromkeys(paths, lambda v: 0.75 * v), x, n))()
        elif self.outer == "jit":
            out, value = jax.jit(self.whole)(x, n)
        else:
            out, value = self._check_effects(x, n)
        want, _, values = self.oracle(X.astype(float), 0.75 if self.outer == "harvest" else 1.0)
        assert_close(out, want, "the results")
        for lanes, leaves in values.items():
            assert_close([leaf[lanes] for leaf in as_leaves(value)], leaves, "the value")

    def _loss(self, x, n):
        out, value = self.whole(x, n)
        return out[0].sum(), (out, value)

    def _check_effects(self, x, n):
        wrap, kind = jax.jit if self.outer == "apart" else lambda f: f, self.info.sow.kind
        cut = wrap(jh.cut(self.logged, self.path, step=self.step))
        (value, resume), before = self.effects(cut, x, n)
        out, after = self.effects(wrap(lambda r, v: r(v)), resume, new := change(kind, value))
        has_lanes = bool(self.ops & set(programs.LANES))
        if not (has_lanes or self.ops & DERIVATIVES) and all(i.valid for i in self.infos.values()):
            self.oracle(X.astype(float))
            assert before.total() == self.earlier, "the effects before the cut"
        # With a batched predicate, JAX runs effects on lanes that did not take their branch.
        if not (self.is_repeated or (has_lanes and self.ops & BRANCHING)):
            if self.info.sow.mode == "append" and (kind == "x" or not has_lanes):
                new = jh.at[(*[slice(None)] * len(self.info.lanes), *self.steps)].set(new)
            elif has_lanes:
                return out, value
            plant = functools.partial(jh.plant(self.logged), {self.path: new})
            planted, effects = self.effects(jax.jit(plant), x, n)
            assert_close(out, planted, "the plant")
            assert before + after == effects, "the effects"
        return out, value


def check(seed, transforms=None):
    """Returns "right", or why there is no result to compare."""
    case = Case(seed, seed % 2 == 1 if transforms is None else transforms)
    if case.path is None:
        return "no site runs"
    # XLA fuses such a chain, in plain JAX too, and its time then doubles with each step.
    if steps_in(case.program) > 40:
        return "too long to unroll"
    try:
        case.check()
    except (ValueError, TypeError, NotImplementedError, jax.errors.JaxRuntimeError) as error:
        _jax.forget_failed_effects()
        if "no NaN for some lanes only" in str(error) and case.lacks_integers:
            return "refused: integers that some lanes never reach"
        text = str(error) if isinstance(error, jh.HarvestError) else ""
        for phrase, needs in REFUSALS.items():
            if phrase in text and case.enclosing & needs:
                return f"refused: {phrase}"
        if "which that is depends on data" in text and case.info.sow.mode == "cond_clobber":
            return "refused: the last of a `sow_cond`"
        if _jax_refuses(case):
            return "JAX refuses the plain program"
        raise
    return "right"
