"""Keeps the host's 64 bits in the arithmetic that follows a sown Python or NumPy value.

A plant gives such a site a 32-bit JAX array, and JAX would then round the times in
`end + sow(delay) - start`. So an array that is concrete becomes a host value again. A tracer
cannot, and gets a *shadow*, which holds its 64 bits. While there are shadows, the operators and
methods of JAX's arrays are patched: one that the host would have run computes in 64 bits, and its
result has a shadow too. To all other code, these are ordinary arrays.
"""

import contextlib
import contextvars
import dataclasses
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import OUR_FOLDER, Setting, UnsupportedError, caller, usual_promotion
from .._jax import Aval, Hook, NeededBy
from .digits import is_rounded, needs_64_bits
from .follower import may_change, twin_of
from .proxies import BINARY, link_of, plain, substituted
from .steps import WideStep, as_bits, wide_p

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_PROPERTIES = ("T", "mT", "real", "imag")
# All that NumPy's arrays share with JAX's, and that give an array.
_METHODS = (
    *("sum", "mean", "std", "var", "min", "max", "ptp", "prod", "cumsum", "cumprod", "dot", "clip"),
    *("round", "argmin", "argmax", "argsort", "searchsorted", "astype", "copy", "reshape", "ravel"),
    *("flatten", "squeeze", "transpose", "swapaxes", "repeat", "take", "diagonal", "trace", "view"),
    *("all", "any", "argpartition", "choose", "compress", "conj", "conjugate"),
)


class Shadow(NamedTuple):
    """What an array would be on the host.

    Attributes:
        aval: Its type there.
        bits: Its 64 bits, which hold for the elements that round to the array's. None if unknown.
        unplanted: Its value if nothing were planted, or None if unknown.
    """

    aval: Aval
    bits: Any = None
    unplanted: Any = None


@dataclasses.dataclass
class _Table:
    shadows: dict[int, tuple[Any, Shadow]] = dataclasses.field(default_factory=dict)
    patches: contextlib.ExitStack | None = None
    is_closed: bool = False  # A copy of the context, such as an asyncio task's, may outlive it.


_open: contextvars.ContextVar[tuple[_Table, tuple[Any, ...]] | None]
_open = contextvars.ContextVar("shadows", default=None)


@contextlib.contextmanager
def shadowing(plants: Any = None) -> Iterator[None]:
    """A block in which arrays may have shadows. `plants` has the digits of what is planted."""
    table, outer = opened if (opened := _open.get()) and not opened[0].is_closed else (_Table(), ())
    try:
        with Setting(_open, (table, (*outer, plants))):
            yield
    finally:
        table.is_closed |= not outer
        if not outer and table.patches:
            table.patches.close()
            table.shadows.clear()


def shadow_of(x: Any) -> Shadow | None:
    entry = (opened := _open.get()) and opened[0].shadows.get(id(x))
    return entry[1] if entry else None


def _with_shadow(array: Any, shadow: Shadow) -> Any:
    if (opened := _open.get()) and not opened[0].is_closed:
        table, key = opened[0], id(array)
        if table.patches is None:
            table.patches = contextlib.ExitStack()
            table.patches.enter_context(_OPERATORS.applied())
        table.shadows[key] = weakref.ref(array, lambda _: table.shadows.pop(key, None)), shadow
    return array


def host_value(x: Any) -> Any:
    """What a leaf would be if nothing were planted, as far as that is known."""
    return shadow.unplanted if (shadow := shadow_of(x)) else x


def like_host(new: Any, old: Any, is_replaced: bool) -> Any:
    """`new`, which a harvest has put in the place of `old`, made to compute as that would.

    Elements that round alike get their digits back, unless the whole value `is_replaced`.
    """
    if jax.enable_x64.value or not isinstance(new, jax.Array):
        return new
    if isinstance(old, jax.Array):
        shadow = shadow_of(old)
        return _with_shadow(jnp.copy(new), shadow) if shadow and new is not old else new
    old = plain(old)
    digits = np.array(old) if is_rounded(old) and not is_replaced else None
    if not isinstance(new, jax.core.Tracer):
        return _on_host(new, old, digits)
    with jax.enable_x64(True):
        aval = jax.typeof(new).update(dtype=np.result_type(old))
    unplanted = old.copy() if isinstance(old, np.ndarray) else old
    # A copy, since the planted array may have other uses.
    return _with_shadow(jnp.copy(new), Shadow(aval, as_bits(digits), unplanted))


