"""Matches the names that a program offers with `tap`'s patterns, and explains a failure."""

import re
from collections.abc import Collection, Iterable

from .._base import closest
from .._runtime import Globs
from .search import COLON, OPERATION, SiteSearch

_FUSED = "scaled_dot_product_attention"


class Patterns:
    """Patterns over the names of scopes. Only one with a colon matches a name with a suffix."""

    def __init__(self, patterns: Iterable[str]) -> None:
        self.all = list(dict.fromkeys(patterns))
        self._spelt: dict[str, list[str]] = {}
        for pattern in self.all:
            for spelling in (_as_scope(pattern), *_with_suffix(pattern)):
                self._spelt.setdefault(spelling, []).append(pattern)
        self._globs = Globs(self._spelt)
        self._matches: dict[str, list[str]] = {}
        self.suffixes = [s.rpartition(COLON)[2] for s in self._spelt if COLON in s]

    def __hash__(self) -> int:
        return hash(tuple(self.all))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Patterns) and self.all == other.all

    def search(self) -> SiteSearch:
        equations = any(not re.fullmatch(r"(in|out)\d*", suffix) for suffix in self.suffixes)
        return SiteSearch(lambda name: bool(self.matching(name)), bool(self.suffixes), equations)

    def matching(self, name: str) -> list[str]:
        if name not in self._matches:
            self._matches[name] = self._matching(name)
        return self._matches[name]

    def _matching(self, name: str) -> list[str]:
        if OPERATION in name:
            return [p for p in self._matching(name.replace(OPERATION, "")) if "::" in p]
        name = name if COLON in name else _as_scope(name)
        spellings = dict.fromkeys([name, *self._globs.matching(name)])
        spellings = {s: None for s in spellings if (COLON in s) == (COLON in name)}
        found = (pattern for spelling in spellings for pattern in self._spelt.get(spelling, ()))
        _, colon, suffix = name.rpartition(COLON)
        if colon and suffix in ("while", "scan"):  # `:while*` is for carries, not for results.
            return [pattern for pattern in found if pattern.rpartition(":")[2] == suffix]
        return list(found)


def _as_scope(text: str) -> str:
    """Hides a double colon, which is part of a name: `*:in*` must not match `aten::index`."""
    return text.replace("::", "\1")


def _with_suffix(pattern: str) -> list[str]:
    """The globs for a pattern read as `scope:suffix`. `a/**:in` needs two: `a/**/*:in`, `a:in`."""
    scope, colon, suffix = pattern.rpartition(":")
    if not colon or "/" in suffix:
        return []
    outer, _, last = scope.rpartition("/")
    if last != "**":
        return [f"{scope}{COLON}{suffix}"]
    return [f"{scope}/*{COLON}{suffix}", *_with_suffix(f"{outer}:{suffix}")]


def shown(name: str) -> str:
    return name.replace(COLON, ":").replace(OPERATION, "")


def why_unmatched(pattern: str, names: Collection[str]) -> str:
    """The message for a pattern that matches none of these names."""
    spelt = {
        shown(name): name
        for name in names
        if (":" in shown(name) if ":" in pattern else COLON not in name)
        and (OPERATION not in name or "::" in pattern)
    }
    candidates = list(spelt)
    start = f"{pattern!r} in the `scopes` of `tap` matches no scope."
    if re.search("softmax|matmul|pattern", pattern) and any(_FUSED in name for name in names):
        return (
            f"{start} The model calls `{_FUSED}`, which gives no attention pattern. Load a Hugging "
            'Face model with `attn_implementation="eager"`.'
        )
    if not candidates:
        return (
            f"{start} The function has none that computes on JAX arrays. An NNX or Equinox model "
            "gets scopes for its submodules from `jh.add_scopes`, and other code from "
            "`jax.named_scope`. Or tap a primitive or a loop, such as ':dot_general' or ':while0'. "
            "For a symbolic input, pass a `jax.ShapeDtypeStruct` to `jh.sites`."
        )
    # A name that fits but for its outer scopes or its ending is likelier than one spelt alike.
    scope, colon, suffix = pattern.lower().partition(":")
    looser = Patterns([f"**/{scope}/**:{suffix}*" if colon else f"**/{scope}*"])
    near = [name for name in candidates if looser.matching(spelt[name].lower())][:5]
    if pattern.startswith("**/"):
        depth = pattern.count("/")
        endings = {"/".join(name.split("/")[-depth:]): name for name in reversed(candidates)}
        near += map(endings.__getitem__, closest(pattern.removeprefix("**/"), endings))
    near = list(dict.fromkeys(near + closest(pattern, candidates)))[:5]
    return (
        f"{start} The closest are {', '.join(map(repr, near))}. A layer that computes "
        "nothing, such as dropout in evaluation, needs its name in full or `{name: pattern}`. A "
        "`named_scope` has no site if it computes nothing, or ends in `float`, `math` or the like."
    )
