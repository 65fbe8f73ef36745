"""Flax NNX. Its modules and variables are mutable, but only in the trace that made them."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import jax
from flax import nnx

from .._base import is_jax_array, partition
from .loans import refusal
from .registry import Framework, Terms, Update
from .scoping import Member, methods_of, original_class, scoped_class

_STATE = "_pytree__state"
_lending = threading.Lock()


class _NNX(Framework):
    holders = (nnx.Pytree, nnx.Variable)
    errors = (flax.errors.TraceContextError,)
    cure = (
        "Pass an NNX model as an argument, and use NNX's own transformations in the place of "
        "JAX's: `nnx.jit(jh.reap(jh.tap(lambda model, x: model(x))))(model, x)`. Or pass in the "
        "state from `nnx.split`, call `nnx.merge(graph, state, copy=True)` inside, and return "
        "`nnx.state(model)` for `nnx.update`."
    )

    @contextlib.contextmanager
    def borrow(self, terms: Terms) -> Iterator[None]:
        holders, outside, updates, watch = terms
        # What belongs to an outer trace, or is lent to another thread, stays read-only.
        with _lending:
            owned = [node for node in holders if _stamped(node)._trace_state.jax_trace == outside]
            stamps = [(_stamped(node), _stamped(node)._trace_state) for node in owned]
            before = [_contents(node) for node in owned]
            for stamped, stamp in stamps:
                object.__setattr__(stamped, "_trace_state", type(stamp)())
        watch(tuple(value for contents in before for value in contents.values()))
        try:
            yield
            for node, old in zip(owned, before, strict=True):
                new = _contents(node)
                changed = {k: v for k, v in new.items() if k not in old or old[k] is not v}
                changed.pop(_STATE, None)
                if changed or len(new) != len(old):
                    gone = old.keys() - new.keys()
                    swap = functools.partial(_swap, node) if "_raw_value" in changed else None
                    same = {k: old[k] for k in changed} if new.keys() == old.keys() else None
                    apply = functools.partial(_change, node, gone)
                    updates.append(Update(apply, changed, swap, same))
        finally:
            for node, old in zip(owned, before, strict=True):
                _change(node, _contents(node).keys() - old.keys(), old)
            for stamped, stamp in stamps:
                object.__setattr__(stamped, "_trace_state", stamp)

    @contextlib.contextmanager
    def sharing_updates(self, original: Any, copy: Any) -> Iterator[None]:
        originals, copies = _variables(original), _variables(copy)
        before = [variable.get_raw_value() for variable in copies]
        yield
        if list(map(id, _variables(copy))) != list(map(id, copies)):
            raise refusal("a module in `argnums` gains or loses variables", self.cure)
        for variable, own, old in zip(originals, copies, before, strict=True):
            if own.get_raw_value() is not old:
                variable.set_raw_value(own.get_raw_value())

    def check_returned(self, args: Any) -> Callable[[Any], None]:
        before = [(variable, variable.get_raw_value()) for variable in _variables(args)]

        def check(result: Any) -> None:
            new = [v.get_raw_value() for v, old in before if v.get_raw_value() is not old]
            lost = set(map(id, jax.tree.leaves(new)))
            if lost and lost - set(map(id, partition(result, is_jax_array)[0])):
                raise refusal("JAX's transformations pass a copy of an NNX model", self.cure)

        return check

    def add_scopes(self, model: Any) -> Any:
        if not any(map(_is_module, jax.tree.leaves([model], _is_module))):
            return model
        copy = nnx.clone(model, graph=True)
        graphs = (list(nnx.iter_graph(root, graph=True)) for root in (model, copy))
        for (_, original), (path, node) in zip(*graphs, strict=True):
            if isinstance(node, dict | nnx.Pytree):  # A clone's keys are sorted.
                old, new = (x if isinstance(x, dict) else vars(x) for x in (original, node))
                new.update((key, new.pop(key)) for key in list(old) if key in new)
            if _is_layer(node):
                member = Member(original_class(model), "/".join(map(str, path)))
                pytree = node._pytree__is_pytree  # A subclass does not inherit it.
                kind = scoped_class(original_class(node), member, nnx.Module, None, pytree=pytree)
                object.__setattr__(node, "__class__", kind)
        return copy

    def members(self, model: Any) -> Iterator[tuple[str, Any]]:
        if any(map(_is_module, jax.tree.leaves([model], _is_module))):
            for path, node in nnx.iter_graph(model, graph=True):
                if _is_layer(node) and methods_of(original_class(node), nnx.Module):
                    yield "/".join(map(str, path)), node


def _is_module(node: Any) -> bool:
    return isinstance(node, nnx.Module)


def _is_layer(node: Any) -> bool:
    return _is_module(node) and not isinstance(node, nnx.List | nnx.Dict)


def _is_variable(node: Any) -> bool:
    return issubclass(type(node), nnx.Variable)


def _variables(tree: Any) -> list[Any]:
    """The variables of the modules in a pytree. A bare `nnx.State` is passed by value."""
    modules, _ = partition(tree, _is_module)
    return list(filter(_is_variable, jax.tree.leaves(modules, _is_variable)))


def _stamped(node: Any) -> Any:
    """The object whose `_trace_state` says which trace a node belongs to."""
    return node if _is_variable(node) else vars(node)[_STATE]


def _contents(node: Any) -> dict[str, Any]:
    if _is_variable(node):
        return {**node._var_metadata, "_raw_value": node._raw_value}
    return dict(vars(node))


def _swap(variable: Any, value: Any) -> Any:
    old = variable._raw_value
    object.__setattr__(variable, "_raw_value", value)
    return old


def _change(node: Any, gone: Any, changed: dict[str, Any]) -> None:
    contents = node._var_metadata if _is_variable(node) else vars(node)
    for name in gone:
        del contents[name]
    contents.update(changed)
    if _is_variable(node) and "_raw_value" in contents:
        object.__setattr__(node, "_raw_value", contents.pop("_raw_value"))


ADAPTER = _NNX()
