"""Lets a run of a sweep start at its patch, from what one run without a patch has recorded.

A run's index enters the program only through equations `eq(index, indices)`, which give the mask
of a patch. Until the first of them that holds its index, a run computes what the unpatched run
does. So the program is divided into *stages* that begin at those equations, and the values that
pass between stages are recorded once. A run skips the stages before its own, and takes their
results from that record. Which stage that is is data, so one compiled program serves every run.

A run may always start too early. So an equation that uses the index in any other way, or that has
an effect, simply begins a last stage, which no run skips.

The stages are numbered in the order that they run, with those of a `scan` once for each step.
"""

import functools
from collections.abc import Callable, Iterable, Sequence, Set
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Var

from .. import _jax
from .._interpreter import gathered, is_another_mesh
from .._jax import Jaxpr
from .._program import (
    Body,
    Cond,
    Environment,
    Scan,
    ScanSteps,
    bodies_of,
    higher_order,
    read_row,
    source_of,
    variables,
    zeros_of,
)
from .variation import size_of

# What these make of the weights is as large as the weights, so it is made again and not recorded.
_COPIES = frozenset(
    "broadcast_in_dim convert_element_type copy dynamic_slice gather iota reshape rev "  # noqa: SIM905
    "sharding_constraint slice split squeeze transpose unstack".split()
)
_INDEX_BYTES = 8  # A copy may also read an index, which is recorded.
_LONGEST_CHAIN = 8  # Of copies. Each stage may repeat one.
_NO_RUN = np.int32(-1)

# Notes that the runs with these indices start no later than a stage: `(starts, indices, stage)`.
_Note = Callable[[Any, Any, Any], Any]


class _StageValues(Environment):
    """The variables of one stage. It finds those of earlier stages, and makes copies on demand."""

    def __init__(self, earlier: Environment, copies: dict[Var, Any]) -> None:
        super().__init__()
        self._earlier, self._copies = earlier, copies

    def __missing__(self, var: Var) -> Any:
        if var not in self._copies:
            return self._earlier[var]
        self.run([self._copies[var]])
        return self[var]


