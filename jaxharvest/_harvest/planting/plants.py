"""The kinds of plant, and how each is fitted to one type of execution."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, cast

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._base import call_or_explain, pytree, signature_mismatch
from ..._host import needs_64_bits
from ..._interpreter import (
    Check,
    Extent,
    Feed,
    Lane,
    as_index,
    chosen,
    filled,
    is_inexact,
    per_lane_message,
    require,
    stage,
    take_row,
    under,
)
from ..._jax import Aval
from ..._runtime import (
    Execution,
    Layout,
    Misfit,
    Rounding,
    Sown,
    conform,
    describe,
    index_aval,
    scoped,
)
from ..indices.address import Address
from ..indices.at import At, Edit, EditStep, Index, as_pytree
from ..indices.kinds import addressed_kinds
from ..indices.resolve import resolve
from .arrays import Demand, as_leaves, broadcasts, shared_varying, with_rank
from .chains import Steps
from .edits import Combine, Map, Unfit
from .rounding import call_widened, check_changes, check_rounding


@pytree
class Indexed:
    fn: Callable[..., Any]


@pytree
class OnGrad:
    fn: Callable[[Any], Any]


def indexed(fn: Callable[..., Any]) -> Indexed:
    """A plant that calls `fn(value, *steps)`, with the execution's index on each append axis.

    >>> def f(xs):
    ...     return jax.lax.map(lambda x: jh.sow(x, "x", mode="append"), xs)
    >>> jh.plant(f)({"x": jh.indexed(lambda x, step: x * step)}, jnp.ones(3))
    Array([0., 1., 2.], dtype=float32)
    """
    return Indexed(as_pytree(fn, "indexed"))


def on_grad(fn: Callable[[Any], Any]) -> OnGrad:
    """A plant that leaves a site's value alone, and applies `fn` to its gradient.

    >>> def f(x):
    ...     return 5 * jh.sow(x, "h")
    >>> clip = jh.on_grad(lambda g: jnp.clip(g, -1, 1))
    >>> float(jax.grad(lambda x: jh.plant(f)({"h": clip}, x))(0.0))
    1.0
    """
    return OnGrad(as_pytree(fn, "on_grad"))


class Target(NamedTuple):
    """What a plant is fitted to.

    Attributes:
        lanes: The lanes in which it will run. An echo's need not be those of the layout.
        staged: Whether functions must be traced now, because they will run inside a cached body.
        demand: Takes what must hold of the plant's traced values.
        addresses: Whether an index may address such an execution in the equation at hand.
    """

    execution: Execution
    layout: Layout
    lanes: tuple[Lane, ...]
    staged: bool
    demand: Demand
    addresses: Callable[[Index], bool] | None = None


class Fitted(Protocol):
    """A pytree that edits the leaves of one execution, given its place on the leading axes."""

    def reads(self, axis: int) -> bool:
        """Whether it matters where an execution is on a leading axis."""

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]: ...


class Prefitted:
    """A base for plants that we fit ourselves, such as a sweep's. They hold no function.

    Attributes:
        lost_digits: Whether it was made from host values that lose too much in 32 bits.
    """

    lost_digits: bool


def holds_no_function(plant: Any, tree: Any) -> bool:
    if isinstance(plant, Edit):
        return all(step.op != "map" for step in plant.steps)
    return isinstance(plant, Prefitted) or replaces(plant, tree)


def replaces(plant: Any, tree: Any) -> bool:
    """Whether a plant is a value. A callable one is, if it has the site's own structure."""
    if isinstance(plant, Edit | Indexed | OnGrad | Index | At | Prefitted):
        return False
    return not callable(plant) or (tree.num_nodes > 1 and jax.tree.structure(plant) == tree)


def check_digits(plant: Any, sown: Sown) -> None:
    """Checks the plant of a site whose value the host would go on with in 64 bits."""
    is_value, steps = replaces(plant, sown.tree), plant.steps if isinstance(plant, Edit) else ()
    values = jax.tree.leaves(plant if is_value else [s.operand for s in steps if s.op != "map"])
    lost = plant.lost_digits if isinstance(plant, Prefitted) else any(map(needs_64_bits, values))
    check_rounding(sown, is_value, any(step.op != "set" for step in steps), lost)


