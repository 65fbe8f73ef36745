"""What every batch of a store holds: a pytree as JSON, with a tensor's name for each array."""

import collections
import functools
import sys
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._base import StoreError, closest
from .._harvest import Buffer
from .tensors import can_store

# `{"kind": "array", "tensor", "dtype", "ndim"}`, or a container's kind, "keys" and "children".
Node = dict[str, Any]
# The keys that lead to a node.
Route = tuple[Hashable, ...]

_PLAIN = {dict: "dict", list: "list", tuple: "tuple", type(None): "none", Buffer: "buffer"}
_CONTAINERS = (*_PLAIN.values(), "namedtuple", "custom")
_BUFFER = ["values", "count", "steps"]


def path_of(route: Route) -> str:
    return "/".join(map(str, route))


def _tensor_name(route: Route) -> str:
    return path_of(route).encode(errors="backslashreplace").decode()


def describe(value: Any) -> tuple[Node, dict[Route, Any]]:
    """Returns the schema of a batch, and its arrays. Refuses what would not come back the same."""
    arrays: dict[Route, Any] = {}
    return _visit(value, (), arrays, {"__metadata__"}), arrays


def _visit(value: Any, route: Route, arrays: dict[Route, Any], taken: set[str]) -> Node:
    """A recursive closure would make a cycle, and keep each batch until a garbage collection."""
    if type(value) in _PLAIN or jax.tree_util.is_tree_node(type(value)):
        node, children = _container(value, route)
        pairs = zip(node["keys"], children, strict=True)
        visited = [_visit(x, (*route, _decode(key)), arrays, taken) for key, x in pairs]
        return {**node, "children": visited}
    arrays[route] = array = _checked_array(value, route)
    name = _tensor_name(route)
    while name in taken:
        name += "'"
    taken.add(name)
    return {"kind": "array", "tensor": name, "dtype": array.dtype.name, "ndim": array.ndim}


def _checked_array(value: Any, route: Route) -> Any:
    array = np.asarray(value) if isinstance(value, int | float | complex | np.generic) else value
    if not isinstance(array, jax.Array | np.ndarray) or isinstance(array, np.ma.MaskedArray):
        raise _unstorable(route, f"it is {value!r:.60}", "Keep only arrays and numbers.")
    if (
        isinstance(array, jax.Array)
        and not isinstance(array, jax.core.Tracer)
        and array.is_deleted()
    ):
        raise StoreError(
            f"{path_of(route)!r} cannot be stored, since the function went on to donate or delete "
            "it. Pass `jax.jit(f)` to `collect`, or sow a copy."
        )
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise _unstorable(route, "it holds PRNG keys", "Keep `jax.random.key_data` of them.")
    if not can_store(array.dtype):
        raise _unstorable(route, f"it has the dtype {array.dtype}", "Cast it, or leave it out.")
    return array


def _container(value: Any, route: Route) -> tuple[Node, list[Any]]:
    """A node without its children, and their values."""
    kind, node = _PLAIN.get(type(value)), {}
    if kind == "dict":
        keys, children = list(value), list(value.values())
    elif kind == "buffer":
        keys, children = _BUFFER, [getattr(value, field) for field in _BUFFER]
    elif kind:
        keys, children = list(range(len(value or ()))), list(value or ())
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        kind, keys, children = "namedtuple", list(value._fields), list(value)
        node = {"class": [type(value).__module__, type(value).__qualname__]}
    else:
        pairs, aux = jax.tree_util.flatten_one_level_with_keys(value)
        pairs, kind = list(pairs), "custom"
        keys = [jax.tree_util.keystr((key,), simple=True) for key, _ in pairs]
        children = [child for _, child in pairs]
        node = {"class": [type(value).__module__, type(value).__qualname__]}
        if _imported(*node["class"]) is not type(value):
            raise _unstorable(route, f"its class {type(value).__name__} has no global name")
        node["static"] = _encode(aux, route)
    return {"kind": kind, **node, "keys": [_encode(key, route) for key in keys]}, children


def _unstorable(route: Route, cause: str, cure: str = "Keep its arrays in a dict.") -> StoreError:
    return StoreError(
        f"{path_of(route)!r} cannot be stored exactly, since {cause}. {cure} `reduce` converts a "
        "site, and `blocklist` drops one."
    )


def _encode(static: Any, route: Route) -> Any:
    """A dict's key or a node's static data, as JSON. A JSON array is a tuple."""
    if type(static) is tuple:
        return [_encode(item, route) for item in static]
    if type(static) is list:
        return {"list": _encode(tuple(static), route)}
    is_finite = type(static) is float and np.isfinite(static)
    if static is None or is_finite or type(static) in (bool, int, str, np.str_):
        return static
    raise _unstorable(route, f"its structure holds {static!r:.60}, which JSON cannot")


