"""Finds the equation that a name and a step stand for, by the rules of the append layout."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from jax.extend.core import Primitive

from .. import _jax
from .._base import MissingSiteError, UnsupportedError, caller, closest
from .._harvest import Executions, Matcher, Options, rounds
from .._interpreter import (
    NEVER,
    Claim,
    Extent,
    Handler,
    Lane,
    Survey,
    survey_equations,
    survey_jaxpr,
)
from .._jax import Aval, Jaxpr, Params
from .._program import (
    BodyAddress,
    BodyPath,
    EquationAddress,
    ShardMap,
    While,
    bodies_of,
    higher_order,
)
from .._runtime import (
    Execution,
    Misfit,
    Name,
    Rounding,
    Sown,
    Table,
    blame,
    describe,
    echo_p,
    sow_p,
)

_Step = tuple[int, ...]


class CutRequest(NamedTuple):
    """The arguments of `cut`.

    Attributes:
        among: The sites that `allowlist` and `blocklist` leave, or None for all.
    """

    pattern: str
    step: _Step
    tag: Hashable
    exclusive: bool
    among: frozenset[Name] | None = None

    @property
    def table(self) -> Table:
        return Table({self.pattern: True}, "`cut`")


class LocatedSow(NamedTuple):
    """A sow, and the maps around it."""

    address: EquationAddress
    sown: Sown
    avals: tuple[Aval, ...]
    lanes: tuple[Lane, ...]

    def __str__(self) -> str:
        lanes = f" under the maps {[lane.size for lane in self.lanes]}" * bool(self.lanes)
        return f"{describe(self.sown.tree, self.avals)}{lanes}"


@dataclasses.dataclass(frozen=True)
class _Sites(Handler):
    """Claims the sows of a tag by their names. The key of a site's echoes is its name, listed."""

    tag: Hashable

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive not in (sow_p, echo_p) or (sown := params["sown"]).tag != self.tag:
            return None
        if primitive is echo_p:
            return Claim((sown.name,), sown, may_hide=True)
        sown = sown.without_flag()
        execution = Execution(sown, tuple(avals[: sown.tree.num_leaves]))
        return Claim(sown.name, execution, execution.kind, may_hide=True)


def locate(jaxpr: Jaxpr, request: CutRequest) -> list[LocatedSow]:
    """The execution to cut at. There are several if it is in the branches of a `cond`."""
    survey = survey_jaxpr(jaxpr, handler := _Sites(request.tag))
    extent, uses = survey[name := _matching(survey, request)]
    site = Executions(uses[0].info.sown)
    with blame(site.sown):
        for use in uses:
            _check_plantable(use.info.sown, use.hidden_in, (name,) in survey)
        site.extent = extent
        site.add(uses)
        search = _SowSearch(handler, site.sown, request.step, site.layout(uses[0], True).append)
        found = search.indexed(jaxpr) if site.sown.mode == "append" else search.kept(jaxpr)
        if len(kinds := list(dict.fromkeys(map(str, found)))) > 1:
            raise Misfit(
                f"it is {kinds[0]} in one branch of a `cond`, and {kinds[1]} in another. Make "
                "them alike, or give them different names."
            )
    return found


def filtered(jaxpr: Jaxpr, request: CutRequest, options: Options) -> CutRequest:
    """The request, with the sites that a harvest with these options would have."""
    if options.allowlist is None and options.blocklist is None and not options.ignore_missing:
        return request
    matcher, sites = Matcher(options, None), _sites(survey_jaxpr(jaxpr, _Sites(request.tag)))
    among = frozenset(name for name, sown in sites.items() if matcher.meet(sown))
    matcher.check_missing(reaps=False)
    return request._replace(among=among)


def _sites(survey: Survey) -> dict[Name, Sown]:
    return {key: t.uses[0].info.sown for key, t in survey.items() if isinstance(key, Name)}


def _matching(survey: Survey, request: CutRequest) -> Name:
    """The one site that the pattern matches. An exact path beats any other match."""
    sites, among = _sites(survey), request.among
    for sown in sites.values():
        if sown.flaw and sown.flaw.allows == "unmatched" and among is None:
            raise _missing(sown.flaw.reason)
    table = request.table
    names = [name for name in sites if name.path == request.pattern]
    names = names or [name for name in sites if table.find(name)]
    if names and among is not None:
        first, names = names[0], [name for name in names if name in among]
        if not names:
            raise _missing(
                f"{sites[first]} matches {request.pattern!r} in `cut`, but `allowlist` or "
                "`blocklist` leaves it out."
            )
    if len(names) == 1:
        return names[0]
    sources = {name.path: sown.source for name, sown in sites.items()}
    if names:
        shown = ", ".join(f"{name.path!r} ({sites[name].source})" for name in names[:5])
        raise _missing(
            f"{request.pattern!r} matches {len(names)} sites, and `cut` needs one: {shown}"
            f"{', ...' * (len(names) > 5)}. Give the whole path of one."
        )
    near = ", ".join(f"{path!r} ({sources[path]})" for path in closest(request.pattern, sources))
    hint = f"The closest names are {near}."
    if not sites:
        hint = (
            f"No site has the tag {request.tag!r}. A model without sows needs `jh.tap` inside the "
            "cut: `jh.cut(jh.tap(model), name)`. If it has sows, check their `tag`."
        )
    raise _missing(f"{request.pattern!r} in `cut` matches no site. {hint}")


