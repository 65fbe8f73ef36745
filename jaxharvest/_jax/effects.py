"""The effects of equations, and the rules that JAX needs for primitives of our own."""

import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
from jax._src import checkify, core, effects
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from .jaxprs import Jaxpr, evaluate, jaxprs_in, parts, trace


def allow_everywhere(effect: type) -> None:
    """Lets an effect sit in any control flow, and keeps its equations when they are unused."""
    for allowed in (
        effects.lowerable_effects,
        effects.control_flow_allowed_effects,
        effects.remat_allowed_effects,
        effects.partial_eval_kept_effects,
        effects.custom_derivatives_allowed_effects,
    ):
        allowed.add_type(effect)


def unrepeatable_effects(jaxpr: Jaxpr) -> list[str]:
    """Names the effects that would change a result if `jaxpr` ran twice."""
    names = {type(effect).__name__ for effect in jaxpr.effects}
    return sorted(names & {"WriteEffect", "AccumEffect", "IOEffect", "OrderedIOEffect"})


def outside_effects(eqn: Any) -> set[Any]:
    """An equation's effects, but for its uses of mutable arrays and of named axes."""
    inside = (core.NamedAxisEffect, core.InternalMutableArrayEffect, effects.JaxprInputEffect)
    return {effect for effect in eqn.effects if not isinstance(effect, inside)}


def is_pure(code: Any) -> bool:
    """Whether an equation or a jaxpr declares no effect but the use of named axes."""
    return all(isinstance(effect, core.NamedAxisEffect) for effect in code.effects)


def writes_outside(jaxpr: Jaxpr) -> bool:
    """Whether it writes to a mutable array that it takes, or that a `jit` in it closes over."""
    bodies = (body for eqn in parts(jaxpr)[0].eqns for body in jaxprs_in(eqn.params))
    return bool({"WriteEffect", "AccumEffect"} & set(unrepeatable_effects(jaxpr))) or any(
        writes_outside(body)
        for body in bodies
        if any(isinstance(x, jax.Ref) for x in parts(body)[1])
    )


def owns_refs(jaxpr: Jaxpr) -> bool:
    """Whether a jaxpr makes mutable arrays of its own, and is pure only as a whole."""
    return any(isinstance(effect, core.InternalMutableArrayEffect) for effect in jaxpr.effects)


def named_axes(eqn: Any) -> frozenset[Hashable]:
    """The axes of the collectives in an equation."""
    return frozenset(e.name for e in eqn.effects if isinstance(e, core.NamedAxisEffect))


def define_by(primitive: Primitive, f: Callable[..., Sequence[Any]]) -> None:
    """Has a primitive with several results run and compile as the JAX function `f`."""
    primitive.multiple_results = True
    primitive.def_impl(f)
    mlir.register_lowering(primitive, mlir.lower_fun(f, multiple_results=True))


def is_exporting(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether a lowering rule runs for `jax.export`."""
    return ctx.module_context.lowering_parameters.for_export


def define_sparsify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Has `sparsify` call `rule` with its sparse operands as arrays, if that module is in use."""
    sparse: Any = sys.modules.get("jax.experimental.sparse.transform")

    def on_buffers(env: Any, *values: Any, **params: Any) -> Any:
        outs = rule(*sparse.spvalues_to_arrays(env, values), **params)
        return sparse.arrays_to_spvalues(env, outs)

    # If JAX has moved a table, it finds no rule, and says so.
    for table in ("sparse_rules_bcoo", "sparse_rules_bcsr") if sparse else ():
        getattr(sparse, table, {}).setdefault(primitive, on_buffers)


def define_jet(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Gives `jet` a rule, if that module is in use."""
    if jet := sys.modules.get("jax.experimental.jet"):
        getattr(jet, "jet_rules", {})[primitive] = rule


def define_checkify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Gives `checkify` a rule. `rule(enabled, *args, **params)` returns `(outs, check, operand)`.

    `check(operand)` makes the checks, and `operand` is a pytree of arrays.
    """

    def checked(*args: Any, **params: Any) -> Any:
        at = next(i for i, arg in enumerate(args) if isinstance(arg, checkify.Error))
        context, (error, enabled, *operands) = args[:at], args[at:]  # JAX 0.10 has no context.
        outs, check, operand = rule(enabled, *operands, **params)
        (leaves, tree), (errors, error_tree) = map(jax.tree.flatten, (operand, error))
        jaxpr = trace(
            lambda *xs: [check(jax.tree.unflatten(tree, xs))][:0], [*map(jax.typeof, leaves)]
        )
        run = functools.partial(checkify.checkify_jaxpr_flat, *context, *parts(jaxpr), enabled)
        return run(error_tree, *errors, *leaves)[0], outs

    checkify.error_checks[primitive] = checked


def call_rule(enabled: Any, *args: Any, jaxpr: Jaxpr, **_: Any) -> Any:
    """The `checkify` rule of a primitive that computes what its `jaxpr` does."""
    error, outs = checkify.checkify(functools.partial(evaluate, jaxpr), enabled)(*args)
    return outs, checkify.check_error, error


def check_under_checkify(ok: Any, message: str) -> None:
    """`checkify.debug_check` without its effect, which would cost `jit` its fast dispatch."""
    _check_p.bind(ok, message=message)


def check_rule(enabled: Any, ok: Any, *, message: str, **_: Any) -> Any:
    """The `checkify` rule of a primitive with no results, which asserts its operand."""
    text = message.replace("{", "{{").replace("}", "}}")
    return [], lambda ok: checkify.debug_check(ok, text), ok.all()


_check_p = Primitive("check_under_checkify")
define_by(_check_p, lambda *_, message: [])
_check_p.def_abstract_eval(lambda *_, message: [])
batching.primitive_batchers[_check_p] = lambda args, _, **kw: (_check_p.bind(*args, **kw), [])
define_checkify(_check_p, check_rule)
