"""Objects that act as a Python number or a NumPy value does, and report each operation.

A proxy is an instance of a subclass of its value's class, so that any code accepts it. But C code,
such as `math.exp`, reads such an instance without calling its methods. Where each read must be
noticed, the proxy is *opaque*: it still passes `isinstance`, but is no subclass, so C code has to
ask it for its value.
"""

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax

BINARY = (
    *("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
_OTHERS = ["neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem"]
_PROPERTIES = ("T", "mT", "real", "imag")
# Special methods that hand the value to Python, where it can no longer be followed.
_READS = (
    *("array", "bool", "complex", "float", "index", "int", "round", "trunc", "floor", "ceil"),
    *("contains", "divmod", "rdivmod", "reduce", "reduce_ex", "buffer", "dlpack"),
)
# Special methods that reveal nothing which could reach a result.
_LOOKS = ["len", "repr", "str", "format", "dlpack_device"]
_ABOUT_TYPES = {np.shape, np.ndim, np.size, np.result_type, np.iscomplexobj, np.isrealobj}
_LAYOUT = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags", "device"}


class HostOp(NamedTuple):
    """A function of Python or NumPy, and its JAX version if there is one.

    One that works `in_place` changes its first argument, which `in_jax` returns instead.
    """

    run: Callable[..., Any]
    in_jax: Callable[..., Any] | None
    in_place: bool = False


class Link(Protocol):
    """What a proxy reports to."""

    def apply(self, op: HostOp, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any: ...

    def read(self, for_good: bool = False) -> None:
        """Python has taken the value. After a read `for_good`, the proxy is not followed."""

    def for_jax(self, dtype: Any = None) -> Any: ...


_CLASSES: set[type] = set()


def is_proxy(x: Any) -> bool:
    return type(x) in _CLASSES


def is_opaque(x: Any) -> bool:
    return is_proxy(x) and type(x).__base__ is object


def link_of(x: Any) -> Any:
    return vars(x).get("_link") if is_proxy(x) else None


def plain(x: Any) -> Any:
    """The value of a proxy. Anything else is returned as it is."""
    if not is_proxy(x):
        return x
    # NumPy makes instances of a subclass by itself.
    return vars(x)["_value"] if "_value" in vars(x) else np.ndarray.view(x, np.ndarray)


def make_proxy(value: Any, link: Link, opaque: bool) -> Any | None:
    """Returns None if the value's class cannot be subclassed, as `bool` cannot."""
    base: Any = type(value)
    if opaque:
        proxy: Any = object.__new__(_class_of(base, True))
    elif base is np.ndarray:
        proxy = value.view(_class_of(base, False))
    elif base in (bool, np.bool_) or base.__module__ not in ("builtins", "numpy"):
        return None
    else:
        proxy = base.__new__(_class_of(base, False), value)
    vars(proxy).update(_value=value, _link=link)
    return proxy


def substituted(tree: Any, f: Callable[[Any], Any]) -> Any:
    """Maps the leaves of arguments, or of results, in the containers that NumPy looks into."""
    if type(tree) is dict:
        return {key: substituted(x, f) for key, x in tree.items()}
    if type(tree) is slice:
        return slice(*substituted((tree.start, tree.stop, tree.step), f))
    if isinstance(tree, tuple | list):
        items = [substituted(x, f) for x in tree]
        if all(map(operator.is_, items, tree)):
            return tree
        return getattr(type(tree), "_make", type(tree))(items)
    return f(tree)


def _apply(op: HostOp, /, *args: Any, **kwargs: Any) -> Any:
    links: list[Link | None] = []
    substituted((args, kwargs), lambda x: links.append(link_of(x)))
    if link := next(filter(None, links), None):
        return link.apply(op, args, kwargs)
    return op.run(*substituted(args, plain), **substituted(kwargs, plain))


def _method(op: HostOp) -> Callable[..., Any]:
    return lambda *args, **kwargs: _apply(op, *args, **kwargs)


def _named(name: str) -> HostOp:
    def call(x: Any, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(x, name)(*args, **kwargs)

    return HostOp(call, (lambda x: x.reshape(())) if name == "item" else call)


def _operator(f: Callable[..., Any], in_jax: Callable[..., Any], in_place: bool = False) -> Any:
    op = HostOp(f, in_jax, in_place)

    def method(x: Any, *others: Any) -> Any:
        # NumPy leaves arithmetic with a JAX array to that array.
        is_theirs = f is not operator.getitem and any(isinstance(y, jax.Array) for y in others)
        return NotImplemented if is_theirs else _apply(op, x, *others)

    return method


def _swapped(f: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, y: f(y, x)


def _forward(name: str, reads: bool, for_good: bool = False) -> Callable[..., Any]:
    def method(x: Any, *args: Any, **kwargs: Any) -> Any:
        if reads and (link := link_of(x)):
            link.read(for_good)
        return getattr(plain(x), name)(*substituted(args, plain), **kwargs)

    return method


def _attribute(x: Any, name: str) -> Any:
    """An opaque proxy's `__getattr__`. It hides `__array_interface__`, which gives the memory."""
    if name.startswith("__"):
        raise AttributeError(name)
    value = getattr(plain(x), name)
    if name not in _LAYOUT and (link := link_of(x)):
        link.read()
    return value


def _array(x: Any, *args: Any, **kwargs: Any) -> Any:
    """An opaque proxy's `__array__`."""
    x = plain(x) if _jax.only_checks_range(sys._getframe(1)) else x
    return _apply(HostOp(np.asarray, None), x, *args, **kwargs)


def _ufunc(x: Any, ufunc: Any, method: str, *args: Any, **kwargs: Any) -> Any:
    in_jax = getattr(jnp, ufunc.__name__, None)
    in_jax = in_jax if method == "__call__" else getattr(in_jax, method, None)
    return _apply(HostOp(getattr(ufunc, method), in_jax), *args, **kwargs)


def _function(x: Any, f: Any, kinds: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if f in _ABOUT_TYPES:
        return f(*substituted(args, plain), **substituted(kwargs, plain))
    module = {"numpy": jnp, "numpy.linalg": jnp.linalg, "numpy.fft": jnp.fft}.get(f.__module__)
    # To call `f` itself would come back here, for proxies in a container that we do not open.
    run = getattr(f, "_implementation", f)
    return _apply(HostOp(run, getattr(module, f.__name__, None)), *args, **kwargs)


def _for_jax(x: Any, dtype: Any = None) -> Any:
    link = link_of(x)
    return link.for_jax(dtype) if link else plain(x)


def _jax_array(x: Any) -> Any:
    frame = sys._getframe(1)
    if _jax.wants_integers(frame) and np.asarray(plain(x)).dtype.kind in "biu":
        if link := link_of(x):
            link.read()
        return plain(x)
    return _for_jax(x, _jax.dtype_wanted_by(frame))


@functools.cache
def _class_of(base: type, opaque: bool) -> type:
    """The class of the proxies for values of the class `base`."""
    methods: dict[str, Any] = {
        name: _method(_named(name))
        for name in dir(base)
        if not name.startswith("_") and callable(getattr(base, name))
    }
    for name in _PROPERTIES:
        get = operator.attrgetter(name)
        methods[name] = property(_method(HostOp(get, get)))
    for name in (*BINARY, *_OTHERS):
        f = getattr(operator, f"__{name}__")
        methods[f"__{name}__"] = _operator(f, f)
        if name in BINARY:
            methods[f"__r{name}__"] = _operator(_swapped(f), _swapped(f))
            methods[f"__i{name}__"] = _operator(getattr(operator, f"__i{name}__"), f, True)
    methods.update({f"__{n}__": _forward(f"__{n}__", n in _READS) for n in (*_READS, *_LOOKS)})
    methods.update(
        __setitem__=_method(HostOp(operator.setitem, lambda x, i, y: x.at[i].set(y), True)),
        __iter__=lambda x: map(x.__getitem__, range(len(x))),
        __copy__=_method(_named("__copy__")._replace(in_jax=jnp.copy)),
        __deepcopy__=lambda x, memo: x.__copy__(),
    )
    methods = {name: method for name, method in methods.items() if hasattr(base, name)}
    methods.update(
        # A cache may keep what is hashed, as `jit` does a static argument, for longer than a call.
        __hash__=None if base is np.ndarray else _forward("__hash__", True, for_good=True),
        __array_ufunc__=_ufunc,
        __array_function__=_function,
        __jax_array__=_jax_array,
        __class__=property(lambda _: base),
        __module__=base.__module__,
        aval=property(lambda x: jax.typeof(plain(x))),  # It tells JAX of a weak type.
    )
    if opaque:
        methods.update(__getattr__=_attribute, __array__=_array)
    elif base is not np.ndarray:
        methods.update(__new__=lambda _, *args: base(*args))
    kind = type(base.__name__, () if opaque else (base,), methods)
    _jax.register_stand_in(kind, _for_jax, plain)
    _CLASSES.add(kind)
    return kind
