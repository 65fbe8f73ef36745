"""Runs a program in plain Python and NumPy, and notes where each execution of a site falls."""

import collections
import copy
from typing import NamedTuple

import numpy as np

from . import duals, layouts
from .programs import CUSTOM, DIRECTION, LANES, Sow, Step


class Run(NamedTuple):
    """One execution: its index on the lane axes and the append axes, and its leaves."""

    lanes: tuple
    steps: tuple
    leaves: list
    pred: bool


class _Body:
    def __init__(self, loop=None, scope="", index=0):
        self.loop, self.scope, self.index = loop, scope, index
        self.rows = collections.Counter()  # By path, and by the lanes on which they were used.

    def row(self, path, lanes):
        return sum(self.rows[path, lanes[:i]] for i in range(len(lanes) + 1))


class Oracle:
    """`edit(path, run)` returns the leaves that an execution goes on with."""

    def __init__(self, infos, edit):
        self.infos, self.edit = infos, edit
        self.runs = collections.defaultdict(list)
        self._bodies, self._lanes, self._scope = [_Body()], (), ""

    def run(self, nodes, x, n):
        for node in nodes:
            if isinstance(node, Step):
                x, n = duals.sin(node.a * x + 0.1 * n) + 0.25 * x[::-1], (5 * n + node.b) % 17
            elif isinstance(node, Sow):
                x, n = self._sow(node, x, n)
            elif node.op in ("scan", "reverse", "fori", "while"):
                x, n = self._loop(node, x, n)
            elif node.op in ("jvp", "linearize", "grad", "vjp", "jacrev", "jacfwd", "hessian"):
                d, n = self._derivative(node, x, n)
                x = x + 0.5 * duals.sin(d)
            elif node.op in LANES:
                x, n = self._map(node, x, n)
            else:
                x, n = self._call(node, x, n)
        return x, n

    def rows(self, path, lanes):
        """How long the outermost append axis has become."""
        return self._bodies[0].row(path, lanes)

    def _call(self, node, x, n):
        body = node.bodies[n % len(node.bodies)]
        if node.op == "python":
            for i in range(node.size):
                x, n = self.run(body, x, n + i)
            return x, n
        if node.op in CUSTOM:
            y, n = self.run(body, duals.value(x, keep=duals.OUTER), n)
            return duals.value(y) + 2 * (x + -duals.value(x)), n
        outer, self._scope = self._scope, self._scope + "in/" * (node.op == "nest")
        x, n = self.run(body, x, n)
        self._scope = outer
        return x, n

    def _sow(self, node, x, n):
        path = self._scope + node.name
        leaves = {
            "x": [x],
            "tree": [np.array(n), x],
            "key": [np.array([n, n + 1])],
            "const": [np.array([0.5, -0.25])],
        }.get(node.kind, [np.array(n)])
        if self.infos[path].valid:
            steps = self._steps(path) if node.mode == "append" else ()
            run = Run(self._lanes, steps, leaves, node.mode != "cond_clobber" or n % 3 != 0)
            leaves = self.edit(path, run, len(self.runs[path]))
            self.runs[path].append(
                run._replace(leaves=[duals.value(v, duals.OUTER) for v in leaves])
            )
            self._bodies[-1].rows[path, self._lanes] += 1
        if not node.used:
            return x, n
        if node.kind in ("x", "const"):
            return (leaves[0] if node.kind == "x" else x * leaves[0] + leaves[0]), n
        return (leaves[1] if node.kind == "tree" else x), int(np.ravel(duals.value(leaves[0]))[0])

    def _steps(self, path):
        *outer, last = bodies = self._bodies
        steps = [a.row(path, self._lanes) + b.index for a, b in zip(outer, bodies[1:], strict=True)]
        if not last.loop or not layouts.is_single(layouts.step_ways(last.loop, path, last.scope)):
            steps.append(last.row(path, self._lanes))
        return tuple(steps)

    def _loop(self, node, x, n):
        *test, body = node.bodies
        length = n % 3 if test else node.size
        stop = node.size if test else 0
        y = duals.value(x) if stop == 1 else x
        order = range(length + len(test))
        for i in reversed(order) if node.op == "reverse" else order:
            self._bodies.append(_Body(node, self._scope, i))
            if test:
                self.run(test[0], y, n)
            if i < length:
                y, n = self.run(body, y, n + i)
            self._bodies.pop()
        for path in {path for path, _, _ in layouts.occurrences([node], self._scope)}:
            tested = bool(test) and layouts.holds(test[0], path, self._scope)
            self._bodies[-1].rows[path, self._lanes] += length + tested
        return (x + 0.5 * duals.value(y) if stop else y), n

    def _on_lane(self, lane, f, *args):
        outer, self._lanes = self._lanes, self._lanes + lane
        result = f(*args)
        self._lanes = outer
        return result

    def _map(self, node, x, n):
        ys, ms = [], []
        for i, lane in enumerate(np.ndindex(LANES[node.op])):
            m = n if node.op == "vmap_x" else n + i
            y, m = self._on_lane(lane, self.run, node.bodies[0], x * (1 - 0.25 * i), m)
            ys.append(y)
            ms.append(m)
        return sum(ys) * (1 / len(ys)), sum(ms) % 17

    def _derivative(self, node, x, n):
        def vector(oracle):
            return lambda x: oracle.run(node.bodies[0], x, n)

        def scalar(oracle):
            def f(x):
                y, m = vector(oracle)(x)
                return (y * DIRECTION).sum(), m

            return f

        def gradient(x):
            # One run of the program, so only the last of these two passes counts.
            passes = zip((self._scratch(), self), np.eye(2), strict=True)
            (a, _), (b, m) = (duals.jvp(scalar(oracle), x, e) for oracle, e in passes)
            return a * np.eye(2)[0] + b * np.eye(2)[1], m

        if node.op in ("jvp", "linearize"):
            return duals.jvp(vector(self), x, DIRECTION)
        if node.op not in LANES:
            return gradient(x)
        f, weights = (gradient, DIRECTION) if node.op == "hessian" else (scalar(self), np.eye(2))
        (a, _), (b, m) = (self._on_lane((i,), duals.jvp, f, x, np.eye(2)[i]) for i in range(2))
        return a * weights[0] + b * weights[1], m

    def _scratch(self):
        other = copy.copy(self)
        other.runs = collections.defaultdict(list, {k: list(v) for k, v in self.runs.items()})
        other._bodies = [copy.copy(body) for body in self._bodies]
        for body in other._bodies:
            body.rows = body.rows.copy()
        return other
