"""Finds the slices whose patch takes the metric across a jump, such as that of a JumpReLU.

A gradient holds no trace of a jump, and only a run can tell on which side of it a patch lands. So
the choices that jump are sown, and an exact sweep compares them with those of the unpatched run.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ... import _jax
from ..._effects import handle
from ..._harvest import Buffer, call_and_reap
from ..._interpreter import gathered, is_inexact, stage
from ..._inverse import epsilon
from ..._program import EquationAddress, Gap, Insertion, bodies_of, insert, variables
from ..._runtime import Name, Sown, sow_p
from ..experiment import INDEX, Experiment
from ..patch import MASKED
from ..runs import Compiler, for_each_index
from ..schedule import SweepRequest
from .continuity import jumps_among
from .paths import SitePaths

_TAG = "the checks of a sweep"
_NONE = np.int32(-1)  # The index of no slice.


def crossings(
    experiment: Experiment, compiler: Compiler, request: SweepRequest, progress: bool | None
) -> Any:
    """For each slice, whether its patch crosses a jump. None if the metric has none."""
    jaxpr, jumps = _jumps(experiment)
    if not jumps:
        return None
    run = watching(jaxpr, dict.fromkeys(jumps, lambda eqn: [*eqn.outvars, *variables(eqn.invars)]))

    def choices(index: Any) -> list[Any]:
        return run(index)[1]

    before = compiler.evaluate(lambda: [(x, list(map(_noise, x[1:]))) for x in choices(_NONE)])

    def crosses(index: Any) -> Any:
        pairs = zip(before, choices(index), strict=True)
        return jnp.stack([_has_changed(old, noises, new) for (old, noises), new in pairs]).any()

    return for_each_index(compiler, stage(crosses, (), INDEX), request, progress)


def first_jump(experiment: Experiment) -> Any:
    """The equation of a choice that a patch reaches and that jumps, or None."""
    jaxpr, jumps = _jumps(experiment)
    return next((_equation(jaxpr, at)[0] for at in jumps), None)


def _jumps(experiment: Experiment) -> tuple[Any, Any]:
    jaxpr = _jax.trace(lambda i: jax.tree.leaves(experiment.held().run_at(i)), [INDEX])
    if (paths := SitePaths(jaxpr)).has_remainder:
        spelled_out = handle(functools.partial(_jax.evaluate, jaxpr), {lax.rem_p: _by_rounding})
        jaxpr = _jax.trace(lambda i: spelled_out((), i)[0], [INDEX])
        paths = SitePaths(jaxpr)
    return jaxpr, jumps_among(jaxpr, paths.thresholds)


def _by_rounding(state: Any, x: Any, y: Any) -> tuple[Any, Any]:
    """A remainder, with the rounding that makes it jump as an equation of its own."""
    return (x - y * jnp.trunc(x / y) if is_inexact(x) else lax.rem(x, y)), state


def watching(
    jaxpr: Any, watched: Mapping[EquationAddress, Callable[[Any], list[Any]]]
) -> Callable[..., tuple[Any, list[Any]]]:
    """Runs a jaxpr, and also returns the variables that each function picks from its equation."""
    edits, capacity = [], {}
    for i, (at, picked) in enumerate(watched.items()):
        eqn, repeats = _equation(jaxpr, at)
        gap = Gap.over(at.eqn + 1, [[var] for var in picked(eqn)])
        edits.append(Insertion(at.path, gap, _OutcomeSow(str(i))))
        capacity[str(i)] = max(repeats, 1)
    if not edits:
        return lambda *args: (_jax.evaluate(jaxpr, *args), [])
    sowing = functools.partial(_jax.evaluate, insert(jaxpr, edits))

    def run(*args: Any) -> tuple[Any, list[Any]]:
        outs, reaps = call_and_reap(sowing, tag=_TAG, capacity=capacity)(*args)
        values = [x.values if isinstance(x, Buffer) else x for x in map(reaps.get, capacity)]
        return outs, lax.stop_gradient(values)

    return run


def _equation(jaxpr: Any, at: EquationAddress) -> tuple[Any, int]:
    """The equation at an address, and how often it runs at most."""
    repeats = []
    for address in at.path:
        eqn = _jax.parts(jaxpr)[0].eqns[address.eqn]
        jaxpr = bodies_of(eqn)[address.body].jaxpr
        repeats.append(eqn.params.get("length", 1))
    return _jax.parts(jaxpr)[0].eqns[at.eqn], math.prod(repeats)


@dataclasses.dataclass(frozen=True)
class _OutcomeSow:
    name: str

    def __call__(self, beside: Any, atoms: list[Any]) -> Any:
        tree = jax.tree.structure([0] * len(atoms))
        sown = Sown(Name((), self.name), _TAG, "append", tree, "`sweep`", absolute=True)
        return _jax.new_eqn(beside, sow_p, atoms, [], sown=sown)


def _noise(x: Any) -> Any:
    """By how much two programs that compute this array may differ from rounding alone."""
    eps = max(epsilon(x.dtype), 16 * epsilon(np.float32))
    sizes = abs(gathered(x))
    return eps * jnp.where(sizes < MASKED, sizes, 0).mean()


def _has_changed(old: list[Any], noises: list[Any], new: list[Any]) -> Any:
    """Whether a choice, which comes before its operands, differs by more than their rounding."""
    has_moved: Any = False
    for a, b, noise in zip(old[1:], new[1:], noises, strict=True):
        moved = abs(a - b) > noise
        has_moved |= jnp.expand_dims(moved, range(moved.ndim, old[0].ndim))
    return ((old[0] != new[0]) & has_moved).any()
