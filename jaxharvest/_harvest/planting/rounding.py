"""Refuses a plant or a gradient that would spoil arithmetic which the host does in 64 bits."""

from typing import Any

import jax

from ..._host import needs_64_bits
from ..._runtime import Misfit, Rounding, Sown
from ..indices.at import Edit
from .plants import Prefitted, replaces

_CURE = "Set `jax_enable_x64`, or use a value that 32 bits can hold, such as a difference."
_LOSS = "a float of Python or NumPy that loses too much in JAX's 32 bits"


def check_rounding(plant: Any, sown: Sown) -> None:
    is_value, steps = replaces(plant, sown.tree), plant.steps if isinstance(plant, Edit) else ()
    if sown.rounding is Rounding.LOST and not is_value:
        raise rounds("this plant")
    if sown.rounding is Rounding.KEPT_BESIDE and any(step.op != "set" for step in steps):
        raise rounds("a plant that computes with it")
    values = jax.tree.leaves(plant if is_value else [s.operand for s in steps if s.op != "map"])
    if plant.lost_digits if isinstance(plant, Prefitted) else any(map(needs_64_bits, values)):
        raise Misfit(
            f"its plant holds {_LOSS}, and the program would go on with it in 64. {_CURE} To "
            "round it anyway, plant a JAX array."
        )


def rounds(what: str) -> Misfit:
    return Misfit(
        f"its value is {_LOSS}, so {what} would change the arithmetic that follows. {_CURE} Or "
        "leave the site out. To round it anyway, make it a JAX array."
    )
