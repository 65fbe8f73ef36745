"""Keeps the 32-bit copy of a 64-bit NumPy array from going stale.

JAX reuses such a copy for as long as any jaxpr holds it, even if the array has been written to. We
trace code that would otherwise run eagerly, so it would miss the write. Plain JAX code would too,
if a jaxpr of ours held JAX's copy. So our jaxprs get copies of their own. JAX caches those of a
`jit` or a loop's body, so we watch their arrays, and have them traced again after a write.
"""

import collections
import contextlib
import contextvars
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np

from .._base import OUR_FOLDER, Setting, UnsupportedError, caller
from .hooks import Hook, Monkeypatch, NeededBy
from .jaxprs import trace
from .traces import staging_trace, traced_for
from .versions import private

_PATCHES = os.path.dirname(__file__)  # These are on the stack of plain JAX code too.

# By the `id` of the original. An array that is used many times is then one constant.
_copies: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# By the `id` of a copy that a `jit` holds, what gives the array that it was made from.
_origins: dict[int, Callable[[], Any]] = {}
_snapshots = contextvars.ContextVar["_Snapshots | None"]("snapshots", default=None)
_LARGEST_SNAPSHOT = 2**22
# Set while we trace a function with a custom derivative, whose rule is traced only when needed.
has_late_rule = contextvars.ContextVar("has_late_rule", default=False)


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


class _Snapshots:
    """The latest copy of each array, by its `id`, or a checksum where a copy would not do."""

    def __init__(self) -> None:
        self._copies: dict[int, Any] = {}
        self._watched: dict[Any, tuple[Any, int, str]] = {}
        self._uses = collections.Counter[Any]()
        self.traces: list[Any] = []  # Those of our own loops, in which we call a user's function.

    def of(self, x: Any) -> Any:
        if not x.flags.writeable or (trace := staging_trace()) is None:
            return x
        purpose = traced_for(trace)
        if has_late_rule.get() or purpose in ("custom_jvp fun", "custom_vjp fun"):
            return self._watch(x, "the rule of the custom derivative that uses it is traced later")
        # JAX caches the traces of other bodies. Their arrays are copied as they are passed in.
        if purpose != "jaxharvest" and trace not in self.traces:
            return x
        if x.nbytes > _LARGEST_SNAPSHOT:
            return self._watch(x, f"an array of over {_LARGEST_SNAPSHOT >> 20} MiB is not copied")
        if (old := self._copies.get(id(x))) is None or _contents(old) != _contents(x):
            old = x.copy() if type(x) is np.ndarray else type(x)(np.array(x), x.aval)
            old.flags.writeable = False  # So that it is not copied in its turn.
            self._copies[id(x)] = old
        return old

    def _watch(self, x: Any, reason: str) -> Any:
        """Checks it at the end, and at the second use, the fourth and so on, to bound the cost."""
        self._uses[key := (x.ctypes.data, x.dtype, x.shape, x.strides)] += 1  # JAX makes views.
        if key not in self._watched:
            self._watched[key] = x, _checksum(x), reason
        elif self._uses[key].bit_count() == 1:
            _check_unwritten(*self._watched[key])
        return x

    def check(self) -> None:
        for watched in self._watched.values():
            _check_unwritten(*watched)


@contextlib.contextmanager
def snapshots() -> Iterator[None]:
    """A context for tracing a user's function, which may write to an array after it has used it.

    A jaxpr holds a NumPy array by reference, so each use then gets a copy. Enter it again to call
    the function in the body of a loop of ours.
    """
    outer = _snapshots.get()
    with Setting(_snapshots, taken := outer or _Snapshots()), contextlib.ExitStack() as stack:
        if outer:
            outer.traces.append(staging_trace())
            stack.callback(outer.traces.pop)
        yield
    if not outer:
        taken.check()


def _contents(x: Any) -> tuple[Any, ...]:
    return getattr(x, "aval", None), x.dtype, x.shape, x.tobytes()


def _checksum(x: Any) -> int:
    return zlib.crc32(np.asarray(x).ravel("K").view(np.uint8).data)


def _check_unwritten(x: Any, checksum: int, reason: str) -> None:
    if _checksum(x) != checksum:
        raise UnsupportedError(
            f"The function writes to a NumPy array of {x.dtype}{list(x.shape)} after it has used "
            f"it. It is traced, and {reason}, so that use would see the new values. Make a new "
            f"array, as `w = w * 2` does and `w *= 2` does not. (Called at {caller()}.)"
        )


def _up_to_date(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    typed = private("literals", "TypedNdArray")  # What a `cond` or a loop passes to its body.

    def canonicalize_value(x: Any) -> Any:
        if type(x) is not np.ndarray and type(x) is not typed:  # JAX calls this for each operand.
            return convert(x)
        if (taken := _snapshots.get()) is not None and (type(x) is typed or not _is_narrowed(x)):
            x = taken.of(x)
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
