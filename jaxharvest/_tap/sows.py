"""Puts a `sow` at each execution that the search has found.

A derivative may run a custom rule in the place of its function. That rule is traced only later, so
it is wrapped, to be searched and given the same sows then.
"""

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Var

from .. import _jax
from .._interpreter import partial_jvp
from .._jax import Jaxpr
from .._program import Insertion, Substitution, insert
from .._runtime import Flaw, Sown, sow_p
from .found import COLON, Found
from .patterns import Patterns
from .search import SiteSearch
from .surroundings import Provenance, Surroundings, ValueAge


def with_sows(
    jaxpr: Jaxpr, patterns: Patterns, search: SiteSearch, sows: Sequence[Sequence[Sown]]
) -> Jaxpr:
    """The jaxpr that was searched, with these sows for each execution that was found."""
    edits: list[Insertion | Substitution] = [
        Insertion(found.path, found.gap, _MakeSow(_for_execution(sown, found)))
        for found, own in zip(search.found, sows, strict=True)
        for sown in own
    ]
    for call in search.custom_calls:
        sites = collections.defaultdict(list)
        for i in call.found:
            sites[search.found[i].name].append(tuple(sows[i]))
        listed = tuple((name, tuple(executions)) for name, executions in sites.items())
        edits.append(Substitution(call.path, call.eqn, _TapRule(call.around, patterns, listed)))
    return insert(jaxpr, edits) if edits else jaxpr


def _for_execution(sown: Sown, found: Found) -> Sown:
    """A site's sow, with the structure and the flaw of one execution."""
    sown = sown.but(tree=found.tree, flaw=None)
    return _flawed(sown, found.flaw) if found.flaw else sown


def _flawed(sown: Sown, flaw: Flaw) -> Sown:
    tree = sown.tree if flaw.allows == "read" else jax.tree.structure(None)
    return sown.but(tree=tree, flaw=flaw, editable=False, saved=False)


@dataclasses.dataclass(frozen=True)
class _MakeSow:
    sown: Sown

    def __call__(self, beside: Any, atoms: list[Any]) -> Any:
        atoms = atoms[: self.sown.tree.num_leaves]
        outs = [Var(atom.aval) for atom in atoms] if self.sown.editable else []
        return _jax.new_eqn(beside, sow_p, atoms, outs, sown=self.sown)


@dataclasses.dataclass(frozen=True)
class _TapRule:
    """Gives a custom rule the sites of its function, wherever it runs the same scopes.

    Attributes:
        sites: For each name that was found in the function, the sows of each of its executions.
    """

    around: Surroundings
    patterns: Patterns
    sites: tuple[tuple[str, tuple[tuple[Sown, ...], ...]], ...]

    def __call__(self, original: Any, edited: Any) -> Any:
        if original.primitive is not _jax.hi_primitive_p:
            with _jax.wanted_arguments(self.patterns.arguments):
                return edited.replace(params=_jax.map_rule(edited.params, _TapRule._tapped, self))
        return (
            edited if edited.primitive is original.primitive else self._refusing(original, edited)
        )

    def _tapped(self, rule: Jaxpr) -> Jaxpr:
        sites = {name: itertools.cycle(executions) for name, executions in self.sites}
        count = len(_jax.parts(rule)[0].invars)
        ages = (*self.around.ages, *[ValueAge(Provenance.CONSTANT)] * count)[:count]
        search = self.patterns.search().run(rule, self.around._replace(ages=ages))
        # A rule may run the scopes under another outer scope, as Equinox's loops do.
        names = {found.name for found in search.found}
        renamed = {self._without_outermost(name): name for name in sites.keys() - names}
        for name in names - sites.keys():
            if original := renamed.get(self._without_outermost(name)):
                sites[name] = sites[original]
        sows = [next(sites[found.name]) if found.name in sites else () for found in search.found]
        return with_sows(rule, self.patterns, search, sows)

    def _without_outermost(self, name: str) -> str:
        """A name inside the function, less the first scope that the function opens."""
        inside = name.removeprefix(self.around.scope.text).lstrip("/")
        return re.sub(f"^[^/{COLON}]+(?=[/{COLON}])", "", inside)

    def _refusing(self, original: Any, edited: Any) -> Any:
        """A high-level primitive, such as `custom_root`, has become a call of its expansion.

        This gives it back its derivative. That cannot be edited, so it refuses the sites.
        """
        expansion = edited.params["call_jaxpr"]
        call = jax.custom_jvp(lambda *xs: _jax.evaluate(expansion, *xs))
        flaw = Flaw(
            "nothing",
            f"it is inside JAX's `{_jax.hi_primitive_kind(original.params)}`, whose derivative "
            "`tap` cannot enter. Differentiate outside the harvest, or leave the site out.",
        )

        @call.defjvp
        def rule(xs: Sequence[Any], dots: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            sows = (sown for _, executions in self.sites for own in executions for sown in own)
            for sown in dict.fromkeys(sows):
                sow_p.bind(sown=_flawed(sown, flaw))
            bind = functools.partial(original.primitive.bind, **original.params)
            return partial_jvp(bind, xs, dots)

        return edited.replace(
            params={"call_jaxpr": _jax.trace(call, expansion.in_avals, expansion)}
        )
