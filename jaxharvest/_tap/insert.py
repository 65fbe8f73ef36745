"""Adds sows to a jaxpr. No type changes, so every equation keeps its parameters but for bodies."""

import collections
import functools
import itertools
import re
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import DropVar, Var
from jax.extend.core.primitives import closed_call_p

from .. import _jax
from .._host import note_p
from .._interpreter import partial_jvp
from .._jax import Jaxpr
from .._program import bodies_of, higher_order
from .._runtime import Flaw, Sown, sow_effect, sow_p
from .flow import key_of
from .naming import Patterns
from .search import COLON, Found, Place, Search, Spot, Step


class InRule(NamedTuple):
    """The sites of a function with a custom rule, which JAX may run in its place.

    Attributes:
        sites: For each name that was found in the function, the sows of each of its executions.
    """

    place: Place
    patterns: Patterns
    sites: tuple[tuple[str, tuple[tuple[Sown, ...], ...]], ...]


class Edit(NamedTuple):
    """What to add to one jaxpr. It is a cache key."""

    sows: tuple[tuple[Spot, Sown], ...] = ()
    bodies: tuple[tuple[Step, "Edit"], ...] = ()
    rules: tuple[tuple[int, InRule], ...] = ()


def _for_execution(sown: Sown, found: Found) -> Sown:
    """A site's sow, with the structure and the flaw of one execution."""
    value = (0,) * len(found.avals) if found.is_tuple else 0
    sown = sown.but(tree=jax.tree.structure(value), flaw=None)
    return _flawed(sown, found.flaw) if found.flaw else sown


def _flawed(sown: Sown, flaw: Flaw) -> Sown:
    tree = sown.tree if flaw.allows == "read" else jax.tree.structure(None)
    return sown.but(tree=tree, flaw=flaw, editable=False, saved=False)


def tapped(
    jaxpr: Jaxpr, patterns: Patterns, search: Search, sows: Sequence[Sequence[Sown]]
) -> Jaxpr:
    """The jaxpr that was searched, with these sows for each execution that was found."""
    items: list[tuple[tuple[Step, ...], Any, Any]] = [
        (found.route, found.spot, _for_execution(sown, found))
        for found, own in zip(search.found, sows, strict=True)
        for sown in own
    ]
    for ruled in search.ruled:
        sites = collections.defaultdict(list)
        for i in ruled.found:
            sites[search.found[i].name].append(tuple(sows[i]))
        listed = tuple((name, tuple(executions)) for name, executions in sites.items())
        items.append((ruled.route, ruled.eqn, InRule(ruled.place, patterns, listed)))
    return _edited(jaxpr, _as_edit(items), _jax.keeping_scopes.value) if items else jaxpr


def _as_edit(items: Iterable[tuple[tuple[Step, ...], Any, Any]]) -> Edit:
    sows: list[Any] = []
    rules: list[Any] = []
    inside = collections.defaultdict(list)
    for route, where, what in items:
        if route:
            inside[route[0]].append((route[1:], where, what))
        else:
            (rules if isinstance(what, InRule) else sows).append((where, what))
    bodies = tuple((step, _as_edit(items)) for step, items in inside.items())
    return Edit(tuple(sows), bodies, tuple(rules))


# An edited body lives as long as the original, so JAX compiles it no more often.
@_jax.weak_cache(maxsize=None, trace_context_in_key=False)
def _cached(jaxpr: Jaxpr, edit: Edit) -> Jaxpr:
    return _edited(jaxpr, edit)


