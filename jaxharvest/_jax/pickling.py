"""Pickles jaxprs, which JAX does not, for a process with the same libraries.

Primitives, effects and other objects that are compared by identity are pickled as the name of a
module's global. Tracebacks are dropped.
"""

import importlib
import io
import pickle
import sys
import types
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax.extend.core import Effect, Primitive


def dumps(value: Any) -> bytes:
    """Needs cloudpickle, since custom rules and callbacks are closures."""
    names = _global_names()

    class Pickler(importlib.import_module("cloudpickle").Pickler):  # type: ignore[misc]
        def reducer_override(self, x: Any) -> Any:
            if id(x) in names:
                return _global, names[id(x)]
            if isinstance(x, Primitive):
                raise pickle.PicklingError(f"No module has the primitive `{x.name}` as a global.")
            if type(x).__name__ == "Traceback":
                return type(None), ()
            if type(x).__name__ == "TypedNdArray":  # Its own `__reduce__` loses its type.
                return type(x), (np.asarray(x), x.aval)
            if isinstance(x, core.Trace):  # A rule that is not traced yet asks its trace only this.
                return types.SimpleNamespace, (), {"requires_low": x.requires_low}
            if isinstance(x, core.JaxprEqnContext):
                slots = (
                    name for name in type(x).__slots__ if name != "__weakref__" and hasattr(x, name)
                )
                return _with_slots, (type(x), {name: getattr(x, name) for name in slots})
            return super().reducer_override(x)

    Pickler(file := io.BytesIO()).dump(value)
    return pickle.dumps((jax.__version__, file.getvalue()))


def loads(data: bytes) -> Any:
    version, data = pickle.loads(data)
    if version != jax.__version__:
        raise pickle.UnpicklingError(
            f"A program that JAX {version} traced cannot run on JAX {jax.__version__}. Trace it "
            "again, or use `jax.export`."
        )
    return pickle.loads(data)


def _global_names() -> dict[int, tuple[str, str]]:
    """Where to find each library's primitives and effects, and all of JAX's and our objects."""
    names: dict[int, tuple[str, str]] = {}
    for path, module in list(sys.modules.items()):
        is_ours = path.startswith(("jax._src.", f"{__name__.partition('.')[0]}."))
        for name, x in list(getattr(module, "__dict__", {}).items()):
            kind = type(x)
            is_object = kind is object or not (
                kind.__module__ == "builtins" or issubclass(kind, type)
            )
            if is_ours and is_object and not name.startswith("__"):
                names[id(x)] = path, name
            elif issubclass(kind, Primitive | Effect):
                names.setdefault(id(x), (path, name))
    return names


def _global(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _with_slots(kind: type, slots: dict[str, Any]) -> Any:
    made: Any = object.__new__(kind)
    for name, value in slots.items():
        object.__setattr__(made, name, value)
    return made
