"""The handler that carries variables and key counters through a program, each in a cell."""

import dataclasses
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any, Literal, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive

from .. import _jax
from .._base import StateError
from .._interpreter import (
    Claim,
    Context,
    Failure,
    Frame,
    Handler,
    Key,
    Lane,
    Operands,
    Policy,
    SharedCells,
    Tally,
    as_jax_array,
    catch,
    claim_failure,
    is_inexact,
    on_any_device,
    survey_equation,
    survey_jaxpr,
    walk,
)
from .._jax import Aval, Jaxpr, Params
from .._runtime import OURS, VARIABLES, Replay, conform, gate, sow_effect
from .keys import counter, folded, following, most_draws, nth
from .operations import StateOp, state_p


class Stream(NamedTuple):
    """The channel key of a stream: its cell is a counter, and its constant is the root key."""

    name: str
    kind: str


@dataclasses.dataclass(frozen=True)
class Reached:
    """The channel key of a flag: whether the program has come to a call that sets a variable.

    It is apart from the variable's cell, so a loop that only reads weights need not carry them.
    """

    path: str


class Variable(NamedTuple):
    """A variable's cell, whose channel key is its path.

    Attributes:
        made: Whether it has a value yet. None where that is certain.
        initial: Its first value, while that may still change.
    """

    leaves: list[Any]
    made: Any = None
    initial: list[Any] | None = None

    @classmethod
    def unmade(cls, avals: Sequence[Aval]) -> "Variable":
        zeros = [jnp.zeros_like(_jax.type_inside(aval)) for aval in avals]
        return cls(zeros, np.False_, zeros)


def _refuse_lanes(tally: Tally) -> NoReturn:
    write = next(use.info for use in tally.uses if use.writes)
    raise _varies(write, "the lanes of a `vmap`")


def _on_devices(frame: Frame, claim: Claim, operands: Operands) -> bool:
    if not isinstance(claim.key, str | Stream):  # It has no cell that devices could disagree on.
        return False
    operation, apart = claim.info, operands.apart
    if operation.kind in ("assign", "create") and (apart or any(operands.varying)):
        raise _varies(operation, "the devices of a `shard_map`")
    if operation.kind == "shared key" and apart:
        raise StateError(
            f"{operation} is broadcast, but on a path that only some devices take. Draw it "
            "before the `cond` or the `while_loop`."
        )
    return operation.kind == "key"


@dataclasses.dataclass(frozen=True)
class Threader(Handler):
    """Handles the equations of `state`.

    Attributes:
        only: The kind to handle, for code that threads it apart from `pure`. None means all.
        scope: What the `nest`s around that code will put in front of its names.
        catches: Whether it gathers the failures of plants, which `pure` shows in its variables.
    """

    only: Literal["variables", "keys", None] = None
    scope: tuple[str, ...] = ()
    catches: bool = False

    policy = Policy(
        stateless=False,
        sieve=OURS,
        in_replay=Replay(),
        alters=lambda const: True,
        advice_on_rules="Make that call outside the function, and pass its result as an argument.",
        shared_cells=SharedCells(
            _on_devices, _refuse_lanes, lambda k: isinstance(k, Stream | Reached)
        ),
    )

    def path(self, operation: StateOp) -> str:
        return "/".join([*(() if operation.absolute else self.scope), operation.name.path])

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is not state_p:
            return claim_failure(VARIABLES, primitive, params, avals) if self.catches else None
        operation = params["operation"]
        key: Key
        if operation.is_key:
            key, kind = Stream(operation.name.name, operation.kind), "keys"
        elif operation.kind in ("reach", "reached"):
            key, kind = Reached(self.path(operation)), "others"
        elif operation.kind == "listed":
            key, kind = operation, "variables"
        elif operation.assumed is None:
            key, kind = self.path(operation), "variables"
        else:
            key, kind = operation, "others"
        writes = operation.kind not in ("read", "made", "initial", "reached")
        return Claim(key, operation, writes=writes) if self.only in (None, kind) else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        key, operation = claim.key, claim.info
        if type(key) is Failure:
            return catch(frame, key, params, args[0])
        if operation.assumed is not None:
            return [conform(frame.consts[key], aval) for aval in operation.avals]
        if operation.is_key:
            count = frame.cells[key]
            frame.cells[key] = following(count)
            indices = frame.indices if operation.kind == "key" else ()
            return [conform(_draw(frame.consts[key], count, indices), *operation.avals)]
        cell = frame.cells[key] if key in frame.cells else frame.consts[key]
        if isinstance(key, Reached):
            if operation.kind == "reach":
                frame.cells[key] = np.True_
            axes = [lane.name for lane in frame.context.lanes if lane.kind == "device"]
            return [on_any_device(cell, axes) for _ in operation.results]
        if operation.kind == "read":
            return list(map(conform, cell.leaves, operation.avals))
        if operation.kind == "made":
            return [np.True_ if cell.made is None else cell.made]
        if operation.kind == "initial":
            return _in_place_of(cell, operation, args) if self.only else args
        frame.cells[key] = self._written(cell, operation, args)
        return []

    def _written(self, old: Variable, operation: StateOp, args: list[Any]) -> Variable:
        when, leaves = (np.True_, args) if operation.kind == "assign" else (args[0], args[1:])
        new = [fitted(x, y, operation) for x, y in zip(leaves, old.leaves, strict=True)]
        if operation.kind == "assign" and (old.made is None or not operation.makes):
            return old._replace(leaves=new)
        if operation.overrides and self.only:
            operation(when, *new)  # `pure` needs the first value too.
            return old._replace(leaves=new)
        if operation.overrides:
            return old._replace(leaves=new, initial=old.initial and new)
        if old.made is None:
            return old

        def if_first(xs: list[Any], ys: Any) -> list[Any]:
            return [jnp.where(when & ~old.made, x, y) for x, y in zip(xs, ys, strict=True)]

        initial = if_first(new, old.initial)
        if operation.kind == "create":
            new = if_first(new, old.leaves)
        is_sure = not isinstance(when, jax.core.Tracer) and when and not self.only
        return Variable(new, np.True_ if is_sure else old.made | when, initial)


