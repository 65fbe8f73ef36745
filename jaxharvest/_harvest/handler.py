"""The handler of a harvest, which runs a site's plan at each execution."""

import dataclasses
import functools
import operator
from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from .. import _jax
from .._base import UnsupportedError, pytree
from .._interpreter import (
    Claim,
    Failure,
    Frame,
    Handler,
    Lane,
    Need,
    Policy,
    Settings,
    as_index,
    as_jax_array,
    catch,
    claim_failure,
    explicit_mesh,
    nan_unless,
    on_mesh,
    partial_vjp,
    silently,
    staged_in,
    survey_jaxpr,
    tied,
)
from .._jax import Aval, Params
from .._runtime import (
    OURS,
    TICKET_SIZE,
    UNHARVESTED,
    Execution,
    Name,
    Remove,
    Replay,
    Rounding,
    Sown,
    Value,
    blame,
    conform,
    echo_p,
    is_first_pullback,
    sow_p,
    ticket_aval,
)
from .indices.address import Address
from .indices.ranges import row_ranges
from .misses import note
from .planting.arrays import copied
from .planting.chains import touches
from .planting.plants import Fitted, FunctionPlant, GradHook
from .planting.rounding import rounds
from .probe import probe
from .stores import RowFilter, WindowStore


class Echoes(NamedTuple):
    """The key of a site's echoes, which have no layout of their own."""

    of: Name


class Signature(NamedTuple):
    """The type of an execution, by which it finds its action. `depth` is None without a cursor."""

    tree: Any
    avals: tuple[Aval, ...]
    lanes: tuple[Lane, ...]
    depth: int | None
    differentiated: bool
    settings: Settings

    @classmethod
    def of(cls, execution: Execution, lanes: tuple[Lane, ...], depth: int | None) -> "Signature":
        sown = execution.sown
        return cls(sown.tree, execution.avals, lanes, depth, sown.differentiated, sown.settings)


@pytree
class Action:
    """What to do at executions of one type.

    Attributes:
        plant: The edit, unless there is none or the frame feeds the value.
        reads: For each leading axis, whether the plant depends on it. Empty if on none.
    """

    plant: Fitted | None = None
    view: RowFilter | None = None
    reads: tuple[bool, ...] = jax.tree.static(default=())


@pytree
class SitePlan:
    """What to do at a site: its constant in the frame. A site with nothing to do has none.

    Attributes:
        store: Writes views to the cell. Without one they go to the log.
        watched: The indices whose misses the cell notes.
        in_range: Whether the plant's traced parts fit, if it has any. Otherwise the site is NaN.
        planted: Whether the site has a plant, and `replaced` whether that is a value.
        probed: Whether its gradient is wanted.
        only_passes: Whether it is only for an outer harvest, and `in_range` is about other sites.
        copies: Whether the program gets a copy of the plant. Outside `jit` it may donate the
            array, which deletes it for whoever else holds it.
        ties: For an outer harvest, a flag, and the floats whose gradient is NaN unless it is set.
    """

    actions: Mapping[Signature, Action] = dataclasses.field(default_factory=OrderedDict)
    store: Any = None
    watched: Sequence[Address] = ()
    in_range: Any = None
    planted: bool = jax.tree.static(default=False)
    replaced: bool = jax.tree.static(default=False)
    probed: bool = jax.tree.static(default=False)
    copies: bool = jax.tree.static(default=False)
    only_passes: bool = jax.tree.static(default=False)
    ties: Any = None


class Cell(NamedTuple):
    """What a site carries through loops: its store, its probe's token, and which steps have run."""

    kept: Any = None
    token: Any = None
    ran: Any = None


