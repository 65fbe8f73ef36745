"""Haiku. It names its layers, and its pure functions need nothing."""

import contextlib
from collections.abc import Sequence
from typing import Any

import haiku as hk

from .loans import unchanged
from .registry import Framework, Update


def _state() -> Any:
    try:
        return hk.get_params(), hk.get_current_state(), hk.maybe_get_rng_sequence_state()
    except ValueError:  # No `hk.transform` is running.
        return None


class _Haiku(Framework):
    def borrow(
        self, holders: Sequence[Any], outside: Any, updates: list[Update]
    ) -> contextlib.AbstractContextManager[Any]:
        return unchanged(
            _state,
            "it is traced inside `hk.transform`, and makes parameters, sets state or draws keys",
            "Harvest Haiku's pure function: `jh.reap(jh.tap(model.apply))(params, key, x)`.",
        )


ADAPTER = _Haiku()
