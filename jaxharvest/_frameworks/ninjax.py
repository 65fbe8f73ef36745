"""Ninjax. It names its modules, and its pure functions need nothing."""

import contextlib
import threading
from typing import Any

from ninjax import ninjax

from .layers import as_layer
from .loans import unchanged
from .registry import Framework, Terms, Wrapper


def _state() -> Any:
    context = ninjax.CONTEXT.get(threading.get_ident())
    return None if context is None else (dict(context), context.seed, list(context.reserve))


def _subclasses(kind: Any) -> set[type]:
    return {other for sub in kind.__subclasses__() for other in (sub, *_subclasses(sub))}


def _as_layer(wrapper: Any) -> Any:
    """All of a module's methods share a name, so one that only looks a value up gets no site."""
    as_layer(wrapper, "method", may_pass=wrapper.__name__ == "__call__")
    return wrapper


class _Ninjax(Framework):
    def install(self, rehearsed: Wrapper) -> None:
        # Its `scan`, `cond` and `grad` first run their function to see which state it touches.
        ninjax._prerun = rehearsed(ninjax._prerun)
        scope_method = ninjax._scope_method
        ninjax._scope_method = lambda method: _as_layer(scope_method(method))
        for kind in _subclasses(ninjax.Module):
            for member in vars(kind).values():
                if hasattr(method := getattr(member, "fget", member), "_method"):
                    _as_layer(method)

    def borrow(self, terms: Terms) -> contextlib.AbstractContextManager[Any]:
        return unchanged(
            _state,
            "it is traced inside `nj.pure`, and creates or writes state, or draws a seed",
            "Harvest Ninjax's pure function: `jh.reap(jh.tap(nj.pure(f)))(state, x)`.",
        )


ADAPTER = _Ninjax()
