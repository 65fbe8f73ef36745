"""Setting a context variable for a block, which Python does itself from 3.14 on."""

import contextvars
from typing import Any


class Setting:
    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: contextvars.ContextVar[Any], value: Any) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *_: Any) -> None:
        self._variable.reset(self._token)
