"""Ninjax. It names its modules, and its pure functions need nothing."""

import contextlib
import threading
from typing import Any

from ninjax import ninjax

from .._jax import Monkeypatch, apply_patches
from .layers import as_layer
from .loans import unchanged
from .registry import Framework, Terms, Wrapper


def _state() -> Any:
    context = ninjax.CONTEXT.get(threading.get_ident())
    return None if context is None else (dict(context), context.seed, list(context.reserve))


def _subclasses(kind: Any) -> set[type]:
    return {other for sub in kind.__subclasses__() for other in (sub, *_subclasses(sub))}


def _as_layer(wrapper: Any) -> Monkeypatch:
    """All of a module's methods share a name, so one that only looks a value up gets no site."""
    return as_layer(wrapper, "method", may_pass=wrapper.__name__ == "__call__")


def _scope_method(original: Any, method: Any) -> Any:
    apply_patches([_as_layer(wrapper := original(method))])
    return wrapper


class _Ninjax(Framework):
    def patches(self, rehearsed: Wrapper) -> list[Monkeypatch]:
        members = (x for kind in _subclasses(ninjax.Module) for x in vars(kind).values())
        methods = (getattr(member, "fget", member) for member in members)
        return [
            # Its `scan`, `cond` and `grad` first run their function to see which state it touches.
            Monkeypatch(ninjax, "_prerun", rehearsed),
            Monkeypatch.around(
                ninjax, "_scope_method", _scope_method
            ),  # For classes that are made later.
            *(_as_layer(method) for method in methods if hasattr(method, "_method")),
        ]

    def borrow(self, terms: Terms) -> contextlib.AbstractContextManager[Any]:
        return unchanged(
            _state,
            "it is traced inside `nj.pure`, and creates or writes state, or draws a seed",
            "Harvest Ninjax's pure function: `jh.reap(jh.tap(nj.pure(f)))(state, x)`.",
        )


ADAPTER = _Ninjax()
