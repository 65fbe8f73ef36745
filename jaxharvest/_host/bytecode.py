"""Reads the user's bytecode, for the two things that no proxy can notice.

C code such as `math.exp` takes the value of a subclass of `float` without calling any method of it.
And `type(x)` gives a proxy's own class.
"""

import contextlib
import dis
import functools
import itertools
import sys
from types import CodeType, FrameType

from .. import _jax
from .._base import OUR_FOLDER, nested_code

# For each running function of the user's, outermost first, its code and its current instruction.
Position = list[tuple[CodeType, int]]

_NOT_USERS = (OUR_FOLDER, _jax.JAX_FOLDER, contextlib.__file__)
# How the names of the instructions start that may compute with a value, or lead to one that does.
_COMPUTING = ("CALL", "BINARY", "POP_JUMP")
_PRINTING = ("LOAD_ATTR", "LOAD_METHOD", "FORMAT", "CONVERT_VALUE")
_COMPARING = ("IS_OP", "CONTAINS_OP", "COMPARE_OP")
_NAMING = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR", "LOAD_METHOD")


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


@functools.lru_cache(maxsize=4096)
def compared_with_types(outer: CodeType, loosely: bool) -> frozenset[str]:
    """The names that a function may compare a `type(x)` with, such as "float".

    Unless `loosely`, those are only the names on a line that takes a type or makes a comparison.
    """
    names = set[str]()
    for code in filter(_keeps_a_type, nested_code(outer)):
        steps = [(step, step.positions or dis.Positions()) for step in dis.get_instructions(code)]
        lines = {
            line
            for step, at in steps
            if loosely or step.opname in _COMPARING or step.argval == "type"
            for line in range(at.lineno or 0, (at.end_lineno or 0) + 1)
        }
        names.update(s.argval for s, at in steps if s.opname in _NAMING and at.lineno in lines)
    return frozenset(names)


@functools.lru_cache(maxsize=4096)
def compares_unnamed_types(outer: CodeType) -> bool:
    """Whether it compares a `type(x)` without naming a class, as `type(x) is type(y)` does."""
    for code in filter(_keeps_a_type, nested_code(outer)):
        steps = list(dis.get_instructions(code))
        for test in (step for step in steps if step.opname in _COMPARING):
            operands = [step for step in steps if _is_within(step, test)]
            names = [step.argval for step in operands if step.opname in _NAMING]
            is_of_others = code.co_name == "__eq__" or any(map(_is_self_or_none, operands))
            if (names == ["type"] or names.count("type") > 1) and not is_of_others:
                return True
    return False


def _is_self_or_none(step: dis.Instruction) -> bool:
    return (step.opname, step.argval) in (("LOAD_FAST", "self"), ("LOAD_CONST", None))


def _is_within(inner: dis.Instruction, outer: dis.Instruction) -> bool:
    """Whether one instruction's source text is part of another's."""
    (start, end), (first, last) = (
        ((at.lineno or 0, at.col_offset or 0), (at.end_lineno or 0, at.end_col_offset or 0))
        for at in (step.positions or dis.Positions() for step in (inner, outer))
    )
    return first <= start and end <= last


def _keeps_a_type(code: CodeType) -> bool:
    """Whether it does more with a `type(x)` than print it or take an attribute, as messages do."""
    steps = iter(dis.get_instructions(code) if "type" in code.co_names else ())
    for step in steps:
        if step.opname == "LOAD_GLOBAL" and step.argval == "type":
            next((other for other in steps if other.opname == "CALL"), None)
            if not next(steps, step).opname.startswith(_PRINTING):
                return True
    return False
