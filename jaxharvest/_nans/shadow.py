"""Traces equations again, with a label beside each value.

This cannot be a handler of the interpreter, which leaves the values of unclaimed equations alone.
Here every value gains a label, which branches return and loops carry and scan beside it.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal, Primitive, primitives

from .. import _jax
from .._base import UnsupportedError, caller
from .._interpreter import (
    brought_here,
    explicit_mesh,
    gathered,
    on_mesh,
    reshard,
    retype,
    spec_of,
    where_lanes,
)
from .._jax import Jaxpr
from .._program import (
    Cond,
    Scan,
    ShardMap,
    While,
    bind,
    bodies_of,
    called_jaxpr,
    higher_order,
    inner_jaxprs,
)
from .._runtime import sow_effect
from .callbacks import Playback
from .clock import Clock, Reading
from .labels import Marked, NanSearch, filled, is_float, overall, touched, worst
from .report import Origin
from .spread import MOVERS, spread

_CALLBACKS = ("pure_callback", "io_callback", "debug_callback")
_REFS = ("new_ref", "empty_ref", "get", "swap", "addupdate", "freeze", "free_ref")


@dataclasses.dataclass(frozen=True)
class Labeller:
    """Traces equations with labels, at one place in the program.

    Attributes:
        failures: Where a callback that raises leaves its label and the clock, at run time.
        origin: The lines and scopes of the equations around this place.
        control: The label of the conditions that lead here.
        devices: The manual mesh axes around it. Every label varies over them.
        expanding: The primitives whose implementations it is in.
    """

    search: NanSearch
    clock: Clock
    failures: list[tuple[int, Reading]]
    playback: Playback
    origin: Origin = Origin()  # noqa: RUF009
    control: Any = None
    devices: frozenset[Hashable] = frozenset()
    expanding: tuple[Primitive, ...] = ()

    def walk(self, jaxpr: Jaxpr, args: Sequence[Marked]) -> list[Marked]:
        jaxpr, consts = _jax.parts(jaxpr)
        env = dict(zip(jaxpr.invars, args, strict=True))
        written = dict(zip(jaxpr.constvars, consts, strict=True))

        def read(atom: Any, user: Origin) -> Marked:
            if type(atom) is Literal:
                return self._constant(atom.val, user)
            if atom not in env:
                env[atom] = self._constant(written[atom], user)
            return env[atom]

        for eqn in jaxpr.eqns:
            here = dataclasses.replace(self, origin=Origin.of(eqn).within(self.origin))
            with eqn.ctx.manager:
                outs = here.equation(eqn, [read(atom, here.origin) for atom in eqn.invars])
            env.update(zip(eqn.outvars, outs, strict=True))
        return [read(atom, self.origin) for atom in jaxpr.outvars]

    def _constant(self, value: Any, user: Origin) -> Marked:
        is_bad = self.search.holds_bad(value)
        value = value if isinstance(value, jax.Array | jax.Ref) else jnp.asarray(value)
        if not is_bad:
            return Marked(value, None, True)
        time = self.clock.tick(user._replace(primitive="constant"))
        return Marked(value, self._typed(self.search.settled(value, None, time), value), True)

    def equation(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        name = eqn.primitive.name
        match higher_order(eqn.primitive):
            case Cond():
                return self._cond(eqn, ins)
            case Scan():
                return self._scan(eqn, ins)
            case While():
                return self._while(eqn, ins)
            case ShardMap():
                return self._shard_map(eqn, ins)
        if name == "debug_print" or (name == "debug_callback" and not self.search.failure):
            return []  # The first run has printed it.
        if name in _REFS:
            return self._ref(eqn, ins)
        if name in _CALLBACKS:
            return self._marked(eqn, ins, self._callback(eqn, ins))
        has_effects = _jax.outside_effects(eqn) - {sow_effect}
        has_code = inner_jaxprs(eqn) or eqn.primitive is _jax.hi_primitive_p
        if (has_code or not has_effects) and (body := self._body(eqn)) is not None:
            inner = dataclasses.replace(self, expanding=(*self.expanding, eqn.primitive))
            return inner.walk(body, ins)
        if has_effects and eqn.outvars:
            raise UnsupportedError(
                f"`first_nan` has to compute again what `{name}` gave at "
                f"{self.origin.source(caller())}, but that would repeat its effect. Call it before "
                "`first_nan`, or through `io_callback`, whose results are recorded."
            )
        if has_effects:
            return []
        return self._marked(eqn, ins, bind(eqn.primitive, eqn.params, [x.value for x in ins]))

    def _body(self, eqn: Any) -> Jaxpr | None:
        """A jaxpr that computes the equation: its body, or else its traced implementation."""
        if (body := called_jaxpr(eqn)) is not None:
            return body
        return None if eqn.primitive in self.expanding else _jax.implementation(eqn)

    def _marked(self, eqn: Any, ins: Sequence[Marked], outs: Sequence[Any]) -> list[Marked]:
        name, labels = eqn.primitive.name, spread(self.search, eqn, ins, outs)
        moves = name in MOVERS
        can_make = not moves and any(is_float(out) for out in outs if self.search.labels(out))
        time = self.clock.tick(self.origin._replace(primitive=name)) if can_make else None
        constant = (moves or name == "convert_element_type") and all(x.constant for x in ins)

        def marked(out: Any, label: Any) -> Marked:
            if not self.search.labels(out) or (label is None and not (can_make and is_float(out))):
                return Marked(out, None, constant)
            label = self._typed(label, out)
            if not moves:
                label = self._typed(self.search.settled(out, label, time), out)
            return Marked(out, label, constant)

        return list(map(marked, outs, labels))

    def _typed(self, label: Any, value: Any) -> Any:
        """A label of exactly the type that a loop can carry beside `value`, if that has labels."""
        if not self.search.labels(value):
            return None
        if label is not None and spec_of(label) != spec_of(value):
            label = gathered(label)
        if label is not None and jax.typeof(label).sharding.mesh != jax.typeof(value).sharding.mesh:
            with on_mesh(explicit_mesh([jax.typeof(value)], ())):
                label = retype(label)
        return _jax.vary(reshard(filled(label, value), spec_of(value)), self.devices)

    def _pairs(self, marked: Sequence[Marked], steering: Any = None) -> list[tuple[Any, Any]]:
        return [(x.value, self._typed(worst(x.label, steering), x.value)) for x in marked]

    def _steering(self, decision: Marked) -> Any:
        """The label that a condition gives to all that is computed under it."""
        return touched(overall(decision.label)) if self.search.failure else None

    def _inside(self, reading: Reading, *step: Any, control: Any = None) -> "Labeller":
        control = worst(brought_here(self.control), control)
        return dataclasses.replace(self, clock=self.clock.inside(reading, *step), control=control)

    def _scalar(self, x: Any) -> Any:
        return _jax.vary(jnp.asarray(x), self.devices)

    def _cond(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        (index, *args), branches = ins, eqn.params["branches"]
        if platforms := eqn.params.get("branches_platforms"):  # The others may not compile here.
            return self.walk(branches[_jax.own_platform(platforms)], args)
        steering = self._steering(index)

        def branch(jaxpr: Jaxpr, reading: Reading) -> Any:
            inner = self._inside(reading, control=steering)
            return inner._pairs(inner.walk(jaxpr, args), steering), inner.clock.read()

        runs = [functools.partial(branch, jaxpr) for jaxpr in branches]
        outs, self.clock.reading = lax.switch(index.value, runs, self.clock.read())
        return _as_marked(outs)

    def _scan(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        ((jaxpr, _, _, carry),) = bodies_of(eqn)
        length, reverse = eqn.params["length"], eqn.params["reverse"]

        def step(state: Any, xs: Any) -> Any:
            i, carried, reading = state
            inner = self._inside(reading, i)
            outs = inner._pairs(inner.walk(jaxpr, [*ins[: carry.start], *_as_marked(carried + xs)]))
            state = i + np.int32(-1 if reverse else 1), outs[: len(carry)], inner.clock.read()
            return state, outs[len(carry) :]

        first = np.int32((length - 1) * reverse)
        start = first, self._pairs(ins[carry.start : carry.stop]), self.clock.read()
        xs = [(x.value, x.label) for x in ins[carry.stop :]]
        (_, outs, self.clock.reading), ys = lax.scan(step, start, xs, length, reverse)
        return _as_marked(outs + ys)

    def _while(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        test, body = bodies_of(eqn)
        tested, stepped = ([ins[i] for i in b.operands[: b.carry.start]] for b in (test, body))

        def decide(i: Any, carried: Any, reading: Reading, steering: Any) -> Any:
            inner = self._inside(reading, i, control=steering)
            (goes_on,) = inner.walk(test.jaxpr, [*tested, *_as_marked(carried)])
            steering = self._scalar(worst(steering, self._steering(goes_on)))
            return goes_on.value, i, carried, inner.clock.read(), steering

        def step(state: Any) -> Any:
            goes_on, i, carried, reading, steering = state
            inner = self._inside(reading, i, control=steering)
            outs = inner._pairs(inner.walk(body.jaxpr, [*stepped, *_as_marked(carried)]))
            if goes_on.ndim:  # Under `vmap`, lanes that have finished keep their values.
                outs = jax.tree.map(functools.partial(where_lanes, goes_on), outs, carried)
            return decide(i + np.int32(1), outs, inner.clock.read(), steering)

        carried = self._pairs(ins[len(tested) + len(stepped) :])
        start = decide(np.int32(0), carried, self.clock.read(), np.uint32(0))
        _, _, outs, self.clock.reading, steering = lax.while_loop(lambda s: s[0].any(), step, start)
        return _as_marked(self._pairs(_as_marked(outs), steering))

    def _shard_map(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        params, mesh = eqn.params, eqn.params["mesh"]
        axes = tuple(name for name in mesh.axis_names if name in params["newly_manual_axes"])
        devices, count = self.devices | set(axes), math.prod(mesh.shape[name] for name in axes)

        def merged(x: Any, spec: Any = ()) -> Any:
            """The worst over the devices that a result does not tell apart."""
            shared = tuple(name for name in axes if name not in jax.tree.leaves(tuple(spec)))
            return lax.pmax(x, shared) if shared and x is not None else x

        def body(pairs: Any, around: Any) -> Any:
            (now, found), target, steps, control = around
            reading = Reading(now + self.clock.stride * lax.axis_index(axes), found)
            reading = jax.tree.map(lambda x: _jax.vary(x, devices), reading)
            clock = Clock(self.clock.origins, target, reading, steps, self.clock.stride * count)
            inner = dataclasses.replace(self, clock=clock, control=control, devices=devices)
            args = [x._replace(label=inner._typed(x.label, x.value)) for x in _as_marked(pairs)]
            outs = inner._pairs(inner.walk(params["jaxpr"], args))
            specs = zip(outs, params["out_specs"], strict=True)
            outs = [(x, merged(label, spec)) for (x, label), spec in specs]
            return outs, jax.tree.map(merged, clock.read())

        outs, self.clock.reading = jax.shard_map(
            body,
            mesh=mesh,
            in_specs=(list(params["in_specs"]), jax.P()),
            out_specs=(list(params["out_specs"]), jax.P()),
            axis_names=params["newly_manual_axes"],
            check_vma=params["check_vma"],
        )(self._pairs(ins), (self.clock.read(), self.clock.target, self.clock.steps, self.control))
        return _as_marked(outs)

    def _ref(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Marked]:
        """The label of a `Ref` is a second `Ref`, which gets the same reads and writes."""
        name, values = eqn.primitive.name, [x.value for x in ins]
        outs, labels = bind(eqn.primitive, eqn.params, values), ins[0].label if ins else None
        if name in ("new_ref", "empty_ref"):
            label = self._typed(labels, outs[0][...])
            return [Marked(outs[0], None if label is None else jax.new_ref(label))]
        if labels is None or name == "free_ref":
            return list(map(Marked, outs))
        if name == "addupdate":
            tree, index = eqn.params["tree"], values[2:]
            total, old = (primitives.get_p.bind(r, *index, tree=tree) for r in (values[0], labels))
            time = self.clock.tick(self.origin._replace(primitive=name))
            new = self.search.settled(total, worst(old, ins[1].label), time)
            primitives.swap_p.bind(labels, self._typed(new, total), *index, tree=tree)
            return []
        if name == "swap":
            values[1] = self._typed(ins[1].label, values[1])
        return list(map(Marked, outs, bind(eqn.primitive, eqn.params, [labels, *values[1:]])))

    def _callback(self, eqn: Any, ins: Sequence[Marked]) -> Sequence[Any]:
        """Plays a callback back. A program that raises has no results, so it notes its label."""
        playback, failures = self.playback, self.failures

        def callback(*args: Any) -> Any:
            return playback.answer(eqn, *args)

        if not self.search.failure:
            return bind(eqn.primitive, dict(eqn.params, callback=callback), [x.value for x in ins])

        def noting(label: Any, now: Any, found: Any, *args: Any) -> Any:
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(failures.append, (int(label), Reading(now, np.array(found))))
                result = callback(*args)
                on_failure.pop_all()
            return result

        label = worst(np.uint32(0), brought_here(self.control), overall(*(x.label for x in ins)))
        args = [label, *self.clock.read(), *(x.value for x in ins)]
        return bind(eqn.primitive, dict(eqn.params, callback=noting), args)


def _as_marked(pairs: Sequence[tuple[Any, Any]]) -> list[Marked]:
    return [Marked(*pair) for pair in pairs]
