"""`handle`, which calls the user's functions in place of some primitives, and threads a state."""

import contextlib
import dataclasses
import operator
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from .. import _jax
from .._base import (
    UnsupportedError,
    UsageError,
    call_or_explain,
    caller,
    check_not_lazy,
    transformation,
    with_leading,
)
from .._frameworks import guarding, watched
from .._interpreter import (
    Claim,
    Context,
    Frame,
    Handler,
    Operands,
    Outermost,
    Policy,
    SharedCells,
    Staged,
    Use,
    as_jax_array,
    explicit_mesh,
    interpret,
    is_wide,
    on_mesh,
    stage,
    widened,
)
from .._jax import Aval, Params
from .._program import registering_hint
from .._runtime import Replay, install_hooks
from .primitives import HandlerKeys, UserHandler, UserHandlers, checked_rules
from .results import Equation, checked_results, checked_state, misfit, varies

_STATE = "state"
# These hold a jaxpr that only says how to combine two numbers, so its equations are not handled.
# In a plain `scatter`, `reduce` or `reduce_window`, that is a function of the user's.
_COMBINERS = ("scatter-", "scatter_", "select_and_")


@transformation("jh.handle(f, handlers)(state, x)")
def handle(
    f: Callable[..., Any], /, handlers: Mapping[Primitive | str, UserHandler]
) -> Callable[..., tuple[Any, Any]]:
    """Turns `f` into a function of `(state, *args, **kwargs)` that returns `(out, state)`.

    Each equation of a handled primitive is replaced by a call of its handler, in the order of
    execution and inside all control flow. A handler's own operations are not handled.

    >>> def count(calls, x, **params):
    ...     return jax.lax.sin_p.bind(x, **params), calls + 1
    >>> def f(x):
    ...     return jax.lax.while_loop(lambda x: x > 0.5, jnp.sin, x)
    >>> int(jh.handle(f, {"sin": count})(0, 1.0)[1])
    9

    Args:
        f: Any function.
        handlers: From a primitive, or its name, to `handler(state, *inputs, **params)`, which
            returns what `bind` would, and the next state. The state is a pytree of arrays whose
            types do not change.

    Raises:
        HarvestError: If a handler changes a type, or a handled equation cannot be reached. See
            [Writing a handler](handlers.md#what-is-refused).
    """
    rules = checked_rules(handlers)

    def wrapper(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not args:
            raise UsageError("The state must be the first positional argument: keywords go to `f`.")
        advice = "The state comes before the arguments of `f`: `handle(f, handlers)(state, *args)`."
        out, state = _HandleCall(rules, args[0]).run(
            lambda: call_or_explain(f, args[1:], kwargs, advice)
        )
        check_not_lazy(out, (args, kwargs), "`handle`")
        return out, state

    return with_leading(f, watched(wrapper), "state")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class _StagedHandlers:
    """For each equation, a function from the state and the inputs to the results and the state."""

    rules: Mapping[Equation, Any]
    altering: bool = dataclasses.field(default=False, metadata={"static": True})


def _on_devices(frame: Frame, claim: Claim, operands: Operands) -> bool:
    rule = frame.consts[_STATE].rules[claim.info]
    jaxpr, count = rule.program.jaxpr, rule.program.out_tree.children()[0].num_leaves
    outs = operands.results_of(jaxpr)
    state, before = jaxpr.outvars[count:], jaxpr.invars[len(rule.consts) :]
    if any(outs[count:]) or (operands.apart and any(map(operator.is_not, state, before))):
        raise varies(claim.info)
    return any(outs[:count]) and not any(operands.varying)


@dataclasses.dataclass(frozen=True)
class _Handled(Handler):
    """Claims the handled equations. They all share one cell, which holds the user's state."""

    keys: HandlerKeys

    policy = Policy(
        stateless=False,
        enters_jax_functions=True,
        in_replay=Replay(),
        alters=lambda plan: plan.altering,
        advice_on_rules="Differentiate inside `handle`, so that it sees the rule's own operations.",
        shared_cells=SharedCells(_on_devices),
    )

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if self.keys.of(primitive) is None:
            return None
        equation = Equation(primitive, tuple(params.items()), tuple(avals))
        return Claim(
            _STATE, equation, may_hide=True
        )  # `_HandleCall` refuses, naming the primitive.

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        rule = frame.consts[_STATE].rules[claim.info]
        outs, frame.cells[_STATE] = rule(frame.cells[_STATE], list(map(as_jax_array, args)))
        return outs


class _HandleCall:
    """One call of a handled function. A handler is traced for each equation inside a body."""

    def __init__(self, rules: UserHandlers, state: Any) -> None:
        for leaf in jax.tree.leaves(state):
            if not jax.extend.core.valid_jaxtype(leaf):
                raise UsageError(f"The state must be a pytree of arrays, but holds {leaf!r:.60}.")
        self._rules, self._frame = rules, Frame(Context(_Handled(rules.keys)))
        self._frame.cells[_STATE] = jax.tree.map(as_jax_array, state)

    def run(self, f: Callable[[], Any]) -> tuple[Any, Any]:
        install_hooks()
        with guarding():
            out = interpret(self._frame, lambda: self._rules.watching(f), self._prepare)
        return out, self._frame.cells[_STATE]

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, outermost: Outermost) -> Iterator[None]:
        uses = outermost.survey[_STATE].uses if _STATE in outermost.survey else ()
        uses = tuple(filter(_is_reachable, uses))
        meshes = (explicit_mesh((), use.lanes, outermost.values) for use in uses)
        wide = any(is_wide(use.info.avals) for use in uses)
        with on_mesh(next(filter(None, meshes), None)), widened(wide):
            if outermost.direct:
                frame.consts[_STATE] = _StagedHandlers({u.info: self._rule(u.info) for u in uses})
            else:
                frame.consts[_STATE] = self._staged(frame, uses)
            yield

    def _staged(self, frame: Frame, uses: Sequence[Use]) -> _StagedHandlers:
        """Traces the handlers, and again if they promote a weakly typed state, as `scan` does."""
        leaves, tree = jax.tree.flatten(frame.cells[_STATE])
        rules: dict[Equation, Any] = OrderedDict()
        for use in uses:
            avals = [_jax.type_inside(jax.typeof(x), use.lanes) for x in leaves]
            state = jax.tree.unflatten(tree, avals)
            rule = stage(self._rule(use.info), use.lanes, state, list(use.info.avals))
            after = rule.avals[len(rule.avals) - len(leaves) :]
            if [(a.dtype, a.weak_type) for a in after] != [(a.dtype, a.weak_type) for a in avals]:
                pairs = zip(leaves, after, strict=True)
                promoted = [_jax.convert(x, a.dtype, a.weak_type) for x, a in pairs]
                frame.cells[_STATE] = jax.tree.unflatten(tree, promoted)
                return self._staged(frame, uses)
            rules[use.info] = rule
        return _StagedHandlers(rules, any(_alters(*pair) for pair in rules.items()))

    def _rule(self, equation: Equation) -> Callable[[Any, list[Any]], tuple[list[Any], Any]]:
        primitive, (handler, params) = equation.primitive, self._rules.handler(equation)

        def rule(state: Any, inputs: list[Any]) -> tuple[list[Any], Any]:
            advice = (
                f"The handler of `{primitive.name}` gets the state, {len(inputs)} operands and the "
                f"keywords {list(params)}. Write `lambda state, *operands, **params: ...`."
            )
            result = call_or_explain(handler, (state, *inputs), params, advice)
            if not isinstance(result, tuple) or len(result) != 2:
                raise misfit(equation, f"must return `(result, state)`, but returns {result!r:.60}")
            return checked_results(equation, result[0]), checked_state(equation, state, result[1])

        return rule