def _edited(jaxpr: Jaxpr, edit: Edit, keeps_notes: bool = True) -> Jaxpr:
    """Notes are needed only by a further `tap` around this one."""
    inner, _ = _jax.parts(jaxpr)
    sows: dict[int, list[tuple[Spot, Sown]]] = collections.defaultdict(list)
    bodies: dict[int, dict[int, Edit]] = collections.defaultdict(dict)
    for spot, sown in edit.sows:
        sows[spot.at].append((spot, sown))
    for step, body in edit.bodies:
        bodies[step.eqn][step.body] = body
    rules, outvars = dict(edit.rules), list(inner.outvars)
    sown_keys = {key for spot, _ in edit.sows for keys in spot.keys for key in keys}
    current: dict[Hashable, Any] = {}  # What now stands for a variable.
    expiring: dict[int, list[dict[Hashable, Any]]] = collections.defaultdict(list)
    eqns: list[Any] = []

    def read(atoms: Iterable[Any]) -> list[Any]:
        return [current.get(key_of(atom), atom) for atom in atoms]

    def sow(spot: Spot, atoms: list[Any], sown: Sown) -> list[Any]:
        atoms = atoms[: sown.tree.num_leaves]
        outs = [Var(atom.aval) for atom in atoms] if sown.editable else []
        # It takes the context of the scope's first equation if it is an input, else of its last.
        at = spot.at if spot.until is not None else max(spot.at - 1, 0)
        beside = inner.eqns[at] if inner.eqns else None
        eqns.append(_jax.new_eqn(beside, sow_p, atoms, outs, sown=sown))
        return outs

    for i, eqn in enumerate([*inner.eqns, None]):
        for before in reversed(expiring.pop(i, ())):
            current.update(before)
        for spot, sown in sows.get(i, ()):
            if spot.carry is not None:
                continue
            outs = sow(spot, read(group[-1] for group in spot.atoms), sown)
            for out, keys, atoms in zip(outs, spot.keys, spot.atoms, strict=False):
                if spot.until is not None:
                    expiring[spot.until].append(dict(zip(keys, read(atoms), strict=True)))
                current.update(dict.fromkeys(keys, out))
        if eqn is None:
            break
        if eqn.primitive is note_p and not keeps_notes:
            continue
        if dropped := [v for v in eqn.outvars if type(v) is DropVar and v in sown_keys]:
            current.update((var, Var(var.aval)) for var in dropped)
            eqn = eqn.replace(outvars=read(eqn.outvars))
        if any(key_of(atom) in current for atom in eqn.invars):
            eqn = eqn.replace(invars=read(eqn.invars))
        if i in bodies:
            eqn = _with_edited_bodies(eqn, bodies[i])
        if i in rules:
            eqn = eqn.replace(params=_jax.map_rule(eqn.params, _tapped_rule, rules[i]))
        eqns.append(eqn)
    outvars = read(outvars)
    for spot, sown in edit.sows:
        if spot.carry is not None:
            outs = sow(spot, outvars[: spot.carry], sown)
            outvars[: len(outs)] = outs
    return _jax.with_equations(jaxpr, eqns, outvars, sow_effect)


def _with_edited_bodies(eqn: Any, edits: dict[int, Edit]) -> Any:
    bodies = bodies_of(eqn)
    if eqn.primitive is _jax.hi_primitive_p:
        return _expanded(eqn, bodies[0].jaxpr, edits[0])
    jaxprs = [_cached(b.jaxpr, edits[i]) if i in edits else b.jaxpr for i, b in enumerate(bodies)]
    how = higher_order(eqn.primitive)
    assert how is not None
    return how.with_bodies(eqn, jaxprs).replace(effects=eqn.effects | {sow_effect})


def _tapped_rule(how: InRule, jaxpr: Jaxpr) -> Jaxpr:
    """Where the rule runs a scope of its function, that is the same site."""
    sites = {name: itertools.cycle(executions) for name, executions in how.sites}
    count = len(_jax.parts(jaxpr)[0].invars)
    place = how.place._replace(ages=(*how.place.ages, *[(0, 0)] * count)[:count])
    search = how.patterns.search().run(jaxpr, place)
    # A rule may run them under another outer scope, as Equinox's loops do.
    names = {found.name for found in search.found}
    renamed = {_without_outermost(name, how.place): name for name in sites.keys() - names}
    for name in names - sites.keys():
        if original := renamed.get(_without_outermost(name, how.place)):
            sites[name] = sites[original]
    sows = [next(sites[found.name]) if found.name in sites else () for found in search.found]
    return tapped(jaxpr, how.patterns, search, sows)


def _without_outermost(name: str, place: Place) -> str:
    """A name in a function with a custom rule, less the first scope that the function opens."""
    inside = name.removeprefix(place.path.text).lstrip("/")
    return re.sub(f"^[^/{COLON}]+(?=[/{COLON}])", "", inside)


def _expanded(eqn: Any, expansion: Jaxpr, edit: Edit) -> Any:
    """A high-level primitive, such as `custom_root`, as a function that keeps its derivative."""
    call = jax.custom_jvp(lambda *xs: _jax.evaluate(_cached(expansion, edit), *xs))
    original = functools.partial(eqn.primitive.bind, **eqn.params)
    flaw = Flaw(
        "nothing",
        f"it is inside JAX's `{_jax.hi_primitive_kind(eqn.params)}`, whose derivative `tap` "
        "cannot enter. Differentiate outside the harvest, or leave the site out.",
    )

    @call.defjvp
    def rule(xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        for sown in dict.fromkeys(_sows_in(edit)):
            sow_p.bind(sown=_flawed(sown, flaw))
        return partial_jvp(original, xs, dots)

    jaxpr = _jax.trace(call, expansion.in_avals, expansion)
    effects = eqn.effects | {sow_effect}
    return eqn.replace(primitive=closed_call_p, params={"call_jaxpr": jaxpr}, effects=effects)


def _sows_in(edit: Edit) -> list[Sown]:
    inner = (sown for _, body in edit.bodies for sown in _sows_in(body))
    return [*(sown for _, sown in edit.sows), *inner]
