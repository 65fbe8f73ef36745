"""Decides whether a refusal may say that a function *is not injective*.

An operation that maps two values to one proves that only if the function's input can bring it to
both, and if nothing else carries the difference to the outputs. `x + floor(x)` and
`sort(cumsum(exp(x)))` are injective. Where this cannot tell, the refusal says "could not prove".
"""

import dataclasses

import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..facts.bounds import hull
from ..facts.constants import fixed
from ..facts.domain import traced_bounds
from ..facts.intervals import CURVES
from ..graph.graph import Agenda, Graph, Op, Var, is_complex, is_float
from ..graph.masks import ALL, NONE, Mask, TangledError
from ..graph.primitives import ADDITIVE, COPIES
from ..graph.rule import only_moves, rule_of
from ..lowering.normalise import normalise
from .plan import plan

_TIGHT = {*ADDITIVE, *CURVES, "mul", "div", "integer_pow", "logaddexp", "logit"}
# These reach every value, if their operand does.
_ONTO = {"dot_general", "cumsum", "triangular_solve", "fft", "conj"}
_PARTS = {"complex", "real", "imag"}
# Whether these lose anything depends on how their operands, or its elements, are related.
_RELATING = {"max", "min", "clamp", "pow", "rem", "remainder", "sort", "top_k", "cummax", "cummin"}
_BENDING = {*_RELATING, "select_n", "abs", "sign", "or", "and"}


def loses_information(op: Op, graph: Graph) -> bool:
    """Whether the function does, given that the operation or the region that it ends does."""
    if any(map(traced_bounds, graph.inputs)) or _may_keep_all(op):
        return False
    needs, inner = dict[Var, Mask](), {op}
    pending, chain = Agenda(-1), list[Op]()

    def enter(own: Op, wanted: list[Mask]) -> None:
        for var, need in zip(own.ins, _needs(own, wanted), strict=True):
            if var.live and need:
                needs[var] = needs.get(var, NONE) | need
                pending.push_producer(var)

    enter(op, [ALL] * len(op.outs))
    in_region = len(needs) > 1 or op.name == "select_n"
    if in_region and op.name in _RELATING:
        return False
    while own := pending.pop():
        open_ends = [var for var in needs if var.producer not in inner]
        in_region &= len(open_ends) > 1 or open_ends[0].dtype == bool
        chain += [] if in_region else [own]
        inner.add(own)
        enter(own, [needs.get(var, NONE) for var in own.outs])
    ends = [var for var in needs if var.producer is None or var.producer in chain]
    if any(_is_bypassed(var, needs[var], inner) for var in needs):
        return False
    # What is smooth and singular stays so after any map that keeps the number of elements.
    region = inner.difference(chain)
    if len(region) > 1 and is_float(op.out) and not any(own.name in _BENDING for own in region):
        sizes = [var.size for var in needs if var.producer is None]
        if all(is_float(var) and var.size <= sum(sizes) for var in ends):
            return True
    is_free = not any(np.isfinite(hull(var)).any() for var in ends if var.dtype != bool)
    if not is_free and not _goes_by_bounds(op):
        return False
    return all(_passes_all(own, is_free) for own in chain)


def _may_keep_all(op: Op) -> bool:
    """Whether a known operand or a parameter may make it one-to-one, as in `x | 0`."""
    if op.name == "reduce_precision":
        info = jnp.finfo(op.out.dtype)
        return op.params["mantissa_bits"] >= info.nmant and op.params["exponent_bits"] >= info.nexp
    known = [fixed(var) for var in op.ins if not var.live]
    if len(op.ins) != 2 or len(known) != 1:
        return False
    if op.name not in ("and", "or") and not op.name.startswith("shift"):
        return all(var.dtype == bool for var in op.ins)
    if known[0] is None:
        return True
    bits = np.asarray(known[0]).astype(op.out.dtype)
    return not (~bits if op.name == "and" else bits).any()


def _needs(op: Op, wanted: list[Mask]) -> list[Mask]:
    wanted = [mask.possibly for mask in wanted]
    return [
        need.possibly for need in rule_of(op).needs(op, wanted, lambda v: NONE if v.live else ALL)
    ]


def _is_bypassed(var: Var, mask: Mask, inner: set[Op]) -> bool:
    for user in var.consumers:
        needs = zip(user.ins, _needs(user, [ALL] * len(user.outs)), strict=True)
        if user not in inner and any(own is var and need & mask for own, need in needs):
            return True
    return False


def _goes_by_bounds(op: Op) -> bool:
    """Whether the operation is still at fault if its operand is bounded."""
    if op.name in ("sort", "top_k", "cummax", "cummin") or any(map(is_complex, op.ins)):
        return False
    if op.name in _RELATING and any(fixed(var) is None for var in op.ins if not var.live):
        return False
    return op.name in ("rem", "remainder") or all(is_float(var) for var in op.ins if var.live)


def _is_onto(loop: Op) -> bool:
    """Whether each step of a `scan` can bring its carry anywhere, as a stack of couplings does."""
    (consts, count), jaxpr = _jax.scan_counts(loop.params), loop.params["jaxpr"]
    live = [var.live for var in loop.ins]
    if any(live[:consts]) or any(live[consts + count :]) or len(loop.outs) > count:
        return False
    inputs = [Var(aval, own) for aval, own in zip(jaxpr.in_avals, live, strict=True)]
    credit = [ALL if own else NONE for own in live]
    body = normalise(jaxpr, inputs, dataclasses.replace(loop.setting, solvers=()), loop)
    try:
        found = plan(body, [~mask for mask in credit], credit[consts : consts + count])
    except TangledError:
        return False
    names = {op.name for step in found.steps for op in step.ops}
    return found.complete and not found.surplus and names <= {*COPIES, *ADDITIVE, *_ONTO, "mul"}


def _passes_all(op: Op, is_free: bool) -> bool:
    live = [var for var in op.ins if var.live]
    if op.name == "scan":
        return is_free and _is_onto(op)
    if op.name == "convert_element_type":
        return op.ins[0].dtype == op.out.dtype
    if op.name in _PARTS:
        return True
    if only_moves(op):
        return sum(var.size for var in op.outs) <= sum(var.size for var in live)
    if len(live) > 1 or op.out.size > live[0].size:
        return False
    if not (is_float(op.out) or is_complex(op.out)):
        return op.name in ADDITIVE
    if is_free:
        return op.name in _TIGHT | _ONTO
    return op.name in _TIGHT and all(fixed(var) is not None for var in op.ins if not var.live)
