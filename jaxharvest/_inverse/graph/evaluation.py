"""Computes some variables of a graph from others, outside of any plan."""

import contextlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .graph import Op, Var


def original(var: Var, past_calls: bool = True) -> Var:
    """Goes back past the no-ops that come and go with calls, `shard_map` and weak types."""
    while (op := var.producer) and (past_calls or var.shortcut is None):
        same_dtype = op.name == "convert_element_type" and op.ins[0].dtype == var.dtype
        if not (same_dtype or op.name in ("identity", "pvary")):
            break
        var = op.ins[0]
    return var


def computed(
    wanted: Sequence[Var],
    given: Callable[[Var], Any],
    opened: Iterable[Op] = (),
    changed: Callable[[Op], Op] = lambda op: op,
    located: bool = True,
) -> list[Any]:
    """The values of these variables. Sows do nothing.

    Args:
        given: A variable's value, or None if it is to be computed.
        opened: Operations that a call must not hide. Any other call is evaluated as a whole, so
            that it keeps its custom derivative, or its remat.
        changed: Takes an operation to the one that is evaluated in its place.
        located: Whether each operation gets its source line and its mesh back.
    """
    values, sources, opened = dict[Var, Any](), dict[Var, Op](), set(opened)
    stack = list(wanted)
    while stack:
        var = stack.pop()
        if var in values or var in sources:
            continue
        if (value := given(var)) is not None or var.producer is None:
            values[var] = var.value if value is None else value
            continue
        call = var.shortcut
        whole = call and not call.effects and opened.isdisjoint(call.covers)
        sources[var] = call if call and whole else var.producer
        stack.extend(sources[var].ins)
    for op in sorted(set(sources.values()), key=lambda op: op.index):
        args = [values[var] for var in op.ins]
        with op.origin.entered() if located else contextlib.nullcontext():
            outs = args if op.name == "sow" else changed(op).evaluate(args)
        values.update((v, x) for v, x in zip(op.outs, outs, strict=False) if sources.get(v) is op)
    return [values[var] for var in wanted]
