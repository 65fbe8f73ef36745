"""Keras 3 on JAX. Its variables accept any value, so a tracer would stay in them for good.

Under a harvest, patches record or refuse each assignment. Outside one they do nothing. Keras's own
`StatelessScope` would change what a model does: it drops `add_loss`, and refuses some variables.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import keras
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.variables import Variable

from .. import _jax
from .._base import UnsupportedError, caller
from .layers import call_layer
from .loans import guarded, refusal, trace_state
from .registry import Framework, Terms, Update, Wrapper, folders

_CURE = (
    "Harvest `model.stateless_call` in the place of `model`, and assign the variables that it "
    "returns: `(y, state), reaps = jh.call_and_reap(jh.tap(model.stateless_call))(trainable, "
    "non_trainable, x, training=True)`. Inside `keras.ops.cond`, `scan`, `while_loop` or `remat`, "
    "call the layer's `stateless_call` and return its variables too."
)


@dataclasses.dataclass
class _Journal:
    """The assignments and losses of one traced call, in the `StatelessScope` that it began in."""

    trace: Any
    scope: Any
    watch: Callable[[Any], None]
    before: dict[int, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    losses: list[tuple[Any, Any]] = dataclasses.field(default_factory=list)

    def stored(self, variable: Any) -> Any:
        """A variable's value, without the cast that `variable.value` may apply."""
        value = self.scope.get_current_value(variable) if self.scope else None
        return variable._value if value is None else value

    def swap(self, variable: Any, value: Any) -> Any:
        old = self.stored(variable)
        if self.scope:
            self.scope.add_update((variable, value))
        else:
            variable._value = value
        return old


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


def _call(call: Callable[..., Any], operation: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not guarded.get() or not isinstance(operation, keras.layers.Layer):
        return call(operation, *args, **kwargs)
    if journal := _journal.get():
        journal.watch(vars(operation))
    layer = functools.partial(call, operation)
    return call_layer(operation.name, layer, args, kwargs, operation.call)


def _drive(drive: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`predict` and the like empty the model's variables while they run. A failure leaves that."""
    if _journal.get():
        raise UnsupportedError(
            f"Keras's `{drive.__name__}` loops over batches in Python, so it cannot be traced. Tap "
            f"the model itself, as in `jh.reap(jh.tap(model))(x)`. (Called at {caller(folders())}.)"
        )
    if not guarded.get():
        return drive(model, *args, **kwargs)
    owners = filter(None, (model, getattr(model, "optimizer", None), *model.metrics))
    before = [(variable, variable._value) for owner in owners for variable in owner.variables]
    try:
        return drive(model, *args, **kwargs)
    except BaseException:
        model.jax_state_sync()  # From the last step that ended, if any did.
        for variable, value in before:
            if variable._value is None:
                variable._value = value
        raise


class _Keras(Framework):
    def patches(self, rehearsed: Wrapper) -> list[_jax.Monkeypatch]:
        around = _jax.Monkeypatch.around
        if keras.backend.backend() != "jax":
            return []
        return [
            around(Variable, "assign", _assign),
            around(Variable, "__init__", _create),
            around(Variable, "_deferred_initialize", _create),
            around(keras.layers.Layer, "add_loss", _add_loss),
            around(keras.Operation, "__call__", _call),
            *(around(keras.Model, name, _drive) for name in ("fit", "evaluate", "predict")),
        ]

    def mask_of(self, array: Any) -> Any:
        return get_keras_mask(array)

    def set_mask(self, array: Any, mask: Any) -> None:
        set_keras_mask(array, mask)

    @contextlib.contextmanager
    def borrow(self, terms: Terms) -> Iterator[None]:
        journal, updates = (
            _Journal(trace_state(), get_stateless_scope(), terms.watch),
            terms.updates,
        )
        token = _journal.set(journal)
        try:
            yield
            for variable, old in journal.before.values():
                swap = functools.partial(journal.swap, variable)
                updates.append(Update(variable.assign, journal.stored(variable), swap, old))
        finally:
            _journal.reset(token)
            for variable, value in journal.before.values():
                journal.swap(variable, value)
            for layer, loss in journal.losses:
                losses = journal.scope.losses if journal.scope else layer._losses
                others = [other for other in losses if other is not loss]
                if len(others) < len(losses) and _jax.is_alive(loss):
                    updates.append(Update(layer.add_loss, loss))
                losses[:] = others
            journal.losses.clear()  # The updates refer to it, and must keep no tracer alive.


ADAPTER = _Keras()