class Stages:
    """A jaxpr, divided into stages. The first ends before any patch.

    Attributes:
        count: How many stages run.
        first, last: The numbers of the first and the last stage at which a run can start.
        size: The bytes of its record.
    """

    def __init__(self, jaxpr: Jaxpr, eqns: Sequence[Any], index: Set[Var], stride: int) -> None:
        """Divides `eqns`, which are those of `jaxpr`, at every `stride`th patch and loop step.

        With a `stride` of 0, every run starts at the first.
        """
        self._jaxpr, self._copies = jaxpr, dict[Var, Any]()
        self._stages: list[_Segment] = [_Segment([], index)]
        self._divide(eqns, index, stride)
        self._link()
        self._begins = np.cumsum([0, *(stage.count for stage in self._stages)]).tolist()
        entries = [i for i, stage in enumerate(self._stages) if stage.is_entry]
        self._first, self._last = entries[0], entries[-1]
        self.count = self._begins[-1]
        self.first = self._begins[self._first] + self._stages[self._first].first
        self.last = self._begins[self._last] + self._stages[self._last].last
        self.size = sum(stage.size + size_of(results) for stage, results in self._recorded())

    @classmethod
    def of(cls, jaxpr: Jaxpr, eqns: Sequence[Any], stride: int) -> "Stages":
        """Those of a whole program, whose last input is the index."""
        return cls(jaxpr, eqns, {_jax.parts(jaxpr)[0].invars[-1]}, stride)

    def _fixed(self) -> set[Var]:
        """The variables that a run has, wherever it starts."""
        jaxpr = _jax.parts(self._jaxpr)[0]
        return {*jaxpr.constvars, *jaxpr.invars}

    def _divide(self, eqns: Sequence[Any], index: Set[Var], stride: int) -> None:
        stages, patches = self._stages, 0
        chains = dict.fromkeys(self._fixed(), 0)
        for i, eqn in enumerate(eqns):
            if not _can_skip(eqn, index) or (not stride and _reads(eqn, index)):
                stages.append(_Rest(list(eqns[i:]), index))
                return
            if not _reads(eqn, index):
                lengths = (
                    chains.get(var, _LONGEST_CHAIN * (size_of([var]) > _INDEX_BYTES))
                    for var in variables(eqn.invars)
                )
                chain = 1 + max(lengths, default=0)
                if eqn.primitive.name in _COPIES and chain <= _LONGEST_CHAIN:
                    chains.update(dict.fromkeys(eqn.outvars, chain))
                    self._copies.update(dict.fromkeys(eqn.outvars, eqn))
                    continue
            elif isinstance(higher_order(eqn.primitive), Scan):
                stages += [_Loop(eqn, index, stride), _Segment([], index)]
                continue
            else:
                if patches % stride == 0 or not stages[-1].is_entry:
                    stages.append(_Segment([], index, is_entry=True))
                patches += 1
            stages[-1].eqns.append(eqn)
        if not any(stage.is_entry for stage in stages):  # The results do not depend on the site.
            stages.append(_Rest([], index))

    def _link(self) -> None:
        """Tells each stage which of its variables are needed later."""
        jaxpr = _jax.parts(self._jaxpr)[0]
        needed = set(self._sources(jaxpr.outvars))
        for stage in reversed(self._stages):
            stage.results += [v for eqn in stage.eqns for v in eqn.outvars if v in needed]
            stage.results = list(dict.fromkeys(stage.results))
            if stage is self._stages[0]:
                fixed = self._fixed()
                stage.results += [v for v in jaxpr.invars if v in needed and v not in fixed]
            needed.update(self._sources(var for eqn in stage.eqns for var in eqn.invars))

    def _sources(self, atoms: Iterable[Any]) -> Iterable[Var]:
        for var in variables(atoms):
            yield from self._sources(self._copies[var].invars) if var in self._copies else [var]

    def _recorded(self) -> list[tuple["_Segment", list[Var]]]:
        """The stages up to the last at which a run can start, with what is recorded of each."""
        *skipped, last = self._stages[: self._last + 1]
        loop = last.results if isinstance(last, _Loop) else []
        return [*((stage, stage.results) for stage in skipped), (last, loop)]

    def record(self, args: Sequence[Any], runs: int) -> tuple[list[Any], Any]:
        """Runs a whole program without a patch. Returns the record, and where each run starts."""

        def note(starts: Any, indices: Any, stage: Any) -> Any:
            return starts.at[gathered(indices).ravel()].min(stage)

        # A run whose patch is never met, or cannot reach a result, starts as late as any can.
        return self._record([*args, _NO_RUN], jnp.full(runs, self.last, np.int32), note)[1:]

    def _record(self, args: Sequence[Any], starts: Any, note: _Note) -> tuple[Any, list[Any], Any]:
        """Returns the variables up to any `_Rest`, the record, and the new `starts`."""
        values, inner = Environment.of(self._jaxpr, args), []
        for stage, begin in zip(self._stages, self._begins, strict=False):
            env = _StageValues(values, self._copies)
            own, starts = stage.record(env, starts, functools.partial(_shifted, note, begin))
            inner.append(own)
            if not isinstance(stage, _Rest):
                values.write(stage.results, env.read(stage.results))
        pairs = zip(self._recorded(), inner, strict=False)
        return values, [(values.read(results), own) for (_, results), own in pairs], starts

    def resume(self, args: Sequence[Any], record: list[Any], start: Any) -> list[Any]:
        """The results of a run that skips the stages before `start`."""
        values = Environment.of(self._jaxpr, args)
        for i, stage in enumerate(self._stages):
            recorded = record[i] if i <= self._last else None
            # A run that reaches the first stage at which any can start has started there.
            at = start - self._begins[i], i == self._first

            def run(stage: _Segment = stage, recorded: Any = recorded, at: Any = at) -> list[Any]:
                env = _StageValues(values, self._copies)
                stage.resume(env, recorded, *at)
                return env.read(stage.results)

            if i < self._first:
                results = record[i][0]
            elif i < self._last:
                results = lax.cond(start < self._begins[i + 1], run, lambda i=i: record[i][0])
            else:
                results = run()
            values.write(stage.results, results)
        return self._results(values)

    def _results(self, values: Environment) -> list[Any]:
        return _StageValues(values, self._copies).read(_jax.parts(self._jaxpr)[0].outvars)


