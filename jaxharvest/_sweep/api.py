"""`sweep`: patches each slice of a site in turn."""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, ParamSpec, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree
from jax.interpreters import partial_eval as pe

from .. import _jax
from .._base import (
    NEEDS_VALUES,
    MissingSiteError,
    SiteError,
    UnsupportedError,
    UsageError,
    caller,
    checked_progress,
    checked_size,
    like,
    transformation,
)
from .._effects import first_change
from .._frameworks import Loan
from .._harvest import (
    Buffer,
    Ledger,
    Options,
    OptionsDict,
    Record,
    as_leaves,
    check_value,
    flattened_axes,
    parse,
    replaces,
    where,
    with_rank,
)
from .._interpreter import (
    Check,
    checked,
    gathered,
    is_inexact,
    reshard,
    spec_of,
    stage,
    undecided,
    widened,
)
from .._runtime import Execution, Layout, Misfit, Table, blame
from .patch import Patch
from .runs import Compiler, for_each_index

P = ParamSpec("P")
_INDEX = jax.core.ShapedArray((), np.int32)


@transformation("jh.sweep(metric, name, axes=0)(x)")
def sweep(
    metric: Callable[P, Any],
    /,
    name: str,
    *,
    axes: int | Sequence[int],
    value: Any = 0.0,
    method: Literal["exact", "gradient"] = "exact",
    batch_size: int | None = None,
    progress: bool | None = None,
    **options: Unpack[OptionsDict],
) -> Callable[P, Any]:
    """Turns `metric` into a function that gives its result with each slice of a site replaced.

    >>> def metric(x):
    ...     return jh.sow(x, "h").sum() ** 2
    >>> x = jnp.array([[1.0, 2.0], [0.0, 1.0]])
    >>> print(jh.sweep(metric, "h", axes=0)(x))  # Zero each row in turn.
    [1. 9.]
    >>> print(jh.sweep(metric, "h", axes=0, method="gradient")(x))
    [-8.  8.]

    Args:
        metric: A function that can be traced, and returns any pytree of arrays.
        name: The path of one site.
        axes: Axes of the site's reaped shape. They lead each result, in this order.
        value: What a slice becomes the same slice of. It is cast and broadcast as a plant is.
        method: `"gradient"` estimates the same array to first order, from one backward pass.
        batch_size: How many runs share one `vmap`. By default they run one at a time.
        progress: Whether to show a bar. By default only a long run does. Under `jit` none does.
        **options: Those of `reap`, but for `select` and `reduce`.
    """
    parsed = parse(options, "sweep", own=("axes", "value", "method", "batch_size", "progress"))
    numbers, progress = _axes(axes), checked_progress(progress)
    if not isinstance(name, str) or not name:
        raise UsageError(f"`sweep` takes the path of one site, but got {name!r:.60}.")
    if method not in ("exact", "gradient"):
        raise UsageError(f"`method` must be 'exact' or 'gradient', but got {method!r:.60}.")
    if parsed.select is not None or parsed.reduce is not None:
        raise UsageError(
            "`sweep` addresses the whole site, so it takes neither `select` nor `reduce`. "
            "Index its result, or sow the part that you want to sweep."
        )
    size = None if batch_size is None else checked_size(batch_size, "`batch_size`")

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        compiler = Compiler.of(metric)
        call = _Call(Loan(metric, args, kwargs), functools.partial(metric, *args, **kwargs), parsed)
        try:
            site = call.find(name)
            with blame(site.execution.sown):
                run = _Sweep(call, site, numbers, value, differentiated=method == "gradient")
            run.find_rows(compiler)
            if method == "gradient":
                result = compiler.evaluate(functools.partial(run.estimate, size))
            else:
                program = stage(run.exact, (), _INDEX)
                result = for_each_index(compiler, program, run.shape, size, progress)
            return checked(result, run.checks)
        except NEEDS_VALUES as error:
            raise UnsupportedError(
                "`sweep` has to trace its metric, as `jit` does, but this one needs the value of "
                f"an array. Use `jax.lax.cond` and the like, and return arrays. (Called at "
                f"{caller()}.) JAX said: {error}"
            ) from error

    return like(metric, wrapper)


