"""What a search finds, and how the names of sites are spelt while they are matched.

A scope's own name may hold any printable character, so a name's syntax is in control characters.
"""

import enum
import re
from typing import Any, NamedTuple

from .._jax import Aval
from .._program import BodyPath, Gap
from .._runtime import Flaw

COLON = "\0"  # Between a scope and its suffix.
OPERATION = "\2"  # Before the name of a PyTorch operation, which only a pattern with `::` matches.
HASH = "\3"  # Before the number of a run.
ARGUMENT = "\4"  # Before a suffix that names an argument, which `:*` does not match.
_SHOWN = str.maketrans({COLON: ":", OPERATION: None, HASH: "#", ARGUMENT: None})


def shown(name: str) -> str:
    return name.translate(_SHOWN)


def numbered_runs(name: str) -> list[str]:
    """The starts of a name that end in a `#n`."""
    return [name[: match.end()] for match in re.finditer(f"{HASH}[0-9]+", name)]


class Holds(enum.IntEnum):
    """What an execution has to offer. One that has nothing is refused, so that no row shifts."""

    UNKNOWN = 0  # Its scope has no such parameter, or never runs what is counted.
    NOTHING = 1  # The argument holds no array, or the number is too high.
    NUMBERS = 2  # The argument holds only Python numbers.
    ARRAYS = 3


class Found(NamedTuple):
    """One execution of a site.

    Attributes:
        tree: The structure of its value.
        eqn: The equation whose source line the site gets.
        is_idle: Whether it is the result of a layer that only returned its input.
    """

    name: str
    path: BodyPath
    gap: Gap
    avals: tuple[Aval, ...]
    tree: Any
    eqn: Any
    flaw: Flaw | None
    is_idle: bool = False
    holds: Holds = Holds.ARRAYS

    @property
    def lacks_argument(self) -> bool:
        return self.holds <= Holds.NOTHING and ARGUMENT in self.name
