"""`view`: a site that holds a function of a tapped value, and the way back from a plant of it.

`tap` inserts a sow with a private tag where a view looks. A handler turns each of those into

    y, is_touched = sow(fn(x), False)
    x = inverse(y) if is_touched else x

The harvest sets the flag at the executions that it edits or probes, so the others keep their values
and derivatives exactly. What `fn` closes over reaches loops and calls as the handler's constants.
"""

import contextlib
import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive, valid_jaxtype

from .. import _jax
from .._base import HarvestError, NonInvertibleError, UsageError, caller, check_options, pytree
from .._interpreter import (
    Check,
    Claim,
    Context,
    Frame,
    Handler,
    Lane,
    Outermost,
    Policy,
    Staged,
    explicit_mesh,
    interpret,
    is_inexact,
    on_mesh,
    require,
    stage,
    under,
)
from .._inverse import in_domain, parse, preimage
from .._jax import Aval, Params
from .._runtime import OURS, Execution, Flaw, Misfit, Sown, blame, conform, describe, sow_p, strong


@dataclasses.dataclass(frozen=True, eq=False)
class View:
    """What `jh.view` returns. `source` is the line that made it."""

    patterns: tuple[str, ...]
    fn: Callable[[Any], Any]
    options: Mapping[str, Any]
    source: str

    def __repr__(self) -> str:
        return f"jh.view({', '.join(map(repr, self.patterns))}, ...)"


def view(pattern: str | Iterable[str], fn: Callable[[Any], Any], **options: Any) -> View:
    """Makes a site of `fn(value)`, as a value of `tap`'s `{name: pattern}`.

    A reap gives `fn(value)`. A plant edits that, and the program goes on with the inverse of `fn`,
    which is derived as by `jh.inverse`. Executions that no plant touches go on exactly as before.

    >>> def f(x):
    ...     with jax.named_scope("merged"):
    ...         return x + 1
    >>> tapped = jh.tap(f, {"heads": jh.view("merged", lambda z: z.reshape(2, 3))})
    >>> jh.reap(tapped)(jnp.arange(6))["heads"].shape
    (1, 2, 3)
    >>> jh.plant(tapped)({"heads": jh.at[0, 1].set(0)}, jnp.arange(6))
    Array([1, 2, 3, 0, 0, 0], dtype=int32)

    Args:
        pattern: A pattern of `tap`, or several.
        fn: A function from one execution's value to a pytree of arrays. It may close over traced
            arrays. If it has no inverse, the site can only be read. See [Views](views.md).
        **options: `assume` and `domain`, as for `jh.inverse`.
    """
    usage = "as in `jh.view('**/mlp', lambda h: h @ basis)`"
    if callable(pattern):
        raise UsageError(f"`view` takes the pattern first and the function second, {usage}.")
    if not callable(fn):
        raise UsageError(f"`view` takes a function of the value, {usage}, but got {fn!r:.60}.")
    check_options(options, ("assume", "domain"), "view")
    parse(options, "view")
    return View(tuple(listed(pattern, "`view` takes a pattern or several")), fn, options, caller())


def listed(patterns: Any, takes: str) -> list[str]:
    """A pattern or several, as a list. `takes` says what the argument may be, for an error."""
    many = isinstance(patterns, Iterable) and not isinstance(patterns, str | bytes | Mapping)
    items = list(patterns) if many else [patterns]
    for pattern in items:
        if isinstance(pattern, View):
            raise UsageError(
                "A view is the whole value of one name in the `scopes` of `tap`, as in "
                "`jh.tap(f, {'heads': jh.view(pattern, fn)})`. For several patterns, pass `view` a "
                "list. For two functions, compose them."
            )
        if not isinstance(pattern, str) or not pattern:
            raise UsageError(
                f"{takes}, and a pattern is a non-empty string, but got {pattern!r:.60}."
            )
    if not items:
        raise UsageError(f"{takes}, but got an empty list of patterns.")
    return items


@dataclasses.dataclass(frozen=True)
class ViewTag:
    """The tag of a sow that stands for the view with this name, whose site has the tag `tag`."""

    name: str
    tag: Hashable
    may_be_planted: bool


