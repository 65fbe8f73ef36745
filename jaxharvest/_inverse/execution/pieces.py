"""Moves elements by a constant index, and joins an array that was solved for in parts.

Both emit what a person would write, a slice or a concatenation, wherever that will do. A gather is
the last resort.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._interpreter import gathered, spec_of
from ..graph.masks import Box, Mask, Shape, as_slice, compress


class ArrayPiece(NamedTuple):
    """The elements of `mask`. If there is a `box`, `array` holds only that part of the whole."""

    array: Any
    mask: Mask
    box: Box | None


def bounding_box(bits: np.ndarray) -> Box:
    """The smallest box that holds every true element."""
    axes = set(range(bits.ndim))
    return tuple(_span(np.asarray(bits.any(tuple(axes - {axis})))) for axis in sorted(axes))


def _span(used: np.ndarray) -> range:
    """The sparsest range that holds every place that is used."""
    first, stop = int(used.argmax()), len(used) - int(used[::-1].argmax())
    step = 1 + int(used[first + 1 :].argmax()) if stop > first + 1 else 1
    if np.count_nonzero(used[first::step]) < np.count_nonzero(used):
        step = int(np.gcd.reduce(np.diff(np.flatnonzero(used))))
    return range(first, stop, step)


def crop(array: np.ndarray, box: Box) -> np.ndarray:
    return np.asarray(array[tuple(map(as_slice, box))])


def sliced(x: Any, picks: Sequence[range | np.ndarray]) -> Any:
    """Takes these places along each axis."""
    for axis, pick in enumerate(picks):
        x = _take(x, pick, axis)
    return x


def rearrangement(shape: Shape, index: np.ndarray) -> Callable[[Any], Any]:
    """Returns `lambda x: x.ravel()[index]` for arrays of this shape. An index of -1 is free."""
    wanted, result = index >= 0, index.shape
    if index.size == math.prod(shape) and _counts_up(index):
        return lambda x: jnp.reshape(gathered(x, _same_start(shape, result)), result)
    picks, places, flat = [], [], np.maximum(index, 0)
    for axis, size in enumerate(shape):
        found = _along_one_axis(np.asarray(flat // math.prod(shape[axis + 1 :]) % size), wanted)
        if found is None or (found[1] is not None and found[1] in places):
            return lambda x: _gather(jnp.ravel(gathered(x)), flat, 0)
        picks.append(_as_range(found[0]))
        places.append(found[1])
    order = np.argsort([-1 if place is None else place for place in places], kind="stable")
    kept = tuple(size if axis in places else 1 for axis, size in enumerate(result))
    return lambda x: jnp.broadcast_to(
        jnp.transpose(sliced(x, picks), order.tolist()).reshape(kept), result
    )


def _same_start(a: Shape, b: Shape) -> range:
    return range(next((i for i, (m, n) in enumerate(zip(a, b, strict=False)) if m != n), len(b)))


def _counts_up(index: np.ndarray) -> bool:
    flat = index.ravel()
    return bool(((flat == np.arange(flat.size, dtype=flat.dtype)) | (flat < 0)).all())


def _along_one_axis(values: np.ndarray, wanted: np.ndarray) -> tuple[np.ndarray, int | None] | None:
    """The wanted values as a vector, and its axis, if they change along no other."""
    if wanted.all():
        values = compress(values)
        axes = [axis for axis, size in enumerate(values.shape) if size > 1]
        return None if len(axes) > 1 else (values.ravel(), axes[0] if axes else None)
    for axis in (None, *range(values.ndim)):
        vector = values.max(tuple(set(range(values.ndim)) - {axis}), keepdims=True)
        if ((values == vector) | ~wanted).all():
            return vector.ravel(), axis
    return None


def _as_range(index: np.ndarray) -> range | np.ndarray:
    step = int(index[1]) - int(index[0]) if len(index) > 1 else 1
    if not len(index) or not step or (np.diff(index) != step).any():
        return index.copy()  # A view would keep the whole numbering alive.
    return range(int(index[0]), int(index[-1]) + step, step)


def _take(x: Any, index: range | np.ndarray, axis: int) -> Any:
    if isinstance(index, range) and index == range(x.shape[axis]):
        return x
    x = gathered(x, set(range(x.ndim)) - {axis})
    if not isinstance(index, range):
        return _gather(x, index, axis)
    (low, high), step = sorted((index[0], index[-1])), index.step if index[1:] else 1
    if len(index) < x.shape[axis]:
        x = lax.slice_in_dim(x, low, high + 1, abs(step), axis)
    return lax.rev(x, [axis]) if step < 0 else x


def _gather(x: Any, index: np.ndarray, axis: int) -> Any:
    return jnp.take(x, index.astype(np.int32), axis, mode="clip")


def assemble(shape: Shape, pieces: list[ArrayPiece], where: Callable[[Mask, Any, Any], Any]) -> Any:
    """An array that holds every piece. Its other elements are finite."""
    if len(pieces) > 1 or pieces[0].box is not None:
        pieces = _alike(shape, pieces)
    if (joined := _concatenated(shape, pieces)) is not None:
        return joined
    first, *others = pieces
    whole = _padded(shape, first)
    for piece in others:
        whole = where(piece.mask, _padded(shape, piece), whole)
    return whole


def _alike(shape: Shape, pieces: list[ArrayPiece]) -> list[ArrayPiece]:
    """They stay split over devices only along the axes that all of them span, and split alike."""
    layouts = [zip(jnp.shape(p.array), spec_of(p.array), strict=True) for p in pieces]
    columns = enumerate(zip(*layouts, strict=False))
    keep = {i for i, own in columns if len(set(own)) == 1 and own[0][0] == shape[i]}
    return [piece._replace(array=gathered(piece.array, keep)) for piece in pieces]


def _concatenated(shape: Shape, pieces: list[ArrayPiece]) -> Any:
    boxes = [piece.box for piece in pieces if piece.box is not None]
    if len(boxes) < max(len(pieces), 2):
        return None
    axes = [a for a, size in enumerate(shape) if any(len(box[a]) != size for box in boxes)]
    if len(axes) != 1:
        return None
    (axis,) = axes
    pairs = sorted(zip(boxes, pieces, strict=True), key=lambda pair: pair[0][axis].start)
    spans, arrays = [box[axis] for box, _ in pairs], [piece.array for _, piece in pairs]
    ends = [0, *itertools.accumulate(map(len, spans))]
    if ends[-1] == shape[axis] and spans == list(map(range, ends, ends[1:])):
        return jnp.concatenate(arrays, axis)
    in_turn = [range(start, shape[axis], len(spans)) for start in range(len(spans))]
    if spans == in_turn and shape[axis] % len(spans) == 0:
        return jnp.stack(arrays, axis + 1).reshape(shape)
    return None


def _padded(shape: Shape, piece: ArrayPiece) -> Any:
    if piece.box is None or piece.array.shape == shape:
        return piece.array
    gaps = [(r[0], size - 1 - r[-1], r.step - 1) for r, size in zip(piece.box, shape, strict=True)]
    return lax.pad(piece.array, jnp.zeros((), piece.array.dtype), gaps)
