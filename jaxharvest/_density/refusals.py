"""The error of a program that has no density which we can derive."""

import sysconfig
from collections.abc import Callable, Iterable
from typing import Any

from .. import _jax
from .._base import NonInvertibleError, caller
from .draws import draw_of

_LISTED = 3
RETURN_IT = "Return that draw too, or sow it and take the density of `jh.reap(sampler)`."


class DensityError(NonInvertibleError):
    """A sampler has no density, or none that can be derived."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"Cannot derive a density: {cause}")
        self.cause = cause

    def __reduce__(self) -> Any:
        return type(self), (self.cause,)


class DeadEndError(DensityError):
    """One way to solve a part of the model fails. It has changed nothing, so another may do."""


def first_that_works(ways: Iterable[Callable[[], bool]]) -> bool:
    """Tries each in turn until one returns True. If none does, it raises the first dead end."""
    errors = []
    for way in ways:
        try:
            if way():
                return True
        except DeadEndError as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return False


def line_of(eqn: Any) -> str:
    """The user's own line, and not that of a library which draws for them."""
    installed = [sysconfig.get_path("purelib")]
    return _jax.user_line(eqn, installed) or _jax.user_line(eqn) or caller()


def described(eqn: Any) -> str:
    draw = draw_of(eqn)
    what = f"the draw from `{draw.sampler}`" if draw else f"`{eqn.primitive.name}`"
    return f"{what} at {line_of(eqn)}"


def listed(eqns: Iterable[Any]) -> str:
    names = list(dict.fromkeys(map(described, eqns)))
    more = [f"{len(names) - _LISTED} more"] * (len(names) > _LISTED)
    return " and ".join(names[:_LISTED] + more)
