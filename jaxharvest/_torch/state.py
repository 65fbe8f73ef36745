"""Finds what a call leaves in a module for the next one: in its weights, or in plain attributes.

Each call builds its own module, so a plain attribute is lost. That is harmless for a value kept to
be looked at, or for a table that the next call would build again. To tell those from state, a call
that changes an attribute is followed by a second one, whose result is dropped.
"""

import collections
import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import jax
import torch

from .. import _jax
from .arrays import RefusedError
from .huggingface import BOOKKEEPING
from .skeleton import join
from .tensors import Tensor

_PLAIN = {type(None), bool, int, float, str, frozenset}
_IGNORED = {*vars(torch.nn.Module()), *BOOKKEEPING, "forward"} - {"_parameters", "_buffers"}


def attributes_of(modules: Mapping[str, torch.nn.Module]) -> dict[str, Any]:
    """All that these modules hold now, by name, down to the elements of containers."""
    found: dict[str, Any] = {}
    seen: set[int] = set()
    for name, module in modules.items():
        for key in vars(module).keys() - _IGNORED:
            _collect(vars(module)[key], join(name, key), found, seen)
    return found


def _collect(x: Any, name: str, found: dict[str, Any], seen: set[int]) -> None:
    children: Any = ()
    if type(x) in _PLAIN or isinstance(x, torch.Tensor | set) or callable(x):
        found[name] = frozenset(x) if isinstance(x, set) else x
    elif isinstance(x, tuple):
        children = enumerate(x)
    elif id(x) not in seen:  # All layers may hold one configuration.
        seen.add(id(x))
        if isinstance(x, list | collections.deque):
            children = enumerate(x)
        elif isinstance(x, dict):
            children = x.items()
        else:  # Modules are among the callables. Other objects are opened one level deep.
            own = getattr(x, "__dict__", {}).items()
            children = [(k, y) for k, y in own if type(y) in _PLAIN or isinstance(y, torch.Tensor)]
            found[name] = x
    for key, child in children:
        _collect(child, join(name, key), found, seen)


def updated_weights(
    weights: Mapping[str, Tensor], before: Mapping[str, Any], after: Mapping[str, Any]
) -> dict[str, Tensor]:
    """The weights that a call wrote to, or that it read and then replaced."""
    changed = {name: x for name, x in weights.items() if x.cell.writes}
    for name, old in weights.items():
        new = after.get(name) if before.get(name) is old and old.cell.was_read else None
        if isinstance(new, Tensor) and new is not old and new.jax() is not old.jax():
            changed[name] = new
    return changed


def changed_attributes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    def is_same(a: Any, b: Any) -> bool:
        return a is b or (type(a) is type(b) and type(a) in _PLAIN and a == b)

    missing = object()
    names = sorted(before.keys() | after.keys())
    return [n for n in names if not is_same(before.get(n, missing), after.get(n, missing))]


def check_attributes(
    names: list[str],
    modules: Mapping[str, torch.nn.Module],
    repeats: Callable[[], bool],
    updates_weights: bool,
) -> None:
    """Refuses changes to these attributes that the next call would depend on.

    Args:
        repeats: Calls the module again, and returns whether it ran the same operations.
    """
    first = attributes_of(modules)
    kept = {name: x for name in names if isinstance(x := first.get(name), Tensor)}
    for x in kept.values():
        x.cell.was_read = False
    writes = {name: x.cell.root.writes for name, x in kept.items()}
    verdicts: list[bool] = []
    with contextlib.suppress(Exception):  # If the second call fails, it is unlike the first.
        if _jax.staging_trace() is None:
            verdicts.append(repeats())
        else:  # Its operations must not join the program.
            jax.eval_shape(lambda: verdicts.append(repeats()))
    read = [name for name, x in kept.items() if x.cell.was_read]
    roots = {name: kept[name].cell.root for name in read}
    state = [name for name, root in roots.items() if root.varies or root.writes != writes[name]]
    again = changed_attributes(first, attributes_of(modules))
    state += [n for n in again if n in read or (n in names and type(first.get(n)) is int)]
    is_table = bool(verdicts and read) and not updates_weights
    if state or not (any(verdicts) or is_table):
        raise RefusedError(
            f"it keeps state in the plain attribute {(state or names)[0]!r}, which the next call "
            "would read, and that would be lost. Make it a buffer that has a first value, and use "
            "`from_torch(module, updates=True)`. Or pass it in, and return it."
        )
