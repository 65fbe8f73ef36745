"""Keeps what traced code writes to dicts, lists and attributes, such as a cache.

Such a write would leave a tracer behind. So it is undone when the trace ends, and made again with
the real value when the traced call has run.
"""

import contextlib
import contextvars
import dataclasses
import functools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import jax

from .. import _jax
from .._base import partition
from .._host import is_proxy
from .reach import attributes, callees, reachable, variables
from .registry import Update


@dataclasses.dataclass(frozen=True, eq=False)
class _Kept:
    """Hides a container from pytree functions, so that it is not copied."""

    node: Any


_ABSENT = _Kept(None)
_active: contextvars.ContextVar["Containers | None"] = contextvars.ContextVar("containers")


class Containers:
    """Finds the writes to some containers, and turns them into updates.

    Attributes:
        restored: The ids of the containers whose writes were undone.
    """

    def __init__(self) -> None:
        # By id: the container, its earlier contents, and the original if it is a copy.
        self._watched: dict[int, tuple[Any, Any, Any]] = {}
        self._seen: dict[int, Any] = {}
        self.restored: set[int] = set()

    def watch(self, node: Any, original: Any = None) -> None:
        """Watches `node` and all that it holds, or `node` alone if it is a copy of `original`."""
        for x in reachable(node, seen=self._seen) if original is None else [node]:
            container = x if isinstance(x, dict | list | deque) else attributes(x)
            if container is not None and id(container) not in self._watched:
                self._watched[id(container)] = container, _contents(container), original

    def watch_closures(self, root: Any) -> None:
        """Watches the variables of the user's functions that `root` may call, and all they hold."""
        for f in callees(root):
            self.watch([*variables(f).values(), f.__defaults__, f.__kwdefaults__])
            for node in (f.__globals__, *(f.__closure__ or ())):
                if id(node) not in self._watched:
                    self._watched[id(node)] = node, _contents(node), None

    @contextlib.contextmanager
    def collecting(self, updates: list[Update]) -> Iterator[None]:
        """At its end, each write to a copy, and each write of a tracer, is added to `updates`."""
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)
            for node, before, original in self._watched.values():
                for key, old, new in _changes(node, before):
                    updates += self._update(node, original, key, old, self._as_originals(new))
            self._watched.clear()
            self._seen.clear()

    def _update(self, node: Any, original: Any, key: Any, old: Any, new: Any) -> list[Update]:
        if original is not None:
            return [Update(functools.partial(_apply, original, key), new)]
        tracers, _ = partition(new, lambda x: isinstance(x, jax.core.Tracer) or is_proxy(x))
        if not tracers or not all(map(_jax.is_alive, tracers)):
            return []
        _write(node, key, old)
        self.restored.add(id(node))
        return [Update(functools.partial(_apply, node, key), new, old=old)]

    def _as_originals(self, value: Any) -> Any:
        def original(node: Any) -> Any:
            return self._watched.get(id(node), (None,) * 3)[2]

        stand_ins, rebuild = partition(value, lambda node: original(node) is not None)
        return rebuild(_Kept(original(node)) for node in stand_ins)


def _contents(node: Any) -> Any:
    if isinstance(node, types.CellType):
        return {} if node == types.CellType() else {"cell_contents": node.cell_contents}
    return dict(node) if isinstance(node, dict) else list(node)


def _changes(node: Any, before: Any) -> list[tuple[Any, Any, Any]]:
    if isinstance(node, list | deque):
        same = list(map(id, node)) == list(map(id, before))
        return [] if same else [(slice(None), before, list(node))]
    now = _contents(node)
    pairs = ((k, before.get(k, _ABSENT), now.get(k, _ABSENT)) for k in {**before, **now})
    return [(key, old, new) for key, old, new in pairs if old is not new]


def _apply(node: Any, key: Any, value: Any) -> None:
    if outer := _active.get(None):  # The value may hold tracers of an outer traced call.
        outer.watch(node)
    kept, rebuild = partition(value, lambda x: isinstance(x, _Kept) and x is not _ABSENT)
    _write(node, key, rebuild(x.node for x in kept))


def _write(node: Any, key: Any, value: Any) -> None:
    if isinstance(node, types.CellType):
        delattr(node, key) if value is _ABSENT else setattr(node, key, value)
    elif value is _ABSENT:
        del node[key]
    elif isinstance(node, deque):
        node.clear()
        node.extend(value)
    else:
        node[key] = value
