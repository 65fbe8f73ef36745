"""Flax linen. It names its layers, and refuses an update from inside a transformation itself."""

import functools
from collections.abc import Callable
from typing import Any

import flax.errors
from flax.core import axes_scan

from .registry import Framework, Wrapper


class _Linen(Framework):
    errors = (flax.errors.JaxTransformError,)
    cure = "Harvest linen's pure function: `jh.reap(jh.tap(model.apply))(variables, x)`."

    def install(self, rehearsed: Wrapper) -> None:
        """`nn.scan` first runs its body to find what is the same at each step."""
        original = axes_scan.scan

        @functools.wraps(original)
        def scan(body: Callable[..., Any], *args: Any, **options: Any) -> Callable[..., Any]:
            def run(*operands: Any) -> Any:
                first = iter([rehearsed(body)] * options.get("check_constancy_invariants", True))
                return original(lambda *xs: next(first, body)(*xs), *args, **options)(*operands)

            return run

        axes_scan.scan = scan


ADAPTER = _Linen()
