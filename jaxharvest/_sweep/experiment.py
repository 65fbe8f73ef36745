"""Finds the site of a sweep, checks the sweep against it, and runs the metric with a patch."""

import contextlib
import copy
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import NEEDS_VALUES, MissingSiteError, UnsupportedError, UsageError, caller
from .._effects import first_change
from .._frameworks import Loan
from .._harvest import (
    Address,
    Buffer,
    Index,
    Indexed,
    Ledger,
    Options,
    Record,
    Target,
    as_leaves,
    check_changes,
    check_same_executions,
    check_value,
    fit,
    flattened_axes,
    replaces,
    resolve_all,
    rounds,
    with_rank,
)
from .._host import needs_64_bits
from .._interpreter import (
    Check,
    checked,
    explicit_mesh,
    gathered,
    on_mesh,
    stage,
    undecided,
    widened,
)
from .._runtime import Execution, GateLevel, Layout, Misfit, Rounding, Table, blame, gate
from .constants import check_agreement, checksums
from .patch import Patch
from .runs import Compiler
from .schedule import SweepRequest
from .selection import Selection

INDEX = jax.core.ShapedArray((), np.int32)


@contextlib.contextmanager
def tracing_metric(taker: str) -> Iterator[None]:
    try:
        with _jax.snapshots():
            yield
    except NEEDS_VALUES as error:
        raise UnsupportedError(
            f"`{taker}` has to trace its metric, as `jit` does, but this one needs the value of "
            f"an array. Use `jax.lax.cond` and the like, and return arrays. (Called at "
            f"{caller()}.) JAX said: {error}"
        ) from error


def _check_repeatable(jaxpr: Any, taker: str) -> None:
    if _jax.writes_outside(jaxpr):
        raise UnsupportedError(
            f"The metric of `{taker}` writes to a `Ref` that it did not make, so each run would "
            f"see the one before. Pass an array, and make the `Ref` inside. (Called at {caller()}.)"
        )
    if change := first_change(jaxpr.eqns, ("assign", "key", "shared key")):
        raise UnsupportedError(
            f"{change} is set or drawn in the metric of `{taker}`, so its runs would differ. Put "
            "`state.pure` inside the metric."
        )


class SweptSite(NamedTuple):
    """What a sweep needs to know of its site.

    Attributes:
        layout: The leading axes of its reap.
        flat: How many append axes a `Buffer` flattens into its rows. 0 if it is no `Buffer`.
        unbounded: Whether it is in a `while_loop`.
        differentiated: Whether the metric takes a derivative through it.
        repeats: Whether it runs more than once.
    """

    execution: Execution
    layout: Layout
    flat: int
    unbounded: bool
    differentiated: bool
    repeats: bool

    @classmethod
    def of(cls, record: Record) -> "SweptSite":
        use, flat = next(iter(record.site.uses)), 0
        layout = record.site.layout(use, complete=True)
        if record.reaper is None:
            with blame(record.site.sown):
                raise Misfit(_why_no_shape(record, layout))
        if record.reaper.is_buffered:
            flat = flattened_axes(layout.append)
            layout = layout._replace(append=(record.reaper.capacity, *layout.append[flat:]))
        unbounded = any(use.unbounded for use in record.site.uses)
        differentiated = any(use.info.sown.differentiated for use in record.site.uses)
        return cls(use.info, layout, flat, unbounded, differentiated, not record.site.extent.single)


def _why_no_shape(record: Record, layout: Layout) -> str:
    for flaw in filter(None, (use.info.sown.flaw for use in record.site.uses)):
        return flaw.reason
    if None in layout.append and len(record.site.extent.inner) == 1:
        return (
            f"its leading axes are {layout.describe()}, where ? depends on data (a `while_loop`, "
            "or branches that append unequally). Pass `capacity=n` to sweep its first n rows."
        )
    return (
        "its executions differ, as `jh.sites` shows, so it has no reaped shape. Give them "
        "different names, or for tapped sites use `jh.tap(f, {name: pattern}, split=True)`."
    )


