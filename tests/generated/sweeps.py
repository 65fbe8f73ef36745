"""Sweeps a site of a random program, and compares with one run of the oracle for each index."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np

import jaxharvest as jh

from . import cases, layouts, programs
from .cases import N, X
from .oracle import Oracle

MOST_RUNS = 48


def _longer(nodes, rng):
    """Lengthens the outermost loops, so that a small budget cannot record every step."""
    return tuple(
        dataclasses.replace(node, size=rng.choice([1, 4, 7, 12]))
        if getattr(node, "op", "") in ("scan", "reverse", "fori")
        else node
        for node in nodes
    )


class Case:
    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.outer, self.path = rng.choice(["eager", "eager", "jit"]), None
        while self.path is None:
            parts = [programs.draw(rng, d, seed % 3 == 0, programs.Around()) for d in (2, 1)]
            loop = programs.Node(rng.choice(["scan", "reverse", "python", "jit"]), parts[1:], 2)
            self.program = parts[0] if rng.random() < 0.5 else (loop, loop)
            self.program = _longer(self.program, rng) if rng.random() < 0.5 else self.program
            self.infos = layouts.analyse(self.program)
            self.ops = {getattr(node, "op", None) for node in programs.walk(self.program)}
            self._choose(rng)
        self.f = programs.as_function(self.program)

    def _choose(self, rng):
        fit = [p for p, info in self.infos.items() if info.valid and None not in info.append]
        if not fit:
            return
        path = max(fit, key=lambda p: len(self.infos[p].append) + 1.5 * rng.random())
        info = self.infos[path]
        per_lane = info.sow.kind == "x" and not self.ops & {"jacfwd", "hessian"}
        first = 0 if per_lane else len(info.lanes)
        self.shape = (*info.leading, *[2] * (info.sow.kind in ("x", "const")))
        self.axes = [axis for axis in range(first, len(self.shape)) if rng.random() < 0.75]
        rng.shuffle(self.axes)
        sizes = [n if axis >= first else 1 for axis, n in enumerate(info.leading)]
        numbers = np.random.default_rng(rng.randrange(2**32))
        self.values = [
            numbers.uniform(-1, 1, (*sizes, 2))
            if shape and info.sow.kind != "key"
            else numbers.integers(9, size=(*sizes, *shape))
            for shape in cases.SHAPES[info.sow.kind]
        ]
        if 0 < np.prod([self.shape[axis] for axis in self.axes]) <= MOST_RUNS:
            self.path = path

    def _run_of_the_oracle(self, index):
        """The result with one slice patched, and the executions of each site."""
        mask = np.zeros(self.shape, bool)
        np.moveaxis(mask, self.axes, range(len(self.axes)))[index] = True

        def edit(path, run, serial):
            if path != self.path:
                return run.leaves
            row = run.lanes + run.steps
            own = tuple(i % n for i, n in zip(row, self.values[0].shape, strict=False))
            pairs = zip(run.leaves, self.values, strict=True)
            return [_mixed(mask[row], value[own], leaf) for leaf, value in pairs]

        oracle = Oracle(self.infos, edit)
        return oracle.run(self.program, X.astype(float), int(N)), oracle.runs

    def check(self):
        rng, log = self.rng, []
        watched = self._watched() if rng.random() < 0.35 else None

        def site(node, x, n):
            if watched and node.name == self.infos[watched].sow.name:
                jax.debug.callback(lambda n: log.append(int(n)), n, ordered=True)
            return programs.sow(node, x, n)

        sweep = jh.sweep(
            programs.as_function(self.program, site),
            self.path,
            axes=self.axes,
            value=cases.as_value(self.infos[self.path].sow.kind, self.values),
            batch_size=None if watched else rng.choice([None, None, 1, 3]),
            memory=rng.choice([1, 600, 2**20]),
            progress=False,
        )
        got = (jax.jit(sweep) if self.outer == "jit" else sweep)(jnp.asarray(X), jnp.asarray(N))
        jax.effects_barrier()
        seen = []
        for index in np.ndindex(*(self.shape[axis] for axis in self.axes)):
            want, runs = self._run_of_the_oracle(index)
            cases.assert_close([leaf[index] for leaf in got], want, f"the run {index}")
            seen += runs[watched] if watched else []
        if watched:
            assert len(log) == len(seen), "the number of effects"
        if watched and watched != self.path and self.infos[watched].sow.kind == "int":
            assert log == [int(run.leaves[0]) for run in seen], "the order of effects"

    def _watched(self):
        """A site beside which an effect runs just as often, if there is one."""
        if self.ops & {*programs.TRANSFORMS, *programs.CUSTOM, "nest", "while"}:
            return None
        return self.rng.choice([path for path, info in self.infos.items() if info.valid])


def _mixed(mask, value, leaf):
    """Not `np.where`, since the leaf may be a dual number."""
    return leaf * (1 - mask) + value * mask if np.any(mask) else leaf


def check(seed):
    return cases.outcome(Case(seed))
