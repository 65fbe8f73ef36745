"""Inspects the Python objects that a function takes and returns, and the errors that it raises."""

import collections
import dis
import re
from collections.abc import Iterator
from types import TracebackType
from typing import Any

import jax
from jax.experimental import checkify

from .._frameworks import attributes
from .._host import is_proxy

_SPEAKS_OF_NAN = re.compile(r"\bnans?\b|finite\b|diverge|FloatingPointError", re.IGNORECASE)


def leaves(tree: Any, name: str, seen: set[int] | None = None) -> Iterator[tuple[str, Any]]:
    """Each leaf with its path, also in the attributes of objects that are no pytrees."""
    seen = set() if seen is None else seen
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = name + jax.tree_util.keystr(keys)
        yield path, leaf
        if isinstance(leaf, collections.deque) and id(leaf) not in seen:
            seen.add(id(leaf))
            yield from leaves(list(leaf), path, seen)
        if id(leaf) not in seen and not is_proxy(leaf) and (own := attributes(leaf)):
            seen.add(id(leaf))
            for attribute, value in own.items():
                yield from leaves(value, f"{path}.{attribute}", seen)


def traceback_entries(error: BaseException) -> list[TracebackType]:
    """Outermost first."""
    entries, entry = [], error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    return entries


def is_deliberate(error: BaseException) -> bool:
    """Whether it comes from a `raise` or an `assert`, and not from a call that went wrong."""
    last = traceback_entries(error)[-1]
    is_raised = last.tb_frame.f_code.co_code[last.tb_lasti] == dis.opmap["RAISE_VARARGS"]
    return is_raised or isinstance(error, checkify.JaxRuntimeError)


def is_about_nan(error: Exception) -> bool:
    """Whether its message says so, or the function that raised it tests for one."""
    tests = {"isnan", "isfinite"}.intersection(
        traceback_entries(error)[-1].tb_frame.f_code.co_names
    )
    return bool(_SPEAKS_OF_NAN.search(repr(error)) or (tests and is_deliberate(error)))


def summary(error: Exception) -> str:
    """Its type and message in one line, without the traceback that JAX or a library may add."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    raised = (line for line in reversed(lines) if line.partition(": ")[0].endswith("Error"))
    gist = next(raised, None) or f"{type(error).__name__}: {lines[0] if lines else ''}"
    head, _, message = gist.partition(": ")
    return f"{head.rpartition('.')[2]}: {message}".rstrip(": ")[:200]
