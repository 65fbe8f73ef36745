"""The axes of `vmap` and `shard_map`, and the types that values have inside them.

A `lane` argument describes one such axis: its size, its name and its mesh.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import config, core, sharding_impls, util
from jax._src.interpreters import batching
from jax.extend.core import Primitive, set_current_trace
from jax.sharding import ManualAxisType

from .jaxprs import Aval, Jaxpr, Params, trace


def is_batched(x: Any) -> bool:
    """Whether `x` differs between the lanes of the `vmap` whose body is running."""
    return (
        isinstance(x, batching.BatchTracer)
        and x._trace.tag is core.trace_ctx.trace.tag
        and x.batch_dim is not None
    )


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tracer of the `vmap` whose body is running."""
    return isinstance(x, batching.BatchTracer) and x._trace is core.trace_ctx.trace


def maps_explicit_axis() -> bool:
    """Whether a `vmap` around the running code is over an axis that explicit mesh axes split."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def vmap_axis(axis_data: Any) -> Params:
    """The fields of a lane, from the `axis_data` that a batching rule is given."""
    name = None if axis_data.name is core.no_axis_name else axis_data.name
    return dict(
        size=axis_data.size,
        name=name,
        spmd_name=axis_data.spmd_name,
        sharded_on=axis_data.explicit_mesh_axis,
    )


def batch_jaxpr(jaxpr: Jaxpr, lane: Any, in_axes: Sequence[int | None]) -> tuple[Jaxpr, Any]:
    """Returns the batched jaxpr and the axis of each of its outputs."""
    name = core.no_axis_name if lane.name is None else lane.name
    axis_data = batching.AxisData(name, lane.size, lane.spmd_name, lane.sharded_on)
    return batch_for(axis_data, jaxpr, in_axes)


def batch_for(axis_data: Any, jaxpr: Jaxpr, in_axes: Sequence[int | None]) -> tuple[Jaxpr, Any]:
    """The same, in a batching rule."""
    return batching.batch_jaxpr2(jaxpr, axis_data, tuple(in_axes))


def beneath_lanes(
    rule: Callable[..., Any], args: Sequence[Any], vmap_trace: Any = None
) -> list[Any]:
    """Applies a batching `rule(axis_data, args, dims)`, by default for the innermost `vmap`."""
    vmap_trace = vmap_trace or core.trace_ctx.trace
    with set_current_trace(vmap_trace.parent_trace):
        outs, dims = rule(vmap_trace.axis_data, *util.unzip2(map(vmap_trace.to_batch_info, args)))
    pairs = zip(outs, dims, strict=True)
    return [x if d is None else batching.BatchTracer(vmap_trace, x, d) for x, d in pairs]


def trace_shard_map(primitive: Primitive, fun: Any, args: Any, params: Params) -> tuple[Jaxpr, Any]:
    """Returns a call of `shard_map` as a jaxpr, and what turns its outputs into the call's."""
    trees = []

    def bind(*args: Any) -> list[Any]:
        outs = primitive.bind(*args, subfuns=(fun,), **params)
        trees.append(outs.map(jax.typeof))
        return list(outs)

    return trace(bind, [jax.typeof(x) for x in args]), lambda outs: trees[0].update(outs)


@contextlib.contextmanager
def inside_map(lane: Any) -> Iterator[None]:
    """The context in which JAX traces the body of a `vmap` or a `shard_map`."""
    with contextlib.ExitStack() as stack:
        if lane.name is not None:
            stack.enter_context(core.extend_axis_env_nd([(lane.name, lane.size)]))
        if lane.mesh is not None:
            mesh = jax.sharding.get_abstract_mesh()
            mesh = lane.mesh.abstract_mesh if mesh.empty else mesh
            manual = mesh.update_axis_types({lane.name: jax.sharding.AxisType.Manual})
            stack.enter_context(jax.sharding.use_abstract_mesh(manual))
            stack.enter_context(config._check_vma(lane.check_vma))
        yield


@contextlib.contextmanager
def on_devices(sizes: Mapping[Hashable, int], check_vma: bool) -> Iterator[None]:
    """Binds the axes of a `shard_map`, to trace an equation of its body again."""
    with contextlib.ExitStack() as stack:
        if sizes:
            stack.enter_context(core.extend_axis_env_nd(list(sizes.items())))
            stack.enter_context(config._check_vma(check_vma))
        yield


@contextlib.contextmanager
def use_mesh(mesh: Any) -> Iterator[None]:
    """Does what `jax.set_mesh` does, also under a trace, where that refuses to run."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        if isinstance(mesh, jax.sharding.Mesh):
            stack.enter_context(sharding_impls._internal_use_concrete_mesh(mesh))
        yield


def mesh_of(x: Any) -> Any:
    """The mesh of real devices that holds a value, if it exists yet and has one."""
    while isinstance(x, jax.core.Tracer):
        x = x.val if isinstance(x, batching.BatchTracer) else getattr(x, "primal", None)
    return getattr(getattr(x, "sharding", None), "mesh", None)


def type_of(x: Any) -> Aval:
    """`jax.typeof`, which also takes a type."""
    return x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)


def varying(x: Any) -> frozenset[Hashable]:
    """The manual mesh axes that a value, or a type, varies over."""
    aval = type_of(x)
    return aval.manual_axis_type.varying if isinstance(aval, jax.core.ShapedArray) else frozenset()


def type_inside(aval: Aval, lanes: Sequence[Any] = (), over: Iterable[Hashable] = ()) -> Aval:
    """The type that a value from outside the running maps has inside them, and inside `lanes`.

    It is also made to vary `over` these mesh axes.
    """
    with contextlib.ExitStack() as stack:
        for lane in lanes:
            stack.enter_context(inside_map(lane))
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            return aval
        explicit, own = set(mesh.explicit_axes), aval.sharding.spec.partitions
        spec = [axes if explicit.issuperset(jax.tree.leaves(axes)) else None for axes in own]
        axes = (
            varying(aval)
            .intersection(mesh.manual_axes)
            .union(over if config._check_vma.value else ())
        )
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return aval.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))


def is_partial(aval: Aval) -> bool:
    """Whether a type is `unreduced` or `reduced` over some mesh axis."""
    return any(
        part.unreduced or part.reduced for part in (aval.manual_axis_type, aval.sharding.spec)
    )


def varying_axes(values: Iterable[Any]) -> frozenset[Hashable]:
    """The manual mesh axes that any of these values, or types, varies over."""
    return frozenset().union(*map(varying, values))


def vary(x: Any, axes: frozenset[Hashable]) -> Any:
    """Types `x` as varying over these manual mesh axes, besides its own."""
    return core.pvary(x, tuple(axes - varying(x))) if axes else x
