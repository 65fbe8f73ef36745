"""Reads the operands or results of some equations of a traced metric, by sowing them."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import lax

from .. import _jax
from .._harvest import Buffer, call_and_reap
from .._program import EquationAddress, Gap, Insertion, bodies_of, insert
from .._runtime import Name, Sown, sow_p

_TAG = "the checks of a sweep"


def watching(
    jaxpr: Any, addresses: Iterable[EquationAddress], picked: Callable[[Any], list[Any]]
) -> Callable[..., tuple[Any, list[Any]]]:
    """Runs a jaxpr, and also returns the variables that are `picked` from each of the equations."""
    edits, capacity = [], {}
    for i, at in enumerate(addresses):
        eqn, repeats = equation_at(jaxpr, at)
        gap = Gap.over(at.eqn + 1, [[var] for var in picked(eqn)])
        edits.append(Insertion(at.path, gap, _MakeSow(str(i))))
        capacity[str(i)] = max(repeats, 1)
    if not edits:
        return lambda *args: (_jax.evaluate(jaxpr, *args), [])
    sowing = functools.partial(_jax.evaluate, insert(jaxpr, edits))

    def run(*args: Any) -> tuple[Any, list[Any]]:
        outs, reaps = call_and_reap(sowing, tag=_TAG, capacity=capacity)(*args)
        values = [x.values if isinstance(x, Buffer) else x for x in reaps.values()]
        return outs, lax.stop_gradient(values)

    return run


def equation_at(jaxpr: Any, at: EquationAddress) -> tuple[Any, int]:
    """The equation at an address, and how often it runs at most."""
    repeats = []
    for address in at.path:
        eqn = _jax.parts(jaxpr)[0].eqns[address.eqn]
        jaxpr = bodies_of(eqn)[address.body].jaxpr
        repeats.append(eqn.params.get("length", 1))
    return _jax.parts(jaxpr)[0].eqns[at.eqn], math.prod(repeats)


@dataclasses.dataclass(frozen=True)
class _MakeSow:
    name: str

    def __call__(self, beside: Any, atoms: list[Any]) -> Any:
        tree = jax.tree.structure([0] * len(atoms))
        sown = Sown(Name((), self.name), _TAG, "append", tree, "`sweep`", absolute=True)
        return _jax.new_eqn(beside, sow_p, atoms, [], sown=sown)
