"""Gives our own arrays the shardings that explicit mesh axes make part of a type."""

import contextlib
from collections.abc import Callable, Container, Hashable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from .. import _jax
from .._jax import Aval
from .claims import Lane

# For each axis of an array, the explicit mesh axes that split it, or None.
Spec = Sequence[Any]


def spec_of(x: Any) -> Spec:
    return _jax.type_of(x).sharding.spec.partitions


def reshard(x: Any, spec: Spec, like: Any = None) -> Any:
    """Splits `x` as `spec` says. If no mesh is set, it uses that of `like`, or else of `x`."""
    if not any(spec) and tuple(spec) == spec_of(x):
        return x
    partition = _partition(spec)
    if partition.partitions == spec_of(x):
        return x
    placed = [x if like is None else like]
    with on_mesh(explicit_mesh(map(jax.typeof, placed), (), placed)):
        return jax.reshard(x, partition)


def gathered(x: Any, keep: Container[int] = ()) -> Any:
    """`x`, with every axis whole on each device but those to `keep`."""
    if not isinstance(x, jax.Array) or not any(spec := spec_of(x)):
        return x
    return reshard(x, [axes if i in keep else None for i, axes in enumerate(spec)])


def on_any_device(flags: Any, axes: Iterable[Hashable]) -> Any:
    """Whether each flag is set on some device along these manual mesh axes."""
    names = tuple(axes)
    return jax.lax.pmax(jnp.asarray(flags, np.int32), names) > 0 if names else flags


def on_same_devices(arrays: Sequence[Any]) -> Sequence[Any]:
    """Without `jit`, layers may run on different devices. Their values go to those of the first."""
    placed = [
        x for x in arrays if not isinstance(x, jax.core.Tracer) and getattr(x, "committed", False)
    ]
    if all(x.sharding.device_set == placed[0].sharding.device_set for x in placed[1:]):
        return arrays
    first = placed[0].sharding
    if isinstance(first, jax.NamedSharding):  # The others may have another length.
        first = first.update(spec=PartitionSpec())
    return jax.device_put(list(arrays), first)


def retype(x: Any) -> Any:
    """Types a value on the current mesh, whose axes may be of other kinds than its own."""
    if not isinstance(x, jax.Array) or jax.typeof(x).sharding.mesh.empty:
        return x
    if jax.sharding.get_abstract_mesh().empty:  # Automatic axes can be used with no mesh set.
        return x
    return jax.reshard(x, _partition(spec_of(x)))


def _partition(spec: Spec) -> PartitionSpec:
    """Only explicit axes may appear in a type."""
    auto = set(jax.sharding.get_abstract_mesh().auto_axes)
    return PartitionSpec(*(None if auto & set(jax.tree.leaves(axes)) else axes for axes in spec))


def explicit_mesh(avals: Iterable[Aval], lanes: Sequence[Lane], values: Iterable[Any] = ()) -> Any:
    """The mesh that these types or lanes are split over, if no mesh is set already.

    Outside `jit` that must be a mesh of real devices, which only `values` can supply.
    """
    if not jax.sharding.get_abstract_mesh().empty:
        return None
    meshes = [
        *(lane.mesh for lane in lanes if lane.mesh is not None and lane.sharded_on),
        *(aval.sharding.mesh for aval in avals if aval.sharding.mesh.explicit_axes),
    ]
    if not meshes or meshes[0].manual_axes:
        return None
    real = filter(None, map(_jax.mesh_of, values))
    return next((m for m in real if m.abstract_mesh == meshes[0].abstract_mesh), meshes[0])


def on_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    return _NO_MESH if mesh is None or mesh.empty else _jax.use_mesh(mesh)


_NO_MESH = contextlib.nullcontext()


def is_another_mesh(mesh: Any) -> bool:
    """Whether it differs from the current one, as it does on the other side of `auto_axes`."""
    here = jax.sharding.get_abstract_mesh()
    return not (here.empty or mesh.empty or here == mesh)


def on_mesh_of(x: Any) -> contextlib.AbstractContextManager[Any]:
    mesh = jax.typeof(x).sharding.mesh
    return jax.sharding.use_abstract_mesh(mesh) if is_another_mesh(mesh) else _NO_MESH


def brought_here(tree: Any) -> Any:
    """Retypes the leaves that are from another mesh."""
    return jax.tree.map(
        lambda x: retype(x) if is_another_mesh(jax.typeof(x).sharding.mesh) else x, tree
    )


def any_sharding(f: Callable[..., Any], spec: Callable[[], Spec], *args: Any) -> Any:
    """`f(*args)`, which may index axes that are split, with the result split as `spec()`."""
    if not any(any(spec_of(x)) for x in jax.tree.leaves(args) if isinstance(x, jax.Array)):
        return f(*args)
    return on_auto_axes(f, spec())(*args)


def on_auto_axes(f: Callable[..., Any], spec: Spec) -> Callable[..., Any]:
    """`f`, with the shardings inside it left to the compiler."""
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(f, axes=axes, out_sharding=PartitionSpec(*spec)) if axes else f
