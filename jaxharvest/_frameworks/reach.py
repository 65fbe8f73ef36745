"""Finds the objects that a function can reach: what it is bound to, closes over, or names."""

import collections
import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._base import is_installed, nested_code, one_level

_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.NoneType, np.ndarray, jax.Array)
# Their globals and their objects' attributes are many, and hold no model of the user's.
_LIBRARIES = {"jax", "jaxlib", "jaxharvest", "flax", "keras", "numpy", *sys.stdlib_module_names}


def reachable(
    root: Any,
    also: tuple[type, ...] = (),
    functions: bool = False,
    seen: dict[int, Any] | None = None,
) -> Iterator[Any]:
    """Yields `root` and each object that it holds, but for those that are `seen`.

    It looks inside a library's object only if that is a pytree, or an instance of `also`. With
    `functions`, it also goes through closures, globals and the attributes of callables.
    """
    seen, pending = {} if seen is None else seen, [root]
    while pending:
        if id(node := pending.pop()) not in seen:
            seen[id(node)] = node
            yield node
            pending += () if isinstance(node, _LEAVES) else _parts(node, also, functions)


def callees(root: Any, libraries: bool = False) -> Iterator[types.FunctionType]:
    """The user's functions that `root` may call, through classes and modules too.

    With `libraries`, also those of others than JAX, NumPy and the like. Of their classes and
    modules, it takes the attributes that a function on the way names.
    """

    def is_searched(node: Any) -> bool:
        return _module_of(node).partition(".")[0] not in _LIBRARIES if libraries else is_users(node)

    pending, seen = [root], dict[int, Any]()
    names, unnamed = {"__call__", "__init__"}, collections.defaultdict[str, list[Any]](list)
    while pending:
        for node in reachable(pending.pop(), functions=True, seen=seen):
            if isinstance(node, types.FunctionType):
                if is_searched(node):
                    yield node
                    names.update(own := _names(node.__code__))
                    pending += (x for name in own for x in unnamed.pop(name, ()))
            elif isinstance(node, type | types.ModuleType):
                if is_searched(node):
                    is_own = is_users(node)
                    for name, x in list(vars(node).items()):
                        is_taken = name in names or (is_own and callable(x))
                        (pending if is_taken else unnamed[name]).append(x)
                    pending += node.__bases__ if isinstance(node, type) else ()
            elif isinstance(node, staticmethod | classmethod | property):
                pending.append(node.fget if isinstance(node, property) else node.__func__)
            elif id(type(node)) not in seen:
                pending.append(type(node))


def is_users(node: types.FunctionType | type | types.ModuleType) -> bool:
    file = getattr(sys.modules.get(module := _module_of(node)), "__file__", None) or ""
    return module.partition(".")[0] not in _LIBRARIES and not is_installed(file)


def _module_of(node: types.FunctionType | type | types.ModuleType) -> str:
    if isinstance(node, types.FunctionType):
        return str(node.__globals__.get("__name__", ""))
    return str(node.__module__ if isinstance(node, type) else node.__name__)


@functools.lru_cache(maxsize=4096)
def _names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(name for inner in nested_code(code) for name in inner.co_names)


def attributes(node: Any) -> dict[str, Any] | None:
    """The `__dict__` of an instance of a user's own class, or None."""
    is_own = type(node).__module__ == "types" or not _is_from(type(node))  # Such as a namespace.
    found = None if isinstance(node, _LEAVES) or not is_own else getattr(node, "__dict__", None)
    return found if isinstance(found, dict) else None


def _parts(node: Any, also: tuple[type, ...], functions: bool) -> Iterable[Any]:
    if isinstance(node, dict):
        return list(node.values())
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, collections.deque):
        return list(node)
    if isinstance(node, types.FunctionType | types.MethodType | functools.partial):
        return _parts_of_function(node, functions)
    if isinstance(node, types.BuiltinMethodType):  # Such as `log.append`.
        return [node.__self__]
    wraps = functions and callable(node) and not _is_from(type(node), {"keras"})
    own = getattr(node, "__dict__", {}) if wraps or isinstance(node, also) else attributes(node)
    parts = list((own or {}).values())
    with contextlib.suppress(Exception):  # It may be a stray object, which cannot be flattened.
        parts += one_level(node)[0]
    return parts


def _parts_of_function(f: Any, closures: bool) -> Iterator[Any]:
    if isinstance(f, types.MethodType):
        yield from (f.__self__, f.__func__)
    elif isinstance(f, functools.partial):
        yield from (f.func, f.args, f.keywords)
    elif closures:
        yield from (f.__defaults__, f.__kwdefaults__)
        yield from variables(f).values()


def variables(f: types.FunctionType) -> dict[str, Any]:
    """What a function closes over, and the globals that it names, unless it is a library's."""
    names = () if _module_of(f).partition(".")[0] in _LIBRARIES else _names(f.__code__)
    found = {name: f.__globals__[name] for name in names if name in f.__globals__}
    for name, cell in zip(f.__code__.co_freevars, f.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # It is still empty.
            found[name] = cell.cell_contents
    return found


def _is_from(kind: type, libraries: set[str] = _LIBRARIES) -> bool:
    return str(kind.__module__).partition(".")[0] in libraries
