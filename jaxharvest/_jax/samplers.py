"""Diverts the calls of a function of `jax.random`, under whatever name a program imported it."""

import types
from collections.abc import Callable
from typing import Any

from .hooks import Monkeypatch
from .sources import JAX_FOLDER


def patch_calls(function: Any, rule: Callable[..., Any]) -> list[Monkeypatch]:
    """Has calls of one of JAX's own functions go to `rule(original, *args, **kwargs)`.

    Patching its module would miss `from jax.random import normal`, so this replaces its code. Any
    other function, such as one that a user has put in its place, is left alone.
    """
    is_plain = type(function) is types.FunctionType and not function.__closure__
    if not (is_plain and function.__code__.co_filename.startswith(JAX_FOLDER)):
        return []
    original = types.FunctionType(
        function.__code__, function.__globals__, argdefs=function.__defaults__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    hidden = {"_rule": rule, "_original": original}
    return [
        Monkeypatch(function, "__kwdefaults__", lambda own: {**(own or {}), **hidden}),
        Monkeypatch(function, "__code__", lambda _: _diverted.__code__),
    ]


def _diverted(*args: Any, _rule: Any, _original: Any, **kwargs: Any) -> Any:
    return _rule(_original, *args, **kwargs)