def _axes(axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axes if np.iterable(axes) else [axes]))
    except TypeError:
        raise UsageError(f"`axes` must be an int or several, but got {axes!r:.60}.") from None


def _check_repeatable(jaxpr: Any) -> None:
    if _jax.writes_outside(jaxpr):
        raise UnsupportedError(
            "The metric of `sweep` writes to a `Ref` that it did not make, so each run would see "
            f"the one before. Pass an array, and make the `Ref` inside. (Called at {caller()}.)"
        )
    if change := first_change(jaxpr.eqns, ("assign", "key", "shared key")):
        raise UnsupportedError(
            f"{change} is set or drawn in the metric of `sweep`, so its runs would differ. Put "
            "`state.pure` inside the metric."
        )


class _Site(NamedTuple):
    """A site's reaped shape. `flat` append axes make one, if it is reaped as a `Buffer`."""

    execution: Execution
    layout: Layout
    flat: int
    unbounded: bool
    differentiated: bool
    repeats: bool

    @classmethod
    def of(cls, record: Record) -> "_Site":
        use, flat = next(iter(record.uses)), 0
        layout = record.layout(use, complete=True)
        if record.reaper is None:
            with blame(record.sown):
                raise Misfit(_why_no_shape(record, layout))
        if record.reaper.is_buffered:
            flat = flattened_axes(layout.append)
            layout = layout._replace(append=(record.reaper.capacity, *layout.append[flat:]))
        unbounded = any(use.unbounded for use in record.uses)
        differentiated = any(use.info.sown.differentiated for use in record.uses)
        return cls(use.info, layout, flat, unbounded, differentiated, not record.extent.single)


def _why_no_shape(record: Record, layout: Layout) -> str:
    for flaw in filter(None, (use.info.sown.flaw for use in record.uses)):
        return flaw.reason
    if None in layout.append and len(record.extent.inner) == 1:
        return (
            f"its leading axes are {layout.describe()}, where ? depends on data (a `while_loop`, "
            "or branches that append unequally). Pass `capacity=n` to sweep its first n rows."
        )
    return (
        "its executions differ, as `jh.sites` shows, so it has no reaped shape. Give them "
        "different names, or for tapped sites use `jh.tap(f, {name: pattern}, split=True)`."
    )


class _Call(NamedTuple):
    """A call of the metric. Every run starts from the models' present state, and leaves it."""

    loan: Loan
    f: Callable[[], Any]
    options: Options

    def reap(self, name: str) -> Ledger:
        only = Table({name: True}, "the call of `sweep`")
        only.may_miss = False
        ledger = Ledger(dataclasses.replace(self.options, allowlist=only), lenient=True)
        self.loan.call(lambda: ledger.run(self.f))
        return ledger

    def find(self, name: str) -> _Site:
        found: list[_Site] = []

        def look() -> list[Any]:
            ledger = self.reap(name)
            found.extend(map(_Site.of, ledger.records.values()))
            ledger.forget()
            return []

        _check_repeatable(_jax.trace(look, []))
        if not found:
            raise _left_out(name)
        if len(found) > 1:
            paths = ", ".join(repr(site.execution.sown.name.path) for site in found[:4])
            raise UsageError(
                f"`sweep` takes one site, but {name!r} matches {len(found)}: {paths}. Sweep each "
                "in turn, or append them under one name, as `jh.tap(f, {name: pattern})` does."
            )
        return found[0]

    def plant(self, site: _Site, patch: Patch) -> Any:
        name = site.execution.sown.name
        ledger = Ledger(self.options, {name.path: patch}, reaps=False)
        out, _ = self.loan.call(lambda: ledger.run(self.f))
        if name not in ledger.records:
            raise _left_out(name.path)
        ledger.forget()
        for leaf in jax.tree.leaves(out):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise UsageError(f"The metric of `sweep` must return arrays, not {leaf!r:.60}.")
        return out


def _left_out(name: str) -> MissingSiteError:
    return MissingSiteError(
        f"{name!r} matches no site that passes the filters, so there is nothing to sweep. "
        f"`jh.sites` lists the names. (Called at {caller()}.)"
    )