def _missing(message: str) -> MissingSiteError:
    return MissingSiteError(f"{message} (Called at {caller()}.)")


def _check_plantable(sown: Sown, hidden_in: str, is_echoed: bool) -> None:
    if sown.flaw:
        raise Misfit(sown.flaw.reason)
    if hidden_in:
        raise _cannot_enter(sown, f"`{hidden_in}`")
    if is_echoed or sown.ticketed or sown.differentiated:
        raise UnsupportedError(
            f"{sown} is under a derivative inside the function, and so cannot be cut: a new value "
            "would have to change its derivatives too. Differentiate outside the `cut`, or use "
            f"`jh.plant`. (Called at {caller()}.)"
        )
    if sown.frozen or not sown.editable:
        raise Misfit(
            "it was traced before this cut was known, and its result has been used as it was. "
            "Trace it inside the `cut`, or under `jh.sowing` with JAX arrays as the value."
        )
    if sown.rounding >= Rounding.KEPT_BESIDE:
        raise rounds("a cut")


def _cannot_enter(sown: Sown, construct: str) -> UnsupportedError:
    return UnsupportedError(
        f"{sown} is inside {construct}, which cannot be cut in two. Cut where the value goes in "
        f"or comes out, or use `jh.plant`. (Called at {caller()}.)"
    )


_UNKNOWN_LAST = (
    "it is cut at the execution that a reap would keep, but which that is depends on data. Use "
    "mode='append', and choose a `step`."
)


class _Inside(NamedTuple):
    """The way to a body.

    Attributes:
        has_others: Whether code outside the body has further rows on the same axis: later ones
            for a search by row, and earlier ones for a search of the last.
    """

    path: BodyPath = ()
    lanes: tuple[Lane, ...] = ()
    has_others: bool = False


