"""One call of a harvest: opens the gate, and keeps a record of each site that it acts on."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from .. import _jax
from .._base import NEEDS_VALUES, UnsupportedError, caller, check_not_lazy
from .._frameworks import frameworks, guarding, reachable
from .._interpreter import (
    Check,
    Context,
    Frame,
    Outermost,
    Survey,
    Tally,
    checked,
    explicit_mesh,
    has_nan,
    interpret,
    looking_ahead,
    on_mesh,
    widened,
)
from .._runtime import (
    INVERTED,
    TRANSPOSED,
    Gate,
    Level,
    Misfit,
    Name,
    Sown,
    Table,
    Unlayable,
    blame,
    gate,
    install_hooks,
    place,
    placed,
    planting,
    thawing,
)
from .handler import Echoes, Harvester
from .indices.ends import may_look_ahead
from .matching import UNPLANTED, Matcher
from .options import Options
from .planting.plants import OnGrad
from .reaper import Reaper
from .record import Record


class Ledger:
    """Runs a function under a harvest, once.

    Attributes:
        token: Set by `reap_grads` for every record, before it runs.
    """

    def __init__(
        self, options: Options, plants: Any = None, reaps: bool = True, lenient: bool = False
    ) -> None:
        self.options, self._reaps, self._lenient = options, reaps, lenient
        self._matcher = Matcher(options, plants)
        self._outer: Gate = gate.value
        self._place = place.get()._replace(in_plant=True)
        passes = not reaps and bool(self._outer.level(options.tag))
        self.frame = Frame(Context(Harvester(options.tag, options.exclusive, passes)))
        self.token: Any = None
        self._mesh: Any = None
        self._wide = False
        self._copies = not _jax.is_staged()
        self.records: dict[Name, Record] = {}
        self._checks: list[Check] = []
        self._first_to_look: Sown | None = None
        self._rest: Survey | None = None

    def run(self, f: Callable[[], Any], args: Any = ()) -> Any:
        """Calls `f`, which closes over the user's `args`."""
        install_hooks()
        tag, plants = self.options.tag, self._matcher.plants
        level = Level.PROBE if self.token else Level.EDIT if plants else Level.READ
        inner = self._outer
        if self.options.exclusive:
            inner = Gate(thawed=inner.thawed, state=inner.state).opened(tag, inner.level(tag))
        inner = inner._replace(in_rule=frozenset()) if inner.in_rule else inner
        select = self.options.select
        if may_look_ahead(
            plants.values() if plants else (),
            select.values() if isinstance(select, Table) else [select],
        ):
            f = functools.partial(self._looking_ahead, f)
        with guarding(), contextlib.ExitStack() as stack:
            if plants:
                inner = inner.union(thawing(tag, plants.may_match))
                stack.enter_context(planting(tag, plants.may_match))
            stack.enter_context(gate(inner.opened(tag, level)))
            out = interpret(self.frame, f, self._prepare)
        check_not_lazy(out, args, "harvest")
        with self.like_sites():
            for record in self.records.values():
                with blame(record.sown):
                    self._checks += record.finish(self.frame)
        self._matcher.check_missing(self._reaps)
        return out

    def checked(self, out: Any, reaps: Any) -> tuple[Any, Any]:
        """What the user gets of the run, made NaN if a traced part of a plant does not fit."""
        if not self._checks:
            return out, reaps
        inputs = [x for record in self.records.values() for x in record.moving_parts()]
        with self.like_sites():
            # The reaps may be dropped, so their NaN does not speak for `out`, unless it is None.
            if out is not None or not reaps:
                out = checked(out, self._checks, _is_model, inputs)
            if has_nan(jax.tree.leaves(reaps)) or (reaps and out is None):
                reaps = checked(reaps, self._checks, inputs=inputs)
        return out, reaps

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
        for name, record in self.records.items():
            if record.reaper is not None:
                tolerated = contextlib.suppress(*[Unlayable] * self._lenient)
                with blame(record.sown), tolerated, self.like_sites():
                    values[name] = record.reaper.finish(self.frame, record)
        return values

    def forget_values(self) -> None:
        """Lets go of the values that ran through it, before the trace that they belong to ends."""
        self.frame, self.token, self._checks = Frame(self.frame.context), None, []
        for record in self.records.values():
            record.token = None
            if record.reaper is not None:
                record.reaper.windows.clear()
                record.reaper.in_range, record.select_checks = [], []

    def forget(self) -> None:
        """The same, and of the records, whose plants and views may hold some too."""
        self.records.clear()
        self.forget_values()

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, equation: Outermost) -> Iterator[None]:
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
                for key in sorted(filter(None, equation.survey), key=lambda k: type(k) is Echoes):
                    tally = equation.survey[key]
                    with blame(sown := tally.uses[0].info.sown):
                        if type(key) is Echoes:
                            self._prepare_echoes(frame, sown, tally)
                        elif record := self._record(sown, self._reaps):
                            if self._rest and record.must_look_ahead(tally):
                                record.final = self._rest[key].extent
                            record.prepare(frame, tally, equation.direct)
            yield

    def _prepare_echoes(self, frame: Frame, sown: Sown, tally: Tally) -> None:
        plants = self._matcher.plants_for(sown.name)
        if plants and any(use.info.lost == TRANSPOSED for use in tally.uses):
            raise Misfit(
                "it is transposed, by `jax.linear_transpose` or as a tangent in reverse mode, so "
                "its value is never computed. Leave it out of the plants, or use forward mode."
            )
        record = self.records.get(sown.name)
        probed = self.token is not None and record is not None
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
        """The record of a site, made when it is first met. None if there is nothing to do."""
        if sown.name not in self._matcher.seen:
            settings = self._matcher.meet(sown)
            if settings and (reaps or settings.plant is not UNPLANTED):
                self._matcher.claim_path(sown)
                reaper = (
                    Reaper(settings.select, settings.reduce, settings.capacity) if reaps else None
                )
                record = Record(sown, settings.plant, reaper, self._lenient)
                record.token, record.is_observed = self.token, self._outer.is_open
                record.may_be_empty, record.copies = self.options.ignore_missing, self._copies
                self.records[sown.name] = record
        return self.records.get(sown.name)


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