class _Sweep:
    """A sweep that has been checked against its site.

    Attributes:
        shape: The sizes of the swept axes.
        checks: What traced values must satisfy for the result to be right.
    """

    def __init__(
        self, call: _Call, site: _Site, axes: Sequence[int], value: Any, differentiated: bool
    ) -> None:
        self._call, self._site = call, site
        self.checks: list[Check] = []
        self._steps: Any = None
        (sown, avals, *_), layout = site.execution, site.layout
        self._ranks = [len(layout.shape) + aval.ndim for aval in avals]
        self._axes = [_within(axes, layout, aval.shape) for aval in avals]
        shapes = {
            tuple((*layout.shape, *aval.shape)[axis] for axis in own)
            for aval, own in zip(avals, self._axes, strict=True)
        }
        if len(shapes) != 1:
            reaped = " and ".join(layout.describe(aval.shape) for aval in avals) or "nothing"
            raise Misfit(
                f"its leaves must agree on the sizes of the axes {list(axes)}, but it is reaped as "
                f"{reaped}. Sow the arrays apart."
            )
        (self.shape,) = shapes
        if differentiated:
            _check_differentiable(site)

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
        arrays = as_leaves(value, sown.tree, avals, "the `value` of its sweep", self._demand)
        check_value(arrays, avals, layout, "the `value` of its sweep")
        self._values = list(map(with_rank, arrays, self._ranks))

    def _demand(self, ok: Any, problem: str) -> None:
        self.checks += undecided([Check(ok, f"{self._site.execution}: {problem}")])

    def find_rows(self, compiler: Compiler) -> None:
        """Learns which execution each row of a `Buffer` is, in the run without a patch."""
        rows = len(self._site.layout.lanes)
        if not self._site.flat or not (
            any(rows in axes for axes in self._axes) or any(v.shape[rows] > 1 for v in self._values)
        ):
            return
        buffer = compiler.evaluate(lambda: dataclasses.replace(self._reaped(), values=None))
        self._steps, count = buffer.steps, gathered(buffer.count).max(initial=0)
        capacity = self._site.layout.append[0]
        needed = f"over {capacity}" if isinstance(count, jax.core.Tracer) else int(count)
        self._demand(
            count <= capacity,
            f"it has {needed} rows, and `capacity={capacity}` would leave some out of the sweep. "
            "Raise the capacity.",
        )

    def exact(self, index: Any) -> Any:
        every = jnp.arange(math.prod(self.shape), dtype=np.int32).reshape(self.shape)
        return self._run(every == index)

    def estimate(self, batch_size: int | None) -> Any:
        shares = jnp.zeros(self.shape, float)
        sloped: list[bool] = []
        out, pullback = jax.vjp(lambda s: _note_slopes(_floats(self._run(s)), sloped), shares)
        self._check_slopes(sloped or [False] * len(jax.tree.leaves(out)))
        flat, unravel = ravel_pytree(jax.tree.map(gathered, out))

        def slope(i: Any) -> Any:
            picked = unravel((jnp.arange(flat.size) == i).astype(flat.dtype))
            return pullback(jax.tree.map(lambda ct, x: reshard(ct, spec_of(x), x), picked, out))[0]

        def laid_out(rows: Any, x: Any) -> Any:
            spec = (*[None] * len(self.shape), *spec_of(x))
            return reshard(rows.reshape(self.shape + x.shape), spec, x)

        if flat.size == 1:
            slopes = slope(0)[None]
        else:  # A backward pass for each number of the result.
            slopes = jax.lax.map(slope, jnp.arange(flat.size), batch_size=batch_size)
        rows = slopes.reshape(flat.size, shares.size).T + flat[None].astype(slopes.dtype)
        if not all(map(is_inexact, self._site.execution.avals)):
            rows = jnp.where(self._changes_exact_leaves().reshape(-1, 1), jnp.nan, rows)
        return jax.tree.map(laid_out, jax.vmap(unravel)(rows.astype(flat.dtype)), out)

    def _check_slopes(self, sloped: Sequence[bool]) -> None:
        """Refuses a result that has no derivative in the site, and yet depends on it."""
        if all(sloped):
            return
        mask = jax.core.ShapedArray(self.shape, bool)
        jaxpr, _ = _jax.hoist_consts(
            _jax.trace(lambda mask: jax.tree.leaves(self._run(mask)), [mask])
        )
        if pe.dce_jaxpr(jaxpr, [not s for s in sloped])[1][-1]:
            raise SiteError(
                f"{self._site.execution}: the metric depends on it only through steps without a "
                "gradient, such as `argmax`, a comparison or `stop_gradient`, so the estimate "
                'would show no effect. Use a smooth metric, or method="exact".'
            )

    def _changes_exact_leaves(self) -> Any:
        """For each slice, whether its patch changes an integer or a mask, which has no slope."""
        reaped = self._reaped()
        is_row = (reaped.steps[..., 0] >= 0) if self._site.flat else np.True_
        leaves = jax.tree.leaves(reaped.values if self._site.flat else reaped)
        changes = np.zeros(self.shape, bool)
        for x, value, axes in zip(leaves, self._values, self._axes, strict=True):
            if not is_inexact(x):
                differs = where(is_row, x != value, np.False_)
                changes = changes | differs.transpose(*axes, *_others(axes, x.ndim)).any(
                    tuple(range(len(axes), x.ndim))
                )
        return changes

    def _reaped(self) -> Any:
        name = self._site.execution.sown.name
        return self._call.reap(name.path).reaped()[name]

    def _run(self, mask: Any) -> Any:
        masks = [
            jnp.expand_dims(mask.transpose(np.argsort(axes)), _others(axes, rank))
            for axes, rank in zip(self._axes, self._ranks, strict=True)
        ]
        with widened(self._site.execution.is_wide):
            values = [jnp.asarray(value) for value in self._values]
        lanes = len(self._site.layout.lanes)
        patch = Patch(masks, values, self._steps, lanes, self._site.flat)
        return self._call.plant(self._site, patch)


