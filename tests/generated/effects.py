"""The nested programs again, with variables, keys or a handled primitive in place of the sows."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import Primitive

import jaxharvest as jh
from jaxharvest import state

from . import duals, layouts, programs
from .oracle import Oracle

X, N, START = np.array([0.3, -0.6], np.float32), np.int32(4), (np.float32(0.5), np.int32(1))
REFUSALS = ("run a second time", "custom derivative", "Reverse-mode differentiation does not work")

visit_p = Primitive("visit")
visit_p.multiple_results = True
visit_p.def_abstract_eval(lambda x, n: [x, n])


def visit(kept, x, n):
    """What each site does: returns the next `(x, n)`, and the next `kept`."""
    total, count = kept
    return (x + 0.1 * total, (n + count) % 17), (0.5 * total + x.sum(), (3 * count + n) % 101)


class Bookkeeper(Oracle):
    def __init__(self, infos, by_path):
        super().__init__(infos, None)
        self.kept, self._by_path = {}, by_path

    def _sow(self, node, x, n):
        path = self._scope + node.name
        self.runs[path].append(None)
        key = path if self._by_path else "state"
        out, kept = visit(self.kept.setdefault(key, (0.5, 1)), x, n)
        if not self._lanes:
            self.kept[key] = kept
        return out

    def _derivative(self, node, x, n):
        """What is kept loses the tangents of a derivative once that has ended."""
        first = duals.next_tag()
        out = super()._derivative(node, x, n)
        self.kept = {k: (duals.older(total, first), m) for k, (total, m) in self.kept.items()}
        return out

    def _scratch(self):
        other = super()._scratch()
        other.kept = dict(self.kept)
        return other


class Case:
    def __init__(self, seed):
        rng = random.Random(seed)
        self.outer, self.handled = rng.choice(["jit", "jit", "eager", "vmap", "grad"]), not seed % 4
        around = programs.Around(reverse=self.outer == "grad", outer_grad=self.outer == "grad")
        self.program = programs.draw(rng, rng.choice([2, 3]), not self.handled, around)
        self.infos = layouts.analyse(self.program)
        self.lanes = {info.sow.name: info.lanes for info in self.infos.values()}
        # Under `jacfwd`, all lanes must share a key, so only the keys outside it are distinct.
        nodes = programs.walk(self.program)
        jacobians = [node for node in nodes if getattr(node, "op", "") in ("jacfwd", "hessian")]
        self.shared = {n.name for n in programs.walk(jacobians) if isinstance(n, programs.Sow)}
        self.keyed = [
            path
            for path, info in self.infos.items()
            if info.valid and info.sow.mode == "append" and info.sow.name not in self.shared
        ]

    def _with_state(self, node, x, n):
        kept = state.variable(node.name, lambda: START)
        out, kept = visit(kept, x, n)
        if not self.lanes[node.name]:
            state.assign(node.name, kept)
        key = state.next_key(broadcast=node.name in self.shared)
        jh.sow(jax.random.key_data(key), node.name, mode=node.mode.removeprefix("cond_"))
        return out

    def run(self, x, n):
        """Returns `(x, n)`, what is kept by name, and the keys."""
        if self.handled:
            f = programs.as_function(self.program, lambda _, x, n: tuple(visit_p.bind(x, n)))
            out, kept = jh.handle(f, {visit_p: visit})(START, x, n)
            return out, {"state": kept}, {}
        f = state.pure(programs.as_function(self.program, self._with_state))
        options = {"allowlist": self.keyed, "capacity": 128, "missing": "ignore"}
        (out, kept), reaps = jh.call_and_reap(f, **options)({}, 0, x, n)
        return out, kept, reaps

    def check(self):
        x, n, slope = jnp.asarray(X), jnp.asarray(N), None

        def loss(x):
            results = (y, _), kept, _ = self.run(x, n)
            return y.sum() + sum(total for total, _ in kept.values()), results

        try:
            if self.outer == "grad":
                grad, results = jax.jit(jax.grad(loss, has_aux=True))(x)
                slope = grad @ programs.DIRECTION
            elif self.outer == "vmap":
                both = jax.jit(jax.vmap(self.run))(jnp.stack([x, -x]), jnp.stack([n, n + 1]))
                results = jax.tree.map(lambda leaf: np.asarray(leaf)[0], both)
            else:
                results = (jax.jit(self.run) if self.outer == "jit" else self.run)(x, n)
        except ValueError as error:
            if self.shared and "only some devices take" in str(error):
                return "a key under `jacfwd` is broadcast where devices part"
            if known := next((text for text in REFUSALS if text in str(error)), None):
                return known
            raise
        except TypeError:
            with pytest.raises(TypeError):
                jax.eval_shape(programs.as_function(self.program), x, n)
            return "JAX refuses the plain program"
        self._compare(*results, slope)
        return "right"

    def _compare(self, out, kept, keys, slope):
        oracle = Bookkeeper(self.infos, not self.handled)
        start = duals.Dual(duals.OUTER, X.astype(float), programs.DIRECTION)
        y, m = oracle.run(self.program, start, int(N))
        np.testing.assert_allclose(out[0], duals.value(y), 1e-3, 1e-4)
        assert out[1] == m
        assert kept.keys() == ({"state"} if self.handled else self.infos.keys())
        for path, (total, count) in kept.items():
            want = oracle.kept.get(path, START)
            np.testing.assert_allclose(total, duals.value(want[0]), 1e-3, 1e-4)
            assert count == want[1], path
        if slope is not None:
            total = y.sum() + sum(total for total, _ in oracle.kept.values())
            np.testing.assert_allclose(slope, duals.split(total, duals.OUTER)[1], 2e-3, 2e-3)
        buffers = jax.tree.leaves(keys, lambda node: isinstance(node, jh.Buffer))
        rows = [tuple(row) for b in buffers for row in np.reshape(b.values, (-1, 2)).tolist()]
        drawn = [row for row in rows if any(row)]
        assert len(set(drawn)) == len(drawn), "A key is drawn twice."
        assert self.handled or len(drawn) == sum(len(oracle.runs[path]) for path in self.keyed)


def check(seed):
    return Case(seed).check()
