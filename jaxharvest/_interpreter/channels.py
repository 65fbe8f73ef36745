"""The channels that carry a handler's arrays into and out of a body.

They are the four that `scan` has, so one rule for each primitive serves every handler.

| channel | in a scan | holds                                              |
|---------|-----------|----------------------------------------------------|
| consts  | constants | any pytree, the same for each execution            |
| feeds   | xs        | arrays `[*layout, *lanes, ...]`, a row for each    |
| cells   | carry     | arrays `[*lanes, ...]`, whose types never change   |
| logs    | ys        | what executions emit, laid out as feeds are        |

Each key has its own, and a cursor too if the handler wants to know which execution is running.
A handler may instead share its cells among lanes, and they then have no lane axes.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax import maps_explicit_axis
from .claims import Key, Survey
from .extent import Extent
from .meshes import on_auto_axes, on_same_devices, reshard, spec_of

Extents = tuple[tuple[Key, Extent], ...]
_GROUP = 128


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Feed:
    """Arrays that still have `depth` layout axes in front. An axis of size 1 serves every row."""

    arrays: list[Any]
    depth: int = dataclasses.field(metadata={"static": True})


class Cursor(NamedTuple):
    """Where a body starts: at `steps` on the axes around it, and at `row` on its own, if any."""

    steps: tuple[Any, ...] = ()
    row: Any = 0


class Inputs(NamedTuple):
    """The channels that enter a body. Ordered dicts, since keys need not sort."""

    consts: Mapping[Key, Any]
    feeds: Mapping[Key, Feed]
    cells: Mapping[Key, Any]
    cursors: Mapping[Key, Cursor]
    indices: tuple[Any, ...]


class Outputs(NamedTuple):
    """The channels that leave a body, and the rows it used where that depends on data."""

    cells: Mapping[Key, Any]
    logs: Mapping[Key, tuple[Any, ...]]
    rows: Mapping[Key, Any]


def extents_of(survey: Survey) -> Extents:
    return tuple((key, tally.extent) for key, tally in survey.items())


def as_jax_array(x: Any) -> Any:
    """Converts the Python scalars and NumPy arrays that evaluating a jaxpr's literals gives."""
    return x if isinstance(x, jax.Array) else jnp.asarray(x)


def as_index(i: Any) -> Any:
    """Turns a Python int or a symbolic dimension into an operand."""
    if isinstance(i, jax.Array):
        return i
    index = np.int32(i) if isinstance(i, int | np.integer) else jnp.asarray(i, np.int32)
    if maps_explicit_axis() and not jax.sharding.get_abstract_mesh().empty:
        return jax.reshard(index, jax.P())  # JAX can batch only what is typed on the mesh.
    return index


def take_row(array: Any, row: Any, axis: int = 0) -> Any:
    """Indexes an axis, unless it has size 1 and so serves every row."""
    if array.shape[axis] == 1:
        return array.squeeze(axis)
    if array.shape[axis] == 0:  # In the body of an empty loop.
        return jnp.zeros_like(array, shape=array.shape[:axis] + array.shape[axis + 1 :])
    take = functools.partial(lax.dynamic_index_in_dim, axis=axis, keepdims=False)
    if maps_explicit_axis():  # JAX batches it into a gather, whose sharding it cannot infer.
        spec = spec_of(array)
        return on_auto_axes(take, (*spec[:axis], *spec[axis + 1 :]))(array, as_index(row))
    return take(array, as_index(row))


def join(arrays: Sequence[Any], how: Callable[..., Any] = jnp.concatenate, axis: int = 0) -> Any:
    """Joins in groups, since compiling one operation is slower than linear in its operands."""
    arrays = on_same_devices(arrays)
    if spec := next(filter(any, map(spec_of, arrays)), None):
        arrays = [reshard(array, spec) for array in arrays]
    if len(arrays) <= _GROUP:
        return how(arrays, axis)
    groups = [how(arrays[i : i + _GROUP], axis) for i in range(0, len(arrays), _GROUP)]
    return join(groups, axis=axis)
