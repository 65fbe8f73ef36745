"""Runs a loop that reads short tables, in a form that XLA vectorises.

XLA's gathers, and its slices along an inner axis, handle one number at a time. So the tables are
cut up before the loop into *entries*: slices that have one index on an axis. A gather becomes a
selection among entries, and an entry of an elementwise result is computed from those of its
operands. If that leaves only elementwise operations, they run on flat arrays, also under `vmap`.
"""

import collections
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Literal

from ...._program import Environment, bind
from ...execution.eager import is_reusing
from ...execution.rounding import is_tracking
from ...graph.closure import Closure

# Beyond this many entries, a gather is faster than a selection.
SHORT = 18
_ELEMENTWISE = """
    abs add and clamp convert_element_type div eq eq_to floor ge gt integer_pow is_finite le le_to
    lt lt_to max min mul ne neg not optimization_barrier or pvary rem select_n shift_right_logical
    sign sqrt square stop_gradient sub
""".split()  # noqa: SIM905

# The pairs of an axis and an index that pick an entry, which keeps its rank.
Place = frozenset[tuple[int, int]]
Entry = tuple[Any, Place]
_WHOLE: Place = frozenset()


def repeated(step: Callable[[Any, Any], Any], first: Any, sought: Any, limit: int) -> Any:
    """Repeats `state, goes_on = step(state, sought)` while any element goes on, up to a `limit`.

    All these arrays have one shape. `step` closes over the tables, and has no derivative.
    """
    like = jax.tree.leaves(first)[0]
    start = first, jnp.ones_like(like, bool)
    with jax.disable_jit():  # Inlines the functions of `jax.numpy`.
        body = Closure.of(lambda state, sought: step(state[0], sought), start, sought)
    mesh = jax.typeof(like).sharding.mesh
    if not mesh.explicit_axes:
        entries = _by_entries(body)
        with jax.disable_jit():
            body = Closure.of(entries, start, sought)
    groups = body.consts, jax.tree.leaves(start), jax.tree.leaves(sought)
    is_plain = like.size < 2 or not mesh.empty or is_tracking() or is_reusing()
    if is_plain or not _can_flatten(body.jaxpr, like.size):
        return body.out_tree.unflatten(_loop(body.evaluate, limit, *groups))[0]
    flat = jax.tree.map(lambda x: jnp.reshape(x, () if jnp.size(x) == 1 else -1), groups)
    last = _flat_loop(functools.partial(_evaluate_flat, body.jaxpr), limit)(*flat)
    return body.out_tree.unflatten([x.reshape(like.shape) for x in last])[0]


def _loop(body: Callable[..., Any], limit: int, tables: Any, state: Any, sought: Any) -> list[Any]:
    count = jnp.zeros_like(state[-1], jnp.int32).sum()  # A bare 0 has no mesh, as `vmap` may need.
    return lax.while_loop(
        lambda s: (s[0] < limit) & s[1][-1].any(),
        lambda s: (s[0] + 1, list(body(*tables, *s[1], *sought))),
        (count, state),
    )[1]


# Flat arrays


def _can_flatten(jaxpr: Any, size: int) -> bool:
    """Whether it is elementwise on arrays of this size, and on single numbers."""
    variables = [*jaxpr.invars, *(var for eqn in jaxpr.eqns for var in eqn.outvars)]
    return all(var.aval.size in (1, size) for var in variables) and all(
        eqn.primitive.name in _ELEMENTWISE or _is_reshape(eqn) for eqn in jaxpr.eqns
    )


def _is_reshape(eqn: Any) -> bool:
    """Whether it only changes a shape, or repeats elements."""
    if eqn.primitive.name == "reshape":
        return eqn.params["dimensions"] is None
    return eqn.primitive.name in ("broadcast_in_dim", "squeeze")


