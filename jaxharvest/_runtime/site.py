"""Describes a site and its executions without their values, and words the errors about one."""

import dataclasses
import enum
from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import jax

from .._base import HarvestError, SiteError, UsageError
from .._interpreter import Lane, Length, Settings, Size, Use, current, is_wide
from .._jax import Aval

MODES = ("strict", "append", "clobber", "cond_clobber")
DEFAULT_TAG = "intermediates"

# Why an echo has no ticket: its sow ran in another copy of the code, or was transposed and never
# ran, or ran only after the inverse around it was complete, or is in a differentiated
# `reversible_scan`.
REPLAYED, TRANSPOSED, INVERTED, REVERSED = "replayed", "transposed", "inverted", "reversed"


class Name(NamedTuple):
    """A site's name, under the scopes of the `nest`s around it."""

    scope: tuple[str, ...]
    name: str

    @property
    def path(self) -> str:
        return "/".join((*self.scope, self.name)) if self.scope else self.name


class Flaw(NamedTuple):
    """Why a site cannot be planted, or not even read: `tap` found it unclear, or JAX transposed it.

    An `"unmatched"` flaw marks no real site, but a pattern of `tap` that matched nothing.
    """

    allows: Literal["read", "nothing", "unmatched"]
    reason: str


class Rounding(enum.IntEnum):
    """What 32 bits do to a site's value, if Python or NumPy would go on with it in 64."""

    NONE = 0
    UNUSED = 1  # The host computed it, and only JAX goes on with it.
    HARMLESS = 2
    KEPT_BESIDE = 3  # It needs its digits. Those of the elements that are not edited are kept.
    LOST = 4


@dataclasses.dataclass(unsafe_hash=True, slots=True)  # Never changed, but `frozen` is slow to make.
class Sown:
    """One call of `sow`: the parameter of our primitives.

    Attributes:
        absolute: Whether further scopes are dropped.
        editable: Whether the equation has results. It has none if nobody was planting when it was
            traced, and then cannot get in the way of any transformation.
        frozen: Whether `sow` gave Python or NumPy leaves back as they were, ignoring its results.
        saved: Whether remat must save its results, so that their whole gradient reaches it.
        ticketed: Whether it has a last result, the ticket, which tells its echoes where it ran.
        differentiated: Whether a derivative has been taken through it already.
        in_rule: Whether a custom JVP rule sowed it, so that its value may be a tangent.
        settings: JAX's options where it was sown, which hold for users' functions of it.
        parted: If a cut left its rows of unequal lengths, the reason and the cure.
        flagged: Whether its tree is a pair of the site's value and a boolean, which a harvest sets
            at each execution that it edits or probes. A view needs its inverse only there.
        hiding: The `hiding_digits` of its value, if the host's digits go on beside the site.
        no_gradient: If it can be planted but has no gradient, the reason and the cure.
    """

    name: Name
    tag: Hashable
    mode: str
    tree: Any
    source: str
    absolute: bool = False
    editable: bool = False
    frozen: bool = False
    saved: bool = False
    ticketed: bool = False
    differentiated: bool = False
    flaw: Flaw | None = None
    in_rule: bool = False
    settings: Settings = dataclasses.field(default_factory=current)
    parted: str = ""
    flagged: bool = False
    rounding: Rounding = Rounding.NONE
    hiding: bytes = b""
    no_gradient: str = ""

    def __str__(self) -> str:
        return f"Site {self.name.path!r} (sown at {self.source})"

    def __repr__(self) -> str:
        return f"{self.name.path!r}[{self.tag!r}, {self.mode}]"

    def without_flag(self) -> "Sown":
        """The site as users see it."""
        return self.but(tree=self.tree.children()[0], flagged=False) if self.flagged else self

    def but(self, **changes: Any) -> "Sown":
        return dataclasses.replace(self, **changes)


