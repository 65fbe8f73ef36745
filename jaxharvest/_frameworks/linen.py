"""Flax linen. It names its layers, and its pure functions need nothing but for `nn.scan`."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.errors
from flax.core import axes_scan
from flax.linen import module

from .loans import unchanged
from .registry import Framework, Update, Wrapper


class _Linen(Framework):
    errors = (flax.errors.JaxTransformError,)
    cure = "Harvest linen's pure function: `jh.reap(jh.tap(model.apply))(variables, x)`."

    holders = (module.Module,)

    def borrow(
        self, holders: Sequence[Any], outside: Any, updates: list[Update]
    ) -> contextlib.AbstractContextManager[Any]:
        # linen checks only the scopes that were there before the trace, not those of new children.
        bound = (m.scope for m in (*holders, *module._context.module_stack) if m is not None)
        roots = {id(scope.root): scope.root for scope in bound if scope is not None}
        return unchanged(
            lambda: [root.variables() for root in roots.values() if root.mutable],
            "it is a bound linen module, and makes or sets variables while it is traced",
            self.cure,
        )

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