class MetricCall(NamedTuple):
    """A call of the metric. Every run starts from the same state of a model, and changes none."""

    loan: Loan
    f: Callable[[], Any]
    options: Options
    taker: str = "sweep"

    def reap(self, name: str) -> Ledger:
        only = Table({name: True}, f"the call of `{self.taker}`")
        only.may_miss = False
        ledger = Ledger(dataclasses.replace(self.options, allowlist=only), lenient=True)
        self.loan.call(lambda: ledger.run(self.f))
        return ledger

    def find(self, name: str) -> tuple[SweptSite, Any]:
        """The site, and the metric's jaxpr."""
        found: list[SweptSite] = []

        def look() -> list[Any]:
            # Only a sow that may be edited says what 32 bits do to its value.
            with gate(gate.value.opened(self.options.tag, GateLevel.EDIT)):
                ledger = self.reap(name)
            found.extend(map(SweptSite.of, ledger.records.values()))
            ledger.forget()
            return []

        _check_repeatable(jaxpr := _jax.trace(look, []), self.taker)
        if not found:
            raise _left_out(name)
        if len(found) > 1:
            paths = ", ".join(repr(site.execution.sown.name.path) for site in found[:4])
            paths += " and more" * (len(found) > 4)
            raise UsageError(
                f"`{self.taker}` takes one site, but {name!r} matches {len(found)}: {paths}. Name "
                "each in turn, or append them under one name, as `jh.tap(f, {name: pattern})` does."
            )
        return found[0], jaxpr

    def plant(self, site: SweptSite, patch: Patch) -> Any:
        name = site.execution.sown.name
        ledger = Ledger(self.options, {name.path: patch}, reaps=False, catches=True)
        out, _ = self.loan.call(lambda: ledger.checked(ledger.run(self.f), None)[0])
        if name not in ledger.records:
            raise _left_out(name.path)
        ledger.forget()
        for leaf in jax.tree.leaves(out):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise UsageError(
                    f"The metric of `{self.taker}` must return arrays, not {leaf!r:.60}."
                )
        return out


def _left_out(name: str) -> MissingSiteError:
    return MissingSiteError(
        f"{name!r} matches no site that passes the filters, so there is nothing to sweep. "
        f"`jh.sites` lists the names. (Called at {caller()}.)"
    )


