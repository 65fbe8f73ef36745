"""One call of a harvest: decides what becomes of each site it meets, and what was never met."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from .._errors import MissingSiteError, UsageError, caller, closest
from .._interpreter.frame import Context, Frame
from .._interpreter.meshes import explicit_mesh, on_mesh
from .._interpreter.trace import Outermost, interpret
from . import hooks
from .gate import Gate, Level, gate, planting, thawing
from .handler import Echoes, Harvester
from .options import Options
from .patterns import Route, Table, best
from .plants import OnGrad
from .reaper import Reaper
from .record import UNPLANTED, Record
from .site import TRANSPOSED, Misfit, Name, Sown, Unlayable, blame


class Ledger:
    """Runs a function under a harvest, once.

    Attributes:
        token: Set by `reap_grads` for every record, before it runs.
        mesh: The mesh that sites are split over, if the caller has set none.
    """

    def __init__(
        self, options: Options, plants: Any = None, reaps: bool = True, lenient: bool = False
    ) -> None:
        if plants is not None and not isinstance(plants, Mapping):
            raise UsageError(
                "The first argument must be the plants, a dict from names to values, functions or "
                f"`jh.at` edits, but got {plants!r:.60}."
            )
        self.options, self._reaps, self._lenient = options, reaps, lenient
        self._plants = Table(plants, "the plants", dict_entries=True) if plants else None
        self._outer: Gate = gate.value
        passes = not reaps and bool(self._outer.level(options.tag))
        self.frame = Frame(Context(Harvester(options.tag, options.exclusive, passes)))
        self.token: Any = None
        self.mesh: Any = None
        self.records: dict[Name, Record] = {}
        self._seen: dict[Name, Sown] = {}
        self._filtered: set[Name] = set()
        self._used: dict[Table, set[Route]] = {}
        self._paths: dict[str, Sown] = {}
        self._scopes: dict[Name, Sown] = {}

    def run(self, f: Callable[[], Any]) -> Any:
        hooks.install()
        tag, plants = self.options.tag, self._plants
        level = Level.PROBE if self.token else Level.EDIT if plants else Level.READ
        inner = self._outer
        if self.options.exclusive:
            inner = Gate(thawed=inner.thawed).opened(tag, inner.level(tag))
        with contextlib.ExitStack() as stack:
            if plants:
                inner = inner.union(thawing(tag, plants.may_match))
                stack.enter_context(planting(tag, plants.may_match))
            stack.enter_context(gate(inner.opened(tag, level)))
            out = interpret(self.frame, f, self._prepare)
        if not self.options.ignore_missing:
            self._check_missing()
        for record in self.records.values():
            with blame(record.sown):
                record.check_complete()
        return out

    def reaped(self) -> dict[Name, Any]:
        """The value of each site that is reaped."""
        values = {}
        for name, record in self.records.items():
            if record.reaper is not None:
                tolerated = contextlib.suppress(*[Unlayable] * self._lenient)
                with blame(record.sown), tolerated, on_mesh(self.mesh):
                    values[name] = record.reaper.finish(self.frame, record)
        return values

    def forget_values(self) -> None:
        """Lets go of the values that ran through it, before the trace that they belong to ends."""
        self.frame, self.token = Frame(self.frame.context), None
        for record in self.records.values():
            record.token = None
            if record.reaper is not None:
                record.reaper.windows.clear()

    @contextlib.contextmanager
    def _prepare(self, frame: Frame, equation: Outermost) -> Iterator[None]:
        tallies = (tally for key, tally in equation.survey.items() if key is not None)
        uses = (use for tally in tallies for use in tally.uses)
        meshes = (explicit_mesh(use.info.avals, use.lanes, equation.values) for use in uses)
        mesh = next(filter(None, meshes), None)
        self.mesh = mesh or self.mesh
        # What we bind from here on, users' plants included, is for the harvests around this one.
        with gate(self._outer), on_mesh(mesh):
            self._fill(frame, equation)
            yield

    def _fill(self, frame: Frame, equation: Outermost) -> None:
        survey = equation.survey
        with on_mesh(frame.mesh):
            # Echoes come last, since they need to know how their sites ran.
            for key in sorted(survey, key=lambda key: isinstance(key, Echoes)):
                if key is None:
                    continue
                tally = survey[key]
                sown = tally.uses[0].info.sown
                with blame(sown):
                    if any(use.info.lost == TRANSPOSED for use in tally.uses):
                        self._refuse_transposed(sown)
                    record = self._record(sown, is_echo=isinstance(key, Echoes))
                    if record and isinstance(key, Echoes):
                        record.prepare_echoes(frame, tally)
                    elif record:
                        record.prepare(frame, tally, equation.direct)

    def _refuse_transposed(self, sown: Sown) -> None:
        name = sown.name
        if self._plants and self._plants.find(name, True) and self._passes_filters(name):
            raise Misfit(
                "it is transposed, by `jax.linear_transpose` or as a tangent in reverse mode, so "
                "its value is never computed. Leave it out of the plants, or use forward mode."
            )

    def _record(self, sown: Sown, is_echo: bool) -> Record | None:
        """The record of a site, made when it is first met. None if there is nothing to do."""
        name = sown.name
        if name in self._seen:
            return self.records.get(name)
        if is_echo:  # Its forward pass ran before the harvest, so only `on_grad` can apply.
            found = self._plants.find(name) if self._plants else []
            if not any(isinstance(match.value, OnGrad) for match in found):
                return None
        self._seen[name] = sown
        options = self.options
        if not self._passes_filters(name):
            self._filtered.add(name)
            return None
        is_dict = sown.tree.num_nodes > 1 and issubclass(sown.tree.node_data()[0], Mapping)
        plant = self._setting(self._plants, name, UNPLANTED, holds_dict=is_dict)
        settings = [
            self._setting(s, name) for s in (options.select, options.reduce, options.capacity)
        ]
        reaper = Reaper(*settings) if self._reaps and not is_echo else None
        if plant is UNPLANTED and reaper is None:
            return None
        self._check_path(sown)
        record = self.records[name] = Record(sown, plant, reaper, self._lenient)
        record.token = self.token
        return record

    def _passes_filters(self, name: Name) -> bool:
        allowlist, blocklist = self.options.allowlist, self.options.blocklist
        if blocklist is not None and (
            blocklist.find(name) if isinstance(blocklist, Table) else blocklist(name.path)
        ):
            return False
        if isinstance(allowlist, Table):
            return bool(self._find(allowlist, name))
        return allowlist is None or bool(allowlist(name.path))

    def _find(self, table: Table, name: Name, holds_dict: bool = False) -> list[Any]:
        found = table.find(name, holds_dict)
        self._used.setdefault(table, set()).update(match.route for match in found)
        return found

    def _setting(
        self, table: Any, name: Name, default: Any = None, holds_dict: bool = False
    ) -> Any:
        if not isinstance(table, Table):
            return default if table is None else table
        match = best(self._find(table, name, holds_dict), table.what)
        return match.value if match else default

    def _check_path(self, sown: Sown) -> None:
        scope, _ = name = sown.name
        other = self._paths.setdefault(name.path, sown)
        if other.name != name:
            raise Misfit(
                f"the site sown at {other.source} has the same path, with other `nest` scopes. "
                "Rename one of them."
            )
        scopes = [Name(scope[:i], scope[i]) for i in range(len(scope))]
        clashes = [self._scopes.get(name), *(r.sown for r in map(self.records.get, scopes) if r)]
        for clash in filter(None, clashes):
            raise Misfit(
                f"it clashes with site {clash.name.path!r} (sown at {clash.source}), since a name "
                "cannot also be a `nest` scope. Rename one of them."
            )
        self._scopes.update(dict.fromkeys(scopes, sown))

    def _check_missing(self) -> None:
        options = self.options
        tables = (self._plants, options.allowlist, options.select, options.reduce, options.capacity)
        for table in tables:
            if isinstance(table, Table):
                for route in table.routes(self._used.get(table, set())):
                    raise self._missing(table, route)
        if self._reaps and not self._seen:
            raise MissingSiteError(f"{self._no_sites()} {_ignore()}")

    def _missing(self, table: Table, route: Route) -> MissingSiteError:
        pattern = "/".join(route)
        cause = self._no_sites()
        filtered = [n for n in self._filtered if route in (m.route for m in table.find(n, True))]
        if filtered:
            cause = (
                f"{self._seen[min(filtered)]} would, but `allowlist` or `blocklist` leaves it out."
            )
        elif len(route) > 1 and any(name.path == pattern for name in self._seen):
            cause = "Nested dicts follow only `nest` scopes: use that path as one key."
        elif self._seen:
            sources = {name.path: sown.source for name, sown in self._seen.items()}
            near = ", ".join(f"{path!r} ({sources[path]})" for path in closest(pattern, sources))
            cause = f"The closest names are {near}."
        return MissingSiteError(f"{pattern!r} in {table.what} matches no site. {cause} {_ignore()}")

    def _no_sites(self) -> str:
        return (
            f"No site has the tag {self.options.tag!r}. Check the `tag` of your sows. Code holds "
            "no sites if it was compiled or exported ahead of time, runs in another thread, or was "
            "traced earlier outside `jh.sowing`."
        )


def _ignore() -> str:
    return f"Pass missing='ignore' if that is as you mean it. (Called at {caller()}.)"


def nested(values: Mapping[Name, Any]) -> dict[str, Any]:
    """Puts each value under its scopes."""
    result: dict[str, Any] = {}
    for (scopes, name), value in values.items():
        level = result
        for scope in scopes:
            level = level.setdefault(scope, {})
        level[name] = value
    return result
