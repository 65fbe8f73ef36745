"""Takes the arrays out of arguments and results, and leaves the rest of them as it is."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import valid_jaxtype

Builder = Callable[[Iterator[Any]], Any]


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

    def builder(node: Any) -> Builder | None:
        if wanted(node):
            found.append(node)
            return next
        if opaque(node):
            return None
        children, build = _one_level(node)
        builders = [builder(child) for child in children]
        if not any(builders):
            return None
        parts = [(b, None if b else child) for b, child in zip(builders, children, strict=True)]
        return lambda leaves: build([b(leaves) if b else child for b, child in parts])

    root, kept = builder(tree), None if found else tree
    found, leaves = [], found  # `builder` refers to itself, and must not keep tracers alive.
    return leaves, lambda others: root(iter(others)) if root else kept


def _one_level(node: Any) -> tuple[list[Any], Callable[[list[Any]], Any]]:
    if type(node) is dict:
        keys = list(node)
        return list(node.values()), lambda values: dict(zip(keys, values, strict=True))
    children, tree = jax.tree.flatten(node, lambda x: x is not node)
    is_leaf = bool(children) and children[0] is node
    return [] if is_leaf else children, functools.partial(jax.tree.unflatten, tree)