def _evaluate_flat(jaxpr: Any, *args: Any) -> list[Any]:
    env = Environment.of(jaxpr, args)
    for eqn in jaxpr.eqns:
        xs = env.read(eqn.invars)
        if eqn.primitive.name in ("select_n", "clamp"):
            shape = max(map(jnp.shape, xs))
            xs = [x if jnp.shape(x) == shape else lax.broadcast(x, shape) for x in xs]
        outs = xs if _is_reshape(eqn) else bind(eqn.primitive, eqn.params, xs)
        env.write(eqn.outvars, outs)
    shape = max(map(jnp.shape, args))
    return [jnp.broadcast_to(x, shape) for x in env.read(jaxpr.outvars)]


def _flat_loop(body: Callable[..., Any], limit: int) -> Any:
    """`_loop`, where `vmap` makes the arrays longer. A short inner axis is vectorised poorly."""
    plain = functools.partial(_loop, body, limit)
    loop = jax.custom_batching.custom_vmap(lambda *groups: plain(*groups))

    @loop.def_vmap
    def batched(lanes: int, is_batched: Any, *groups: Any) -> tuple[list[Any], list[bool]]:
        shape = lanes, groups[1][0].shape[-1]

        def merged(x: Any, has_lanes: bool) -> Any:
            if not (has_lanes or x.ndim):
                return x
            return jnp.broadcast_to(x[:, None] if has_lanes and x.ndim == 1 else x, shape).ravel()

        if any(is_batched[0]):
            last = [x.reshape(shape) for x in loop(*jax.tree.map(merged, list(groups), is_batched))]
        else:  # What follows from shared tables alone is computed once.
            axes = jax.tree.map(lambda has_lanes: 0 if has_lanes else None, is_batched)
            last = jax.vmap(plain, axes)(*groups)
        return last, [True] * len(last)

    return loop


# Entries


class _Recipe(NamedTuple):
    """Computes an entry from these entries of an equation's operands."""

    make: Callable[..., Any]
    parts: Sequence[Entry]


def _by_entries(closure: Closure) -> Callable[..., Any]:
    """The closure as a function of its arguments. Its tables are cut up at once."""
    jaxpr, count = closure.jaxpr, len(closure.consts)
    wanted = collections.defaultdict[Any, dict[Place, _Recipe | None]](dict)

    def want(entries: Any) -> None:
        for var, place in entries:
            if not isinstance(var, Literal):
                wanted[var][place] = None

    want((var, _WHOLE) for var in jaxpr.outvars)
    for eqn in reversed(jaxpr.eqns):
        for out in eqn.outvars:
            for place in wanted[out]:
                recipe = wanted[out][place] = _recipe(eqn, out, place)
                want(recipe.parts if recipe else ((var, _WHOLE) for var in eqn.invars))

    def cut(variables: Sequence[Any], arrays: Sequence[Any]) -> dict[Entry, Any]:
        pairs = zip(variables, arrays, strict=True)
        return {(var, place): _entry(x, place) for var, x in pairs for place in wanted[var]}

    tables = cut(jaxpr.invars[:count], closure.consts)

    def evaluate(*args: Any) -> Any:
        made = tables | cut(jaxpr.invars[count:], jax.tree.leaves(args))

        def read(var: Any, place: Place = _WHOLE) -> Any:
            return _entry(var.val, place) if isinstance(var, Literal) else made[var, place]

        for eqn in jaxpr.eqns:
            recipes = {(out, at): own for out in eqn.outvars for at, own in wanted[out].items()}
            if None in recipes.values():
                outs = bind(eqn.primitive, eqn.params, list(map(read, eqn.invars)))
                made.update(cut(eqn.outvars, outs))
            for entry, recipe in recipes.items():
                if recipe:
                    made[entry] = recipe.make(*(read(*part) for part in recipe.parts))
        return closure.out_tree.unflatten(map(read, jaxpr.outvars))

    return evaluate


def _entry(x: Any, place: Place) -> Any:
    for axis, index in sorted(place):
        x = lax.index_in_dim(x, index, axis)
    return x


