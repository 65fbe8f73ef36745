"""Finds the objects that a function can reach: what it is bound to, closes over, or names."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._base import is_installed, one_level
from .._host import nested_code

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


def users_code(root: Any) -> Iterator[types.CodeType]:
    """The code of the user's own functions that can be reached, through classes and modules too."""
    pending, seen = [root], dict[int, Any]()
    while pending:
        for node in reachable(pending.pop(), functions=True, seen=seen):
            if isinstance(node, types.FunctionType):
                if _is_users(node.__globals__.get("__name__", "")):
                    yield node.__code__
            elif isinstance(node, type | types.ModuleType):
                if _is_users(str(node.__module__ if isinstance(node, type) else node.__name__)):
                    pending += filter(callable, vars(node).values())
                    pending += node.__bases__ if isinstance(node, type) else ()
            elif id(type(node)) not in seen:
                pending.append(type(node))


def _is_users(module: str) -> bool:
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    return module.partition(".")[0] not in _LIBRARIES and not is_installed(file)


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
    if isinstance(node, types.FunctionType | types.MethodType | functools.partial):
        return _parts_of_function(node, functions)
    wraps = functions and callable(node) and not _is_from(type(node), {"keras"})
    own = getattr(node, "__dict__", {}) if wraps or isinstance(node, also) else attributes(node)
    return [*(own or {}).values(), *one_level(node)[0]]


def _parts_of_function(f: Any, closures: bool) -> Iterator[Any]:
    if isinstance(f, types.MethodType):
        yield from (f.__self__, f.__func__)
    elif isinstance(f, functools.partial):
        yield from (f.func, f.args, f.keywords)
    elif closures:
        yield from (f.__defaults__, f.__kwdefaults__)
        for cell in f.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                yield cell.cell_contents
        if f.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            names = (name for code in nested_code(f.__code__) for name in code.co_names)
            yield from map(f.__globals__.get, names)


def _is_from(kind: type, libraries: set[str] = _LIBRARIES) -> bool:
    return str(kind.__module__).partition(".")[0] in libraries
