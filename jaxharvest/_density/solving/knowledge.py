"""What is known of a model's variables, and which observations still wait for a density.

A variable is *known* if it is an argument, has been observed, or can be computed from known ones.
It is computed only when it is read, so a value outside the support can first be replaced by one
inside it, and then no NaN reaches a gradient.
"""

import dataclasses
import enum
import functools
import heapq
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal
from jax.extend.core import Var as JaxprVar

from ... import _interpreter, _jax
from ..._inverse import muted
from ..._jax import Jaxpr
from ..._program import Call, PlainCall, bind, called_jaxpr, higher_order, source_of, with_equations
from ..digits.offsets import Offset
from ..draws import draws_in
from .observations import Observation

Var = Any
Position = tuple[int, ...]
_STEPPED = {"sign", "floor", "ceil", "round"}


class Level(enum.IntEnum):
    """What a known variable depends on."""

    ARGUMENTS = 0
    DISCRETE = 1  # Observations too, but it takes isolated values.
    CONTINUOUS = 2

    @staticmethod
    def at_most(var: Var, level: "Level") -> "Level":
        return level if is_inexact(var) else min(level, Level.DISCRETE)


def is_inexact(var: Any) -> bool:
    return _interpreter.is_inexact(var.aval)


@dataclasses.dataclass(frozen=True)
class Derivation:
    """What all the parts of one density share, and how many cases are around this part.

    Attributes:
        solve: Settles all observations of a `Knowledge`, and returns their log-density.
        rivals: For each draw's number, those of the draws that share its key.
        cases: The product of the numbers of cases of the sums around.
        programs: That product for only the sums and choices whose cases are traced one by one.
    """

    solve: Callable[["Knowledge"], Any]
    assume: frozenset[str]
    rivals: Mapping[int, set[int]]
    cases: int = 1
    programs: int = 1


class ObservationGroup(NamedTuple):
    """Observations that unknown variables tie together, and the equations that lead to them."""

    observed: list[Var]
    eqns: list[Any]


