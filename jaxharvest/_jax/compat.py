"""Every private JAX import, version check and hook.

The rest of the package uses JAX's public modules and the names defined here.
`tests/test_compat.py` pins what these definitions assume.
"""

import contextlib
import functools
import importlib
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

# Before the private imports, which would fail on an older JAX with a bare error.
if jax.__version_info__ < (0, 10, 2):
    raise ImportError(
        f"jaxharvest needs JAX 0.10.2 or later, but {jax.__version__} is installed. Upgrade it "
        'with `pip install --upgrade "jax>=0.10.2"`.'
    )

from jax._src import (
    api_util,
    array,
    callback,
    checkify,
    config,
    core,
    custom_batching,
    debugging,
    dispatch,
    distributed,
    dtypes,
    effects,
    hijax,
    literals,
    pjit,
    shard_map,
    sharding_impls,
    traceback_util,
    util,
    xla_bridge,
)
from jax._src import linear_util as lu
from jax._src import source_info_util as source_info
from jax._src.interpreters import ad, batching, mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax as lax_internal
from jax._src.lax.control_flow import loops, solves
from jax._src.state import primitives as state_primitives
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Primitive, primitives

from .._base import OUR_FOLDER, is_installed

Aval = Any
# Open or closed. They are two classes before JAX 0.11.2, and one since.
Jaxpr = Any
Params = dict[str, Any]

weak_cache = util.weakref_lru_cache
jvp_jaxpr = ad.jvp_jaxpr
split_by_unknowns = pe.partial_eval_jaxpr_nounits
split_for_remat = pe.partial_eval_jaxpr_custom
custom_vmap_p = custom_batching.custom_vmap_p
hi_primitive_p = hijax.call_hi_primitive_p
get_p, swap_p = state_primitives.get_p, state_primitives.swap_p
ManualAxisType = core.ManualAxisType
jaxprs_in = core.jaxprs_in_params


def once(f: Callable[[], None]) -> Callable[[], None]:
    lock, cached = threading.Lock(), functools.cache(f)

    def run() -> None:
        with lock:
            cached()

    return run


# Jaxprs


