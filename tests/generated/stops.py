"""Selects from a random program and drops its result, so that its loops may stop early."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxharvest as jh

from . import cases, duals, layouts, programs
from .cases import N, X, as_leaves, assert_close, flat

LOOPS = ("scan", "reverse", "fori", "while")


class Case(cases.Case):
    """One or two sites are reaped, mostly with `select`. Others may be planted."""

    def __init__(self, seed, transforms):
        super().__init__(seed, transforms)
        rng = self.rng
        if self.outer in ("grad", "reap_grads"):
            self.outer = "grad"
        else:
            self.outer = rng.choice(["jit", "traced", "vmap", "of a jit", "of a jit"])
        loops = [node for node in programs.walk(self.program) if getattr(node, "op", "") in LOOPS]
        names = {sow.name for _, sow, _ in layouts.occurrences(loops) if sow.mode == "append"}
        looped = [path for path in self.reaped if self.infos[path].sow.name in names]
        kept = rng.sample(looped, min(len(looped), rng.choice([1, 1, 2])))
        replaced = self.plants.keys() - self.reaped.keys()
        self.reaped = {path: self.reaped[path] for path in kept}
        for path in kept:
            if rng.random() < 0.9:
                info = self.infos[path]
                index = cases.random_index(rng, info.leading, [True] * len(info.lanes), ())
                self.reaped[path] = index, self.reaped[path][1], None
        # The allowlist has to let a plant through, so its site is reaped unless it is replaced.
        planted = [path for path in self.plants if path in kept or path in replaced]
        planted = [] if self.outer == "of a jit" else planted
        self.plants, self.edits = ({p: d[p] for p in planted} for d in (self.plants, self.edits))

    def _reap(self, x, n, select=None):
        options = {**self.options, "allowlist": [*self.reaped, *self.plants]}
        options["select"] = select or options["select"]
        if self.outer == "of a jit":
            return jh.reap(jax.jit(self.f), **options)(x, n)
        return jh.harvest(self.f, **options)(self.plants, x, n)[1]

    def _check_reaps(self, x, n, reaps):
        expected = self.expected(self.oracle(x.astype(float), n)[1], duals.value)
        assert flat(reaps).keys() == expected.keys()
        for path, leaves in expected.items():
            assert_close(as_leaves(flat(reaps)[path]), leaves, path)

    def check(self):
        if self.outer == "grad":
            self._check_grad()
        elif self.outer == "vmap":
            xs, ns = np.stack([X, -X]), np.array([N, N + 1])
            reaps = jax.jit(jax.vmap(self._reap))(xs, ns)
            for i in range(2):
                self._check_reaps(xs[i], ns[i], jax.tree.map(lambda r, i=i: r[i], reaps))
        elif self.outer == "traced":
            self._check_reaps(X, N, jax.jit(self._reap)(X, N, self.options["select"]))
        else:
            reap = self._reap if self.outer == "of a jit" else jax.jit(self._reap)
            self._check_reaps(X, N, reap(X, N))

    def _check_grad(self):
        floats = [path for path in self.reaped if self.infos[path].sow.kind == "x"]

        def loss(x):
            reaps = self._reap(x, jnp.asarray(N))
            return sum((jax.tree.leaves(flat(reaps)[path])[0].sum() for path in floats), 0.0), reaps

        grad, reaps = jax.jit(jax.grad(loss, has_aux=True))(X)
        self._check_reaps(X, N, reaps)
        _, runs = self.oracle(duals.Dual(duals.OUTER, X.astype(float), programs.DIRECTION), N)
        slopes = self.expected(runs, cases.outer_tangent)
        want = sum(slopes[path][0].sum() for path in floats)
        assert_close([grad @ programs.DIRECTION], [want], "the gradient")


def check(seed):
    drawn = (Case(1000 * seed + i, transforms=seed % 3 > 0) for i in range(1000))
    return cases.outcome(next(case for case in drawn if case.options["select"]))
