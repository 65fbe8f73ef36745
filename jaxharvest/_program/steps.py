"""Runs a call or a loop a step at a time, so that an edit can give one step another body.

A call counts as a loop of one step. Steps are numbered here in the order that they run. What has
been computed so far is a `state`, a pytree of arrays that can leave one jaxpr and enter another.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.interpreters import ad

from .. import _jax
from .._base import UnsupportedError, caller
from .._jax import Jaxpr
from .addresses import BodyAddress, UseAddress, ValueAddress
from .evaluation import bind
from .registry import Call, Expansion, Jit, PlainCall, Scan, While, bodies_of, higher_order
from .view import atom_at, body_at, steps_before


class Stepper:
    """Steps through a call, on these operands. Its subclasses step through loops."""

    def __init__(self, eqn: Any, operands: list[Any]) -> None:
        self.eqn, self.operands = eqn, operands

    def start(self) -> Any:
        return []

    def skip(self, state: Any, start: int, stop: int | None) -> Any:
        """Runs these steps as they are. With no `stop`, it runs all that remain."""
        return state

    def inputs(self, state: Any, number: int) -> list[Any]:
        """Those of the body, at a step."""
        return self.operands

    def call(self, state: Any, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        """Runs a jaxpr of any type where the body would run."""
        how = higher_order(self.eqn.primitive)
        if not isinstance(how, Call) or (isinstance(how, PlainCall) and not isinstance(how, Jit)):
            return _jax.evaluate(jaxpr, *args)
        consts, params = how.widened(how.emptied(self.eqn.params), jaxpr)
        return bind(self.eqn.primitive, params, [*consts, *args])

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        """The state after a step whose body had these results."""
        return outs

    def results(self, state: Any) -> Sequence[Any]:
        """Those of the equation, after its last step."""
        return state


class _ScanStepper(Stepper):
    """The state is the carry, and the `ys` of each stretch of steps."""

    def __init__(self, eqn: Any, operands: list[Any]) -> None:
        super().__init__(eqn, operands)
        consts, self._carried = _jax.scan_counts(eqn.params)
        self._consts, self._xs = operands[:consts], operands[consts + self._carried :]
        self._order = -1 if eqn.params["reverse"] else 1
        self._rows = range(eqn.params["length"])[:: self._order]

    def start(self) -> Any:
        return self.operands[len(self._consts) :][: self._carried], []

    def skip(self, state: Any, start: int, stop: int | None) -> Any:
        if not (rows := self._rows[start:stop][:: self._order]):
            return state
        xs = [lax.slice_in_dim(x, rows[0], rows[-1] + 1) for x in self._xs]
        params = dict(self.eqn.params, length=len(rows))
        outs = bind(self.eqn.primitive, params, [*self._consts, *state[0], *xs])
        return outs[: self._carried], [*state[1], outs[self._carried :]]

    def inputs(self, state: Any, number: int) -> list[Any]:
        rows = (lax.index_in_dim(x, self._rows[number], keepdims=False) for x in self._xs)
        return [*self._consts, *state[0], *rows]

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        ys = [lax.expand_dims(y, [0]) for y in outs[self._carried :]]
        return outs[: self._carried], [*state[1], ys]

    def results(self, state: Any) -> Sequence[Any]:
        stretches = zip(*state[1][:: self._order], strict=True)
        return [*state[0], *(lax.concatenate(ys, 0) for ys in stretches)]


class _WhileStepper(Stepper):
    """The state is the carry, and the test's answer for it. So each test runs once, as before.

    A step that the loop does not reach runs nothing, and gives zeros.
    """

    def __init__(self, eqn: Any, operands: list[Any]) -> None:
        super().__init__(eqn, operands)
        test, self._step = bodies_of(eqn)
        tested = [operands[i] for i in test.operands[: test.carry.start]]
        self._test = functools.partial(_jax.evaluate, test.jaxpr, *tested)
        stepped = [operands[i] for i in self._step.operands]
        self._consts, self._init = (
            stepped[: self._step.carry.start],
            stepped[self._step.carry.start :],
        )

    def _tested(self, carry: Sequence[Any]) -> Any:
        return list(carry), self._test(*carry)[0]

    def start(self) -> Any:
        return self._tested(self._init)

    def skip(self, state: Any, start: int, stop: int | None) -> Any:
        def goes_on(counted: Any) -> Any:
            number, (_, passed) = counted
            return passed if stop is None else passed & (number < stop)

        def step(counted: Any) -> Any:
            number, (carry, _) = counted
            return number + 1, self._tested(_jax.evaluate(self._step.jaxpr, *self._consts, *carry))

        return (
            state if start == stop else lax.while_loop(goes_on, step, (np.int32(start), state))[1]
        )

    def inputs(self, state: Any, number: int) -> list[Any]:
        return [*self._consts, *state[0]]

    def call(self, state: Any, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        return lax.cond(
            state[1],
            lambda: _jax.evaluate(jaxpr, *args),
            lambda: [ad.zeros_like_aval(aval) for aval in jaxpr.out_avals],
        )

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        return lax.cond(state[1], lambda: self._tested(outs), lambda: state)

    def results(self, state: Any) -> Sequence[Any]:
        return state[0]


def locate(jaxpr: Jaxpr, at: BodyAddress) -> tuple[type[Stepper], int]:
    """How to step through an equation of an open jaxpr, and the number of the step `at`."""
    body, eqn = body_at(jaxpr, at), jaxpr.eqns[at.eqn]
    how = higher_order(eqn.primitive)
    if isinstance(how, Call | Expansion):
        return Stepper, 0
    if body.kind != "step":
        part = "the condition of " * (body.kind == "test")
        raise _refusal(eqn, part, "only calls and loop steps can be. Choose a value outside it")
    if at.step is None:
        raise _refusal(eqn, "every step of ", "it has a value for each. Choose one step")
    if (number := steps_before(eqn, at.step)) is None:
        raise _refusal(eqn, "", "its length is symbolic. Trace it for one length")
    if isinstance(how, While) and eqn.params["cond_jaxpr"].out_avals[0].ndim:
        raise _refusal(eqn, "", "`vmap` has given each lane its own steps. Put the `vmap` outside")
    if isinstance(how, Scan) and any(is_ref(v) for v in eqn.invars[body.carry.stop :]):
        raise _refusal(eqn, "", "it scans over a `Ref`. Pass an array")
    return _ScanStepper if isinstance(how, Scan) else _WhileStepper, number


def array_at(jaxpr: Jaxpr, address: ValueAddress | UseAddress) -> Any:
    """The variable or literal of an open jaxpr at an address, which must not be a `Ref`."""
    if is_ref(atom := atom_at(jaxpr, address)):
        raise UnsupportedError(
            "The program cannot be cut at a `Ref`, which has no one value. Choose what is read "
            f"from it. (Called at {caller()}.)"
        )
    return atom


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _refusal(eqn: Any, part: str, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"The program cannot be cut inside {part}the `{eqn.primitive.name}` at "
        f"{_jax.user_line(eqn)}: {reason}."
    )
