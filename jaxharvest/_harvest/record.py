"""Plans what the handler does at one site: its plant, its reap and its probe.

A harvest meets a program one outermost equation at a time. Before each, `Record.prepare` learns
from the survey how the site will run in it, checks that, and fills the frame's channels.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from .. import _jax
from .._interpreter import (
    Check,
    Cursor,
    Frame,
    Tally,
    Use,
    has_nan,
    is_inexact,
    per_lane_message,
    require,
)
from .._runtime import REPLAYED, Layout, Misfit, Rounding, Sown, Unlayable
from .executions import Executions
from .handler import Action, Cell, Signature, SitePlan
from .indices.ends import must_look_ahead
from .matching import UNPLANTED
from .misses import Misses
from .planter import Planter, ran_again
from .planting.arrays import shared_varying
from .planting.plants import OnGrad, Replacement
from .planting.rounding import rounds
from .reaper import Reaper
from .stores import RowFilter


class Record:
    """A site that is planted, reaped, or both.

    Attributes:
        lenient: Whether a site that cannot be laid out just goes unreaped.
        token: Makes the token of a probe from the lanes, if the gradient is wanted.
        is_observed: Whether a harvest or `state.pure` around this one takes values from it.
    """

    def __init__(self, sown: Sown, plant: Any, reaper: Reaper | None, lenient: bool) -> None:
        self.site = Executions(sown)
        self.planter = None if plant is UNPLANTED else Planter(self.site, plant)
        self.reaper = None if self.planter and self.planter.replaced else reaper
        self.lenient, self.is_observed = lenient, False
        self.token: Callable[[Layout, frozenset[Hashable]], Any] | None = None
        self._misses: Misses | None = None
        self._settled: Tally | None = None  # The plan serves this one however often it comes.

    def must_look_ahead(self, tally: Tally) -> bool:
        """Whether an index needs the length of the first append axis, before the site runs."""
        if self.site.uses or self.site.sown.mode != "append" or tally.extent.size is None:
            return False
        axis = len(tally.uses[0].lanes)
        ranks = {axis + use.depth + aval.ndim for use in tally.uses for aval in use.info.avals}
        settings = self.planter and self.planter.plant, self.reaper and self.reaper.select
        return any(must_look_ahead(setting, axis, ranks) for setting in settings)

    def prepare(self, frame: Frame, tally: Tally, direct: bool) -> None:
        start, self.site.extent = self.site.extent.rows, self.site.extent.then(tally.extent)
        if tally == self._settled:
            return
        self._check_flaws(tally.uses)
        self.site.add(tally.uses)
        planter = self.planter
        fitted = planter.fit(tally, direct, start) if planter else {}
        views: dict[Use, RowFilter] = {}
        store = None
        if self.reaper is not None:
            try:
                self.site.check_same_axes(next(iter(self.site.uses)), tally.uses)
                layout = self.site.layout(tally.uses[0])
                if selected := self.reaper.selected(tally.uses, tally.extent, layout, start):
                    views, store = self.reaper.prepare(frame, self.site, selected, start)
            except Unlayable:
                if not self.lenient:
                    raise
                self.reaper = None
        probed = self.token is not None and self._prepare_probe(frame, views)
        watched = self._watch(frame, tally.uses, start)

        reads = {use: planter.reads(plant, use) for use, plant in fitted.items()} if planter else {}
        stepped = self.site.sown.mode == "append" and (store is not None or probed or watched)
        if stepped or any(reads.values()):
            frame.cursors.setdefault(self.site.name, Cursor(row=start or 0))
        actions = OrderedDict()
        for use in tally.uses:
            plant = fitted.get(use)
            depth = len(self.site.layout(use).append) if self.site.name in frame.cursors else None
            signature = Signature.of(use.info, use.lanes, depth)
            if isinstance(plant, Replacement) and reads[use]:
                if self.site.name not in frame.feeds:
                    frame.feeds[self.site.name] = plant.as_feed(len(use.lanes))
                plant = None
            actions[signature] = Action(plant, views.get(use), reads.get(use, ()))
        if self.reaper is not None:
            self.reaper.views.update((s, a.view) for s, a in actions.items() if a.view)
        frame.consts[self.site.name] = SitePlan(
            actions,
            store,
            watched,
            planter and planter.in_range,
            bool(fitted),
            bool(planter and planter.replaced),
            probed,
            self.site.copies,
        )
        logs = self.site.sown.mode == "append" and self.reaper is not None and self.reaper.is_plain
        self._settled = tally if direct and logs and not (fitted or self.token) else None

    def prepare_echoes(self, frame: Frame, tally: Tally) -> None:
        if self.token is not None and any(use.info.lost == REPLAYED for use in tally.uses):
            raise Misfit(ran_again("its gradient cannot be taken"))
        if self.planter:
            self.planter.prepare_echoes(frame, tally)

    def finish(self, frame: Frame) -> list[Check]:
        """Checks the plant against the whole site. Returns what its traced parts must satisfy."""
        self.site.length.finish(self.site.extent.size)
        checks = self.planter.finish() if self.planter else []
        missed: list[Check] = []
        if self._misses and self._misses.addresses:
            ran, layout = (
                frame.cells[self.site.name].ran,
                self.site.layout(next(iter(self.site.uses)), True),
            )
            missed, unselected = self._misses.checks(ran, layout, str(self.site.sown))
            if self.reaper:
                self.reaper.ran_checks = unselected
        if self.is_observed:  # Our result may be dropped, so its NaN must not be the only sign.
            shows = (
                all(has_nan(use.info.avals) for use in self.site.uses)
                and not self.site.length.read_early
            )
            for check in missed if shows else (*checks, *missed):
                require(check)
        return checks + missed

    def _watch(self, frame: Frame, uses: Sequence[Use], start: Any) -> list[Any]:
        """The addresses that may name a step which never runs. Their flags go into the cell."""
        if None not in (layout := self.site.layout(uses[0])).append:
            return []
        if self._misses is None:
            self._misses = Misses()
            if (planter := self.planter) and (fitted := next(iter(planter.steps.values()), None)):
                for step, done in zip(planter.plant.steps, fitted.steps, strict=True):
                    for address in () if step.drops else done.addresses[:1]:
                        self._misses.watch(step.index, address, layout, is_edit=True)
            if self.reaper and self.reaper.select is not None and not self.site.may_be_empty:
                for address in self.reaper.view.addresses[:1]:
                    self._misses.watch(self.reaper.select, address, layout, is_edit=False)
        if self._misses.addresses:
            cell = frame.cells.get(self.site.name, Cell())
            frame.cells[self.site.name] = cell._replace(
                ran=self._misses.flags(cell.ran, uses, start)
            )
        return self._misses.addresses

    def _check_flaws(self, uses: Iterable[Use]) -> None:
        takes_gradient = self.token or (self.planter and isinstance(self.planter.plant, OnGrad))
        for sown in (use.info.sown for use in uses):
            if sown.no_gradient and takes_gradient:
                raise Misfit(sown.no_gradient)
            if not (flaw := sown.flaw):
                continue
            if flaw.allows == "nothing" and self.lenient:
                self.reaper = None
            elif flaw.allows == "nothing" or self.planter or self.token:
                raise Misfit(flaw.reason)

    def _prepare_probe(self, frame: Frame, uses: Iterable[Use]) -> bool:
        assert self.token is not None
        probed = False
        for use in uses:
            floats = [aval for aval in use.info.avals if is_inexact(aval)]
            if not floats:
                continue
            if use.info.sown.rounding is Rounding.LOST and use.info.sown.frozen:
                raise rounds("taking its gradient")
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
            if (cell := frame.cells.get(self.site.name, Cell())).token is None:
                token = self.token(self.site.layout(use), shared_varying(floats))
                frame.cells[self.site.name] = cell._replace(token=token)
            probed = True
        return probed