def _part(var: Any, indices: dict[int, int]) -> Entry:
    """An operand's entry. Axes along which it is broadcast have no index."""
    shape = var.aval.shape
    return var, frozenset((i, k) for i, k in indices.items() if shape and shape[i] > 1)


def _recipe(eqn: Any, out: Any, place: Place) -> _Recipe | None:
    """None if the entry must be cut from the whole result."""
    name, params, at = eqn.primitive.name, eqn.params, dict(place)
    if not eqn.invars or len(eqn.outvars) > 1:
        return None
    x, shape = eqn.invars[0], [1 if i in at else n for i, n in enumerate(out.aval.shape)]
    sizes = x.aval.shape
    if name in ("gather", "dynamic_slice"):
        return _lookup(eqn, at, shape)
    if name == "slice" and all(n in (1, size) for n, size in zip(shape, sizes, strict=True)):
        starts, strides = params["start_indices"], params["strides"] or [1] * len(sizes)
        at = {i: starts[i] + strides[i] * at.get(i, 0) for i, n in enumerate(shape) if n == 1}
        return _Recipe(lambda x: x, [_part(x, at)])
    if not place:
        return None
    if name in _ELEMENTWISE:
        parts = [_part(var, at) for var in eqn.invars]
        return _Recipe(lambda *xs: bind(eqn.primitive, params, xs)[0], parts)
    if name == "broadcast_in_dim":
        dims = params["broadcast_dimensions"]
        at = {i: at[axis] for i, axis in enumerate(dims) if axis in at}
        return _Recipe(lambda x: lax.broadcast_in_dim(x, shape, dims), [_part(x, at)])
    if _is_reshape(eqn):
        before, after = ([i for i, n in enumerate(v.aval.shape) if n != 1] for v in (x, out))
        if [sizes[i] for i in before] == [out.aval.shape[i] for i in after]:
            at = {before[after.index(i)]: k for i, k in place}
            return _Recipe(lambda x: lax.reshape(x, shape), [_part(x, at)])
    return None


def _lookup(eqn: Any, at: dict[int, int], shape: list[int]) -> _Recipe | None:
    """A selection among the entries, if one index picks one number from each short row."""
    (table, *indices), params = eqn.invars, eqn.params
    sizes, axis, dims, rows = table.aval.shape, 0, list[int](), dict[int, int]()
    if eqn.primitive.name == "gather":
        numbers = params["dimension_numbers"]
        axis, *others = numbers.start_index_map or (0, 0)
        dims = [i for i in range(len(shape)) if i not in numbers.offset_dims]
        pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
        rows = {i: dims[j] for i, j in sorted(pairs)}
        is_single = not others and list(rows.values()) == sorted(rows.values())
    else:
        is_single = len(sizes) == 1
    if not (is_single and math.prod(params["slice_sizes"]) == 1 and 0 < sizes[axis] <= SHORT):
        return None

    def select(index: Any, *entries: Any) -> Any:
        # Without the barriers, XLA would compute the index and the choice again for each use.
        index = lax.optimization_barrier(jnp.reshape(index, shape))
        row = [n if i in rows.values() else 1 for i, n in enumerate(shape)]
        found, *later = (jnp.broadcast_to(jnp.reshape(x, row), shape) for x in entries)
        for k, entry in enumerate(later):
            found = lax.select(index > k, entry, found)
        if params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
            fill = jnp.full_like(found, params["fill_value"])
            found = lax.select((index >= 0) & (index < len(entries)), found, fill)
        return lax.optimization_barrier(found)

    first = {i: 0 for i in range(len(sizes)) if i not in rows}
    first |= {i: at[j] for i, j in rows.items() if j in at}
    index = _part(indices[0], {j: at[i] for j, i in enumerate(dims) if i in at})
    return _Recipe(select, [index, *(_part(table, first | {axis: k}) for k in range(sizes[axis]))])
