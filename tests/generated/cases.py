"""Harvests a random program with random plants and options, and compares with the oracle."""

import dataclasses
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxharvest as jh

from . import duals, layouts, programs
from .oracle import Oracle

ROOM = 24  # More than the size of any axis that depends on data.
SHAPES = {
    "x": [(2,)],
    "const": [(2,)],
    "tree": [(), (2,)],
    "key": [(2,)],
    "int": [()],
    "bf16": [()],
}
X, N = np.array([0.3, -0.8], np.float32), np.int32(4)

# The documented refusals that a random program can meet, and the nodes that each needs.
REFUSALS = {
    "same on every lane": set(programs.LANES),
    "function with a custom derivative": set(programs.CUSTOM),
    "runs a second time": {"while"},
    "no gradient in reverse": {"while"},
    "hold only empty loops": {"scan", "reverse", "fori"},
}


def random_index(rng, leading, lanes, shape):
    """An index of the reaped shape. Only integers and arrays go where an axis depends on data."""
    count = rng.choice([1, 2, 3])

    def item(axis, size):
        if size == 0 or (axis < len(lanes) and not lanes[axis]):
            return slice(None)
        low, high = -(size or 0), size or 3
        choice = rng.choice(["int", "array"] + ["all", "all", "slice"] * (size is not None))
        if choice == "int":
            return rng.randrange(low, high)
        if choice == "array":
            return np.array([rng.randrange(low, high) for _ in range(count)])
        bounds = (rng.choice([None, rng.randrange(low, high + 1)]) for _ in range(2))
        return slice(None) if choice == "all" else slice(*bounds, rng.choice([None, 2]))

    return tuple(item(axis, size) for axis, size in enumerate((*leading, *shape)))


def as_value(kind, leaves):
    if kind == "tree":
        return {"n": leaves[0], "x": (leaves[1], None)}
    return jax.random.wrap_key_data(leaves[0].astype(np.uint32)) if kind == "key" else leaves[0]


def as_leaves(value):
    def plain(leaf):
        is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf)

    return [plain(leaf) for leaf in jax.tree.leaves(value)]


def random_plant(rng, info, per_lane):
    """A plant, what it does to a run, and whether it replaces the site."""
    kind, floats = info.sow.kind, info.sow.kind in ("x", "const")
    numbers = np.random.default_rng(rng.randrange(2**32))
    choice = rng.choice(["value", "rows", *["function", "indexed", "at", "at", "at"] * floats])
    if choice in ("value", "rows"):
        sizes = [n if per_lane else 1 for n in info.lanes] + [
            1 if n is None else n for n in info.append
        ]
        sizes = [rng.choice([n, n, n, 1]) for n in sizes] if choice == "rows" else []
        leaves = [
            numbers.uniform(-1, 1, (*sizes, 2))
            if shape and kind != "key"
            else numbers.integers(9, size=(*sizes, *shape))
            for shape in SHAPES[kind]
        ]

        def replace(run):
            row = tuple(
                0 if n == 1 else i for i, n in zip(run.lanes + run.steps, sizes, strict=False)
            )
            return [leaf[row] for leaf in leaves]

        return as_value(kind, leaves), replace, True
    if choice == "function":
        return (
            lambda v: jnp.sin(v) * v[::-1],
            lambda run: [duals.sin(v := run.leaves[0]) * v[::-1]],
            False,
        )
    if choice == "indexed":

        def by_step(v, *steps):
            return v * (1 + sum(0.1 * (axis + 1) * i for axis, i in enumerate(steps))) * 0.5

        return jh.indexed(by_step), lambda run: [by_step(run.leaves[0], *run.steps)], False

    # NumPy applies the edit to a whole reaped array, as a gain, an offset and a count of sines.
    plant, layers = jh, []
    for _ in range(rng.choice([1, 1, 2])):
        index = random_index(rng, info.leading, [per_lane] * len(info.lanes), (2,))
        shape = (*(ROOM if n is None else n for n in info.leading), 2)
        gain, offset, sines = np.ones(shape), np.zeros(shape), np.zeros(shape, int)
        op = rng.choice(["set", "add", "multiply", "map"])
        sizes = gain[index].shape if per_lane or not info.lanes else ()
        v = numbers.uniform(0.5, 1.2, [rng.choice([n, n, 1]) for n in sizes][rng.randrange(2) :])
        if op == "set":
            gain[index], offset[index] = 0, v
        elif op == "add":
            np.add.at(offset, index, v)
        elif op == "multiply":
            np.multiply.at(gain, index, v)
        elif any(np.ndim(i) for i in index[:-1]):
            np.add.at(sines, index, 1)
        else:
            sines[index] = 1
        mode = "drop" if None in info.append or not gain[index].size else None
        plant = getattr(plant.at[index], op)(jnp.sin if op == "map" else v, mode=mode)
        layers.append((gain, offset, sines))

    def edit(run):
        (x,), row = run.leaves, run.lanes + run.steps
        for gain, offset, sines in layers:
            x = x * gain[row] + offset[row]
            for i in range(sines[row].max()):
                x = duals.sin(x) * (sines[row] > i) + x * (sines[row] <= i)
        return [x]

    return plant, edit, False


