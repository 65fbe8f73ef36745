"""Tells from a function's bytecode whether it may ask if two values are one object.

`tap` gives each argument a tracer of its own, which would change the answer of `q is k`.
"""

import builtins
import dis
import functools
import inspect
import types
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from .._base import nested_code
from .reach import variables

# A dotted name that starts with a global or a variable of a closure, such as `jnp.float32`.
_Dotted = tuple[str, ...]


def compares_arrays(f: types.FunctionType) -> bool:
    """Whether it calls `id`, or applies `is` to two things that may both be arrays."""
    return any(
        all(isinstance(x, jax.Array | np.ndarray) for x in test) for test in identity_tests(f)
    )


def identity_tests(f: types.FunctionType) -> list[list[Any]]:
    """For each `id` or `is` that may be about an argument, the operands that are known."""
    tests = _tests(f.__code__)
    named = {**vars(builtins), **variables(f)} if tests else {}

    def looked_up(first: str, *attributes: str) -> Any:
        return functools.reduce(_attribute, attributes, named[first])

    # Any other name is a variable of an inner function.
    return [[looked_up(*name) for name in test if name[0] in named] for test in tests]


def _attribute(value: Any, name: str) -> Any:
    return inspect.getattr_static(value, name, None)


@functools.lru_cache(maxsize=4096)
def _tests(outer: types.CodeType) -> list[list[_Dotted]]:
    """For each test of identity, those of its operands that can be looked up."""
    tests: list[list[_Dotted]] = []
    for code in nested_code(outer):
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for i, step in enumerate(steps):
            is_id = step.opname == "LOAD_GLOBAL" and step.argval == "id"
            if is_id or (step.opcode in dis.hasname and step.argval in ("is_", "is_not")):
                tests.append([])
            elif step.opname == "IS_OP" and (names := _operands(steps[:i])) is not None:
                tests.append(names)
    return tests


def _operands(steps: Sequence[dis.Instruction]) -> list[_Dotted] | None:
    """Reads back from an `is`. None if an operand is plainly no array."""
    names, end = [], len(steps)
    for _ in range(2):
        start = end - 1
        while steps[start].opname == "LOAD_ATTR":
            start -= 1
        first, last = steps[start], steps[end - 1]
        if last.opname == "LOAD_CONST" or last.argval in ("dtype", "__class__"):
            return None
        if first.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            names.append(tuple(step.argval for step in steps[start:end]))
        elif first.opname != "LOAD_FAST":  # Where a longer expression starts is not known.
            break
        end = start
    return names
