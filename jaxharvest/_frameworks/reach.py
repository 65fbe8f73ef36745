"""Finds the objects that a function can reach: what it is bound to, closes over, or names."""

import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import numpy as np

from .._trees import one_level

_LEAVES = (str, bytes, int, float, type, types.ModuleType, types.NoneType, np.ndarray, jax.Array)
# Their globals and their objects' attributes are many, and hold no model of the user's.
_LIBRARIES = {"jax", "jaxlib", "jaxharvest", "flax", "keras", "numpy", *sys.stdlib_module_names}


def reachable(root: Any, also: tuple[type, ...] = (), functions: bool = False) -> Iterator[Any]:
    """Each object once. Of libraries' objects it opens only pytrees, callables and `also`."""
    seen, pending = {id(root): root}, [root]
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, _LEAVES):
            for child in _parts(node, also, functions):
                if id(child) not in seen:
                    seen[id(child)] = child
                    pending.append(child)


def _parts(node: Any, also: tuple[type, ...], functions: bool) -> Iterable[Any]:
    if isinstance(node, dict):
        return list(node.values())
    if isinstance(node, list | tuple):
        return node
    if isinstance(node, types.FunctionType | types.MethodType | functools.partial):
        return _parts_of_function(node) if functions else ()
    if dataclasses.is_dataclass(node) and not functions:
        return [getattr(node, field.name, None) for field in dataclasses.fields(node)]
    wraps = functions and callable(node) and not _is_from(type(node), {"keras"})
    if wraps or isinstance(node, (types.SimpleNamespace, *also)) or not _is_from(type(node)):
        return [*getattr(node, "__dict__", {}).values(), *one_level(node)[0]]
    return one_level(node)[0]


def _parts_of_function(f: Any) -> Iterator[Any]:
    if isinstance(f, types.MethodType):
        yield from (f.__self__, f.__func__)
    elif isinstance(f, functools.partial):
        yield from (f.func, f.args, f.keywords)
    else:
        yield from (f.__defaults__, f.__kwdefaults__)
        for cell in f.__closure__ or ():
            with contextlib.suppress(ValueError):  # It is still empty.
                yield cell.cell_contents
        if f.__globals__.get("__name__", "").partition(".")[0] not in _LIBRARIES:
            yield from (f.__globals__.get(name) for name in _names(f.__code__))


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def _is_from(kind: type, libraries: set[str] = _LIBRARIES) -> bool:
    return str(kind.__module__).partition(".")[0] in libraries
