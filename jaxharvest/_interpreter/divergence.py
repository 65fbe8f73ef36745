"""Finds which claims in a `shard_map` may differ between devices, for handlers that share cells.

Without `check_vma`, types do not say which values vary. They never say which path a device takes.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax.extend.core import Literal

from .. import _jax
from .._jax import Jaxpr, Params
from .._program import Body, CustomCall, bodies_of, higher_order
from .claims import Operands
from .handler import Frame

Axes = frozenset[Hashable]
_NONE: Axes = frozenset()
REPLICATING = {"psum", "psum_invariant", "pmax", "pmin", "all_gather", "all_gather_invariant"}


def check_devices(frame: Frame, params: Params) -> None:
    """Calls the policy's `on_devices` for each claim in a `shard_map`."""
    axes = frozenset(params["newly_manual_axes"])
    ins = [axes.intersection(jax.tree.leaves(tuple(spec))) for spec in params["in_specs"]]
    _Flow(frame, axes).walk(params["jaxpr"], tuple(ins), _NONE)


class _Flow:
    """For each value, the mesh axes over which it may vary. `control` are those of the path."""

    def __init__(self, frame: Frame | None, axes: Axes) -> None:
        self._frame, self._axes = frame, axes
        self._done: dict[Hashable, list[Axes]] = {}

    def walk(self, jaxpr: Jaxpr, ins: tuple[Axes, ...], control: Axes) -> list[Axes]:
        if (key := (jaxpr, ins, control)) not in self._done:
            inner, _ = _jax.parts(jaxpr)
            env = dict(zip(inner.invars, ins, strict=True))

            def read(atoms: Sequence[Any]) -> list[Axes]:
                return [_NONE if type(a) is Literal else env.get(a, _NONE) for a in atoms]

            for eqn in inner.eqns:
                env.update(
                    zip(eqn.outvars, self._equation(eqn, read(eqn.invars), control), strict=True)
                )
            self._done[key] = read(inner.outvars)
        return self._done[key]

    def _equation(self, eqn: Any, ins: list[Axes], control: Axes) -> Sequence[Axes]:
        name, frame, axes = eqn.primitive.name, self._frame, _NONE.union(*ins)
        avals = [v.aval for v in eqn.invars]
        if frame and (claim := frame.handler.claim(eqn.primitive, eqn.params, avals)):
            shared = frame.handler.policy.shared_cells
            operands = Operands(ins, bool(control), functools.partial(self._results_of, ins))
            if shared and shared.on_devices(frame, claim, operands):
                axes = self._axes
        elif isinstance(how := higher_order(eqn.primitive), CustomCall):  # JAX's own, too.
            return self.walk(eqn.params[how.param], tuple(ins), control)
        elif bodies := bodies_of(eqn):
            return self._bodies(bodies, ins, control, len(eqn.outvars))
        named = _jax.named_axes(eqn) & self._axes
        joins = name in REPLICATING and eqn.params.get("axis_index_groups") is None
        return [axes - named if joins else axes | named] * len(eqn.outvars)

    def _results_of(self, last: list[Axes], jaxpr: Jaxpr) -> list[Axes]:
        shared = [_NONE] * (len(jaxpr.invars) - len(last))
        return _Flow(None, self._axes).walk(jaxpr, (*shared, *last), _NONE)

    def _bodies(self, bodies: list[Body], ins: list[Axes], control: Axes, count: int) -> list[Axes]:
        """Runs them until nothing more varies."""
        path, outs = ins[0] if bodies[0].kind == "branch" else _NONE, [_NONE] * count
        while True:
            before = (path, list(ins))
            for body in bodies:
                results = self.walk(
                    body.jaxpr, tuple(ins[i] for i in body.operands), control | path
                )
                if body.kind == "test":
                    path |= results[0]
                    continue
                for i, axes in zip(body.carry, results, strict=False):
                    ins[body.operands[i]] |= axes | path
                carried = [ins[body.operands[i]] for i in body.carry]
                results = [*carried, *results[len(carried) :]]
                outs = [old | new | path for old, new in zip(outs, results, strict=True)]
            if before == (path, ins):
                return outs