@dataclasses.dataclass(frozen=True)
class Harvester(Handler):
    """Handles the sites of a tag, then `passes` them on to an outer harvest or consumes them.

    If it `catches`, the failures of the tag's views become checks of the harvest.
    """

    tag: Hashable
    exclusive: bool
    passes: bool
    catches: bool = False

    @functools.cached_property
    def policy(self) -> Policy:  # type: ignore[override]
        removes = self.exclusive or not self.passes
        return Policy(
            stateless=False,
            sieve=OURS,
            in_rules=Remove(self.tag, not self.passes, self.exclusive) if removes else None,
            in_replay=Replay(),
            alters=lambda plan: plan is not None and (plan.planted or plan.probed),
            advice_on_rules="Sow the value outside that function, or differentiate inside the "
            "harvest.",
        )

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive is not sow_p and primitive is not echo_p:
            return claim_failure(self.tag, primitive, params, avals) if self.catches else None
        sown = params["sown"]
        if sown.tag != self.tag:
            return Claim(None, sown) if self.exclusive else None
        preds, sown = avals[sown.tree.num_leaves :], sown.without_flag()
        count = sown.tree.num_leaves
        if primitive is echo_p:
            flagged = params["sown"].flagged
            echo = Execution(sown, tuple(avals[1 : count + 1]), None, params["lost"], flagged)
            # An echo is the identity unless its site is planted, which `Record` checks.
            return Claim(Echoes(sown.name), echo, echo.kind, may_hide=True)
        execution = Execution(sown, tuple(avals[:count]), *preds)
        return Claim(sown.name, execution, execution.kind)

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        if type(claim.key) is Failure:
            return catch(frame, claim.key, params, args[0], self.passes)
        plan = frame.consts.get(claim.key)
        if plan is not None and plan.only_passes:
            count = len(claim.info.avals)
            args = [*_tied(plan, [_spoiled(plan.in_range, x) for x in args[:count]]), *args[count:]]
        if plan is None or plan.only_passes:
            run = primitive.bind if self.passes and claim.key else UNHARVESTED[primitive]
            return run(*args, **params)
        passes = self.passes and not plan.replaced
        with blame(params["sown"]), on_mesh(explicit_mesh(claim.info.avals, ())):
            if primitive is sow_p:
                return _execute(frame, claim, plan, passes, params["sown"], args)
            action = plan.actions[Signature.of(claim.info, frame.context.lanes, None)]
            recipe = params["recipe"]
            policy = Policy(sieve=OURS, spares_backward=is_first_pullback(recipe))
            edit = functools.partial(_echo, policy, action, claim.info, passes, params["sown"])
            return recipe(edit, *args)

    def need(self, const: SitePlan | None) -> Need | None:
        if const is None:
            return None
        if not all(_jax.is_pure(f.program.jaxpr) for f in staged_in(const)):
            return ()
        addresses = list(const.watched)
        if any(action.view is not None for action in const.actions.values()):
            if not (isinstance(const.store, WindowStore) and const.store.address):
                return ()
            addresses.append(const.store.address)
        return row_ranges(addresses) if addresses else None


def _spoiled(ok: Any, x: Any) -> Any:
    """What is not traced cannot have come from a traced plant."""
    return nan_unless(ok, [x])[0] if isinstance(x, jax.core.Tracer) else x


def _tied(plan: SitePlan, leaves: list[Any]) -> list[Any]:
    return tied([plan.ties[0]] * len(leaves), leaves, plan.ties[1]) if plan.ties else leaves


def _execute(
    frame: Frame, claim: Claim, plan: SitePlan, passes: bool, sown: Sown, args: list[Any]
) -> list[Any]:
    """Plants, probes and reaps one execution."""
    key, execution = claim.key, claim.info
    count, end = len(execution.avals), sown.tree.num_leaves
    leaves, preds = ([as_jax_array(x) for x in xs] for xs in (args[:count], args[end:]))
    flags = args[count:end]
    pred = preds[0] if preds else True
    counted = key in frame.cursors
    steps = frame.steps(key) if counted and sown.mode == "append" else ()
    position = (*frame.indices, *steps)
    signature = Signature.of(execution, frame.context.lanes, len(steps) if counted else None)
    action = plan.actions[signature]

    if plan.planted:
        new = frame.take(key) if action.plant is None else action.plant(leaves, position)
        is_computed = sown.rounding is Rounding.KEPT_BESIDE and type(action.plant) is FunctionPlant
        if is_computed and any(map(operator.is_not, new, leaves)):
            raise rounds("a plant that computes with it")
        new = new if plan.in_range is None else nan_unless(plan.in_range, new, only_scales=True)
        new = [conform(x, aval) for x, aval in zip(new, execution.avals, strict=True)]
        pairs = zip(new, leaves, strict=True)
        leaves = [copied(x) if plan.copies and x is not old else x for x, old in pairs]
        leaves = _tied(plan, leaves)
        flags = [_raised(flag, touches(action.plant, position)) for flag in flags]
        if plan.in_range is not None:
            flags = [_raised(flag, jnp.logical_not(plan.in_range)) for flag in flags]
    cell = frame.cells.get(key, Cell())
    if plan.watched:
        cell = cell._replace(ran=note(plan.watched, cell.ran, position))
    if plan.probed and action.view is not None:
        clobbers = sown.mode != "append"
        leaves, token = probe((key, signature), clobbers, leaves, cell.token, pred, steps)
        cell = cell._replace(token=token)
        flags = [_raised(flag, True) for flag in flags]
    if action.view is not None and plan.store is None:
        frame.emit(key, tuple(action.view(leaves)))
    elif action.view is not None:
        cell = cell._replace(kept=plan.store.write(cell.kept, action.view, leaves, pred, steps))
    if key in frame.cells:
        frame.cells[key] = cell

    outs = (sow_p.bind if passes else UNHARVESTED[sow_p])(*leaves, *flags, *preds, sown=sown)
    if sown.ticketed and action.reads:
        # A ticket is a stack: each harvest's indices go in front of those of the ones around it.
        mine = [as_index(i if read else 0) for i, read in zip(position, action.reads, strict=True)]
        ticket = jnp.concatenate([jnp.stack(mine), outs[-1]])[:TICKET_SIZE]
        outs[-1] = _jax.vary(ticket, _jax.varying(ticket_aval(execution.avals)))
    return outs