class Execution(NamedTuple):
    """A sow, with the types of its leaves on one lane."""

    sown: Sown
    avals: tuple[Aval, ...]
    pred: Aval = None
    lost: str = ""  # For an echo, why it cannot know where its sow ran.
    flagged: bool = False  # For an echo, whether its sow is, since `sown` is without the flag.

    def __str__(self) -> str:
        return str(self.sown)

    @property
    def types(self) -> tuple[Any, tuple[Aval, ...]]:
        return self.sown.tree, self.avals

    @property
    def kind(self) -> Hashable:
        """Equal for executions that can be stacked."""
        return self.sown.tree, *((aval.shape, aval.dtype) for aval in self.avals)

    @property
    def is_wide(self) -> bool:
        """Whether it runs with 64-bit types. A tapped site shows that only by its dtype."""
        return self.sown.settings[0] or is_wide(self.avals)

    @property
    def settings(self) -> Settings:
        return self.is_wide, *self.sown.settings[1:]


class Layout(NamedTuple):
    """The axes that lead a site's reaped value.

    Attributes:
        append: The size of each append axis, or None if that depends on data.
        complete: Whether the program has ended. Until then the first append axis may grow.
        length: What that axis will have grown to, for the indices that count from its end.
    """

    lanes: tuple[Lane, ...]
    append: tuple[Size, ...]
    complete: bool = False
    length: Length | None = None

    @property
    def shape(self) -> tuple[Size, ...]:
        return (*(lane.size for lane in self.lanes), *self.append)

    def is_growing(self, axis: int) -> bool:
        return not self.complete and bool(self.append) and axis == len(self.lanes)

    def describe(self, shape: Sequence[Size] = ()) -> str:
        """The reaped shape of a leaf, for messages."""
        sizes = [
            "?" if size is None else f"{size}+" if self.is_growing(axis) else str(size)
            for axis, size in enumerate(self.shape)
        ]
        return f"[{', '.join([*sizes, *map(str, shape)])}]"


class Misfit(Exception):  # noqa: N818
    """An error about a site, from code that does not know which. `blame` adds the site's name."""


class Unlayable(Misfit):
    """A site's executions cannot be laid out as one array. `sites` lists it all the same."""


def unlike(one: tuple[str, Use], other: tuple[str, Use]) -> Unlayable:
    first, second = (f"{what} (sown at {use.info.sown.source})" for what, use in (one, other))
    return Unlayable(
        f"its executions differ: one is {first}, and another {second}. Give them different names "
        "or scopes with `jh.nest`, or make them alike with `reduce`. For tapped sites, narrow "
        "the `scopes`, or use `jh.tap(f, {name: pattern}, split=True)`."
    )


class blame(NamedTuple):  # noqa: N801
    """A context that names a site in the errors raised in it. A generator would be slower."""

    sown: Sown

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        if isinstance(error, Misfit):
            raise SiteError(f"{self.sown}: {error}") from None
        if isinstance(error, Exception) and not isinstance(error, HarvestError):
            error.add_note(f"{self.sown} was being planted or reaped. Its functions may be traced.")


def describe(tree: Any, avals: Sequence[Any]) -> str:
    """A value's structure and types, such as `{'k': float32[2,3]}`."""
    leaves = (_Text(f"{a.dtype}[{','.join(map(str, a.shape))}]") for a in avals)
    try:
        return repr(jax.tree.unflatten(tree, leaves))
    except Exception:  # A custom node may accept only arrays.
        return f"{tree} of {describe(jax.tree.structure(list(avals)), avals)}"


class _Text(str):
    __repr__ = str.__str__


def check_name(name: Any, what: str) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f"{what} must be a non-empty string, but got {name!r:.60}.")


def checked_tag(tag: Any) -> Hashable:
    try:
        hash(tag)
    except TypeError:
        raise UsageError(
            f"A tag must be hashable, such as a string, but got {tag!r:.60}."
        ) from None
    return tag