def fitted(value: Any, like: Any, operation: StateOp) -> Any:
    """A leaf that is written, with the type of the one that it replaces."""
    value = as_jax_array(value)
    if not _jax.varying(value) <= _jax.varying(like):
        raise _varies(operation, "the devices of a `shard_map`")
    value = value if value.dtype == like.dtype else value.astype(like.dtype)
    return conform(value, jax.typeof(like))


def _in_place_of(old: Variable, operation: StateOp, args: list[Any]) -> list[Any]:
    """An initial value, which for `value_and_grad` has the tangent of its stand-in and not its own.

    The equation is passed on for any `value_and_grad` further out. Other derivatives there see the
    value's own tangent: the rule is used up here, since this one moves `old.initial`.
    """
    new = [fitted(x, y, operation) for x, y in zip(operation(*args), old.leaves, strict=True)]
    each = zip(new, old.leaves, old.initial or (), strict=True)
    return [_as_input(x, y, moved) if is_inexact(x) else x for x, y, moved in each]


_as_input = jax.custom_jvp(lambda new, old, moved: new)
_as_input.defjvp(lambda primals, tangents: (primals[0], tangents[1]), symbolic_zeros=True)


def first_change(eqns: Iterable[Any], kinds: Container[str]) -> StateOp | None:
    """The first operation of these kinds, for passes that repeat or reorder equations to refuse."""
    for eqn in eqns if gate.value.state else ():
        if sow_effect in eqn.effects:
            avals = [v.aval for v in eqn.invars]
            for tally in survey_equation(Threader(), eqn.primitive, eqn.params, avals).values():
                for use in tally.uses:
                    if use.info.kind in kinds:
                        return use.info
    return None


def with_own_keys(jaxpr: Jaxpr, root: Callable[[Stream, StateOp], Any]) -> list[Any]:
    """Runs an initialiser, whose draws count from zero and are the same in every lane."""
    frame = Frame(Context(Threader("keys")))
    for stream, tally in survey_jaxpr(jaxpr, frame.handler).items():
        if isinstance(stream, Stream):
            frame.consts[stream] = root(stream, tally.uses[0].info)
            frame.cells[stream] = counter(most_draws(tally.extent))
    return walk(frame, jaxpr, [])


def within_devices(f: Callable[[], list[Any]], lanes: Sequence[Lane]) -> list[Any]:
    """Runs code that is typed for a `shard_map`, but computes the same on every device."""
    devices = [lane for lane in lanes if lane.kind == "device"]
    if not any(lane.check_vma or lane.sharded_on for lane in devices):
        return f()
    names = tuple(lane.name for lane in devices)

    def shared(x: Any) -> Any:
        axes = tuple(name for name in names if name in _jax.varying(x))
        return lax.all_gather(x, axes, to="invarying")[0] if axes else x

    mapped = jax.shard_map(
        lambda: [shared(as_jax_array(x)) for x in f()],
        mesh=devices[0].mesh,
        in_specs=(),
        out_specs=jax.P(),
        axis_names=set(names),
        check_vma=devices[-1].check_vma,
    )
    return jax.jit(mapped)()


def _draw(root: Any, count: Any, indices: Sequence[Any]) -> Any:
    varying = _jax.varying_axes(jax.tree.leaves((root, count, indices)))
    root, count, indices = jax.tree.map(lambda x: _jax.vary(x, varying), (root, count, indices))
    return folded(nth(root, count), indices)


def _varies(operation: StateOp, over: str) -> StateError:
    return StateError(
        f"{operation} gets a value that varies over {over}, or is set on a path that only some "
        "take. A variable has one value. Reduce it first, as `jax.lax.pmean` does, or return it "
        "from the map and assign it outside."
    )
