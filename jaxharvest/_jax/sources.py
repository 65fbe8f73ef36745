"""Tells the user's code from JAX's and ours, in Python frames and in the sources of equations."""

import functools
import inspect
import os
import sys
import types
from collections.abc import Sequence
from typing import Any

import jax
from jax._src import source_info_util as source_info

from .._base import OUR_FOLDER
from .jaxprs import Jaxpr, parts

JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# Where JAX defines its numerical functions, which call no function of the user's.
_NUMERICS = (
    *(
        os.path.join(JAX_FOLDER, "_src", folder)
        for folder in ("nn", "numpy", "scipy", "third_party")
    ),
    *(os.path.join(JAX_FOLDER, "_src", "lax", name) for name in ("other", "linalg", "special")),
    os.path.join(JAX_FOLDER, "_src", "ops", "special"),
)


def is_jax_code(jaxpr: Jaxpr) -> bool:
    """Whether it was traced from a numerical function of JAX's.

    JAX caches such a trace, so the lines of its equations are those of an earlier caller.
    """
    return (parts(jaxpr)[0].debug_info.func_filename or "").startswith(_NUMERICS)


def may_be_made_in(array: Any, function: Any) -> bool:
    """Whether a call of this Python function made an array, or JAX kept no record of what did."""
    traceback = getattr(array, "traceback", None)
    return traceback is None or any(code is function.__code__ for code in traceback.raw_frames()[0])


def is_jax_function(fun: Jaxpr, rule: Any) -> bool:
    """Whether a function with a custom rule is one of JAX's own, which call no user code."""
    return is_jax_code(fun) and (rule.debug_info.func_filename or "").startswith(JAX_FOLDER)


def is_jax_rule(rule: Any) -> bool:
    """Whether a numerical function of JAX's has this rule. One from `defjvps` may be anyone's."""
    file = rule.debug_info.func_filename or ""
    is_in_lax = os.path.dirname(file) == os.path.join(JAX_FOLDER, "_src", "lax")
    return is_in_lax or file.startswith(_NUMERICS)


def is_callback_or_policy(f: Any) -> bool:
    """Whether it is a closure that JAX made for `jax.debug.callback` or a checkpoint policy."""
    is_jax = type(f) is types.FunctionType and f.__code__.co_filename.startswith(JAX_FOLDER)
    return is_jax and f.__name__ in ("_flat_callback", "policy")


def closed_over(f: Any) -> tuple[Any, ...]:
    """What such a closure holds. Its sets and dicts are its own and never change, so are frozen."""
    cells = (cell.cell_contents for cell in f.__closure__ or ())
    return tuple(
        frozenset(x) if type(x) is set else tuple(x.items()) if type(x) is dict else x
        for x in cells
    )


def describe_print(eqn: Any) -> str:
    """Tells apart prints and debug callbacks, whose equations may have lost their source lines."""
    if "fmt" in eqn.params:
        return f"a print of {eqn.params['fmt']!r}"
    f = eqn.params["callback"]
    f = inspect.getclosurevars(f).nonlocals.get("callback", f) if is_callback_or_policy(f) else f
    while isinstance(f, functools.partial):
        f = f.func
    code = getattr(f, "__code__", None)
    name = f"{code.co_filename}:{code.co_firstlineno}" if code else getattr(f, "__qualname__", "")
    return f"a debug callback ({name or type(f).__name__})"


def is_transforming(frame: Any) -> bool:
    """Whether a Python frame is that of a transformation, and not of a mere `named_call`."""
    file = frame.f_code.co_filename
    return file.startswith(JAX_FOLDER) and file != source_info.__file__


def is_pruning_for_a_library() -> bool:
    """Whether the running `dce_jaxpr` was called by other code than JAX's or ours."""
    frame: Any = sys._getframe(1)
    while frame.f_back and frame.f_back.f_code.co_filename.startswith((JAX_FOLDER, OUR_FOLDER)):
        frame = frame.f_back
    return bool(frame.f_code.co_name.startswith("dce_jaxpr"))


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


def own_lines(eqn: Any) -> tuple[str, ...]:
    """`file:line` of the calls around an equation that are not ours or JAX's, innermost first.

    They stop where its jaxpr begins. Frames beyond are of whichever call first traced that jaxpr.
    """
    traceback, lines = eqn.source_info.traceback, []
    for code, offset in zip(*traceback.raw_frames(), strict=True) if traceback else ():
        file = code.co_filename
        if file.startswith(JAX_FOLDER) and code.co_name.startswith("trace_to_jaxpr"):
            break
        if source_info.is_user_filename(file) and not file.startswith(OUR_FOLDER):
            lines.append(f"{file}:{source_info.raw_frame_to_frame(code, offset).start_line}")
    return tuple(lines)