class _StepStages(Stages):
    """Those of the body of a `scan`, whose carry a run has only if it did not skip to this step."""

    def __init__(self, body: Body, index: Set[Var], stride: int) -> None:
        self._carry = body.carry
        super().__init__(body.jaxpr, _jax.parts(body.jaxpr)[0].eqns, index, stride)

    def _fixed(self) -> set[Var]:
        return super()._fixed() - {_jax.parts(self._jaxpr)[0].invars[i] for i in self._carry}

    def step(self, args: Sequence[Any], starts: Any, note: _Note) -> tuple[list[Any], Any, Any]:
        values, record, starts = self._record(args, starts, note)
        return self._results(values), record, starts


class _Segment:
    """Equations that a run executes all of, or none of.

    Attributes:
        is_entry: Whether a run can start here.
        results: Its variables that later stages need.
    """

    count, first, last, size = 1, 0, 0, 0

    def __init__(self, eqns: list[Any], index: Set[Var], is_entry: bool = False) -> None:
        self.eqns, self._index, self.is_entry = eqns, index, is_entry
        self.results: list[Var] = []

    def record(self, env: Environment, starts: Any, note: _Note) -> tuple[Any, Any]:
        """Runs without a patch. Returns what it records of its insides, and the new `starts`."""
        return None, _run_noting(self.eqns, env, self._index, starts, note)

    def resume(self, env: Environment, recorded: Any, start: Any, starts_here: bool) -> None:
        env.run(self.eqns)


class _Rest(_Segment):
    """The end of a program, which every run executes."""

    def __init__(self, eqns: list[Any], index: Set[Var]) -> None:
        super().__init__(eqns, index, is_entry=True)

    def record(self, env: Environment, starts: Any, note: _Note) -> tuple[Any, Any]:
        return None, starts  # No run starts later than the last stage.


