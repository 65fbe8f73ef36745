"""The rules for `shard_map` and for collectives. Each device undoes the body for its own block."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec

from ..execution.run import Run
from ..execution.schedule import Plan
from ..graph.graph import Graph, Op, Var
from ..graph.links import Axes, Link
from ..graph.masks import ALL, Mask, all_same, ranked
from ..graph.rule import OR_CUSTOM, InverseRule, Known, Obstacle, State, Step, register
from ..lowering.normalise import inputs_like, normalise
from ..planner.plan import plan, surely_computable
from .bodies import call_step, failure, is_settled
from .movement import rearranging


def _axes_in(spec: PartitionSpec) -> frozenset[Any]:
    return frozenset(jax.tree.leaves(tuple(spec)))


def _on_every_device(mask: Mask, whole: Var, block: Var) -> Mask:
    """The elements of a block that the mask of the whole array has in every device's block."""
    bits = ranked(mask.surely.table[..., 0], len(whole.shape))
    pairs = zip(bits.shape, block.shape, strict=True)
    split = [n for size, own in pairs for n in ((1, 1) if size == 1 else (size // own, own))]
    return (
        Mask.where(bits.reshape(split).all(tuple(range(0, len(split), 2)))) if whole.size else ALL
    )


def _tiled(mask: Mask, whole: Var) -> Mask:
    """The mask of a block, repeated for each device."""
    bits = ranked(mask.surely.table[..., 0], len(whole.shape))
    repeats = [
        1 if own == 1 else size // own for size, own in zip(whole.shape, bits.shape, strict=True)
    ]
    return Mask.where(np.tile(bits, repeats))


def _body(op: Op) -> Graph:
    params, mesh = op.params, op.params["mesh"]
    devices = {name: mesh.shape[name] for name in params["newly_manual_axes"]}
    setting = dataclasses.replace(
        op.setting, devices={**op.setting.devices, **devices}, checks_vma=params["check_vma"]
    )
    inputs = inputs_like(params["jaxpr"], op.ins)
    for var, outer, spec in zip(inputs, op.ins, params["in_specs"], strict=True):
        var.spread |= _axes_in(spec) & frozenset(devices)
        var.is_copy = var.shape == outer.shape
    return normalise(params["jaxpr"], inputs, setting, op)


class _ShardMapRule(InverseRule):
    def _known(self, op: Op, known: Known) -> list[Mask]:
        return list(map(_on_every_device, map(known, op.ins), op.ins, op.cached(_body).inputs))

    def forward(self, op: Op, known: Known) -> list[Mask]:
        return list(
            map(_tiled, surely_computable(op.cached(_body), self._known(op, known)), op.outs)
        )

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        body, params = op.cached(_body), op.params
        known = self._known(op, state.known)
        credit = list(map(_on_every_device, map(state.credit, op.outs), op.outs, body.outputs))
        devices = frozenset({*op.setting.devices, *params["newly_manual_axes"]})
        for i, spec in enumerate(params["out_specs"]):
            split = (_axes_in(spec) | op.outs[i].spread) & devices
            if credit[i] and body.outputs[i].spread != split:
                reason = "its `out_specs` repeat a value, or keep only one device's"
                yield Obstacle(op, False, reason, "Split each output as the input is" + OR_CUSTOM)
                return
        found = plan(body, known, credit)
        if not is_settled(found):
            yield failure(op, [found], "only a part of its result is known")
            return
        reads, solves = (list(map(_tiled, own, op.ins)) for own in (known, found.solved))
        new = list(map(Mask.__sub__, solves, map(state.known, op.ins)))
        masks = reads, new, list(map(_tiled, credit, op.outs))
        step = call_step(op, [found], masks, functools.partial(_mapped, op, found))
        step.wastes |= not all_same(new, solves)
        yield step


def _mapped(op: Op, plan: Plan, run: Run, body: Any, *args: Any) -> Any:
    params = op.params
    names = tuple(name for name in params["mesh"].axis_names if name in params["newly_manual_axes"])
    ins, outs = list(params["in_specs"]), list(params["out_specs"])
    taken, made = ((ins, outs), ins) if args[1:] else ((ins,), outs)

    def device(*args: Any) -> Any:
        inner, results = body(plan, *args)
        return results, jax.tree.map(lambda x: lax.reshape(x, (1,)), inner.ledger())

    mapped = jax.shard_map(
        device,
        mesh=params["mesh"],
        in_specs=taken,
        out_specs=(made, PartitionSpec(names)),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    # Without `jit`, each operation of the body would be compiled for the mesh by itself.
    return jax.jit(mapped)(*args)


class _Collective(InverseRule):
    """Each element of a result comes from the same place of the operand, on some devices."""

    filler, refusal = None, (True, "it merges the values of several devices")

    def link(self, op: Op) -> Iterator[tuple[int, int, Link]]:
        for i, (x, y) in enumerate(zip(op.ins, op.outs, strict=True)):
            link = Axes.aligned if x.shape == y.shape else Axes.dense
            yield i, i, link(x.shape, y.shape)


class _Permute(_Collective):
    def forward(self, op: Op, known: Known) -> list[Mask]:
        return [known(var).surely for var in op.ins]

    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        names, pairs = op.params["axis_name"], op.params["perm"]
        sizes = [op.setting.devices.get(name) or lax.axis_size(name) for name in names]
        if len(pairs) < np.prod(sizes):
            reason = "some devices' values are sent nowhere"
            yield Obstacle(op, True, reason, "List every device in `perm`.")
        elif mask := state.credit(op.out).surely - state.known(op.ins[0]).possibly:
            back = [(target, source) for source, target in pairs]
            yield rearranging(op, mask, lambda y: lax.ppermute(y, names, back))


class _AllToAll(InverseRule):
    def backward(self, op: Op, state: State) -> Iterator[Step | Obstacle]:
        if state.credit(op.out) is not ALL or state.known(op.ins[0]):
            yield Obstacle.partly_known(op)
            return
        params = op.params
        swapped = dict(params, split_axis=params["concat_axis"], concat_axis=params["split_axis"])
        yield rearranging(op, ALL, lambda y: op.apply(y, **swapped)[0])


register(_ShardMapRule(), "shard_map")
register(_Collective(), "psum psum_invariant pmax pmin reduce_scatter")
register(_Permute(), "ppermute")
register(_AllToAll(), "all_to_all")