def _raised(flag: Any, if_: Any) -> Any:
    """The flag of a `flagged` sow, set if so. One that is known stays so, which saves a `cond`."""
    aval = jax.typeof(flag)
    if isinstance(if_, jax.core.Tracer):
        return conform(flag | if_, aval)
    return _jax.vary(np.True_, _jax.varying(aval)) if if_ else flag


@dataclasses.dataclass(frozen=True)
class _Names(Handler):
    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        sown = params["sown"] if primitive is sow_p else None
        return sown and Claim((sown.tag, sown.name), sown, may_hide=True)


@dataclasses.dataclass(frozen=True)
class _ReplayPlant(Replay):
    """Silences a function plant in a derivative. A sow that only its rules hold would be lost."""

    ran: frozenset[Hashable] = frozenset()

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        sown = claim.info
        is_in_rule = primitive is sow_p and (sown.in_rule or self.policy.spares_backward)
        if is_in_rule and (sown.tag, sown.name) not in self.ran:
            raise UnsupportedError(
                f"{sown} is in the JVP or forward rule of a function plant. A derivative inside "
                "the `plant` runs that rule several times or never. Sow the value in the function "
                "itself or in a backward rule, or differentiate outside the `plant`."
            )
        return super().apply(frame, claim, primitive, params, args)


def _echo(
    policy: Policy,
    action: Action,
    echo: Execution,
    passes: bool,
    sown: Sown,
    ticket: Any,
    *leaves: Any,
) -> list[Any]:
    """Applies the plant again, as at the execution that the ticket names."""
    count = len(action.reads)
    position = [ticket[axis] if read else 0 for axis, read in enumerate(action.reads)]
    leaves, flags = leaves[: len(echo.avals)], leaves[len(echo.avals) :]
    plant: Any = action.plant
    if (functions := staged_in(plant)) and not isinstance(plant, GradHook):
        if echo.sown.differentiated and any(f.has_rules for f in functions):
            plant = functools.partial(_by_forward_rules, plant)
        # Its sows and prints have run.
        ran = frozenset(name for f in functions for name in survey_jaxpr(f.program.jaxpr, _Names()))
        plant = functools.partial(silently, _ReplayPlant(policy, ran), plant)
    edited = plant([as_jax_array(x) for x in leaves], position)
    edited = [conform(x, aval) for x, aval in zip(edited, echo.avals, strict=True)]
    edited += [_raised(flag, touches(action.plant, position)) for flag in flags]
    if not passes:
        return edited
    rest = jnp.roll(ticket, -count) if count else ticket
    return echo_p.bind(rest, *edited, sown=sown, recipe=Value(), lost=echo.lost)


def _by_forward_rules(plant: Fitted, leaves: list[Any], position: list[Any]) -> list[Any]:
    """Runs a plant through its forward rules, as JAX does under a second derivative."""
    return partial_vjp(lambda *xs: plant(xs, position), leaves)[0]
