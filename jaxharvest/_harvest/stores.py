"""Keeps the selected part of each execution, and assembles those parts into a reaped array."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .. import _jax
from .._base import pytree
from .._interpreter import Lane, any_sharding, as_index, is_inexact, reshard, spec_of, staged_in
from .._jax import Aval
from .._runtime import Layout, strong
from .indices.address import Address, Block, clip, every, is_known
from .planting.arrays import copied, where


@pytree
class RowFilter:
    """Applies `select`, then `reduce`, to one execution.

    Attributes:
        addresses: One for each leaf, or none without `select`.
        avals: The types of the results, the same for every execution of the site.
        varying: The manual mesh axes that the results are typed as varying over.
        copies: Whether no result may be the program's own array. See `SitePlan`.
    """

    addresses: list[Address]
    reduce: Callable[[list[Any]], Any] | None
    avals: tuple[Aval, ...] = jax.tree.static()
    varying: frozenset[Hashable] = jax.tree.static()
    copies: bool = jax.tree.static()

    @property
    def paired(self) -> bool:
        """Whether the results have a first axis over the entries of the index."""
        return any(address.paired for address in self.addresses)

    def __call__(self, leaves: list[Any], hit: Any = True) -> list[Any]:
        if self.reduce is not None and isinstance(hit, jax.Array):
            # Where the result is dropped, an infinite slope of `reduce` must not turn into NaN.
            leaves = [where(hit, x, lax.stop_gradient(x)) if is_inexact(x) else x for x in leaves]
        if not self.paired:
            return self._part(leaves, [address.shared_part() for address in self.addresses])
        parts = [address.entry_parts() for address in self.addresses]
        return jax.vmap(lambda parts: self._part(leaves, parts))(parts)

    def _part(self, leaves: list[Any], parts: list[dict[int, Any]]) -> list[Any]:
        given = set(map(id, leaves))
        if self.addresses:
            leaves = [a.read(x, p) for a, x, p in zip(self.addresses, leaves, parts, strict=True)]
        if self.reduce is not None:
            leaves = jax.tree.leaves(self.reduce(leaves))
        kept = (
            _jax.vary(reshard(strong(x), spec_of(aval)), self.varying)
            for x, aval in zip(leaves, self.avals, strict=True)
        )
        return [copied(x) if self.copies and id(x) in given else x for x in kept]

    def has_entries(self) -> bool:
        """Whether what is stored has an axis over the entries of the index."""
        return self.paired or any(_append_arrays(address) for address in self.addresses)


def _append_arrays(address: Address) -> list[int]:
    axes = range(address.lanes, address.leading)
    return [axis for axis in axes if axis in address.arrays and address.arrays[axis].ndim]


@pytree
class WindowStore:
    """The store for the clobber modes and for `select`, where the last write to a place stays.

    Its cell has an axis for each slice of an append axis, and maybe one for the entries.

    Attributes:
        origin: If the cell covers only one outermost equation, its start in the first slice.
        pads_with_nan: Whether floats start as NaN, which then marks the steps that never ran.
        marks: Whether the cell has a last leaf that says which steps ran, as integers cannot.
    """

    address: Address | None = None
    origin: Any = None
    pads_with_nan: bool = jax.tree.static(default=False)
    marks: bool = jax.tree.static(default=False)

    def empty(self, layout: Layout, view: RowFilter, start: Any = 0) -> list[Any]:
        """A cell for the rows from `start` to the layout's end."""
        shape = []
        if address := self.address:
            for axis, span in enumerate(address.spans):
                if span is not None and axis >= address.lanes:
                    skipped = span.taken(start) if axis == address.lanes else 0
                    shape.append(span.taken(layout.shape[axis]) - skipped)
        if view.has_entries():
            shape.append(view.addresses[0].entries)
        avals = [*view.avals, *[jax.core.ShapedArray((), bool)] * self.marks]
        cell = [zeros(layout.lanes, tuple(shape), aval, view.varying) for aval in avals]
        if not self.pads_with_nan:
            return cell
        with jax.debug_nans(False):  # Steps that run will overwrite it.
            return [x + x.dtype.type(np.nan) if is_inexact(x) else x for x in cell]

    def continued(self, old: Any, layout: Layout, view: RowFilter, ran: Any) -> list[Any]:
        """Pads a cell from before any row depended on data. `ran` is over its entries."""
        ranks = [*(aval.ndim for aval in view.avals), 0]
        triples = zip([*old, True], self.empty(layout, view), ranks, strict=False)
        with jax.debug_nans(False):
            return [jnp.where(jnp.expand_dims(ran, range(-n, 0)), x, y) for x, y, n in triples]

    def write(
        self, cell: Any, view: RowFilter, leaves: list[Any], pred: Any, steps: Sequence[Any]
    ) -> Any:
        if self.address is None or self.address.lookup is None:
            return self._write(cell, view, leaves, pred, steps)
        position = [*[0] * self.address.lanes, *steps]
        if not self.address.searches(position):
            return self._write(cell, view, leaves, pred, steps)
        flat = dataclasses.replace(view, addresses=[a.flattened() for a in view.addresses])
        window = WindowStore(self.address.flattened(), self.origin)
        operands = window, flat, leaves, pred, [as_index(step) for step in steps]
        is_pure = all(_jax.is_pure(f.program.jaxpr) for f in staged_in(view))
        return self.address.lookup.visit(position, _write_some, operands, list(cell), is_pure)

    def _write(
        self,
        cell: Any,
        view: RowFilter,
        leaves: list[Any],
        pred: Any,
        steps: Sequence[Any],
        entries: Any = None,
    ) -> Any:
        """The address and the view may have only some `entries`."""
        hit, place = pred, []
        named: Any = True
        if address := self.address:
            taken, places = address.locate(steps, address.lanes)
            hit, place = every([hit, taken]), list(places.values())
            named = address.hits(steps, address.lanes)
        if self.origin is not None:
            place[0] = place[0] - self.origin
        if np.ndim(named) and not np.size(named):
            return cell
        hit = every([hit, named.any() if np.ndim(named) else named])
        if is_known(hit, False):
            return cell
        new = view(leaves, hit)
        if len(cell) > len(new):
            entries_shape = (view.addresses[0].entries,) * view.paired
            new = [*new, _jax.vary(jnp.ones(entries_shape, bool), view.varying)]
        if view.paired:
            hit = every([hit, named])
        elif entries is not None:  # Entries that name the same execution are copied from the first.
            entries = entries[named.argmax()]
        elif np.ndim(named):
            place.append(named.argmax())
        if entries is not None:
            # The derivative of `put`, or of a scatter that may repeat, touches the whole cell.
            nowhere = np.iinfo(np.int32).max - np.arange(entries.size, dtype=np.int32)
            at = (*place, jnp.where(hit, entries, nowhere.reshape(entries.shape)))
            pairs = zip(cell, new, strict=True)
            return [_fill(old, at, x) for old, x in pairs]
        return [put(old, place, x, hit) for old, x in zip(cell, new, strict=True)]


