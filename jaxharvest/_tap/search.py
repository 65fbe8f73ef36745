"""Finds the values that a program offers as sites, under their full names."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from .. import _jax
from .._frameworks import Path
from .._host import host_p, note_p
from .._jax import Aval, Jaxpr
from .._program import Body, bodies_of, has_custom_rule
from .._runtime import Flaw, echo_p, sow_p
from .flow import CONSTANT, INPUT, Demand, Flow, Value, flow_of, is_array, key_of
from .runs import BATCHED, ENTANGLED, Run, runs_of

FORKED = Flaw(
    "read",
    "its value goes on both through a `sow` and past it, so it can be reaped, but has no one plant "
    "or gradient. Use the result of that `sow` everywhere, or plant at the `sow`.",
)
TAKEN = Flaw(
    "read",
    "Python or NumPy goes on with its value in a way that JAX cannot repeat, such as an `if` or "
    "`math.exp`, so it can be reaped, but has no plant or gradient. Pass a JAX array to the "
    "tapped function, and compute with `jax.numpy`.",
)
OVERWRITTEN = Flaw(
    "nothing",
    "its NumPy array was written to where `tap` could not see it, maybe before its scope ended. "
    "Pass a JAX array to the tapped function, or leave the site out.",
)
EMPTY = Flaw(
    "nothing",
    "one execution of its scope computes nothing, or ends in code that `tap` cannot follow, such "
    "as `float` or `math.exp`. So it cannot tell which value is that row. Compute one in the "
    "scope, as `x = jnp.copy(x)` does, or leave that scope out.",
)
UNMARKED = Flaw(
    "nothing",
    "JAX has rewritten its layer inside the tapped function, and dropped the mark on that value. "
    "Put `tap` inside the transformation, or leave the site out.",
)

# What comes between a scope and its suffix while names are matched. A scope may hold a colon too.
COLON = "\0"


@dataclasses.dataclass(frozen=True)
class Spot:
    """Where a sow goes in its jaxpr.

    Attributes:
        at: The index of the equation that it precedes.
        until: The index of the first equation that reads the original value again, if any does.
        atoms: For each leaf, the variables that stand for it.
        carry: How many of the jaxpr's results it sows instead, if it is for a loop's carry.
    """

    at: int
    until: int | None = None
    atoms: tuple[tuple[Any, ...], ...] = dataclasses.field(default=(), compare=False)
    keys: tuple[tuple[Hashable, ...], ...] = ()
    carry: int | None = None


def _spot(at: int, atoms: Iterable[Iterable[Any]], until: int | None = None) -> Spot:
    groups = tuple(map(tuple, atoms))
    return Spot(at, until, groups, tuple(tuple(map(key_of, group)) for group in groups))


class Step(NamedTuple):
    """The way into one of the `bodies` bodies of an equation."""

    eqn: int
    body: int
    kind: str
    bodies: int


class Found(NamedTuple):
    """One execution of a site. `eqn` is the equation whose line it is given."""

    name: str
    route: tuple[Step, ...]
    spot: Spot
    avals: tuple[Aval, ...]
    is_tuple: bool
    eqn: Any
    flaw: Flaw | None
    is_idle: bool = False  # Whether it is the result of a layer that only passed that on.


class Place(NamedTuple):
    """What a body needs to know of the code around it.

    Attributes:
        ages: For each input, a key that sorts it after those that were computed before it.
        loops: How many loops of each kind have begun in this execution of the scope.
        flaw: What a derivative around it, inside the tapped function, means for its sites.
    """

    ages: tuple[Any, ...]
    path: Path = Path()
    loops: tuple[tuple[str, int], ...] = ()
    flaw: Flaw | None = None


class Ruled(NamedTuple):
    """A call of a function with a custom rule, and what was found in that function."""

    route: tuple[Step, ...]
    eqn: int
    place: Place
    found: range


class _Level(NamedTuple):
    """The scope that is running."""

    path: Path
    loops: collections.Counter[str]
    flaw: Flaw | None
    run: Run | None = None


class Search:
    """Walks a program in order.

    Attributes:
        found: The executions whose names are `wanted`.
        names: Every name that was met.
        suffixes: Whether to look for names with a colon, and `equations` whether for those of
            primitives and loops too.
    """

    def __init__(self, wanted: Callable[[str], bool], suffixes: bool, equations: bool) -> None:
        self.wanted, self.suffixes, self.equations = functools.cache(wanted), suffixes, equations
        self.found: list[Found] = []
        self.ruled: list[Ruled] = []
        self.names: dict[str, None] = {}

    def run(self, jaxpr: Jaxpr, place: Place) -> "Search":
        level = _Level(place.path, collections.Counter(dict(place.loops)), place.flaw)
        demands = [Demand.FORWARD] * len(_jax.parts(jaxpr)[0].outvars)
        _Walk(self, jaxpr, (), place.ages, demands, None).run(level)
        return self

    def wants(self, name: str) -> bool:
        self.names[name] = None
        return self.wanted(name)

    def enters(self, jaxpr: Jaxpr) -> bool:
        return self.equations or has_names(jaxpr)


@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def has_names(jaxpr: Jaxpr) -> bool:
    return any(
        eqn.primitive.name == "name"
        or any(map(_jax.is_scope, _jax.name_stack(eqn)))
        or any(map(has_names, _every_body(eqn)))
        for eqn in _jax.parts(jaxpr)[0].eqns
    )


def _every_body(eqn: Any) -> list[Jaxpr]:
    if eqn.primitive is _jax.hi_primitive_p and _jax.hi_primitive_kind(eqn.params):
        return [_jax.expansion(eqn.params["_prim"])]
    return list(_jax.jaxprs_in(eqn.params))


def _worst(one: Flaw | None, other: Flaw | None) -> Flaw | None:
    return one if one and (one.allows == "nothing" or not other) else other


class _Walk:
    """One visit of one jaxpr. `caller` is the user's equation, if this is JAX's own code."""

    def __init__(
        self,
        search: Search,
        jaxpr: Jaxpr,
        route: tuple[Step, ...],
        ages: Sequence[Any],
        demands: Sequence[Demand],
        caller: Any,
    ) -> None:
        self.search, self.route, self.ages, self.caller = search, route, ages, caller
        self.eqns, self.runs = _jax.parts(jaxpr)[0].eqns, runs_of(jaxpr)
        self.flow: Flow = flow_of(jaxpr)
        pairs = sorted(zip(demands, self.flow.outputs, strict=True), key=lambda pair: pair[0])
        self.returned: Mapping[Value | None, Demand] = {value: demand for demand, value in pairs}

    def run(self, outer: _Level) -> None:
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
                if (level := levels.pop()).path != levels[-1].path:
                    self._leave(level, last)

    def _add(
        self, name: str, spot: Spot, at: int, flaw: Flaw | None, is_tuple: bool = False
    ) -> None:
        avals = tuple(group[0].aval for group in spot.atoms)
        eqn = self.caller or self.eqns[at]
        if any(len(keys) > 1 and self.flow.sown.intersection(keys) for keys in spot.keys):
            flaw = _worst(flaw, FORKED)
        values = (self.flow.value(group[0]) for group in spot.atoms if self.flow.taken)
        end = len(self.eqns) + 1 if spot.until is None else spot.until
        if any(spot.at <= i < end for value in values for i in self.flow.taken.get(value, ())):
            flaw = _worst(flaw, TAKEN)
        self.search.found.append(Found(name, self.route, spot, avals, is_tuple, eqn, flaw))

    def _refuse(self, name: str, at: int, flaw: Flaw) -> None:
        """Adds an execution that has no value."""
        if self.search.wanted(name):
            self._add(name, Spot(at), at, flaw)

    def _demand(self, value: Value | None, start: int) -> Demand:
        return max(self.flow.demand(value, start), self.returned.get(value, Demand.NOTHING))

    def _age(self, value: Value | None) -> tuple[Any, ...]:
        if value is None or value.eqn == CONSTANT:
            return (0, value.rank if value else 0)
        return (1, self.ages[value.rank]) if value.eqn == INPUT else (2, value)

    def _grouped(self, atoms: Iterable[Any]) -> dict[Value, list[Any]]:
        groups: dict[Value, dict[Hashable, Any]] = {}
        for atom in atoms:
            if value := self.flow.value(atom):
                groups.setdefault(value, {})[key_of(atom)] = atom
        return {value: list(group.values()) for value, group in groups.items()}

    # Scopes

    def _enter(self, outer: _Level, run: Run) -> _Level:
        path = outer.path.under(run.scope) if run.scope else outer.path
        if path == outer.path:
            return outer._replace(flaw=_worst(outer.flaw, run.flaw), run=run)
        level = _Level(path, collections.Counter(), _worst(outer.flaw, run.flaw), run)
        if not self.search.suffixes:
            return level
        inside = {var for eqn in self.eqns[run.start : run.end] for var in eqn.outvars}
        read = self._grouped(a for atoms in self.flow.reads[run.start : run.end] for a in atoms)
        operands = (a for eqn in self.eqns[run.start : run.end] for a in eqn.invars)
        outside = self._grouped(a for a in operands if key_of(a) not in inside)
        values = [value for value in read if value.eqn < run.start]
        names = [(f"in{i}", value) for i, value in enumerate(values)]
        flaw = _worst(level.flaw, run.own_flaw)
        floats = [v for v in values if jnp.issubdtype(read[v][0].aval.dtype, jnp.inexact)]
        if run.layer:
            self._layer_input(f"{path.text}{COLON}in", run, outside, flaw)
        elif floats:
            names.insert(0, ("in", max(floats, key=self._age)))
        elif not any(self.flow.made[run.start : run.end]):
            self._refuse(f"{path.text}{COLON}in", run.start, EMPTY)
        for suffix, value in names:
            if self.search.wants(name := f"{path.text}{COLON}{suffix}"):
                self._add(name, _spot(run.start, [outside[value]], until=run.end), run.start, flaw)
        return level

    def _layer_input(
        self, name: str, run: Run, outside: Mapping[Value, list[Any]], flaw: Flaw | None
    ) -> None:
        if not (run.layer and run.layer.has_input and self.search.wants(name)):
            return
        if (at := run.notes.get("input", run.notes.get("fixed input"))) is None:
            return self._refuse(name, run.start, UNMARKED)
        (atom,) = self.eqns[at].invars
        value = self.flow.value(atom)
        if value is None or "fixed input" in run.notes:
            flaw = _worst(flaw, TAKEN)
        # A number that the function closes over gets its variable inside the scope.
        start, atoms = (run.start, outside[value]) if value and value in outside else (at, [atom])
        self._add(name, _spot(start, [atoms], until=run.end), run.start, flaw)

    def _leave(self, level: _Level, run: Run) -> None:
        name, search = level.path.text, self.search
        if not (search.wanted(name) or search.suffixes):
            if any(self.flow.made[run.start : run.end]):
                search.names[name] = None
            return
        made = [value for values in self.flow.made[run.start : run.end] for value in values]
        if not made:
            if not run.layer or run.layer.has_results:
                self._refuse(name, run.start, EMPTY)
            return
        flaw = _worst(level.flaw, run.own_flaw)
        least = Demand.FORWARD if level.flaw else Demand.BACKWARD

        def leaves(value: Value) -> bool:
            return self._demand(value, run.end) >= least

        # A layer's statistics, losses and masks may leave after its result.
        results = run.layer.results if run.layer else ()
        results = self.eqns[run.notes["results"]].invars if "results" in run.notes else results
        returned = self.flow.values(results)
        own = sorted(value for value in returned if value.eqn >= run.start)
        last_first = filter(leaves, [*reversed(own), *reversed(made)])
        leaving = [*filter(leaves, made)] if search.suffixes else []
        if (output := next(last_first, None)) is None:
            if not own and self._is_used_up(made[-1], run):
                return self._refuse(name, run.start, EMPTY)
            unused = [value for value in made if not self._demand(value, 0)]
            if level.flaw and not own and len(unused) != 1:  # What `grad` drops may be a residual.
                flaw = _worst(ENTANGLED, flaw)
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
                atoms = [var for i, var in self.flow.results[value] if i < run.end]
                live = [var for var in atoms if self.flow.last_use.get(var, -1) >= run.end]
                stale = OVERWRITTEN if value in self.flow.overwritten else None
                spot = _spot(run.end, [live or atoms[-1:]])
                self._add(site, spot, value.eqn, _worst(flaw, stale))
                if run.layer and run.layer.is_idle:
                    search.found[-1] = search.found[-1]._replace(is_idle=True)

    def _is_used_up(self, value: Value, run: Run) -> bool:
        """Whether Python went on with it inside its scope, to a result that `tap` has not seen.

        C code such as `math.exp` may read it with no sign, but that it is then thrown away.
        """
        if (eqn := self.eqns[value.eqn]).primitive is not host_p:
            return False
        is_read = any(i < run.end for i in self.flow.taken.get(value, ()))
        return is_read or any(entry is run.entry for entry in eqn.params["step"].fate.dropped_in)

    # Equations

    def _visit(self, i: int, level: _Level) -> None:
        eqn, search, prefix = self.eqns[i], self.search, level.path.text
        primitive, bodies = eqn.primitive.name, bodies_of(eqn)
        if eqn.primitive in (sow_p, echo_p, note_p):
            return
        if bodies:
            self._visit_bodies(i, level, bodies)
        elif not has_custom_rule(eqn.primitive) and not self.caller:
            self._visit_hidden(i, level)
        primitive = eqn.params["step"].name if eqn.primitive is host_p else primitive
        names = [f"{prefix}{COLON}{primitive}"] if search.equations and primitive else []
        if primitive == "name":
            names.append(level.path.under(str(eqn.params["name"])).text)
        results = [[var] for var in eqn.outvars if is_array(var)] if names else []
        for name in filter(search.wants, names if results else ()):
            self._add(name, _spot(i + 1, results), i, level.flaw, is_tuple=len(results) > 1)

    def _visit_bodies(self, i: int, level: _Level, bodies: Sequence[Body]) -> None:
        eqn, search, primitive = self.eqns[i], self.search, self.eqns[i].primitive.name
        start, loops = len(search.found), tuple(level.loops.items())
        loop = f"{level.path.text}{COLON}{primitive}{level.loops[primitive]}"
        if bodies[0].repeats:
            level.loops[primitive] += 1
        for index, body in enumerate(bodies):
            route = (*self.route, Step(i, index, body.kind, len(bodies)))
            if search.enters(body.jaxpr):
                caller = self.caller or (eqn if _jax.is_jax_code(body.jaxpr) else None)
                ages, demands = self._ages_in(eqn, bodies, body), self._demands_on(i, body)
                _Walk(search, body.jaxpr, route, ages, demands, caller).run(level)
            if body.kind == "step" and body.carry and search.equations and search.wants(loop):
                jaxpr, _ = _jax.parts(body.jaxpr)
                carry = [atom.aval for atom in jaxpr.outvars[: len(body.carry)]]
                spot = Spot(len(jaxpr.eqns), carry=len(carry))
                line = self.caller or eqn
                search.found.append(Found(loop, route, spot, (*carry,), True, line, level.flaw))
        if bodies[0].kind == "test" and bodies[0].jaxpr.out_avals[0].ndim:
            # A `while` with a condition for each lane can hold no sow, so they are refused outside.
            names = dict.fromkeys(found.name for found in search.found[start:])
            del search.found[start:]
            search.ruled = [ruled for ruled in search.ruled if ruled.found.start < start]
            for name in names:
                self._refuse(name, i, BATCHED)
        if has_custom_rule(eqn.primitive) and len(search.found) > start:
            ages = self._ages_in(eqn, bodies, bodies[0])[eqn.params["num_consts"] :]
            place = Place(ages, level.path, loops, level.flaw)
            search.ruled.append(Ruled(self.route, i, place, range(start, len(search.found))))

    def _ages_in(self, eqn: Any, bodies: Sequence[Body], body: Body) -> tuple[Any, ...]:
        ages = [self._age(self.flow.value(eqn.invars[j])) for j in body.operands]
        # The last step computed what a loop carries.
        for j, value in zip(body.carry, flow_of(bodies[-1].jaxpr).outputs, strict=False):
            ages[j] = (3, value or Value(CONSTANT, 0))
        return tuple(ages)

    def _demands_on(self, i: int, body: Body) -> list[Demand]:
        if body.kind == "test":
            return [Demand.FORWARD]
        demands = [self._demand(self.flow.value(var), i + 1) for var in self.eqns[i].outvars]
        return [*[Demand.FORWARD] * len(body.carry), *demands[len(body.carry) :]]

    def _visit_hidden(self, i: int, level: _Level) -> None:
        """What is inside a primitive with no rule is a site that can only be refused."""
        eqn, search = self.eqns[i], self.search
        for jaxpr in filter(has_names, _every_body(eqn)):
            inputs = len(_jax.parts(jaxpr)[0].invars)
            inner = Search(search.wanted, search.suffixes, search.equations)
            inner.run(jaxpr, Place(tuple(range(inputs)), level.path))
            flaw = Flaw(
                "nothing",
                f"it is inside `{eqn.primitive.name}`, which `tap` cannot enter. Tap a scope "
                "around it, or leave the site out.",
            )
            search.names.update(inner.names)
            for name in dict.fromkeys(found.name for found in inner.found):
                self._add(name, Spot(i), i, flaw)
