"""The rules for `vmap` and `shard_map`.

Each runs the real map around a walk of its body, and maps the channels over their lane axes. So a
handler only ever sees one lane.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.sharding import PartitionSpec

from ... import _jax
from ..._base import UnsupportedError
from ..channels import Feed, Inputs, Outputs, extents_of
from ..claims import VISIT, Key, Lane, Survey
from ..deferred import vmap
from ..divergence import check_devices
from ..handler import Context, Frame, Handler
from ..meshes import explicit_mesh, on_mesh, reshard, spec_of
from ..survey import device_lanes, first_claim, survey_jaxpr
from .visit import Visit


class _Placed(NamedTuple):
    """An array whose axes from `start` on are those of `lanes`. It is shared by other lanes."""

    array: Any
    start: int = 0
    lanes: tuple[Lane, ...] = ()


def _place(handler: Handler, inputs: Inputs, lanes: tuple[Lane, ...]) -> tuple[list[_Placed], Any]:
    """Flattens the channels, and says where each array has its lanes."""

    def place_feed(feed: Feed) -> list[_Placed]:
        placed = []
        for array in feed.arrays:
            shared = [array.shape[feed.depth + i] == 1 for i in range(len(lanes))]
            array = array.squeeze(tuple(feed.depth + i for i, s in enumerate(shared) if s))
            own = tuple(lane for lane, s in zip(lanes, shared, strict=True) if not s)
            placed.append(_Placed(array, feed.depth, own))
        return placed

    leaves, cell_lanes = jax.tree.leaves, () if handler.policy.shared_cells else lanes
    placed = [
        *map(_Placed, leaves(inputs.consts)),
        *(array for feed in inputs.feeds.values() for array in place_feed(feed)),
        *(_Placed(x, 0, cell_lanes) for x in leaves(inputs.cells)),
        *(_Placed(x, 0, lanes if x.ndim else ()) for x in leaves(inputs.cursors)),
        *map(_Placed, inputs.indices),
    ]
    return placed, jax.tree.structure(inputs)


def _lane_axes(
    handler: Handler, survey: Survey, inputs: Inputs, axis: Callable[[Any], Any]
) -> Outputs:
    """`axis(start)` for each channel that leaves a map: where its lane axes begin, or None."""
    logs = OrderedDict(
        (key, axis(0 if extent.single else len(extent.shape)))
        for key, (extent, _) in survey.items()
    )
    cells = OrderedDict(
        (key, axis(None if _is_shared(handler, key) else 0)) for key in inputs.cells
    )
    return Outputs(cells, logs, axis(0))


def _walk_lane(
    visit: Visit, lanes: Sequence[Lane], names: Sequence[Hashable], args: Any, inputs: Inputs
) -> tuple[list[Any], Outputs]:
    """Runs the body for one lane. `names` are the axis names that give that lane's indices."""
    frame, handler, jaxpr = visit.frame, visit.frame.handler, visit.params["jaxpr"]
    survey = survey_jaxpr(jaxpr, handler) or VISIT
    if _wants_indices(frame, survey):
        inputs = inputs._replace(indices=(*inputs.indices, *map(lax.axis_index, names)))
    inner = Frame(Context(handler, (*frame.context.lanes, *lanes)), inputs)
    outs = visit.interpreter.walk(inner, jaxpr, args)
    # `check_devices` has already done this for a `shard_map`.
    if (shared := handler.policy.shared_cells) and not any(lane.kind == "device" for lane in lanes):
        for key, cell in inner.cells.items():
            if _is_shared(handler, key) and any(map(_jax.is_batched, jax.tree.leaves(cell))):
                assert shared.refuse_lanes
                shared.refuse_lanes(survey[key])
    return outs, inner.outputs(extents_of(survey))


def _is_shared(handler: Handler, key: Key) -> bool:
    return bool(handler.policy.shared_cells) and not handler.policy.is_counter(key)


def _absorb(frame: Frame, survey: Survey, outputs: Outputs) -> None:
    is_counter = frame.handler.policy.is_counter
    cells = OrderedDict((k, x.max() if is_counter(k) else x) for k, x in outputs.cells.items())
    frame.absorb(survey, outputs._replace(cells=cells))


def _wants_indices(frame: Frame, survey: Survey) -> bool:
    return any(key in frame.cursors or frame.handler.policy.is_counter(key) for key in survey)


