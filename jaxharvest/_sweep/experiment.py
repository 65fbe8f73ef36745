"""Finds the site of a sweep, checks the sweep against it, and runs the metric with a patch."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._base import NEEDS_VALUES, MissingSiteError, UnsupportedError, UsageError, caller
from .._effects import first_change
from .._frameworks import Loan
from .._harvest import (
    Buffer,
    Ledger,
    Options,
    Record,
    as_leaves,
    check_value,
    flattened_axes,
    replaces,
    with_rank,
)
from .._host import needs_64_bits
from .._interpreter import Check, gathered, undecided, widened
from .._runtime import Execution, Layout, Misfit, Table, blame
from .constants import check_agreement, checksums
from .patch import Patch
from .runs import Compiler
from .schedule import Request

INDEX = jax.core.ShapedArray((), np.int32)


@contextlib.contextmanager
def tracing_metric(taker: str) -> Iterator[None]:
    try:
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
            ledger = self.reap(name)
            found.extend(map(SweptSite.of, ledger.records.values()))
            ledger.forget()
            return []

        _check_repeatable(jaxpr := _jax.trace(look, []), self.taker)
        if not found:
            raise _left_out(name)
        if len(found) > 1:
            paths = ", ".join(repr(site.execution.sown.name.path) for site in found[:4])
            raise UsageError(
                f"`{self.taker}` takes one site, but {name!r} matches {len(found)}: {paths}. Name "
                "each in turn, or append them under one name, as `jh.tap(f, {name: pattern})` does."
            )
        return found[0], jaxpr

    def plant(self, site: SweptSite, patch: Patch) -> Any:
        name = site.execution.sown.name
        ledger = Ledger(self.options, {name.path: patch}, reaps=False)
        out, _ = self.loan.call(lambda: ledger.run(self.f))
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
        axes: For each leaf of the site, the swept axes of its reap.
        values: For each leaf, its replacement, with the rank of its reap.
        checks: What traced values must satisfy for the result to be right.
    """

    def __init__(self, call: MetricCall, site: SweptSite, axes: Sequence[int], value: Any) -> None:
        self._call, self.site = call, site
        self.checks: list[Check] = []
        self._steps: Any = None
        (sown, avals, *_), layout = site.execution, site.layout
        self.axes = [_within(axes, layout, aval.shape) for aval in avals]
        shapes = {
            tuple((*layout.shape, *aval.shape)[axis] for axis in own)
            for aval, own in zip(avals, self.axes, strict=True)
        }
        if len(shapes) != 1:
            reaped = " and ".join(layout.describe(aval.shape) for aval in avals) or "nothing"
            raise Misfit(
                f"its leaves must agree on the sizes of the axes {list(axes)}, but it is reaped as "
                f"{reaped}. Sow the arrays apart."
            )
        (self.shape,) = shapes
        if site.flat and isinstance(value, Buffer):
            value = value.values
        if isinstance(value, dict) and jax.tree_util.treedef_is_leaf(sown.tree):
            raise Misfit(
                f"`value` is a dict, but it is one array. Pass `reaps[{sown.name.name!r}]`."
            )
        if not replaces(value, sown.tree):
            raise Misfit(f"`value` must be arrays or a scalar, but is {value!r:.60}.")
        if type(value) is float and not value:  # The default zeroes integers and masks too.
            value = False
        self._is_rounded = any(map(needs_64_bits, jax.tree.leaves(value)))
        what = "the `value` of its sweep" if call.taker == "sweep" else "its entry in `values`"
        arrays = as_leaves(value, sown.tree, avals, what, self._demand)
        check_value(arrays, avals, layout, what)
        self.values = list(map(with_rank, arrays, (len(layout.shape) + a.ndim for a in avals)))

    def _demand(self, ok: Any, problem: str) -> None:
        self.checks += undecided([Check(ok, f"{self.site.execution}: {problem}")])

    def find_rows(self, compiler: Compiler) -> None:
        """Learns which execution each row of a `Buffer` is, in the run without a patch."""
        rows = len(self.site.layout.lanes)
        if not self.site.flat or not (
            any(rows in axes for axes in self.axes) or any(v.shape[rows] > 1 for v in self.values)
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

    def indices(self) -> Any:
        """The flat index of each slice."""
        return jnp.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)

    def request(self, batch_size: int | None, memory: int) -> Request:
        """Describes the runs of an exact sweep."""
        lanes, append = len(self.site.layout.lanes), self.site.layout.append
        starts = math.prod(n for i, n in enumerate(append, lanes) if i in self.axes[0])
        is_deep = starts == 1 and math.prod(append) > 1
        return Request(self.shape, starts, is_deep, batch_size, memory)

    def masks(self, slices: Any) -> list[Any]:
        """From an entry for each slice, a mask for each leaf with the rank of its reap."""
        return [
            jnp.expand_dims(
                slices.transpose(np.argsort(axes)), list({*range(value.ndim)} - {*axes})
            )
            for axes, value in zip(self.axes, self.values, strict=True)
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
        return self.run(self.masks(self.indices()), index=index)

    def run(self, masks: list[Any], probes: Sequence[Any] = (), index: Any = None) -> Any:
        """The metric's result, with the site patched as `Patch` does for these masks."""
        with widened(self.site.execution.is_wide):
            values = [jnp.asarray(value) for value in self.values]
        lanes = len(self.site.layout.lanes)
        patch = Patch(
            masks, list(probes), values, index, self._steps, lanes, self.site.flat, self._is_rounded
        )
        return self._call.plant(self.site, patch)

    def check_constants(self, jaxpr: Any, compiler: Compiler) -> None:
        check_agreement(
            checksums(jaxpr),
            lambda: self._call.loan.call(self._call.f)[0],
            lambda: compiler.evaluate(lambda: self.run_at(np.int32(-1))),
        )


def _within(axes: Iterable[int], layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(tuple(axes), len(layout.shape) + len(shape))
    except ValueError:
        raise Misfit(
            f"`axes` is {list(axes)}, but must name different axes of its reaped shape, "
            f"{layout.describe(shape)}."
        ) from None
