"""Tells a jump from a kink: `where(h > 1, h, 0)` from `where(h > 0, h, 0)`.

The elementwise operations around a comparison or a rounding are a formula in a few numbers. This
moves one of those across the point where the choice changes, and sees whether the formula's value
jumps there. Numbers that are not written in the program get arbitrary values, so a formula that is
continuous only for special weights counts as a jump.
"""

import dataclasses
import itertools
from collections.abc import Container, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Literal

from ... import _jax
from ..._inverse import evaluating
from ..._program import BodyAddress, BodyPath, EquationAddress, bind, bodies_of

_ELEMENTWISE = {
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "clamp", "select_n", "rem"),
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc", "sin", "cos"),
    *("sqrt", "rsqrt", "square", "pow", "integer_pow", "floor", "ceil", "round", "sign"),
    *("gt", "ge", "lt", "le", "eq", "ne", "and", "or", "not", "xor", "is_finite"),
    "convert_element_type",
}
_COPIES = {"broadcast_in_dim", "reshape", "squeeze", "copy", "name", "pvary", "stop_gradient"}
_POSITIVE = np.logspace(-6, 9, 512, dtype=np.float32)
_GRID = np.concatenate([-_POSITIVE[::-1], np.zeros(1, np.float32), _POSITIVE])
_TRIES = 4  # How many of a formula's numbers are moved, and across how many points each.


@dataclasses.dataclass(eq=False)
class _Formula:
    """An equation of other formulas, or else a number, which has a `value` if that is known.

    Attributes:
        rank: It is higher than that of its operands.
        choices: Those in it whose effect on it has yet to be judged.
    """

    rank: int
    dtype: Any
    value: Any = None
    eqn: Any = None
    operands: Sequence["_Formula"] = ()
    choices: dict[EquationAddress, "_Formula"] = dataclasses.field(default_factory=dict)

    def parts(self) -> list["_Formula"]:
        """All that it is computed from, in order, and itself."""
        found, waiting = {self}, [self]
        while waiting:
            new = set(waiting.pop().operands) - found
            found |= new
            waiting += new
        return sorted(found, key=lambda part: part.rank)


def jumps_among(jaxpr: Any, choices: Container[EquationAddress]) -> list[EquationAddress]:
    """Those choices, outside a `while_loop`, at which a value of the program may jump."""
    reader = _Reader(choices)
    with evaluating(), jax.transfer_guard("allow"), np.errstate(all="ignore"):
        reader.judge(reader.read(jaxpr, (), ()))
    return list(reader.jumps)


class _Reader:
    """Builds the formulas of a program, and judges each where another kind of operation uses it."""

    def __init__(self, choices: Container[EquationAddress]) -> None:
        self._choices, self._ranks = choices, itertools.count()
        self.jumps: dict[EquationAddress, None] = {}

    def read(self, jaxpr: Any, ins: Sequence[_Formula], path: BodyPath) -> list[_Formula]:
        jaxpr = _jax.parts(jaxpr)[0]
        env: dict[Hashable, _Formula] = dict(zip(jaxpr.invars, ins, strict=False))

        def of(atom: Any) -> _Formula:
            if type(atom) is Literal:
                return self._new(atom, value=None if np.ndim(atom.val) else atom.val)
            return env.get(atom) or env.setdefault(atom, self._new(atom))

        for i, eqn in enumerate(jaxpr.eqns):
            results = self._results(eqn, list(map(of, eqn.invars)), EquationAddress(path, i))
            env.update(zip(eqn.outvars, results, strict=False))
        return list(map(of, jaxpr.outvars))

    def _results(self, eqn: Any, ins: list[_Formula], at: EquationAddress) -> list[_Formula]:
        """The formulas of an equation's results. It is empty if they are new numbers."""
        name, bodies = eqn.primitive.name, bodies_of(eqn)
        if name in _COPIES:
            return ins[:1]
        # Arbitrary masks and indices might hide a piece, so what they alone decide is unknown.
        deciding = ins[:1] if name == "select_n" else ins
        is_masking = not any(x.choices or x.dtype is np.float32 for x in deciding)
        is_unknown = is_masking and any(x.value is None for x in deciding)
        if name in _ELEMENTWISE and all(x.dtype for x in ins) and not is_unknown:
            result = self._new(eqn.outvars[0], eqn=eqn, operands=ins)
            result.choices = {key: x for operand in ins for key, x in operand.choices.items()}
            if at in self._choices:
                result.choices[at] = result
            if result.dtype:
                return [result]
        for i, body in enumerate(bodies if bodies and bodies[0].kind != "test" else ()):
            path = (*at.path, BodyAddress(at.eqn, i))
            if body.kind in ("call", "custom"):
                return self.read(body.jaxpr, [ins[j] for j in body.operands], path)
            self.judge(self.read(body.jaxpr, (), path))
        self.judge(ins)
        return []

    def _new(self, atom: Any, **fields: Any) -> _Formula:
        """Its dtype is the one in which it is tried out, or None if it is no real number."""
        kinds: dict[Any, Any] = {
            jnp.floating: np.float32,
            jnp.integer: np.int32,
            jnp.bool_: np.bool_,
        }
        dtype = getattr(atom.aval, "dtype", np.complex64)
        own = next((own for kind, own in kinds.items() if jnp.issubdtype(dtype, kind)), None)
        return _Formula(next(self._ranks), own, **fields)

    def judge(self, formulas: Sequence[_Formula]) -> None:
        for formula in formulas:
            for at, choice in formula.choices.items():
                if at not in self.jumps and any(_jumps(formula, choice, x) for x in (True, False)):
                    self.jumps[at] = None
            formula.choices = {}


