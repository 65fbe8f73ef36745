"""Reads one batch from its files, and trusts nothing in the manifest that they contradict."""

import collections
import itertools
import json
import math
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base import StoreError
from .manifest import MANIFEST, Manifest
from .schema import Node
from .tensors import CorruptError, File, file_name, stored_as


class DamageError(StoreError):
    """A batch cannot be read. `what` is the message without its advice to readers."""

    what: str


class MismatchError(StoreError):
    """A batch's files are whole, but hold other arrays than the manifest describes."""


class _StoredBlock(NamedTuple):
    """A tensor of a file. If it is a shard, it begins at `start` in an array of this `shape`."""

    file: File
    key: str
    start: Sequence[int] | None = None
    shape: Sequence[int] | None = None

    def size(self, node: Node) -> tuple[int, ...]:
        return tuple(self.file.entries[self.key]["shape"][: node["ndim"]])

    def spans(self, node: Node) -> tuple[slice, ...]:
        starts = self.start or [0] * node["ndim"]
        return tuple(slice(i, i + n) for i, n in zip(starts, self.size(node), strict=True))


class Batch:
    """One batch on disk. Opening it reads and checks its headers alone.

    Attributes:
        is_sealed: Whether its files have checksums, which those of format version 1 do not.
        fingerprint: The digest of the data that it was computed from, if there is one.
        weights: The same for the arrays that its function held.
    """

    def __init__(self, folder: pathlib.Path, manifest: Manifest, index: int) -> None:
        self._folder, self._manifest, self._index = folder, manifest, index
        self._pieces: dict[str, list[_StoredBlock]] = collections.defaultdict(list)
        try:
            first = self._open(0)
            files = [first, *map(self._open, range(1, int(first.metadata["parts"])))]
            self.is_sealed = all(file.is_sealed for file in files)
            self.fingerprint = first.metadata.get("fingerprint")
            self.weights = first.metadata.get("weights")
            if not self.is_sealed:
                self._check_unsealed()
        except CorruptError as error:
            raise self._damaged(str(error)) from None
        except StoreError:
            raise
        except (LookupError, TypeError, ValueError) as error:
            raise self._damaged(f"its metadata is corrupt ({error!r})") from None
        if any(f.is_sealed and f.metadata["tree"] != manifest.tree_crc for f in files):
            raise self._mismatch("were written for other names, dtypes or ranks")

    def _open(self, part: int) -> File:
        file = File(self._folder / (name := file_name(self._index, part)))
        stamp = [file.metadata.get(key) for key in ("store", "batch", "part")]
        if stamp != [self._manifest.id, str(self._index), str(part)]:
            raise CorruptError(f"{name} was written for another batch or store")
        if not file.is_sealed and self._index >= self._manifest.unsealed:
            raise CorruptError(f"{name} has lost its checksums")
        shards = json.loads(file.metadata.get("shards", "{}"))
        for key in file.entries:
            shard = shards.get(key, {"tensor": key})
            piece = _StoredBlock(file, key, shard.get("start"), shard.get("shape"))
            self._pieces[shard["tensor"]].append(piece)
        return file

    def _check_unsealed(self) -> None:
        """Compares headers of version 1 with the manifest, of which they hold no checksum."""
        nodes = {node["tensor"]: node for node in self._manifest.arrays.values()}
        for name in self._pieces.keys() - nodes.keys():
            raise self._mismatch(f"hold {name!r}, which it does not list")
        for name, node in nodes.items():
            if name not in self._pieces:
                raise self._mismatch(f"lack {name!r}")
            for piece in self._pieces[name]:
                entry, size = piece.file.entries[piece.key], piece.size(node)
                wanted = stored_as(node["dtype"], size).items()
                if len(size) != node["ndim"] or not wanted <= entry.items():
                    raise self._mismatch(
                        f"hold {name!r} as {entry['dtype']}{entry['shape']}, and not as "
                        f"{node['dtype']} of rank {node['ndim']}"
                    )
            if not _tile([p.spans(node) for p in self._pieces[name]], self.shape(node)):
                raise CorruptError(f"the shards of {name!r} do not fit together")

    def _damaged(self, cause: str) -> DamageError:
        what = f"Batch {self._index} of the store {self._folder} is damaged: {cause}."
        error = DamageError(
            f"{what} Restore the file, or leave the batch out: `store[:{self._index}]` is a store "
            "of those before it, and `store[[0, 2]]` one of any that you list."
        )
        error.what = what
        return error

    def _mismatch(self, cause: str) -> MismatchError:
        return MismatchError(
            f"Batch {self._index} of the store {self._folder} contradicts {MANIFEST}: its files "
            f"({file_name(self._index)}) {cause}. One of them is damaged, or has been edited. "
            "Restore it."
        )

    def shape(self, node: Node) -> tuple[int, ...]:
        pieces = self._pieces.get(node["tensor"], [])
        shape = tuple(pieces[0].shape or pieces[0].size(node)) if pieces else None
        if shape is None or sum(math.prod(p.size(node)) for p in pieces) != math.prod(shape):
            raise self._damaged(f"its files lack all or part of {node['tensor']!r}")
        return shape

    def _take(
        self, piece: _StoredBlock, node: Node, index: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        try:
            return piece.file.take(piece.key, node["dtype"], piece.size(node), index)
        except CorruptError as error:
            raise self._damaged(str(error)) from None

    def read(self, node: Node) -> np.ndarray:
        whole = np.empty(self.shape(node), node["dtype"])
        for piece in self._pieces[node["tensor"]]:
            whole[piece.spans(node)] = self._take(piece, node)
        return whole

    def gather(self, node: Node, index: Sequence[np.ndarray], out: np.ndarray) -> None:
        """`out[:] = self.read(node)[index]`, for an index array on each of some first axes."""
        for piece in self._pieces[node["tensor"]]:
            if piece.shape is None:
                out[:] = self._take(piece, node, index)
                continue
            spans, inside = piece.spans(node), np.ones(len(out), bool)
            for i, span in zip(index, spans, strict=False):
                inside &= (span.start <= i) & (i < span.stop)
            local = [i[inside] - span.start for i, span in zip(index, spans, strict=False)]
            place: tuple[Any, ...] = (inside, *spans[len(index) :])
            out[place] = self._take(piece, node, local)


def _tile(blocks: Sequence[tuple[slice, ...]], shape: Sequence[int]) -> bool:
    """Whether the blocks are the cells of a grid over an array, as JAX's shards are."""
    cells = sorted(tuple((span.start, span.stop) for span in block) for block in blocks)
    cuts = (sorted({0, n, *(c[axis][0] for c in cells)}) for axis, n in enumerate(shape))
    return 0 in shape or cells == list(itertools.product(*map(itertools.pairwise, cuts)))
