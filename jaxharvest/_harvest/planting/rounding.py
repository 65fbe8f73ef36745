"""Refuses a plant or a gradient that would spoil arithmetic which the host does in 64 bits."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._host import in_64_bits, keeps_digits, needs_64_bits, shadow_of, shadowing, widened
from ..._interpreter import Check, checked, is_inexact
from ..._runtime import Misfit, Rounding, Sown

_CURE = "Set `jax_enable_x64`, or use a value that 32 bits can hold, such as a difference."
_LOSS = "a float of Python or NumPy that loses too much in JAX's 32 bits"


def check_rounding(sown: Sown, is_value: bool, computes: bool, lost_digits: bool) -> None:
    """Judges a plant by whether it is a value, computes with the site's, or holds lost digits."""
    if sown.rounding is Rounding.LOST and not is_value:
        raise rounds("this plant")
    if sown.rounding is Rounding.KEPT_BESIDE and computes:
        raise rounds("a plant that computes with it")
    if lost_digits and sown.rounding >= Rounding.HARMLESS:
        raise Misfit(
            f"its plant holds {_LOSS}, and the program would go on with it in 64. {_CURE} To "
            "round it anyway, plant a JAX array."
        )


def check_changes(sown: Sown, values: Sequence[Any], demand: Callable[[Any, str], None]) -> None:
    """A planted element that equals the site's rounded one would pass for unedited."""
    problem = (
        f"its value is {_LOSS}, and its plant holds what that is rounded to, so it is unclear "
        f"whether the digits should stay. {_CURE}"
    )
    hiding = np.frombuffer(sown.hiding, np.float32)
    for x in filter(is_inexact, values if sown.hiding else ()):
        if isinstance(x, jax.core.Tracer):
            demand(~jnp.isin(x.real, hiding, method="binary_search").any(), problem)
        elif np.isin(np.real(x), hiding).any():
            raise Misfit(problem)


def call_widened(fn: Callable[..., Any], sown: Sown, value: Any, *steps: Any) -> Any:
    """Calls a function plant in the host's precision. Its result has to fit the site's 32 bits."""
    with shadowing():
        result = fn(jax.tree.map(widened, value), *steps)
        leaves = jax.tree.leaves(result) if sown.rounding is Rounding.HARMLESS else []
        if any(map(needs_64_bits, leaves)):
            raise Misfit(_result_rounds())
        shadows = ((x, shadow_of(x)) for x in leaves)
        computed = [
            x for x, s in shadows if s and s.bits is not None and s.aval.dtype == np.float64
        ]
        oks = [in_64_bits(keeps_digits, x) for x in computed]
    return checked(result, [Check(ok, f"{sown}: {_result_rounds()}") for ok in oks])


def checked_step(site: str, op: Callable[[Any, Any], Any], old: Any, operand: Any, new: Any) -> Any:
    """`new`, which is `op(old, operand)` in 32 bits, if that has lost nothing that matters."""
    if new.dtype != np.float32:
        return new
    with shadowing():
        ok = in_64_bits(lambda x, y: keeps_digits(op(x, y)), widened(old), widened(operand))
    return checked(new, [Check(ok, f"{site}: {_result_rounds()}")])


def _result_rounds() -> str:
    return (
        "its value is a float of Python or NumPy, and its plant gives one that loses too much in "
        f"JAX's 32 bits, though the program would go on with it in 64. {_CURE}"
    )


def rounds(what: str, effect: str = "would change the arithmetic that follows") -> Misfit:
    return Misfit(
        f"its value is {_LOSS}, so {what} {effect}. {_CURE} Or leave the site out. To round it "
        "anyway, make it a JAX array."
    )
