"""Calls a submodule so that a plant at its arguments or results does what a PyTorch hook would.

A hook puts a new tensor in the place of one use of the old. So each tensor that enters or leaves
is replaced by a *fork*: a view of all of it, whose values are a variable of their own.
"""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

from .. import _jax
from .._base import partition
from .._frameworks import LayerCall, Member, alias_of, call_member, input_of, running_layer
from .tensors import Tensor, forked


def call_with_sites(member: Member, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls `forward` as a layer, whose arguments `tap` sees as arrays and may swap for copies."""

    def layer(*arrays: Any, **keywords: Any) -> Any:
        if (call := running_layer()) is None:
            return forward(*args, **kwargs)
        if _jax.scopes_only.value:
            return _with_results(call, forward(*args, **kwargs))
        forks = _ArgumentForks(call, input_of(forward, arrays, keywords))
        own = [forks.of(x, arrays[i], i) for i, x in enumerate(args)]
        named = {key: forks.of(x, keywords[key], key) for key, x in kwargs.items()}
        out = _with_results(call, forward(*own, **named))
        _replaced(forks.original, [own, named])  # The caller's lists and dicts.
        return out

    return call_member(member, layer, _arrays(args), _arrays(kwargs), forward)


class _ArgumentForks:
    """Forks the tensors in one call's arguments. `first` is the array of its `:in`."""

    def __init__(self, call: LayerCall, first: Any) -> None:
        self._call, self._first = call, first
        self._forks: dict[tuple[int, int], tuple[Tensor, set[Hashable]]] = {}
        self._originals: dict[int, Tensor] = {}

    def of(self, x: Any, arrays: Any, place: int | str) -> Any:
        """The argument `x`, with the values that `tap` gave for `_arrays(x)`."""
        if isinstance(x, Tensor):
            return self._fork(x, arrays, place)
        if arrays is x or _is_object(x):
            return x
        return _with_children(x, lambda key, child: self.of(child, arrays[key], place))

    def _fork(self, x: Tensor, array: Any, place: int | str) -> Tensor:
        x = self.original(x)  # One list may be passed twice.
        if (key := (id(x), id(array))) not in self._forks:  # Attention asks `query is key`.
            places: set[Hashable] = set()
            fork = forked(x, alias_of(array), functools.partial(self._call.tied.update, places))
            self._forks[key], self._originals[id(fork)] = (fork, places), x
        fork, places = self._forks[key]
        places.update([place, "in"] if array is self._first else [place])
        return fork

    def original(self, x: Tensor) -> Tensor:
        return self._originals.get(id(x), x)


def _with_results(call: LayerCall, out: Any) -> Any:
    arrays: list[Any] = []

    def fork(x: Tensor) -> Tensor:
        tie = functools.partial(call.tied_results.add, len(arrays))
        arrays.append(alias_of(x.jax()))
        return forked(x, arrays[-1], tie)

    out = _replaced(fork, out, records=True)
    call.note_results(arrays, in_order=True)
    return out


def _is_object(x: Any) -> bool:
    """A layer updates a cache in place, so it must get the very same one."""
    return not isinstance(x, tuple | list | Mapping)


def _arrays(tree: Any) -> Any:
    tensors, rebuild = partition(tree, lambda x: isinstance(x, Tensor), _is_object)
    return rebuild(x.jax() for x in tensors)


def _replaced(f: Callable[[Tensor], Tensor], x: Any, records: bool = False) -> Any:
    """Applies `f` to each tensor, in Python's order. With `records`, also in dataclasses."""
    if isinstance(x, Tensor):
        return f(x)
    if not _is_object(x):
        return _with_children(x, lambda _, child: _replaced(f, child, records))
    if records and dataclasses.is_dataclass(type(x)):
        for field in dataclasses.fields(x):
            with contextlib.suppress(AttributeError):  # A field need not be set.
                object.__setattr__(x, field.name, _replaced(f, getattr(x, field.name), records))
    return x


def _with_children(node: Any, f: Callable[[Any, Any], Any]) -> Any:
    """Puts `f(key, child)` for each child. A list or dict is changed, since others may hold it."""
    if isinstance(node, tuple):
        new, kind = [f(i, child) for i, child in enumerate(node)], type(node)
        if all(map(operator.is_, new, node)):
            return node
        return tuple.__new__(kind, new) if hasattr(kind, "_fields") else kind(new)
    if isinstance(node, list | MutableMapping):
        for key, child in list(enumerate(node) if isinstance(node, list) else node.items()):
            if (own := f(key, child)) is not child:
                node[key] = own
    return node
