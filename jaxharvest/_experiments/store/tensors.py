"""The safetensors files of one batch."""

import contextlib
import json
import math
import pathlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..._errors import StoreError
from ..._extras import require

_NATIVE = {
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
}
_DTYPES = {code: np.dtype(name) for name, code in _NATIVE.items()}


def can_store(dtype: Any) -> bool:
    is_number = dtype != jax.dtypes.float0 and jnp.issubdtype(dtype, np.number)
    return dtype.name in (*_NATIVE, "complex128") or (is_number and dtype.itemsize == 1)


def _stored_as(block: np.ndarray) -> dict[str, Any]:
    """safetensors lacks some dtypes."""
    if block.dtype.name == "complex128":
        return {"dtype": "F64", "shape": (*block.shape, 2)}
    return {"dtype": _NATIVE.get(block.dtype.name, "U8"), "shape": block.shape}


def _decoded(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    return array.view(dtype)[..., 0] if dtype == np.complex128 else array.view(dtype)


class Shard(NamedTuple):
    """The block that begins at `start` in an array of some `shape`."""

    block: np.ndarray
    start: tuple[int, ...]
    shape: tuple[int, ...]


def file_name(index: int, part: int = 0) -> str:
    return f"batch-{index:06d}{f'.{part}' * bool(part)}.safetensors"


def index_of(name: str) -> int | None:
    """The batch that a file of this name belongs to."""
    match = re.fullmatch(r"batch-(\d{6,})(\.\d+)?\.safetensors", name)
    return int(match[1]) if match else None


def serialize(
    stamp: Mapping[str, Any],
    arrays: Mapping[str, Sequence[Shard]],
    allocate: Callable[[int], np.ndarray],
) -> np.ndarray:
    """The file of one process's part of a batch. `stamp` says which, so no other passes for it.

    safetensors' own writer cannot fill memory that it is given, and so cannot skip the page cache.
    """
    tensors, shards, taken = {}, {}, set(arrays)
    for name, own in arrays.items():
        for block, start, shape in own:
            key = name
            if block.shape != shape:
                key = f"{name}@{','.join(map(str, start))}"
                while key in taken:
                    key += "'"
                taken.add(key)
                shards[key] = {"tensor": name, "start": start, "shape": shape}
            tensors[key] = block
    metadata = {key: str(value) for key, value in stamp.items()}
    if shards:
        metadata["shards"] = json.dumps(shards)

    entries, size = {}, 0
    for key in sorted(tensors, key=lambda key: -tensors[key].itemsize):  # So each is aligned.
        span = (size, size := size + tensors[key].nbytes)
        entries[key] = {**_stored_as(tensors[key]), "data_offsets": span}
    header = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    header = len(header).to_bytes(8, "little") + header

    file = allocate(len(header) + size)
    file[: len(header)] = np.frombuffer(header, np.uint8)
    for key, block in tensors.items():
        dtype = block.dtype.newbyteorder() if block.dtype.byteorder == ">" else block.dtype
        offset = len(header) + entries[key]["data_offsets"][0]
        np.ndarray(block.shape, dtype, file, offset)[...] = block
    return file


class DamageError(StoreError):
    """A batch cannot be read. `what` is the message without its advice to readers."""

    what: str


class _Piece(NamedTuple):
    """Where a shard lies in a file, and as what."""

    path: pathlib.Path
    offset: int
    dtype: np.dtype
    size: tuple[int, ...]
    start: Sequence[int] | None = None
    shape: Sequence[int] | None = None


class Batch:
    """One batch on disk. Opening it reads and checks its headers alone."""

    def __init__(self, folder: pathlib.Path, store: str, index: int) -> None:
        self._folder, self._index = folder, index
        self._pieces: dict[str, list[_Piece]] = {}
        parts = int(self._open(store, 0))
        for part in range(1, parts):
            self._open(store, part)

    def _open(self, store: str, part: int) -> str:
        """safetensors cannot gather rows, so it only checks the file and lists the tensors."""
        library = require("safetensors", "experiments", "Reading a store")
        path = self._folder / file_name(self._index, part)
        try:
            end = path.stat().st_size
            with library.safe_open(path, "np") as file:
                metadata = file.metadata() or {}
                slices = [(key, file.get_slice(key)) for key in file.offset_keys()]
                types = [(key, s.get_dtype(), tuple(s.get_shape())) for key, s in slices]
        except FileNotFoundError:
            raise self._damaged(f"{path.name} is missing") from None
        except library.SafetensorError as error:
            raise self._damaged(f"{path.name} is cut short or corrupt ({error})") from None
        stamp = [metadata.get(key) for key in ("store", "batch", "part")]
        if stamp != [store, str(self._index), str(part)]:
            raise self._damaged(f"{path.name} was written for another batch or store")
        shards = json.loads(metadata.get("shards", "{}"))
        for key, code, size in reversed(types):  # Tensors end the file, and have no gaps.
            end -= math.prod(size) * _DTYPES[code].itemsize
            shard = shards.get(key, {"tensor": key})
            piece = _Piece(path, end, _DTYPES[code], size, shard.get("start"), shard.get("shape"))
            self._pieces.setdefault(shard["tensor"], []).append(piece)
        return metadata["parts"]

    def _damaged(self, cause: str) -> DamageError:
        what = f"Batch {self._index} of the store {self._folder} is damaged: {cause}."
        error = DamageError(
            f"{what} Restore the file, or leave the batch out: `store[:{self._index}]` is a store "
            "of those before it, and `store[[0, 2]]` one of any that you list."
        )
        error.what = what
        return error

    def shape(self, node: Mapping[str, Any]) -> tuple[int, ...]:
        pieces, ndim = self._pieces.get(node["tensor"], []), node["ndim"]
        shape = tuple(pieces[0].shape or pieces[0].size[:ndim]) if pieces else None
        if shape is None or sum(math.prod(p.size[:ndim]) for p in pieces) != math.prod(shape):
            raise self._damaged(f"its files lack all or part of {node['tensor']!r}")
        return shape

    def _blocks(self, node: Mapping[str, Any]) -> Iterator[tuple[Sequence[int], np.ndarray]]:
        """Each shard's start, and a map of it. Pages are read when touched, and freed with it."""
        for piece in self._pieces[node["tensor"]]:
            if math.prod(piece.size):
                with self._reading(piece.path):
                    mapped = np.memmap(piece.path, piece.dtype, "r", piece.offset, piece.size)
                block = _decoded(np.asarray(mapped), np.dtype(node["dtype"]))
                yield piece.start or [0] * block.ndim, block

    @contextlib.contextmanager
    def _reading(self, path: pathlib.Path) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, ValueError):
            raise self._damaged(f"{path.name} changed while it was read") from None

    def read(self, node: Mapping[str, Any]) -> np.ndarray:
        whole = np.empty(self.shape(node), node["dtype"])
        for start, block in self._blocks(node):
            whole[tuple(slice(i, i + n) for i, n in zip(start, block.shape, strict=True))] = block
        return whole

    def gather(self, node: Mapping[str, Any], index: Sequence[np.ndarray], out: np.ndarray) -> None:
        """`out[:] = self.read(node)[index]`, for an index array on each of some first axes."""
        for start, block in self._blocks(node):
            if block.shape == self.shape(node):
                out[:] = block[tuple(index)]
                continue
            spans = [slice(i, i + n) for i, n in zip(start, block.shape, strict=True)]
            inside = np.ones(len(out), bool)
            for i, span in zip(index, spans, strict=False):
                inside &= (span.start <= i) & (i < span.stop)
            local = tuple(i[inside] - span.start for i, span in zip(index, spans, strict=False))
            place: tuple[Any, ...] = (inside, *spans[len(index) :])
            out[place] = block[local]