def lay_out(info, runs, shapes):
    """The whole reaped leaves, with room to spare where an axis depends on data."""
    leading = tuple(ROOM if n is None else n for n in info.leading)
    leaves = [np.zeros(leading + shape) for shape in shapes]
    for run in runs:
        for leaf, value in zip(leaves, run.leaves if run.pred else (), strict=False):
            leaf[run.lanes + run.steps] = value
    return leaves


def expected_reap(info, runs, total_rows, select, reduce, capacity):
    """The leaves of a reap. `reduce` sums the last axis, so it commutes with `select`."""
    shapes = SHAPES[info.sow.kind]
    if reduce:
        runs, shapes = [run._replace(leaves=[run.leaves[0].sum()]) for run in runs], [()]
    leaves = lay_out(info, runs, shapes)
    if select is not None:
        return [leaf[select] for leaf in leaves]
    if capacity is None:
        return leaves
    flat = max([i + 1 for i, n in enumerate(info.append) if n is None], default=1)
    values = [np.zeros((*info.lanes, capacity, *info.append[flat:], *shape)) for shape in shapes]
    count, steps = np.zeros(info.lanes), np.full((*info.lanes, capacity, flat), -1)
    for lane in np.ndindex(info.lanes):
        rows = sorted({run.steps[:flat] for run in runs if run.lanes == lane})
        if 0 in info.append[flat:]:  # Rows that hold only empty loops count all the same.
            rows = [(i,) for i in range(total_rows(lane))]
        count[lane] = len(rows)
        for slot, row in enumerate(rows[:capacity]):
            steps[(*lane, slot)] = row
            for value, leaf in zip(values, leaves, strict=True):
                value[(*lane, slot)] = leaf[lane + row]
    return [*values, count, steps]