@jax.custom_jvp
def _fill(cell: Any, at: Any, new: Any) -> Any:
    """Writes to places that have not been written to."""
    return cell.at[at].set(new, mode="drop", unique_indices=True)


@_fill.defjvp
def _fill_jvp(primals: Any, tangents: Any) -> Any:
    """Adds to tangents that are zero. To transpose a `set`, XLA copies the whole cell."""
    (cell, at, new), (old, _, tangent) = primals, tangents
    if is_inexact(cell):
        old = old.at[at].add(tangent, mode="drop", unique_indices=True)
    return _fill(cell, at, new), old


def _write_some(operands: Any, cell: Any, entries: Any) -> Any:
    window, view, leaves, pred, steps = operands
    view = dataclasses.replace(view, addresses=[a.only(entries) for a in view.addresses])
    some = WindowStore(window.address.only(entries), window.origin)
    return some._write(cell, view, leaves, pred, steps, entries)


def put(cell: Any, place: Sequence[Any], new: Any, hit: Any) -> Any:
    """`cell.at[place].set(new)` where `hit` holds, in place: the old cell may be deleted."""
    if 0 in cell.shape:
        return cell
    # The cell may be from outside `explicit_axes`.
    new = reshard(new, spec_of(cell)[cell.ndim - new.ndim :])
    if not place:
        return where(hit, new, cell)
    operands = cell, place, new, hit
    return (_put_donated if _may_donate(operands) else _put)(*operands)


def _may_donate(operands: Any) -> bool:
    """Whether a write can reuse the cell. Outside `jit`, each would otherwise copy every row."""
    arrays = [x for x in jax.tree.leaves(operands) if isinstance(x, jax.Array)]
    return _jax.is_untransformed() and len({d for x in arrays for d in x.devices()}) == 1


def _put(cell: Any, place: Sequence[Any], new: Any, hit: Any) -> Any:
    if _jax.maps_explicit_axis() or not all(type(n) is int for n in cell.shape[: len(place)]):
        # JAX cannot batch an update over an explicit mesh axis, nor slice what may be empty.
        shape = cell.shape[: len(place) + np.ndim(hit)]
        here = (lax.broadcasted_iota(np.int32, shape, axis) == i for axis, i in enumerate(place))
        return where(every([*here, hit]), new, cell)
    start = [as_index(clip(i, n)).astype(np.int32) for i, n in zip(place, cell.shape, strict=False)]
    start += [np.int32(0)] * new.ndim
    ones = range(len(place))
    if not is_known(hit, True):
        old = lax.dynamic_slice(
            cell, start, (*[1] * len(ones), *new.shape), allow_negative_indices=False
        )
        new = where(hit, new, lax.squeeze(old, ones))
    return lax.dynamic_update_slice(
        cell, lax.expand_dims(new, ones), start, allow_negative_indices=False
    )


