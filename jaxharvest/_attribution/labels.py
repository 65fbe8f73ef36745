"""Follows the slices of a site through equations that only move its elements.

A *label* is the number of the slice that an element is in, or -1. Labels are NumPy arrays, and are
broadcast along the axes that do not tell slices apart. With them, a row of a stack is known to hold
only the slices of one layer. An equation with no rule here costs time, and changes no result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

Labels = np.ndarray


def compact(labels: Labels) -> Labels:
    """Has size 1 on each axis along which it is broadcast."""
    return labels[tuple(slice(None if stride else 1) for stride in labels.strides)]


def present(labels: Labels) -> tuple[int, ...]:
    return tuple(i for i in np.unique(compact(labels)).tolist() if i >= 0)


def _reshaped(labels: Labels, eqn: Any, var: Any) -> list[Labels] | None:
    is_plain = labels.size == var.aval.size and eqn.params.get("dimensions") is None
    return [labels.reshape(var.aval.shape)] if is_plain or eqn.primitive.name == "squeeze" else None


def _sliced(labels: Labels, eqn: Any) -> list[Labels]:
    starts, stops = eqn.params["start_indices"], eqn.params["limit_indices"]
    index: Any = (*map(slice, starts, stops, eqn.params["strides"] or [1] * len(starts)), ...)
    return [labels[index]]


def _split(labels: Labels, axis: int, parts: Any) -> list[Labels]:
    """For arrays that are joined on an axis, which they may lack."""
    shapes = [var.aval.shape for var in parts]
    sizes = [shape[axis] if len(shape) == labels.ndim else 1 for shape in shapes]
    pieces = np.split(labels, np.cumsum(sizes)[:-1], axis)
    return [piece.reshape(shape) for piece, shape in zip(pieces, shapes, strict=True)]


_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim", "convert_element_type", "copy")
Rule = Callable[[Labels, Any], list[Labels] | None]

# From the labels of the one operand to those of the results.
FORWARDS: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, lambda labels, eqn: _reshaped(labels, eqn, eqn.outvars[0])),
    **dict.fromkeys(
        ("split", "unstack"), lambda x, eqn: _split(x, eqn.params["axis"], eqn.outvars)
    ),
    "slice": _sliced,
    "transpose": lambda labels, eqn: [labels.transpose(eqn.params["permutation"])],
}
# From the labels of the one result to those of the operands.
BACKWARDS: dict[str, Rule] = {
    **dict.fromkeys(_RESHAPES, lambda labels, eqn: _reshaped(labels, eqn, eqn.invars[0])),
    "concatenate": lambda labels, eqn: _split(labels, eqn.params["dimension"], eqn.invars),
    "stack": lambda labels, eqn: _split(labels, eqn.params["axis"], eqn.invars),
    "transpose": lambda labels, eqn: [labels.transpose(np.argsort(eqn.params["permutation"]))],
}
