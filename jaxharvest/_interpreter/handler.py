"""What the interpreter asks of a handler, and what it tells it about a program."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

from jax.extend.core import Primitive

from .._jax import Aval, Params
from .extent import NEVER, Extent, Size

if TYPE_CHECKING:
    from .divergence import Operands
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
    def sieve(self) -> "Handler | None":
        """One handler for many, which claims all that they do.

        Outside `jit`, what it has no claim in keeps JAX's C++ dispatch.
        """
        return None

    @property
    def enters_jax_functions(self) -> bool:
        """Whether it may have claims in JAX's own functions with custom rules, such as `relu`."""
        return False

    @property
    def spares_backward(self) -> bool:
        """Whether it stays out of the backward rules of `custom_vjp`, though stateless."""
        return False

    @property
    def in_rules(self) -> "Handler | None":
        """What handles a custom rule that is differentiated outside this handler."""
        return self

    @property
    def in_replay(self) -> "Handler | None":
        """What silences code that runs a second time, only for this handler's channels."""
        return None

    @property
    def advice_on_rules(self) -> str:
        """What to do about a derivative of an altered claim in a function with a custom rule."""
        return "Sow the value outside that function, or differentiate inside the harvest."

    def kind(self, info: Any) -> Hashable:
        """What tells apart the claims of one key whose values cannot be stacked."""
        return None

    def writes(self, info: Any) -> bool:
        """Whether a claim may change its cell. A body that only reads one gets it as a constant."""
        return True

    def may_hide(self, info: Any) -> bool:
        """Whether a claim in a primitive with no rule may stay as it is, instead of raising."""
        return False

    def alters(self, const: Any) -> bool:
        """Whether the equations of a key with this constant change what the program computes."""
        return False

    @property
    def shares_cells(self) -> bool:
        """Whether all lanes have one cell, instead of one each. The methods below then apply."""
        return False

    def is_counter(self, key: Key) -> bool:
        """Whether a cell may vary all the same. Its claims then know their lanes' indices, and the
        largest count leaves a map."""
        return False

    def refuse_lanes(self, tally: Tally) -> NoReturn:
        """Raises for any other cell that has come to vary over a `vmap`."""
        raise NotImplementedError

    def on_devices(self, frame: "Frame", claim: Claim, operands: "Operands") -> bool:
        """Whether a claim's results differ by device, whatever its operands.

        It raises if the cell would.
        """
        return False
