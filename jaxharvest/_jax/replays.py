"""What `first_nan` needs to record a program and run it again. Nothing here runs at import."""

import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import source_info_util as source_info
from jax.experimental import io_callback
from jax.extend import source_info_util
from jax.extend.core import Primitive, new_jaxpr_eqn, primitives

from .._base import is_installed
from .custom import hi_primitive_p, run_through
from .hooks import Hook, Monkeypatch, NeededBy, install
from .jaxprs import Jaxpr, Params, jaxprs_in, primitive_named, trace
from .patches import patch_params
from .sources import JAX_FOLDER, user_line
from .versions import private

CALLBACK_LOGGERS = [logging.getLogger(f.__module__) for f in (io_callback, jax.debug.callback)]


def bound_here(primitive: Primitive, params: Params, invars: list[Any]) -> Any:
    """The equation that binding a primitive on this line would give, without its results."""
    try:
        _, effs = primitive.abstract_eval(*(v.aval for v in invars), **params)
    except NotImplementedError:
        effs = {effect for jaxpr in jaxprs_in(params) for effect in jaxpr.effects}
    return new_jaxpr_eqn(invars, [], primitive, params, effs, source_info_util.current())


def implementation(eqn: Any) -> Jaxpr | None:
    """What a primitive does, if somebody has defined that by a function of JAX operations."""
    primitive, params = eqn.primitive, eqn.params
    run = vars(primitive).get("impl")
    if primitive is hi_primitive_p:
        run = primitive.to_lojax
    elif primitive.name not in ("custom_linear_solve", "linear_call"):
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
    backend = jax.default_backend()
    here = {"cuda", "rocm", "oneapi"} if backend == "gpu" else {backend}
    return next(i for i, names in enumerate(platforms) if names is None or here & set(names))


def forget_failed_effects() -> None:
    """Clears the error of a callback, which JAX would raise again for each later effect."""
    with contextlib.suppress(Exception):
        jax.effects_barrier()
    private("dispatch", "runtime_tokens").clear()


# The lines of custom rules

# Set while `first_nan` runs. The equations of users' own custom rules then have those rules' lines.
rule_lines: Any = jax.make_user_context(False)
_CUSTOM_CALLS = (primitives.custom_jvp_call_p, primitives.custom_vjp_call_p)


def _has_users_rule(params: Params) -> bool:
    if not rule_lines.value:
        return False
    file = params["subfuns"][-1].debug_info.func_filename or ""
    return not (file.startswith(JAX_FOLDER) or is_installed(file))


def _with_own_lines(params: Params) -> Params:
    """JAX gives some equations of a custom rule the line that called the rule's function."""
    if not _has_users_rule(params):
        return params
    fun, *rules = params["subfuns"]
    return dict(params, subfuns=(fun, *(run_through(r, _on_own_lines, None) for r in rules)))


def _on_own_lines(_: None, rule: Callable[..., Any], *args: Any) -> Any:
    context = source_info._source_info_context
    before = context.context
    context.context = source_info_util.SourceInfo(None, before.name_stack)
    try:
        return rule(*args)
    finally:
        context.context = before


def _check_rule_lines() -> bool:
    def rule(xs: Any, dots: Any) -> Any:
        return jax.lax.cos(*xs), *dots

    rule.__code__ = rule.__code__.replace(co_filename="a_users_file.py")
    f = jax.custom_jvp(lambda x: x)
    f.defjvp(rule)
    with rule_lines(True):
        (call,) = jax.make_jaxpr(lambda x: jax.jvp(jax.jit(f), (x,), (x,)))(1.0).eqns
    return (user_line(call.params["jaxpr"].eqns[0]) or "").startswith("a_users_file.py")


RULE_LINES = Hook(
    "the source lines of custom rules",
    lambda: [patch_params(primitive, _with_own_lines) for primitive in _CUSTOM_CALLS],
    _check_rule_lines,
    lambda primitive, params: primitive in _CUSTOM_CALLS and _has_users_rule(params),
)


# Callbacks

_listeners: dict[object, Callable[..., Any]] = {}


@contextlib.contextmanager
def watching_callbacks(listener: Callable[..., Any]) -> Iterator[None]:
    """Has each callback, on any thread, run as `listener(callback, run, *args)`.

    That holds for code that is compiled already, which looks the patched functions up at each call.
    """
    install(CALLBACKS)
    _listeners[key := object()] = listener
    try:
        yield
    finally:
        del _listeners[key]


def _listened(impl: Any, *args: Any, callback: Any, **params: Any) -> Any:
    run = callback
    for listener in list(_listeners.values()):
        run = functools.partial(listener, callback, run)
    return impl(*args, callback=run, **params)


def _check_callbacks() -> bool:
    def f(x: Any) -> Any:
        jax.debug.callback(np.copy, x)
        return io_callback(np.copy, x, jax.pure_callback(np.copy, x, x))

    def listener(callback: Any, run: Any, *args: Any) -> Any:
        seen.append(callback)
        return run(*args)

    seen: list[Any] = []
    with rule_lines(True), watching_callbacks(listener):
        jax.block_until_ready(jax.jit(f)(1.0))
        jax.effects_barrier()
    return len(seen) >= 3


CALLBACKS = Hook(
    "callbacks",
    lambda: [
        Monkeypatch.around(private("callback"), "io_callback_impl", _listened),
        Monkeypatch.around(private("callback"), "pure_callback_impl", _listened),
        Monkeypatch.around(primitive_named("debug_callback"), "impl", _listened),
    ],
    _check_callbacks,
    lambda primitive, _: rule_lines.value and primitive.name.endswith("_callback"),
)


# Reads of arrays by Python

# Each has the thread that it listens to.
_readers: dict[object, tuple[int, Callable[[Any, Any], None]]] = {}


@contextlib.contextmanager
def watching_reads(note: Callable[[Any, Any], None]) -> Iterator[None]:
    """Calls `note(array, result)` when this thread turns an array into a number or a NumPy array.

    It misses NumPy's own reads of an array on the CPU, which use the buffer protocol.
    """
    _readers[key := object()] = threading.get_ident(), note
    try:
        with READS.applied():
            yield
    finally:
        del _readers[key]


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


def _check_reads() -> bool:
    reads = (bool, float, jax.device_get, lambda x: x.item(), lambda x: x.tolist())
    arrays, seen = [jax.device_put(1.0) for _ in reads], set()
    _readers[seen_by := object()] = threading.get_ident(), lambda x, _: seen.add(id(x))
    try:
        for read, x in zip(reads, arrays, strict=True):
            read(x)
    finally:
        del _readers[seen_by]
    return seen >= set(map(id, arrays))


def _patch_reads() -> list[Monkeypatch]:
    array = private("array", "ArrayImpl")
    return [
        Monkeypatch(array, name, _watched) for name in ("_value", "__bool__", "__float__", "item")
    ]


READS = Hook("the reads of arrays", _patch_reads, _check_reads, NeededBy.EVERYTHING, True)
