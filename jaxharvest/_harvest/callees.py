"""Tells whether a function does nothing but call a `jit`, so that no Python reads its results."""

import dis
import functools
import inspect
import re
import types
from typing import Any

from .. import _jax

# Bytecode that loads names and constants, makes one call, and returns its result or nothing.
_NAME = r"(LOAD_(FAST\w*|GLOBAL|DEREF|CONST|SMALL_INT)|BUILD_(TUPLE|LIST)) "
_ONE_CALL = re.compile(
    rf"LOAD_(GLOBAL|DEREF) ({_NAME})*CALL(_KW)? "
    r"(RETURN_VALUE|POP_TOP (LOAD_CONST RETURN_VALUE|RETURN_CONST))"
)
_IDLE = ("COPY_FREE_VARS", "RESUME", "PUSH_NULL", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOP")


def only_calls_jit(f: Any) -> bool:
    """Whether `f` is a `jit`, perhaps with some of its arguments bound."""
    return _jax.is_jit(_unbound(f))


def ends_in_jit(f: Any) -> bool:
    """The same, but it may also bind them as `lambda x: jitted(weights, x)` does.

    Ask at each call, since the name `jitted` may be given to something else.
    """
    f = _unbound(f)
    if type(f) is types.FunctionType and (name := _only_callee(f.__code__)):
        if name not in f.__code__.co_freevars:
            return only_calls_jit(f.__globals__.get(name))
        f = inspect.getclosurevars(f).nonlocals.get(name)
    return only_calls_jit(f)


def _unbound(f: Any) -> Any:
    while type(f) in (functools.partial, types.MethodType):
        f = f.func if type(f) is functools.partial else f.__func__
    return f


@functools.lru_cache(maxsize=256)
def _only_callee(code: types.CodeType) -> str | None:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE]
    return steps[0].argval if _ONE_CALL.fullmatch(" ".join(s.opname for s in steps)) else None
