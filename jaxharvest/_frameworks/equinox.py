"""Equinox. Its modules are immutable pytrees, so they need only scopes with their paths."""

from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax

from .._jax import Monkeypatch
from .layers import as_layer
from .registry import Framework, Wrapper
from .scoping import Member, methods_of, original_class, scoped_class


class _Equinox(Framework):
    def patches(self, rehearsed: Wrapper) -> list[Monkeypatch]:
        """Without `add_scopes`, the scopes that Equinox's own layers open are layers too."""
        kinds = (kind for kind in vars(eqx.nn).values() if isinstance(kind, type))
        methods = {vars(kind).get("__call__") for kind in kinds}
        return [as_layer(m, "func") for m in methods if _without_class_scope(m) is not m]

    def add_scopes(self, model: Any) -> Any:
        done: dict[int, Any] = {}  # By identity, so that what is shared stays so.

        def visit(node: Any, path: tuple[Any, ...]) -> Any:
            if id(node) not in done:
                done[id(node)] = node, rebuilt(node, path)
            return done[id(node)][1]

        def rebuilt(node: Any, path: tuple[Any, ...]) -> Any:
            pairs, tree = jax.tree.flatten_with_path(node, lambda x: x is not node and _is_layer(x))
            leaves = [visit(x, (*path, *keys)) if keys and _is_layer(x) else x for keys, x in pairs]
            if not _is_layer(node):
                return jax.tree.unflatten(tree, leaves) if any(map(_is_layer, leaves)) else node
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            copy = jax.tree.unflatten(tree, leaves)
            member = Member(original_class(model), name)
            kind = scoped_class(original_class(node), member, eqx.Module, _without_class_scope)
            object.__setattr__(copy, "__class__", kind)
            return copy

        holds_layers = any(map(_is_layer, jax.tree.leaves([model], _is_layer)))
        return visit(model, ()) if holds_layers else model

    def members(self, model: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[str, Any]]:
        for keys, x in jax.tree.leaves_with_path(model, lambda x: x is not model and _is_layer(x)):
            if keys and _is_layer(x):
                if methods_of(original_class(x), eqx.Module):
                    yield jax.tree_util.keystr((*path, *keys), simple=True, separator="/"), x
                yield from self.members(x, (*path, *keys))


def _is_layer(node: Any) -> bool:
    """Whether it is a module, and not one of Equinox's transformations or bound methods."""
    is_machinery = type(node).__module__.startswith(("equinox._", "equinox.internal"))
    return isinstance(node, eqx.Module) and not is_machinery


def _without_class_scope(method: Any) -> Any:
    """An `eqx.nn` method without its own scope, which would put `eqx.nn.MLP` before `layers/0`."""
    inner = getattr(method, "__wrapped__", None)
    is_scoped = inner and getattr(method, "__globals__", {}).get("__name__", "").startswith("jax.")
    return inner if is_scoped and inner.__module__.startswith("equinox.nn.") else method


ADAPTER = _Equinox()
