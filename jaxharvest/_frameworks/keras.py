"""Keras 3 on JAX. Its variables take any value, so a tracer would stay in them for good.

The hooks do nothing outside a harvest. A `StatelessScope` could take their place only by changing
what a model does: it drops `add_loss`, and refuses some variables.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import keras
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.variables import Variable

from .. import _compat
from .loans import guarded, refusal, trace_state
from .registry import Framework, Update, Wrapper

_CURE = (
    "Harvest `model.stateless_call` in the place of `model`, and assign the variables that it "
    "returns: `(y, state), reaps = jh.call_and_reap(jh.tap(model.stateless_call))(trainable, "
    "non_trainable, x, training=True)`. Inside `keras.ops.cond`, `scan`, `while_loop` or `remat`, "
    "call the layer's `stateless_call` and return its variables too."
)


@dataclasses.dataclass
class _Journal:
    """What a borrowed model does in one trace and `StatelessScope`."""

    trace: Any
    scope: Any
    before: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    losses: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def stored(self, variable: Any) -> Any:
        """Its value, which `variable.value` may cast."""
        value = self.scope.get_current_value(variable) if self.scope else None
        return variable._value if value is None else value


_journal: contextvars.ContextVar[_Journal | None] = contextvars.ContextVar("journal", default=None)


def _assign(assign: Callable[..., Any], variable: Any, value: Any) -> Any:
    journal, scope = _journal.get(), get_stateless_scope()
    journal = journal if journal and journal.scope is scope else None
    if journal or (guarded.get() and scope is None):
        value = variable._convert_to_tensor(value, dtype=variable._dtype)
        # Code that has put a tracer there itself will also take it out.
        is_managed = not journal and isinstance(variable._value, jax.core.Tracer)
        is_kept = is_managed or (journal and journal.trace == trace_state())
        if isinstance(value, jax.core.Tracer) and not is_kept:
            cause = f"the Keras variable {variable.path!r} is assigned inside a JAX transformation"
            raise refusal(cause, _CURE)
    if journal:
        journal.before.setdefault(id(variable), (variable, journal.stored(variable)))
    return assign(variable, value)


def _add_loss(add_loss: Callable[..., Any], layer: Any, loss: Any) -> Any:
    if (journal := _journal.get()) and journal.scope is get_stateless_scope():
        journal.losses += [(layer, leaf) for leaf in keras.tree.flatten(loss)]
    return add_loss(layer, loss)


def _create(create: Callable[..., Any], variable: Any, *args: Any, **kwargs: Any) -> Any:
    """A model that is built during a harvest gets real weights."""
    with jax.ensure_compile_time_eval() if guarded.get() else contextlib.nullcontext():
        return create(variable, *args, **kwargs)


def _hook(owner: type, name: str, hook: Callable[..., Any]) -> None:
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *a, **kw: hook(original, *a, **kw)))


class _Keras(Framework):
    def install(self, rehearsed: Wrapper) -> None:
        if keras.backend.backend() == "jax":
            _hook(Variable, "assign", _assign)
            _hook(Variable, "__init__", _create)
            _hook(Variable, "_deferred_initialize", _create)
            _hook(keras.layers.Layer, "add_loss", _add_loss)

    @contextlib.contextmanager
    def borrow(self, holders: Sequence[Any], outside: Any, updates: list[Update]) -> Iterator[None]:
        journal = _Journal(trace_state(), get_stateless_scope())
        token = _journal.set(journal)
        try:
            yield
            updates += [Update(v.assign, journal.stored(v)) for v, _ in journal.before.values()]
        finally:
            _journal.reset(token)
            for variable, value in journal.before.values():
                if journal.scope:
                    journal.scope.add_update((variable, value))
                else:
                    variable._direct_assign(value)
            for layer, loss in journal.losses:
                losses = journal.scope.losses if journal.scope else layer._losses
                others = [other for other in losses if other is not loss]
                if len(others) < len(losses) and _compat.is_alive(loss):
                    updates.append(Update(layer.add_loss, loss))
                losses[:] = others


ADAPTER = _Keras()
