"""Runs a module on arrays that are sharded over explicit mesh axes.

Along those, JAX wants each ambiguous product or gather to be told its result's sharding. PyTorch
code cannot say that, so the axes are automatic while it runs, and its results are replicated.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from .._base import is_jax_array, partition


def with_automatic_sharding(f: Callable[..., Any], *args: Any) -> Any:
    arrays, with_arrays = partition(args, is_jax_array)
    meshes = (jax.typeof(x).sharding.mesh for x in arrays)
    if (mesh := next((mesh for mesh in meshes if mesh.explicit_axes), None)) is None:
        return f(*args)
    builders = []

    def flat(*arrays: Any) -> list[Any]:
        results, build = partition(f(*with_arrays(arrays)), is_jax_array)
        builders.append(build)
        return results

    replicated = NamedSharding(mesh, PartitionSpec())
    automatic = jax.sharding.auto_axes(flat, axes=mesh.explicit_axes, out_sharding=replicated)
    # Outside `jit`, JAX changes the type of an axis only under `jax.set_mesh`.
    is_traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
    results = (automatic if is_traced else jax.jit(automatic))(*arrays)
    return builders[-1](results)
