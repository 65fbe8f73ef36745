"""A digest of a batch's data, which is the same in any process and on any number of them.

Stores hold these digests, so the digest of a given batch must stay as it is.
"""

import hashlib
import os
import types
import weakref
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .checksums import checksums

_SCALARS = {type(None), bool, int, float, complex, str}
_GLOBALS = (type, types.FunctionType, types.ModuleType)


class Fingerprinter:
    """Digests batches. It remembers JAX arrays, since each batch may hold the same weights."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[jax.Array], bytes]] = {}
        self._open: dict[int, int] = {}  # The depth of each object that is being visited.

    def __call__(self, batch: Any) -> str | None:
        """None for a batch whose data cannot be seen, such as an open file or a generator."""
        self._known = {key: pair for key, pair in self._known.items() if pair[0]() is not None}
        try:
            return self._digest(batch).hex()
        except Exception:  # Objects refuse to be copied with errors of all kinds.
            return None

    def _digest(self, x: Any) -> bytes:
        if type(x) in _SCALARS:
            return _hash("scalar", [ascii(x).encode()])
        if isinstance(x, jax.Array):
            if id(x) not in self._known or self._known[id(x)][0]() is not x:
                self._known[id(x)] = weakref.ref(x), self._array(_on_host(x))
            return self._known[id(x)][1]
        if id(x) in self._open:
            return _hash("cycle", [b"%d" % self._open[id(x)]])
        self._open[id(x)] = len(self._open)
        try:
            return self._object(x)
        finally:
            del self._open[id(x)]

    def _array(self, x: np.ndarray) -> bytes:
        if not x.ndim and type(x.item()) in _SCALARS:
            return self._digest(x.item())
        if x.dtype.hasobject or x.dtype.names:
            return self._digest(x.tolist())
        data = np.ascontiguousarray(x, x.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
        return _hash(f"array {x.dtype.name} {list(x.shape)}", [checksums(data)])

    def _object(self, x: Any) -> bytes:
        if isinstance(x, list | tuple):
            if _SCALARS.issuperset(map(type, x)):  # A tokenizer's lists are long.
                return _hash("scalars", [ascii(list(x)).encode()])
            return _hash("sequence", map(self._digest, x))
        if isinstance(x, Mapping):
            return _hash("mapping", sorted(self._digest(k) + self._digest(x[k]) for k in x))
        if isinstance(x, Set):
            return _hash("set", sorted(map(self._digest, x)))
        if isinstance(x, bytes | bytearray | memoryview):
            return _hash("bytes", [bytes(x)])
        if isinstance(x, os.PathLike):
            return self._digest(os.fspath(x))
        if isinstance(x, np.ma.MaskedArray):
            return self._digest((x.filled(), np.ma.getmaskarray(x)))
        if isinstance(x, _GLOBALS):
            name = getattr(x, "__qualname__", x.__name__)
            if isinstance(x, types.FunctionType) and "<" in name:
                raise TypeError("A local function's name says nothing of what it holds.")
            return _hash("global", [name.encode()])  # A script's module has two names.
        if hasattr(type(x), "__array__") or hasattr(type(x), "__array_interface__"):
            return self._array(np.asarray(x))
        if isinstance(x, Iterator):
            raise TypeError("Reading an iterator would use it up.")
        # What pickle would save, whose own bytes differ with the identity and the order of objects.
        saved = x.__reduce_ex__(4)
        parts = [saved] if isinstance(saved, str) else saved
        return self._digest([list(p) if isinstance(p, Iterator) else p for p in parts])


def combined(fingerprints: list[str | None]) -> str | None:
    """A batch's fingerprint, from those of all processes, which may each have their own data."""
    if len(set(fingerprints)) == 1:
        return fingerprints[0]
    known = [fingerprint.encode() for fingerprint in fingerprints if fingerprint]
    return _hash("processes", known).hex() if len(known) == len(fingerprints) else None


def _hash(kind: str, parts: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join([kind.encode(), b"\0", *parts])).digest()[:16]


def _on_host(x: jax.Array) -> np.ndarray:
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if not x.is_fully_addressable and not x.is_fully_replicated:
        from jax.experimental import multihost_utils  # Slow to import, and seldom needed.

        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)
