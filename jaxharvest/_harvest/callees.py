"""Tells whether a function does nothing but call a `jit`, so that no Python reads its results."""

import dis
import functools
import re
import types
from typing import Any

from .. import _jax
from .._base import unbound

# Bytecode that loads names and constants, makes one call, and returns its result or nothing.
_NAME = r"(LOAD_(FAST\w*|GLOBAL|DEREF|CONST|SMALL_INT)|BUILD_(TUPLE|LIST)) "
_ONE_CALL = re.compile(
    rf"LOAD_(GLOBAL|DEREF) ({_NAME})*CALL(_KW)? "
    r"(RETURN_VALUE|(?P<drops>POP_TOP) (LOAD_CONST RETURN_VALUE|RETURN_CONST))"
)
_IDLE = ("COPY_FREE_VARS", "RESUME", "PUSH_NULL", "KW_NAMES", "PRECALL", "EXTENDED_ARG", "NOP")


def ends_in_jit(f: Any, must_return: bool = False) -> bool:
    """Whether `f` is a `jit`, or binds arguments of one as `lambda x: jitted(weights, x)` does.

    Unless it `must_return` the result, it may also drop it. Ask at each call, since the name
    `jitted` may be given to something else.
    """
    f = unbound(f)
    if type(f) is types.FunctionType and (name := _only_callee(f.__code__, must_return)):
        cells = dict(zip(f.__code__.co_freevars, f.__closure__ or (), strict=True))
        try:
            f = cells[name].cell_contents if name in cells else f.__globals__.get(name)
        except ValueError:  # It is not assigned yet.
            return False
    return _jax.is_jit(unbound(f))


@functools.lru_cache(maxsize=256)
def _only_callee(code: types.CodeType, must_return: bool) -> str | None:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _IDLE]
    call = _ONE_CALL.fullmatch(" ".join(step.opname for step in steps))
    return steps[0].argval if call and not (must_return and call["drops"]) else None
