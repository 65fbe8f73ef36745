"""Finds the way to run an operation: a rule of ours, other operations, or torchax's rule."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from ..schemas import functional
from .torchax import translations

aten, Tag = torch.ops.aten, torch.Tag
Rule = Callable[..., Any]

# The keys of these tables are operations, or packets of all the overloads of one.
# A rule takes the layout of the first result, and then the operation's arguments with arrays.
RULES: dict[Any, Rule] = {}
# A rewrite takes tensors and calls other operations, or returns `NotImplemented`.
REWRITES: dict[Any, Rule] = {}
# What to call on meta tensors in the place of an operation that is stricter there than on a CPU.
LAYOUTS: dict[Any, Rule] = {}
_TORCHAX = translations()


def _adding_to(table: dict[Any, Rule], *ops: Any) -> Callable[[Rule], Rule]:
    def add(f: Rule) -> Rule:
        table.update(dict.fromkeys(ops, f))
        return f

    return add


rule, rewrite = functools.partial(_adding_to, RULES), functools.partial(_adding_to, REWRITES)


def _find(table: Any, op: Any) -> Any:
    return table.get(op) or table.get(op.overloadpacket)


@functools.cache
def rewrite_of(op: Any) -> Rule | None:
    if ours := _find(REWRITES, op):
        return ours
    if _find(RULES, op):
        return None
    if op._can_decompose():
        return op.decompose
    if op.namespace == "prims":  # Some of PyTorch's decompositions end in these.
        return getattr(op, "impl_aten", None)
    is_write = op._schema.is_mutable and functional(op)
    if is_write or Tag.nondeterministic_seeded in op.tags or _find(_TORCHAX, op):
        return None
    return decomposition_table.get(op)


@functools.cache
def rule_of(op: Any) -> Rule | None:
    theirs = _find(_TORCHAX, op)
    return _find(RULES, op) or (theirs and (lambda _, *args, **kwargs: theirs(*args, **kwargs)))


def needs_values(op: Any, args: Any, kwargs: Any) -> bool:
    """Whether the result is a Python number, or has a shape that depends on values."""
    if op.overloadpacket is aten.index or kwargs.get("output_size") is not None:
        return False
    return Tag.data_dependent_output in op.tags or Tag.dynamic_output_shape in op.tags
