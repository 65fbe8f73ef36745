"""Runs a function on its real values, and records its outermost equations.

Nothing is traced, so Python may branch on arrays and models update themselves. A tape keeps the
arrays that come from outside, and none that were computed: a replay makes those again.
"""

import dataclasses
import functools
import math
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from types import CodeType, FrameType
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Primitive, Var

from .. import _jax
from .._base import OUR_FOLDER
from .._host import note_p
from .._interpreter import Claim, Context, Frame, Handler, Policy, interpret
from .._jax import Aval, Params
from .._program import bind, is_ref
from .callbacks import CallbackRecord, logged
from .labels import is_float

_MACHINERY = (OUR_FOLDER, os.path.dirname(jax.__file__) + os.sep)


def is_machinery(file: str) -> bool:
    """Whether a file is JAX's or ours."""
    return file.startswith(_MACHINERY)


class Event(NamedTuple):
    """An equation that was bound, or else a variable that Python read.

    Attributes:
        stack: The code object and the instruction offset of each frame that led to it, innermost
            first, without JAX's frames and ours.
    """

    stack: tuple[list[CodeType], list[int]]
    eqn: Any = None
    variable: Any = None


def _stack() -> tuple[list[CodeType], list[int]]:
    codes, offsets = [], []
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code is not Tape.record.__code__:
        if not is_machinery(frame.f_code.co_filename):
            codes.append(frame.f_code)
            offsets.append(frame.f_lasti)
        frame = frame.f_back
    return codes, offsets


class Tape:
    """The equations that a function bound, in order, and the values that Python read meanwhile.

    Attributes:
        sources: The value of each variable that no equation makes.
        failed: Whether the last equation raised.
        read: The variables whose values Python has asked for since the last equation.
        tested: The variables that Python has branched on since the last equation.
        scalars: Every scalar that Python has asked for.
        events: Every equation and read, in order.
        calls: By the `id` of an equation, the calls of its callbacks.
    """

    def __init__(self) -> None:
        self.eqns: list[Any] = []
        self.sources: dict[Var, Any] = {}
        self.failed = False
        self.read: list[Var] = []
        self.tested: list[Var] = []
        self.scalars: list[Var] = []
        self.events: list[Event] = []
        self.calls: dict[int, list[CallbackRecord]] = {}
        # What Python got that was not finite: as a float, and in any form after so many equations.
        self._floats: list[tuple[float, Var]] = []
        self._handed: list[tuple[int, Var]] = []
        self._vars: dict[int, tuple[weakref.ref[Any], Var]] = {}

    def record(self, f: Callable[[], Any]) -> Any:
        frame = Frame(Context(_Recorder()))
        frame.consts[None] = self
        with _jax.watching_reads(self._note_read):
            return interpret(frame, f)

    @property
    def latest(self) -> list[Var]:
        """The results of the last equation, which NumPy may have read unseen."""
        return [var for eqn in self.eqns[-1:] for var in eqn.outvars if not is_ref(var)]

    def behind(self, x: Any) -> Var | None:
        """The variable that a Python float or a NumPy array was taken from, if that is sure."""
        var, whole = self._viewed(x)
        if var is not None and (whole.nbytes, whole.itemsize) == (x.nbytes, x.itemsize):
            return var
        return next((var for y, var in self._floats if y is x), None)

    def handed_before(self, eqn: Any) -> list[Var]:
        """The variables that are not finite, and that Python is known to have had by then."""
        position = next(i for i, other in enumerate(self.eqns) if other is eqn)
        return list(dict.fromkeys(var for count, var in self._handed if count <= position))

    def _viewed(self, x: Any) -> tuple[Var | None, Any]:
        """The variable whose memory a NumPy array shares, and a view of all of that."""
        while isinstance(x, np.ndarray) and self.find(x) is None:
            x = x.base
        return self.find(x.obj if isinstance(x, memoryview) else x), x

    def find(self, x: Any) -> Var | None:
        ref, var = self._vars.get(id(x), (None, None))
        return var if ref is not None and ref() is x else None

    def variable(self, x: Any) -> Var:
        """The variable of a value. One that the tape has not seen becomes a source."""
        var, whole = self._viewed(x)
        if var is not None:
            if not isinstance(x, np.ndarray):
                return var
            if (x.strides, jax.typeof(x)) == (whole.strides, var.aval.update(weak_type=False)):
                return var
            self._note_handed(var, x)
        var = self._new(x)
        self.sources[var] = jax.device_put(np.array(x)) if isinstance(x, np.ndarray) else x
        return var

    def _new(self, x: Any) -> Var:
        var = Var(jax.typeof(x))
        if isinstance(x, jax.Array | jax.Ref):
            self._vars[id(x)] = weakref.ref(x), var
        return var

    def _note_read(self, x: Any, result: Any) -> None:
        if (var := self.find(x)) is None:
            return
        self._note_event(var)
        if isinstance(result, np.ndarray):
            self._note_handed(var, result)
            self._vars[id(result)] = weakref.ref(result), var
            self.read.append(var)
            self.scalars.extend([var] * (not x.ndim))
        elif type(result) is bool:
            self.tested.append(var)
        elif type(result) is float and not math.isfinite(result) and x.size == 1:
            self._floats.append((result, var))
            self._note_handed(var, result)

    def _note_event(self, var: Var) -> None:
        event = Event(_stack(), variable=var)
        if self.events[-1:] != [event]:  # One way to read an array calls another.
            self.events.append(event)

    def _note_handed(self, var: Var, value: Any) -> None:
        if is_float(var.aval) and not np.isfinite(value).all():
            self._handed.append((len(self.eqns), var))

    def run(self, primitive: Primitive, params: Params, args: list[Any]) -> Sequence[Any]:
        if primitive is note_p:  # Python has read a proxy.
            for var in map(self.variable, args):
                self.read.append(var)
                self._note_event(var)
            return []
        if "donated_invars" in params:  # The replay needs the operands again.
            params = dict(params, donated_invars=(False,) * len(args))
        eqn = _jax.bound_here(primitive, params, list(map(self.variable, args)))
        self.eqns.append(eqn)
        self.events.append(Event(_stack(), eqn))
        self.failed = True
        calls: list[CallbackRecord] = []
        try:
            with _jax.watching_callbacks(functools.partial(logged, calls)):
                outs = bind(primitive, params, args)
                jax.block_until_ready([x for x in outs if isinstance(x, jax.Array)])
                if eqn.effects:
                    jax.effects_barrier()
        finally:
            if calls:
                self.calls[id(eqn)] = calls
            self.read, self.tested = [], []
        self.failed = False
        eqn.outvars.extend(map(self._new, outs))
        return outs


@dataclasses.dataclass(frozen=True)
class _Recorder(Handler):
    """Claims every outermost equation, for the tape in its frame."""

    policy = Policy(stateless=False, enters_jax_functions=True)

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim:
        return Claim(None, primitive.name)

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return frame.consts[None].run(primitive, params, args)