class _SowSearch:
    """Walks down to the sows that one execution of a site may be."""

    def __init__(self, handler: Handler, sown: Sown, step: _Step, axes: Sequence[Any]) -> None:
        self._handler, self._sown, self._name, self._step = handler, sown, sown.name, step
        self._axes = f"[{', '.join('?' if size is None else str(size) for size in axes)}]"

    def indexed(self, jaxpr: Jaxpr) -> list[LocatedSow]:
        """The execution of an append site that `step` indexes."""
        row = self._row(self._extent(jaxpr).rows, self._step)
        if not (found := list(self._in_row(jaxpr, row, self._step[1:], _Inside()))):
            raise self._misfit("is out of range in every branch")
        return found

    def kept(self, jaxpr: Jaxpr) -> list[LocatedSow]:
        """The execution of any other site that a reap keeps."""
        if self._step:
            raise Misfit(
                f"its mode is {self._sown.mode!r}, so it has no append axes for `step` to index. "
                "Leave `step` out, or use mode='append'."
            )
        if self._sown.mode == "cond_clobber" and self._extent(jaxpr).most > 1:
            raise Misfit(_UNKNOWN_LAST)
        if not (found := list(self._last(jaxpr, _Inside()))):
            raise Misfit("it is only in code that never runs, such as a loop of no steps.")
        return found

    def _row(self, rows: Any, step: _Step) -> int:
        if not step:
            raise self._misfit("has too few indices. Give an integer for each axis")
        if type(rows) is not int:
            if step[0] < 0:
                raise self._misfit("counts back from an end that is not known. Count from 0")
            return step[0]
        if not -rows <= step[0] < rows:
            raise self._misfit(f"is out of range on an axis of {rows} rows")
        return step[0] % rows

    def _in_row(
        self, jaxpr: Jaxpr, row: int, deeper: _Step, inside: _Inside
    ) -> Iterator[LocatedSow]:
        """One of the rows of a jaxpr. `deeper` indexes the axes within that row."""
        holders = self._holders(jaxpr)
        for i, eqn, extent in holders:
            if type(extent.rows) is int and row >= extent.rows:
                row -= extent.rows
                continue
            if eqn.primitive is sow_p:
                if deeper:
                    raise self._misfit("has too many indices. Give one for each axis")
                yield self._found(i, eqn, inside)
                return
            inside = inside._replace(has_others=inside.has_others or i != holders[-1][0])
            bodies = self._entered(i, eqn, inside, row)
            if not bodies[0][0].repeats:
                for body, further in bodies:
                    yield from self._in_row(body.jaxpr, row, deeper, further)
            elif inside.has_others and type(extent.rows) is not int:
                raise self._undecided(f"the `{eqn.primitive.name}` at {_jax.user_line(eqn)}")
            else:
                yield from self._in_step(bodies, deeper)
            return
        if inside.has_others:
            raise self._undecided("a branch of a `cond`")

    def _in_step(self, bodies: list[tuple[Any, _Inside]], step: _Step) -> Iterator[LocatedSow]:
        """One step of a loop. In a `while`, the rows of its test come before those of its body."""
        extents = [self._extent(body.jaxpr) for body, _ in bodies]
        whole = extents[0] if len(extents) == 1 else extents[0].then(extents[1])
        is_tested = len(extents) > 1 and extents[0] != NEVER  # Then the last step has no body.
        row = 0 if whole.single else self._row(None if is_tested else whole.rows, step)
        for (body, inside), extent in zip(bodies, extents, strict=True):
            if type(extent.rows) is int and row >= extent.rows:
                row -= extent.rows
                continue
            inside = inside._replace(has_others=body.kind == "test" and extents[-1] != NEVER)
            yield from self._in_row(body.jaxpr, row, step if whole.single else step[1:], inside)
            return
        raise self._misfit(f"is out of range on an axis of at most {whole.rows} rows")

    def _last(self, jaxpr: Jaxpr, inside: _Inside) -> Iterator[LocatedSow]:
        """The last execution to run."""
        holders = [(i, eqn) for i, eqn, extent in self._holders(jaxpr) if extent.most]
        if not holders:
            if inside.has_others:
                raise Misfit(_UNKNOWN_LAST)
            return
        (i, eqn), has_others = holders[-1], inside.has_others or len(holders) > 1
        if eqn.primitive is sow_p:
            yield self._found(i, eqn, inside)
            return
        if isinstance(higher_order(eqn.primitive), While):
            raise Misfit(_UNKNOWN_LAST)
        step = 0 if eqn.params.get("reverse") else -1
        for body, further in self._entered(i, eqn, inside, step):
            has_earlier = has_others or (body.repeats and eqn.params["length"] != 1)
            yield from self._last(body.jaxpr, further._replace(has_others=has_earlier))

    def _extent(self, jaxpr: Jaxpr) -> Extent:
        tally = survey_jaxpr(jaxpr, self._handler).get(self._name)
        return tally.extent if tally else NEVER

    def _holders(self, jaxpr: Jaxpr) -> list[tuple[int, Any, Extent]]:
        """The equations that hold the site, with their indices and extents."""
        pairs = zip(
            _jax.parts(jaxpr)[0].eqns, survey_equations(jaxpr, self._handler)[1], strict=True
        )
        return [(i, e, s[self._name].extent) for i, (e, s) in enumerate(pairs) if self._name in s]

    def _found(self, i: int, eqn: Any, inside: _Inside) -> LocatedSow:
        avals = tuple(var.aval for var in eqn.outvars)
        return LocatedSow(EquationAddress(inside.path, i), eqn.params["sown"], avals, inside.lanes)

    def _entered(self, i: int, eqn: Any, inside: _Inside, step: int) -> list[tuple[Any, _Inside]]:
        """The bodies of an equation and the ways to them, at this step if it is a loop."""
        bodies, how = bodies_of(eqn), higher_order(eqn.primitive)
        if not bodies or bodies[0].kind == "custom" or isinstance(how, ShardMap):
            custom = "a function with a custom derivative"
            raise _cannot_enter(self._sown, "a `shard_map`" if type(how) is ShardMap else custom)
        lanes = (*inside.lanes, eqn.params["lane"]) if bodies[0].kind == "map" else inside.lanes
        places = (BodyAddress(i, n, step if b.repeats else None) for n, b in enumerate(bodies))
        return [
            (body, inside._replace(path=(*inside.path, at), lanes=lanes))
            for body, at in zip(bodies, places, strict=True)
        ]

    def _undecided(self, where: str) -> Misfit:
        return self._misfit(
            f"may fall in {where} or after it, as data decides. Give the later executions another "
            "name"
        )

    def _misfit(self, fault: str) -> Misfit:
        step = self._step[0] if len(self._step) == 1 else self._step
        return Misfit(f"it has the append axes {self._axes}, and step={step} {fault}.")
