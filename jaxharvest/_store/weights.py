"""A digest of the arrays that a function holds, which tells a resumed run what to compute again.

It need not be the same for all equal functions, since another digest only costs time.
"""

import collections
import contextlib
import functools
import gc
import mmap
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from .._base import one_level
from .._frameworks import is_users, variables
from .fingerprint import Fingerprinter

# Other objects of the standard library, such as a logger, lead to all that the process has.
_HOLDERS = (
    *(list, tuple, Mapping, collections.deque, collections.UserList, types.SimpleNamespace),
    *(functools.partial, types.MethodType, staticmethod, classmethod, property),
)


def digest_of_weights(f: Any) -> str | None:
    """Takes this process's shards, and leaves out mapped files, which may be whole data sets."""
    digest, digests = Fingerprinter(), []
    for x in _held_by(f):
        if issubclass(type(x), np.ndarray):
            is_mapped = isinstance(x.base, mmap.mmap | np.memmap)
            digests += [] if is_mapped or x.dtype.hasobject else [digest(x)]
        elif not x.is_deleted():
            for part in [x] if x.is_fully_addressable else [s.data for s in x.addressable_shards]:
                # JAX would keep the host's copy of an array for as long as the array lives.
                copy = part if is_on_host(part) else jax.device_put(part, may_alias=False)
                digests.append(digest(copy))
    return digest(digests)


def is_on_host(x: jax.Array | np.ndarray) -> bool:
    return isinstance(x, np.ndarray) or any(device.platform == "cpu" for device in x.devices())


def _held_by(f: Any) -> Iterator[Any]:
    """Yields arrays. It runs no code of the user's objects, which may be broken or mere proxies."""
    seen, pending = dict[int, Any](), [f]
    while pending:
        if id(node := pending.pop()) in seen or issubclass(kind := type(node), jax.core.Tracer):
            continue
        seen[id(node)] = node
        if issubclass(kind, jax.Ref):
            with contextlib.suppress(Exception):  # It may be frozen.
                pending.append(node[...])
        elif issubclass(kind, jax.Array | np.ndarray):
            yield node
        else:
            pending += _parts(node, kind)


def _parts(node: Any, kind: type) -> Iterable[Any]:
    if kind is types.FunctionType:
        return [variables(node), node.__defaults__, node.__kwdefaults__]
    if issubclass(kind, type | types.ModuleType):
        if not is_users(node):
            return []
        own = {name: x for name, x in vars(node).items() if name != "__builtins__"}
        return [own, *(node.__bases__ if issubclass(kind, type) else ())]
    if kind is dict:
        if "__builtins__" in node:  # The globals of a module or a notebook.
            return []
        has_order = all(type(key) is str for key in node)
        return [node[key] for key in (sorted(node) if has_order else node)]
    library = str(kind.__module__).partition(".")[0]
    if library in ("jax", "jaxlib"):  # A `jit` also holds what it has compiled so far.
        return [getattr(node, "__dict__", None), *one_level(node)[0]]
    if library in sys.stdlib_module_names and not issubclass(kind, _HOLDERS):
        return []
    return [kind, *gc.get_referents(node)]