def fit(plant: Any, target: Target) -> Fitted:
    """Checks a plant against as much of the site's reaped shape as is known."""
    sown, avals = target.execution.sown, target.execution.avals
    if replaces(plant, sown.tree):
        return _fit_value(plant, target)
    if isinstance(plant, Prefitted):
        return cast(Fitted, plant)
    if isinstance(plant, Edit):
        return fit_edit(plant, target).whole
    if isinstance(plant, Index | At):
        raise Misfit(
            f"{plant!r} says where but not what. Add `.set`, `.add`, `.multiply` or `.map`."
        )
    if isinstance(plant, OnGrad):
        if sown.differentiated:  # As with `custom_vjp`, only the innermost derivative sees it.
            return GradHook(None)
        return GradHook(
            _leaf_function(plant.fn, avals, target._replace(staged=True), gradient=True)
        )
    lanes, leading = len(target.layout.lanes), len(target.layout.shape)
    if isinstance(plant, Indexed):
        _check_arity(plant.fn, leading - lanes)
        return FunctionPlant(
            _leaf_function(plant.fn, avals, target, leading - lanes), (lanes, leading)
        )
    return FunctionPlant(_leaf_function(plant, avals, target), (0, 0))


def _check_arity(fn: Callable[..., Any], steps: int) -> None:
    if signature_mismatch(fn, range(1 + steps), {}):
        raise Misfit(
            f"`jh.indexed` passes its function the value and {steps} more arguments, one for each "
            "append axis, which it does not take. Write `lambda value, *steps: ...`."
        )


def fit_edit(edit: Edit, target: Target) -> Steps:
    steps = [fit_step(step, target) for step in edit.steps]
    return Steps(steps, len(target.layout.lanes), len(target.layout.shape))


def check_edit(
    edit: Edit,
    fitted: Steps,
    execution: Execution,
    layout: Layout,
    extent: Extent,
    may_be_empty: bool,
) -> None:
    """Checks an edit again, now that all rows are known."""
    is_mixed = len({group.kind for group in extent.groups}) > 1
    for step, done in zip(edit.steps, fitted.steps, strict=True):
        kinds = addressed_kinds(step.index, extent, layout) if is_mixed else ()
        if kinds and execution.kind not in kinds:
            continue
        if isinstance(done, Unfit):
            raise Misfit(done.problem)
        addresses: Sequence[Address] = done.addresses
        if layout.append and not _is_traced_row(step.index, addresses, len(layout.lanes)):
            addresses = resolve_all(step.index, execution, layout, step.drops, wraps=False)
        if isinstance(done, Combine):
            _check_operands(step, addresses, done.values, layout)
        for address in () if step.drops or may_be_empty else addresses:
            address.check_not_empty(step.index, layout, 'mode="drop" to the edit')


def _is_traced_row(index: Index, addresses: Sequence[Address], axis: int) -> bool:
    """Whether the first append axis has a traced integer, which needs no second static check."""
    items = (index.by_axis(address.leading + len(address.shape))[axis] for address in addresses)
    return all(isinstance(item, jax.core.Tracer) and not item.ndim for item in items)


def range_checks(edit: Edit, fitted: Steps, site: str, layout: Layout) -> list[Check]:
    """What the traced indices of an edit must satisfy."""
    return [
        check
        for step, done in zip(edit.steps, fitted.steps, strict=True)
        for address in done.addresses
        for check in address.check_traced(step.index, layout, site, step.drops).values()
    ]


@pytree
class Replacement:
    """A value plant. Each array has every leading axis, or none if `leading` is 0."""

    arrays: list[Any]
    leading: int = jax.tree.static()

    def reads(self, axis: int) -> bool:
        return axis < self.leading and any(array.shape[axis] != 1 for array in self.arrays)

    def as_feed(self, lanes: int) -> Feed:
        """Rows that arrive as a scan's `xs` cost less than indexing, above all under `grad`."""
        depth = self.leading - lanes
        order = [*range(lanes, self.leading), *range(lanes)]
        arrays = [a.transpose(*order, *range(self.leading, a.ndim)) for a in self.arrays]
        return Feed(arrays if lanes and depth else self.arrays, depth)

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        return [functools.reduce(take_row, position[: self.leading], a) for a in self.arrays]


