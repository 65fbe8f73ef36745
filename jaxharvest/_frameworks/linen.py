"""Flax linen. It names its layers, and its pure functions need nothing but for `nn.scan`."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
from flax.core import axes_scan
from flax.linen import module

from .layers import call_layer
from .loans import unchanged
from .registry import Framework, Terms, Wrapper


def _intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    if context.method_name == "setup":  # It returns nothing, and leaves its values as attributes.
        return method(*args, **kwargs)
    return call_layer(context.module.name or type(context.module).__name__, method, args, kwargs)


class _Linen(Framework):
    errors = (flax.errors.JaxTransformError,)
    cure = "Harvest linen's pure function: `jh.reap(jh.tap(model.apply))(variables, x)`."

    holders = (module.Module,)

    @contextlib.contextmanager
    def borrow(self, terms: Terms) -> Iterator[None]:
        # linen checks only the scopes that were there before the trace, not those of new children.
        bound = (m.scope for m in (*terms.holders, *module._context.module_stack) if m is not None)
        roots = {id(scope.root): scope.root for scope in bound if scope is not None}
        guard = unchanged(
            lambda: [root.variables() for root in roots.values() if root.mutable],
            "it is a bound linen module, and makes or sets variables while it is traced",
            self.cure,
        )
        with guard, module.intercept_methods(_intercept):
            yield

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
