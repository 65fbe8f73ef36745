"""Takes the arrays out of arguments and results, and leaves the rest of them as it is."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np
from jax.extend.core import valid_jaxtype

Builder = Callable[[Iterator[Any]], Any]
T = TypeVar("T")
_PLAIN = {type(None), bool, int, float, str}


@dataclass_transform(frozen_default=True, eq_default=False)
def pytree(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is a pytree. It holds arrays, so it compares by identity."""
    return jax.tree_util.register_dataclass(dataclasses.dataclass(cls, frozen=True, eq=False))


def is_numpy_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.ndim > 0 and valid_jaxtype(x)


def is_jax_array(x: Any) -> bool:
    return isinstance(x, jax.Array)


def partition(
    tree: Any, wanted: Callable[[Any], bool], opaque: Callable[[Any], bool] = lambda _: False
) -> tuple[list[Any], Callable[[Iterable[Any]], Any]]:
    """Returns the wanted leaves, and a function that puts others in their place.

    Unlike `jax.tree.unflatten`, that keeps the order of dicts, and gives back the very same object
    for a node that is `opaque` or holds nothing wanted.
    """
    found: list[Any] = []
    root, kept = _builder(tree, wanted, opaque, found), None if found else tree
    return found, lambda others: root(iter(others)) if root else kept


def _builder(
    node: Any, wanted: Callable[[Any], bool], opaque: Callable[[Any], bool], found: list[Any]
) -> Builder | None:
    """This is no closure, since a recursive one would keep arrays until a garbage collection."""
    if wanted(node):
        found.append(node)
        return next
    if type(node) in _PLAIN or opaque(node):
        return None
    children, build = one_level(node)
    builders = [_builder(child, wanted, opaque, found) for child in children]
    if not any(builders):
        return None
    parts = [(b, None if b else child) for b, child in zip(builders, children, strict=True)]
    return lambda leaves: build([b(leaves) if b else child for b, child in parts])


def one_level(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    """The children of a node, and a function that builds the same node from other children."""
    if type(node) is dict:
        keys = list(node)
        return list(node.values()), lambda values: dict(zip(keys, values, strict=True))
    if type(node) in (tuple, list):
        return list(node), type(node)
    if jax.tree_util.is_tree_node(type(node)):  # JAX warns of a leaf such as `dict.values()`.
        children, tree = jax.tree.flatten(node, lambda x: x is not node)
        return children, functools.partial(jax.tree.unflatten, tree)
    return list(node) if isinstance(node, list) else [], type(node)  # Keras subclasses `list`.


def pairs_of_containers(copy: Any, original: Any) -> Iterator[tuple[Any, Any]]:
    """The dicts and lists that `partition` has rebuilt, each with its original."""
    if copy is not original and isinstance(copy, dict | list | tuple):
        yield copy, original
        for pair in zip(one_level(copy)[0], one_level(original)[0], strict=True):
            yield from pairs_of_containers(*pair)