def parts(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns the open jaxpr and its constants."""
    return (jaxpr.jaxpr, jaxpr.consts) if isinstance(jaxpr, ClosedJaxpr) else (jaxpr, ())


def close(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else pe.close_jaxpr(jaxpr)


def hoist_consts(jaxpr: Jaxpr) -> tuple[Jaxpr, list[Any]]:
    """Returns an open jaxpr that takes the constants as its first arguments, and them."""
    return pe.convert_constvars_jaxpr(jaxpr.jaxpr), list(jaxpr.consts)


def trace(f: Callable[..., Sequence[Any]], avals: Sequence[Aval], like: Jaxpr = None) -> Jaxpr:
    """Traces a flat function to a closed jaxpr, named after `like`. Never cached."""
    info = parts(like)[0].debug_info.with_unknown_names() if like else _DEBUG_INFO
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(f, debug_info=info), avals)
    return ClosedJaxpr(jaxpr, consts)


_DEBUG_INFO = core.DebugInfo("jaxharvest", "traced", None, None)


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return core.eval_jaxpr(*parts(jaxpr), *args)


def has_tangents(jaxpr: Jaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Which outputs have a derivative in these inputs that is not zero by construction."""
    return list(ad.jvp_jaxpr(close(jaxpr), inputs, instantiate=False)[1])


def prune(jaxpr: Jaxpr, used_outputs: Sequence[bool]) -> Jaxpr:
    """Drops the unused outputs and what only they need. Keeps every input."""
    open_jaxpr, consts = hoist_consts(close(jaxpr))
    pruned, _ = pe.dce_jaxpr(open_jaxpr, used_outputs, instantiate=True)
    if not consts:
        return close(pruned)
    return trace(functools.partial(evaluate, pruned, *consts), jaxpr.in_avals, jaxpr)


def is_pruning_for_a_library() -> bool:
    """Whether the running `dce_jaxpr` was called by other code than JAX's or ours."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_back.f_code.co_filename.startswith((_JAX, OUR_FOLDER)):
        frame = frame.f_back
    return bool(frame.f_code.co_name.startswith("dce_jaxpr"))


def effects_of(jaxpr: Jaxpr, bound_axis: Hashable = None) -> Any:
    """The effects of an equation that calls `jaxpr` and binds one axis name."""
    return core.filter_named_axis_effects(core.positional_effects(jaxpr), [bound_axis])


def new_eqn(
    like: Any, primitive: Primitive, invars: list[Any], outvars: list[Any], **params: Any
) -> Any:
    """An equation with the source line and context of `like`, if there is one."""
    _, effs = primitive.abstract_eval(*(v.aval for v in invars), **params)
    context = (like.source_info, like.ctx) if like else ()
    return pe.new_jaxpr_eqn(invars, outvars, primitive, params, effs, *context)


def with_equations(jaxpr: Jaxpr, eqns: list[Any], outvars: list[Any], effect: Any) -> Jaxpr:
    """The jaxpr with other equations, which have one more effect, and results of the same types."""
    inner, consts = parts(jaxpr)
    effs, info = inner.effects | {effect}, inner.debug_info
    edited = inner.replace(eqns=eqns, outvars=outvars, effects=effs, debug_info=info)
    return edited if inner is jaxpr else ClosedJaxpr(edited, consts)


def scan_counts(params: Params) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:  # Before JAX 0.11.2.
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def scan_params(params: Params, jaxpr: Jaxpr, consts: int, carry: int) -> Params:
    """The parameters of the same scan with another body."""
    if "ft_in" not in params:
        return dict(params, jaxpr=jaxpr, num_consts=consts, num_carry=carry)
    xs, ys = len(jaxpr.in_avals) - consts - carry, len(jaxpr.out_avals) - carry
    ft = importlib.import_module("jax._src.flattree")
    ft_in, ft_out = (ft.pack(tuple(map(ft.nones, n))) for n in ((consts, carry, xs), (carry, ys)))
    return dict(params, jaxpr=jaxpr, ft_in=ft_in, ft_out=ft_out)


def jit_params(params: Params, jaxpr: Jaxpr) -> Params:
    """The parameters of the same jit with a body that has further inputs and outputs."""
    ins = len(jaxpr.in_avals) - len(params["in_shardings"])
    outs = len(jaxpr.out_avals) - len(params["out_shardings"])
    further = {
        "in_shardings": (sharding_impls.UNSPECIFIED,) * ins,
        "in_layouts": (None,) * ins,
        "donated_invars": (False,) * ins,
        "out_shardings": (sharding_impls.UNSPECIFIED,) * outs,
        "out_layouts": (None,) * outs,
    }
    return dict(params, jaxpr=jaxpr, **{k: (*params[k], *more) for k, more in further.items()})


# Name stacks

# While it is set, the hooks keep each scope's equations together, and its calls apart.
keeping_scopes: Any = jax.make_user_context(False)
# While it is set too, `tap` wants no site with a suffix, such as a layer's input.
scopes_only: Any = jax.make_user_context(False)
marked = source_info.transform_name_stack


def name_stack(eqn: Any) -> tuple[Any, ...]:
    """The scopes and transformations around an equation, within its jaxpr. Each has a `name`."""
    return eqn.source_info.name_stack.stack


def current_name_stack() -> tuple[Any, ...]:
    return source_info.current_name_stack().stack


def is_scope(entry: Any) -> bool:
    return type(entry) is source_info.Scope


def is_transposed(eqn: Any) -> bool:
    stack = name_stack(eqn)  # Entries are tuples, so the quick test also finds a scope so named.
    return ("transpose",) in stack and any(e == ("transpose",) and not is_scope(e) for e in stack)


def push_for_scope(entry: Any) -> None:
    """Adds an entry, with a `name` and a `wrap`, to the name stack until the running scope ends."""
    stack = source_info.current_name_stack().stack
    source_info.set_name_stack(source_info.NameStack((*stack, entry))).__enter__()


def innermost_scope() -> str:
    """The name of the last entry of the name stack, if that is a scope."""
    stack = source_info.current_name_stack().stack
    return stack[-1].name if stack and is_scope(stack[-1]) else ""


def is_made_in(x: Any, entry: Any) -> bool:
    """Whether the equation that computed a traced value has this entry in its name stack."""
    while isinstance(x, core.Tracer) and not isinstance(x, pe.DynamicJaxprTracer):
        x = x.val if isinstance(x, batching.BatchTracer) else getattr(x, "primal", None)
    eqn = x.parent if isinstance(x, core.Tracer) else None
    return eqn is not None and any(other is entry for other in name_stack(eqn))


def variables_in(trace: Any, values: Sequence[Any]) -> list[Any]:
    """Their variables if this is the current trace and they all belong to it, or else none."""
    is_own = (isinstance(x, pe.DynamicJaxprTracer) and x._trace is trace for x in values)
    return [x.val for x in values] if core.trace_ctx.trace is trace and all(is_own) else []


def current_scopes() -> list[str]:
    return [entry.name for entry in source_info.current_name_stack().stack if is_scope(entry)]


# Traces and types


def beneath_vmap(trace: Any) -> Any:
    """The trace that a `vmap`'s trace binds to, or None if this is no such trace."""
    return trace.parent_trace if isinstance(trace, batching.BatchTrace) else None


def is_untransformed() -> bool:
    """Whether no transformation or handler is around the running code."""
    return core.trace_ctx.trace is core.eval_trace


def is_under_foreign_trace() -> bool:
    """Whether an equation would meet a transformation with no rule for ours, such as `jet`."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        if not type(trace).__module__.startswith(("jax._src.", f"{__package__}.")):
            return True
        trace = getattr(trace, "parent_trace", None)
    return False


def is_staged() -> bool:
    """Whether equations that are bound now end up in a jaxpr, and are not evaluated."""
    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return any(isinstance(trace, pe.DynamicJaxprTrace) for trace in traces)


def dispatches_at_once() -> bool:
    """Whether a `jit` that is called now runs its executable, and nothing else."""
    debugging = config.disable_jit.value or config.debug_nans.value or config.debug_infs.value
    return is_untransformed() and not debugging


# The options that change what a Python function traces to. Only later JAX has the last five.
_OPTIONS = {
    name: config.config._value_holders.get(f"jax_{name}")
    for name in (
        *("enable_x64", "explicit_x64_dtypes", "numpy_dtype_promotion", "numpy_rank_promotion"),
        *("default_matmul_precision", "softmax_custom_jvp", "default_prng_impl"),
        *("threefry_partitionable", "random_seed_offset", "high_dynamic_range_gumbel"),
        *("random_normal_mode", "legacy_random_uniform", "accurate_erf_inv", "accurate_logistic"),
        "tanh_sech_jvp",
    )
}
OPTIONS: list[Any] = [option for option in _OPTIONS.values() if option is not None]


def is_jit(f: Any) -> bool:
    return type(f) is _JIT


_JIT = type(jax.jit(lambda: None))


def evaluates(trace: Any) -> bool:
    return isinstance(trace, core.EvalTrace | shard_map.ShardMapTrace)


def is_folding_constants() -> bool:
    """Whether we are under `jax.ensure_compile_time_eval`."""
    return config.eager_constant_folding.value


def is_alive(x: Any) -> bool:
    """Whether a value is not the tracer of a transformation that has ended."""
    if isinstance(x, pe.DynamicJaxprTracer):  # JAX never marks these as ended.
        return x._trace in core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return not isinstance(x, core.Tracer) or x._trace.is_valid()


def is_set_aside(x: Any) -> bool:
    """Whether this tracer's jaxpr is unfinished, though it is not alive.

    So it is while JAX takes a function's results, or traces a function with a custom rule.
    """
    is_staged = isinstance(x, pe.DynamicJaxprTracer)
    return is_staged and bool(x._trace.frame.tracing_eqns) and not is_alive(x)


def is_staging() -> bool:
    """Whether the running code adds equations to a jaxpr."""
    traces = core.unsafe_get_trace_stack(core.trace_ctx.trace)
    return any(isinstance(trace, pe.DynamicJaxprTrace) for trace in traces)


def is_batched(x: Any) -> bool:
    """Whether `x` differs between the lanes of the `vmap` whose body is running."""
    return (
        isinstance(x, batching.BatchTracer)
        and x._trace.tag is core.trace_ctx.trace.tag
        and x.batch_dim is not None
    )


def is_mapped(x: Any) -> bool:
    """Whether `x` is a tracer of the `vmap` whose body is running."""
    return isinstance(x, batching.BatchTracer) and x._trace is core.trace_ctx.trace


def maps_explicit_axis() -> bool:
    """Whether a `vmap` around the running code is over an axis that explicit mesh axes split."""
    return bool(core.get_axis_env().explicit_mesh_axis_names)


def vmap_axis(axis_data: Any) -> Params:
    """What a batching rule knows of its `vmap`."""
    name = None if axis_data.name is core.no_axis_name else axis_data.name
    return dict(
        size=axis_data.size,
        name=name,
        spmd_name=axis_data.spmd_name,
        sharded_on=axis_data.explicit_mesh_axis,
    )


def batch_jaxpr(jaxpr: Jaxpr, lane: Any, in_axes: Sequence[int | None]) -> tuple[Jaxpr, Any]:
    """Returns the batched jaxpr and the axis of each of its outputs."""
    name = core.no_axis_name if lane.name is None else lane.name
    axis_data = batching.AxisData(name, lane.size, lane.spmd_name, lane.sharded_on)
    return batching.batch_jaxpr2(jaxpr, axis_data, tuple(in_axes))


@contextlib.contextmanager
def inside_map(lane: Any) -> Iterator[None]:
    """The context in which JAX traces the body of a `vmap` or a `shard_map`."""
    with contextlib.ExitStack() as stack:
        if lane.name is not None:
            stack.enter_context(core.extend_axis_env_nd([(lane.name, lane.size)]))
        if lane.mesh is not None:
            mesh = jax.sharding.get_abstract_mesh()
            mesh = lane.mesh.abstract_mesh if mesh.empty else mesh
            manual = mesh.update_axis_types({lane.name: jax.sharding.AxisType.Manual})
            stack.enter_context(jax.sharding.use_abstract_mesh(manual))
            stack.enter_context(config._check_vma(lane.check_vma))
        yield


@contextlib.contextmanager
def on_devices(sizes: Mapping[Hashable, int], check_vma: bool) -> Iterator[None]:
    """What an equation's own context lacks, to trace it again as a part of a `shard_map` body."""
    with contextlib.ExitStack() as stack:
        if sizes:
            stack.enter_context(core.extend_axis_env_nd(list(sizes.items())))
            stack.enter_context(config._check_vma(check_vma))
        yield


@contextlib.contextmanager
def use_mesh(mesh: Any) -> Iterator[None]:
    """`jax.set_mesh`, which refuses to run under any trace."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        if isinstance(mesh, jax.sharding.Mesh):
            stack.enter_context(sharding_impls._internal_use_concrete_mesh(mesh))
        yield


def mesh_of(x: Any) -> Any:
    """The mesh of real devices that holds a value, if it exists yet and has one."""
    while isinstance(x, core.Tracer):
        x = x.val if isinstance(x, batching.BatchTracer) else getattr(x, "primal", None)
    return getattr(getattr(x, "sharding", None), "mesh", None)


def convert(x: Any, dtype: Any, weak_type: bool) -> Any:
    return lax_internal._convert_element_type(x, dtype, weak_type)


def type_of(x: Any) -> Aval:
    """`jax.typeof`, which also takes a type."""
    return x if isinstance(x, core.AbstractValue) else jax.typeof(x)


def varying(x: Any) -> frozenset[Hashable]:
    """The manual mesh axes that a value, or a type, varies over."""
    aval = type_of(x)
    return aval.manual_axis_type.varying if isinstance(aval, core.ShapedArray) else frozenset()


def type_inside(aval: Aval, lanes: Sequence[Any] = (), over: Iterable[Hashable] = ()) -> Aval:
    """The type that a value from outside has here, or further in, in these lanes.

    It varies `over` these further mesh axes.
    """
    with contextlib.ExitStack() as stack:
        for lane in lanes:
            stack.enter_context(inside_map(lane))
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.empty:
            return aval
        explicit, own = set(mesh.explicit_axes), aval.sharding.spec.partitions
        spec = [axes if explicit.issuperset(jax.tree.leaves(axes)) else None for axes in own]
        axes = (
            varying(aval)
            .intersection(mesh.manual_axes)
            .union(over if config._check_vma.value else ())
        )
        sharding = jax.NamedSharding(mesh, jax.P(*spec))
        return aval.update(sharding=sharding, manual_axis_type=ManualAxisType(varying=axes))


def is_partial(aval: Aval) -> bool:
    return any(
        part.unreduced or part.reduced for part in (aval.manual_axis_type, aval.sharding.spec)
    )


def vary(x: Any, axes: frozenset[Hashable]) -> Any:
    """Types `x` as varying over these manual mesh axes, besides its own."""
    return core.pvary(x, tuple(axes - varying(x))) if axes else x


# Values of the host


def as_constant(array: Any, aval: Aval) -> Any:
    """A NumPy array that JAX takes as it is, with this type."""
    return literals.TypedNdArray(array, aval=aval)


def not_folding_constants() -> Any:
    return config.eager_constant_folding(False)


def register_stand_in(
    kind: type, for_jax: Callable[[Any], Any], like: Callable[[Any], Any]
) -> None:
    """Has primitives take `for_jax(x)` for each `x` of this class, typed as `like(x)` is."""
    core.pytype_aval_mappings[kind] = lambda x: jax.typeof(like(x))
    dtypes.register_canonicalize_value_handler(
        kind, lambda x: dtypes.canonicalize_value(for_jax(x))
    )
    _STAND_INS[kind] = for_jax
    _hook_typed_arrays()


_STAND_INS: dict[type, Callable[[Any], Any]] = {}


@once
def _hook_typed_arrays() -> None:
    """`jnp.asarray` takes the memory of a NumPy array that has the dtype which it is asked for."""
    kind: Any = literals.TypedNdArray
    new = kind.__new__

    def hooked(cls: type, val: Any, aval: Any = None) -> Any:
        if type(val) in _STAND_INS and aval is None:
            val = _STAND_INS[type(val)](val)
            if type(val) is not np.ndarray:
                return val
        return new(cls, val, aval)

    kind.__new__ = staticmethod(hooked)


def only_checks_range(frame: Any) -> bool:
    """Whether a caller of `__array__` is JAX's test that a number fits, which drops the array."""
    names = frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name
    return names == ("coerce_to_array", "array") and frame.f_code.co_filename.startswith(_JAX)


def wants_integers(frame: Any) -> bool:
    """Whether a caller of `__jax_array__` does otherwise with integers whose values it knows."""
    return frame.f_code.co_name in ("delete", "power", "_operator_pow") and is_transforming(frame)


def dtype_wanted_by(frame: Any) -> Any:
    """The dtype that a caller of `__jax_array__` is converting to, if it is one of JAX's casts."""
    frame = frame.f_back if frame.f_code.co_name == "<listcomp>" else frame
    name = {"array": "dtype", "_convert_element_type": "new_dtype"}.get(frame.f_code.co_name)
    return frame.f_locals[name] if name and frame.f_code.co_filename.startswith(_JAX) else None


# Running programs again

CALLBACK_LOGGERS = (callback.logger, debugging.logger)


def bound_here(primitive: Primitive, params: Params, invars: list[Any]) -> Any:
    """The equation of binding a primitive on this line, but for its results."""
    try:
        _, effs = primitive.abstract_eval(*(v.aval for v in invars), **params)
    except NotImplementedError:
        effs = {effect for jaxpr in jaxprs_in(params) for effect in jaxpr.effects}
    return pe.new_jaxpr_eqn(invars, [], primitive, params, effs, source_info.current())


def own_lines(eqn: Any) -> tuple[str, ...]:
    """`file:line` of the calls around an equation that are not ours or JAX's, innermost first.

    They stop where its jaxpr begins. Further frames are of whichever call first traced that.
    """
    traceback, lines = eqn.source_info.traceback, []
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        file = code.co_filename
        if file.startswith(_JAX) and code.co_name.startswith("trace_to_jaxpr"):
            break
        if source_info.is_user_filename(file) and not file.startswith(OUR_FOLDER):
            lines.append(f"{file}:{source_info.raw_frame_to_frame(code, offset).start_line}")
    return tuple(lines)


def implementation(eqn: Any) -> Jaxpr | None:
    """What a primitive does, if somebody has defined that by a function of JAX operations."""
    primitive, params = eqn.primitive, eqn.params
    run = vars(primitive).get("impl")
    if primitive is hi_primitive_p:
        run = primitive.to_lojax
    elif primitive is primitives.linear_solve_p:
        run = solves._custom_linear_solve_impl
    elif primitive.name not in ("composite", "custom_vmap_call", "linear_call"):
        module = getattr(getattr(run, "func", run), "__module__", None)
        if not module or module.startswith("jax."):
            return None

    def flat(*args: Any) -> Sequence[Any]:
        outs = run(*args, **params)  # type: ignore[misc]
        return outs if primitive.multiple_results else [outs]

    with contextlib.suppress(Exception):  # It may work on NumPy arrays, or in any other way.
        return trace(flat, [v.aval for v in eqn.invars])
    return None


def own_platform(platforms: Sequence[Sequence[str] | None]) -> int:
    """The branch of a `platform_dependent` that runs here."""
    here = set(xla_bridge.expand_platform_alias(jax.default_backend()))
    return next(i for i, names in enumerate(platforms) if names is None or here & set(names))


def forget_failed_effects() -> None:
    """After a callback has raised, JAX would raise its error again for each later effect."""
    with contextlib.suppress(Exception):
        jax.effects_barrier()
    dispatch.runtime_tokens.clear()


def outside_effects(eqn: Any) -> set[Any]:
    """Those that are more than the use of a mutable array or of a named axis."""
    inside = (core.NamedAxisEffect, core.InternalMutableArrayEffect, effects.JaxprInputEffect)
    return {effect for effect in eqn.effects if not isinstance(effect, inside)}


_listeners: dict[object, Callable[..., Any]] = {}


@contextlib.contextmanager
def watching_callbacks(listener: Callable[..., Any]) -> Iterator[None]:
    """Has each callback, on any thread, run as `listener(callback, run, *args)`.

    That holds for code that is compiled already, since it looks these functions up at each call.
    """
    _hook_callbacks()
    _listeners[key := object()] = listener
    try:
        yield
    finally:
        del _listeners[key]


def _listened(impl: Any) -> Any:
    def listened(*args: Any, callback: Any, **params: Any) -> Any:
        run = callback
        for listener in list(_listeners.values()):
            run = functools.partial(listener, callback, run)
        return impl(*args, callback=run, **params)

    return listened


@once
def _hook_callbacks() -> None:
    callback.io_callback_impl = _listened(callback.io_callback_impl)
    callback.pure_callback_impl = _listened(callback.pure_callback_impl)
    debugging.debug_callback_p.def_impl(_listened(debugging.debug_callback_p.impl))


_readers: dict[object, tuple[int, Callable[[Any, Any], None]]] = {}
_readers_lock = threading.Lock()
_READS = {name: vars(array.ArrayImpl)[name] for name in ("_value", "__bool__", "__float__", "item")}


def _watched(read: Any) -> Any:
    if isinstance(read, property):
        return property(_watched(read.fget))

    def watched(x: Any, *args: Any) -> Any:
        result = read(x, *args)
        for thread, note in list(_readers.values()):
            if thread == threading.get_ident():
                note(x, result)
        return result

    return watched


@contextlib.contextmanager
def watching_reads(note: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `note` with each array that this thread turns into a number or a NumPy array, and
    with the result. It misses NumPy's own reads of an array on the CPU."""
    key = object()
    with _readers_lock:
        _readers[key] = threading.get_ident(), note
        for name, read in _READS.items():
            setattr(array.ArrayImpl, name, _watched(read))
    try:
        yield
    finally:
        with _readers_lock:
            del _readers[key]
            for name, read in () if _readers else _READS.items():
                setattr(array.ArrayImpl, name, read)


# Processes


def shared_keys() -> Any:
    """The key-value service of `jax.distributed`. Unlike a collective, a wait for it can end."""
    return distributed.global_state.client


# Effects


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


def check_under_checkify(ok: Any, message: str) -> None:
    """`checkify.debug_check` without its effect, which would cost `jit` its fast dispatch."""
    _check_p.bind(ok, message=message)


def define_checkify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(enabled, *args, **params)` returns the results, and a function that makes its checks.

    That function comes with its one argument, a pytree of arrays.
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


def check_rule(enabled: Any, ok: Any, *, message: str) -> Any:
    text = message.replace("{", "{{").replace("}", "}}")
    return [], lambda ok: checkify.debug_check(ok, text), ok.all()


_check_p = Primitive("check_under_checkify")
define_by(_check_p, lambda *_, message: [])
_check_p.def_abstract_eval(lambda *_, message: [])
batching.primitive_batchers[_check_p] = lambda args, _, **kw: (_check_p.bind(*args, **kw), [])
define_checkify(_check_p, check_rule)


# Custom derivatives

_JAX = os.path.dirname(jax.__file__) + os.sep
_NUMERICS = (
    *(os.path.join(_JAX, "_src", folder) for folder in ("nn", "numpy", "scipy", "third_party")),
    *(os.path.join(_JAX, "_src", "lax", name) for name in ("other", "linalg", "special")),
    os.path.join(_JAX, "_src", "ops", "special"),
)


def is_jax_function(fun: Any, rule: Any) -> bool:
    """Whether a function with a custom rule is one of JAX's own, which call no user code."""
    fun_file, rule_file = (f.debug_info.func_filename or "" for f in (parts(fun)[0], rule))
    return fun_file.startswith(_NUMERICS) and rule_file.startswith(_JAX)


def name_defjvps(params: Params) -> Params:
    """`defjvps` wraps users' rules in a function of JAX's, which must not pass for JAX's rule."""
    fun, rule = params["subfuns"]
    if getattr(rule.f, "__qualname__", "") != "custom_jvp.defjvps.<locals>.jvp":
        return params
    cells = dict(zip(rule.f.__code__.co_freevars, rule.f.__closure__, strict=True))
    for given in filter(None, cells["jvps"].cell_contents):
        if not hasattr(given, "__code__") or not given.__code__.co_filename.startswith(_JAX):
            info = rule.debug_info._replace(func_src_info=api_util.fun_sourceinfo(given))
            return dict(params, subfuns=(fun, rule.replace_debug_info(info)))
    return params


def is_transforming(frame: Any) -> bool:
    """Whether a Python frame is that of a transformation, and not of a mere `named_call`."""
    file = frame.f_code.co_filename
    return file.startswith(_JAX) and file != source_info.__file__


def is_jax_code(jaxpr: Jaxpr) -> bool:
    """Whether it was traced from a function of JAX's. Its equations then have stale lines."""
    return (parts(jaxpr)[0].debug_info.func_filename or "").startswith(_NUMERICS)


def call_name(eqn: Any) -> str | None:
    """The name of the function that a `jit` or a custom derivative calls."""
    body = eqn.params.get("call_jaxpr")
    return eqn.params.get("name") or (body and parts(body)[0].debug_info.func_name)


def user_line(eqn: Any, folders: Sequence[str] = ()) -> str | None:
    """`file:line` of an equation's innermost frame that is not ours, JAX's or in these folders."""
    ours = (OUR_FOLDER, *folders)
    for frame in source_info.user_frames(eqn.source_info.traceback):
        if not frame.file_name.startswith(ours):
            return f"{frame.file_name}:{frame.start_line}"
    return None


def lazy_rule(params: Params) -> Any:
    """The rule, not yet traced, in the parameters of a custom JVP or VJP equation."""
    return params.get("jvp_jaxpr_fun") or params["fwd_jaxpr_thunk"]


def map_rule(params: Params, f: Callable[[Any, Jaxpr], Jaxpr], how: Hashable) -> Params:
    """These parameters, with `f(how, jaxpr)` for the rule's jaxpr, once that is traced."""
    name = "jvp_jaxpr_fun" if "jvp_jaxpr_fun" in params else "fwd_jaxpr_thunk"
    return dict(params, **{name: run_through(params[name], _map_traced, (f, how))})


def _map_traced(mapping: Any, thunk: Callable[..., Any], *zeros: Any) -> Any:
    f, how = mapping
    with keeping_scopes(True), scopes_only(False):
        jaxpr, *rest = thunk(*zeros)
    return f(how, jaxpr), *rest


def wrap_like(f: Callable[..., Any], like: Any) -> Any:
    """`f` in the form that custom JVP and VJP primitives take their functions in."""
    return lu.wrap_init(f, debug_info=like.debug_info)


@lu.transformation2
def run_through(f: Callable[..., Any], runner: Callable[..., Any], how: Any, *args: Any) -> Any:
    """`run_through(fun, runner, how)` is `fun`, called as `runner(how, fun, *args)`."""
    return runner(how, f, *args)


def has_run(fun: Any) -> bool:
    with contextlib.suppress(lu.StoreException):
        return bool([store.val for store in fun.stores if store is not None])
    return False


def forget_run(fun: Any) -> None:
    """JAX reads a custom call's output tree from whichever of its functions ran: only one may."""
    for store in fun.stores:
        if store is not None:
            store.reset()


def hi_primitive_kind(params: Params) -> str | None:
    """The class of a `call_hi_primitive` equation, unless it is known to call no user code."""
    prim = params["_prim"]
    if type(prim).__module__.startswith("jax._src.numpy"):
        return None
    while type(prim).__name__ == "VmapOf":  # JAX 0.10 batches by wrapping.
        prim = prim.prim
    return type(prim).__name__


def expand_hi_primitive(primitive: Primitive, params: Params) -> Jaxpr:
    return trace(functools.partial(primitive.to_lojax, **params), params["_prim"].in_avals_flat)


@weak_cache(maxsize=None, trace_context_in_key=False)
def expansion(prim: Any) -> Jaxpr:
    """The same for the `_prim` of an equation, as one object for as long as that lives."""
    with keeping_scopes(True), scopes_only(False):
        return expand_hi_primitive(hi_primitive_p, {"_prim": prim})


# Hooks. Each hands JAX's own rule whatever holds none of our equations.

# Setting it keeps out what JAX traced and cached before the hooks were installed.
past_hooks: Any = jax.make_user_context(False)


def hook_batcher(primitive: Primitive, hook: Callable[..., Any]) -> None:
    """Batches with `hook(original_rule, axis_data, args, dims, **params)`."""
    rules = batching.fancy_primitive_batchers
    rules[primitive] = functools.partial(hook, rules[primitive])


def hook_batched_shard_map(wanted: Callable[[], bool], hook: Callable[..., Any]) -> None:
    """While `wanted()`, batches `shard_map` with `hook(jaxpr, axis_data, args, dims)`."""
    batch_trace: Any = batching.BatchTrace
    original = batch_trace.process_shard_map

    def process_shard_map(self: Any, primitive: Primitive, fun: Any, args: Any, **kw: Any) -> Any:
        if not wanted():
            return original(self, primitive, fun, args, **kw)
        with core.set_current_trace(self):
            closed, rebuild = trace_shard_map(primitive, fun, args, kw)
        jaxpr, consts = hoist_consts(closed)
        args = [*consts, *args]
        with core.set_current_trace(self.parent_trace):
            result = hook(jaxpr, self.axis_data, *util.unzip2(map(self.to_batch_info, args)))
        pairs = zip(*result, strict=True)
        return rebuild([x if d is None else batching.BatchTracer(self, x, d) for x, d in pairs])

    batch_trace.process_shard_map = process_shard_map


def trace_shard_map(primitive: Primitive, fun: Any, args: Any, params: Params) -> tuple[Jaxpr, Any]:
    """Returns a call of `shard_map` as a jaxpr, and what turns its outputs into the call's."""
    trees = []

    def bind(*args: Any) -> list[Any]:
        outs = primitive.bind(*args, subfuns=(fun,), **params)
        trees.append(outs.map(jax.typeof))
        return list(outs)

    return trace(bind, [jax.typeof(x) for x in args]), lambda outs: trees[0].update(outs)


def hook_bind(primitive: Primitive, hook: Callable[[Params], Params]) -> None:
    """Passes a primitive's parameters through `hook`, before any transformation sees them."""
    bind = primitive.bind_with_trace
    primitive.def_bind_with_trace(
        lambda trace, xs, avals, params: bind(trace, xs, avals, hook(params))
    )


# While it is set, the equations of users' own custom rules have the lines of those rules.
rule_lines: Any = jax.make_user_context(False)


@once
def hook_rule_lines() -> None:
    """JAX gives some equations of a custom rule the line that called its function."""

    def on_its_own_lines(_: None, rule: Callable[..., Any], *args: Any) -> Any:
        context = source_info._source_info_context
        before = context.context
        context.context = source_info.SourceInfo(None, before.name_stack)
        try:
            return rule(*args)
        finally:
            context.context = before

    def hook(params: Params) -> Params:
        fun, *rules = params["subfuns"]
        if not rule_lines.value or is_installed(rules[-1].debug_info.func_filename or ""):
            return params
        return dict(params, subfuns=(fun, *(run_through(r, on_its_own_lines, None) for r in rules)))

    hook_bind(primitives.custom_jvp_call_p, hook)
    hook_bind(primitives.custom_vjp_call_p, hook)


def hook_trace_state(beneath: Callable[[Any], Any]) -> None:
    """Has libraries that compare traces take `beneath(trace)` for the current one."""
    state: Any = core.OpaqueTraceState
    original = state.__init__
    state.__init__ = lambda self, ref: original(self, beneath(ref())._weakref)


def hook_dispatch(compiled_as: Callable[[Any, Jaxpr, Any], tuple[Jaxpr, Any] | None]) -> None:
    """Calls a `jit` as if under no trace, if `compiled_as(trace, jaxpr, out_tree)` gives it a jaxpr
    and a tree of results. Those may have further results after its own.

    JAX then files the executable under that trace, and its next such call never leaves C++. So the
    answer must be the same for as long as the trace object lives.
    """
    run = pjit._run_python_pjit

    def run_python_pjit(p: Any, *args: Any) -> Any:
        jaxpr = p.params["jaxpr"]
        if (body := compiled_as(core.trace_ctx.trace, jaxpr, p.out_tree)) is None:
            return run(p, *args)
        if body[0] is not jaxpr:
            p = p._replace(params=jit_params(p.params, body[0]), out_tree=body[1])
        with core.set_current_trace(core.eval_trace):
            return run(p, *args)

    # This frame is now around the binding of every `jit`, and must not pass for the user's line.
    source_info.register_exclusion(__file__)
    traceback_util.register_exclusion(__file__)
    pjit._run_python_pjit = run_python_pjit  # type: ignore[assignment]


def hook_inlining() -> None:
    """Two inlined calls of one `jit` share its scope objects. This puts a new entry before them."""
    inline = pe.inline_jaxpr_into_trace

    def inline_apart(trace: Any, source: Any, jaxpr: Jaxpr, *args: Any) -> Any:
        if keeping_scopes.value and any(map(name_stack, jaxpr.eqns)):
            source = source.replace(name_stack=source.name_stack.transform("inlined"))
        return inline(trace, source, jaxpr, *args)

    pe.inline_jaxpr_into_trace = inline_apart  # type: ignore[assignment]


def hook_scopes(ends: Callable[[], None]) -> None:
    """While scopes are kept, calls `ends` as the last thing in each that is still empty."""
    manager: Any = source_info.ExtendNameStackContextManager
    leave = manager.__exit__

    def leave_scope(self: Any, kind: Any, *error: Any) -> None:
        try:
            is_wanted = keeping_scopes.value and kind is None and innermost_scope()
            if is_wanted and _is_scope_empty() and not is_under_foreign_trace():
                ends()
        finally:
            leave(self, kind, *error)

    manager.__exit__ = leave_scope


def _is_scope_empty() -> bool:
    """Whether a jaxpr is being traced, and has no equation in the running scope."""
    trace = core.trace_ctx.trace
    while trace is not None and not isinstance(trace, pe.DynamicJaxprTrace):
        trace = getattr(trace, "parent_trace", None)
    if trace is None or trace.frame.auto_dce:  # That holds only tangents.
        return False
    scope = source_info.current_name_stack().stack[-1]
    return not any(e is scope for eqn in trace.frame.tracing_eqns[-1:] for e in name_stack(eqn))


def hook_vmap(wanted: Callable[[], bool], hook: Callable[..., Any]) -> None:
    """While `wanted()`, `jax.vmap` calls `hook(None, f, *args)` in the place of its flat function.

    Its entry of the name stack then follows one that is named "hooked".
    """
    batch: Any = batching.batch

    def hooked_batch(fun: Any, *args: Any, **kwargs: Any) -> Any:
        if not (kwargs.get("transform_stack", True) and wanted()):
            return batch(fun, *args, **kwargs)
        is_wrapped = isinstance(fun, lu.WrappedFun)  # As it is in JAX 0.10.
        fun = run_through(fun, hook, None) if is_wrapped else functools.partial(hook, None, fun)
        batched = batch(fun, *args, **kwargs)
        if is_wrapped:
            return run_through(batched, _marking, "hooked")
        return functools.partial(_marking, "hooked", batched)

    batching.batch = hooked_batch


def _marking(name: str, f: Callable[..., Any], *args: Any) -> Any:
    with marked(name):
        return f(*args)


def beneath_lanes(rule: Callable[..., Any], args: Sequence[Any]) -> list[Any]:
    """Applies a batching `rule(axis_data, args, dims)` for the `vmap` whose body is running."""
    trace: Any = core.trace_ctx.trace
    with core.set_current_trace(trace.parent_trace):
        outs, dims = rule(trace.axis_data, *util.unzip2(map(trace.to_batch_info, args)))
    pairs = zip(outs, dims, strict=True)
    return [x if d is None else batching.BatchTracer(trace, x, d) for x, d in pairs]


def hook_constants(hook: Callable[[Any], Any]) -> None:
    """While scopes are kept, passes each NumPy array through `hook` as it enters a jaxpr."""
    staging: Any = pe.DynamicJaxprTrace
    new_const = staging.new_const

    def hooked(self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, np.ndarray) and keeping_scopes.value:
            value = hook(value)
        return new_const(self, value, *args, **kwargs)

    staging.new_const = hooked


def hook_derivatives(wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Has `jvp`, `linearize`, `vjp` and all that is built on them differentiate `wrap(f)`."""

    def wrapping(original: Callable[..., Any]) -> Callable[..., Any]:
        return lambda f, *args, **kwargs: original(wrap(f), *args, **kwargs)

    ad.jvp, ad.linearize = wrapping(ad.jvp), wrapping(ad.linearize)


def mark_checkify() -> None:
    """`checkify` adds values to the scopes that it rewrites, and leaves no sign of itself."""
    rewrite = checkify.checkify_jaxpr_flat

    def marking(*args: Any) -> Any:
        with marked("checkify") if keeping_scopes.value else contextlib.nullcontext():
            return rewrite(*args)

    checkify.checkify_jaxpr_flat = marking  # type: ignore[assignment]


def define_sparsify(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Has `sparsify` call `rule` with its sparse operands as arrays, if that module is in use."""
    sparse = sys.modules.get("jax.experimental.sparse.transform")
    if sparse is None or primitive in sparse.sparse_rules_bcoo:
        return

    def on_buffers(env: Any, *values: Any, **params: Any) -> Any:
        return sparse.arrays_to_spvalues(
            env, rule(*sparse.spvalues_to_arrays(env, values), **params)
        )

    sparse.sparse_rules_bcsr[primitive] = sparse.sparse_rules_bcoo[primitive] = on_buffers


def define_jet(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Gives `jet` a rule, if that module is in use."""
    if jet := sys.modules.get("jax.experimental.jet"):
        jet.jet_rules[primitive] = rule


def hook_checkify(primitive: Primitive, hook: Callable[[Params], None]) -> None:
    """Shows `hook` the parameters of each equation that `checkify` is about to rewrite."""
    rule = checkify.error_checks[primitive]

    def checked(*args: Any, **params: Any) -> Any:
        hook(params)
        return rule(*args, **params)

    checkify.error_checks[primitive] = checked


def hook_split_while(
    effect: Any, replay: Callable[[Jaxpr], Jaxpr], save: Callable[..., bool]
) -> None:
    """Where JAX copies a `while` to the tangent or recomputed side, has that copy `replay`.

    JAX cannot split a loop of unknown length, so it runs the whole loop again, effects and all.
    Under remat, a loop for which `save(params)` holds is not recomputed: its results are kept.
    """
    while_p = primitives.while_p
    split, split_remat = pe.custom_partial_eval_rules[while_p], _REMAT_RULES[while_p]

    def replayed(params: Params) -> Params:
        return dict(params, **{name: replay(params[name]) for name in ("cond_jaxpr", "body_jaxpr")})

    def holds_effect(params: Params) -> bool:
        return any(effect in jaxpr.effects for jaxpr in core.jaxprs_in_params(params))

    class Replaying:
        def __init__(self, trace: Any) -> None:
            self.trace = trace

        def default_process_primitive(self, primitive: Any, tracers: Any, params: Params) -> Any:
            return self.trace.default_process_primitive(primitive, tracers, replayed(params))

    def split_rule(trace: Any, *tracers: Any, **params: Any) -> Any:
        copies = holds_effect(params) and not all(t.is_known() for t in tracers)
        return split(Replaying(trace) if copies else trace, *tracers, **params)

    def remat_rule(saveable: Any, unknown: Sequence[bool], present: Any, eqn: Any) -> Any:
        if not holds_effect(eqn.params):
            return split_remat(saveable, unknown, present, eqn)
        if not any(unknown) and save(eqn.params):
            return eqn, None, [False] * len(eqn.outvars), [False] * len(eqn.outvars), []
        copy = new_eqn(eqn, while_p, eqn.invars, eqn.outvars, **replayed(eqn.params))
        _, staged, unknown_out, *rest = split_remat(saveable, unknown, present, copy)
        return _known_part(eqn, unknown, unknown_out), staged, unknown_out, *rest

    pe.custom_partial_eval_rules[while_p], _REMAT_RULES[while_p] = split_rule, remat_rule


_REMAT_RULES = pe.partial_eval_jaxpr_custom_rules


def _known_part(eqn: Any, unknown: Sequence[bool], unknown_out: Sequence[bool]) -> Any:
    if not any(unknown):
        return eqn
    whole = trace(functools.partial(eqn.primitive.bind, **eqn.params), [v.aval for v in eqn.invars])
    known, *_ = split_by_unknowns(whole, unknown, list(unknown_out))
    invars, _ = util.partition_list(unknown, eqn.invars)
    outvars, _ = util.partition_list(unknown_out, eqn.outvars)
    known = prune(known, [i < len(outvars) for i in range(len(known.out_avals))])
    return new_eqn(eqn, primitives.closed_call_p, invars, outvars, call_jaxpr=known)


HOISTS_FROM_SCANS = hasattr(loops, "_scan_known_hoisting")  # Before JAX 0.12.2.


def keep_inside_scans(effect: Any) -> None:
    """Stops differentiation from hoisting equations with this effect out of a `scan`.

    JAX finds loop-invariant work by partial evaluation, which ignores effects: it would run such
    an equation once in all, or drop it if its results are unused. It would also take equations
    out of their scopes.
    """
    if not HOISTS_FROM_SCANS:
        return
    hoist, split_remat = vars(loops)["_scan_known_hoisting"], _REMAT_RULES[primitives.scan_p]
    state = threading.local()

    def remat_rule(*args: Any) -> Any:
        # This rule hoists in line, by its only call of `partial_eval_jaxpr_nounits`.
        before, state.hoisting = getattr(state, "hoisting", False), True
        try:
            return split_remat(*args)
        finally:
            state.hoisting = before

    def split(jaxpr: Jaxpr, *args: Any, **kwargs: Any) -> Any:
        jaxpr = _pinned(jaxpr, effect) if getattr(state, "hoisting", False) else jaxpr
        return split_by_unknowns(jaxpr, *args, **kwargs)

    vars(loops)["_scan_known_hoisting"] = lambda jaxpr, *args: hoist(_pinned(jaxpr, effect), *args)
    _REMAT_RULES[primitives.scan_p] = remat_rule
    pe.partial_eval_jaxpr_nounits = split


def _pinned(jaxpr: Jaxpr, effect: Any) -> Jaxpr:
    if keeping_scopes.value and parts(jaxpr)[0].eqns:
        return _pin_equations(jaxpr, None)
    return _pin_equations(jaxpr, effect) if effect in jaxpr.effects else jaxpr


@weak_cache
def _pin_equations(jaxpr: Jaxpr, effect: Any) -> Jaxpr:
    """Pins those with the effect, or all if it is None."""

    def pin(eqn: Any) -> Any:
        if effect and effect not in eqn.effects:
            return eqn
        if effect and eqn.primitive is primitives.jit_p:  # Its other equations may be hoisted.
            return eqn.replace(params=dict(eqn.params, jaxpr=_pinned(eqn.params["jaxpr"], effect)))
        return eqn.replace(primitive=_pin_p, params={"eqn": eqn})

    open_jaxpr, consts = parts(jaxpr)
    start = open_jaxpr.eqns[0].replace(
        primitive=_pin_p, params={"eqn": None}, invars=[], outvars=[]
    )
    return ClosedJaxpr(open_jaxpr.replace(eqns=[start, *map(pin, open_jaxpr.eqns)]), consts)


class _ReadOnce(list[Any]):
    """A trace's effect handles. JAX keeps them past their use, which `checking_leaks` reports."""

    def __iter__(self) -> Iterator[Any]:
        handles, self[:] = self[:], []
        return iter(handles)


def _stage_pinned(trace: Any, *tracers: Any, eqn: Any) -> list[Any]:
    """Stages the original equation, even if all its inputs are known."""
    if eqn is None:
        trace.effect_handles = _ReadOnce(trace.effect_handles)
        return []
    ins = [trace.instantiate_const(t) for t in tracers]
    outs = [pe.JaxprTracer(trace, pe.PartialVal.unknown(v.aval), None) for v in eqn.outvars]
    effs = {
        e.replace(eqn.invars.index(e.input)) if isinstance(e, effects.JaxprInputEffect) else e
        for e in eqn.effects
    }
    source = source_info_util.current().replace(name_stack=eqn.source_info.name_stack)
    recipe = pe.new_eqn_recipe(trace, ins, outs, eqn.primitive, eqn.params, effs, source)
    for out in outs:
        out.recipe = recipe
    trace.effect_handles.append(pe.EffectHandle(ins, recipe))
    return outs


_pin_p = Primitive("pin")
_pin_p.multiple_results = True
pe.custom_partial_eval_rules[_pin_p] = _stage_pinned
