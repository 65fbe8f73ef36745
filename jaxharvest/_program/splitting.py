"""Splits a program in two at an address, which may be in the middle of a step of a loop.

Running the second half on the results of the first does what the program does, and each equation,
with its effects, runs in exactly one of them.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.interpreters import partial_eval as pe

from .. import _jax
from .._base import UnsupportedError, caller
from .._jax import Jaxpr
from .addresses import UseAddress, ValueAddress
from .evaluation import Environment, bind, source_of
from .flow import DataFlow
from .steps import array_at, is_ref, locate
from .view import body_at, operands_at, position_of


class Halves(NamedTuple):
    """Two closed jaxprs.

    Attributes:
        before: From the program's inputs to the value at the address, whether the program reached
            that address, and the residuals. Only a `while` can end too soon. The value is then
            zeros, and `after` ignores it.
        after: From a value to put at the address, the residuals and some of the program's inputs
            to the program's results.
        inputs: The indices of those inputs. They are no residuals, so that weights are not copied.
    """

    before: Jaxpr
    after: Jaxpr
    inputs: Sequence[int]


def split(jaxpr: Jaxpr, address: ValueAddress | UseAddress) -> Halves:
    """Splits a jaxpr just after a variable is defined, or just before one use of it.

    The new value reaches every use of that variable, or else that one use alone.
    """
    before, after, inputs = _halves(jaxpr, address)
    after_open, consts = _jax.hoist_consts(after)
    always = [i <= len(consts) for i in range(len(after_open.invars))]
    pruned, used = pe.dce_jaxpr(after_open, [True] * len(after.out_avals), instantiate=always)
    used, residuals = used[len(consts) :], len(before.out_avals) - 2
    avals = list(itertools.compress(after.in_avals, used))
    return Halves(
        _jax.prune(before, [True, True, *used[1 : 1 + residuals]]),
        _jax.trace(functools.partial(_jax.evaluate, pruned, *consts), avals, jaxpr),
        tuple(itertools.compress(inputs, used[1 + residuals :])),
    )


def _halves(jaxpr: Jaxpr, address: ValueAddress | UseAddress) -> Halves:
    """The halves, before what the second does not need has been dropped."""
    inner, _ = _jax.parts(jaxpr)
    cut = _CutInBody(inner, address) if address.path else _CutHere(inner, address)
    flow, head = DataFlow.of(jaxpr), inner.eqns[: cut.at]
    live = [var for eqn in head for var in eqn.outvars if flow.is_used_from(var, cut.at)]
    if any(map(is_ref, live)):
        raise UnsupportedError(
            "The program cannot be cut while a `Ref` that it made is in use, since the rest may "
            f"run several times. Choose a value outside that code. (Called at {caller()}.)"
        )
    trees: list[Any] = []

    def before(*args: Any) -> list[Any]:
        env = Environment.of(jaxpr, args)
        env.run(head)
        value, reached, own = cut.pause(env)
        residuals, tree = jax.tree.flatten((env.read(live), own))
        trees.append(tree)
        return [value, reached, *residuals]

    def after(value: Any, *args: Any) -> list[Any]:
        count = trees[0].num_leaves
        env = Environment.of(jaxpr, args[count:])
        values, own = jax.tree.unflatten(trees[0], args[:count])
        env.write(live, values)
        return cut.resume(env, value, own)

    in_avals = [var.aval for var in inner.invars]
    first = _jax.trace(before, in_avals, jaxpr)
    value_aval, _, *residual_avals = first.out_avals
    second = _jax.trace(after, [value_aval, *residual_avals, *in_avals], jaxpr)
    return Halves(first, second, range(len(in_avals)))


class _CutHere:
    """A cut in an open jaxpr itself, before its equation `at`."""

    def __init__(self, jaxpr: Jaxpr, address: ValueAddress | UseAddress) -> None:
        self._jaxpr, self._address, self._atom = jaxpr, address, array_at(jaxpr, address)
        self.at = position_of(jaxpr, address)

    def pause(self, env: Environment) -> tuple[Any, Any, Any]:
        """The value, whether it was reached, and what `resume` needs besides the variables."""
        return env.read([self._atom])[0], np.True_, None

    def resume(self, env: Environment, value: Any, _: None) -> list[Any]:
        rest = self._jaxpr.eqns[self.at :]
        if isinstance(self._address, ValueAddress):
            env[self._atom] = value
        else:
            operands = env.read(operands_at(self._jaxpr, self.at))
            operands[self._address.operand] = value
            if not rest:
                return operands
            eqn, *rest = rest
            with source_of(eqn), eqn.ctx.manager:
                env.write(eqn.outvars, bind(eqn.primitive, eqn.params, operands))
        env.run(rest)
        return env.read(self._jaxpr.outvars)


class _CutInBody:
    """A cut in one step of the equation `at` of an open jaxpr."""

    def __init__(self, jaxpr: Jaxpr, address: ValueAddress | UseAddress) -> None:
        first, inside = address.path[0], address._replace(path=address.path[1:])
        self._stepper, self._number = locate(jaxpr, first)
        self._jaxpr, self.at, self._eqn = jaxpr, first.eqn, jaxpr.eqns[first.eqn]
        self._body = _halves(body_at(jaxpr, first).jaxpr, inside)

    def pause(self, env: Environment) -> tuple[Any, Any, Any]:
        stepper = self._stepper(self._eqn, env.read(self._eqn.invars))
        with source_of(self._eqn), self._eqn.ctx.manager:
            state = stepper.skip(stepper.start(), 0, self._number)
            inputs = stepper.inputs(state, self._number)
            value, reached, *residuals = stepper.call(state, self._body.before, inputs)
        return value, reached, (state, residuals)

    def resume(self, env: Environment, value: Any, own: Any) -> list[Any]:
        stepper, (state, residuals) = self._stepper(self._eqn, env.read(self._eqn.invars)), own
        with source_of(self._eqn), self._eqn.ctx.manager:
            args = [value, *residuals, *stepper.inputs(state, self._number)]
            state = stepper.advance(state, stepper.call(state, self._body.after, args))
            env.write(
                self._eqn.outvars, stepper.results(stepper.skip(state, self._number + 1, None))
            )
        env.run(self._jaxpr.eqns[self.at + 1 :])
        return env.read(self._jaxpr.outvars)
