"""Reads the user's bytecode, for the two things that no proxy can notice.

C code such as `math.exp` takes the value of a subclass of `float` without calling any method of it.
And `type(x)` gives a proxy's own class.
"""

import contextlib
import dis
import functools
import itertools
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

from .. import _jax
from .._base import OUR_FOLDER

# For each running function of the user's, outermost first, its code and its current instruction.
Position = list[tuple[CodeType, int]]

_NOT_USERS = (OUR_FOLDER, _jax.JAX_FOLDER, contextlib.__file__)
# How the names of the instructions start that may compute with a value, or lead to one that does.
_COMPUTING = ("CALL", "BINARY", "POP_JUMP")
_PRINTING = ("LOAD_ATTR", "LOAD_METHOD", "FORMAT", "CONVERT_VALUE")


def position() -> Position:
    frame: FrameType | None = sys._getframe(1)
    found = []
    while frame:
        if not frame.f_code.co_filename.startswith(_NOT_USERS):
            found.append((frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return found[::-1]


def computes_between(then: Position, now: Position) -> bool:
    """Whether the user's code may have computed anything since `then`, before its current call."""
    shared = len(list(itertools.takewhile(lambda p: p[0] == p[1], zip(then, now, strict=False))))
    ends = dict(now[shared : shared + 1])
    return any(_computes(code, start, ends.get(code)) for code, start in then[shared:])


@functools.lru_cache(maxsize=1024)
def _computes(code: CodeType, start: int, end: int | None) -> bool:
    """Looks strictly between two offsets. With no `end`, it looks as far as the next `return`."""
    steps = list(dis.get_instructions(code))
    first, last = (
        next(step for step in reversed(steps) if step.offset <= at) for at in (start, end or start)
    )
    if first.opname == "PRECALL":  # In Python 3.11, it may do the work of the `CALL` after it.
        start = steps[steps.index(first) + 1].offset
    for step in steps:
        if step.offset <= start:
            continue
        if (end is not None and step is last) or "RETURN" in step.opname:
            return end is not None and step is not last
        if step.opname.startswith(_COMPUTING):
            return True
        start = step.argval - 1 if step.opname == "JUMP_FORWARD" else start
    return True


def compared_types(codes: Iterable[CodeType]) -> set[str]:
    """The names that these functions may compare a `type(x)` with, such as "float"."""
    inner = (code for outer in codes for code in nested_code(outer) if "type" in code.co_names)
    return {name for code in filter(_keeps_a_type, inner) for name in code.co_names}


@functools.lru_cache(maxsize=1024)
def _keeps_a_type(code: CodeType) -> bool:
    """Whether it does more with a `type(x)` than print it or take an attribute, as messages do."""
    steps = iter(dis.get_instructions(code))
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            next((other for other in steps if other.opname == "CALL"), None)
            if not next(steps, step).opname.startswith(_PRINTING):
                return True
    return False


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """A function's code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)