class Case:
    """A program, and what to do with each of its sites."""

    def __init__(self, seed, transforms, fused=False):
        rng = self.rng = random.Random(seed)
        outers = ["jit", "jit", "eager"] + ["jit", "vmap", "grad", "reap_grads"] * transforms
        self.outer = "fused" if fused else rng.choice(outers)
        differentiated = self.outer in ("grad", "reap_grads")
        around = programs.Around(reverse=differentiated, outer_grad=differentiated)
        self.program = programs.draw(rng, rng.choice([3, 3, 4]), transforms, around)
        self.f = programs.as_function(self.program)
        self.ops = {getattr(node, "op", None) for node in programs.walk(self.program)}
        self.infos = layouts.analyse(self.program)
        self.plants, self.edits, self.reaped = {}, {}, {}
        for path, info in self.infos.items():
            if info.valid:
                self._choose(path, info)

    def _choose(self, path, info):
        rng, replaced = self.rng, False
        if self.outer == "fused":
            self.reaped[path] = None, False, rng.choice([1, 8]) if None in info.append else None
            return
        if self.outer != "reap_grads" and rng.random() < 0.5:
            per_lane = info.sow.kind == "x" and not self.ops & {"jacfwd", "hessian"}
            self.plants[path], self.edits[path], replaced = random_plant(rng, info, per_lane)
        if replaced:
            return
        select = capacity = None
        reduce = info.sow.kind == "x" and rng.random() < 0.25
        if rng.random() < 0.3:
            own = (2,) if info.sow.kind == "x" and not reduce else ()
            select = random_index(rng, info.leading, [True] * len(info.lanes), own)
        elif None in info.append or (info.append and rng.random() < 0.15):
            capacity = rng.choice([1, 3, 8])
        self.reaped[path] = select, reduce, capacity

    @property
    def options(self):
        reaped = self.reaped.items()
        return {
            "missing": "ignore" if self._may_miss() else "raise",
            "allowlist": [path for path, info in self.infos.items() if info.valid],
            "select": {path: jh.at[s] for path, (s, _, _) in reaped if s is not None},
            "reduce": {path: jnp.sum for path, (_, r, _) in reaped if r},
            "capacity": {path: c for path, (_, _, c) in reaped if c is not None},
        }

    def _may_miss(self):
        def selects_nothing(info, index):
            shape = (*info.leading, 2)[: len(index)]
            return None in shape or not np.zeros(shape)[index].size

        selects = (
            (self.infos[path], s) for path, (s, _, _) in self.reaped.items() if s is not None
        )
        return not self.infos or any(itertools.starmap(selects_nothing, selects))

    def oracle(self, x, n, edit=None):
        def planted(path, run, serial):
            return self.edits[path](run) if path in self.edits else run.leaves

        oracle = Oracle(self.infos, edit or planted)
        self._rows = oracle.rows
        return oracle.run(self.program, x, int(n)), oracle.runs

    def expected(self, runs, part):
        """The leaves of each reap, made of one `part` of each dual number."""
        return {
            path: expected_reap(
                self.infos[path],
                [run._replace(leaves=[part(leaf) for leaf in run.leaves]) for run in runs[path]],
                functools.partial(self._rows, path),
                *how,
            )
            for path, how in self.reaped.items()
        }

    def check_values(self, x, n, out, reaps):
        want, runs = self.oracle(x.astype(float), n)
        assert_close(as_leaves(out), want, "the result")
        expected, reaps = self.expected(runs, duals.value), flat(reaps)
        assert reaps.keys() == expected.keys()
        for path, leaves in expected.items():
            assert_close(as_leaves(reaps[path]), leaves, path)
        return runs

    def check(self):
        for path, info in self.infos.items():
            if not info.valid:
                with pytest.raises(
                    jh.HarvestError, match=f"{path}.*(strict|concatenated|empty loops)"
                ):
                    jax.eval_shape(jh.reap(self.f, allowlist=path, capacity=2), X, N)
        harvest = jh.harvest(self.f, **self.options)
        if self.outer == "reap_grads":
            return self._check_reap_grads()
        if self.outer == "grad":
            return self._check_grad(harvest)
        if self.outer == "vmap":
            xs, ns = np.stack([X, -X]), np.array([N, N + 1])
            results = jax.jit(jax.vmap(lambda x, n: harvest(self.plants, x, n)))(xs, ns)
            for i in range(2):
                self.check_values(xs[i], ns[i], *jax.tree.map(lambda r, i=i: r[i], results))
            return None
        if self.outer == "fused":
            reap = jh.call_and_reap(jax.jit(self.f), **{**self.options, "missing": "ignore"})
            return [self.check_values(X, n, *reap(X, n)) for n in (N, N + 1)]
        if self.outer == "eager":
            return self.check_values(X, N, *harvest(self.plants, jnp.asarray(X), jnp.asarray(N)))
        # Whatever can be traced is.
        functions = {path: p for path, p in self.plants.items() if callable(p)}
        traced = {path: p for path, p in self.plants.items() if not callable(p)}
        run = jax.jit(lambda traced, x, n: harvest({**functions, **traced}, x, n))
        runs = self.check_values(X, N, *run(traced, X, N))
        for path, plant in traced.items():
            if None in self.infos[path].append and hasattr(plant, "steps"):
                self._check_misses(path, plant, runs[path])
        return runs

    def _check_misses(self, path, edit, runs):
        """Without mode="drop", the result is NaN just if an entry of an index names no run."""
        leading = self.infos[path].leading
        ran = np.zeros([ROOM if n is None else n for n in leading], bool)
        for run in runs:
            ran[run.lanes + run.steps] = True
        step = edit.steps[0]
        index = [slice(*i) if isinstance(i, tuple) else i for i in step.index.by_axis(ran.ndim + 1)]
        if not np.zeros((*ran.shape, 2))[tuple(index)].size:
            return
        entries = range(max(np.size(i) for i in index))
        hits = [ran[tuple(i[e] if np.ndim(i) else i for i in index[:-1])].any() for e in entries]
        strict = type(edit)((dataclasses.replace(step, drops=False), *edit.steps[1:]))
        plant = functools.partial(jh.plant(self.f), {**self.plants, path: strict})
        assert np.isnan(jax.jit(plant)(X, N)[0]).all() == (not all(hits))

    def _check_grad(self, harvest):
        floats = [path for path in self.reaped if self.infos[path].sow.kind == "x"]

        def loss(x):
            out, reaps = harvest(self.plants, x, jnp.asarray(N))
            kept = [jax.tree.leaves(flat(reaps)[path])[0].sum() for path in floats]
            return out[0].sum() + sum(kept), (out, reaps)

        grad, results = jax.jit(jax.grad(loss, has_aux=True))(X)
        self.check_values(X, N, *results)
        (y, _), runs = self.oracle(duals.Dual(duals.OUTER, X.astype(float), programs.DIRECTION), N)
        slopes = self.expected(runs, outer_tangent)
        want = outer_tangent(y).sum() + sum(slopes[path][0].sum() for path in floats)
        assert_close([grad @ programs.DIRECTION], [want], "the gradient")

    def _check_reap_grads(self):
        def loss(x, n):
            out = self.f(x, n)
            return out[0].sum(), out

        (_, out), reaps, grads = jax.jit(jh.reap_grads(loss, has_aux=True, **self.options))(X, N)
        runs = self.check_values(X, N, out, reaps)
        for path, how in self.reaped.items():
            if self.infos[path].sow.kind in ("x", "const") and len(runs[path]) <= 24:
                slopes = [
                    run._replace(leaves=[np.array([self._slope(path, i, e) for e in np.eye(2)])])
                    for i, run in enumerate(runs[path])
                ]
                want = expected_reap(
                    self.infos[path], slopes, functools.partial(self._rows, path), *how
                )
                assert_close(as_leaves(flat(grads)[path]), want, f"the gradient of {path}")

    def _slope(self, where, which, direction):
        def perturb(path, run, serial):
            nudge = duals.Dual(duals.OUTER, np.zeros(2), direction)
            return [run.leaves[0] + nudge] if (path, serial) == (where, which) else run.leaves

        (y, _), _ = self.oracle(X.astype(float), N, perturb)
        return outer_tangent(y).sum()


