"""One safetensors file: how it is laid out, and how a reader finds out that it is damaged.

The header begins with its own CRC, and then the checksums of the tensors' pages. Both are ordinary
metadata, but in fixed places. So opening a file skips the checksums, and a read takes only its own.
"""

import contextlib
import functools
import json
import mmap
import os
import pathlib
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._base import StoreError, require
from .checksums import DIGITS, PAGE, checksums, page_count, pages_of

_NATIVE = {
    **{f"{kind}{n}": f"{kind[0].upper()}{n}" for kind in ("int", "uint") for n in (8, 16, 32, 64)},
    **{f"float{n}": f"F{n}" for n in (16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
}
_MAX_HEADER = 100_000_000  # The safetensors library refuses a longer one.
_BEFORE_CRC, _AFTER_CRC = b'{"__metadata__":{"crc":"', b'","checksums":"'
_CRC_AT = 8 + len(_BEFORE_CRC)
_CHECKSUMS_AT = _CRC_AT + 8 + len(_AFTER_CRC)
_PAGES_AT_ONCE = 32


def can_store(dtype: Any) -> bool:
    is_number = dtype != jax.dtypes.float0 and jnp.issubdtype(dtype, np.number)
    return dtype.name in (*_NATIVE, "complex128") or (is_number and dtype.itemsize == 1)


def stored_as(dtype: str, shape: Sequence[int]) -> dict[str, Any]:
    """An array's entry in a header. safetensors lacks some dtypes."""
    if dtype == "complex128":
        return {"dtype": "F64", "shape": [*shape, 2]}
    return {"dtype": _NATIVE.get(dtype, "U8"), "shape": list(shape)}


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
    """The file of one process's part of a batch. `stamp` records which batch, in its metadata.

    `seal` has yet to fill in the checksums. safetensors' own writer cannot fill memory that it is
    given, and so cannot skip the page cache.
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
        entry = stored_as(tensors[key].dtype.name, tensors[key].shape)
        entries[key] = {**entry, "data_offsets": span}
    header = _header(metadata, entries, DIGITS * page_count(size))

    file = allocate(len(header) + size)
    file[: len(header)] = np.frombuffer(header, np.uint8)
    for key, block in tensors.items():
        dtype = block.dtype.newbyteorder() if block.dtype.byteorder == ">" else block.dtype
        offset = len(header) + entries[key]["data_offsets"][0]
        np.ndarray(block.shape, dtype, file, offset)[...] = block
    return file


def _header(metadata: Mapping[str, str], entries: Mapping[str, Any], digits: int) -> bytes:
    text = json.dumps({"__metadata__": metadata, **entries}, separators=(",", ":"))
    rest = b'",' + text.removeprefix('{"__metadata__":{').encode()
    rest += b" " * (-(_CHECKSUMS_AT + digits + len(rest)) % 8)
    if (length := _CHECKSUMS_AT - 8 + digits + len(rest)) > _MAX_HEADER:
        raise StoreError(
            f"A batch of {len(entries):,} arrays needs a header of {length:,} bytes, but "
            f"safetensors reads at most {_MAX_HEADER:,}. It holds the arrays' names, and "
            f"{DIGITS} bytes for each {PAGE} of data. Store fewer arrays, under shorter names, or "
            "use smaller batches."
        )
    return length.to_bytes(8, "little") + _opening(rest) + b"0" * digits + rest


def _opening(rest: bytes) -> bytes:
    """What comes before the checksums, in a header that has `rest` after them."""
    return b"%s%08x%s" % (_BEFORE_CRC, zlib.crc32(rest), _AFTER_CRC)


def seal(file: np.ndarray) -> None:
    """Fills in the checksums of what `serialize` gave."""
    digits = checksums(file[8 + int.from_bytes(file[:8].tobytes(), "little") :])
    file[_CHECKSUMS_AT : _CHECKSUMS_AT + len(digits)] = np.frombuffer(digits, np.uint8)


class CorruptError(Exception):
    """Says what is wrong with a file. Its batch makes that into an error for the user."""


class File:
    """A file on disk. Opening it reads and checks its header alone.

    Attributes:
        is_sealed: Whether it has checksums, which a file of format version 1 does not.
        entries: The header's dtype, shape and offsets for each tensor.
    """

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        with self._opened() as file:
            self._size = os.fstat(file.fileno()).st_size
            self._first_bytes = file.read(_CHECKSUMS_AT)
            self._data_at = 8 + int.from_bytes(self._first_bytes[:8], "little")
            self.is_sealed = self._first_bytes[8:].startswith(_BEFORE_CRC)
            start = 8
            if self.is_sealed:
                start = _CHECKSUMS_AT + DIGITS * page_count(self._size - self._data_at)
            if not start < self._data_at <= self._size:
                raise self._corrupt("its header does not fit in it")
            file.seek(start)
            text = file.read(self._data_at - start)
        if not self.is_sealed:
            self._check_layout()
        elif self._first_bytes[8:] == _opening(text):
            text = b'{"__metadata__":{' + text[2:]
        else:
            raise self._corrupt("its header does not match its checksum")
        try:
            self.entries: dict[str, Any] = json.loads(text)
            self.metadata: dict[str, str] = self.entries.pop("__metadata__", {})
            end = max((entry["data_offsets"][1] for entry in self.entries.values()), default=0)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._corrupt("its header cannot be parsed") from None
        if self._data_at + end != self._size:
            raise self._corrupt(f"it has {self._size} bytes, and not {self._data_at + end}")
        self._verified = np.zeros(page_count(end), bool)

    def _opened(self) -> Any:
        with contextlib.suppress(FileNotFoundError):
            return self.path.open("rb")
        try:
            os.listdir(self.path.parent)  # A network file system then forgets failed look-ups.
            return self.path.open("rb")
        except FileNotFoundError:
            raise CorruptError(f"{self.path.name} is missing") from None

    def _check_layout(self) -> None:
        """Has safetensors check a header of version 1, which has no CRC."""
        library = require("safetensors", "experiments", "Reading a store")
        if self._data_at - 8 <= _MAX_HEADER:
            try:
                library.safe_open(self.path, "np")
            except library.SafetensorError as error:
                raise self._corrupt(str(error)) from None

    def _corrupt(self, cause: str) -> CorruptError:
        return CorruptError(f"{self.path.name} is cut short or corrupt ({cause})")

    @functools.cached_property
    def _bytes(self) -> np.ndarray:
        """A map of the file. Its pages are read when touched, and freed with it."""
        with self._opened() as file:
            size = os.fstat(file.fileno()).st_size
            if (size, file.read(_CHECKSUMS_AT)) != (self._size, self._first_bytes):
                raise CorruptError(f"{self.path.name} changed while it was read")
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def take(
        self, key: str, dtype: str, shape: Sequence[int], index: Sequence[np.ndarray] = ()
    ) -> np.ndarray:
        """A tensor, at an index array on each of some first axes. Verifies the pages it reads."""
        start, stop = self.entries[key]["data_offsets"]
        array = np.ndarray(shape, dtype, self._bytes, self._data_at + start)
        if self.is_sealed and start < stop and all(i.size for i in index):
            if index and stop - start > PAGE:
                length = array.strides[len(index) - 1]
                rows = np.ravel_multi_index(tuple(index), shape[: len(index)])
                self._verify(key, pages_of(start + rows * length, length))
            else:
                self._verify(key, np.arange(start // PAGE, page_count(stop)))
        return array[tuple(index)] if index else array

    def _verify(self, key: str, pages: np.ndarray) -> None:
        pages = pages[~self._verified[pages]]
        if not pages.size:
            return
        data, count = self._bytes[self._data_at :], len(self._verified)
        stored = self._bytes[_CHECKSUMS_AT:][: DIGITS * count].reshape(count, DIGITS)
        if pages[-1] - pages[0] < pages.size:
            digits = checksums(data[pages[0] * PAGE : (pages[-1] + 1) * PAGE])
        else:  # Scattered pages are copied, a few at a time. Only the last may be short.
            whole = data[: pages[-1] * PAGE].reshape(-1, PAGE)
            groups = np.split(pages[:-1], range(_PAGES_AT_ONCE, pages.size - 1, _PAGES_AT_ONCE))
            digits = b"".join(checksums(whole[group].ravel()) for group in groups)
            digits += checksums(data[whole.size :][:PAGE])
        if digits != stored[pages].tobytes():
            raise CorruptError(f"{self.path.name} does not match its checksum, at {key!r}")
        self._verified[pages] = True
