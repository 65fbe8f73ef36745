"""Writes files straight from our memory to the disk.

Through the page cache, writing costs the processor three times as much, which a computation on the
same cores feels. A store that is larger than memory would also push all else out of that cache.
"""

import contextlib
import os
import pathlib

import numpy as np

_BLOCK = 4096  # A direct write's address, offset and length are multiples of this.


class Memory:
    """A reusable buffer for one file at a time, aligned for direct writes."""

    def __init__(self) -> None:
        self._bytes = np.empty(0, np.uint8)

    def allocate(self, size: int) -> np.ndarray:
        if size + _BLOCK > self._bytes.size:
            self._bytes = np.empty(size + _BLOCK, np.uint8)
        start = -self._bytes.ctypes.data % _BLOCK
        return self._bytes[start : start + size]


def write(path: pathlib.Path, data: np.ndarray) -> None:
    """Writes what `Memory.allocate` gave. The file is still to be flushed."""
    done, end = 0, data.size - data.size % _BLOCK
    with path.open("wb") as file:
        # Whatever cannot be written directly is written as usual, where a real fault shows again.
        with contextlib.suppress(OSError), open(path, "r+b", 0, opener=_open_direct) as direct:
            while done < end:
                done += direct.write(data[done:end].data)
        file.seek(done)
        file.write(data[done:].data)


def _open_direct(path: str, flags: int) -> int:
    return os.open(path, flags | getattr(os, "O_DIRECT", 0))