def outer_tangent(x):
    return duals.split(x, duals.OUTER)[1]


def flat(reaps):
    inner = (
        {f"in/{path}": value for path, value in flat(reaps["in"]).items()} if "in" in reaps else {}
    )
    return {**{name: value for name, value in reaps.items() if name != "in"}, **inner}


def assert_close(got, want, what):
    for a, b in zip(got, want, strict=True):
        assert np.shape(a) == np.shape(b), what
        scale = 1 + np.abs(b).max(initial=0)
        np.testing.assert_allclose(np.asarray(a, float), b, atol=2e-4 * scale, err_msg=what)


def check(seed, transforms=True):
    return outcome(Case(seed, transforms))


def outcome(case):
    """Returns "right", or why there is no result to compare."""
    try:
        case.check()
    except (ValueError, TypeError, NotImplementedError) as error:
        for phrase, needs in REFUSALS.items():
            if isinstance(error, jh.HarvestError) and phrase in str(error) and case.ops & needs:
                return f"refused: {phrase}"
        if "does not work for lax.while_loop" in str(error) and _differentiates_a_while(case):
            return "JAX refuses the gradient of a reap that a while writes to"
        if _jax_refuses(case):
            return "JAX refuses the plain program"
        raise
    return "right"


def _differentiates_a_while(case):
    loops = [node for node in programs.walk(case.program) if getattr(node, "op", "") == "while"]
    inside = {sow.name for _, sow, _ in layouts.occurrences(loops) if sow.kind == "x"}
    return case.outer == "grad" and any(case.infos[p].sow.name in inside for p in case.reaped)


def _jax_refuses(case):
    def loss(x):
        return case.f(x, jnp.asarray(N))[0].sum()

    try:
        jax.eval_shape(jax.grad(loss) if case.outer in ("grad", "reap_grads") else loss, X)
    except (ValueError, TypeError, NotImplementedError):
        return True
    return False
