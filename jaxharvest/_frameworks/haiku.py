"""Haiku. It names its layers, and its pure functions need nothing."""

import contextlib
from collections.abc import Iterator
from typing import Any

import haiku as hk

from .layers import call_layer
from .loans import unchanged
from .registry import Framework, Terms


def _state() -> Any:
    try:
        return hk.get_params(), hk.get_current_state(), hk.maybe_get_rng_sequence_state()
    except ValueError:  # No `hk.transform` is running.
        return None


def _intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name == "__init__":
        return method(*args, **kwargs)
    scope = context.module.module_name.rpartition("/")[2]
    return call_layer(scope, method, args, kwargs, context.orig_method)


class _Haiku(Framework):
    cure = "Harvest Haiku's pure function: `jh.reap(jh.tap(model.apply))(params, key, x)`."

    @contextlib.contextmanager
    def borrow(self, terms: Terms) -> Iterator[None]:
        cause = "it is traced inside `hk.transform`, and makes parameters, sets state or draws keys"
        with unchanged(_state, cause, self.cure), hk.intercept_methods(_intercept):
            yield


ADAPTER = _Haiku()
