"""Makes pytrees of what modules take and return, and moves their leaves to and from PyTorch."""

import collections
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

from .._base import one_level
from .arrays import RefusedError, narrowed, to_numpy
from .huggingface import holders, loopable
from .numbers import TracedNumber
from .tensors import Tensor, wrap

_PLAIN = {type(None), bool, int, float, str}
_registering = threading.Lock()


def _family(kind: Any) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def register_known_classes() -> None:
    """These may be arguments of `jit` before we first see them."""
    for holder in holders():
        for kind in _family(holder):
            _register(kind)


@dataclasses.dataclass(frozen=True)
class _WithoutArrays:
    """An object without the attributes that hold arrays, whose names are `fields`."""

    fields: tuple[str, ...]
    others: dict[str, Any] = dataclasses.field(hash=False)


def _is_data(x: Any) -> bool:
    """Whether an attribute holds arrays, or what JAX puts in their place, such as shapes."""
    if isinstance(x, list | tuple | dict):
        return any(map(_is_data, x.values() if isinstance(x, dict) else x))
    if type(x) in _PLAIN or isinstance(x, type):
        return False
    if hasattr(x, "shape") or jax.tree_util.is_tree_node(type(x)):
        return True
    return dataclasses.is_dataclass(x) and _is_data(getattr(x, "__dict__", {}))


def _register(kind: type) -> None:
    def flatten(node: Any) -> Any:
        if isinstance(node, Mapping):
            fields, others, state = tuple(node), {}, node
        else:
            # JAX may have filled it with any objects, such as the `in_axes` of a `vmap`.
            state = dict(vars(node))
            filled = state.pop("_jax_fields", ())
            fields = tuple(sorted(k for k, x in state.items() if k in filled or _is_data(x)))
            others = {k: _copied(x) for k, x in state.items() if k not in fields}
        children = [(jax.tree_util.GetAttrKey(k), _as_leaf(state[k])) for k in fields]
        return children, _WithoutArrays(fields, others)

    def unflatten(rest: _WithoutArrays, children: Any) -> Any:
        node: Any = kind.__new__(kind)  # type: ignore[call-overload]
        pairs = dict(zip(rest.fields, children, strict=True))
        if isinstance(node, Mapping):
            for key, child in pairs.items():
                node[key] = child  # type: ignore[index]
        else:
            vars(node).update(_copied(rest.others), **pairs, _jax_fields=rest.fields)
        return node

    with _registering:
        if not jax.tree_util.is_tree_node(kind):
            jax.tree_util.register_pytree_with_keys(kind, flatten, unflatten)


def _copied(x: Any) -> Any:
    """A cache changes its lists and dicts in place, and JAX keeps ours as part of a cache key."""
    if type(x) is dict:
        return {key: _copied(value) for key, value in x.items()}
    return [*map(_copied, x)] if type(x) is list else x


def _as_leaf(x: Any) -> Any:
    """A new cache holds a few of PyTorch's own tensors, which `jit` would not take."""
    return narrowed(to_numpy(x)) if type(x) is torch.Tensor else x


def _mapped(f: Callable[[Any], Any], node: Any) -> Any:
    """Like `jax.tree.map`, but keeps the order of dicts and learns classes on its way."""
    if type(node) in _PLAIN:
        return node
    kind: Any = type(node := loopable(node))
    if isinstance(node, holders()) or (dataclasses.is_dataclass(kind) and _is_data(node)):
        _register(kind)
    if kind.__module__ == "torch.return_types":
        return _named_tuple(kind)(*(_mapped(f, x) for x in node))
    if not jax.tree_util.is_tree_node(kind):
        if isinstance(node, Mapping):  # Such as a tokenizer's result.
            return {key: _mapped(f, x) for key, x in node.items()}
        return f(node)
    children, build = one_level(node)
    return build([_mapped(f, child) for child in children])


@functools.cache
def _named_tuple(kind: Any) -> Any:
    return collections.namedtuple(kind.__name__, kind.__match_args__)


def to_tensors(
    tree: Any, lift: Callable[[torch.Tensor], Tensor], stand_in: Callable[[Any], Any] = wrap
) -> Any:
    """A copy of an argument, with a tensor for each array. `stand_in` gets those of JAX."""

    def convert(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return lift(x)
        if isinstance(x, np.generic):
            return x.item()
        if isinstance(x, np.ndarray):
            x = jnp.asarray(narrowed(x) if type(x) is np.ndarray else x)
        return stand_in(x) if isinstance(x, jax.Array) else x

    return _mapped(convert, tree)


def to_arrays(tree: Any, lift: Callable[[torch.Tensor], Tensor]) -> Any:
    """A copy of a result, with an array for each tensor."""

    def convert(x: Any) -> Any:
        if isinstance(x, torch.Tensor):
            return lift(x).jax()
        if isinstance(x, TracedNumber):
            return x.array
        if any(map(_is_data, getattr(x, "__dict__", {}).values())):
            raise RefusedError(
                f"it returns a `{type(x).__name__}`, which is not a pytree. Return its tensors, or "
                "register the class with `jax.tree_util.register_pytree_node`."
            )
        return x

    return _mapped(convert, tree)
