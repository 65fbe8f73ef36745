"""Checks or enforces the claims that masked scores vanish, which `facts/zeros.py` has made.

With its claims *enforced*, a conditioner is exactly autoregressive, whatever its unsolved elements
hold. Where they pass their *check*, it equals the conditioner that the user wrote.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._program import scan_like, scan_operands
from ..facts.zeros import ZeroClaim, Zeros
from ..graph.evaluation import computed
from ..graph.graph import Op, Var
from ..graph.masks import Mask
from .run import Run, conform

# The elements of each operation's operands that matter. The others may hold anything.
Needs = Mapping[Op, Sequence[Mask]]


def enforcing(op: Op, zeros: Zeros, needs: Needs) -> Op:
    """The operation, changed so that its claims hold."""

    def apply(*args: Any, **params: Any) -> Sequence[Any]:
        if op in zeros.claims:
            return op.apply(*_forced(args, _claims(op, zeros, needs)), **params)
        body, inner = zeros.bodies[op]

        def step(given: Callable[[Var], Any]) -> Any:
            return computed(body.outputs, given, inner.claimed, lambda o: enforcing(o, inner, {}))

        return _scan(op, body.inputs, args, lambda given: (step(given), None))[0]

    return dataclasses.replace(op, apply=apply) if op in zeros.claimed else op


def checking(op: Op, zeros: Zeros, needs: Needs, verdicts: list[Any]) -> Op:
    """The same operation, which also adds to `verdicts` whether its claims hold."""

    def in_body(*args: Any, **_: Any) -> Sequence[Any]:
        body, inner = zeros.bodies[op]

        def step(given: Callable[[Var], Any]) -> Any:
            own: list[Any] = []
            wanted = [*body.outputs, *(claimed.out for claimed in inner.claimed)]
            outs = computed(wanted, given, (), lambda o: checking(o, inner, {}, own))
            return outs[: len(body.outputs)], jnp.stack(own).all()

        outs, held = _scan(op, body.inputs, args, step)
        verdicts.append(held.all())
        return outs

    def apply(*args: Any, **params: Any) -> Sequence[Any]:
        claims, still = _claims(op, zeros, needs), lax.stop_gradient(args)
        if op.name == "reduce_max":
            same = op.apply(*still, **params)[0] == op.apply(*_forced(still, claims), **params)[0]
            verdicts.append(same.all())
        else:
            for i, elements, value in claims:
                vanishing = op.apply(*still, **params)[0] if value else still[i]
                verdicts.append(((vanishing == 0) | ~elements).all())
        return op.apply(*args, **params)

    if op not in zeros.claimed:
        return op
    return dataclasses.replace(op, apply=apply if op in zeros.claims else in_body)


def require(run: Run, verdicts: Sequence[Any], op: Op) -> None:
    for verdict in verdicts:
        run.require(
            verdict,
            f"An attention weight that is masked before {op} is not zero, so the function is not "
            "autoregressive at this value. Mask with `-inf`, and leave each row an element.",
        )


def _claims(op: Op, zeros: Zeros, needs: Needs) -> list[ZeroClaim]:
    return [
        claim._replace(
            elements=claim.elements & (needs[op][i].possibly.table[..., 0] if needs else np.True_)
        )
        for i, claim in zeros.claims[op].items()
    ]


def _forced(args: Sequence[Any], claims: Sequence[ZeroClaim]) -> list[Any]:
    forced = list(args)
    for i, elements, value in claims:
        forced[i] = jnp.where(elements, value, args[i])
    return forced


def _scan(op: Op, inputs: list[Var], args: Sequence[Any], step: Callable[..., Any]) -> Any:
    """A `scan` with another body, which returns its results and one more thing to stack."""
    consts, first, xs = scan_operands(op.params, args)
    carried = len(first)

    def body(carry: Any, rows: Any) -> Any:
        outs, more = step(dict(zip(inputs, [*consts, *carry, *rows], strict=True)).get)
        return list(map(conform, outs[:carried], op.outs)), (outs[carried:], more)

    carry, (rows, more) = scan_like(op.params, body, list(map(conform, first, op.outs)), xs)
    return [*carry, *rows], more