class _Loop(_Segment):
    """A `scan` with patches in it. A run may start in the middle of every `stride`th step."""

    def __init__(self, eqn: Any, index: Set[Var], stride: int) -> None:
        super().__init__([eqn], index, is_entry=True)
        self.results = list(eqn.outvars)
        self._eqn, self._length, self._stride = eqn, eqn.params["length"], stride
        [body] = bodies_of(eqn)
        self._step = _StepStages(body, _inside(eqn, body, index), stride)
        self._rows = -(-self._length // stride)
        self.count, self.first = self._length * self._step.count, self._step.first
        self.last = (self._rows - 1) * stride * self._step.count + self._step.last
        self.size = self._rows * self._step.size

    def record(self, env: Environment, starts: Any, note: _Note) -> tuple[Any, Any]:
        scan = ScanSteps(self._eqn.params, env.read(self._eqn.invars))

        def noting(step: Any, state: Any, note: _Note) -> tuple[Any, Any]:
            outs, row, starts = self._step.step(scan.inputs(state[0], step), state[1], note)
            return (scan.advance(state[0], step, outs), starts), row

        def recorded(state: Any, step: Any) -> tuple[Any, Any]:
            here = functools.partial(_shifted, note, step * self._step.count)

            def unrecorded(step: Any, state: Any) -> Any:
                return noting(step, state, lambda s, i, _: here(s, i, self._step.first))[0]

            state, row = noting(step, state, here)
            if self._stride > 1:
                end = jnp.minimum(step + self._stride, self._length)
                state = lax.fori_loop(step + 1, end, unrecorded, state)
            return state, row

        with source_of(self._eqn), self._eqn.ctx.manager:
            ys = [zeros_of(var.aval) for var in scan.parted(self._eqn.outvars)[1]]
            steps = jnp.arange(0, self._length, self._stride, np.int32)
            (results, starts), rows = lax.scan(recorded, ([*scan.init, *ys], starts), steps)
        env.write(self._eqn.outvars, results)
        return rows, starts

    def resume(self, env: Environment, recorded: Any, start: Any, starts_here: bool) -> None:
        scan, (unpatched, rows) = ScanSteps(self._eqn.params, env.read(self._eqn.invars)), recorded
        before = [*scan.init, *scan.parted(unpatched)[1]]

        def enter() -> tuple[Any, Any]:
            step, stage = divmod(start, self._step.count)
            row = jax.tree.map(lambda a: read_row(a, step // self._stride), rows)
            outs = self._step.resume(scan.inputs(before, step), row, stage)
            return step + 1, scan.advance(before, step, outs)

        with source_of(self._eqn), self._eqn.ctx.manager:
            if starts_here:
                done, state = enter()
            else:
                done, state = lax.cond(start >= 0, enter, lambda: (np.int32(0), before))
            env.write(self._eqn.outvars, scan.loop(state, done, np.int32(self._length)))


def _shifted(note: _Note, begin: Any, starts: Any, indices: Any, stage: Any) -> Any:
    return note(starts, indices, begin + stage)


def _run_noting(eqns: Sequence[Any], env: Any, index: Set[Var], starts: Any, note: _Note) -> Any:
    """Runs equations of one stage, and notes the runs that they patch."""

    def branch(eqn: Any, body: Body, starts: Any, *args: Any) -> tuple[list[Any], Any]:
        inner, jaxpr = Environment.of(body.jaxpr, args), _jax.parts(body.jaxpr)[0]
        starts = _run_noting(jaxpr.eqns, inner, _inside(eqn, body, index), starts, note)
        return inner.read(jaxpr.outvars), starts

    for eqn in eqns:
        if not _reads(eqn, index):
            env.run([eqn])
        elif bodies := bodies_of(eqn):
            chosen, *args = env.read(eqn.invars)
            branches = [functools.partial(branch, eqn, body) for body in bodies]
            with source_of(eqn), eqn.ctx.manager:
                outs, starts = lax.switch(chosen, branches, starts, *args)
            env.write(eqn.outvars, outs)
        else:
            starts = note(starts, env.read(eqn.invars)[1], 0)
            env.run([eqn])
    return starts


def _can_skip(eqn: Any, index: Set[Var], in_branch: bool = False) -> bool:
    """Whether a record can stand in for an equation, in each run that it does not patch."""
    avals = [var.aval for var in eqn.outvars]
    if eqn.effects or any(type(a) is not jax.core.ShapedArray for a in avals):
        return False
    if not _reads(eqn, index):
        return all(aval.dtype != jax.float0 for aval in avals)
    if any(is_another_mesh(aval.sharding.mesh) for aval in avals):  # As it is in `auto_axes`.
        return False
    if eqn.primitive is lax.eq_p:
        return not index & {*variables(eqn.invars[1:])}
    how, bodies = higher_order(eqn.primitive), bodies_of(eqn)
    if isinstance(how, Scan) and not in_branch and eqn.params["length"]:
        others = eqn.invars[bodies[0].carry.start :]
    elif isinstance(how, Cond) and not eqn.params.get("branches_platforms"):
        others, in_branch = eqn.invars[:1], True
    else:
        return False

    def can_skip(body: Body) -> bool:
        jaxpr, inner = _jax.parts(body.jaxpr)[0], _inside(eqn, body, index)
        is_returned = inner & {*variables(jaxpr.outvars)}
        return not is_returned and all(_can_skip(e, inner, in_branch) for e in jaxpr.eqns)

    return not index & {*variables(others)} and all(map(can_skip, bodies))


def _inside(eqn: Any, body: Body, index: Set[Var]) -> set[Var]:
    """The inputs of a body that are the index."""
    pairs = zip(_jax.parts(body.jaxpr)[0].invars, body.operands, strict=True)
    return {var for var, i in pairs if index & {*variables([eqn.invars[i]])}}


def _reads(eqn: Any, index: Set[Var]) -> bool:
    return not index.isdisjoint(variables(eqn.invars))