def _is_reachable(use: Use) -> bool:
    if use.hidden_in and not use.hidden_in.startswith(_COMBINERS):
        raise UnsupportedError(
            f"{use.info} is inside `{use.hidden_in}`, which jaxharvest cannot enter. Give that "
            f"primitive a handler of its own.{registering_hint(use.hidden_in)} "
            f"(Called at {caller()}.)"
        )
    if any(lane.kind == "vmap" for lane in use.lanes):
        raise UnsupportedError(
            f"{use.info} shares a `cond`, `while_loop` or `shard_map` under `vmap` with a site or "
            "state, so it has not been batched yet. Put the harvest or `pure` inside `handle`. "
            f"(Called at {caller()}.)"
        )
    return not use.hidden_in


def _alters(equation: Equation, rule: Staged) -> bool:
    """Whether a handler returns anything but the results of the original equation."""
    jaxpr = rule.program.jaxpr
    inputs = jaxpr.invars[len(jaxpr.invars) - len(equation.avals) :]
    results = jaxpr.outvars[: rule.program.out_tree.children()[0].num_leaves]
    original = (equation.primitive, dict(equation.params), inputs, results)
    return all(
        (e.primitive, e.params, list(e.invars), list(e.outvars)) != original for e in jaxpr.eqns
    )