class Experiment:
    """A sweep that has been checked against its site.

    Attributes:
        shape: The sizes of the swept axes.
        axes: For each leaf of the site, the swept axes of its reap, or of the selected part.
        selections: For each leaf, where that part is. Empty if the whole site is swept.
        values: For each leaf, its replacement, with the rank of its reap. Empty for a `function`.
        function: The fitted function plant that gives the replacement, or None.
        checks: What traced values must satisfy for the result to be right.
    """

    def __init__(
        self,
        call: MetricCall,
        site: SweptSite,
        axes: Sequence[int],
        value: Any,
        select: Index | None = None,
        takes_function: bool = False,
    ) -> None:
        self._call, self.site, self._select = call, site, select
        self.checks: list[Check] = []
        self.selections: list[Selection] = []
        self.values: list[Any] = []
        self.function: Any = None
        self._steps: Any = None
        self._is_rounded = self._holds_function = False
        self._lay_out(axes)
        is_function = callable(value) and not replaces(value, site.execution.sown.tree)
        if takes_function and (is_function or isinstance(value, Indexed)):
            self._fit_function(value)
        else:
            self._fit_value(value)

    def _lay_out(self, axes: Sequence[int]) -> None:
        layout, select = self.site.layout, self._select
        reaped = shapes = [(*layout.shape, *aval.shape) for aval in self.site.execution.avals]
        if select is not None:
            addresses = self._resolve(select)
            shapes = [tuple(address.result_shape(layout)) for address in addresses]
        what = "its reaped shape" if select is None else f"what {select!r} leaves of its reap"
        self.axes = [_within(axes, shape, what) for shape in shapes]
        self._ranks = list(map(len, shapes))
        swept = {tuple(shape[i] for i in own) for shape, own in zip(shapes, self.axes, strict=True)}
        if len(swept) != 1:
            described = " and ".join(str(list(shape)) for shape in shapes) or "nothing"
            raise Misfit(
                f"its leaves must agree on the sizes of the axes {list(axes)}, but {what} is "
                f"{described}. Sow the arrays apart."
            )
        (self.shape,) = swept
        if select is not None:
            each = zip(addresses, reaped, self.axes, strict=True)
            self.selections = [Selection.of(select, *leaf) for leaf in each]

    def _resolve(self, select: Index) -> list[Address]:
        execution, (lanes, append, *_) = self.site.execution, self.site.layout
        # The rows of a `Buffer` end where the loop does, so an index cannot count back from there.
        layout = Layout(lanes, (None, *append[1:]) if self.site.flat else append, complete=True)
        addresses = resolve_all(select, execution, layout)
        check_same_executions(select, addresses)
        for address in addresses:
            self.checks += undecided(
                [*address.check_traced(select, layout, str(execution)).values()]
            )
            if not self._call.options.ignore_missing:
                address.check_not_empty(select, self.site.layout, 'missing="ignore"')
        return addresses

    def _fit_function(self, function: Any) -> None:
        execution, layout, flat = self.site.execution, self.site.layout, self.site.flat
        if execution.sown.rounding >= Rounding.KEPT_BESIDE:
            raise rounds("a `value` that computes with it")
        if flat:  # `jh.indexed` gets the steps of the loops, as in any plant.
            layout = layout._replace(append=(*[None] * flat, *layout.append[1:]))
        with on_mesh(explicit_mesh(execution.avals, layout.lanes)):
            self.function = fit(
                function, Target(execution, layout, layout.lanes, True, self._demand)
            )
        _check_repeatable(self.function.fn.program.jaxpr, self._call.taker)

    def _fit_value(self, value: Any) -> None:
        call, site = self._call, self.site
        (sown, avals, *_), layout = site.execution, site.layout
        if site.flat and isinstance(value, Buffer):
            value = value.values
        if isinstance(value, dict) and jax.tree_util.treedef_is_leaf(sown.tree):
            raise Misfit(
                f"`value` is a dict, but it is one array. Pass `reaps[{sown.name.name!r}]`."
            )
        what = "the `value` of its sweep" if call.taker == "sweep" else "its entry in `values`"
        if not replaces(value, sown.tree):
            cure = " Apply the function to its reap, and pass the result." * callable(value)
            raise Misfit(f"{what} must be arrays or a scalar, but is {value!r:.60}.{cure}")
        if type(value) is float and not value:  # The default zeroes integers and masks too.
            value = False
        self._is_rounded = any(map(needs_64_bits, jax.tree.leaves(value)))
        arrays = as_leaves(value, sown.tree, avals, what, self._demand)
        check_value(arrays, avals, layout, what)
        check_changes(sown, arrays, self._demand)
        self.values = list(map(with_rank, arrays, (len(layout.shape) + a.ndim for a in avals)))

    def _demand(self, ok: Any, problem: str) -> None:
        self.checks += undecided([Check(ok, f"{self.site.execution}: {problem}")])

    def find_rows(self, compiler: Compiler, always: bool = False) -> None:
        """Learns which execution each row of a `Buffer` is, in the run without a patch."""
        rows = len(self.site.layout.lanes)
        if not self.site.flat or not (
            always or self._tells_apart(rows) or any(v.shape[rows] > 1 for v in self.values)
        ):
            return
        buffer = compiler.evaluate(lambda: dataclasses.replace(self.reaped(), values=None))
        self._steps, count = buffer.steps, gathered(buffer.count).max(initial=0)
        capacity = self.site.layout.append[0]
        needed = f"over {capacity}" if isinstance(count, jax.core.Tracer) else int(count)
        self._demand(
            count <= capacity,
            f"it has {needed} rows, and `capacity={capacity}` would leave some out of the sweep. "
            "Raise the capacity.",
        )
        if self._select is not None and self.selections[0].places.get(rows) is not None:
            self._check_rows(self._select, count)

    def _check_rows(self, select: Index, count: Any) -> None:
        """As in a `reap`, an index must name a row that ran, and a slice at least one."""
        rows, selection = len(self.site.layout.lanes), self.selections[0]
        have_run = selection.places[rows] < count
        item = select.by_axis(len(selection.sizes))[rows]
        is_slice = isinstance(item, tuple)
        if not (is_slice and (self._call.options.ignore_missing or slice(*item) == slice(None))):
            self._demand(
                have_run.any() if is_slice else have_run.all(),
                f"{select!r} is out of range on axis {rows}: it names a row that never ran. "
                "`Buffer.count` says how many did.",
            )

    def _tells_apart(self, axis: int) -> bool:
        """Whether a mask may differ along an axis of the reap."""
        return any(axis in own for own in [one.places for one in self.selections] or self.axes)

    def indices(self) -> Any:
        """The flat index of each slice."""
        return jnp.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)

    def request(self, batch_size: int | None, memory: int) -> SweepRequest:
        """Describes the runs of an exact sweep."""
        lanes, append = len(self.site.layout.lanes), self.site.layout.append
        steps = range(lanes, lanes + len(append))
        if self.selections:
            places = self.selections[0].places
            shape = np.broadcast_shapes(
                (1,) * self._ranks[0], *(places[i].shape for i in steps if i in places)
            )
            starts = math.prod(shape[i] for i in self.axes[0])
        else:
            starts = math.prod(append[i - lanes] for i in steps if i in self.axes[0])
        is_deep = math.prod(append) > 1 and not any(map(self._tells_apart, steps))
        return SweepRequest(self.shape, starts, is_deep, batch_size, memory)

    def zeros(self, shape: tuple[int, ...]) -> Any:
        """Shares of the way. In a `shard_map`, each device has its own, and their gradient."""
        return _jax.vary(jnp.zeros(shape, float), self._varying)

    @functools.cached_property
    def _varying(self) -> frozenset[Hashable]:
        if not jax.sharding.get_abstract_mesh().manual_axes:
            return frozenset()
        return _jax.varying_axes(stage(self.run_at, (), INDEX).avals)

    def masks(self, slices: Any) -> list[Any]:
        """From a boolean or share for each slice, a mask for each leaf with its reap's rank."""
        aligned = self._aligned(slices)
        return list(map(Selection.spread, self.selections, aligned)) or aligned

    def _aligned(self, slices: Any) -> list[Any]:
        """For each leaf, an entry for each slice that broadcasts to the part that is swept."""
        return [
            jnp.expand_dims(slices.transpose(np.argsort(axes)), list({*range(rank)} - {*axes}))
            for axes, rank in zip(self.axes, self._ranks, strict=True)
        ]

    def element_shapes(self) -> list[tuple[int, ...]]:
        """The shapes of masks with an entry for each element that a patch can tell apart."""
        layout = self.site.layout
        if self.site.flat and self._steps is None:
            layout = layout._replace(append=(1, *layout.append[1:]))
        return [(*layout.shape, *aval.shape) for aval in self.site.execution.avals]

    def reaped(self) -> Any:
        name = self.site.execution.sown.name
        return self._call.reap(name.path).reaped()[name]

    def run_at(self, index: Any) -> Any:
        """The metric's result, with the slice of this flat index replaced."""
        return self.run(self._aligned(self.indices()), index=index)

    def run(
        self,
        masks: list[Any],
        probes: Sequence[Any] = (),
        faint_probes: Sequence[Any] = (),
        index: Any = None,
        ways: Sequence[Any] = (),
    ) -> Any:
        """The metric's result, with the site patched as `Patch` does for these masks."""
        with widened(self.site.execution.is_wide):
            values = [jnp.asarray(value) for value in self.values]
        patch = Patch(
            masks=masks,
            probes=list(probes),
            faint_probes=list(faint_probes),
            values=values,
            function=self.function,
            index=index,
            selections=[] if index is None else self.selections,
            ways=list(ways),
            steps=self._steps,
            lanes=len(self.site.layout.lanes),
            flat=self.site.flat,
            lost_digits=self._is_rounded,
            holds_function=self._holds_function,
        )
        return self._call.plant(self.site, patch)

    def run_with(self, function: Any) -> Any:
        """The metric's result, with a fitted function applied to all of the site."""
        other = copy.copy(self)
        other.function, other.values = function, []
        return other.run([jnp.ones((1,) * len(shape), bool) for shape in self.element_shapes()])

    def held(self) -> "Experiment":
        """The same runs, in which the steps of `function` are not taken for those of the metric."""
        held = copy.copy(self)
        held._holds_function = True
        return held

    def checked(self, result: Any, jaxpr: Any) -> Any:
        """The result of a sweep of this metric, which is NaN if one of the `checks` fails."""
        inputs = [*jaxpr.consts, *jax.tree.leaves((self.values, self.function))]
        return checked(result, self.checks, inputs=inputs)

    def check_constants(self, jaxpr: Any, compiler: Compiler) -> None:
        check_agreement(
            checksums(jaxpr),
            lambda: self._call.loan.call(self._call.f)[0],
            lambda: compiler.evaluate(lambda: self.run_at(np.int32(-1))),
        )


def _within(axes: Iterable[int], shape: tuple[Any, ...], what: str) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(tuple(axes), len(shape))
    except ValueError:
        raise Misfit(
            f"`axes` is {list(axes)}, but must name different axes of {what}, {list(shape)}."
        ) from None
