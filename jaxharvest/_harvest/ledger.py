"""One call of a harvest: opens its tag, and keeps a record of each site that it acts on."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
from jax.extend.core import Primitive, set_current_trace, take_current_trace

from .. import _jax
from .._base import NEEDS_VALUES, UnsupportedError, caller, check_not_lazy, is_jax_array, partition
from .._frameworks import frameworks, guarding, reachable
from .._host import shadowing
from .._interpreter import (
    Check,
    Context,
    Failure,
    Finished,
    Frame,
    Outermost,
    Survey,
    Tally,
    catching,
    checked,
    current,
    explicit_mesh,
    handle,
    handle_abridged,
    handle_last,
    handle_last_if_free,
    has_nan,
    interpret,
    lacks_nan,
    looking_ahead,
    on_mesh,
    require,
    survey_equation,
    widened,
)
from .._jax import Params
from .._runtime import (
    INVERTED,
    REVERSED,
    TRANSPOSED,
    VARIABLES,
    Gate,
    GateLevel,
    Misfit,
    Name,
    Rounding,
    Sown,
    Table,
    Unlayable,
    blame,
    gate,
    install_hooks,
    place,
    placed,
    planting,
    sow_p,
    thawing,
    unharvested,
)
from .direct import DirectSite, plain_avals
from .handler import Echoes, Harvester, SitePlan
from .indices.ends import may_look_ahead
from .matching import PLAIN, UNPLANTED, Matcher, SiteOptions
from .options import Options
from .planting.arrays import copied
from .planting.plants import OnGrad
from .reaper import Reaper
from .record import Record


class Ledger:
    """Runs a function under a harvest, once.

    Attributes:
        token: Set by `reap_grads` for every record, before it runs.
    """

    def __init__(
        self,
        options: Options,
        plants: Any = None,
        reaps: bool = True,
        lenient: bool = False,
        direct: bool = False,
        catches: bool = False,
    ) -> None:
        """With `direct`, plain sites get no record: see `direct.py`.

        With `catches`, a view that fails does not raise, so the results must go through `checked`.
        """
        self.options, self._reaps, self._lenient = options, reaps, lenient
        self._matcher = Matcher(options, plants)
        self._outer: Gate = gate.value
        self._place = place.get()._replace(in_plant=True)
        passes = not reaps and bool(self._outer.level(options.tag))
        self.frame = Frame(Context(Harvester(options.tag, options.exclusive, passes, catches)))
        self._passes, self._passes_integers, self._catches = passes, False, catches
        self._fits: dict[Any, Any] = {}  # For each site, whether its plant's traced parts fit.
        self.token: Any = None
        self._mesh: Any = None
        self._wide = False
        self._copies = not _jax.is_staged()
        self.records: dict[Name, Record] = {}
        self._checks: list[Check] = []
        self._first_to_look: Sown | None = None
        self._rest: Survey | None = None
        self._takes_direct = direct and not passes
        self._direct: dict[Name, DirectSite] = {}
        self._settings = current()

    def run(self, f: Callable[[], Any], args: Any = (), unwanted_call: bool = False) -> Any:
        """Calls `f`, which closes over the user's `args`.

        With `unwanted_call`, `f` only calls a `jit`, and None may stand for its results.
        """
        install_hooks()
        tag, plants = self.options.tag, self._matcher.plants
        level = GateLevel.PROBE if self.token else GateLevel.EDIT if plants else GateLevel.READ
        inner = self._outer
        if self.options.exclusive:
            inner = Gate(thawed=inner.thawed, state=inner.state).opened(tag, inner.level(tag))
            inner = inner.opened_ahead(tag) if self._outer.is_ahead(tag) else inner
        inner = inner._replace(in_rule=frozenset()) if inner.in_rule else inner
        select, shortcut = self.options.select, None
        if may_look_ahead(
            plants.values() if plants else (),
            select.values() if isinstance(select, Table) else [select],
        ):
            f = functools.partial(self._looking_ahead, f)
        elif self._takes_direct:
            with take_current_trace() as parent:
                shortcut = functools.partial(self._take_direct, parent)
        with guarding(), contextlib.ExitStack() as stack:
            if plants:
                inner = inner.union(thawing(tag, plants.may_match))
                stack.enter_context(planting(tag, plants.may_match))
            if level > GateLevel.READ:
                stack.enter_context(shadowing(list(plants.values()) if plants else None))
            stack.enter_context(gate(inner.opened(tag, level)))
            outermost = self._stopping(unwanted_call)
            try:
                out = interpret(self.frame, f, self._prepare, shortcut, outermost=outermost)
            except Finished:
                out = None
        check_not_lazy(out, args, "harvest")
        with self.like_sites():
            for record in self.records.values():
                with blame(record.site.sown):
                    self._checks += record.finish(self.frame)
            for check in self._checks if self._passes_integers else ():
                require(check)
        self._matcher.check_missing(self._reaps)
        return out

    def _stopping(self, unwanted_call: bool) -> Any:
        """How to handle the outermost equations, if they may stop after the last that is reaped."""
        if not self._reaps or self.token:
            return None
        if self.options.select is None:
            is_at_once = unwanted_call and _jax.dispatches_at_once()
            return handle_last_if_free if is_at_once else None
        if _jax.is_staged():
            return handle_abridged
        return handle_last if unwanted_call and not _jax.is_jit_disabled() else None

    def checked(self, out: Any, reaps: Any) -> tuple[Any, Any]:
        """What the user gets of the run, made NaN if a traced part of a plant does not fit."""
        if not self._checks:
            return out, reaps
        with self.like_sites():
            for check in self._checks if self._outer.state and self._matcher.plants else ():
                require(check, VARIABLES)  # The caller may drop the results and keep those.
            arrays = partition(out, is_jax_array, _is_model)[0]
            if out is not None and not has_nan(arrays) and has_nan(jax.tree.leaves(reaps)):
                for check in self._checks:  # The NaN of the reaps does not speak for `out`.
                    require(check)
            return checked((out, reaps), self._checks, _is_model, self._moving_parts())

    def _moving_parts(self) -> list[Any]:
        return [x for r in self.records.values() if r.planter for x in r.planter.moving_parts()]

    def _looking_ahead(self, f: Callable[[], Any]) -> Any:
        def needs_rest(survey: Survey) -> bool:
            for key, tally in survey.items():
                if isinstance(key, Name):
                    with blame(sown := tally.uses[0].info.sown):
                        record = self._record(sown, self._reaps)
                    if record and record.must_look_ahead(tally):
                        self._first_to_look = sown
                        return True
            return False

        def foresee(rest: Survey) -> None:
            self._rest = rest

        def refusal(cause: str) -> UnsupportedError:
            return UnsupportedError(
                f"{self._first_to_look} has an index that counts from the end, so the rest of the "
                f"function is traced to find the last execution. But it {cause}. Count from the "
                f"start: `jh.sites` shows the length. (Called at {caller()}.)"
            )

        try:
            out = looking_ahead(f, needs_rest, foresee, _is_model)
        except NEEDS_VALUES as error:
            if self._first_to_look is None or self._rest is not None:
                raise
            raise refusal("needs the value of an array") from error
        leaves = reachable(out) if self._rest is not None else ()
        if any(isinstance(x, jax.core.Tracer) and not _jax.is_alive(x) for x in leaves):
            raise refusal("returns arrays inside an object that is no pytree")
        return out

    @contextlib.contextmanager
    def like_sites(self) -> Iterator[None]:
        """For work on the sites' values: on their mesh, and in 64 bits if any has run so."""
        with on_mesh(self._mesh), widened(self._wide):
            yield

    def reaped(self) -> dict[Name, Any]:
        """The value of each site that is reaped."""
        values = {}
        for name in self._matcher.seen:
            if site := self._direct.get(name):
                with blame(site.sowns[0]):
                    values[name] = site.reaped()
            elif (record := self.records.get(name)) and record.reaper is not None:
                tolerated = contextlib.suppress(*[Unlayable] * self._lenient)
                with blame(record.site.sown), tolerated, self.like_sites():
                    values[name] = record.reaper.finish(self.frame, record.site)
        return values

    def rounded(self) -> Sown | None:
        """A reaped execution whose Python or NumPy float lost too much in 32 bits, if any did."""
        reaped = (record for record in self.records.values() if record.reaper is not None)
        sowns = (use.info.sown for record in reaped for use in record.site.uses)
        return next((sown for sown in sowns if sown.rounding >= Rounding.KEPT_BESIDE), None)

    def forget_values(self) -> None:
        """Drops the tracers that it holds, which JAX would report as leaked."""
        self.frame, self.token, self._checks = Frame(self.frame.context), None, []
        self._fits = {}
        for record in self.records.values():
            record.token = None
            if record.reaper is not None:
                record.reaper.windows.clear()
                record.reaper.in_range, record.reaper.ran_checks = [], []
                record.reaper.sources = None

    def forget(self) -> None:
        """Also drops the records, whose plants and views may hold tracers too."""
        self.records.clear()
        self.forget_values()

    def _take_direct(self, parent: Any, primitive: Primitive, args: Any, params: Params) -> Any:
        """The results of a sow that needs no record, or None for any other equation."""
        if primitive is not sow_p or (sown := params["sown"]).tag != self.options.tag:
            return None
        if sown.name in self.records or (avals := plain_avals(sown, args, self._settings)) is None:
            return None
        with set_current_trace(parent), blame(sown):
            if (site := self._direct.get(sown.name)) and not site.accepts(sown, avals):
                return None
            if sown.name not in self._matcher.seen:
                settings = self._meet(sown, self._reaps)
                if settings and settings is not PLAIN:
                    self._new_record(sown, settings, self._reaps)
                    return None
                if settings:
                    site = self._direct[sown.name] = DirectSite([], [], avals)
            if site:
                site.sowns.append(sown)
                site.rows.append([copied(x) for x in args] if self._copies else args)
            return unharvested(*args, sown=sown)

    def _hand_over(self, site: DirectSite) -> None:
        """Runs the executions of a site so far through a new record."""
        record = self._new_record(site.sowns[0], PLAIN, reaps=True)
        for sown, leaves in zip(site.sowns, site.rows, strict=True):
            params, avals = {"sown": sown}, site.avals
            survey = survey_equation(self.frame.handler, sow_p, params, avals)
            record.prepare(self.frame, survey[sown.name], direct=True)
            handle(self.frame, survey, sow_p, params, avals, list(leaves))

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, equation: Outermost) -> Iterator[None]:
        """Fills the frame's channels for each site in an outermost equation."""
        tallies = (tally for key, tally in equation.survey.items() if key is not None)
        uses = [use for tally in tallies for use in tally.uses]
        meshes = (explicit_mesh(use.info.avals, use.lanes, equation.values) for use in uses)
        mesh = next(filter(None, meshes), None)
        self._mesh = mesh or self._mesh
        self._wide = self._wide or any(use.info.is_wide for use in uses)
        # What we bind from here on, users' plants included, is for the harvests around this one.
        with gate(self._outer), placed(self._place), on_mesh(mesh), widened(self._wide):
            with on_mesh(frame.mesh):
                # Echoes come last, since they need to know how their sites ran.
                keys = (key for key in equation.survey if key and type(key) is not Failure)
                for key in sorted(keys, key=lambda key: type(key) is Echoes):
                    tally = equation.survey[key]
                    with blame(sown := tally.uses[0].info.sown):
                        if type(key) is Echoes:
                            self._prepare_echoes(frame, sown, tally)
                        elif record := self._record(sown, self._reaps):
                            if self._rest and record.must_look_ahead(tally):
                                record.site.final = self._rest[key].extent
                            record.prepare(frame, tally, equation.direct)
                            self._note_sources(record.reaper, equation)
                            if record.planter and record.planter.fits is not None:
                                self._fits[key] = record.planter.fits
                if self._fits and self._passes:
                    self._spoil_others(frame, equation.survey)
            with catching(frame, equation.survey, self._checks):
                yield

    def _note_sources(self, reaper: Reaper | None, equation: Outermost) -> None:
        """A `select` that misses reads nothing, so its derivatives in these would be zero."""
        may_be_differentiated = self._catches or self.token is not None
        if (
            reaper
            and reaper.select is not None
            and reaper.sources is None
            and may_be_differentiated
        ):
            reaper.sources = [x for x in equation.values if isinstance(x, jax.core.Tracer)]

    def _spoil_others(self, frame: Frame, survey: Survey) -> None:
        """Shows a plant's miss at the sites of an outer harvest, where an `argmax` may hide it."""
        ok = functools.reduce(operator.and_, self._fits.values())
        moving = self._moving_parts()
        for key, tally in survey.items():
            if isinstance(key, Name) and key in self._fits:
                plan = dataclasses.replace(frame.consts[key], ties=(self._fits[key], moving))
                frame.consts[key] = plan
            elif isinstance(key, Name) and key not in self.records:
                frame.consts[key] = SitePlan(in_range=ok, ties=(ok, moving), only_passes=True)
                self._passes_integers |= any(lacks_nan(use.info.avals) for use in tally.uses)

    def _prepare_echoes(self, frame: Frame, sown: Sown, tally: Tally) -> None:
        plants = self._matcher.plants_for(sown.name)
        if plants and any(use.info.lost == TRANSPOSED for use in tally.uses):
            raise Misfit(
                "it is transposed, by `jax.linear_transpose` or as a tangent in reverse mode, so "
                "its value is never computed. Leave it out of the plants, or use forward mode."
            )
        record = self.records.get(sown.name)
        probed = self.token is not None and record is not None
        if (plants or probed) and any(use.info.lost == REVERSED for use in tally.uses):
            raise Misfit(
                "it is in a `reversible_scan` whose derivative was taken before this plant, so the "
                "rebuilt carries would miss the edit. Put the plant inside the derivative, as in "
                "`jax.grad(jh.plant(f), argnums=1)`."
            )
        if (plants or probed) and any(use.info.lost == INVERTED for use in tally.uses):
            raise Misfit(
                "the inversion does not pass through it in one piece, or it shares its name with "
                "another site of the inverted function, so it can only be reaped. Sow a value that "
                "a whole layer depends on, under a name of its own, outside any `vmap`. "
                'A `domain`, `on_invalid="-inf"` or surplus outputs may also have the inverse '
                "compute it twice. To invert an edited function, put the plant inside. "
                "The body of a `custom_inverse` takes no plant: its rule would not know of it."
            )
        # Only `on_grad` applies to a site whose forward pass ran before the harvest.
        if any(isinstance(plant, OnGrad) for plant in plants):
            self._record(sown, reaps=False)
        if record := self.records.get(sown.name):
            record.prepare_echoes(frame, tally)

    def _record(self, sown: Sown, reaps: bool) -> Record | None:
        """The record of a site, made when it is first needed. None if there is nothing to do."""
        if site := self._direct.pop(sown.name, None):
            self._hand_over(site)
        elif sown.name not in self._matcher.seen and (settings := self._meet(sown, reaps)):
            self._new_record(sown, settings, reaps)
        return self.records.get(sown.name)

    def _meet(self, sown: Sown, reaps: bool) -> SiteOptions | None:
        settings = self._matcher.meet(sown)
        if not settings or not (reaps or settings.plant is not UNPLANTED):
            return None
        self._matcher.claim_path(sown)
        return settings

    def _new_record(self, sown: Sown, settings: SiteOptions, reaps: bool) -> Record:
        reaper = Reaper(settings.select, settings.reduce, settings.capacity) if reaps else None
        record = self.records[sown.name] = Record(sown, settings.plant, reaper, self._lenient)
        record.token, record.is_observed = self.token, self._outer.is_open
        record.site.may_be_empty, record.site.copies = self.options.ignore_missing, self._copies
        return record


def _is_model(node: Any) -> bool:
    """Whether a framework updates it in place, so that it must not be rebuilt."""
    return any(isinstance(node, framework.holders) for framework in frameworks())


def nested(values: Mapping[Name, Any]) -> dict[str, Any]:
    """Puts each value under its scopes."""
    result: dict[str, Any] = {}
    for (scopes, name), value in values.items():
        level = result
        for scope in scopes:
            level = level.setdefault(scope, {})
        level[name] = value
    return result
