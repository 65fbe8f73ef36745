"""Reads a store as one table of rows, a buffer at a time.

To shuffle, the table is cut into `_STRATA` stretches, and each of those into blocks. A buffer takes
a random block from every stretch, and is then permuted. So each buffer samples the whole store,
reads are contiguous, and no index of all the rows is ever made.
"""

import functools
import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import StoreError, UsageError
from .batch import Batch
from .schema import Node, Paths, buffers_around, rebuild

_STRATA = 512


def generator(seed: Any) -> np.random.Generator | None:
    if isinstance(seed, jax.Array):
        is_key = jnp.issubdtype(seed.dtype, jax.dtypes.prng_key)
        seed = np.asarray(jax.random.key_data(seed) if is_key else seed).tolist()
    try:
        return None if seed is None else np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise UsageError(
            f"`seed` must be an integer of at least 0, a key or a generator, but got {seed!r:.60}."
        ) from None


class _Column(NamedTuple):
    """An array whose rows are read, and the `steps` of the `Buffer` that it is in, if any."""

    node: Node
    steps: Node | None


class RowTable:
    """Some arrays of every batch, as rows along their last axis. Making it checks every header."""

    def __init__(
        self, tree: Node, names: Any, where: Any, open_batch: Callable[[int], Batch], count: int
    ) -> None:
        self._is_bare = isinstance(names, str) or not isinstance(names, Iterable)
        self._columns: dict[str, _Column] = {}
        self._counts: dict[str, tuple[Node, Node]] = {}  # Of buffers that have not overflowed.
        self._buffers = buffers_around(tree)
        paths, listed = Paths(tree), [names] if self._is_bare else names
        self._trees = {name: self._add(paths.find(name)) for name in listed}
        if not self._columns:
            raise UsageError(f"`rows` needs the name of at least one array, but got {names!r:.60}.")
        self._where = None if where is None else _checked_mask(paths, where)
        self._open = open_batch
        self._widths: dict[str, int] = {}
        counts = (self._count(open_batch(i), i) for i in range(count))
        self._starts = np.cumsum(np.fromiter(itertools.chain([0], counts), np.int64))
        self.size = int(self._starts[-1])

    def _add(self, node: Node) -> Node:
        """Makes a column of each array. Returns the node, with a `Buffer`'s values in its place."""
        if node["kind"] == "buffer":
            return self._add(node["children"][0])
        if node["kind"] != "array":
            return {**node, "children": list(map(self._add, node["children"]))}
        _, count, steps = self._buffers.get(node["tensor"], [None] * 3)
        if node["ndim"] < (steps["ndim"] if steps else 1):
            raise StoreError(
                f"{node['tensor']!r} is sown as a scalar, so it has no last axis to make rows of. "
                "Read it with `store[i]`, or sow `value[None]`."
            )
        self._columns[node["tensor"]] = _Column(node, steps)
        if count and steps:
            self._counts[node["tensor"]] = count, steps
        return node

    def _count(self, batch: Batch, i: int) -> int:
        # `collect` refuses an overflow, but a store of format version 1 may hold one.
        for name, (count, steps) in list(self._counts.items()):
            if (most := batch.read(count).max(initial=0)) > (room := batch.shape(steps)[-2]):
                del self._counts[name]
                kept = f"of which its `capacity` kept {room}"
                warnings.warn(f"{name!r} had {most} rows in batch {i}, {kept}.", stacklevel=1)
        leading = self._leading(batch)
        for name, (node, _) in self._columns.items():
            *own, width = batch.shape(node)
            if self._widths.setdefault(name, width) != width:
                raise StoreError(
                    f"The last axis of {name!r} has size {self._widths[name]} in batch 0, but "
                    f"{width} in batch {i}, so its rows cannot be stacked. Use `store[i]`."
                )
            if not _merges(leading, own):
                shapes = {n: list(batch.shape(c.node)) for n, c in self._columns.items()}
                raise StoreError(
                    f"Rows cannot be aligned, since in batch {i} the shapes {shapes} differ before "
                    "their last axes. To keep one number for each row, sow `value[..., None]`."
                )
        if self._where is not None:
            shape = batch.shape(self._where)
            pairs = zip(shape[::-1], leading[::-1], strict=False)
            if len(shape) > len(leading) or any(n not in (1, m) for n, m in pairs):
                raise StoreError(
                    f"In batch {i}, `where` has the shape {list(shape)}, which does not broadcast "
                    f"to {list(leading)}, the shape of the values without their last axis."
                )
        return math.prod(leading)

    def _leading(self, batch: Batch) -> tuple[int, ...]:
        return max((batch.shape(node)[:-1] for node, _ in self._columns.values()), key=len)

    @property
    def row_bytes(self) -> int:
        """The memory for one row, including the indices that find it."""
        return sum(
            self._widths.get(name, 0) * np.dtype(node["dtype"]).itemsize + 8 * (node["ndim"] + 3)
            for name, (node, _) in self._columns.items()
        )

    def read(self, rows: np.ndarray) -> list[np.ndarray]:
        """Each column at these sorted rows, less those that are masked out."""
        outs = [
            np.empty((len(rows), self._widths[name]), column.node["dtype"])
            for name, column in self._columns.items()
        ]
        owners, filled = np.searchsorted(self._starts, rows, "right") - 1, 0
        numbers, firsts = np.unique(owners, return_index=True)
        for i, own in zip(numbers, np.split(rows, firsts[1:]), strict=False):
            batch = self._open(i)
            local = self._unmasked(batch, own - self._starts[i])
            unravel = functools.lru_cache(1)(functools.partial(_unravel, local))
            for out, (node, _) in zip(outs, self._columns.values(), strict=True):
                index = unravel(batch.shape(node)[:-1])
                batch.gather(node, index, out[filled : filled + len(local)])
            filled += len(local)
        return [out[:filled] for out in outs]

    def _unmasked(self, batch: Batch, rows: np.ndarray) -> np.ndarray:
        def gathered(node: Node, index: Sequence[np.ndarray]) -> np.ndarray:
            out = np.empty(len(rows), node["dtype"])
            batch.gather(node, index, out)
            return out

        if self._where is not None:
            index, shape = _unravel(rows, self._leading(batch)), batch.shape(self._where)
            pairs = zip(index[len(index) - len(shape) :], shape, strict=True)
            rows = rows[gathered(self._where, [i % n for i, n in pairs])]
        for node, steps in self._columns.values():
            if steps is not None:
                index = _unravel(rows, batch.shape(node)[:-1])[: steps["ndim"] - 1]
                rows = rows[gathered(steps, [*index, np.zeros_like(rows)]) >= 0]
        return rows

    def unflatten(self, columns: Sequence[np.ndarray]) -> Any:
        arrays = dict(zip(self._columns, columns, strict=True))
        trees = {k: rebuild(t, lambda node: arrays[node["tensor"]]) for k, t in self._trees.items()}
        return trees.popitem()[1] if self._is_bare else trees


