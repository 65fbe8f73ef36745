"""Splits a program in two after an equation, which may be in the middle of a step of a loop.

Running the second half on the results of the first does what the program does, and each equation,
with its effects, runs in exactly one of them. Each body on the way to the equation is split first,
and the equation that holds it is then rebuilt around each half.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import partial_eval as pe

from .. import _jax
from .._base import UnsupportedError, caller
from .._jax import Jaxpr
from .addresses import BodyAddress, EquationAddress
from .evaluation import Environment, bind, source_of
from .flow import DataFlow
from .registry import Cond, Vmap, While, bodies_of, higher_order
from .steps import is_ref, locate, replicated, zero_results
from .view import body_at


class Halves(NamedTuple):
    """Two closed jaxprs, which meet at the results of an equation: the *values*.

    Attributes:
        before: From the program's inputs to the values, whether the program reached them, and the
            residuals. The values and that flag have the axes of any maps in front. If a `while`
            ends too soon or a `cond` takes another branch, they are zeros, which `after` ignores.
        after: From new values, the residuals and some of the program's inputs to its results.
        inputs: The indices of those inputs. They are no residuals, so that weights are not copied.
        values: How many there are.
        is_sure: Whether the program always reaches them.
        shared: For each map, whether the rest needs one value for all lanes. It reads the first.
    """

    before: Jaxpr
    after: Jaxpr
    inputs: Sequence[int]
    values: int
    is_sure: bool
    shared: tuple[bool, ...]


# From a loop and the two parts of a step, whether a part's effects stack unlike a whole step's.
IsRagged = Callable[[Any, Jaxpr, Jaxpr], bool]

# The pieces of a scan that was split have one of these on their name stacks.
SPLIT, RAGGED = "split", "ragged_split"


def split(jaxpr: Jaxpr, addresses: Sequence[EquationAddress], is_ragged: IsRagged) -> Halves:
    """Splits a jaxpr just after an equation.

    Several addresses are alternatives: they part only at a `cond`, and have values of one type.
    """
    halves = _halves(jaxpr, _Target(addresses, is_ragged))
    before, after, count = halves.before, halves.after, halves.values
    after_open, consts = _jax.hoist_consts(after)
    always = [0 <= i - len(consts) < count for i in range(len(after_open.invars))]
    pruned, used = pe.dce_jaxpr(after_open, [True] * len(after.out_avals), instantiate=always)
    consts, used = list(itertools.compress(consts, used)), used[len(consts) :]
    avals, end = list(itertools.compress(after.in_avals, used)), len(before.out_avals) - 1
    return halves._replace(
        before=_jax.prune(before, [True, *used[:end]]),
        after=_jax.trace(functools.partial(_jax.evaluate, pruned, *consts), avals, jaxpr),
        inputs=tuple(itertools.compress(halves.inputs, used[end:])),
    )


class _Target(NamedTuple):
    """What `split` was given, with paths that start at the jaxpr in hand."""

    addresses: Sequence[EquationAddress]
    is_ragged: IsRagged

    @property
    def body(self) -> BodyAddress:
        return self.addresses[0].path[0]

    def inside(self, body: int) -> "_Target":
        """The target within one body of the first equation on its paths."""
        own = (address for address in self.addresses if address.path[0].body == body)
        return self._replace(addresses=[a._replace(path=a.path[1:]) for a in own])


def _halves(jaxpr: Jaxpr, target: _Target) -> Halves:
    """The halves, before what the second does not need has been dropped."""
    inner, _ = _jax.parts(jaxpr)
    path, at = target.addresses[0]
    eqn = inner.eqns[at := path[0].eqn if path else at]
    rule = _RULES.get(type(higher_order(eqn.primitive)), _InStep) if path else _After
    cut, flow, head = rule(inner, at, target), DataFlow.of(jaxpr), inner.eqns[:at]
    live = [v for e in head for v in e.outvars if flow.is_used_from(v, at + (not path))]
    if any(map(is_ref, live)):
        raise UnsupportedError(
            "The program cannot be cut while a `Ref` that it made is in use, since the rest may "
            f"run several times. Choose a value outside that code. (Called at {caller()}.)"
        )
    trees: list[Any] = []

    def before(*args: Any) -> list[Any]:
        env = Environment.of(jaxpr, args)
        env.run(head)
        with source_of(eqn), eqn.ctx.manager:
            values, reached, own = cut.pause(env.read(eqn.invars))
        residuals, tree = jax.tree.flatten((env.read(live), own))
        trees.append(tree)
        return [*values, reached, *residuals]

    def after(*args: Any) -> list[Any]:
        end = cut.count + trees[0].num_leaves
        env = Environment.of(jaxpr, args[end:])
        kept, own = jax.tree.unflatten(trees[0], args[cut.count : end])
        env.write(live, kept)
        with source_of(eqn), eqn.ctx.manager:
            operands = env.read(eqn.invars if path else [])
            env.write(eqn.outvars, cut.resume(operands, args[: cut.count], own))
        env.run(inner.eqns[at + 1 :])
        return env.read(inner.outvars)

    in_avals = [var.aval for var in inner.invars]
    first = _jax.trace(before, in_avals, jaxpr)
    passed = [*first.out_avals[: cut.count], *first.out_avals[cut.count + 1 :]]
    second = _jax.trace(after, [*passed, *in_avals], jaxpr)
    return Halves(first, second, range(len(in_avals)), cut.count, cut.is_sure, cut.shared)


class _After:
    """A cut just after the equation `at` of an open jaxpr. Subclasses cut inside it."""

    def __init__(self, jaxpr: Jaxpr, at: int, target: _Target) -> None:
        self.eqn = jaxpr.eqns[at]
        self.count, self.is_sure = len(self.eqn.outvars), True
        self.shared: tuple[bool, ...] = ()

    def pause(self, operands: list[Any]) -> tuple[Sequence[Any], Any, Any]:
        """The values, whether they were reached, and a pytree of what `resume` needs."""
        return bind(self.eqn.primitive, self.eqn.params, operands), replicated(np.True_), None

    def resume(self, operands: list[Any], values: Sequence[Any], own: Any) -> Sequence[Any]:
        """The results of the equation."""
        return values

    def _split_body(self, target: _Target, body: int) -> Halves:
        halves = _halves(bodies_of(self.eqn)[body].jaxpr, target.inside(body))
        self.count, self.is_sure, self.shared = halves.values, halves.is_sure, halves.shared
        return halves

    def _parted(self, outs: Sequence[Any]) -> tuple[Sequence[Any], Any, Sequence[Any]]:
        return outs[: self.count], outs[self.count], outs[self.count + 1 :]


class _InStep(_After):
    """A cut in a call, or in one step of a loop."""

    def __init__(self, jaxpr: Jaxpr, at: int, target: _Target) -> None:
        super().__init__(jaxpr, at, target)
        self._stepper, self._number = locate(jaxpr, target.body)
        halves = self._split_body(target, target.body.body)
        self._before, self._after = halves.before, halves.after
        self._marked: Callable[[], Any] = contextlib.nullcontext
        if not (body := body_at(jaxpr, target.body)).repeats:
            return
        parts = halves.before, halves.after
        is_ragged = body.kind == "step" and target.is_ragged(self.eqn, *parts)
        if isinstance(how := higher_order(self.eqn.primitive), While):
            self.is_sure = False
            if is_ragged:
                test = bodies_of(self.eqn)[0].jaxpr
                self.eqn = how.with_bodies(self.eqn, [test, _as_branch(body.jaxpr)])
                parts = _as_branch(halves.before), _as_branch(halves.after)
        else:
            self._marked = functools.partial(_jax.marked, RAGGED if is_ragged else SPLIT)
        self._before, self._after = map(_as_step, parts)

    def pause(self, operands: list[Any]) -> tuple[Sequence[Any], Any, Any]:
        stepper = self._stepper(self.eqn, operands)
        body, consts = _jax.closure_convert(self._before)
        with self._marked():
            state = stepper.skip(stepper.start(), 0, self._number)
            outs = stepper.call(state, body, [*consts, *stepper.inputs(state, self._number)])
        values, reached, residuals = self._parted(outs)
        return values, reached, (state, residuals)

    def resume(self, operands: list[Any], values: Sequence[Any], own: Any) -> Sequence[Any]:
        stepper, (state, residuals) = self._stepper(self.eqn, operands), own
        body, consts = _jax.closure_convert(self._after)
        args = [*consts, *values, *residuals, *stepper.inputs(state, self._number)]
        with self._marked():
            return stepper.finish(state, self._number, body, args)


def _as_step(part: Jaxpr) -> Jaxpr:
    """Part of a step, as a loop of one step. Its effects then nest as deep as the other steps'."""

    def once(*args: Any) -> list[Any]:
        _, rows = lax.scan(lambda *_: (None, _jax.evaluate(part, *args)), None, length=1)
        return [lax.squeeze(row, [0]) for row in rows]

    return _jax.trace(once, part.in_avals, part) if part.effects else part


