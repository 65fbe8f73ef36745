"""One execution of a plan: the values so far, the log-determinant, and the guards.

A *guard* is a check at run time that the value is valid. A *term* is one element's share of the
log-determinant. With `reduce_ildj=False` terms move along with the elements, and else are summed.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ... import _jax
from ..._interpreter import reshard, spec_of
from ..graph.graph import Op, Var
from ..graph.masks import ALL, Box, Mask
from .pieces import ArrayPiece, assemble
from .rounding import as_computed


class Mode(NamedTuple):
    """What the caller asked for.

    Attributes:
        dtype: That of log-determinants.
        log_det: Whether to compute one.
        per_element: Whether its terms travel with the elements, instead of being summed.
        mends: Whether invalid values are swapped for valid ones, so that gradients stay finite.
        explains: Whether each guard tells `checkify` why it failed.
        tracks: Whether it repeats a run with the errors tracked, for the guards that need them.
        marks: Whether invalid results are replaced. If not, the caller must heed `Outcome.ok`.
        doubts: Whether a failed guard makes the log-determinant NaN, unless it is `NoPreimage`.
    """

    dtype: Any
    log_det: bool
    per_element: bool
    mends: bool
    explains: bool = True
    tracks: bool = False
    marks: bool = True
    doubts: bool = False


# The mode of a trial, which computes only values and guards, and tells `checkify` nothing.
QUIET = Mode(np.float32, log_det=False, per_element=False, mends=False, explains=False)


class NoPreimage(str):
    """The message of a guard whose failure shows that no input gives the value."""


def outside_range(op: Op) -> NoPreimage:
    return NoPreimage(f"The value is outside the range of {op}.")


def outside_domain(op: Op) -> str:
    return f"The value is outside the domain of {op}."


def several_preimages(op: Op) -> str:
    return f"Several inputs give the same result at {op}."


class Binding(NamedTuple):
    """A variable's value and, if terms are kept for each element, those."""

    value: Any
    terms: Any = None


class RunLedger(NamedTuple):
    """log|det| of the forward function's Jacobian so far, and whether every guard has held."""

    log_det: Any
    ok: Any


def blank(var: Var) -> Any:
    """A stand-in for a value that is not known."""
    return conform(jnp.zeros(var.shape, var.dtype), var)


def conform(value: Any, var: Var) -> Any:
    """Gives a value the variable's type."""
    aval = jax.typeof(value)
    if aval == var.aval or not isinstance(aval, jax.core.ShapedArray):
        return value
    if aval.dtype != var.dtype:
        value = _jax.convert(value, var.dtype, var.aval.weak_type)
    return place(jnp.broadcast_to(value, var.shape), var)


def place(value: Any, var: Var) -> Any:
    """Lays an array of the variable's shape out over the devices as the variable is."""
    if var.aval.sharding.mesh.explicit_axes:
        value = reshard(value, spec_of(var.aval))
    return _jax.vary(value, _jax.varying(var.aval))