def viewing(views: Mapping[str, View], run: Callable[[], Any]) -> Any:
    """Calls `run`, whose sows with a `ViewTag` become these views' sites."""

    @contextlib.contextmanager
    def prepare(frame: Frame, equation: Outermost) -> Iterator[None]:
        for name, tally in equation.survey.items():
            traced = frame.consts.setdefault(name, OrderedDict())
            for use in tally.uses:
                sown, avals = use.info.sown, use.info.avals
                if avals and (key := _type_of(use.info)) not in traced:
                    with blame(sown), on_mesh(explicit_mesh(avals, use.lanes, equation.values)):
                        traced[key] = _trace(views[sown.tag.name], use.info, use.lanes)
        yield

    return interpret(Frame(Context(_Viewer())), run, prepare)


class _Type(NamedTuple):
    """Equal for executions that can share one trace of a view."""

    tree: Any
    avals: tuple[Aval, ...]
    editable: bool


def _type_of(execution: Execution) -> _Type:
    avals = tuple(aval.update(weak_type=False) for aval in execution.avals)
    return _Type(execution.sown.tree, avals, execution.sown.editable)


@pytree
class _TracedView:
    """A view's function on one type of value, and its inverse if a harvest may need that.

    Attributes:
        inside: Whether a value is within its `domain`, if it has one.
        only_moves: Whether it just rearranges elements, so that a round trip changes nothing.
        mixes: Whether an element of the view depends on several of the value.
        refusal: Why there is no inverse.
    """

    there: Staged
    back: Staged | None = None
    inside: Staged | None = None
    only_moves: bool = jax.tree.static(default=False)
    mixes: bool = jax.tree.static(default=True)
    refusal: str = jax.tree.static(default="")


def _trace(view: View, execution: Execution, lanes: Sequence[Lane]) -> _TracedView:
    tree, avals, editable = _type_of(execution)
    x = jax.tree.unflatten(tree, avals)
    there = under(execution.settings, stage)(functools.partial(_call, view), lanes, x)
    if not editable:
        return _TracedView(there)
    kinds = []

    def back(y: Any) -> list[Any]:
        found = preimage(view.fn, x, y, view.options)
        kinds.append((found.only_moves, found.mixes))
        return found.leaves

    y, inside = jax.tree.unflatten(there.program.out_tree, there.avals), None
    try:
        inverse = under(execution.settings, stage)(back, lanes, y)
    except NonInvertibleError as error:
        return _TracedView(
            there,
            refusal=f"its view (made at {view.source}) has no inverse, so it can only be read: not "
            f"planted, swept, cut or differentiated. {error} To edit a part of a value, view all "
            "of it and choose the part with `jh.at`.",
        )
    if view.options.get("domain") is not None:
        inside = under(execution.settings, stage)(lambda x: in_domain(x, view.options), lanes, x)
    return _TracedView(there, inverse, inside, *kinds[-1])


def _call(view: View, x: Any) -> Any:
    leaves, tree = jax.tree.flatten(x)
    start = f"the function of its view (made at {view.source})"
    try:
        y = view.fn(x)
    except HarvestError:
        raise
    except Exception as error:
        raise Misfit(
            f"{start} fails on {describe(tree, leaves)}. It is traced on one execution's value, "
            f"without the axes of loops and maps. {type(error).__name__}: {error}"
        ) from error
    if not (arrays := jax.tree.leaves(y)) or not all(map(valid_jaxtype, arrays)):
        raise Misfit(f"{start} must return arrays, but returns {y!r:.60}.")
    return jax.tree.map(jnp.asarray, y)


_UNLIKE = Flaw(
    "nothing",
    "a custom derivative rule computes it with another type than its function does, so its view "
    "does not apply. Differentiate outside the harvest, or leave the site out.",
)

_NO_PREIMAGE = (
    "its view gives the planted value for no input, or for several. Plant finite values in the "
    "range of the view's function, and check that a basis is not singular."
)

_OUTSIDE = (
    "the value that its view is of lies outside the view's `domain`, so the inverse would lead "
    "back to another value. Use a function that is one-to-one on all that the site can hold."
)

_SURPLUS = (
    "its view has more numbers than the value that it is of, so most changes of it have no "
    "preimage, and it has no gradient. Take the gradient of a view that keeps the size, or use an "
    "exact sweep."
)


