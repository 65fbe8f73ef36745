"""A `cond` whose index is batched, for the sharded types on which JAX's own rule fails."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .. import _jax
from .._jax import Jaxpr
from .claims import Lane
from .deferred import batch_now
from .derivatives import is_inexact
from .meshes import spec_of


def needs_own_rule(
    axis_data: Any, args: Any, dims: Any, branches: Sequence[Jaxpr], **params: Any
) -> bool:
    """Our channels bring such types into a `cond` that JAX could batch without them."""
    if params.get("branches_platforms") or any(map(_jax.unrepeatable_effects, branches)):
        return False  # JAX does not run every branch of these, or refuses to.
    if not all(_varies_as(x, args[0]) for x in args):  # Devices share it, as they do a plant.
        return True
    if not all(isinstance(jax.typeof(x), jax.core.ShapedArray) for x in args):
        return False
    lane = Lane(**_jax.vmap_axis(axis_data))
    for x, dim in zip(args, dims, strict=True):
        if any(axes and i != dim for i, axes in enumerate(spec_of(x))):
            return True
        if lane.sharded_on and (_is_off_mesh(x) if dim is None else not spec_of(x)[dim]):
            return True
    axes = (batch_now(branch, lane, [0] * len(branch.in_avals))[1] for branch in branches)
    return bool(lane.sharded_on) and any(None in own for own in axes)  # As a count of rows is.


def every_branch(index: Any, *args: Any, branches: Sequence[Jaxpr], **_: Any) -> list[Any]:
    """What one lane computes."""

    def typed(x: Any) -> Any:
        is_explicit = jax.typeof(index).sharding.mesh.explicit_axes
        return jax.reshard(x, jax.P()) if is_explicit and _is_off_mesh(x) else x

    def guarded(i: int, x: Any) -> Any:
        protect = is_inexact(x) and _varies_as(x, index)
        return lax.select(index == i, typed(x), lax.stop_gradient(typed(x))) if protect else x

    def chosen(*choices: Any) -> Any:
        # A `cond` has its branches' types even if its index varies over more devices, and later
        # equations rely on that for our counters and flags. Floats vary as in JAX's own rule,
        # since their type decides whether a gradient is summed over devices.
        is_plain = is_inexact(choices[0]) or _varies_as(choices[0], index)
        own = index if is_plain else _retype_p.bind(index, axes=_jax.varying(choices[0]))
        return lax.select_n(own, *map(typed, choices))

    outs = [_jax.evaluate(b, *(guarded(i, x) for x in args)) for i, b in enumerate(branches)]
    return list(map(chosen, *outs))


def _varies_as(x: Any, index: Any) -> bool:
    return _jax.varying(index) <= _jax.varying(x)


def _is_off_mesh(x: Any) -> bool:
    return jax.typeof(x).sharding.mesh.empty


# Types an index as varying over just these manual mesh axes. Each device keeps its own value.
_retype_p = Primitive("retype_index")
_retype_p.def_impl(lambda index, axes: index)
_retype_p.def_abstract_eval(
    lambda index, axes: index.update(manual_axis_type=jax.sharding.ManualAxisType(varying=axes))
)
mlir.register_lowering(_retype_p, lambda ctx, index, axes: [index])
batching.defvectorized(_retype_p)
