"""Traces a call with whatever arguments it takes, and later runs it from the edited jaxpr.

Unless something is planted, the call returns what it would untraced, and makes the same updates to
models. Floats and NumPy arrays would be rounded by tracing, so they are passed as proxies.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import take_current_trace

from .. import _host, _jax
from .._base import (
    NEEDS_VALUES,
    Setting,
    UnsupportedError,
    caller,
    is_jax_array,
    pairs_of_containers,
    partition,
)
from .._frameworks import (
    Loan,
    mask_of,
    reachable,
    trace_state,
    unrewritten,
    with_mask,
)
from .._interpreter import as_jax_array, is_concrete
from .._jax import Jaxpr
from .._program import with_equations
from .hooks import install_tap_hooks
from .originals import Originals
from .patterns import Patterns
from .surroundings import ArgumentAge


class TracedCall:
    """Traces `f` on these arguments. Its Python code runs here, once.

    Args:
        editable: Whether a harvest may plant the sites, or take their gradients.
        patterns: What is looked for. Sites with a colon may lie outside any scope.

    Attributes:
        ages: For each input of the jaxpr, a key that sorts likelier activations last.
        lacks_data: Whether the likeliest of all got no input, since `f` had to have the original.
        follower: What recorded the arithmetic on floats and NumPy arrays.
    """

    jaxpr: Jaxpr
    ages: tuple[ArgumentAge, ...]
    lacks_data: bool
    follower: _host.Follower

    def __init__(
        self,
        f: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        editable: bool,
        patterns: Patterns,
    ) -> None:
        install_tap_hooks()
        self._loan = loan = Loan(f, args, kwargs)
        values = [*args, *kwargs.values()]
        # The last positional argument is the likeliest to be data. Keywords are masks and the like.
        ranks = [*range(len(args)), *range(-1, -1 - len(kwargs), -1)]
        numbers = _numbers(values)

        def split(is_kept: Callable[[Any], bool]) -> list[Any]:
            def of(x: Any, is_number: bool) -> Any:
                return partition(
                    x,
                    lambda node: (is_number or _is_array(node)) and not is_kept(node),
                    lambda node: is_kept(node) or loan.holds(node),
                )

            return list(map(of, values, numbers))

        parts = split(lambda _: False)
        kept = Originals(f, values, [x for leaves, _ in parts for x in leaves], loan.holds)
        ages = every_age = _ages(values, numbers, ranks, parts)
        if kept.keeps_any:
            ages = _ages(values, numbers, ranks, parts := split(kept.keeps))
        stand_ins, data = dict.fromkeys(kept.merged), max(every_age, default=None)
        self.ages, self.lacks_data = ages, bool(data and data.is_array and data not in ages)
        originals = [leaf for leaves, _ in parts for leaf in leaves]
        self._operands = [x if is_jax_array(x) else _host.snapshot(x) for x in originals]

        is_nested = _jax.keeping_scopes.value  # The `tap` around this one gets a copy.
        suffixes = bool(patterns.suffixes) or (is_nested and not _jax.scopes_only.value)
        arguments = _jax.wanted_arguments(patterns.arguments | _jax.wanted_arguments.value)
        outer, is_differentiated = _jax.run_eagerly.get()
        is_eager = _jax.staging_trace() in (None, outer)
        is_differentiated |= not is_concrete()
        self._is_transformed = is_eager and is_differentiated

        def stand_in(x: Any, known: Any, tracer: Any) -> Any:
            if (found := stand_ins.get(id(x))) is None:
                found = _stand_in(self.follower, x, known, tracer)
                if id(x) in stand_ins:
                    stand_ins[id(x)] = found
            return found

        def flat(*tracers: Any) -> list[Any]:
            outermost = trace_state()

            def may_change() -> bool:
                # A `jit` or a loop hides the scopes around it.
                return editable and bool(
                    suffixes or _jax.current_scopes() or trace_state() != outermost
                )

            self.follower = follower = _host.Follower(may_change, opaque=True, names=suffixes)
            with take_current_trace() as trace:
                own = Setting(unrewritten, None if is_nested else trace)
                eager = Setting(_jax.run_eagerly, (trace if is_eager else None, is_differentiated))
            with follower.following(), own, eager:
                leaves = map(stand_in, originals, self._operands, tracers)
                copies = [rebuild(leaves) for _, rebuild in parts]
                keywords = dict(zip(kwargs, copies[len(args) :], strict=True))
                pairs = itertools.chain(*map(pairs_of_containers, copies, values))
                return self._flattened(
                    loan.call(lambda: f(*copies[: len(args)], **keywords), pairs)
                )

        avals = [jax.typeof(x) for x in self._operands]
        try:
            with _jax.keeping_scopes(True), _jax.scopes_only(not suffixes), arguments:
                self.jaxpr = _with_room(_jax.trace, flat, avals)
        except NEEDS_VALUES as error:
            raise _untraceable(error) from error

    def _flattened(self, result: Any) -> list[Any]:
        outs, self._rebuild = partition(result, _is_traced, self._loan.holds)
        self._on_host = [_host.plain(x) if _host.is_proxy(x) else None for x in outs]
        self._may_change = list(map(_host.may_change, outs))
        masks, self._rebuild_masks = partition([*map(mask_of, outs)], _is_tracer)
        return [*masks, *(0 if _host.is_lost(x) else _host.twin_of(x) for x in outs)]

    def run(self, jaxpr: Jaxpr) -> Any:
        """Evaluates a jaxpr of the same type, and gives models their updates."""
        if self._is_transformed:
            jaxpr = with_equations(jaxpr, [*map(_jax.as_called, jaxpr.eqns)], jaxpr.jaxpr.outvars)
        with self._loan.pending():
            outs = iter(_with_room(_jax.evaluate, jaxpr, *self._operands))
        masks = self._rebuild_masks(map(as_jax_array, outs))
        out, updates = self._rebuild([*map(_result, outs, masks, self._on_host, self._may_change)])
        self._loan.repay(updates)
        if any(map(_is_left_behind, reachable(out))):
            raise UnsupportedError(
                "The tapped function returns arrays inside an object that is no pytree, where "
                "`tap` cannot put their values. Return them in a tuple or a dict, or register the "
                f"class with `jax.tree_util`. (Called at {caller()}.)"
            )
        return out


def why_unfollowed(arguments: Any) -> str:
    """A sentence for an error, if an argument holds NumPy integers that JAX cannot."""

    def is_too_large(x: Any) -> bool:
        is_numpy = type(x) is np.ndarray or isinstance(x, np.generic)
        return is_numpy and x.dtype.kind in "iu" and not _host.can_follow(_host.plain(x))

    if not (found := partition(arguments, is_too_large)[0]):
        return ""
    return (
        f" An argument is a NumPy array of {found[0].dtype} with integers that need more than 32 "
        "bits, so a scope that computes only on it is no site. Set `jax_enable_x64`, or subtract "
        "an offset first."
    )


def _ages(
    values: Sequence[Any], numbers: Sequence[bool], ranks: Sequence[int], parts: Sequence[Any]
) -> tuple[ArgumentAge, ...]:
    return tuple(
        ArgumentAge(not is_number, leaf is x, -len(leaves), rank, i)
        for x, is_number, rank, (leaves, _) in zip(values, numbers, ranks, parts, strict=True)
        for i, leaf in enumerate(leaves)
    )


def _stand_in(follower: _host.Follower, x: Any, known: Any, tracer: Any) -> Any:
    """What the function gets in the place of a leaf of its arguments."""
    if x is not known:
        return follower.follow(x, known, tracer)
    follower.learn(tracer := with_mask(tracer, mask_of(x)), x)
    return tracer


def _result(out: Any, mask: Any, on_host: Any, may_change: bool) -> Any:
    """What Python or NumPy computed is returned as it is, unless a plant has reached it."""
    if on_host is not None and (not may_change or _is_unchanged(out, on_host)):
        return on_host
    return with_mask(as_jax_array(out), mask)


def _is_unchanged(out: Any, on_host: Any) -> bool:
    if isinstance(out, jax.core.Tracer):
        return False
    return np.asarray(out).tobytes() == _host.snapshot(on_host).tobytes()


def _is_left_behind(x: Any) -> bool:
    return _host.is_opaque(x) or (_is_tracer(x) and not _jax.is_alive(x))


def _with_room(f: Callable[..., Any], *args: Any) -> Any:
    return f(*args)


# CPython keeps frames in chunks of 16 KiB, and maps and unmaps one each time that calls cross the
# end of another. A model's deep calls may do that for every operation, which doubles the time to
# trace it. A frame of just over 128 KiB gets a chunk of 256 KiB, with room for all of those.
_with_room.__code__ = _with_room.__code__.replace(co_stacksize=2**14)


def _numbers(values: Sequence[Any]) -> list[bool]:
    """Which arguments are scalars to follow. Integers count only if there is no float or array."""
    kinds = [
        np.asarray(x).dtype.kind if _host.can_follow(x) and not np.ndim(x) else "" for x in values
    ]
    has_data = {"f", "c"} & set(kinds) or partition(values, _is_array)[0]
    return [kind in (("f", "c") if has_data else ("i", "u")) for kind in kinds]


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or (type(x) is np.ndarray and x.ndim > 0 and _host.can_follow(x))


def _is_traced(x: Any) -> bool:
    return _is_tracer(x) or _host.is_proxy(x)


def _is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer) and is_jax_array(x)


def _untraceable(error: Exception) -> Exception:
    """A refusal that is also JAX's own error, which code written for `jit` may catch."""
    kind = type("UntraceableError", (UnsupportedError, type(error)), {"__init__": _plain_init})
    return kind(
        "`tap` has to trace its function, as `jit` does, but this one needs the value of an array. "
        "Use `jax.lax.cond` and the like, or tap only the part that can be traced. If the array "
        "is an index into a NumPy array, pass that through `jnp.asarray`. "
        f"(Called at {caller()}.) JAX said: {error}"
    )


def _plain_init(self: Exception, message: str) -> None:
    Exception.__init__(self, message)