def _as_branch(part: Jaxpr) -> Jaxpr:
    """The same in a branch that is always taken, so that no pass expects a number of effects."""

    def always(*args: Any) -> list[Any]:
        return lax.cond(True, lambda: _jax.evaluate(part, *args), lambda: zero_results(part))

    return _jax.trace(always, part.in_avals, part) if part.effects else part


class _InBranches(_After):
    """A cut in some branches of a `cond`. Any other branch runs whole, in the second half."""

    def __init__(self, jaxpr: Jaxpr, at: int, target: _Target) -> None:
        super().__init__(jaxpr, at, target)
        self._branches = [body.jaxpr for body in bodies_of(self.eqn)]
        taken = sorted({address.path[0].body for address in target.addresses})
        self._halves = {i: self._split_body(target, i) for i in taken}
        cut = self._halves.values()
        self.is_sure = len(cut) == len(self._branches) and all(h.is_sure for h in cut)
        self.shared = tuple(map(any, zip(*(h.shared for h in cut), strict=True)))

    def pause(self, operands: list[Any]) -> tuple[Sequence[Any], Any, Any]:
        def branch(taken: int) -> Any:
            parts = {
                i: self._parted(
                    _jax.evaluate(halves.before, *operands[1:])
                    if i == taken
                    else zero_results(halves.before)
                )
                for i, halves in self._halves.items()
            }
            values, reached, _ = parts.get(taken, next(iter(parts.values())))
            return values, reached, {i: residuals for i, (_, _, residuals) in parts.items()}

        return self._switch(operands[0], branch)

    def resume(self, operands: list[Any], values: Sequence[Any], own: Any) -> Sequence[Any]:
        def branch(i: int) -> list[Any]:
            if i not in self._halves:
                return _jax.evaluate(self._branches[i], *operands[1:])
            return _jax.evaluate(self._halves[i].after, *values, *own[i], *operands[1:])

        return self._switch(operands[0], branch)

    def _switch(self, index: Any, branch: Any) -> Any:
        return lax.switch(index, [functools.partial(branch, i) for i in range(len(self._branches))])


