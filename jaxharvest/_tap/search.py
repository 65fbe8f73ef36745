"""Finds the values that a program offers as sites, under their full names.

It visits equations in program order, and enters bodies, while it keeps track of the open scopes.
docs/tapping.md defines which value each name stands for.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._frameworks import OperationScope, Path
from .._host import host_p, note_p
from .._jax import Aval, Jaxpr
from .._program import (
    CONSTANT,
    INPUT,
    Body,
    BodyAddress,
    BodyPath,
    Gap,
    ValueId,
    bodies_of,
    has_custom_rule,
    inner_jaxprs,
    is_array,
    key_of,
)
from .._runtime import Flaw, echo_p, sow_p
from .flaws import BATCHED, EMPTY, ENTANGLED, FORKED, OVERWRITTEN, TAKEN, UNMARKED, hidden_in, worse
from .flow import Demand, TapFlow
from .runs import ScopeRun, runs_of

# What comes between a scope and its suffix while names are matched. A scope may hold a colon too.
COLON = "\0"
# What comes before the name of a PyTorch operation, which only a pattern with `::` matches.
OPERATION = "\2"


class Found(NamedTuple):
    """One execution of a site.

    Attributes:
        eqn: The equation whose source line the site gets.
        is_idle: Whether it is the result of a layer that only returned its input.
    """

    name: str
    path: BodyPath
    gap: Gap
    avals: tuple[Aval, ...]
    is_tuple: bool
    eqn: Any
    flaw: Flaw | None
    is_idle: bool = False


class Surroundings(NamedTuple):
    """What the search of a jaxpr needs to know of the code around it.

    Attributes:
        ages: For each input, a key that sorts it after those that were computed before it.
        loops: How many loops of each kind have begun in this execution of the scope.
        flaw: The flaw that a derivative around it, inside the tapped function, gives its sites.
    """

    ages: tuple[Any, ...]
    scope: Path = Path()
    loops: tuple[tuple[str, int], ...] = ()
    flaw: Flaw | None = None


class FoundCustomCall(NamedTuple):
    """An equation with a derivative of its own, and the executions that were found inside it."""

    path: BodyPath
    eqn: int
    around: Surroundings
    found: range


class _OpenScope(NamedTuple):
    scope: Path
    loops: dict[str, int]
    flaw: Flaw | None
    run: ScopeRun | None = None


class SiteSearch:
    """What is looked for in a program, and what has been found.

    Attributes:
        suffixes: Whether to look for names with a colon.
        equations: Whether those include the names of primitives and loops.
        found: The executions whose names are `wanted`, in program order.
        names: Every name that was met, for an error to suggest.
    """

    def __init__(self, wanted: Callable[[str], bool], suffixes: bool, equations: bool) -> None:
        self.wanted, self.suffixes, self.equations = functools.cache(wanted), suffixes, equations
        self.found: list[Found] = []
        self.custom_calls: list[FoundCustomCall] = []
        self.names: dict[str, None] = {}

    def run(self, jaxpr: Jaxpr, around: Surroundings) -> "SiteSearch":
        level = _OpenScope(around.scope, dict(around.loops), around.flaw)
        demands = [Demand.FORWARD] * len(_jax.parts(jaxpr)[0].outvars)
        _JaxprSearch(self, jaxpr, (), around.ages, demands, None).run(level)
        return self

    def wants(self, name: str) -> bool:
        self.names[name] = None
        return self.wanted(name)

    def enters(self, jaxpr: Jaxpr) -> bool:
        return self.equations or has_names(jaxpr)


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def has_names(jaxpr: Jaxpr) -> bool:
    """Whether it holds a scope or a `checkpoint_name`, at any depth."""
    return any(
        eqn.primitive.name == "name"
        or any(map(_jax.is_scope, _jax.name_stack(eqn)))
        or any(map(has_names, _every_body(eqn)))
        for eqn in _jax.parts(jaxpr)[0].eqns
    )


def _every_body(eqn: Any) -> list[Jaxpr]:
    if eqn.primitive is _jax.hi_primitive_p and _jax.hi_primitive_kind(eqn.params):
        return [_jax.expansion(eqn.params["_prim"])]
    return inner_jaxprs(eqn)


class _JaxprSearch:
    """The search of one jaxpr.

    Args:
        demands: What the code around it needs each of its results for.
        caller: The user's equation, if this is JAX's own code, whose source lines are stale.
    """

    def __init__(
        self,
        search: SiteSearch,
        jaxpr: Jaxpr,
        path: BodyPath,
        ages: Sequence[Any],
        demands: Sequence[Demand],
        caller: Any,
    ) -> None:
        self.search, self.path, self.ages, self.caller = search, path, ages, caller
        self.eqns, self.runs = _jax.parts(jaxpr)[0].eqns, runs_of(jaxpr)
        self.flow = TapFlow.of(jaxpr)
        pairs = sorted(zip(demands, self.flow.outputs, strict=True), key=lambda pair: pair[0])
        self.returned: Mapping[ValueId | None, Demand] = {value: demand for demand, value in pairs}

    def run(self, outer: _OpenScope) -> None:
        levels, i = [outer], 0
        while i < len(self.eqns):
            for run in self.runs.get(i, ()):
                if run.skipped:
                    i = run.end
                    break
                levels.append(self._enter(levels[-1], run))
            else:
                self._visit(i, levels[-1])
                i += 1
            while len(levels) > 1 and (last := levels[-1].run) and last.end <= i:
                if (level := levels.pop()).scope != levels[-1].scope:
                    self._leave(level, last)

    def _add(self, name: str, gap: Gap, at: int, flaw: Flaw | None, is_tuple: bool = False) -> None:
        avals = tuple(group[0].aval for group in gap.atoms)
        eqn = self.caller or self.eqns[at]
        # One sow cannot replace both a value and its copy that another sow may have changed.
        if any(len(keys) > 1 and self.flow.sown.intersection(keys) for keys in gap.keys):
            flaw = worse(flaw, FORKED)
        if taken := self.flow.taken:
            values = (self.flow.value(group[0]) for group in gap.atoms)
            end = len(self.eqns) + 1 if gap.until is None else gap.until
            if any(gap.at <= i < end for value in values for i in taken.get(value, ())):
                flaw = worse(flaw, TAKEN)
        self.search.found.append(Found(name, self.path, gap, avals, is_tuple, eqn, flaw))

    def _refuse(self, name: str, at: int, flaw: Flaw) -> None:
        """Adds an execution that has no value."""
        if self.search.wanted(name):
            self._add(name, Gap(at), at, flaw)

    def _demand(self, value: ValueId | None, start: int) -> Demand:
        return max(self.flow.demand(value, start), self.returned.get(value, Demand.NOTHING))

    def _age(self, value: ValueId | None) -> tuple[Any, ...]:
        """A key that sorts values in the order of computation: constants, inputs, the rest."""
        if value is None or value.eqn == CONSTANT:
            return (0, value.rank if value else 0)
        return (1, self.ages[value.rank]) if value.eqn == INPUT else (2, value)

    def _grouped(self, atoms: Iterable[Any]) -> dict[ValueId, list[Any]]:
        groups: dict[ValueId, dict[Hashable, Any]] = {}
        for atom in atoms:
            if value := self.flow.value(atom):
                groups.setdefault(value, {})[key_of(atom)] = atom
        return {value: list(group.values()) for value, group in groups.items()}

    # Scopes

    def _enter(self, outer: _OpenScope, run: ScopeRun) -> _OpenScope:
        """Opens a scope, and finds its inputs."""
        own = OperationScope(OPERATION + run.scope) if type(run.scope) is OperationScope else None
        scope = outer.scope.under(own or run.scope) if run.scope else outer.scope
        if scope == outer.scope:
            return _OpenScope(scope, outer.loops, worse(outer.flaw, run.flaw), run)
        level = _OpenScope(scope, {}, worse(outer.flaw, run.flaw), run)
        if not self.search.suffixes:
            return level
        inside = {var for eqn in self.eqns[run.start : run.end] for var in eqn.outvars}
        read = self._grouped(a for atoms in self.flow.reads[run.start : run.end] for a in atoms)
        operands = (a for eqn in self.eqns[run.start : run.end] for a in eqn.invars)
        outside = self._grouped(a for a in operands if key_of(a) not in inside)
        values = [value for value in read if value.eqn < run.start]
        names = [(f"in{i}", value) for i, value in enumerate(values)]
        flaw = worse(level.flaw, run.own_flaw)
        floats = [v for v in values if jnp.issubdtype(read[v][0].aval.dtype, jnp.inexact)]
        if run.layer:
            self._layer_input(f"{scope.text}{COLON}in", run, outside, flaw)
        elif floats:
            names.insert(0, ("in", max(floats, key=self._age)))
        elif not any(self.flow.made[run.start : run.end]):
            self._refuse(f"{scope.text}{COLON}in", run.start, EMPTY)
        for suffix, value in names:
            if self.search.wants(name := f"{scope.text}{COLON}{suffix}"):
                self._add(
                    name, Gap.over(run.start, [outside[value]], until=run.end), run.start, flaw
                )
        return level

    def _layer_input(
        self, name: str, run: ScopeRun, outside: Mapping[ValueId, list[Any]], flaw: Flaw | None
    ) -> None:
        if not (run.layer and run.layer.has_input and self.search.wants(name)):
            return
        if (at := run.notes.get("input", run.notes.get("fixed input"))) is None:
            return self._refuse(name, run.start, UNMARKED)
        (atom,) = self.eqns[at].invars
        value = self.flow.value(atom)
        if value is None or "fixed input" in run.notes:
            flaw = worse(flaw, TAKEN)
        # A number that the function closes over gets its variable inside the scope.
        start, atoms = (run.start, outside[value]) if value and value in outside else (at, [atom])
        self._add(name, Gap.over(start, [atoms], until=run.end), run.start, flaw)

    def _leave(self, level: _OpenScope, run: ScopeRun) -> None:
        """Finds the outputs of a scope."""
        name, search = level.scope.text, self.search
        if not (search.wanted(name) or search.suffixes):
            if any(self.flow.made[run.start : run.end]):
                search.names[name] = None
            return
        made = [*itertools.chain.from_iterable(self.flow.made[run.start : run.end])]
        if not made:
            if not run.layer or run.layer.has_results:
                self._refuse(name, run.start, EMPTY)
            return
        flaw = worse(level.flaw, run.own_flaw)
        least = Demand.FORWARD if level.flaw else Demand.BACKWARD

        def leaves(value: ValueId) -> bool:
            return self._demand(value, run.end) >= least

        # A layer's statistics, losses and masks may leave after its result.
        results = run.layer.results if run.layer else ()
        results = self.eqns[run.notes["results"]].invars if "results" in run.notes else results
        returned = self.flow.values(results)
        own = sorted(value for value in returned if value.eqn >= run.start)
        last_first = filter(leaves, itertools.chain(reversed(own), reversed(made)))
        leaving = [*filter(leaves, made)] if search.suffixes else []
        if (output := next(last_first, None)) is None:
            if not own and self._is_used_up(made[-1], run):
                return self._refuse(name, run.start, EMPTY)
            unused = [value for value in made if not self._demand(value, 0)]
            if level.flaw and not own and len(unused) != 1:  # What `grad` drops may be a residual.
                flaw = worse(ENTANGLED, flaw)
            leaving = [output := (own or (level.flaw and unused) or made)[-1]]
        sites = [
            (f"{name}{COLON}out{i}", value) for i, value in enumerate(leaving) if search.suffixes
        ]
        if own or not (run.layer and run.layer.has_results):
            sites.append((name, output))
        else:
            self._refuse(name, run.start, EMPTY if results else UNMARKED)
        for site, value in sites:
            if search.wants(site):
                atoms = [var for i, var in self.flow.holders[value] if i < run.end]
                live = [var for var in atoms if self.flow.is_used_from(var, run.end)]
                stale = OVERWRITTEN if value in self.flow.overwritten else None
                gap = Gap.over(run.end, [live or atoms[-1:]])
                self._add(site, gap, value.eqn, worse(flaw, stale))
                if run.layer and run.layer.is_idle:
                    search.found[-1] = search.found[-1]._replace(is_idle=True)

    def _is_used_up(self, value: ValueId, run: ScopeRun) -> bool:
        """Whether Python computed the scope's real result from this value, unseen by `tap`.

        C code such as `math.exp` reads a proxy silently, so any later work in the scope counts.
        """
        if (eqn := self.eqns[value.eqn]).primitive is not host_p:
            return False
        is_read = any(i < run.end for i in self.flow.taken.get(value, ()))
        return is_read or any(entry is run.entry for entry in eqn.params["step"].fate.used_up_in)

    # Equations

    def _visit(self, i: int, level: _OpenScope) -> None:
        eqn, search, prefix = self.eqns[i], self.search, level.scope.prefix
        primitive, bodies = eqn.primitive.name, bodies_of(eqn)
        if eqn.primitive in (sow_p, echo_p, note_p):
            return
        if bodies:
            self._visit_bodies(i, level, bodies)
        elif not has_custom_rule(eqn.primitive) and not self.caller:
            self._visit_hidden(i, level)
        if not search.equations and primitive != "name":
            return
        primitive = eqn.params["step"].name if eqn.primitive is host_p else primitive
        names = [f"{prefix}{COLON}{primitive}"] if search.equations and primitive else []
        if primitive == "name":
            names.append(level.scope.under(str(eqn.params["name"])).text)
        results = [[var] for var in eqn.outvars if is_array(var)] if names else []
        for name in filter(search.wants, names if results else ()):
            self._add(name, Gap.over(i + 1, results), i, level.flaw, is_tuple=len(results) > 1)

    def _visit_bodies(self, i: int, level: _OpenScope, bodies: Sequence[Body]) -> None:
        eqn, search, primitive = self.eqns[i], self.search, self.eqns[i].primitive.name
        start, loops = len(search.found), tuple(level.loops.items())
        number = level.loops.get(primitive, 0)
        loop = f"{level.scope.text}{COLON}{primitive}{number}"
        if bodies[0].repeats:
            level.loops[primitive] = number + 1
        for index, body in enumerate(bodies):
            path = (*self.path, BodyAddress(i, index))
            if search.enters(body.jaxpr):
                caller = self.caller or (eqn if _jax.is_jax_code(body.jaxpr) else None)
                ages, demands = self._ages_in(eqn, bodies, body), self._demands_on(i, body)
                _JaxprSearch(search, body.jaxpr, path, ages, demands, caller).run(level)
            if body.kind == "step" and body.carry and search.equations and search.wants(loop):
                jaxpr, _ = _jax.parts(body.jaxpr)
                carry = [atom.aval for atom in jaxpr.outvars[: len(body.carry)]]
                gap = Gap(len(jaxpr.eqns), operands=range(len(carry)))
                line = self.caller or eqn
                search.found.append(Found(loop, path, gap, (*carry,), True, line, level.flaw))
        if bodies[0].kind == "test" and bodies[0].jaxpr.out_avals[0].ndim:
            # A `while` with a condition for each lane can hold no sow, so they are refused outside.
            names = dict.fromkeys(found.name for found in search.found[start:])
            del search.found[start:]
            search.custom_calls = [call for call in search.custom_calls if call.found.start < start]
            for name in names:
                self._refuse(name, i, BATCHED)
        has_rule = bodies[0].kind == "custom" and eqn.primitive is not lax.linear_solve_p
        if has_rule and len(search.found) > start:
            ages = self._ages_in(eqn, bodies, bodies[0])[eqn.params.get("num_consts", 0) :]
            around = Surroundings(ages, level.scope, loops, level.flaw)
            search.custom_calls.append(
                FoundCustomCall(self.path, i, around, range(start, len(search.found)))
            )

    def _ages_in(self, eqn: Any, bodies: Sequence[Body], body: Body) -> tuple[Any, ...]:
        ages = [self._age(self.flow.value(eqn.invars[j])) for j in body.operands]
        # A carry was computed by the previous step, so it is newer than any other input.
        for j, value in zip(body.carry, TapFlow.of(bodies[-1].jaxpr).outputs, strict=False):
            ages[j] = (3, value or ValueId(CONSTANT, 0))
        return tuple(ages)

    def _demands_on(self, i: int, body: Body) -> list[Demand]:
        if body.kind == "test":
            return [Demand.FORWARD]
        demands = [self._demand(self.flow.value(var), i + 1) for var in self.eqns[i].outvars]
        return [*[Demand.FORWARD] * len(body.carry), *demands[len(body.carry) :]]

    def _visit_hidden(self, i: int, level: _OpenScope) -> None:
        """Scopes inside a primitive that cannot be edited become sites that are refused."""
        eqn, search = self.eqns[i], self.search
        for jaxpr in filter(has_names, _every_body(eqn)):
            inputs = len(_jax.parts(jaxpr)[0].invars)
            inner = SiteSearch(search.wanted, search.suffixes, search.equations)
            inner.run(jaxpr, Surroundings(tuple(range(inputs)), level.scope))
            search.names.update(inner.names)
            for name in dict.fromkeys(found.name for found in inner.found):
                self._add(name, Gap(i), i, hidden_in(eqn.primitive.name))