@dataclasses.dataclass(frozen=True)
class _Viewer(Handler):
    """Replaces each sow that has a `ViewTag`. Its constant holds the view, traced for each type."""

    policy = Policy(
        stateless=False,
        sieve=OURS,
        consts_in_rules=True,
        alters=lambda traced: any(one.back for one in traced.values()),
        advice_on_rules="View a value outside that function, or hold the arrays that the view "
        "closes over still, with `lax.stop_gradient`.",
    )

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is not sow_p or type((sown := params["sown"]).tag) is not ViewTag:
            return None
        return Claim(sown.tag.name, Execution(sown, tuple(avals)), writes=False)

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        sown = params["sown"].but(tag=params["sown"].tag.tag)
        unchanged = args if sown.editable else []
        traced = frame.consts.get(claim.key, {}).get(_type_of(claim.info))
        if traced is None:
            _read(sown, None, sown.flaw if not args else _UNLIKE)
            return unchanged
        with blame(sown), on_mesh(explicit_mesh(claim.info.avals, ())):
            y = traced.there(*map(strong, args))
            if sum(x.size for x in traced.there.avals) > sum(x.size for x in claim.info.avals):
                sown = sown.but(no_gradient=_SURPLUS)
            if traced.back is None:
                _read(sown, y, Flaw("read", traced.refusal) if traced.refusal else sown.flaw)
                return unchanged
            return self._edited(sown, traced, claim.info, args, y)

    def _edited(
        self, sown: Sown, traced: Any, execution: Execution, xs: list[Any], y: Any
    ) -> list[Any]:
        def typed(leaves: Sequence[Any]) -> list[Any]:
            return list(map(conform, leaves, execution.avals))

        ys, tree = jax.tree.flatten(y)
        if traced.only_moves:
            return typed(traced.back(*sow_p.bind(*ys, sown=sown.but(tree=tree))))
        no = _jax.vary(np.False_, _jax.varying_axes(ys))
        flagged = sown.but(tree=jax.tree.structure((y, 0)), flagged=True)
        *edited, is_touched = sow_p.bind(*ys, no, sown=flagged)

        def restored() -> tuple[list[Any], Any]:
            found = typed(traced.back(*edited))
            same = [_all(map(_same_bits, ys, edited))] * len(xs)
            if not traced.mixes:  # An element that the edit spared need not make the round trip.
                unedited = zip(same, found, typed(traced.back(*lax.stop_gradient(ys))), strict=True)
                same = [whole | (a == b) for whole, a, b in unedited]
            found = [*map(_keeping, same, typed(xs), found)]
            # The inverse marks a failure with NaN.
            return found, conform(_lack_nan(found) | ~_lack_nan(edited), jax.typeof(no))

        if isinstance(is_touched, jax.core.Tracer):
            with _jax.marked(_jax.OUR_COND):
                found, ok = lax.cond(is_touched, restored, lambda: (typed(xs), ~no))
        else:
            found, ok = restored() if is_touched else (xs, True)
        if cast(ViewTag, execution.sown.tag).may_be_planted:
            require(Check(ok, f"{sown}: {_NO_PREIMAGE}"), sown.tag)
        if traced.inside:
            is_inside = traced.inside(*map(strong, xs)) | ~_lack_nan(xs)
            require(Check(is_inside | jnp.logical_not(is_touched), f"{sown}: {_OUTSIDE}"), sown.tag)
        return found


def _read(sown: Sown, y: Any, flaw: Flaw | None) -> None:
    leaves, tree = jax.tree.flatten(y)
    sow_p.bind(*leaves, sown=sown.but(tree=tree, flaw=flaw, editable=False, saved=False))


def _all(flags: Iterable[Any]) -> Any:
    return functools.reduce(operator.and_, flags, np.True_)


def _lack_nan(arrays: list[Any]) -> Any:
    return _all(~jnp.isnan(x).any() for x in arrays if is_inexact(x))


def _same_bits(a: Any, b: Any) -> Any:
    if jnp.iscomplexobj(a):
        return _same_bits(a.real, b.real) & _same_bits(a.imag, b.imag)
    if is_inexact(a):
        a, b = (lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}") for x in (a, b))
    return (a == b).all()


@jax.custom_jvp
def _keeping(is_same: Any, old: Any, new: Any) -> Any:
    """`new`, which only rounding tells from `old` where `is_same`. Its tangent may differ."""
    return lax.select(is_same, old, new)


@_keeping.defjvp
def _keeping_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return _keeping(*primals), tangents[2]
