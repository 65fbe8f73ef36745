"""Keeps the 32-bit copy of a 64-bit NumPy array from going stale.

JAX reuses such a copy for as long as any jaxpr holds it, even if the array has been written to. We
trace code that would otherwise run eagerly, so it would miss the write. Plain JAX code would too,
if a jaxpr of ours held JAX's copy. So our jaxprs get copies of their own. JAX caches those of a
`jit` or a loop's body, so we watch their arrays, and have them traced again after a write.
"""

import contextvars
import os
import sys
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

import jax
import numpy as np

from .._base import OUR_FOLDER, Setting
from .hooks import Hook, Monkeypatch, NeededBy
from .jaxprs import trace
from .traces import traced_for
from .versions import private

_PATCHES = os.path.dirname(__file__)  # These are on the stack of plain JAX code too.

# By the `id` of the original. An array that is used many times is then one constant.
_copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By the `id` of a copy that a `jit` holds, what gives the array that it was made from.
_origins: dict[int, Callable[[], Any]] = {}
# By the `id` of an array that needs no rounding, its latest copy. None outside `snapshots`.
_snapshots = contextvars.ContextVar[dict[int, Any] | None]("snapshots", default=None)
_LARGEST_SNAPSHOT = 2**22


class _Writes:
    """Watches the arrays of which a cached body holds our copy."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[Any, Any]] = {}
        self._count = 0

    def watch(self, copy: Any, array: Any) -> None:
        self._watched[id(copy)] = weakref.ref(copy), weakref.ref(array)

    def count(self) -> int:
        """A number that changes when one of them has been written to, for a cache key."""
        for key, refs in list(self._watched.items()) if self._watched else ():
            copy, array = (ref() for ref in refs)
            is_gone = copy is None or array is None
            if is_gone or not _rounds_to(array, np.asarray(copy)):
                self._watched.pop(key, None)
                self._count += not is_gone
        return self._count


def _rounds_to(array: Any, copy: Any) -> bool:
    with np.errstate(over="ignore"):
        now = array.astype(copy.dtype)
    return bool(np.array_equal(now, copy) or now.tobytes() == copy.tobytes())  # NaNs are not equal.


_writes = _Writes()
count_writes = _writes.count


def remember_origin(copy: Any, origin: Callable[[], Any]) -> None:
    if id(copy) not in _origins:
        weakref.finalize(copy, _origins.pop, id(copy), None)
    _origins[id(copy)] = origin


def origin_of(constant: Any) -> Any:
    """The user's array, if this constant of a `jit` is our copy of one that is still alive."""
    origin = _origins[id(constant)]() if id(constant) in _origins else None
    return constant if origin is None else origin_of(origin)


def snapshots() -> Setting:
    """A context for tracing a user's function, which may write to an array after it has used it.

    A jaxpr holds a NumPy array by reference, so each use then gets a copy. Weights are too large.
    """
    return Setting(_snapshots, {})


def _snapshot(x: Any, taken: dict[int, Any]) -> Any:
    if x.nbytes > _LARGEST_SNAPSHOT or not x.flags.writeable or traced_for() != "jaxharvest":
        return x
    old = taken.get(id(x))
    if old is None or (old.dtype, old.shape, old.tobytes()) != (x.dtype, x.shape, x.tobytes()):
        taken[id(x)] = x.copy()
    return taken[id(x)]


def _up_to_date(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def canonicalize_value(x: Any) -> Any:
        if type(x) is np.ndarray and (taken := _snapshots.get()) is not None:
            x = x if _is_narrowed(x) else _snapshot(x, taken)
        if type(x) is not np.ndarray or not _is_narrowed(x) or not _is_called_by_us():
            return convert(x)
        new = convert(x.view())  # JAX knows an array by its identity.
        is_in_body = traced_for() not in (None, "jaxharvest")
        if is_in_body and not _is_same(theirs := convert(x), new):
            return theirs  # This `jit` or loop has the old values outside a harvest too.
        if (old := _copies.get(id(x))) is not None and _is_same(old, new):
            new = old
        _copies[id(x)] = new
        if is_in_body:
            remember_origin(new, weakref.ref(x))
            _writes.watch(new, x)
        return new

    return canonicalize_value


def _is_narrowed(x: Any) -> bool:
    is_wide = x.dtype.kind in "iufc" and x.itemsize >= (16 if x.dtype.kind == "c" else 8)
    return is_wide and not jax.enable_x64.value


def _is_same(a: Any, b: Any) -> bool:
    return bool(a.aval == b.aval and a.tobytes() == b.tobytes())


def _is_called_by_us() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        file = frame.f_code.co_filename
        if frame.f_code is trace.__code__:
            return True
        if file.startswith(OUR_FOLDER) and not file.startswith(_PATCHES):
            return True
        frame = frame.f_back
    return False


def _check() -> bool:
    array = np.zeros(2)
    with jax.enable_x64(False):
        before = trace(lambda: [jax.lax.neg(array)], [])
        array += 1
        after = trace(lambda: [jax.lax.neg(array)], [])
    return _constant(before) != _constant(after)


def _constant(jaxpr: Any) -> bytes:
    (constant,) = jaxpr.consts or [jaxpr.eqns[-1].invars[0].val]
    return bytes(np.asarray(constant).tobytes())


CONVERSIONS = Hook(
    "the rounding of NumPy arrays to 32 bits",
    lambda: [Monkeypatch(private("dtypes"), "canonicalize_value", _up_to_date)],
    _check,
    NeededBy.NOTHING,  # Our traces would then read such an array as those of `jit` do.
)