def vmap_rule(_: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    frame, survey, params = visit.frame, visit.survey, visit.params
    lane, out_axes = params["lane"], list(params["out_axes"])
    inputs = frame.inputs(survey)
    placed, tree = _place(frame.handler, inputs, (lane,))
    named = lane
    if lane.name is None and _wants_indices(frame, survey):
        named = lane._replace(name=f"jaxharvest_lane_{len(frame.context.lanes)}")

    def body(args: list[Any], leaves: list[Any]) -> tuple[list[Any], Outputs]:
        inputs = jax.tree.unflatten(tree, leaves)
        outs, outputs = _walk_lane(visit, [lane], [named.name], args, inputs)
        if any(a is None and _jax.is_batched(x) for x, a in zip(outs, out_axes, strict=True)):
            raise UnsupportedError(per_lane_message(first_claim(visit.altered()), "a `vmap`"))
        return outs, outputs

    in_axes = (list(params["in_axes"]), [p.start if p.lanes else None for p in placed])
    mapped = vmap(
        body,
        named,
        in_axes,
        (out_axes, _lane_axes(frame.handler, survey, inputs, lambda start: start)),
    )
    with _on_their_mesh([lane], args):
        outs, outputs = mapped(args, _split_like_lanes(placed, [lane]))
    _absorb(frame, survey, outputs)
    return outs


def per_lane_message(claim: Any, where: str) -> str:
    return (
        f"{claim} is the same on every lane of {where}, so it cannot have a plant or a gradient "
        "for each. Put the harvest inside the map."
    )


def shard_map_rule(_: Any, visit: Visit, args: list[Any]) -> Sequence[Any]:
    frame, survey, params = visit.frame, visit.survey, visit.params
    lanes = device_lanes(params)
    names = [lane.name for lane in lanes]
    inputs = frame.inputs(survey)
    placed, tree = _place(frame.handler, inputs, lanes)
    taken = {name for lane in frame.context.lanes for name in lane.spmd_name or ()} & set(names)
    if taken and any(tally.uses for tally in survey.values()):
        raise UnsupportedError(
            f"{first_claim(survey)} is in a `shard_map` over the mesh axis {taken.pop()!r}, "
            "which a `vmap` around it has as its `spmd_axis_name`. Drop that name, or put the "
            "harvest inside the `shard_map`."
        )
    if frame.handler.policy.shared_cells:
        check_devices(frame, params)
    starts = _lane_axes(frame.handler, survey, inputs, lambda start: start)

    def body(args: list[Any], blocks: list[Any]) -> tuple[list[Any], Outputs]:
        leaves = [
            lax.squeeze(block, range(p.start, p.start + len(p.lanes)))
            for block, p in zip(blocks, placed, strict=True)
        ]
        inputs = jax.tree.unflatten(tree, leaves)
        outs, outputs = _walk_lane(visit, lanes, names, args, inputs)
        return outs, jax.tree.map(unsqueeze, starts, outputs, is_leaf=lambda x: x is None)

    def unsqueeze(start: int | None, channel: Any) -> Any:
        if start is None:
            return channel
        return jax.tree.map(lambda x: lax.expand_dims(x, range(start, start + len(lanes))), channel)

    def spec(start: int | None, lanes: Sequence[Lane] = lanes) -> PartitionSpec:
        if start is None:
            return PartitionSpec()
        return PartitionSpec(*[None] * start, *(lane.name for lane in lanes))

    with _on_their_mesh(lanes, args):
        blocks = _split_like_lanes(placed, lanes)
    outs, outputs = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=(list(params["in_specs"]), [spec(p.start, p.lanes) for p in placed]),
        out_specs=(list(params["out_specs"]), _lane_axes(frame.handler, survey, inputs, spec)),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(args, blocks)
    _absorb(frame, survey, outputs)
    return outs


def _on_their_mesh(lanes: Sequence[Lane], args: list[Any]) -> Any:
    avals = [jax.typeof(x) for x in args if isinstance(x, jax.Array)]
    return on_mesh(explicit_mesh(avals, lanes, args))


def _split_like_lanes(placed: list[_Placed], lanes: Sequence[Lane]) -> list[Any]:
    """Gives the channels the shardings that explicit mesh axes demand of their types."""
    mapped = set(jax.tree.leaves([lane.sharded_on for lane in lanes]))

    def split(array: Any, start: int, own: tuple[Lane, ...]) -> Any:
        spec = [None if mapped & set(jax.tree.leaves(axes)) else axes for axes in spec_of(array)]
        spec[start : start + len(own)] = [lane.sharded_on for lane in own]
        if any(lane.sharded_on for lane in lanes) and jax.typeof(array).sharding.mesh.empty:
            return jax.reshard(array, PartitionSpec(*spec))
        return reshard(array, spec)

    return [split(*p) for p in placed]
