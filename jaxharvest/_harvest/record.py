"""What a harvest knows of one site: the rules that bind it, and the plan for its next executions.

A harvest meets a program one outermost equation at a time. Before each, `Record.prepare` learns
from the survey how the site will run in it, checks that, and fills the frame's channels.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import jax

from .. import _jax
from .._interpreter import (
    NEVER,
    Check,
    Cursor,
    Extent,
    Frame,
    Length,
    Tally,
    Use,
    all_of,
    differentiable,
    has_nan,
    is_inexact,
    per_lane_message,
    require,
    staged_in,
)
from .._runtime import (
    REPLAYED,
    TICKET_SIZE,
    Layout,
    Misfit,
    Name,
    Sown,
    Unlayable,
    describe,
    unlike,
)
from .handler import Action, Cell, Echoes, Plan, Signature
from .indices.address import every
from .indices.at import Edit, Index
from .indices.ends import must_look_ahead
from .indices.kinds import addressed_kinds
from .indices.resolve import counts_back
from .matching import UNPLANTED
from .misses import Misses
from .planting import plants
from .planting.arrays import shared_varying
from .planting.chains import Steps
from .planting.plants import Fitted, Function, OnGrad, Replacement, Target
from .reaper import Reaper
from .stores import View


class Record:
    """A site that is planted, reaped, or both.

    Attributes:
        lenient: Whether a site that cannot be laid out just goes unreaped.
        token: Makes the token of a probe from the lanes, if the gradient is wanted.
        may_be_empty: Whether an index may select nothing.
        is_observed: Whether a harvest or `state.pure` around this one takes values from it.
        copies: Whether it runs outside `jit`, where arrays are shared unless they are copied.
        final: The extent at the end of the program, if the harvest has looked ahead for it.
        select_checks: What `select` must satisfy besides its range, once the program has ended.
    """

    def __init__(
        self, sown: Sown, plant: Any, reaper: Reaper | None, lenient: bool = False
    ) -> None:
        self.sown, self.plant, self.reaper, self.lenient = sown, plant, reaper, lenient
        self.may_be_empty = self.is_observed = self.copies = False
        self.final: Extent | None = None
        self.length = Length()
        self.select_checks: list[Check] = []
        self._casts: list[Check] = []  # That traced integers fit the site's dtype.
        self._in_range: Any = None
        self._misses: Misses | None = None
        self._steps: dict[Signature, Steps] = {}
        self._is_pure_data = plants.holds_no_function(plant, sown.tree)
        self.replaced = plant is not UNPLANTED and plants.replaces(plant, sown.tree)
        self.token: Callable[[Layout, frozenset[Hashable]], Any] | None = None
        self.extent = NEVER
        self.uses: dict[Use, None] = {}
        self._fitted: dict[Signature, tuple[Use, Fitted]] = {}
        self._echoed = False  # Whether echoes may follow, which need functions to be staged.
        self._unsteady = False  # Whether two traces of a function plant have differed.
        self._settled: Tally | None = None  # What the plan serves however often it comes again.
        if self.replaced:
            self.reaper = None

    @property
    def name(self) -> Name:
        return self.sown.name

    def layout(self, use: Use, complete: bool = False) -> Layout:
        if self.sown.mode != "append":
            return Layout(use.lanes, (), complete)
        extent, complete = self.final or self.extent, complete or self.final is not None
        append = extent.shape
        if len(extent.inner) > 1:
            append = (extent.size, *[None] * (use.depth - 1))
        return Layout(use.lanes, append, complete, None if self.final else self.length)

    def must_look_ahead(self, tally: Tally) -> bool:
        """Whether an index needs the length of the first append axis, before the site runs."""
        if self.uses or self.sown.mode != "append" or tally.extent.size is None:
            return False
        axis = len(tally.uses[0].lanes)
        ranks = {axis + use.depth + aval.ndim for use in tally.uses for aval in use.info.avals}
        settings = self.plant, self.reaper and self.reaper.select
        return any(must_look_ahead(setting, axis, ranks) for setting in settings)

    def prepare(self, frame: Frame, tally: Tally, direct: bool) -> None:
        start, self.extent = self.extent.rows, self.extent.then(tally.extent)
        if tally == self._settled:
            return
        self.uses.update(dict.fromkeys(tally.uses))
        self._check_flaws(tally.uses)
        self._check_mode(tally)
        if any(_jax.is_partial(aval) for use in tally.uses for aval in use.info.avals):
            raise Misfit(
                "its value is typed as unreduced or reduced over a mesh axis, and so has no one "
                "value on each device. Sow it before the `pcast`, or after the `psum`."
            )
        fitted = self._fit(tally, direct, start) if self.plant is not UNPLANTED else {}
        views: dict[Use, View] = {}
        store = None
        if self.reaper is not None:
            try:
                self.check_same_axes(next(iter(self.uses)), tally.uses)
                layout = self.layout(tally.uses[0])
                if selected := self.reaper.selected(tally.uses, tally.extent, layout, start):
                    views, store = self.reaper.prepare(frame, self, selected, start)
            except Unlayable:
                if not self.lenient:
                    raise
                self.reaper = None
        probed = self.token is not None and self._prepare_probe(frame, views)
        watched = self._watch(frame, tally.uses, start)

        reads = {use: self._reads(plant, use) for use, plant in fitted.items()}
        stepped = self.sown.mode == "append" and (store is not None or probed or watched)
        if stepped or any(reads.values()):
            frame.cursors.setdefault(self.name, Cursor(row=start or 0))
        actions = OrderedDict()
        for use in tally.uses:
            plant = fitted.get(use)
            depth = len(self.layout(use).append) if self.name in frame.cursors else None
            signature = Signature.of(use.info, use.lanes, depth)
            if isinstance(plant, Replacement) and reads[use]:
                if self.name not in frame.feeds:
                    frame.feeds[self.name] = plant.as_feed(len(use.lanes))
                plant = None
            actions[signature] = Action(plant, views.get(use), reads.get(use, ()))
        if self.reaper is not None:
            self.reaper.views.update((s, a.view) for s, a in actions.items() if a.view)
        frame.consts[self.name] = Plan(
            actions,
            store,
            watched,
            self._in_range,
            bool(fitted),
            self.replaced,
            probed,
            self.copies,
        )
        logs = self.sown.mode == "append" and self.reaper is not None and self.reaper.is_plain
        self._settled = tally if direct and logs and not (fitted or self.token) else None

    def prepare_echoes(self, frame: Frame, tally: Tally) -> None:
        """Fits the plant to the site's derivatives and recomputed copies."""
        if self.token is not None and any(use.info.lost == REPLAYED for use in tally.uses):
            raise Misfit(_lost("its gradient cannot be taken"))
        # With no execution in sight, this is a backward pass whose forward pass was not planted.
        if self.plant is UNPLANTED or not (self.uses or isinstance(self.plant, OnGrad)):
            return
        actions = OrderedDict()
        for use in tally.uses:
            if use.hidden_in:
                raise Misfit(
                    f"its derivative is used inside `{use.hidden_in}`, which jaxharvest cannot "
                    "enter. Put the `plant` inside the function that is differentiated."
                )
            action = differentiable(self._echo_action(use))
            actions[Signature.of(use.info, use.lanes, None)] = action
        frame.consts[Echoes(self.name)] = Plan(actions, planted=True, replaced=self.replaced)

    def _echo_action(self, echo: Use) -> Action:
        if isinstance(self.plant, OnGrad):
            target = Target(echo.info, Layout((), ()), echo.lanes, True, self._demand)
            return Action(plants.fit(self.plant, target))
        # The very functions that ran forwards: traced again, an impure one would differ.
        alike = [pair for pair in self._fitted.values() if pair[0].info.kind == echo.info.kind]
        settings = echo.info.sown.settings
        use, plant = max(
            alike,
            key=lambda pair: (pair[0].info.sown.settings == settings, len(staged_in(pair[1]))),
        )
        if not self._is_pure_data and not staged_in(plant):
            # A sow inside another harvest's function plant gave no sign that it would be echoed.
            target = Target(echo.info, self.layout(use), echo.lanes, True, self._demand)
            plant = plants.fit(self.plant, target)
        reads = self._reads(plant, use)
        if reads and echo.info.lost:
            raise Misfit(_lost("its plant cannot depend on which execution it is"))
        if reads and len({(len(u.lanes), len(self.layout(u).append)) for u, _ in alike}) > 1:
            raise Misfit(_repeated("cannot depend on executions that differ in their axes"))
        if self._unsteady:
            raise Misfit(_repeated("must compute the same each time that it is traced"))
        for staged in staged_in(plant):
            if effects := _jax.unrepeatable_effects(staged.program.jaxpr):
                raise Misfit(_repeated(f"cannot have effects ({', '.join(effects)})"))
        return Action(plant, reads=reads)

    def finish(self, frame: Frame) -> list[Check]:
        """Checks the plant against the whole site. Returns what its traced parts must satisfy."""
        self.length.finish(self.extent.size)
        checks = list(self._casts)
        missed: list[Check] = []
        for signature, (use, fitted) in self._fitted.items():
            layout = self.layout(use, complete=True)
            if isinstance(fitted, Replacement):
                plants.check_value(fitted.arrays, use.info.avals, layout)
            elif steps := self._steps.get(signature):
                plants.check_edit(
                    self.plant, steps, use.info, layout, self.extent, self.may_be_empty
                )
                checks += plants.range_checks(self.plant, steps, str(self.sown), layout)
                if self.length.missed:
                    raise Misfit(counts_back(self.plant))
        if self._misses and self._misses.addresses:
            ran, layout = frame.cells[self.name].ran, self.layout(next(iter(self.uses)), True)
            missed, self.select_checks = self._misses.checks(ran, layout, str(self.sown))
        if self.is_observed:  # Our result may be dropped, so its NaN must not be the only sign.
            shows = all(has_nan(use.info.avals) for use in self.uses) and not self.length.read_early
            for check in missed if shows else (*checks, *missed):
                require(check)
        return checks + missed

    def moving_parts(self) -> list[Any]:
        """The plant's traced floats, in which a derivative may be taken."""
        leaves = jax.tree.leaves([fitted for _, fitted in self._fitted.values()])
        return [x for x in leaves if isinstance(x, jax.core.Tracer) and is_inexact(x)]

    def _demand(self, ok: Any, problem: str) -> None:
        self._casts.append(Check(ok, f"{self.sown}: {problem}"))

    def _watch(self, frame: Frame, uses: Sequence[Use], start: Any) -> list[Any]:
        """The indices that may name a step which never runs."""
        if None not in (layout := self.layout(uses[0])).append:
            return []
        if self._misses is None:
            self._misses = Misses()
            for steps in list(self._steps.values())[:1]:
                for step, done in zip(self.plant.steps, steps.steps, strict=True):
                    for address in () if step.drops else done.addresses[:1]:
                        self._misses.watch(step.index, address, layout, is_edit=True)
            if self.reaper and self.reaper.select is not None and not self.may_be_empty:
                for address in self.reaper.view.addresses[:1]:
                    self._misses.watch(self.reaper.select, address, layout, is_edit=False)
        if self._misses.addresses:
            cell = frame.cells.get(self.name, Cell())
            frame.cells[self.name] = cell._replace(ran=self._misses.flags(cell.ran, uses, start))
        return self._misses.addresses

    def _check_flaws(self, uses: Iterable[Use]) -> None:
        for flaw in filter(None, (use.info.sown.flaw for use in uses)):
            if flaw.allows == "nothing" and self.lenient:
                self.reaper = None
            elif flaw.allows == "nothing" or self.plant is not UNPLANTED or self.token:
                raise Misfit(flaw.reason)

    def _check_mode(self, tally: Tally) -> None:
        for use in tally.uses:
            if (other := use.info.sown).mode != self.sown.mode:
                raise Misfit(
                    f"it has the mode {self.sown.mode!r}, but {other.mode!r} at {other.source}. "
                    "One name has one mode: change one of them, or use two names."
                )
        if self.sown.mode != "strict" or (self.extent.single and self.extent.rows == 1):
            return
        others = sorted({use.info.sown.source for use in self.uses} - {self.sown.source})
        also = f" (also at {', '.join(others)})" if others else ""
        if self.extent.single:
            raise Misfit(
                "its mode is 'strict', but only some branches of a `cond` sow it. Sow it in every "
                "branch, or use mode='clobber', which gives zeros if it did not run."
            )
        raise Misfit(
            f"its mode is 'strict', but it {'is in a loop' if self.extent.looped else 'runs again'}"
            f"{also}. Use mode='append' to stack the executions, mode='clobber' to keep the last, "
            "or `jh.nest` to give each call a scope."
        )

    def _fit(self, tally: Tally, direct: bool, start: Any) -> dict[Use, Fitted]:
        fitted: dict[Use, Fitted] = {}
        by_type: dict[Signature, Fitted] = {}

        def addresses(use: Use, index: Index) -> bool:
            return use.info.kind in addressed_kinds(index, tally.extent, self.layout(use), start)

        for use in tally.uses:
            sown = use.info.sown
            if not sown.editable or (sown.frozen and not isinstance(self.plant, OnGrad)):
                raise Misfit(
                    "it was traced before this plant was known, and its result has been used as "
                    "it was. Trace it inside the `plant`, or under `jh.sowing` with JAX arrays, "
                    "not Python or NumPy values, as the value."
                )
            self._echoed |= sown.ticketed
            layout = self.layout(use)
            signature = Signature.of(use.info, use.lanes, len(layout.append))
            if signature not in by_type:
                staged = not direct or self._echoed
                target = Target(use.info, layout, use.lanes, staged, self._demand)
                target = target._replace(addresses=functools.partial(addresses, use))
                by_type[signature] = self._fit_one(signature, use, target, start)
            fitted[use] = by_type[signature]
        self._check_alike(fitted)
        return fitted

    def _fit_one(self, signature: Signature, use: Use, target: Target, start: Any) -> Fitted:
        """Arrays are cast once, however many equations there are. Functions are traced for each."""
        _, known = self._fitted.get(signature, (None, None))
        steps = self._steps.get(signature)
        numbers = steps.within(start, self.extent.rows) if steps else None
        if steps and numbers is not None and self._is_pure_data:
            return steps.chain([steps.steps[n] for n in numbers])
        if steps and numbers is not None and not self._echoed:
            return steps.chain([plants.fit_step(self.plant.steps[n], target) for n in numbers])
        if known is not None and self._is_pure_data:
            if isinstance(known, Replacement):  # It must have the rows that are about to be read.
                plants.check_value(known.arrays, use.info.avals, target.layout)
            return known
        if isinstance(self.plant, Edit):
            steps = self._steps[signature] = plants.fit_edit(self.plant, target)
        other: Any = None if steps else plants.fit(self.plant, target)
        if known is None:
            self._spoil_site(steps, target.layout)
        new = steps.whole if steps else other
        self._fitted[signature] = use, new
        if self._echoed:
            pairs = zip(staged_in(known), staged_in(new), strict=False)
            self._unsteady |= not all(a.computes_as(b) for a, b in pairs)
        return new

    def _spoil_site(self, steps: Steps | None, layout: Layout) -> None:
        """A NaN at the site also reaches what the result does not hold, such as state."""
        ranges = plants.range_checks(self.plant, steps, "", layout) if steps else []
        if not (checks := [*self._casts, *ranges]):
            return
        ok = all_of(checks)
        if not steps or self.plant.steps[0].drops or not steps.spoils_own_part(ok):
            self._in_range = every([ok, self._in_range is None or self._in_range])

    def _check_alike(self, fitted: dict[Use, Fitted]) -> None:
        """A plant that addresses executions needs them laid out as one array."""
        pairs = [next(iter(self._fitted.values())), *fitted.items()]
        first, plant = pairs[0]
        addressed = any(self._reads(p, use) for use, p in pairs)
        if isinstance(plant, Function):
            if addressed and self.extent.spread:
                self.check_same_lanes(first, fitted)
            return
        from_the_right = not isinstance(self.plant, Edit) or all(
            step.index.items[:1] == (...,) for step in self.plant.steps
        )
        if addressed or not from_the_right:
            self.check_same_axes(first, fitted)
        if addressed and self.replaced:
            for use in fitted:
                if use.info.kind != first.info.kind:
                    raise unlike(*((describe(*u.info.types), u) for u in (first, use)))

    def check_same_lanes(self, first: Use, uses: Iterable[Use]) -> None:
        for use in uses:
            one, other = ([(lane.kind, lane.size) for lane in u.lanes] for u in (first, use))
            if one != other:
                raise unlike((f"under the maps {one}", first), (f"under the maps {other}", use))

    def check_same_axes(self, first: Use, uses: Iterable[Use]) -> None:
        self.check_same_lanes(first, uses)
        if self.sown.mode == "append" and len(self.extent.inner) > 1:
            shapes = sorted(Layout((), shape, True).describe() for shape in self.extent.inner)
            sources = sorted({use.info.sown.source for use in self.uses})
            raise Unlayable(
                f"its executions and loops cannot be concatenated, since their inner append axes "
                f"differ: {' and '.join(shapes)} (sown at {', '.join(sources)}). "
                "Give them different names, or scopes with `jh.nest`. For tapped sites, use "
                "`jh.tap(f, {name: pattern}, split=True)`."
            )

    def _reads(self, plant: Fitted, use: Use) -> tuple[bool, ...]:
        reads = tuple(map(plant.reads, range(len(use.lanes) + len(self.layout(use).append))))
        if len(reads) > TICKET_SIZE:
            raise Misfit(
                f"it has {len(reads)} leading axes, and a plant can address {TICKET_SIZE}."
            )
        return reads if any(reads) else ()

    def _prepare_probe(self, frame: Frame, uses: Iterable[Use]) -> bool:
        assert self.token is not None
        probed = False
        for use in uses:
            floats = [aval for aval in use.info.avals if is_inexact(aval)]
            if not floats:
                continue
            if not use.info.sown.saved:
                raise Misfit("it was traced before `reap_grads` was called. Trace it inside.")
            if use.unbounded:
                raise Misfit(
                    "it is in a `while_loop`, through which JAX takes no gradient in reverse. "
                    "Use a `scan`, or leave the site out with `blocklist`."
                )
            devices = {lane.name for lane in use.lanes if lane.check_vma}
            if not all(devices <= _jax.varying(aval) for aval in floats):
                raise Misfit(per_lane_message("it", "a `shard_map`"))
            if (cell := frame.cells.get(self.name, Cell())).token is None:
                token = self.token(self.layout(use), shared_varying(floats))
                frame.cells[self.name] = cell._replace(token=token)
            probed = True
        return probed


def _lost(consequence: str) -> str:
    return (
        "it is in code that runs a second time for a derivative inside the harvest (a function "
        f"plant, or a `while_loop` under reverse mode or `linearize`), so {consequence}. "
        "Differentiate outside the harvest."
    )


def _repeated(demand: str) -> str:
    return (
        f"its plant runs again for a derivative inside the harvest, so it {demand}. "
        "Differentiate outside the harvest."
    )
