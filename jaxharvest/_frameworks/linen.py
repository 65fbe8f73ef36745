"""Flax linen. It names its layers, and its pure functions need nothing but for `scan` and `jit`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import flax.errors
import jax
from flax.core import axes_scan
from flax.linen import module, transforms

from .. import _jax
from .layers import call_layer
from .loans import unchanged
from .registry import Framework, Terms, Wrapper


def _intercept(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    scope = context.module.name or type(context.module).__name__
    return call_layer(scope, method, args, kwargs, context.orig_method)


def _names(value: Any) -> Any:
    """Those of a module and of the modules in its fields, which become scopes."""
    if not isinstance(value, module.Module):
        leaves = jax.tree.leaves(value)
        return tuple(_names(leaf) for leaf in leaves if isinstance(leaf, module.Module))
    fields = (field.name for field in dataclasses.fields(value) if field.name != "parent")
    return value.name, _names([vars(value).get(name) for name in fields])


def _with_names(fingerprint: Any, layer: Any) -> Any:
    """`nn.jit` shares a trace between instances, and with it the first one's scopes."""
    own = fingerprint(layer)
    return (own, _names(layer)) if _jax.keeping_scopes.value else own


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

    def patches(self, rehearsed: Wrapper) -> list[_jax.Monkeypatch]:
        def scan(original: Any, body: Callable[..., Any], *args: Any, **options: Any) -> Any:
            def run(*operands: Any) -> Any:
                # `nn.scan` first runs its body to find what is the same at each step.
                first = iter([rehearsed(body)] * options.get("check_constancy_invariants", True))
                return original(lambda *xs: next(first, body)(*xs), *args, **options)(*operands)

            return run

        return [
            _jax.Monkeypatch.around(axes_scan, "scan", scan),
            _jax.Monkeypatch.around(transforms, "_module_fingerprint", _with_names),
        ]


ADAPTER = _Linen()