_put_donated = jax.jit(_put, donate_argnums=0)


def zeros(
    lanes: Sequence[Lane], shape: tuple[Any, ...], aval: Aval, varying: frozenset[Any]
) -> Any:
    """Zeros `[*lanes, *shape, *aval.shape]`, typed for use outside the lanes."""
    spec = [*(lane.sharded_on for lane in lanes), *[None] * len(shape), *spec_of(aval)]
    array = jnp.zeros((*(lane.size for lane in lanes), *shape, *aval.shape), aval.dtype)
    return _jax.vary(reshard(array, spec), varying - {lane.name for lane in lanes})


def assemble(
    stored: Sequence[Any], view: RowFilter, layout: Layout, marks: bool = False
) -> list[Any]:
    """From `[*lanes, *append slices, maybe entries, ...]` to `reaps[name][index]`.

    With `marks`, what is stored has one element for each execution.
    """
    if not view.addresses:
        return list(stored)
    reduced = marks or view.reduce is not None
    addresses = [view.addresses[0]] * len(stored) if reduced else view.addresses
    how = _StoredAxes(view.has_entries(), view.paired, reduced, layout)

    def one(x: Any, address: Address) -> Any:
        spec = functools.partial(_assembled_spec, x, address, how)
        return any_sharding(functools.partial(_assemble, how), spec, x, address)

    return [one(x, address) for x, address in zip(stored, addresses, strict=True)]


class _StoredAxes(NamedTuple):
    has_entries: bool
    paired: bool
    reduced: bool
    layout: Layout


def _assembled_spec(x: Any, address: Address, how: _StoredAxes) -> list[Any]:
    """A lane axis stays split if it is taken whole, and the value's axes stay as they are."""
    lanes, spec = address.lanes, spec_of(x)
    own = spec[lanes + sum(s is not None for s in address.spans[lanes:]) + how.has_entries :]
    whole: dict[Any, Any] = {
        axis: spec[axis] for axis in range(lanes) if not address.restricts(axis)
    }
    if how.reduced:
        return [*(whole.get(dim) for dim in address.dims if address.is_leading(dim)), *own]
    rest = iter(own)
    return [whole.get(d) if address.is_leading(d) else next(rest) for d in address.dims]


def _assemble(how: _StoredAxes, x: Any, address: Address) -> Any:
    lanes = address.lanes
    sliced = [axis for axis, span in enumerate(address.spans) if span is not None]
    entry_axis = lanes + sum(axis >= lanes for axis in sliced)
    owned = [Block(i) for i, owned in enumerate(address.owned) if owned]
    if how.has_entries or lanes or owned:  # Outside `jit`, even a reshape copies the array.
        x = jnp.moveaxis(x, entry_axis, 0) if how.has_entries else x[None]
        if _append_arrays(address) and not how.paired and address.entries > 1:
            x = x[_first_alike(address)]
        x = _pick_lanes(x, address, how.layout)
        x = x.reshape(*address.owned_shape, *x.shape[1:])

    have = [*owned, *sliced]
    want = [dim for dim in address.dims if address.is_leading(dim)]
    if not how.reduced:
        have, want = (
            have + [d for d in address.dims if not address.is_leading(d)],
            list(address.dims),
        )
    order = [have.index(dim) for dim in want]
    return x.transpose(*order, *range(len(order), x.ndim)) if order != sorted(order) else x


def _first_alike(address: Address) -> Any:
    """For each entry, the first that names the same execution."""
    columns = [address.per_entry(axis) for axis in _append_arrays(address)]
    if all(isinstance(column, np.ndarray) for column in columns):
        _, first, group = np.unique(np.stack(columns, 1), True, True, axis=0)
    else:
        _, first, group = jnp.unique(
            jnp.stack(columns, 1), True, True, axis=0, size=address.entries
        )
    return first[group.ravel()]


def _pick_lanes(x: Any, address: Address, layout: Layout) -> Any:
    """From `[entries or 1, *lanes, ...]` to `[entries, *lane slices, ...]`."""
    for axis, span in enumerate(address.spans[: address.lanes]):
        x = x if span is None else span.of(x, axis + 1)
    axes = [axis for axis in range(address.lanes) if axis in address.arrays]
    if not axes:
        return x
    rows = [jnp.broadcast_to(address.per_entry(axis), (address.entries,)) for axis in axes]
    sizes = [layout.shape[axis] for axis in axes]
    x = jnp.moveaxis(x, [axis + 1 for axis in axes], range(1, len(axes) + 1))
    x = x[(clip(np.arange(address.entries), x.shape[0]), *map(clip, rows, sizes))]
    valid = every((i >= 0) & (i < n) for i, n in zip(rows, sizes, strict=True))
    return where(valid, x, jnp.zeros_like(x))
