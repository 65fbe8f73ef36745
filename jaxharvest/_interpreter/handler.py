"""What the interpreter asks of a handler, and what it tells it about a program."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from jax.extend.core import Primitive

from .._compat import Aval, Params
from .extent import NEVER, Extent, Size

if TYPE_CHECKING:
    from .frame import Frame

Key = Hashable


class Claim(NamedTuple):
    """A handler's answer to an equation of its own.

    Attributes:
        key: Equations with one key share their channels and their layout.
        info: Whatever else the handler wants to know of the equation ahead of time. Errors
            print it, so it says where the equation came from.
    """

    key: Key
    info: Any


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


@dataclasses.dataclass(frozen=True)
class Handler:
    """Gives meaning to some equations.

    A handler is a cache key, so it is hashable and holds no arrays: those travel through the
    channels of a `Frame`.
    """

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        """Recognises an equation of this handler."""
        raise NotImplementedError

    def apply(
        self, frame: "Frame", claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        """Runs a claimed equation, and returns a value for each of its results."""
        raise NotImplementedError

    @property
    def stateless(self) -> bool:
        """Whether it uses no channel. It then follows derivative rules as it does bodies."""
        return True

    @property
    def enters_jax_functions(self) -> bool:
        """Whether it may have claims in JAX's own functions with custom rules, such as `relu`."""
        return False

    @property
    def in_rules(self) -> "Handler | None":
        """What handles a custom rule that is differentiated outside this handler."""
        return self

    @property
    def in_replay(self) -> "Handler | None":
        """What silences code that runs a second time, only for this handler's channels."""
        return None

    def may_hide(self, info: Any) -> bool:
        """Whether a claim in a primitive with no rule may stay as it is, instead of raising."""
        return False

    def alters(self, const: Any) -> bool:
        """Whether the equations of a key with this constant change what the program computes."""
        return False
