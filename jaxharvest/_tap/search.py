"""Finds the values that a program offers as sites, under their full names.

It visits equations in program order, and enters bodies, while it keeps track of the open scopes.
docs/tapping.md defines which value each name stands for.
"""

import bisect
import contextlib
import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .. import _jax
from .._frameworks import EVERY_POSITION, LayerCall, OperationScope
from .._host import host_p, note_p
from .._interpreter import is_inexact
from .._jax import Jaxpr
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
from . import flaws
from .counting import ScopeTally
from .flaws import worse
from .flow import Demand, TapFlow, is_alias
from .found import ARGUMENT, COLON, OPERATION, Found, Holds, numbered_runs, shown
from .meanings import settled
from .runs import ScopeRun, runs_of
from .surroundings import FoundCustomCall, OpenScope, Provenance, Query, Surroundings, ValueAge

_LEAF = jax.tree.structure(0)


class SiteSearch:
    """What is looked for in a program, and what has been found.

    Attributes:
        found: The executions whose names are `wanted`, in program order.
        names: Every name that was met, for an error to suggest, or else why it has no value.
        doubted: The flaws of the numbered runs that are uncertain.
    """

    def __init__(self, query: Query) -> None:
        self.query, self.suffixes, self.equations = query, query.suffixes, query.equations
        self.wanted = functools.cache(lambda name: bool(query.matching(name)))
        self.found: list[Found] = []
        self.custom_calls: list[FoundCustomCall] = []
        self.names: dict[str, str | None] = {}
        self.doubted: dict[str, Flaw] = {}
        self.lacks_data = False

    def run(self, jaxpr: Jaxpr, around: Surroundings) -> "SiteSearch":
        (before, after), numbering = around.counts, self.query.numbering
        self.lacks_data = around.lacks_data
        tally = ScopeTally.restored(numbering, before) if numbering else None
        level = OpenScope(around.scope, dict(around.loops), around.flaw, tally)
        search = self.enter(jaxpr, around.ages, level)
        if after is None and search.eqns:
            search.close(level, len(search.eqns))
        elif tally and after and tally.saved() != after:
            starts = (start for found in self.found for start in numbered_runs(found.name))
            self.doubted.update(dict.fromkeys(starts, flaws.MISCOUNTED))
        if numbering or self.query.arguments:
            self._keep(settled(self.found, self.query.matching, self.doubted))
        return self

    def enter(self, jaxpr: Jaxpr, ages: Sequence[Any], level: OpenScope) -> "_JaxprSearch":
        demands = [Demand.FORWARD] * len(_jax.parts(jaxpr)[0].outvars)
        (search := _JaxprSearch(self, jaxpr, (), ages, demands, None)).run(level)
        return search

    def _keep(self, kept: Mapping[int, Found]) -> None:
        rank = functools.partial(bisect.bisect_left, list(kept))
        self.found = list(kept.values())
        spans = ((c, range(rank(c.found.start), rank(c.found.stop))) for c in self.custom_calls)
        self.custom_calls = [call._replace(found=span) for call, span in spans if span]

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

    def run(self, outer: OpenScope) -> None:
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
                    for name in level.spellings:
                        self._leave(name, level, last)
                    self.close(level, last.end)

    def _add(
        self,
        name: str,
        gap: Gap,
        at: int,
        flaw: Flaw | None,
        tree: Any = _LEAF,
        holds: Holds = Holds.ARRAYS,
    ) -> None:
        avals = tuple(group[0].aval for group in gap.atoms)
        eqn = self.caller or self.eqns[at]
        # One sow cannot replace both a value and its copy that another sow may have changed.
        if any(len(keys) > 1 and self.flow.sown.intersection(keys) for keys in gap.keys):
            flaw = worse(flaw, flaws.FORKED)
        end = len(self.eqns) + 1 if gap.until is None else gap.until
        if folded := self.flow.folded:
            uses = (i for keys in gap.keys for key in keys for i in folded.get(key, ()))
            if any(gap.at <= i < end for i in uses):
                flaw = worse(flaw, flaws.FOLDED)
        if taken := self.flow.taken:
            values = (self.flow.value(group[0]) for group in gap.atoms)
            if any(gap.at <= i < end for value in values for i in taken.get(value, ())):
                flaw = worse(flaw, flaws.TAKEN)
        self.search.found.append(Found(name, self.path, gap, avals, tree, eqn, flaw, holds=holds))

    def _refuse(self, name: str, at: int, flaw: Flaw, holds: Holds = Holds.ARRAYS) -> None:
        """Adds an execution that has no value."""
        if self.search.wanted(name):
            self._add(name, Gap(at), min(at, len(self.eqns) - 1), flaw, holds=holds)

    def close(self, level: OpenScope, end: int) -> None:
        """Refuses the numbered runs that a scope should have had."""
        if level.tally:
            self.search.doubted.update(level.tally.doubted())
            for names, flaw, holds in level.tally.refusals():
                for name in [*filter(self.search.wanted, names)][:1]:
                    self._refuse(name, end - 1, flaw, holds)

    def _demand(self, value: ValueId | None, start: int) -> Demand:
        return max(self.flow.demand(value, start), self.returned.get(value, Demand.NOTHING))

    def _age(self, value: ValueId | None) -> ValueAge:
        if value is None or value.eqn == CONSTANT:
            return ValueAge(Provenance.CONSTANT, value.rank if value else 0)
        if value.eqn == INPUT:
            return ValueAge(Provenance.INPUT, self.ages[value.rank])
        return ValueAge(Provenance.COMPUTED, value)

    def _grouped(self, atoms: Iterable[Any]) -> dict[ValueId, list[Any]]:
        groups: dict[ValueId, dict[Hashable, Any]] = {}
        for atom in atoms:
            if value := self.flow.value(atom):
                groups.setdefault(value, {})[key_of(atom)] = atom
        return {value: list(group.values()) for value, group in groups.items()}

    # Scopes

    def _enter(self, outer: OpenScope, run: ScopeRun) -> OpenScope:
        """Opens a scope, and finds its inputs."""
        own = OperationScope(OPERATION + run.scope) if type(run.scope) is OperationScope else None
        scope = outer.scope.under(own or run.scope) if run.scope else outer.scope
        if scope == outer.scope:
            return outer._replace(flaw=worse(outer.flaw, run.flaw), run=run)
        flaw = worse(outer.flaw, run.flaw)
        own_flaw = worse(flaw, run.own_flaw)
        doubt = own_flaw if own_flaw and own_flaw.allows == "nothing" else None
        level = OpenScope(
            scope, {}, flaw, outer.tally and outer.tally.inner(scope.text, doubt), run
        )
        for name in level.spellings if self.search.suffixes else ():
            self._inputs(name, run, own_flaw)
            for suffix in self.search.query.arguments:
                self._arguments(name, suffix, run, own_flaw)
        return level

    def _inputs(self, scope: str, run: ScopeRun, flaw: Flaw | None) -> None:
        inside = {var for eqn in self.eqns[run.start : run.end] for var in eqn.outvars}
        read = self._grouped(a for atoms in self.flow.reads[run.start : run.end] for a in atoms)
        operands = (a for eqn in self.eqns[run.start : run.end] for a in eqn.invars)
        outside = self._grouped(a for a in operands if key_of(a) not in inside)
        values = [value for value in read if value.eqn < run.start]
        names = [(f"in{i}", value) for i, value in enumerate(values)]
        floats = [v for v in values if jnp.issubdtype(read[v][0].aval.dtype, jnp.inexact)]
        if run.layer:
            self._layer_input(f"{scope}{COLON}in", run, outside, flaw)
        elif self.search.lacks_data and self._may_hide_data(
            [v for v in floats if read[v][0].aval.ndim]
        ):
            self._refuse(f"{scope}{COLON}in", run.start, flaws.UNFOLLOWED_DATA)
        elif floats:
            names.insert(0, ("in", max(floats, key=self._age)))
        elif not any(self.flow.made[run.start : run.end]):
            self._refuse(f"{scope}{COLON}in", run.start, flaws.EMPTY)
        flaw = worse(flaw, flaws.TIED if run.layer and run.layer.tied else None)
        for suffix, value in names:
            if self.search.wants(name := f"{scope}{COLON}{suffix}"):
                self._add(
                    name, Gap.over(run.start, [outside[value]], until=run.end), run.start, flaw
                )

    def _may_hide_data(self, arrays: Sequence[ValueId]) -> bool:
        """Whether one of several arrays is a constant, and none is computed."""
        sources = {self._age(value).source for value in arrays}
        is_given = sources <= {Provenance.CONSTANT, Provenance.INPUT}
        return len(arrays) > 1 and Provenance.CONSTANT in sources and is_given

    def _layer_input(
        self, name: str, run: ScopeRun, outside: Mapping[ValueId, list[Any]], flaw: Flaw | None
    ) -> None:
        if not (run.layer and run.layer.has_input and self.search.wants(name)):
            return
        if (at := run.notes.get("input", run.notes.get("fixed input"))) is None:
            return self._refuse(name, run.start, flaws.UNMARKED)
        (atom,) = self.eqns[at].invars
        value = self.flow.value(atom)
        if value is None or "fixed input" in run.notes:
            flaw = worse(flaw, flaws.TAKEN)
        flaw = worse(flaw, flaws.TIED if "in" in run.layer.tied else None)
        flaw = worse(flaw, flaws.COMPARED if run.layer.is_compared else None)
        # A number that the function closes over gets its variable inside the scope.
        start = run.start if value and value in outside else at
        self._add(name, Gap.over(start, [[atom]], until=run.end), run.start, flaw)

    def _arguments(self, scope: str, suffix: str, run: ScopeRun, flaw: Flaw | None) -> None:
        """Finds the argument that a suffix names, or all that have a position."""
        layer, search, prefix = run.layer, self.search, f"{scope}{COLON}{ARGUMENT}"
        if not search.wanted(prefix + suffix):
            return
        parameters = layer.parameters if layer else None
        search.names.update(dict.fromkeys(prefix + name for name in parameters or ()))
        numbered = [name for name in parameters or () if re.fullmatch(r"arg\d+", name)]
        for own in numbered if suffix == EVERY_POSITION else [suffix]:
            name, key, at = prefix + own, own.removesuffix("="), run.notes.get("arguments")
            argument = layer.arguments.get(key) if layer else None
            if layer and not argument and (parameters is None or key in parameters):
                self._refuse(name, run.start, flaws.UNMARKED, Holds.NOTHING)
            elif not (argument and argument.operands):
                lack = flaws.no_argument(shown(scope), key, parameters)
                search.names[name] = lack.reason
                self._refuse(name, run.start, lack, Holds.NOTHING if argument else Holds.UNKNOWN)
            else:
                holds = Holds.ARRAYS if argument.has_arrays else Holds.NUMBERS
                if at is None:
                    self._refuse(name, run.start, flaws.UNMARKED, holds)
                    continue
                gap = Gap.over(at, [[self.eqns[at].invars[j]] for j in argument.operands])
                fixed = flaws.FIXED if argument.is_fixed else None
                fixed = flaws.COMPARED if argument.is_compared else fixed
                fixed = flaws.TIED if layer and argument.place in layer.tied else fixed
                self._add(name, gap, run.start, worse(flaw, fixed), argument.tree, holds)

    def _leave(self, name: str, level: OpenScope, run: ScopeRun) -> None:
        """Finds the outputs of a scope."""
        search = self.search
        if not (search.wanted(name) or search.suffixes):
            if any(self.flow.made[run.start : run.end]):
                search.names[name] = None
            return
        if run.layer and run.layer.in_order:
            return self._results(name, run, run.layer, worse(level.flaw, run.own_flaw))
        made = [*itertools.chain.from_iterable(self.flow.made[run.start : run.end])]
        if not made:
            if not run.layer or run.layer.has_results:
                self._refuse(name, run.start, flaws.EMPTY)
            return
        flaw = worse(level.flaw, run.own_flaw)
        least = Demand.FORWARD if level.flaw else Demand.BACKWARD

        def leaves(value: ValueId) -> bool:
            return self._demand(value, run.end) >= least

        # A layer's statistics, losses and masks may leave after its result.
        results = self._returned(run)
        returned = self.flow.values(results)
        own = sorted(value for value in returned if value.eqn >= run.start)
        last_first = filter(leaves, itertools.chain(reversed(own), reversed(made)))
        leaving = [*filter(leaves, made)] if search.suffixes else []
        if (output := next(last_first, None)) is None:
            if not own and self._is_used_up(made[-1], run):
                return self._refuse(name, run.start, flaws.EMPTY)
            unused = [value for value in made if not self._demand(value, 0)]
            if level.flaw and not own and len(unused) != 1:  # What `grad` drops may be a residual.
                flaw = worse(flaws.ENTANGLED, flaw)
            leaving = [output := (own or (level.flaw and unused) or made)[-1]]
        sites = [
            (f"{name}{COLON}out{i}", value) for i, value in enumerate(leaving) if search.suffixes
        ]
        doubt = None
        if own and run.layer and len(results) > 1:
            output, doubt = self._main_result(name, results, own, output, run.layer.has_lead)
        if own or not (run.layer and run.layer.has_results):
            sites.append((name, output))
        else:
            self._refuse(name, run.start, flaws.EMPTY if results else flaws.UNMARKED)
        for site, value in sites:
            if search.wants(site):
                atoms = [var for i, var in self.flow.holders[value] if i < run.end]
                live = [var for var in atoms if self.flow.is_used_from(var, run.end)]
                stale = flaws.OVERWRITTEN if value in self.flow.overwritten else None
                gap = Gap.over(run.end, [live or atoms[-1:]])
                self._add(
                    site, gap, value.eqn, worse(worse(flaw, stale), doubt if site == name else None)
                )
                if run.layer and run.layer.is_idle:
                    search.found[-1] = search.found[-1]._replace(is_idle=True)

    def _main_result(
        self, name: str, results: Sequence[Any], own: list[ValueId], last: ValueId, has_lead: bool
    ) -> tuple[ValueId, Flaw | None]:
        """Chooses among the arrays that a layer returns, of which it has computed its `own`."""
        aval = self.flow.holders[last][0][1].aval
        # Beside each of these, the last to leave is a loss, a statistic or a mask.
        larger = [
            self.flow.value(x)
            for x in results
            if is_inexact(x.aval) and (aval.ndim < min(x.aval.ndim, 2) or not is_inexact(aval))
        ]
        first = self.flow.value(results[0])
        if first and first in own and (first == last or first in larger):
            return first, None
        if not (larger or (has_lead and first in own)):
            return last, None
        return last, flaws.two_results(shown(name), self.search.query.matching(name) != ["**"])

    def _returned(self, run: ScopeRun) -> Sequence[Any]:
        if "results" in run.notes:
            return self.eqns[run.notes["results"]].invars
        return run.layer.results if run.layer else ()

    def _results(self, name: str, run: ScopeRun, layer: LayerCall, flaw: Flaw | None) -> None:
        """Finds the outputs of a layer that numbers them itself, each with its own variable."""
        atoms, search = self._returned(run), self.search
        if layer.has_results and not atoms:
            self._refuse(name, run.start, flaws.UNMARKED)
        sources = [value.eqn if (value := self.flow.value(atom)) else -1 for atom in atoms]
        is_idle = all(at < run.start for at in sources)
        sites = [(f"{name}{COLON}out{i}", i) for i in range(len(atoms)) if search.suffixes]
        for site, i in [*sites, (name, 0)] if atoms else ():
            if search.wants(site):
                gap, at = Gap.over(run.end, [[atoms[i]]]), max(sources[i], run.start)
                self._add(
                    site, gap, at, worse(flaw, flaws.TIED if i in layer.tied_results else None)
                )
                search.found[-1] = search.found[-1]._replace(is_idle=is_idle)

    def _is_used_up(self, value: ValueId, run: ScopeRun) -> bool:
        """Whether Python computed the scope's real result from this value, unseen by `tap`.

        C code such as `math.exp` reads a proxy silently, so any later work in the scope counts.
        """
        if (eqn := self.eqns[value.eqn]).primitive is not host_p:
            return False
        is_read = any(i < run.end for i in self.flow.taken.get(value, ()))
        return is_read or any(entry is run.entry for entry in eqn.params["step"].fate.used_up_in)

    # Equations

    def _visit(self, i: int, level: OpenScope) -> None:
        eqn, search, prefix = self.eqns[i], self.search, level.scope.prefix
        primitive, bodies = eqn.primitive.name, bodies_of(eqn)
        if eqn.primitive in (sow_p, echo_p, note_p) or is_alias(eqn):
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
        spellings = (spelling for name in names for spelling in level.spell(name))
        for name in filter(search.wants, spellings if results else ()):
            tree = jax.tree.structure((0,) * len(results)) if len(results) > 1 else _LEAF
            self._add(name, Gap.over(i + 1, results), i, level.flaw, tree)

    def _visit_bodies(self, i: int, level: OpenScope, bodies: Sequence[Body]) -> None:
        eqn, search, primitive = self.eqns[i], self.search, self.eqns[i].primitive.name
        if self.flow.folded.keys() & eqn.outvars:
            level = level._replace(flaw=worse(level.flaw, flaws.FOLDED))
        start, loops = len(search.found), tuple(level.loops.items())
        number = level.loops.get(primitive, 0)
        tally, before = level.tally, level.tally and level.tally.saved()
        carries = []
        if bodies[0].repeats:
            level.loops[primitive] = number + 1
            carries = [f"{name}{COLON}{primitive}{number}" for name in level.spellings]
        is_cond = tally and bodies[0].kind == "branch"
        times = eqn.params.get("length")
        with level.repeating(times, flaws.LOOPED) if carries else contextlib.nullcontext():
            for index in tally.branches(len(bodies)) if tally and is_cond else range(len(bodies)):
                self._visit_body(i, level, bodies, index, carries)
        if bodies[0].kind == "test" and bodies[0].jaxpr.out_avals[0].ndim:
            # A `while` with a condition for each lane can hold no sow, so they are refused outside.
            names = dict.fromkeys((found.name, found.holds) for found in search.found[start:])
            del search.found[start:]
            search.custom_calls = [call for call in search.custom_calls if call.found.start < start]
            for name, holds in names:
                self._refuse(name, i, flaws.BATCHED, holds)
        has_rule = bodies[0].kind == "custom" and eqn.primitive is not lax.linear_solve_p
        if has_rule and len(search.found) > start:
            ages = self._ages_in(eqn, bodies, bodies[0])[eqn.params.get("num_consts", 0) :]
            around = Surroundings(
                ages,
                level.scope,
                loops,
                level.flaw,
                (before or (), tally.saved() if tally else ()),
                search.lacks_data,
            )
            search.custom_calls.append(
                FoundCustomCall(self.path, i, around, range(start, len(search.found)))
            )

    def _visit_body(
        self, i: int, level: OpenScope, bodies: Sequence[Body], index: int, carries: list[str]
    ) -> None:
        eqn, search, body = self.eqns[i], self.search, bodies[index]
        path = (*self.path, BodyAddress(i, index))
        if search.enters(body.jaxpr):
            caller = self.caller or (eqn if _jax.is_jax_code(body.jaxpr) else None)
            ages, demands = self._ages_in(eqn, bodies, body), self._demands_on(i, body)
            _JaxprSearch(search, body.jaxpr, path, ages, demands, caller).run(level)
        has_carry = body.kind == "step" and body.carry and search.equations
        for name in filter(search.wants, carries if has_carry else ()):
            jaxpr, _ = _jax.parts(body.jaxpr)
            carry = tuple(atom.aval for atom in jaxpr.outvars[: len(body.carry)])
            gap = Gap(len(jaxpr.eqns), operands=range(len(carry)))
            tree = jax.tree.structure((0,) * len(carry))
            search.found.append(Found(name, path, gap, carry, tree, self.caller or eqn, level.flaw))

    def _ages_in(self, eqn: Any, bodies: Sequence[Body], body: Body) -> tuple[Any, ...]:
        ages = [self._age(self.flow.value(eqn.invars[j])) for j in body.operands]
        # A carry was computed by the previous step, so it is newer than any other input.
        for j, value in zip(body.carry, TapFlow.of(bodies[-1].jaxpr).outputs, strict=False):
            ages[j] = ValueAge(Provenance.CARRIED, value or ValueId(CONSTANT, 0))
        return tuple(ages)

    def _demands_on(self, i: int, body: Body) -> list[Demand]:
        if body.kind == "test":
            return [Demand.FORWARD]
        demands = [self._demand(self.flow.value(var), i + 1) for var in self.eqns[i].outvars]
        return [*[Demand.FORWARD] * len(body.carry), *demands[len(body.carry) :]]

    def _visit_hidden(self, i: int, level: OpenScope) -> None:
        """Scopes inside a primitive that cannot be edited become sites that are refused."""
        eqn, search = self.eqns[i], self.search
        for jaxpr in filter(has_names, _every_body(eqn)):
            inputs = len(_jax.parts(jaxpr)[0].invars)
            inner, flaw = SiteSearch(search.query), flaws.hidden_in(eqn.primitive.name)
            with level.repeating(None, flaw):
                inner.enter(jaxpr, range(inputs), level._replace(loops={}, flaw=None))
            search.names.update(inner.names)
            for name, holds in dict.fromkeys((found.name, found.holds) for found in inner.found):
                self._add(name, Gap(i), i, flaw, holds=holds)
