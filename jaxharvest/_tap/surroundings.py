"""What the search of a jaxpr looks for, and what it knows of the code around that jaxpr."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .._frameworks import Path
from .._program import BodyPath
from .._runtime import Flaw
from . import flaws
from .counting import Numbering, ScopeTally
from .runs import ScopeRun


class Query(NamedTuple):
    """What is looked for.

    Attributes:
        matching: Gives the patterns that match a name.
        suffixes: Whether to look for names with a colon.
        equations: Whether those include the names of primitives and loops.
        arguments: The suffixes that may name arguments.
    """

    matching: Callable[[str], list[str]]
    suffixes: bool
    equations: bool
    arguments: Sequence[str]
    numbering: Numbering | None


class ArgumentAge(NamedTuple):
    """Sorts a leaf of the arguments after those that are less likely to be data."""

    is_array: bool
    is_bare: bool
    smallness: int  # Of its pytree. Parameters come in large ones.
    argument: int
    leaf: int


class Provenance(enum.IntEnum):
    """Where a jaxpr's value comes from. The later ones are likelier to be data."""

    CONSTANT, INPUT, COMPUTED, CARRIED = range(4)


class ValueAge(NamedTuple):
    """Sorts values in the order of computation.

    Attributes:
        order: Its place among those of its provenance. For an input, the age of the operand.
    """

    provenance: Provenance
    order: Any = 0

    @property
    def source(self) -> Provenance:
        """Its provenance outside all the jaxprs that it is an input of."""
        return self.order.source if type(self.order) is ValueAge else self.provenance


class Surroundings(NamedTuple):
    """What the search of a jaxpr needs to know of the code around it.

    Attributes:
        ages: For each input, a key that sorts it after those that were computed before it.
        loops: How many loops of each kind have begun in this execution of the scope.
        flaw: The flaw that a derivative around it, inside the tapped function, gives its sites.
        counts: The saved `ScopeTally` before it, and the one that it must lead to, if it is a rule.
        lacks_data: Whether the tapped function's data is among the constants.
    """

    ages: tuple[Any, ...]
    scope: Path = Path()
    loops: tuple[tuple[str, int], ...] = ()
    flaw: Flaw | None = None
    counts: tuple[Any, Any] = (), None
    lacks_data: bool = False


class FoundCustomCall(NamedTuple):
    """An equation with a derivative of its own, and the executions that were found inside it."""

    path: BodyPath
    eqn: int
    around: Surroundings
    found: range


class OpenScope(NamedTuple):
    """A run of a scope that the search is in. It has a `tally` only if a pattern has a `#n`."""

    scope: Path
    loops: dict[str, int]
    flaw: Flaw | None
    tally: ScopeTally | None
    run: ScopeRun | None = None

    @property
    def spellings(self) -> Sequence[str]:
        return self.tally.spellings if self.tally else [self.scope.text]

    def spell(self, name: str) -> Sequence[str]:
        """The spellings of a primitive's run. A derivative adds runs of its own."""
        return self.tally.count(name, self.flaw and flaws.MISCOUNTED) if self.tally else [name]

    def repeating(self, times: Any, flaw: Flaw) -> contextlib.AbstractContextManager[None]:
        return self.tally.repeating(times, flaw) if self.tally else contextlib.nullcontext()