def _jumps(formula: _Formula, choice: _Formula, flags: bool) -> bool:
    """Whether it jumps whichever number changes the choice, if unknown booleans are `flags`.

    One number is not enough, since a divisor makes any formula jump where it passes zero.
    """
    parts = formula.parts()
    unknown = [x for x in choice.parts() if x.eqn is None and x.value is None]
    floats = [x for x in unknown if x.dtype is np.float32]
    quotients = (x for x in parts if x.eqn is not None and x.eqn.primitive.name == "div")
    divisors = {x for quotient in quotients for x in quotient.operands[1].parts()}
    # Next to zero, where the tries are, the jumps of a remainder shrink with its divisor.
    for candidates in (
        [x for x in floats if x not in divisors],
        [x for x in floats if x in divisors],
    ):
        found = (list(_crossings(parts, choice, moved, flags)) for moved in candidates[-_TRIES:])
        if verdicts := [any(crossings) for crossings in found if crossings]:
            return all(verdicts)
    return False


def _crossings(
    parts: list[_Formula], choice: _Formula, moved: _Formula, flags: bool
) -> Iterator[bool]:
    """For the points nearest to zero where the choice changes, whether the last part jumps."""

    def along(points: Any) -> tuple[Any, Any]:
        values = _evaluated(parts, moved, points, flags)
        changes = np.abs(np.diff(values[choice].astype(np.float32))) > 0
        return np.flatnonzero(changes), values[parts[-1]].astype(np.float32)

    for i in sorted(along(_GRID)[0], key=lambda i: abs(_GRID[i]))[:_TRIES]:
        points, spreads = _GRID, []
        for _ in range(2):  # Each round narrows the interval a thousand times.
            points = np.linspace(points[i], points[i + 1], _GRID.size, dtype=np.float32)
            changes, results = along(points)
            i = changes[0] if changes.size else 0
            spreads.append(np.ptp(results))
        before, after = results[i : i + 2]
        yield bool(abs(after - before) > max(0.01 * spreads[0], 1e-5 * abs(before), 1e-30))


def _evaluated(parts: list[_Formula], moved: _Formula, points: Any, flags: bool) -> dict[Any, Any]:
    values: dict[_Formula, Any] = {}
    for part, arbitrary in zip(parts, np.random.default_rng(0).random(len(parts)), strict=True):
        value = points if part is moved else part.value
        if part.eqn is not None:
            operands = [values[x] for x in part.operands]
            if part.eqn.primitive.name == "convert_element_type":
                (value,) = operands
            else:
                (value,) = bind(part.eqn.primitive, part.eqn.params, operands)
        elif value is None:
            value = 0.5 + arbitrary if part.dtype is np.float32 else flags
        values[part] = np.broadcast_to(np.asarray(value).astype(part.dtype), points.shape)
    return values
