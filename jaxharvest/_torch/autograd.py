"""Runs a `torch.autograd.Function`, with its own `backward` as JAX's derivative."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.autograd.function import FunctionCtx, _SingleLevelFunction
from torch.utils.checkpoint import CheckpointFunction

from .._base import UnsupportedError
from .arrays import RefusedError
from .dispatch import Lowering
from .numbers import TracedNumber
from .schemas import leaves, mapped
from .tensors import Tensor, TensorLayout, TensorValues, wrap

_Value = Tensor | TracedNumber
_is_running = contextvars.ContextVar("is_running", default=False)
_lock, _users = threading.Lock(), list[None]()


@contextlib.contextmanager
def custom_functions() -> Iterator[None]:
    """No mode sees `Function.apply`, so its base class has a method of ours while any call runs."""
    token = _is_running.set(True)
    with _lock:
        _users.append(None)
        _SingleLevelFunction.apply = classmethod(_apply)
    try:
        yield
    finally:
        _is_running.reset(token)
        with _lock:
            _users.pop()
            if not _users:
                del _SingleLevelFunction.apply


class _Context(FunctionCtx):  # type: ignore[misc]
    to_save: tuple[Any, ...] = ()
    non_differentiable: tuple[Any, ...] = ()

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return self.to_save


def _inside_function() -> Any:
    """In this mode, the derivative of what runs under `no_grad` is refused, and is not zero."""
    return torch.autograd.forward_ad._set_fwd_grad_enabled(False)


def _has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and (x.is_floating_point() or x.is_complex())


def _like(x: Tensor, array: Any) -> Tensor:
    return Tensor(TensorValues(array), TensorLayout.of(x))


def _apply(kind: Any, *args: Any, **kwargs: Any) -> Any:
    if not _is_running.get():
        return super(_SingleLevelFunction, kind).apply(*args, **kwargs)
    if kind is CheckpointFunction:  # It only saves memory, and its `backward` calls autograd.
        return args[0](*args[2:])
    inputs = {i: x.jax() for i, x in enumerate(args) if _has_gradient(x)}
    own = list(args)
    for i, array in inputs.items():
        own[i] = _like(args[i], lax.stop_gradient(array))
    context = _Context()
    context.needs_input_grad = tuple(i in inputs for i in range(len(args)))
    with torch.no_grad(), _inside_function():
        if kind.setup_context is _SingleLevelFunction.setup_context:
            out = kind.forward(context, *own, **kwargs)
        else:
            kind.setup_context(context, tuple(own), out := kind.forward(*own, **kwargs))
    outs = list(out) if isinstance(out, tuple) else [out]
    fixed = {id(x) for x in context.non_differentiable}
    floats = [j for j, x in enumerate(outs) if _has_gradient(x) and id(x) not in fixed]
    written = {id(own[i]): args[i] for i in inputs if own[i].cell.writes}
    arrays = [outs[j].jax() for j in floats]
    if inputs and floats and torch.is_grad_enabled():
        # A saved argument or result keeps its derivative, for a derivative of `backward`.
        origins = {id(own[i]): array for i, array in inputs.items() if id(own[i]) not in written}
        saved = leaves(vars(context), _Value)
        values = [origins.get(id(x), x.jax()) if isinstance(x, Tensor) else x.array for x in saved]
        results = {id(outs[j]): n for n, j in enumerate(floats)}
        backward = functools.partial(_backward, kind, context, list(outs), floats, args)
        attach = _with_derivative(backward, [results.get(id(x)) for x in saved])
        arrays = attach(inputs, arrays, values)
    for i in inputs:
        if id(own[i]) in written:
            args[i].detach().copy_(own[i])
    for j, array in zip(floats, arrays, strict=True):
        if (original := written.get(id(outs[j]))) is not None:
            original.cell.write(array)
        outs[j] = _like(outs[j], array) if original is None else original
    for x in leaves(outs, Tensor):
        x.cell.follow([y.cell for y in leaves(args, Tensor)], _has_gradient(x))
    return tuple(outs) if isinstance(out, tuple) else outs[0]


def _with_derivative(backward: Callable[..., Any], results: list[int | None]) -> Callable[..., Any]:
    """A function that returns `outs`. `results` says which of those each saved value is, if any."""

    @jax.custom_vjp
    def attach(inputs: Any, outs: Any, saved: Any) -> Any:
        return outs

    def forward(inputs: Any, outs: Any, saved: Any) -> Any:
        outs = attach(inputs, outs, saved)
        return outs, [x if n is None else outs[n] for x, n in zip(saved, results, strict=True)]

    attach.defvjp(forward, lambda saved, grads: (backward(saved, grads), grads, None))
    return attach


def _backward(
    kind: Any, context: Any, outs: list[Any], floats: list[int], args: Any, saved: Any, grads: Any
) -> dict[int, Any]:
    """The cotangents of the arguments. Complex ones are the conjugates of PyTorch's gradients."""
    values, own = iter(saved), _Context()

    def restored(x: Any) -> Any:
        array = next(values)
        return _like(x, array) if isinstance(x, Tensor) else TracedNumber(array, x.parameter)

    for key, x in vars(context).items():
        setattr(own, key, mapped(restored, x, _Value) if leaves(x, _Value) else x)
    try:
        with (lowering := Lowering(None)).running(), custom_functions(), _inside_function():
            given = {j: wrap(g.conj(), outs[j].dtype) for j, g in zip(floats, grads, strict=True)}
            zeros = (_zeros(x) if isinstance(x, Tensor) else None for x in outs)
            method = kind.vjp if kind.backward is _SingleLevelFunction.backward else kind.backward
            found = method(own, *(given.get(j, zero) for j, zero in enumerate(zeros)))
            found = found if isinstance(found, tuple) else (found,)
            if len(found) < len(args):
                raise RefusedError(f"it returns {len(found)} gradients for {len(args)} arguments.")
            wanted = [i for i, x in enumerate(args) if _has_gradient(x)]
            return lowering.checked({i: _cotangent(found[i], args[i]) for i in wanted})
    except RefusedError as refusal:
        raise UnsupportedError(
            f"Cannot run `{kind.__name__}.backward` in JAX, at {refusal.line}: {refusal}"
        ) from None


def _zeros(x: Tensor) -> Any:
    return torch.zeros(x.shape, dtype=x.dtype)


def _cotangent(grad: Any, x: Tensor) -> Any:
    grad = _zeros(x) if grad is None else grad
    return jnp.conj(grad.sum_to_size(x.shape).to(x.dtype).jax())