def _fit_value(plant: Any, target: Target) -> Replacement:
    (sown, avals, *_), leading = target.execution, len(target.layout.shape)
    arrays = as_leaves(plant, sown.tree, avals, "its plant", target.demand)
    check_value(arrays, avals, target.layout)
    check_changes(sown, arrays, target.demand)
    pairs = list(zip(arrays, avals, strict=True))
    if any(n != 1 for a, aval in pairs for n in a.shape[: max(a.ndim - aval.ndim, 0)]):
        return Replacement(
            [jnp.asarray(with_rank(a, leading + aval.ndim)) for a, aval in pairs], leading
        )
    return Replacement(
        [a.reshape(a.shape[leading:]) if a.ndim > aval.ndim else a for a, aval in pairs], 0
    )


def check_value(
    arrays: Sequence[Any], avals: Sequence[Aval], layout: Layout, what: str = "its plant"
) -> None:
    for array, aval in zip(arrays, avals, strict=True):
        if not _value_fits(array.shape, aval.shape, layout):
            full = f", or to the reaped shape {layout.describe(aval.shape)} with all its axes"
            data = " An axis that depends on data (?) takes size 1." * (None in layout.append)
            raise Misfit(
                f"{what} has shape {list(array.shape)}, but must broadcast to one execution's "
                f"shape {list(aval.shape)}{full if layout.shape else ''}.{data}"
            )


def _value_fits(shape: tuple[Any, ...], own: tuple[Any, ...], layout: Layout) -> bool:
    if len(shape) <= len(own):
        return broadcasts(shape, own)
    full = [*layout.shape, *own]
    if len(shape) != len(full):
        return False
    for axis, size in enumerate(layout.shape):
        if layout.is_growing(axis) and size is not None and not _is_less(shape[axis], size):
            full[axis] = shape[axis]
    return broadcasts(shape, full)


def _is_less(a: Any, b: Any) -> bool:
    return isinstance(a, int) and isinstance(b, int) and a < b


@pytree
class FunctionPlant:
    """A function plant, which gets the indices on the leading axes in the range `axes`."""

    fn: Callable[..., list[Any]]
    axes: tuple[int, int] = jax.tree.static()

    def reads(self, axis: int) -> bool:
        return axis in range(*self.axes)

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        steps, varying = position[slice(*self.axes)], shared_varying(leaves)
        if not all(_jax.varying(step) <= varying for step in steps):
            raise Misfit(per_lane_message("it", "a `shard_map`"))
        if varying:  # As it was staged.
            steps = [_jax.vary(as_index(step), varying) for step in steps]
        return self.fn(list(leaves), *steps)


@pytree
class GradHook:
    """Applies `fn` to the cotangents. It is None at a sow whose echo does that."""

    fn: Callable[[list[Any]], list[Any]] | None

    def reads(self, axis: int) -> bool:
        return False

    def __call__(self, leaves: Sequence[Any], position: Sequence[Any]) -> list[Any]:
        if self.fn is None:
            return list(leaves)
        floats = [is_inexact(leaf) for leaf in leaves]
        return filled(floats, _hook_gradient(self.fn, chosen(floats, leaves)), leaves)


@jax.custom_vjp
def _hook_gradient(fn: Any, xs: list[Any]) -> list[Any]:
    return xs


_hook_gradient.defvjp(lambda fn, xs: (xs, fn), lambda fn, cts: (None, fn(cts)))


def resolve_all(
    index: Index, execution: Execution, layout: Layout, drops: bool = False, wraps: bool = True
) -> list[Address]:
    return [resolve(index, layout, aval.shape, drops, wraps) for aval in execution.avals]


def check_same_executions(index: Index, addresses: Sequence[Address]) -> None:
    if len({(a.spans, a.owned_shape) for a in addresses}) > 1:
        raise Misfit(
            f"the leaves of its value differ in rank, so {index!r} picks other executions for "
            "some than for the rest. Spell out the `...`, or sow the leaves apart."
        )


def fit_step(step: EditStep, target: Target) -> Combine | Map | Unfit:
    try:
        return _fit_step(step, target)
    except Misfit as error:
        if target.addresses is None or target.addresses(step.index):
            raise
        return Unfit(str(error))


