"""Chooses how one site is stored, and turns the store into its reaped value."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._interpreter import (
    Check,
    Extent,
    Frame,
    Use,
    as_index,
    guarded,
    join,
    lacks_nan,
    nan_unless,
    report,
    require,
    stage,
    tied,
    undecided,
    under,
)
from .._jax import Aval
from .._runtime import Layout, Misfit, Rounding, Unlayable, describe, scoped, unlike
from .buffer import Buffer, BufferStore, flattened_axes
from .executions import Executions
from .handler import Cell, Signature
from .indices.address import Address, Block, every
from .indices.at import Index
from .indices.kinds import addressed_kinds
from .indices.resolve import counts_back
from .misses import PADS, ran_before
from .planting.arrays import any_varying, with_rank
from .planting.plants import check_same_executions, part_avals, resolve_all
from .planting.rounding import rounds
from .stores import RowFilter, WindowStore, assemble, zeros


class _Selection(NamedTuple):
    """What `select` and `reduce` leave of executions of one type."""

    addresses: list[Address]
    reduce: Any
    tree: Any
    avals: list[Aval]

    def is_like(self, other: "_Selection") -> bool:
        pairs = zip(self.avals, other.avals, strict=False)
        return self.tree == other.tree and all(
            (a.shape, a.dtype) == (b.shape, b.dtype) for a, b in pairs
        )


class Reaper:
    """Keeps the executions of one site.

    Attributes:
        views: The view of each type of execution so far.
        view: Any of them, for what they have in common.
        in_range: Once it has finished, which elements of each leaf a traced `select` has found.
        ran_checks: That the steps which `select` names on an axis that depends on data have run.
        sources: The operands of the first outermost equation that holds the site, once it is met.
    """

    def __init__(
        self, select: Index | None, reduce: Callable[[Any], Any] | None, capacity: int | None
    ) -> None:
        self.select, self.reduce, self.capacity = select, reduce, capacity
        self.in_range: list[Any] = []
        self.ran_checks: list[Check] = []
        self.sources: list[Any] | None = None
        self._addresses: dict[Signature, list[Address]] = {}
        self.views: dict[Signature, Any] = {}
        self.view: RowFilter
        self.store: WindowStore | BufferStore | None = None
        self._first: tuple[Use, _Selection] | None = None
        self._varying: frozenset[Hashable] = frozenset()
        self.windows: list[list[Any]] = []  # Those of earlier outermost equations.

    @property
    def use(self) -> Use:
        assert self._first is not None
        return self._first[0]

    @property
    def is_plain(self) -> bool:
        return self.select is None and self.reduce is None and self.capacity is None

    @property
    def is_buffered(self) -> bool:
        return isinstance(self.store, BufferStore)

    @property
    def tree(self) -> Any:
        assert self._first is not None
        return self._first[1].tree

    def selected(self, uses: Sequence[Use], extent: Extent, layout: Layout, start: Any) -> Any:
        """The uses that `select` may pick from. The others need not be like them."""
        if self.select is None:
            return uses
        kinds = addressed_kinds(self.select, extent, layout, start)
        return [use for use in uses if use.info.kind in kinds]

    def prepare(
        self, frame: Frame, site: Executions, uses: Sequence[Use], start: Any
    ) -> tuple[dict[Use, RowFilter], Any]:
        """Returns a view for each use, and their store. `start` rows have run already."""
        layout = site.layout(uses[0])
        by_type: dict[Signature, _Selection] = {}
        kept = {}
        for use in uses:
            signature = Signature.of(use.info, use.lanes, None)
            if signature not in by_type:
                by_type[signature] = self._keep(use, layout)
            kept[use] = by_type[signature]
            self._check_alike(use, kept[use])
        assert self._first is not None
        avals = tuple(self._first[1].avals)
        views = {
            use: RowFilter(k.addresses, k.reduce, avals, self._varying, site.copies)
            for use, k in kept.items()
        }
        self.view = views[uses[0]]
        self._open_store(frame, site, layout, start)
        return views, self.store

    def _keep(self, use: Use, layout: Layout) -> _Selection:
        sown, avals = use.info.sown, list(use.info.avals)
        tree, addresses, reduce = sown.tree, [], None
        if self.select is not None:
            addresses = self._resolve(self.select, use, layout)
            avals = part_avals(addresses, use.lanes, avals)
        if self.reduce is not None:
            if sown.rounding >= Rounding.KEPT_BESIDE:
                raise rounds("`reduce`", "would compute with other numbers")
            fn = under(use.info.settings, scoped(self.reduce, sown.name.scope, sown.absolute))
            reduce = stage(
                lambda xs: _arrays(fn(jax.tree.unflatten(sown.tree, xs))), use.lanes, avals
            )
            avals, tree = reduce.avals, reduce.program.out_tree
        self._varying |= any_varying(use.lanes, [avals, use.info.pred, addresses])
        return _Selection(addresses, reduce, tree, avals)

    def _resolve(self, select: Index, use: Use, layout: Layout) -> list[Address]:
        signature = Signature.of(use.info, use.lanes, None)
        if signature not in self._addresses:
            addresses = resolve_all(select, use.info, layout)
            check_same_executions(select, addresses)
            paired = any(address.paired for address in addresses)
            addresses[:1] = [first.searchable(layout, not paired) for first in addresses[:1]]
            self._addresses[signature] = addresses
        return self._addresses[signature]

    def _check_alike(self, use: Use, kept: _Selection) -> None:
        self._first = first_use, first = self._first or (use, kept)
        if not kept.is_like(first):
            pairs = ((first, first_use), (kept, use))
            raise unlike(*((describe(k.tree, k.avals), u) for k, u in pairs))
        if self.select is not None:
            check_same_executions(self.select, [*first.addresses, *kept.addresses])

    def _open_store(self, frame: Frame, site: Executions, layout: Layout, start: Any) -> None:
        cells = frame.cells.get(site.name, Cell())
        cell = cells.kept
        address = self.view.addresses[0] if self.view.addresses else None
        append_axes = range(len(layout.lanes), len(layout.shape))
        if self.select is not None and address is None and self.view.avals:
            raise Misfit("its value has no leaves for `select` to index, but `reduce` makes some.")
        if site.sown.mode == "strict" or (self.select is not None and address is None):
            return
        if site.sown.mode != "append":
            self.store = WindowStore()
        elif self.capacity is not None and not (
            address and _restricts(address, range(address.leading))
        ):
            flat = flattened_axes(layout.append)
            self.store = BufferStore(self.capacity, flat, layout.append[flat:], site.extent.reverse)
            if 0 in self.store.inner and flat > 1:
                raise Unlayable(
                    "its rows depend on data but hold only empty loops, so none is seen."
                )
        elif None in layout.append and not (address and _names_rows(address, layout)):
            raise Unlayable(self._needs_capacity(layout))
        elif address and _restricts(address, append_axes):
            # While the first axis grows, each outermost equation gets a cell for its own rows.
            span = None if layout.complete else address.spans[address.lanes]
            skipped = start if span else 0
            pads = None in layout.append and not site.may_be_empty
            padded = isinstance(self.store, WindowStore) and self.store.pads_with_nan
            marks = pads and lacks_nan(self.view.avals)
            self.store = WindowStore(address, span and as_index(span.taken(skipped)), pads, marks)
            if span and cell is not None:
                self.windows.append(cell)
                cell = None
            elif cell is not None and pads and not padded:
                cell = self.store.continued(cell, layout, self.view, ran_before(address, start))
            start = skipped
        else:
            return
        if cell is not None:
            outer = self._varying - {lane.name for lane in layout.lanes}
            cell = jax.tree.map(lambda x: _jax.vary(x, outer), cell)
        elif isinstance(self.store, BufferStore):
            cell = self.store.empty(layout.lanes, self.view.avals, self._varying)
        else:
            cell = self.store.empty(layout, self.view, start)
        frame.cells[site.name] = cells._replace(kept=cell)

    def _needs_capacity(self, layout: Layout) -> str:
        cause = (
            f"its append axes are {layout._replace(lanes=(), complete=True).describe()}, where ? "
            "depends on data (a `while_loop`, or branches that append unequally)"
        )
        if self.select is None:
            return (
                f"{cause}. Pass `capacity=n` to get the first n rows as a `jh.Buffer`, `select` "
                "the rows you want, or use mode='clobber' to keep the last."
            )
        return (
            f"{cause}. On each ? axis `select` takes only integers or index arrays, but "
            f"{self.select!r} has a slice or nothing there. Put `jnp.arange(n)` there, or keep "
            "every row whole and pass `capacity=n`."
        )

    def finish(self, frame: Frame, site: Executions) -> Any:
        use = self.use if self._first else next(iter(site.uses))
        layout = site.layout(use, complete=True)
        if self.select is not None:
            for address in resolve_all(self.select, use.info, layout, wraps=False):
                if not site.may_be_empty:
                    address.check_not_empty(self.select, layout, "missing='ignore'")
            if site.length.missed:
                raise Misfit(counts_back(self.select))
        if self._first is None:  # `select` has picked no execution.
            self.prepare(frame, site, [use], site.extent.rows)
        cell = frame.cells.get(site.name, Cell()).kept
        if isinstance(self.store, BufferStore):
            values, count, steps = self.store.finish(
                cell, len(layout.lanes), frame.cursor(site.name).row
            )
            return Buffer(self.unflatten(self._checked(values, site, layout)), count, steps)
        if self.store is None:
            cell = self._from_log(frame, site, layout)
        elif self.windows:
            pieces = zip(*self.windows, cell, strict=True)
            cell = [join(xs, axis=len(layout.lanes)) for xs in pieces]
        count = len(self.view.avals)
        leaves = self._checked(assemble(cell[:count], self.view, layout), site, layout)
        for ran in assemble(cell[count:], self.view, layout, marks=True):
            message = (
                f"{site.sown}: {self.select!r} names a step that never ran, and integers and "
                f"booleans have no NaN to mark it with. {PADS}"
            )
            require(Check(ran.all(), message))
        return self.unflatten(leaves)

    def _checked(self, leaves: list[Any], site: Executions, layout: Layout) -> list[Any]:
        """Puts NaN where a traced `select` is out of range, or raises if there are no floats."""
        if self.select is None:
            return leaves
        addresses, name = self.view.addresses, str(site.sown)
        own = [[*a.check_traced(self.select, layout, name).values()] for a in addresses]
        checks = undecided([*self.ran_checks, *(check for some in own for check in some)])
        if not checks or not report(checks, leaves):
            return leaves
        oks = [every(ok for ok, _ in some) for some in own]
        ran = every(ok for ok, _ in self.ran_checks)
        if self.is_buffered:
            oks = [jnp.all(every(map(jnp.all, oks)))] * len(leaves)
        elif self.reduce is not None:
            entries = every(map(_for_each_entry, oks, addresses))
            dims = [dim for dim in addresses[0].dims if addresses[0].is_leading(dim)]
            oks = [_placed(entries, ran, dims)] * len(leaves)
        else:
            oks = [_placed(ok, ran, a.dims) for ok, a in zip(oks, addresses, strict=True)]
        if lacks_nan(leaves):  # A float shows the failure even if its own part is in range.
            fine, leaves = guarded(checks, leaves)
            oks = [ok & (fine | ~ok.all()) for ok in oks]
        self.in_range = oks
        weights = jax.tree.leaves(self.view.reduce)
        return out_of_range_as_nan(oks, leaves, [*(self.sources or ()), *weights])

    def _from_log(self, frame: Frame, site: Executions, layout: Layout) -> list[Any]:
        if 0 in layout.append:
            entries = (self.view.addresses[0].entries,) if self.view.paired else ()
            shape = (*layout.append, *entries)
            return [zeros(layout.lanes, shape, aval, self._varying) for aval in self.view.avals]
        log = frame.log(site.name, single=not layout.append)
        depth, lanes = len(layout.append), len(layout.lanes)
        if not depth or not lanes:
            return list(log)
        return [jnp.moveaxis(x, range(depth, depth + lanes), range(lanes)) for x in log]

    def unflatten(self, leaves: Sequence[Any]) -> Any:
        """Refuses a node that stores its own shape, as a sparse array does, if that is stale."""
        value = jax.tree.unflatten(self.tree, leaves)
        if self.tree.num_nodes > len(leaves) and (nodes := _shaped_nodes(value)):
            avals = self.view.avals if self.reduce else self.use.info.avals
            specs = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
            for old, new in zip(_shaped_nodes(self.tree.unflatten(specs)), nodes, strict=True):
                if old.shape == new.shape and _leaf_shapes(old) != _leaf_shapes(new):
                    raise Unlayable(
                        f"its value holds a {type(old).__name__}, which stores its own shape, so "
                        "axes cannot be added to it or indexed. Sow its arrays, or a dense copy."
                    )
        return value


def out_of_range_as_nan(in_range: Sequence[Any], leaves: list[Any], inputs: list[Any]) -> list[Any]:
    """A gradient in the `inputs` is NaN too, if it uses such an element."""
    if not in_range:
        return leaves
    pairs = zip(in_range, leaves, strict=True)
    return tied(in_range, [nan_unless(ok, [x])[0] for ok, x in pairs], inputs)


def _for_each_entry(ok: Any, address: Address) -> Any:
    """From the block to its owned axes, which are all that `reduce` leaves."""
    free = tuple(axis for axis, owned in enumerate(address.owned) if not owned)
    return with_rank(jnp.asarray(ok), len(address.block)).all(free)


def _placed(by_block: Any, by_lane: Any, dims: Sequence[Any]) -> Any:
    """Joins flags over the block and over the sliced lanes, on the axes that the result has."""

    def on_axes(ok: Any, axes: list[int]) -> Any:
        return jnp.expand_dims(ok, [i for i in range(len(dims)) if i not in axes])

    block = [i for i, dim in enumerate(dims) if isinstance(dim, Block)]
    sliced = [i for i in range(len(dims)) if i not in block][: np.ndim(by_lane)]
    return on_axes(with_rank(jnp.asarray(by_block), len(block)), block) & on_axes(by_lane, sliced)


def _arrays(result: Any) -> Any:
    for leaf in jax.tree.leaves(result):
        if not jax.extend.core.valid_jaxtype(leaf):
            raise Misfit(f"`reduce` returns {leaf!r:.60} for it, where it must return arrays.")
    return result


def _restricts(address: Address, axes: range) -> bool:
    return any(map(address.restricts, axes))


def _names_rows(address: Address, layout: Layout) -> bool:
    """Whether each axis that depends on data has an integer or an index array."""
    return all(axis in address.arrays for axis, size in enumerate(layout.shape) if size is None)


def _shaped_nodes(value: Any) -> list[Any]:
    nodes = jax.tree.leaves(value, lambda node: isinstance(getattr(node, "shape", None), tuple))
    return [node for node in nodes if not jax.tree_util.all_leaves([node])]


def _leaf_shapes(node: Any) -> list[Any]:
    return [leaf.shape for leaf in jax.tree.leaves(node)]