def widened(x: Any) -> Any:
    """A float of a site, made to compute in 64 bits beside numbers and NumPy arrays."""
    if (dtype := jax.typeof(x).dtype) not in (np.float32, np.complex64):
        return x
    with jax.enable_x64(True):
        aval = jax.typeof(x).update(dtype=np.promote_types(dtype, np.float64))
    return _with_shadow(jnp.copy(x), Shadow(aval))


def _on_host(new: Any, old: Any, digits: Any) -> Any:
    """A concrete array in the class of `old`. What was planted or sown gets its digits back."""
    rounded = np.asarray(new)
    array = rounded.astype(np.result_type(old))
    if digits is not None:
        array = np.where(digits.astype(rounded.dtype) == rounded, digits, array)
    plants = jax.tree.leaves(opened[1]) if (opened := _open.get()) and is_rounded(old) else ()
    for plant in plants:
        if is_rounded(plant) and np.size(plant) and np.can_cast(np.result_type(plant), array.dtype):
            known = np.sort(np.ravel(plain(plant)))
            if not needs_64_bits(plant):
                with np.errstate(over="ignore"):
                    short = known.astype(rounded.dtype)
                at = np.searchsorted(short, rounded).clip(max=known.size - 1)
                array = np.where((short[at] == rounded) & (rounded != 0), known[at], array)
    if isinstance(old, np.ndarray):
        return array
    return array[()] if isinstance(old, np.generic) else array.item()