def _within(axes: Iterable[int], layout: Layout, shape: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return np.lib.array_utils.normalize_axis_tuple(tuple(axes), len(layout.shape) + len(shape))
    except ValueError:
        raise Misfit(
            f"`axes` is {list(axes)}, but must name different axes of its reaped shape, "
            f"{layout.describe(shape)}."
        ) from None


def _others(axes: Sequence[int], rank: int) -> list[int]:
    return [axis for axis in range(rank) if axis not in axes]


def _check_differentiable(site: _Site) -> None:
    if site.unbounded:
        raise Misfit(
            "it is in a `while_loop`, through which JAX takes no gradient in reverse. "
            'Use a `scan`, or method="exact".'
        )
    if not any(map(is_inexact, site.execution.avals)):
        raise Misfit('it holds no floats, and so has no gradient. Use method="exact".')
    if site.differentiated:
        raise Misfit(
            "the metric takes a derivative through it. A patch stops that derivative, as any "
            'planted value does, and no slope foretells that. Use method="exact".'
        )
    clobbers = site.repeats and site.execution.sown.mode != "append"
    if clobbers and not all(map(is_inexact, site.execution.avals)):
        raise Misfit(
            "it is clobbered, and holds integers or masks, whose patch has no gradient. Sow the "
            'floats apart, or use method="exact".'
        )


def _floats(out: Any) -> Any:
    for leaf in jax.tree.leaves(out):
        if not jnp.issubdtype(dtype := jax.typeof(leaf).dtype, jnp.floating):
            raise UsageError(
                f'method="gradient" needs a metric that returns real floats, but it returns '
                f'{dtype}. Use a smooth metric, or method="exact".'
            )
    return out


def _note_slopes(out: Any, sloped: list[bool]) -> Any:
    """The identity. It lists which leaves have a derivative, unless none has."""

    def rule(primals: Any, tangents: Any) -> Any:
        sloped[:] = (type(dot) is not SymbolicZero for dot in jax.tree.leaves(tangents))
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda out: out)
    identity.defjvp(rule, symbolic_zeros=True)
    return identity(out)