class Knowledge:
    """A model as one flat list of equations, and the state of its solution.

    Attributes:
        pending: The observations that have no density yet.
        terms: The log-densities so far.
        counted: The draws that the terms include, by number.
        spent: Variables of which only a part was observed. They can be neither read nor observed.
        wanted: Variables that the caller will read, if they become known.
        effects: The equations with sites or prints, which run at the end.
        signs: For an even function, the side of zero that this case of a sum takes.
        offsets: Each given value that may have rounded to a limit, and what computes its offset.
        rounds: Whether an observed value has such an offset.
        doubts: Flags that say that a step's premise has failed, so that no term can be trusted.
    """

    def __init__(self, derivation: Derivation, counted: Mapping[int, Any] = {}) -> None:
        self.derivation, self.counted = derivation, dict(counted)
        self.pending: dict[Var, Observation] = {}
        self.terms: list[Any] = []
        self.spent: set[Var] = set()
        self.wanted: set[Var] = set()
        self.effects: list[Any] = []
        self.signs: dict[Any, Any] = {}
        self.offsets: dict[Var, tuple[Any, Callable[[], Offset]]] = {}
        self.rounds = False
        self.doubts: list[Any] = []
        self.producers: dict[Var, Any] = {}
        self.consumers: dict[Var, list[Any]] = {}
        self.positions: dict[Any, Position] = {}
        self.levels: dict[Var, Level] = {}
        self.given: dict[Var, Any] = {}  # The values of inputs, and of observations as they came.
        self._values: dict[Var, Any] = {}
        self._recipes: dict[Var, tuple[Sequence[Var], Callable[..., Any]]] = {}
        self._agenda: list[tuple[Position, int, Var]] = []

    # The program

    def load(
        self, jaxpr: Jaxpr, operands: Sequence[Var], at: Position = (), blame: Any = None
    ) -> list[Var]:
        """Adds a jaxpr's equations, and returns its results. It inlines calls on unknown values."""
        jaxpr, consts = _jax.parts(jaxpr)
        env = dict(zip(jaxpr.invars, operands, strict=True))
        env.update((v, self.new(v.aval, x)) for v, x in zip(jaxpr.constvars, consts, strict=True))

        def read(atoms: Sequence[Any]) -> list[Var]:
            return [self.new(x.aval, x.val) if type(x) is Literal else env[x] for x in atoms]

        for i, eqn in enumerate(jaxpr.eqns):
            source = (blame or eqn).source_info
            eqn, results = eqn.replace(invars=read(eqn.invars), source_info=source), eqn.outvars
            env.update(zip(results, self._load_equation(eqn, (*at, i)), strict=True))
        return read(jaxpr.outvars)

    def _load_equation(self, eqn: Any, at: Position) -> list[Var]:
        how, is_random = higher_order(eqn.primitive), bool(draws_in(eqn))
        is_open = is_random or not self.knows(*eqn.invars)
        if isinstance(how, Call if is_random else PlainCall) and (is_open or eqn.effects):
            body = called_jaxpr(eqn)
            return self.load(body, eqn.invars, at, eqn if _jax.is_jax_code(body) else None)
        eqn = eqn.replace(outvars=[JaxprVar(v.aval) for v in eqn.outvars])
        if _jax.outside_effects(eqn):
            self.effects.append(eqn)
            if not is_random:
                return self._load_muted(eqn, at)
        self.add(eqn, at)
        return eqn.outvars

    def _load_muted(self, eqn: Any, at: Position) -> list[Var]:
        """Adds what an equation computes, without its sites and prints. Those run at the end."""
        jaxpr = muted(_jax.trace(functools.partial(evaluated, eqn), [v.aval for v in eqn.invars]))
        count, inner = len(self.effects), _jax.parts(jaxpr)[0]
        pure = [own.replace(effects=frozenset()) for own in inner.eqns if own.outvars]
        outs = self.load(with_equations(jaxpr, pure, inner.outvars), eqn.invars, at, eqn)
        del self.effects[count:]
        return outs

    def add(self, eqn: Any, at: Position) -> None:
        self.positions[eqn] = at
        self.producers.update(dict.fromkeys(eqn.outvars, eqn))
        for var in dict.fromkeys(eqn.invars):
            self.consumers.setdefault(var, []).append(eqn)
        self._propagate([eqn])

    def replace(
        self, eqn: Any, f: Callable[..., Sequence[Any]], operands: Sequence[Var] | None = None
    ) -> None:
        """Puts the equations of `f` in the place of one. By default it takes the same operands."""
        operands = eqn.invars if operands is None else operands
        with source_of(eqn):
            jaxpr = _jax.trace(f, [v.aval for v in operands])
        for var in dict.fromkeys(eqn.invars):
            self.consumers[var].remove(eqn)
        place = self.effects.index(eqn) if eqn in self.effects else len(self.effects)
        later, self.effects = self.effects[place + 1 :], self.effects[:place]
        outs, at = self.load(jaxpr, operands, (*self.positions[eqn], 0)), self.positions[eqn]
        self.effects += later
        for i, (new, old) in enumerate(zip(outs, eqn.outvars, strict=True)):
            self.add(_jax.new_eqn(eqn, jax.lax.copy_p, [new], [old]), (*at, 1, i))

    # Values

    def new(
        self, aval: Any, value: Any, level: Level = Level.ARGUMENTS, offset: Offset | None = None
    ) -> Var:
        self.give(var := JaxprVar(aval), value, level, offset)
        return var

    def give(self, var: Var, value: Any, level: Level, offset: Offset | None = None) -> None:
        if offset is not None:
            self.offsets[var] = value, lambda: offset
        self.given[var] = self._values[var] = value
        self.levels[var] = Level.at_most(var, level)
        self._propagate(self.consumers.get(var, ()))

    def learn(self, var: Var) -> None:
        """Notes that a variable can be computed, although only some elements of its sources are."""
        self.levels[var] = Level.at_most(var, Level.CONTINUOUS)
        self._propagate(self.consumers.get(var, ()))

    def knows(self, *variables: Var) -> bool:
        return all(var in self.levels for var in variables)

    def computing(self, var: Var) -> Any:
        """The equation that a known variable gets its value from, if it was not given one."""
        return None if var in self.given else self.producers[var]

    def level_of(self, eqn: Any) -> Level:
        level = max((self.levels[var] for var in eqn.invars), default=Level.ARGUMENTS)
        return min(level, Level.DISCRETE) if eqn.primitive.name in _STEPPED else level

    def _propagate(self, eqns: Iterable[Any]) -> None:
        stack = list(eqns)
        while stack:
            eqn = stack.pop()
            new = [var for var in eqn.outvars if var not in self.levels and var not in self.spent]
            if new and self.knows(*eqn.invars) and not draws_in(eqn):
                for var in new:
                    self.levels[var] = Level.at_most(var, self.level_of(eqn))
                    stack += self.consumers.get(var, ())

    def read(self, var: Var) -> Any:
        stack = [var]
        while stack:
            if (top := stack[-1]) in self._values:
                stack.pop()
                continue
            eqn = None if top in self._recipes else self.producers[top]
            sources = eqn.invars if eqn else self._recipes[top][0]
            if missing := [v for v in sources if v not in self._values]:
                stack += missing
            elif eqn is None:
                self._values[top] = self._recipes.pop(top)[1](*map(self._values.get, sources))
            else:
                results = evaluated(eqn, *map(self._values.get, sources))
                pairs = zip(eqn.outvars, results, strict=True)
                self._values.update((v, x) for v, x in pairs if v not in self.given)
        return self._values[var]

    def mend(self, var: Var, sources: Sequence[Var], recipe: Callable[..., Any]) -> None:
        """From now on, an observed variable reads as `recipe` of its sources' values.

        This is how a value outside the support is replaced by one inside, for all that reads it.
        """
        self._values.pop(var, None)
        self._recipes[var] = sources, recipe

    def is_mended(self, var: Var) -> bool:
        return self.read(var) is not self.given[var]

    def ancestors(self, variables: Iterable[Var], enters: Callable[[Var], bool]) -> list[Any]:
        """The equations that lead to these variables, in order.

        The search goes back through a variable only if `enters(variable)`.
        """
        stack, found = list(variables), set()
        while stack:
            var = stack.pop()
            if enters(var) and (eqn := self.producers.get(var)) and eqn not in found:
                found.add(eqn)
                stack += eqn.invars
        return sorted(found, key=self.positions.__getitem__)

    def unknown_ancestors(self, variables: Iterable[Var]) -> list[Any]:
        """The equations that lead to these variables through unknown ones, in order."""
        return self.ancestors(variables, lambda var: not self.knows(var))

    def derivation_of(self, variables: Iterable[Var]) -> list[Any]:
        """The equations that compute those of these variables that depend only on arguments."""

        def is_derived(var: Var) -> bool:
            return self.levels.get(var) is Level.ARGUMENTS and var not in self.given

        return self.ancestors(variables, is_derived)

    # Observations

    def expect(self, var: Var, seen: Observation, level: Level = Level.CONTINUOUS) -> None:
        """Adds an observation of a variable that is not known."""
        self.pending[var], value = seen, seen.value
        entry = self.positions[self.producers[var]], len(self.given), var
        heapq.heappush(self._agenda, entry)
        value = value if value.dtype == var.aval.dtype else value.astype(var.aval.dtype)
        if seen.mask is None:
            if seen.offset and seen.saturates:
                self.offsets[var], self.rounds = (value, seen.offset), True
            self.give(var, value, level)
        else:
            self.given[var] = self._values[var] = value
            self.spent.add(var)

    def earliest(self) -> Var | None:
        while self._agenda and self._agenda[0][-1] not in self.pending:
            heapq.heappop(self._agenda)
        return self._agenda[0][-1] if self._agenda else None

    def group_of(
        self, var: Var, stops_at: Callable[[Any], bool] = lambda _: False
    ) -> ObservationGroup:
        """The group of a pending variable. It ends before each equation for which `stops_at`."""
        observed, eqns, stack = [var], set(), [self.producers[var]]
        while stack:
            if (eqn := stack.pop()) in eqns or stops_at(eqn):
                continue
            eqns.add(eqn)
            observed += [v for v in eqn.outvars if v in self.pending and v is not var]
            for unknown in (v for v in (*eqn.invars, *eqn.outvars) if not self.knows(v)):
                stack += [self.producers[unknown], *self.consumers.get(unknown, ())]
        seen = set(observed)
        live = self.ancestors(
            observed, lambda v: v in seen or (not self.knows(v) and self.producers[v] in eqns)
        )
        observed.sort(key=lambda v: self.positions[self.producers[v]])
        return ObservationGroup(observed, live)

    # Parts of the problem

    def part(self, **changes: Any) -> "Knowledge":
        """An empty problem inside this one, for one case, lane or step of a loop."""
        part = Knowledge(dataclasses.replace(self.derivation, **changes), self.counted)
        part.signs, part.rounds = dict(self.signs), self.rounds
        return part

    def lender(self, variables: Collection[Var]) -> Callable[["Knowledge"], None]:
        """A function that makes these variables known in a part, and adds their equations to it.

        Their values are computed now, since the part may be solved in a trace that then ends.
        """
        eqns = self.derivation_of(variables)
        made = {var for eqn in eqns for var in eqn.outvars}
        values = {var: self.read(var) for var in (*variables, *operands_of(eqns))}

        def lend(part: Knowledge) -> None:
            for var in (var for var in values if var not in made and not part.knows(var)):
                part.give(var, values[var], self.levels[var])
            for eqn in eqns:
                part.add(eqn, (-1, *self.positions[eqn]))
            part._values = values | part._values
            part.offsets.update((var, self.offsets[var]) for var in values if var in self.offsets)

        return lend

    def is_read_once(self, var: Var) -> bool:
        return len(self.consumers[var]) == 1 and var not in self.wanted

    def is_read_beyond(self, var: Var, eqns: Collection[Any] = ()) -> bool:
        return var in self.wanted or any(own not in eqns for own in self.consumers.get(var, ()))


def evaluated(eqn: Any, *args: Any) -> Sequence[Any]:
    with source_of(eqn), eqn.ctx.manager:
        return bind(eqn.primitive, eqn.params, args)


def operands_of(eqns: Sequence[Any]) -> list[Var]:
    """The variables that these equations read, and do not compute."""
    made = {var for eqn in eqns for var in eqn.outvars}
    return list(dict.fromkeys(v for eqn in eqns for v in eqn.invars if v not in made))
