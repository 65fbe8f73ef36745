"""What JAX is doing with the running code: which traces are around it, and with which options."""

import contextlib
import itertools
import traceback
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import checkify, config, core
from jax._src.interpreters import batching
from jax._src.interpreters import partial_eval as pe

from .._base import OUR_FOLDER
from .versions import private

_OUR_MODULES = __name__.partition(".")[0] + "."
_JIT = type(jax.jit(lambda: None))
_TRANSFORMATIONS = {"BatchTrace": "vmap", "JVPTrace": "jvp", "LinearizeTrace": "jvp"}

# The options that change what a Python function traces to. Only later JAX has the last five.
_OPTIONS = {
    name: jax.config._value_holders.get(f"jax_{name}")
    for name in (
        *("enable_x64", "explicit_x64_dtypes", "numpy_dtype_promotion", "numpy_rank_promotion"),
        *("default_matmul_precision", "softmax_custom_jvp", "default_prng_impl"),
        *("threefry_partitionable", "random_seed_offset", "high_dynamic_range_gumbel"),
        *("random_normal_mode", "legacy_random_uniform", "accurate_erf_inv", "accurate_logistic"),
        "tanh_sech_jvp",
    )
}
OPTIONS: list[Any] = [option for option in _OPTIONS.values() if option is not None]

# Part of JAX's cache keys. Setting it keeps out what was traced before the hooks were installed.
past_hooks: Any = jax.make_user_context(False)


def option_set(name: str, value: Any) -> Any:
    """A context that sets the option `jax_<name>`, if this JAX has it."""
    option: Any = jax.config._value_holders.get(f"jax_{name}")
    return contextlib.nullcontext() if option is None else option(value)


def is_folding_constants() -> bool:
    """Whether we are under `jax.ensure_compile_time_eval`."""
    return config.eager_constant_folding.value


def not_folding_constants() -> Any:
    return config.eager_constant_folding(False)


def is_jit(f: Any) -> bool:
    return type(f) is _JIT


def is_jit_disabled() -> bool:
    return config.disable_jit.value


def is_untransformed() -> bool:
    """Whether no transformation or handler is around the running code."""
    return core.trace_ctx.trace is core.eval_trace


def dispatches_at_once() -> bool:
    """Whether a `jit` that is called now runs its executable, and nothing else."""
    debugging = config.disable_jit.value or config.debug_nans.value or config.debug_infs.value
    return is_untransformed() and not debugging


def evaluates(trace: Any) -> bool:
    """Whether this trace runs each equation at once, as those outside any `jit` do."""
    return isinstance(trace, core.EvalTrace) or type(trace).__name__ == "ShardMapTrace"


def beneath_vmap(trace: Any) -> Any:
    """The trace that a `vmap`'s trace binds to, or None if this is no such trace."""
    return trace.parent_trace if isinstance(trace, batching.BatchTrace) else None


def staging_trace() -> Any:
    """The trace of the innermost jaxpr that is being built, or None."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    return trace


def traced_for(trace: Any = None) -> str | None:
    """What a jaxpr is being built for, such as "jit" or "scan". By default, the innermost one."""
    trace = trace or staging_trace()
    return None if trace is None else trace.frame.debug_info.traced_for


def is_staged() -> bool:
    """Whether equations that are bound now end up in a jaxpr, and are not evaluated."""
    return staging_trace() is not None


def is_under(transformation: str) -> bool:
    """Whether "vmap", "jvp" or "checkify" rewrites what is bound now, before any handler sees it.

    Every kind of derivative counts as "jvp".
    """
    if transformation == "checkify":  # It interprets a jaxpr, and has no trace.
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        callers = itertools.dropwhile(_is_ours, files)
        return checkify.__file__ in itertools.takewhile(lambda file: not _is_ours(file), callers)
    trace: Any = core.trace_ctx.trace
    while (kind := _TRANSFORMATIONS.get(type(trace).__name__)) not in (None, transformation):
        trace = trace.parent_trace
    return kind == transformation


def differentiates(trace: Any, args: Sequence[Any]) -> bool:
    """Whether a trace takes a derivative, and any of these values has a tangent in it."""
    is_jvp = _TRANSFORMATIONS.get(type(trace).__name__) == "jvp"
    return is_jvp and any(isinstance(x, jax.core.Tracer) and x._trace is trace for x in args)


def _is_ours(file: str) -> bool:
    return file.startswith(OUR_FOLDER)


def is_under_foreign_trace() -> bool:
    """Whether an equation would meet a transformation with no rule for ours, such as `jet`."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        if not type(trace).__module__.startswith(("jax._src.", _OUR_MODULES)):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def is_alive(x: Any) -> bool:
    """Whether a value is not the tracer of a transformation that has ended."""
    if isinstance(x, pe.DynamicJaxprTracer):  # JAX never marks these as ended.
        return x._trace in core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return not isinstance(x, jax.core.Tracer) or x._trace.is_valid()


def is_set_aside(x: Any) -> bool:
    """Whether this tracer's jaxpr is still being built, though its trace is not active.

    That happens while JAX collects a function's results, or traces a function with a custom rule.
    """
    is_variable = isinstance(x, pe.DynamicJaxprTracer)
    return is_variable and bool(x._trace.frame.tracing_eqns) and not is_alive(x)


def shared_keys() -> Any:
    """The key-value service of `jax.distributed`. Unlike a collective, a wait for it can end."""
    return private("distributed", "global_state").client
