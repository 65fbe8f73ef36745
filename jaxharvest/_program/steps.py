"""Runs a call or a loop a step at a time, so that one step can be given another body.

A call counts as a loop of one step. Steps are numbered here in the order that they run. What has
been computed so far is a `state`, a pytree of arrays that can leave one jaxpr and enter another.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from .. import _jax
from .._base import UnsupportedError
from .._jax import Jaxpr
from .addresses import BodyAddress
from .evaluation import bind, zeros_of
from .registry import Call, Expansion, Jit, PlainCall, Scan, bodies_of, higher_order
from .scanning import ScanSteps, rows_in_order
from .view import body_at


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

    def finish(self, state: Any, number: int, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        """Runs a jaxpr in the place of one step, and then all that remain, for the results."""
        state = self.advance(state, self.call(state, jaxpr, args))
        return self.results(self.skip(state, number + 1, None))


class _JitStepper(Stepper):
    def finish(self, state: Any, number: int, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        """Its results are placed as the `jit` asks."""
        how, params = Jit("jaxpr"), self.eqn.params
        placed = {name: params[name] for name in ("out_shardings", "out_layouts")}
        return bind(self.eqn.primitive, how.widened(how.emptied(params) | placed, jaxpr)[1], args)


class _ScanStepper(Stepper):
    """The state is the carry, and the `ys` of each stretch of steps."""

    def __init__(self, eqn: Any, operands: list[Any]) -> None:
        super().__init__(eqn, operands)
        self._scan = ScanSteps(eqn.params, operands)

    def start(self) -> Any:
        return self._scan.init, []

    def skip(self, state: Any, start: int, stop: int | None) -> Any:
        if not (rows := rows_in_order(self.eqn.params)[start:stop]):
            return state
        carry, ys = self._scan.scan(state[0], rows)
        return carry, [*state[1], ys]

    def inputs(self, state: Any, number: int) -> list[Any]:
        return self._scan.inputs(state[0], number)

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        carry, ys = self._scan.parted(outs)
        return carry, [*state[1], [lax.expand_dims(y, [0]) for y in ys]]

    def results(self, state: Any) -> Sequence[Any]:
        stretches = zip(*state[1][:: -1 if self.eqn.params["reverse"] else 1], strict=True)
        return [*state[0], *(lax.concatenate(ys, 0) for ys in stretches)]


class _WhileStepper(Stepper):
    """The state is the carry, and the test's answer for it. So each test runs once, as before.

    A step that the loop does not reach runs nothing, and gives zeros.
    """

    def __init__(self, eqn: Any, operands: list[Any]) -> None:
        super().__init__(eqn, operands)
        test, self._step = bodies_of(eqn)
        self._test_consts = [operands[i] for i in test.operands[: test.carry.start]]
        self._test = functools.partial(_jax.evaluate, test.jaxpr, *self._test_consts)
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

        if start == stop:
            return state
        return lax.while_loop(goes_on, step, (replicated(np.int32(start)), state))[1]

    def inputs(self, state: Any, number: int) -> list[Any]:
        return [*self._consts, *state[0]]

    def call(self, state: Any, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        return _cond(state[1], lambda: _jax.evaluate(jaxpr, *args), lambda: zero_results(jaxpr))

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        return self._tested(outs)

    def results(self, state: Any) -> Sequence[Any]:
        return state[0]

    def finish(self, state: Any, number: int, jaxpr: Jaxpr, args: list[Any]) -> Sequence[Any]:
        # One branch holds it all, so that a later step is sure to follow this one.
        rest = functools.partial(super().finish, (state[0], True), number, jaxpr, args)
        return _cond(state[1], rest, lambda: state[0])


class _TestStepper(_WhileStepper):
    """Steps through the tests of a `while`. It pauses before one, with the answer to the last."""

    def _stepped(self, state: Any) -> Any:
        step = functools.partial(_jax.evaluate, self._step.jaxpr, *self._consts, *state[0])
        return lax.cond(state[1], step, lambda: state[0]), state[1]

    def start(self) -> Any:
        return self._init, None  # It has run no test, and so has no answer to keep.

    def skip(self, state: Any, start: int, stop: int | None) -> Any:
        if stop is None or start == stop:
            return super().skip(state, start, stop)
        state = state if start else self._tested(state[0])
        return self._stepped(super().skip(state, max(start, 1), stop))

    def inputs(self, state: Any, number: int) -> list[Any]:
        return [*self._test_consts, *state[0]]

    def advance(self, state: Any, outs: Sequence[Any]) -> Any:
        return state[0], outs[0]


def replicated(x: Any) -> Any:
    """A constant, typed on the mesh. A `vmap` over an explicit mesh axis can batch no other."""
    return jax.reshard(x, jax.P()) if jax.sharding.get_abstract_mesh().explicit_axes else x


def zero_results(jaxpr: Jaxpr) -> list[Any]:
    """What stands for the results of a jaxpr that does not run."""
    return list(map(zeros_of, jaxpr.out_avals))


def _cond(passed: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    """`lax.cond`, with no branches where there is no answer yet, or it is known."""
    return then() if passed is None or passed is True else lax.cond(passed, then, otherwise)


def locate(jaxpr: Jaxpr, at: BodyAddress) -> tuple[type[Stepper], int]:
    """How to step through an equation of an open jaxpr, and the number of the step `at`."""
    body, eqn = body_at(jaxpr, at), jaxpr.eqns[at.eqn]
    how = higher_order(eqn.primitive)
    if isinstance(how, Call | Expansion):
        return _JitStepper if isinstance(how, Jit) else Stepper, 0
    if not body.repeats or at.step is None:
        raise _refusal(eqn, "only a call or one step of a loop can be. Choose a value outside it")
    if not isinstance(how, Scan):
        if eqn.params["cond_jaxpr"].out_avals[0].ndim:
            raise _refusal(eqn, "`vmap` has given each lane its own steps. Put the `vmap` outside")
        return _TestStepper if body.kind == "test" else _WhileStepper, at.step
    if type(length := eqn.params["length"]) is not int:
        raise _refusal(eqn, "its length is symbolic. Trace it for one length")
    if any(is_ref(v) for v in eqn.invars[body.carry.stop :]):
        raise _refusal(eqn, "it scans over a `Ref`. Pass an array")
    return _ScanStepper, rows_in_order(eqn.params).index(range(length)[at.step])


def is_ref(atom: Any) -> bool:
    return isinstance(atom.aval, jax.ref.AbstractRef)


def _refusal(eqn: Any, reason: str) -> UnsupportedError:
    return UnsupportedError(
        f"The program cannot be cut inside the `{eqn.primitive.name}` at {_jax.user_line(eqn)}: "
        f"{reason}."
    )