def _fit_step(step: EditStep, target: Target) -> Combine | Map:
    (sown, avals, *_), layout = target.execution, target.layout
    addresses = resolve_all(step.index, target.execution, layout, step.drops)
    addresses = [address.searchable(layout) for address in addresses]
    if step.op == "map":
        check_same_executions(step.index, addresses)
        parts = part_avals(addresses, target.lanes, avals)
        return Map(addresses, _leaf_function(step.operand, parts, target))
    values = as_leaves(step.operand, sown.tree, avals, f"the value of {step!r}", target.demand)
    _check_operands(step, addresses, values, layout)
    check_changes(sown, values, target.demand)
    values = [jnp.asarray(v) if v.ndim else v for v in values]
    site = str(sown) if sown.rounding >= Rounding.HARMLESS and step.op != "set" else ""
    return Combine(addresses, values, step.op, rounded_site=site)


def _check_operands(
    step: EditStep, addresses: Sequence[Address], values: Sequence[Any], layout: Layout
) -> None:
    for address, value in zip(addresses, values, strict=True):
        if step.op != "set" and not jnp.issubdtype(value.dtype, np.number):
            raise Misfit(f"{step!r} needs numbers, but the site holds {value.dtype}. Use `.set`.")
        shape = address.result_shape(layout)
        given = [*[1] * len(shape), *value.shape][value.ndim :]
        growing = [isinstance(dim, int) and layout.is_growing(dim) for dim in address.dims]
        if not broadcasts(value.shape, filled(growing, chosen(growing, given), shape)):
            addressed = ", ".join("?" if n is None else str(n) for n in shape)
            raise Misfit(
                f"the value of {step!r} has shape {list(value.shape)}, which does not broadcast "
                f"to the [{addressed}] that it addresses in {layout.describe(address.shape)}."
            )


def part_avals(
    addresses: Sequence[Address], lanes: Sequence[Lane], avals: Sequence[Aval]
) -> list[Aval]:
    """The types of what one entry addresses in each leaf."""
    if all(address.takes_all() for address in addresses):
        return list(avals)
    return stage(_read_parts, lanes, jax.tree.map(jax.typeof, addresses), list(avals)).avals


def _read_parts(addresses: Sequence[Address], leaves: Sequence[Any]) -> list[Any]:
    """Any entry will do, to learn the types."""
    return [
        address.read(x, {axis: i.sum(0, np.int32) for axis, i in address.entry_parts().items()})
        for address, x in zip(addresses, leaves, strict=True)
    ]


def _leaf_function(
    fn: Callable[..., Any],
    avals: Sequence[Aval],
    target: Target,
    steps: int = 0,
    gradient: bool = False,
) -> Callable[..., list[Any]]:
    """Turns a user's function of a value into one from leaves to leaves of the same types.

    For a `gradient` those are only the inexact leaves, and `fn` sees zeros for the others.
    """
    sown = target.execution.sown
    used = [is_inexact(aval) or not gradient for aval in avals]
    fn = scoped(fn, sown.name.scope, sown.absolute)
    advice = "A function plant gets only the value. For its step too, wrap it in `jh.indexed`."
    call = under(target.execution.settings, lambda *args: call_or_explain(fn, args, {}, advice))

    if sown.rounding in (Rounding.UNUSED, Rounding.HARMLESS) and not gradient:
        call = functools.partial(call_widened, call, sown)

    def demand(ok: Any, problem: str) -> None:
        require(Check(ok, f"{sown}: {problem}"))  # It may be deep in a loop, far from any result.

    def apply(leaves: list[Any], *steps: Any) -> list[Any]:
        others = [
            None if u else jnp.zeros(a.shape, a.dtype) for a, u in zip(avals, used, strict=True)
        ]
        value = jax.tree.unflatten(sown.tree, filled(used, leaves, others))
        result = call(value, *steps)
        if not all(used):
            result = jax.tree.unflatten(
                sown.tree, filled(used, chosen(used, sown.tree.flatten_up_to(result)), others)
            )
        outs = as_leaves(result, sown.tree, avals, "what its function plant returns", demand)
        if not all(broadcasts(x.shape, aval.shape) for x, aval in zip(outs, avals, strict=True)):
            raise Misfit(
                f"its function plant takes {describe(sown.tree, avals)} but returns "
                f"{describe(sown.tree, outs)}. The rest of the program needs the same shape."
            )
        return chosen(used, [conform(x, aval) for x, aval in zip(outs, avals, strict=True)])

    if not target.staged:
        return apply
    step = index_aval((), avals, shared_varying(avals))
    return stage(apply, target.lanes, chosen(used, avals), *[step] * steps)