def _decode(static: Any) -> Any:
    if isinstance(static, dict):
        return list(_decode(static["list"]))
    return tuple(map(_decode, static)) if isinstance(static, list) else static


def _imported(module: str, qualname: str) -> Any:
    """Finds a class among the modules already imported, so that opening a store runs no code."""
    found = sys.modules.get(module)
    for name in qualname.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found if isinstance(found, type) else None


def nodes(node: Node, route: Route = ()) -> Iterator[tuple[Route, Node]]:
    yield route, node
    for key, child in zip(node.get("keys", ()), node.get("children", ()), strict=True):
        yield from nodes(child, (*route, _decode(key)))


def array_nodes(schema: Node) -> dict[Route, Node]:
    return {route: node for route, node in nodes(schema) if node["kind"] == "array"}


def rebuild(node: Node, array: Callable[[Node], Any]) -> Any:
    """The pytree, with `array(node)` for each array."""
    kind = node["kind"]
    if kind == "array":
        return array(node)
    keys = tuple(map(_decode, node["keys"]))
    children = [rebuild(child, array) for child in node["children"]]
    if kind in ("list", "tuple", "none"):
        return {"list": children, "tuple": tuple(children), "none": None}[kind]
    if kind == "buffer":
        return Buffer(*children)
    cls: Any = _imported(*node["class"]) if "class" in node else None
    if kind == "namedtuple":
        if getattr(cls, "_fields", None) != keys or not issubclass(cls, tuple):
            cls = _namedtuple(node["class"][1].rpartition(".")[2], keys)
        return cls._make(children)
    if cls is not None and jax.tree_util.is_tree_node(cls):
        tree = jax.tree_util.PyTreeDef.from_node_data_and_children(
            jax.tree_util.default_registry,
            (cls, _decode(node["static"])),
            [jax.tree.structure(0)] * len(children),
        )
        return jax.tree.unflatten(tree, children)
    return dict(zip(keys, children, strict=True))


@functools.cache
def _namedtuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name, fields, rename=True)


def difference(stored: Node, new: Node) -> str | None:
    """The first way in which a batch differs from those before it. Dicts may be in any order."""
    before, after = ({route: _summary(n) for route, n in nodes(root)} for root in (stored, new))
    for route in {**before, **after}:
        was, now = before.get(route, "absent"), after.get(route, "absent")
        if was != now:
            return f"{path_of(route)!r} was {was}, and is now {now}"
    return None


def _summary(node: Node) -> str:
    if node["kind"] == "array":
        return f"{node['dtype']} of rank {node['ndim']}"
    if "class" not in node:
        return "None" if node["kind"] == "none" else f"a {node['kind']}"
    # Not its module, which is `__main__` or a script's name by how that was started.
    return f"a {node['class'][1]} of {node['keys']} {node.get('static') or ''}".rstrip()


class Paths:
    """Finds nodes by path: a site, a scope, or a part of a site."""

    def __init__(self, schema: Node) -> None:
        self._nodes: dict[str, list[Node]] = collections.defaultdict(list)
        for route, node in nodes(schema):
            self._nodes[path_of(route)].extend([node] * bool(route))

    def find(self, path: Any) -> Node:
        found = self._nodes.get(path, []) if isinstance(path, str) else []
        if not found:
            near = ", ".join(map(repr, closest(str(path), filter(None, self._nodes))))
            raise StoreError(f"The store holds no {path!r}. The closest names are {near}.")
        if len(found) > 1:
            raise StoreError(f"The path {path!r} fits {len(found)} values. Ask for what holds one.")
        return found[0]


def is_well_formed(schema: Node) -> bool:
    """Whether JSON is a schema whose keys match its tensors' names. It may raise if it is not."""

    def fits(route: Route, node: Node) -> bool:
        if node["kind"] != "array":
            return node["kind"] in _CONTAINERS and len(node["keys"]) == len(node["children"])
        is_typed = can_store(np.dtype(node["dtype"])) and type(node["ndim"]) is int
        return is_typed and node["tensor"].rstrip("'") == _tensor_name(route).rstrip("'")

    return all(fits(route, node) for route, node in nodes(schema))


def buffers_around(schema: Node) -> dict[str, list[Node]]:
    """For each tensor among the values of a `Buffer`, the three children of that buffer."""
    buffers = (node["children"] for _, node in nodes(schema) if node["kind"] == "buffer")
    return {node["tensor"]: b for b in buffers for node in array_nodes(b[0]).values()}
