"""Finds each statistic's arrays among a batch's reaps, and the elements of them that count."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import MissingSiteError, SiteError, caller, closest
from .._harvest import Buffer
from .._runtime import Misfit, Name, Table
from .statistic import Shape, Statistic


class Input(NamedTuple):
    """One array for `Statistic.update`, and the most rows that its `capacity` has left out."""

    x: jax.Array
    axes: Shape
    where: jax.Array
    overflow: Any

    @property
    def kept(self) -> Shape:
        return tuple(n for axis, n in enumerate(self.x.shape) if axis not in self.axes)


@contextlib.contextmanager
def blaming(label: Any, statistic: Statistic, batch: int | None = None) -> Iterator[None]:
    try:
        yield
    except Misfit as error:
        when = "" if batch is None else f", in batch {batch}"
        raise SiteError(
            f"The statistic {label!r} of {statistic.name!r}{when}: {error} (Called at {caller()}.)"
        ) from None


def looked_up(reaps: Mapping[Name, Any], pattern: str) -> Any:
    """The value at a path, or else `{path: value}` of the sites that a pattern or a scope has."""
    paths = {name.path: value for name, value in reaps.items()}
    if pattern in paths:
        return paths[pattern]
    table = Table({pattern: True}, "the statistics")
    if found := {name.path: value for name, value in reaps.items() if table.find(name)}:
        return found
    near = ", ".join(map(repr, closest(pattern, paths))) or "none"
    raise MissingSiteError(
        f"{pattern!r} in the statistics matches no site that is reaped. The closest: {near}. "
        f"(Called at {caller()}.)"
    )


def _is_buffer(node: Any) -> bool:
    return isinstance(node, Buffer)


def structure(value: Any) -> Any:
    """That of a statistic's result, in which a `Buffer`'s values stand for it."""
    return jax.tree.structure(
        jax.tree.map(lambda x: x.values if _is_buffer(x) else x, value, is_leaf=_is_buffer)
    )


def inputs_of(statistic: Statistic, value: Any, where: Any) -> list[Input]:
    """One for each array in the site's value. `where` is the value of that site, or None."""
    found = []
    for x, filled, overflow in _arrays(value):
        mask = filled
        if statistic.where is not None:
            picked, lost = _mask(statistic.where, where, x.shape)
            mask, overflow = mask & picked, jnp.maximum(overflow, lost)
        found.append(Input(x, _pooled(statistic.axes, x.shape), mask, overflow))
    return found


def _arrays(value: Any) -> Iterator[tuple[jax.Array, jax.Array, Any]]:
    """Each array, with the rows of it that are filled and how many did not fit."""
    for node in jax.tree.leaves(value, _is_buffer):
        if not _is_buffer(node):
            yield node, jnp.ones((1,) * node.ndim, bool), 0
            continue
        room = node.steps.shape[-2]
        filled = jnp.arange(room) < node.count[..., None]
        for x in jax.tree.leaves(node.values):
            mask = jnp.expand_dims(filled, range(filled.ndim, x.ndim))
            yield x, mask, node.count.max(initial=room) - room


def _mask(name: str, value: Any, shape: Shape) -> tuple[jax.Array, Any]:
    arrays = list(_arrays(value))
    if len(arrays) != 1 or arrays[0][0].dtype != bool:
        held = ", ".join(str(x.dtype) for x, *_ in arrays) or "nothing"
        raise Misfit(
            f"`where` must name one array of booleans, but {name!r} holds {held}. Sow a "
            "comparison, such as `mask != 0`."
        )
    ((mask, filled, overflow),) = arrays
    sizes = zip(mask.shape[::-1], shape[::-1], strict=False)
    if mask.ndim > len(shape) or any(n not in (1, full) for n, full in sizes):
        raise Misfit(
            f"{name!r} has the shape {mask.shape}, which does not broadcast to the site's {shape}. "
            "Axes are matched from the right, so sow a mask of tokens as `mask[..., None]`."
        )
    return jnp.expand_dims(mask & filled, range(len(shape) - mask.ndim)), overflow


def _pooled(axes: Shape | None, shape: Shape) -> Shape:
    try:
        return np.lib.array_utils.normalize_axis_tuple(
            range(len(shape)) if axes is None else axes, len(shape)
        )
    except ValueError:
        raise Misfit(
            f"`axes={axes}` must be distinct axes of its reaped shape, which is {shape}."
        ) from None