class Run:
    """Holds each variable's value. Elements that are not known yet hold something finite."""

    def __init__(self, mode: Mode) -> None:
        self.mode = mode
        self.pieces: dict[Var, list[ArrayPiece]] = {}
        self._bindings: dict[Var, Binding] = {}
        self._log_dets: list[Any] = []
        self._guards: list[Any] = []

    def fork(self) -> "Run":
        """A run with these values, and with no log-determinant or guards yet."""
        run = Run(self.mode)
        run.pieces, run._bindings = dict(self.pieces), dict(self._bindings)
        return run

    # Values

    def binding(self, var: Var) -> Binding:
        if var not in self._bindings:
            if var not in self.pieces:
                return Binding(blank(var) if var.value is None else var.value)
            self._bindings[var] = self._assemble(var)
        return self._bindings[var]

    def _assemble(self, var: Var) -> Binding:
        pieces = self.pieces[var]

        def field(arrays: list[Any]) -> Any:
            held = [
                p._replace(array=a) for p, a in zip(pieces, arrays, strict=True) if a is not None
            ]
            return assemble(var.shape, held, self.where) if held else None

        value, terms = (field(list(f)) for f in zip(*(p.array for p in pieces), strict=True))
        return Binding(conform(value, var), terms)

    def read(self, var: Var) -> Any:
        return self.binding(var).value

    def terms(self, var: Var) -> Any:
        """The terms that have reached a variable, or None if the mode sums them."""
        if not self.mode.per_element:
            return None
        terms = self.binding(var).terms
        terms = jnp.zeros((), self.mode.dtype) if terms is None else terms
        return place(jnp.broadcast_to(terms, var.shape), var)

    def carried(self, var: Var) -> Binding:
        """A binding whose type depends only on the variable's, as a loop or a branch needs."""
        return Binding(conform(self.read(var), var), self.terms(var))

    def write(self, var: Var, binding: Binding, mask: Mask = ALL, box: Box | None = None) -> None:
        """Sets the elements in `mask`. With a `box`, the binding holds only that part."""
        binding = binding._replace(value=as_computed(binding.value, var))
        self.put(
            var,
            [*([] if mask is ALL else self.pieces.get(var, [])), ArrayPiece(binding, mask, box)],
        )

    def put(self, var: Var, pieces: list[ArrayPiece]) -> None:
        self.pieces[var] = pieces
        self._bindings.pop(var, None)

    def where(self, mask: Mask, inside: Any, outside: Any) -> Any:
        """`jnp.where`, with a mask for the condition."""
        return mask.choose(self.read, inside, outside)

    def evaluate(self, op: Op, args: Sequence[Any] | None = None) -> None:
        """Computes an operation's results, unless that has been done."""
        if not op.outs or op.out not in self.pieces:
            for var, value in zip(op.outs, self.apply(op, args), strict=True):
                self.write(var, Binding(value))

    def apply(self, op: Op, args: Sequence[Any] | None = None) -> Sequence[Any]:
        return op.evaluate([self.read(var) for var in op.ins] if args is None else args)

    def hand_on(self, var: Var, terms: Any, mask: Mask) -> None:
        """Going forwards, gives some elements of a computed variable their terms."""
        self.write(var, Binding(self.read(var), self.where(mask, terms, self.terms(var))))

    # The ledger

    def real(self, value: Any) -> Any:
        """A value in the precision of log-determinants."""
        return jnp.asarray(value, self.mode.dtype)

    def add(self, op: Op, terms: Any, shape: Sequence[int] | None = None, mask: Mask = ALL) -> None:
        """Adds to the log-determinant the terms in `mask`, which broadcast to `shape`."""
        terms = self.where(mask, self.real(terms), 0)
        repeats = 1 if shape is None else math.prod(shape) // max(terms.size, 1)
        # Each device adds its own terms, so those of replicated values are shared out.
        devices = op.setting.devices
        copies = math.prod(size for name, size in devices.items() if name not in op.out.spread)
        total = terms.sum() if terms.ndim else terms
        self._log_dets.append(total if repeats == copies else total * (repeats / copies))

    def require(self, ok: Any, failure: str, on_errors: bool = False) -> None:
        """Makes the whole result invalid unless every element of `ok` is true.

        A run that `tracks` keeps only the guards `on_errors`. The others have been checked.
        """
        if self.mode.tracks and not on_errors:
            return
        ok = jnp.all(ok)
        if self.mode.explains and not self.mode.mends:
            _jax.check_under_checkify(ok, failure)
        if self.mode.doubts and not isinstance(failure, NoPreimage):
            self._log_dets.append(self.real(jnp.where(ok, 0, jnp.nan)))
        self._guards.append(ok)

    def ledger(self) -> RunLedger:
        log_dets, guards = self._log_dets or [self.real(0)], self._guards or [jnp.array(True)]
        return RunLedger(*map(functools.reduce, (jnp.add, jnp.logical_and), (log_dets, guards)))

    def typed_ledger(self, op: Op) -> RunLedger:
        """The ledger, typed as varying over the devices that any value of `op` does."""
        axes = _jax.varying_axes(var.aval for var in (*op.ins, *op.outs))
        return RunLedger(*(_jax.vary(jnp.asarray(x), axes) for x in self.ledger()))

    @property
    def additions(self) -> int:
        """How often the log-determinant has been added to."""
        return len(self._log_dets)

    @property
    def is_guarded(self) -> bool:
        return bool(self._guards)

    def absorb(self, ledger: RunLedger, guarded: bool) -> None:
        """Adds a body's log-determinant and guards, perhaps stacked over steps or devices."""
        self._log_dets.append(jnp.sum(ledger.log_det))
        if guarded:
            self._guards.append(jnp.all(ledger.ok))

    def absorb_run(self, inner: "Run") -> None:
        """Adds the log-determinant and the guards of a run in the same trace as this one."""
        self.absorb(inner.ledger(), inner.is_guarded)
