"""Tells from a jaxpr whether a NaN that marks a failure would reach its results.

An `argmax` or a comparison makes an ordinary value of a NaN, and so does a `where` or a `cond` on
such a value, unless the NaN is in all its cases. If that is the only way to the results, the
failure has to raise.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Var

from .. import _jax
from .._program import Body, bodies_of
from .derivatives import is_inexact


class _Marks(NamedTuple):
    """The failures that change a value, and those that put a NaN in it."""

    changes: frozenset[Hashable] = frozenset()
    shows: frozenset[Hashable] = frozenset()


def loses_nan(jaxpr: Any, failure_of: Callable[[Any], Hashable]) -> bool:
    """Whether a failure changes the results, and leaves no NaN in any of them.

    `failure_of(eqn)` names the failure that makes an equation's results NaN, or is None.
    """

    def follow(jaxpr: Any, ins: Sequence[_Marks]) -> list[_Marks]:
        jaxpr = _jax.parts(jaxpr)[0]
        env = dict(zip(jaxpr.invars, ins, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Marks]:
            return [env.get(v, _Marks()) if isinstance(v, Var) else _Marks() for v in atoms]

        for eqn in jaxpr.eqns:
            for var, marks in zip(eqn.outvars, results(eqn, read(eqn.invars)), strict=True):
                env[var] = marks if is_inexact(var.aval) else _Marks(marks.changes)
        return read(jaxpr.outvars)

    def results(eqn: Any, ins: list[_Marks]) -> list[_Marks]:
        if bodies := bodies_of(eqn):
            each = [run(body, ins) for body in bodies]
            if bodies[0].kind == "test":
                return [_chosen(each[0][0], [out]) for out in each[1]]
            index = ins[0] if bodies[0].kind == "branch" else _Marks()
            return [_chosen(index, cases) for cases in zip(*each, strict=True)]
        if eqn.primitive.name == "select_n":
            return [_chosen(ins[0], ins[1:])]
        own = frozenset([failure_of(eqn)]) - {None}
        return [_join(_Marks(own, own), *ins)] * len(eqn.outvars)

    def run(body: Body, operands: list[_Marks]) -> list[_Marks]:
        ins = [operands[i] for i in body.operands]
        while True:  # A loop's carry takes in more at each step, until it has all.
            outs, before = follow(body.jaxpr, ins), list(ins)
            for position, i in enumerate(body.carry if body.kind == "step" else ()):
                ins[i] = outs[position] = _join(ins[i], outs[position])
            if ins == before:
                return outs

    out = _join(*follow(jaxpr, [_Marks()] * len(_jax.parts(jaxpr)[0].invars)))
    return out.changes != out.shows


def _join(*parts: _Marks) -> _Marks:
    fields = zip(_Marks(), *parts, strict=True)
    return _Marks(*(functools.reduce(operator.or_, field) for field in fields))


def _chosen(index: _Marks, cases: Sequence[_Marks]) -> _Marks:
    """A failure that changes which case is picked shows only if it does in every case."""
    joined = _join(index, *cases)
    in_all = functools.reduce(operator.and_, (case.shows for case in cases))
    return joined._replace(shows=joined.shows - index.changes | in_all)
