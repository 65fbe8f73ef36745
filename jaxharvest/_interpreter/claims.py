"""What a handler claims in a program, and how often and inside what each claim runs."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from .._jax import Jaxpr
from .extent import NEVER, Extent, Size

Key = Hashable


class Claim(NamedTuple):
    """A handler's answer to an equation of its own.

    Attributes:
        key: Equations with one key share their channels and their layout.
        info: Whatever else the handler wants to know of the equation ahead of time. Errors
            print it, so it says where the equation came from.
        kind: Differs between claims of one key whose values cannot be stacked.
        writes: Whether it may change its cell. A body that only reads one gets it as a constant.
        may_hide: Whether it may be left alone inside a primitive with no rule, and not refused.
    """

    key: Key
    info: Any
    kind: Hashable = None
    writes: bool = True
    may_hide: bool = False


class Lane(NamedTuple):
    """An axis of a `vmap`, or a manual mesh axis of a `shard_map` if `mesh` is set."""

    size: Size
    name: Hashable = None
    spmd_name: Any = None
    sharded_on: Any = None  # The explicit mesh axes that split it.
    mesh: Any = None
    check_vma: bool = False

    @property
    def kind(self) -> str:
        return "vmap" if self.mesh is None else "device"


class Use(NamedTuple):
    """A claimed equation, and what is around it: layout axes, lanes, and maybe a `while`."""

    info: Any
    writes: bool = True
    may_hide: bool = False
    depth: int = 1
    lanes: tuple[Lane, ...] = ()
    unbounded: bool = False
    hidden_in: str = ""  # A primitive with no rule.


class Tally(NamedTuple):
    """What a stretch of program holds of one key: its layout, and its distinct uses."""

    extent: Extent = NEVER
    uses: tuple[Use, ...] = ()


# In program order. Empty for code that the handler has no business with.
Survey = dict[Key, Tally]

# For code that must be entered although it may hold no claim.
VISIT: Survey = {None: Tally()}


class RowRange(NamedTuple):
    """The rows of a layout axis from `first` to `last`. Either may be traced."""

    first: Any = 0
    last: Any = 2**31 - 2


# The executions of a key that have to run: those within a range on each of its first layout axes.
Need = tuple[RowRange, ...]


class Operands(NamedTuple):
    """How the operands of a claim in a `shard_map` differ between devices.

    Attributes:
        varying: For each operand, the mesh axes over which it may vary.
        apart: Whether only some devices may reach the claim.
        results_of: The same for the results of a jaxpr that takes these operands last, after
            values that all devices share.
    """

    varying: Sequence[frozenset[Hashable]]
    apart: bool
    results_of: Callable[[Jaxpr], list[frozenset[Hashable]]]
