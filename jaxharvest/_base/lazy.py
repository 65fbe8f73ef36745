"""Refuses a result whose code would run only after the transformation has ended."""

import contextlib
import dataclasses
import dis
import functools
import inspect
import io
import itertools
from collections.abc import AsyncIterator, Coroutine, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import jax

from .errors import OUR_FOLDER, UnsupportedError, caller
from .trees import partition

_MAKE_SITES = ("sow", "sow_cond", "tap.<locals>.wrapper")
_PLAIN = ("iter", "len", "range", "zip", "enumerate", "reversed", "tuple", "list", "getattr")
_LIBRARIES = ("builtins", "collections", "jax", "jaxharvest", "jaxlib", "numpy")


def check_not_lazy(result: Any, given: Any, taker: str) -> None:
    """Refuses a generator or the like that a function made, whose code runs after the call."""
    if not (found := _lazy_in(result, set())):
        return
    passed_through = set(map(id, _lazy_in(given, set())))
    for lazy in (x for x in found if id(x) not in passed_through):
        if inspect.iscoroutine(lazy):
            lazy.close()  # Or Python would warn that nothing awaited it.
        raise UnsupportedError(
            f"The function returns a lazy `{type(lazy).__name__}`, whose code would run after the "
            f"{taker} has ended, and so be left out of it. Run it inside, as in "
            f"`lambda x: list(f(x))`. (Called at {caller()}.)"
        )


def _lazy_in(tree: Any, seen: set[int]) -> list[Any]:
    """The generators and the like in a pytree, and in the records and iterables in it."""

    def is_record(x: Any) -> bool:
        kind: Any = type(x)
        is_plain = kind is SimpleNamespace or dataclasses.is_dataclass(kind) or _iterates(kind)
        return bool(is_plain) and hasattr(x, "__dict__") and jax.tree_util.all_leaves([x])

    found = []
    for x in partition(tree, lambda x: _is_lazy(x) or is_record(x))[0]:
        if id(x) not in seen:
            seen.add(id(x))
            found += [x] if _is_lazy(x) else _lazy_in(_iterated_parts(x), seen)
    return found


def _iterated_parts(x: Any) -> dict[str, Any]:
    """The attributes of a record, or those that the `__iter__` of another object names."""
    kind: Any = type(x)
    if dataclasses.is_dataclass(kind) or not (method := _iterates(kind)):
        return dict(vars(x))
    return {name: part for name, part in vars(x).items() if name in method.__code__.co_names}


def _is_lazy(x: Any) -> bool:
    """Whether iterating may run code. That of a file or of a sized iterator is not the user's."""
    kind: Any = type(x)
    if issubclass(kind, (Iterator, AsyncIterator, Coroutine)):
        return not (issubclass(kind, io.IOBase) or hasattr(kind, "__length_hint__"))
    method = _iterates(kind)
    return bool(method and _calls(method.__code__) and _sows(MethodType(method, x), {}))


def _calls(code: CodeType) -> bool:
    """Whether it calls more than Python's own functions, as `yield self.model` does not."""
    steps = [step for inner in nested_code(code) for step in dis.get_instructions(inner)]
    calls = sum(step.opname in ("CALL", "CALL_KW", "CALL_FUNCTION_EX") for step in steps)
    return calls > sum(s.opname == "LOAD_GLOBAL" and s.argval in _PLAIN for s in steps)


@functools.lru_cache(maxsize=256)
def _iterates(kind: type) -> FunctionType | None:
    """The Python function that iterates over an instance, unless it is JAX's or the like."""
    method = getattr(kind, "__iter__", None) or getattr(kind, "__aiter__", None)
    is_own = isinstance(method, FunctionType) and not _is_library(kind)
    return method if is_own else None


def _is_library(x: Any) -> bool:
    return str(getattr(x, "__module__", "")).partition(".")[0] in _LIBRARIES


def _sows(f: Any, seen: dict[Any, Any]) -> bool:
    """Whether a call of `f` leads to a site, through the variables and attributes that it names."""
    owner, f = (f.__self__, f.__func__) if isinstance(f, MethodType) else (None, f)
    if (key := (id(f), id(owner))) in seen or isinstance(f, type) or not callable(f):
        return False
    seen[key] = f, owner
    if isinstance(f, functools.partial):
        return any(_sows(x, seen) for x in (f.func, *f.args, *f.keywords.values()))
    if not isinstance(f, FunctionType):
        return _sows(inspect.getattr_static(f, "__wrapped__", None), seen) or (
            isinstance(call := type(f).__call__, FunctionType) and _sows(MethodType(call, f), seen)
        )
    if f.__code__.co_filename.startswith(OUR_FOLDER):
        if f.__code__.co_qualname in _MAKE_SITES:
            return True
        if f.__code__.co_qualname.startswith("_harvester"):  # It takes its own sites.
            return False
    return any(_sows(x, seen) for x in _named_by(f, owner))


def _named_by(f: FunctionType, owner: Any) -> list[Any]:
    codes = list(nested_code(f.__code__))
    names = {name for code in codes for name in code.co_names}
    is_searched = str(f.__globals__.get("__name__")).partition(".")[0] not in _LIBRARIES
    steps = (step for code in codes if is_searched for step in dis.get_instructions(code))
    found = [f.__globals__.get(step.argval) for step in steps if step.opname == "LOAD_GLOBAL"]
    for cell in f.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            found.append(cell.cell_contents)
    holders = [owner, *(x for x in found if isinstance(x, ModuleType))]
    for holder, name in itertools.product(holders, names):
        part = inspect.getattr_static(holder, name, None)
        is_method = isinstance(part, FunctionType) and getattr(type(holder), name, None) is part
        found.append(MethodType(part, holder) if is_method else part)
    if any(map(_calls_a_local, codes)):  # As in `for layer in self.layers: layer(x)`.
        found += [x for xs in found if isinstance(xs, list | tuple) for x in xs]
    return found


def _calls_a_local(code: CodeType) -> bool:
    pairs = itertools.pairwise(step.opname[:9] for step in dis.get_instructions(code))
    return any(set(pair) == {"PUSH_NULL", "LOAD_FAST"} for pair in pairs)


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
