"""Explicit mesh axes make sharding part of an array's type, which our own arrays must match."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax.sharding import PartitionSpec

from .. import _compat
from .._compat import Aval
from .handler import Lane

# For each axis of an array, the explicit mesh axes that split it, or None.
Spec = Sequence[Any]


def spec_of(x: Any) -> Spec:
    aval: Aval = x if isinstance(x, jax.core.AbstractValue) else jax.typeof(x)
    return aval.sharding.spec.partitions


def reshard(x: Any, spec: Spec) -> Any:
    partition = PartitionSpec(*spec)
    return x if partition.partitions == spec_of(x) else jax.reshard(x, partition)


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
    real = filter(None, map(_compat.mesh_of, values))
    return next((m for m in real if m.abstract_mesh == meshes[0].abstract_mesh), meshes[0])


def on_mesh(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext() if mesh is None else _compat.use_mesh(mesh)


def any_sharding(f: Callable[..., Any], spec: Callable[[], Spec], *args: Any) -> Any:
    """`f(*args)`, which may index axes that are split, with the result split as `spec()`."""
    if not any(any(spec_of(x)) for x in jax.tree.leaves(args)):
        return f(*args)
    axes = jax.sharding.get_abstract_mesh().explicit_axes
    return jax.sharding.auto_axes(f, axes=axes, out_sharding=PartitionSpec(*spec()))(*args)