def _checked_mask(paths: Paths, where: Any) -> Node:
    if not isinstance(where, str):
        raise UsageError(f"`where` takes the name of a stored array, but got {where!r:.60}.")
    node = paths.find(where)
    node = node["children"][0] if node["kind"] == "buffer" else node
    if node.get("dtype") != "bool":
        raise StoreError(
            f"`where` must name a boolean array, but {where!r} holds "
            f"{node.get('dtype') or 'a ' + node['kind']}. Sow a comparison, such as `mask != 0`."
        )
    return node


def _merges(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether `other` is `shape` but for axes of size 1, and neighbours that are merged."""
    ends, others = ({1, *itertools.accumulate(s, operator.mul)} for s in (shape, other))
    return math.prod(shape) == math.prod(other) and others <= ends


def _unravel(rows: np.ndarray, shape: Sequence[int]) -> Sequence[np.ndarray]:
    return np.unravel_index(rows, shape) if shape else ()


def _buffers(size: int, room: int, rng: np.random.Generator | None) -> Iterator[np.ndarray]:
    """The sorted rows of each buffer."""
    if rng is None or size <= room:
        yield from (np.arange(i, min(i + room, size)) for i in range(0, size, room))
        return
    strata = min(_STRATA, room)
    block = room // strata
    buffers = math.ceil(size / (strata * block))
    order, offsets = rng.permutation(buffers), rng.integers(buffers, size=strata)
    for i in range(buffers):
        blocks = np.arange(strata) * buffers + order[(i + offsets) % buffers]
        rows = (blocks[:, None] * block + np.arange(block)).ravel()
        yield rows[rows < size]


def in_batches(
    table: RowTable, size: int, buffer_bytes: int, rng: np.random.Generator | None
) -> Iterator[Any]:
    pieces: list[list[np.ndarray]] = []
    held = 0

    def batch() -> Any:
        columns = zip(*pieces, strict=True)
        return table.unflatten([xs[0] if len(xs) == 1 else np.concatenate(xs) for xs in columns])

    for rows in _buffers(table.size, max(buffer_bytes // table.row_bytes, 1), rng):
        columns = table.read(rows)
        order = np.arange(len(columns[0])) if rng is None else rng.permutation(len(columns[0]))
        while len(order):
            taken, order = order[: size - held], order[size - held :]
            pieces.append([column[taken] for column in columns])  # A copy, which pins no buffer.
            held += len(taken)
            if held == size:
                yield batch()
                pieces, held = [], 0
        del columns
    if held:
        yield batch()
