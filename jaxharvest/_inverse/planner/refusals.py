"""Puts into words why a function has no inverse, or no log-determinant."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base import NonInvertibleError
from ..execution.pieces import bounding_box, crop
from ..execution.schedule import Plan
from ..facts.constants import fixed
from ..graph.graph import Op, Var, is_float
from ..graph.masks import ALL, Mask
from ..graph.rule import CUSTOM
from .blame import loses_information

_LISTED = 4


def name_of(f: Any) -> str:
    while isinstance(f, functools.partial):
        f = f.func
    name = getattr(f, "__name__", type(f).__name__)
    return "the function" if name == "<lambda>" else f"`{name}`"


def unsolved(
    f: Any, plan: Plan, names: Sequence[str], credit: Sequence[Mask], searchable: bool
) -> NonInvertibleError:
    """The refusal of an incomplete plan. It is `searchable` if `assume="bijective"` would do."""
    graph = plan.graph
    unknown = [
        (name, var)
        for name, var in zip(names, graph.inputs, strict=True)
        if plan.known[var] is not ALL
    ]
    listed = [_elements(name, var, ~plan.known[var]) for name, var in unknown[:_LISTED]]
    outputs = sum(mask.count(var.shape) for var, mask in zip(graph.outputs, credit, strict=False))
    inputs = sum(var.size for var in graph.inputs)
    remedy = "Pass what is known as a keyword, or close over it."
    if obstacle := max(plan.obstacles, key=lambda obstacle: obstacle.lossy, default=None):
        # Floats cannot be packed into fewer floats.
        shrinks = outputs < inputs and all(map(is_float, (*graph.inputs, *graph.outputs)))
        is_sure = obstacle.lossy and (shrinks or loses_information(obstacle.op, graph))
        claim = "{} is not injective" if is_sure else "could not prove that {} is injective"
        cause, remedy = f"{claim.format(obstacle.op)}: {obstacle.reason}", obstacle.remedy
    elif any(not var.consumers for _, var in unknown):
        cause = "it is not injective: its result does not depend on all of its inputs"
    else:
        cause, remedy = "could not prove that it is injective", CUSTOM
    if not (obstacle and obstacle.lossy) and any(map(_may_be_float_mask, graph.ops)):
        remedy += " If a traced array of zeros and ones is a mask, make it boolean."
    if searchable and outputs >= inputs:
        remedy += ' If the function is one-to-one on its `domain`, `assume="bijective"` inverts it '
        remedy += "numerically."
    if outputs < inputs:
        cause += f". The function maps {inputs} numbers to {outputs}"
        remedy += " Pass what is known as a keyword." * (len(graph.inputs) > 1 and bool(obstacle))
    more = f" and {len(unknown) - _LISTED} more" if len(unknown) > _LISTED else ""
    error = NonInvertibleError(
        f"Cannot invert {name_of(f)}: {cause}. That leaves {', '.join(listed)}{more} "
        f"unresolved. {remedy}"
    )
    vars(error).update(cause=cause, is_searchable=searchable)  # A density words its own refusal.
    return error


def _may_be_float_mask(op: Op) -> bool:
    """Whether it is `1 - mask` or `weights * mask`, for arrays that are traced."""
    if op.name not in ("sub", "mul") or op.out.live or op.out.size < 2 or fixed(op.out) is not None:
        return False
    if op.name == "mul":
        return all(len(var.shape) > 1 and fixed(var) is None for var in op.ins)
    return bool(np.all(fixed(op.ins[0]) == 1))


def _elements(name: str, var: Var, mask: Mask) -> str:
    bits = mask.bits(var.shape)
    if bits.all():
        return f"`{name}`"
    box = bounding_box(bits)
    if crop(bits, box).all():
        return f"`{name}[{', '.join(map(_slice, box, var.shape))}]`"
    first = ", ".join(f"`{name}{index.tolist()}`" for index in np.argwhere(bits)[:_LISTED])
    count = int(bits.sum())
    return f"{count} elements of `{name}` ({first}{', ...' * (count > _LISTED)})"


def _slice(span: range, size: int) -> str:
    if len(span) in (1, size):
        return str(span.start) if len(span) < size else ":"
    return f"{span.start}:{span.stop}" + (f":{span.step}" if span.step > 1 else "")


def check_log_det(f: Any, plan: Plan, per_element: bool) -> None:
    if plan.surplus:
        raise NonInvertibleError(
            f"No log-determinant is defined for {name_of(f)}: some of its outputs follow from the "
            "others, so its Jacobian is not square. Slice them off, or return them with "
            "`jh.call_and_ldj(f, has_aux=True)`. `jh.inverse` works as it is."
        )
    if per_element and plan.mixing:
        raise NonInvertibleError(
            f"With `reduce_ildj=False` each input of {name_of(f)} needs a term of its own, but "
            f"{plan.mixing} mixes elements. Use `event_ndims` for a log-determinant per example."
        )