def in_64_bits(f: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """`f` on arrays with shadows and on host values. None if the host would not have run it."""
    arrays: list[Any] = []
    substituted((args, kwargs), lambda x: arrays.append(x) if _is_moving(x) else None)
    shadows = [_proxy_shadow(x) if link_of(x) else shadow_of(x) for x in arrays]
    known = [shadow for shadow in shadows if shadow is not None]
    if len(known) < len(arrays):
        return None

    def call(*values: Any, copy: Callable[[Any], Any] = _constant) -> Any:
        given = iter(values)
        own, keywords = substituted(
            (args, kwargs), lambda x: next(given) if _is_moving(x) else copy(plain(x))
        )
        return f(*own, **keywords)

    with jax.enable_x64(True), usual_promotion(), _jax.keeping_scopes(False):
        try:
            jaxpr = _jax.trace(lambda *xs: [call(*xs)], [shadow.aval for shadow in known])
        except Exception:  # JAX's own operator will decline, or say what is wrong.
            return None
    unplanted = None
    if all(shadow.unplanted is not None for shadow in known):
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            unplanted = call(*(shadow.unplanted for shadow in known), copy=lambda x: x)
    bits = {i: shadow.bits for i, shadow in enumerate(known) if shadow.bits is not None}
    step = WideStep(jaxpr, tuple(bits))
    out, *out_bits = wide_p.bind(*map(twin_of, arrays), *bits.values(), step=step)
    return _with_shadow(out, Shadow(jaxpr.out_avals[0], next(iter(out_bits), None), unplanted))


def _is_moving(x: Any) -> bool:
    return isinstance(x, jax.Array) or may_change(x)


def _constant(x: Any) -> Any:
    return np.array(x) if isinstance(x, np.ndarray) else x  # It may be written to later.


def _proxy_shadow(x: Any) -> Shadow:
    """That of a value which `tap` follows. Only its digits before any plant are at hand."""
    if needs_64_bits(x) and (link := link_of(x)).computed_in is not None:
        link.read()
    value = _constant(plain(x))
    with jax.enable_x64(True):
        return Shadow(jax.typeof(value), as_bits(value), value)


def _is_ordinary(x: Any) -> bool:
    """Whether it is a host number that may be what a 32-bit plant was rounded from."""
    is_number = isinstance(x, float | np.floating) and not link_of(x)
    return is_number and abs(x) < 2**24 and not needs_64_bits(x)


def _patched(f: Callable[..., Any], compares: bool = False) -> Callable[[Any], Any]:
    def wrap(original: Any) -> Any:
        @functools.wraps(original)
        def method(x: Any, *args: Any, **kwargs: Any) -> Any:
            if (shadow := shadow_of(x)) is None or not _is_users(sys._getframe(1)):
                return original(x, *args, **kwargs)
            # A traced 0.1 has lost its digits, and must still equal 0.1.
            if compares and not isinstance(shadow.bits, jax.Array) and _is_ordinary(args[0]):
                return _with_shadow(out := original(x, *args), Shadow(jax.typeof(out)))
            out = in_64_bits(f, x, *args, **kwargs)
            return original(x, *args, **kwargs) if out is None else _kept(out)

        return method

    return wrap


def _kept(out: Any) -> Any:
    """NumPy reads a concrete array unseen, so one that needs its digits must be NumPy's."""
    whole = None if isinstance(out, jax.core.Tracer) else _whole(out)
    return whole if needs_64_bits(whole) else out


def _whole(x: Any) -> Any:
    """The host's value that an operator gave this array, or None if its bits are not at hand."""
    if (shadow := shadow_of(x)) is None or not isinstance(bits := shadow.bits, jax.Array):
        return None
    if isinstance(bits, jax.core.Tracer) and (bits := bits.to_concrete_value()) is None:
        return None
    return np.ascontiguousarray(bits).view(shadow.aval.dtype)[..., 0][()]


def _integer(original: Any) -> Any:
    """`int` works on the tracers of an un-jitted derivative."""

    def integer(x: Any) -> Any:
        rounded, whole = original(x), _whole(x)
        return int(whole) if whole is not None and whole.astype(x.dtype) == x else rounded

    return integer


def _is_users(frame: Any) -> bool:
    return not frame.f_code.co_filename.startswith((OUR_FOLDER, _jax.JAX_FOLDER))


def _rows(original: Any) -> Any:
    def rows(x: Any) -> Iterator[Any]:
        if shadow_of(x) is None or not x.ndim or not _is_users(sys._getframe(1)):
            return original(x)  # type: ignore[no-any-return]
        return (in_64_bits(operator.getitem, x, i) for i in range(len(x)))

    return rows


def _property(name: str, original: property) -> property:
    return property(_patched(operator.attrgetter(name))(original.fget))


def _divmod(is_reflected: bool, original: Any) -> Any:
    def divided(x: Any, y: Any) -> Any:
        if shadow_of(x) is None or not _is_users(sys._getframe(1)):
            return original(x, y)
        pair = (y, x) if is_reflected else (x, y)
        outs = tuple(in_64_bits(f, *pair) for f in (operator.floordiv, operator.mod))
        return original(x, y) if any(out is None for out in outs) else tuple(map(_kept, outs))

    return divided


def _sort(original: Any) -> Any:
    def sort(x: Any, *args: Any, **kwargs: Any) -> Any:
        if (shadow := shadow_of(x)) is None or not _is_users(sys._getframe(1)):
            return original(x, *args, **kwargs)
        if isinstance(shadow.unplanted, np.ndarray):
            raise UnsupportedError(
                f"`.sort()` (at {caller()}) sorts a sown NumPy array in place, but a traced plant "
                "has made that a JAX array, which cannot change. Write `x = x[x.argsort()]`."
            )
        out = in_64_bits(jnp.sort, x, *args, **kwargs)
        return original(x, *args, **kwargs) if out is None else _kept(out)

    return sort


def _converted(original: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    """`jnp.asarray` ends the host's arithmetic, but would return the array that has the shadow."""
    out = original(x, *args, **kwargs)
    return original(out, copy=True) if shadow_of(out) else out


def _patches() -> list[_jax.Monkeypatch]:
    def named(name: str) -> Callable[..., Any]:
        return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)

    wraps: dict[str, Any] = {name: _patched(named(name)) for name in _METHODS}
    for name in (*BINARY, *_COMPARISONS, "neg", "pos", "abs", "invert", "getitem"):
        f = getattr(operator, f"__{name}__")
        wraps[f"__{name}__"] = _patched(f, name in _COMPARISONS)
        if name in BINARY:
            wraps[f"__r{name}__"] = _patched(lambda x, y, f=f: f(y, x))
    wraps.update(__round__=_patched(round), __iter__=_rows, __int__=_integer, sort=_sort)
    wraps.update({name: functools.partial(_property, name) for name in _PROPERTIES})
    wraps["__divmod__"] = functools.partial(_divmod, False)
    wraps["__rdivmod__"] = functools.partial(_divmod, True)
    return [*_jax.patch_array_methods(wraps), _jax.patch_asarray(_converted)]


def _check() -> bool:
    def f(x: Any) -> list[Any]:
        table = _Table(patches=contextlib.ExitStack())  # The patches are in place.
        with Setting(_open, (table, ())):
            x = widened(x)
            # The operator has to be called from a file that is not ours.
            sums = eval("x + 1.0, 1.0 + x")
            works.append(all(map(shadow_of, sums)) and not shadow_of(jnp.asarray(x)))
        return []

    works: list[bool] = []
    _jax.trace(f, [jax.core.ShapedArray((), np.float32)])
    return works[0]


_OPERATORS = Hook("the operators of arrays", _patches, _check, NeededBy.EVERYTHING, True)