class _InLanes(_After):
    """A cut in the body of a deferred `vmap`. Both halves stay deferred."""

    def __init__(self, jaxpr: Jaxpr, at: int, target: _Target) -> None:
        super().__init__(jaxpr, at, target)
        self._lane, self._in_axes = self.eqn.params["lane"], self.eqn.params["in_axes"]
        with _jax.inside_map(self._lane):
            self._body = self._split_body(target, 0)
        self._axes = self._out_axes(self._body.before, self._in_axes)
        self._residual_axes = self._parted(self._axes)[2]
        axes = [*[0] * self.count, *self._residual_axes, *self._in_axes]
        outs = zip(self.eqn.params["out_axes"], self._out_axes(self._body.after, axes), strict=True)
        # JAX has batched what follows for results that are the same on every lane.
        self.shared = (any(old is None and new is not None for old, new in outs), *self.shared)

    def pause(self, operands: list[Any]) -> tuple[Sequence[Any], Any, Any]:
        outs = list(self._map(self._body.before, operands, self._in_axes, self._axes))
        for i, axis in enumerate(self._axes[: self.count + 1]):
            x = outs[i]
            outs[i] = (
                lax.broadcast(x, [self._lane.size]) if axis is None else jnp.moveaxis(x, axis, 0)
            )
        return self._parted(outs)

    def resume(self, operands: list[Any], values: Sequence[Any], own: Any) -> Sequence[Any]:
        if self.shared[0]:
            values = [lax.index_in_dim(x, 0, keepdims=False) for x in values]
        axes = [*[None if self.shared[0] else 0] * self.count, *self._residual_axes, *self._in_axes]
        args = [*values, *own, *operands]
        return self._map(self._body.after, args, axes, self.eqn.params["out_axes"])

    def _out_axes(self, jaxpr: Jaxpr, in_axes: Sequence[Any]) -> Sequence[Any]:
        return _jax.batch_jaxpr(jaxpr, self._lane, in_axes)[1]

    def _map(self, jaxpr: Jaxpr, args: list[Any], in_axes: Any, out_axes: Any) -> Sequence[Any]:
        body, consts = _jax.closure_convert(jaxpr)
        axes = dict(in_axes=(*[None] * len(consts), *in_axes), out_axes=tuple(out_axes))
        return bind(self.eqn.primitive, dict(self.eqn.params, jaxpr=body, **axes), [*consts, *args])


_RULES: dict[type, Any] = {Cond: _InBranches, Vmap: _InLanes}
