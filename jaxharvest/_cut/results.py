"""What a function returns besides JAX arrays, which `resume` has to return on each call."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from .._base import is_jax_array, one_level, partition


@dataclasses.dataclass(frozen=True)
class Results:
    """All that a function returns but its arrays. It is part of the structure of `resume`."""

    key: Hashable
    build: Callable[[Sequence[Any]], Any] = dataclasses.field(compare=False)
    kept: Sequence[Any] = dataclasses.field(compare=False)

    @classmethod
    def of(cls, out: Any, opaque: Callable[[Any], bool]) -> tuple[list[Any], "Results"]:
        """`opaque` nodes are models, which come back as the very same objects."""
        out = _copied(out, opaque)
        arrays, build = partition(out, is_jax_array, opaque)
        numbers = {id(x): i for i, x in enumerate(arrays)}
        leaves, tree = jax.tree.flatten(out, opaque)
        keys = (numbers[id(x)] if id(x) in numbers else _key(x) for x in leaves)
        return arrays, cls((tree, *keys), build, list(filter(opaque, leaves)))

    def rebuild(self, arrays: Sequence[Any]) -> Any:
        kept = set(map(id, self.kept))
        return _copied(self.build(arrays), lambda node: id(node) in kept)


def _copied(node: Any, opaque: Callable[[Any], bool]) -> Any:
    """A pytree with NumPy arrays and containers of its own, since a caller may write to them."""
    if opaque(node):
        return node
    if isinstance(node, np.ndarray | set | bytearray):
        return node.copy()
    children, build = one_level(node)
    copies = [_copied(child, opaque) for child in children]
    is_same = all(a is b for a, b in zip(children, copies, strict=True))
    is_container = isinstance(node, list | dict) and jax.tree_util.is_tree_node(type(node))
    return node if is_same and not is_container else build(copies)


def _key(leaf: Any) -> Any:
    if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
        return type(leaf), leaf.dtype, leaf.shape, hashlib.sha256(leaf.tobytes()).digest()
    is_value = isinstance(leaf, str | bytes | bytearray | int | float | complex)
    return (type(leaf), repr(leaf)) if is_value else Same(leaf)


@dataclasses.dataclass(frozen=True)
class Same:
    """Compares any object by its identity."""

    held: Any

    def __eq__(self, other: object) -> bool:
        return type(other) is Same and self.held is other.held

    def __hash__(self) -> int:
        return id(self.held)
