"""Context managers that set a variable, or one of JAX's options, for a block."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import jax


class Setting:
    """Sets a context variable, which Python does itself from 3.14 on."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: contextvars.ContextVar[Any], value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: Any) -> None:
        self._variable.reset(self._token)


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """Our own arithmetic relies on JAX's usual promotions, which a user may have turned off."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield
