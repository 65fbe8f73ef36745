"""Ninjax. It names its modules, and its pure functions need nothing."""

import contextlib
import threading
from typing import Any

from ninjax import ninjax

from .loans import unchanged
from .registry import Framework, Terms, Wrapper


def _state() -> Any:
    context = ninjax.CONTEXT.get(threading.get_ident())
    return None if context is None else (dict(context), context.seed, list(context.reserve))


class _Ninjax(Framework):
    def install(self, rehearsed: Wrapper) -> None:
        """Its `scan`, `cond` and `grad` first run their function to see which state it touches."""
        ninjax._prerun = rehearsed(ninjax._prerun)

    def borrow(self, terms: Terms) -> contextlib.AbstractContextManager[Any]:
        return unchanged(
            _state,
            "it is traced inside `nj.pure`, and creates or writes state, or draws a seed",
            "Harvest Ninjax's pure function: `jh.reap(jh.tap(nj.pure(f)))(state, x)`.",
        )


ADAPTER = _Ninjax()
