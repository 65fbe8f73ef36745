"""Runs each PyTorch operation as JAX code.

PyTorch decides the shape, strides and dtype of every result, and which results are views. A rule
computes only the values, from operands that are already promoted. `rules/` picks the rule.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from .._base import NEEDS_VALUES, HarvestError, caller
from .._frameworks import OperationScope, folders
from .._interpreter import checked
from . import rules, views
from .arrays import X64, RefusedError, jax_dtype, loses_digits, to_jax, to_numpy
from .numbers import with_tensors
from .promotion import promoted
from .rules import SAMPLERS
from .schemas import functional, layouts, leaves, mapped, with_defaults
from .tensors import (
    NEEDS_VALUE,
    Tensor,
    TensorLayout,
    TensorValues,
    for_python,
    known,
    without_derivative,
    wrap,
)

aten, Tag = torch.ops.aten, torch.Tag
# Larger constants are not also computed in PyTorch.
_LARGEST_CONSTANT = 1 << 20
_OVERWRITES = (aten.copy_, aten.fill_, aten.zero_)
_NEEDS_KEY = (
    "it draws random numbers, as dropout does in training. Convert `module.eval()`, or pass a key: "
    "`apply(weights, x, rng=jax.random.key(0))`."
)


class _Functions(TorchFunctionMode):
    """Steps in above the operations. It also keeps attention layers off their fused kernels."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_tensors(f, args, kwargs or {})
        if f in (torch.Tensor.__getitem__, torch.Tensor.__setitem__):
            return _indexed(f, *args)
        if f in (torch.tensor, torch.as_tensor) and args and _holds_tensors(args[0]):
            return _stacked(args[0]).detach().to(kwargs.get("dtype"))
        if f in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            raise RefusedError(f"it calls autograd's `{f.__name__}`. Use `jax.grad` outside it.")
        return f(*args, **kwargs)


def _holds_tensors(data: Any) -> bool:
    return isinstance(data, list | tuple) and bool(leaves(data))


def _stacked(data: Any) -> Any:
    """`torch.tensor` would read the memory of each tensor in a list."""
    if isinstance(data, list | tuple):
        return torch.stack([_stacked(x) for x in data])
    return data.reshape(()) if isinstance(data, torch.Tensor) else torch.tensor(data)


def _indexed(f: Any, x: Any, index: Any, *value: Any) -> Any:
    """PyTorch reads an index with no axes in Python. If it is traced, this gathers instead."""
    parts = index if isinstance(index, tuple) else (index,)

    def is_traced(i: Any) -> bool:
        is_number = isinstance(i, Tensor) and not i.ndim and i.dtype != torch.bool
        return is_number and known(i) is None

    if not any(map(is_traced, parts)):
        return f(x, index, *value)
    # The numbers go first, as they do in PyTorch. Each then selects along its own axis.
    at = next(n for n, i in enumerate(parts) if is_traced(i))
    has_ellipsis = any(i is ... for i in parts[:at])
    counted = [i for i in (parts[at:] if has_ellipsis else parts[:at]) if i is not None]
    axes = sum(i.ndim if getattr(i, "dtype", None) == torch.bool else 1 for i in counted)
    axis = x.ndim - axes if has_ellipsis else axes
    where, rest = (*[slice(None)] * axis, parts[at][None]), (*parts[:at], *parts[at + 1 :])
    part = x[where].squeeze(axis)
    if not value:
        return _indexed(f, part, rest)
    _indexed(f, part, rest, *value)
    return f(x, where, part.unsqueeze(axis))


class Lowering(TorchDispatchMode):
    """One call of a module, during which all tensors are our `Tensor`s.

    Attributes:
        stand_ins: From the `id` of an ordinary tensor, to the tensor that takes its place.
        steps: The operations so far, with the Python numbers that they got.
    """

    def __init__(self, key: Any) -> None:
        super().__init__()
        self._key, self._draws = key, 0
        self._rewriting: list[Any] = []
        # The checks of traced indices that give NaN if they miss, and those whose NaN may be lost.
        self._lookups: list[Any] = []
        self._hidden: list[Any] = []
        self.steps: list[Any] = []
        self.stand_ins: dict[int, Tensor] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or PyTorch would wrap each dispatch in a guard against its compiler.

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """All of these settings are local to the thread. Those of the caller have no effect."""
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch._C._AutoDispatchBelowAutograd(),  # So `linear` and `matmul` arrive whole.
            jax.numpy_dtype_promotion("standard"),
            jax.numpy_rank_promotion("allow"),
            _Functions(),
            self._active(),
        ):
            yield

    def checked(self, out: Any) -> Any:
        """The call's result, which shows an index that missed even if an `argmax` came between."""
        return checked(out, [check() for check in self._hidden])

    @contextlib.contextmanager
    def _active(self) -> Iterator[None]:
        """`with self` would also save and restore global flags, which threads would mix up."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    def lift(self, x: torch.Tensor) -> Tensor:
        if isinstance(x, Tensor):
            return x
        return self.stand_ins[id(x)] if id(x) in self.stand_ins else self.copy_of(x)

    def copy_of(self, x: torch.Tensor) -> Tensor:
        return wrap(to_jax(x), None if loses_digits(x.dtype) else x.dtype)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if op is aten.lift_fresh.default:  # The end of `torch.tensor`.
            (x,) = args
            self.steps.append(None if isinstance(x, Tensor) else to_numpy(x).tobytes())
            return x if isinstance(x, Tensor) else wrap(to_jax(x), x.dtype, x.clone())
        if op is aten._assert_tensor_metadata.default:
            return None
        if (out := self._rewrite(op, args, kwargs)) is not NotImplemented:
            return out
        self.steps.append((op, repr(leaves((args, kwargs), int | float))))
        name = op.overloadpacket.__name__
        takes_values = not (name.endswith("_like") or name.startswith("new_"))
        operands = [x.cell for x in leaves((args, kwargs), Tensor) if takes_values]
        for x in leaves(out := self._perform(op, args, kwargs), Tensor):
            x.cell.follow(operands, x.is_floating_point() and name != "detach")
            x.cell.root.varies |= Tag.nondeterministic_seeded in op.tags
        return out

    def _perform(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op._schema.is_mutable:
            return self._write(op, args, kwargs)
        args, kwargs = mapped(self.lift, (with_defaults(op, args, kwargs), kwargs))
        if Tag.nondeterministic_seeded in op.tags and not rules.rule_of(op):
            return self._draw(op, args, kwargs)
        with jax.named_scope(OperationScope(op._schema.name)):
            return self._compute(op, args, kwargs)

    def _rewrite(self, op: Any, args: Any, kwargs: Any) -> Any:
        if (rewrite := rules.rewrite_of(op)) is None:
            return NotImplemented
        if self._rewriting.count(op) > 3:  # PyTorch defines some operations by each other.
            raise _missing(self._rewriting[0])
        self._rewriting.append(op)
        try:
            with self._active():
                return rewrite(*args, **kwargs)
        finally:
            self._rewriting.pop()

    def _write(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation in place, or one with `out=`."""
        outs = [kwargs.pop(a.name) for a in op._schema.arguments if a.is_out] or [args[0]]
        if (pure := functional(op)) is None:
            raise _missing(op)
        if not all(isinstance(x, Tensor) or id(x) in self.stand_ins for x in outs):
            raise RefusedError("it writes to a tensor outside the module. Make that a buffer.")
        cell = self.lift(outs[0]).cell
        if op.overloadpacket in _OVERWRITES and cell is cell.root and not cell.was_read:
            cell.is_scratch = True
        with self._active():
            results = leaves(pure(*args, **kwargs))
        for out, result in zip(map(self.lift, outs), results, strict=True):
            if Tag.inplace_view in op.tags:  # Such as `squeeze_`.
                twins = [x for ref in out.twins or () if (x := ref()) is not None and x is not out]
                with self._active():
                    others = [(x, pure(x, *args[1:], **kwargs)) for x in twins]
                for x, view in [(out, result), *others]:
                    with torch._C._DisableTorchDispatch():
                        x.as_strided_(view.shape, view.stride(), view.storage_offset())
                    x.cell = view.cell
                out.cell.mark_written()
                continue
            if result.shape != out.shape or not torch.can_cast(result.dtype, out.dtype):
                raise RefusedError(
                    f"`{op.name()}` writes {result.dtype}{list(result.shape)} to a tensor of "
                    f"{out.dtype}{list(out.shape)}. Use the operation's result instead."
                )
            array, constant = result.jax().astype(jax_dtype(out.dtype)), result.cell.constant
            if not torch.is_grad_enabled() and jnp.issubdtype(array.dtype, jnp.inexact):
                array = views.unseen(out.jax(), array)
            out.cell.write(array, None if constant is None else constant.to(out.dtype))
        return outs[0] if len(outs) == 1 else tuple(outs)

    def _draw(self, op: Any, args: Any, kwargs: Any) -> Any:
        if op.overloadpacket not in SAMPLERS:
            raise _missing(op)
        if kwargs.pop("generator", None) is not None:
            raise RefusedError("it draws from a `torch.Generator`. Leave that out, and pass `rng`.")
        layout = layouts(op, args, kwargs)
        if self._key is None:  # Some models draw in evaluation too, and ignore the result.
            return Tensor(TensorValues(RefusedError(_NEEDS_KEY)), layout)
        self._draws += 1
        with jax.named_scope(OperationScope(op._schema.name)):
            key = jax.random.fold_in(self._key, self._draws)
            operands = mapped(Tensor.jax, args)
            array = SAMPLERS[op.overloadpacket](key, layout.shape, *operands)
            return Tensor(TensorValues(array.astype(jax_dtype(layout.dtype))), layout)

    def _compute(self, op: Any, args: Any, kwargs: Any) -> Any:
        if rules.needs_values(op, args, kwargs):
            return self._in_torch(op, args, kwargs)
        if (rule := rules.rule_of(op)) is None:
            raise _missing(op)
        results = layouts(rules.LAYOUTS.get(op, op), args, kwargs)
        flat = leaves(results, TensorLayout)
        if self._lookups and _may_lose_nan(args, flat):
            self._hidden, self._lookups = self._hidden + self._lookups, []
        self._lookups += rules.check_indices(op, args)
        if any(loses_digits(layout.dtype) for layout in flat):
            raise RefusedError(f"`{op.name()}` computes in {flat[0].dtype}. {X64}.")
        constants = _constants(op, args, kwargs, flat) or [None] * len(flat)
        arrays = _run(op, rule, flat, *promoted(op, args, kwargs, flat, _reader()))
        if op.is_view:
            rest, dtype = args[1:], jax_dtype(args[0].dtype)

            def get(i: int, parent: Any) -> Any:
                """A lens also calls this on an array of positions, which must stay integers."""
                kinds = (
                    flat if parent.dtype == dtype else [x._replace(dtype=torch.int64) for x in flat]
                )
                return _run(op, rule, kinds, (parent, *rest), kwargs)[i]

            lenses = (views.lens(op, rest, functools.partial(get, i)) for i in range(len(flat)))
            cells = map(TensorValues, arrays, constants, [args[0].cell] * len(flat), lenses)
        else:
            cells = map(TensorValues, arrays, constants)
        out = mapped(lambda layout: Tensor(next(cells), layout), results, TensorLayout)
        if op.overloadpacket in (aten.sort, aten.topk):  # So their use needs no check at run time.
            out[1].cell.limit = max(args[0].shape, default=1)
        return list(out) if str(op._schema.returns[0].type).startswith("List") else out

    def _in_torch(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operation whose result is a Python number, or has a shape that values decide."""
        args, kwargs = mapped(for_python, (args, kwargs))
        return mapped(lambda x: wrap(to_jax(x), x.dtype, x), op(*args, **kwargs))


def _may_lose_nan(args: Any, results: list[TensorLayout]) -> bool:
    def holds_nan(x: Any) -> bool:
        return x.dtype.is_floating_point or x.dtype.is_complex

    return not all(map(holds_nan, results)) and any(map(holds_nan, leaves(args)))


def _missing(op: Any, why: str = "") -> RefusedError:
    return RefusedError(
        f"there is no translation of `{op.name()}`{why}. Write that step with other operations."
    )


def _constants(op: Any, args: Any, kwargs: Any, results: list[TensorLayout]) -> list[Any]:
    """The results as ordinary tensors, if all operands are constants."""
    if any(x.cell.constant is None for x in leaves((args, kwargs))):
        return []
    is_large = any(torch.Size(layout.shape).numel() > _LARGEST_CONSTANT for layout in results)
    if is_large or "empty" in op.name() or op.overloadpacket is aten.as_strided:
        return []
    args, kwargs = mapped(lambda x: x.cell.constant, (args, kwargs))
    if op.is_view:  # A constant need not have the strides of its tensor.
        args = args[0].contiguous(), *args[1:]
    return leaves(op(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs)))


def _run(op: Any, rule: Any, results: list[TensorLayout], args: Any, kwargs: Any) -> list[Any]:
    """Calls a rule, and holds it to the shapes and dtypes that PyTorch gives."""
    try:
        arrays = jax.tree.leaves(rule(results[0], *args, **kwargs)) if results else []
    except (HarvestError, RefusedError):
        raise
    except NEEDS_VALUES as error:
        raise RefusedError(NEEDS_VALUE) from error
    except OverflowError as error:
        raise RefusedError(f"`{op.name()}` needs integers of 64 bits. {X64}.") from error
    except Exception as error:
        raise _missing(op, f" for these arguments ({error!s:.200})") from error
    if [jnp.shape(x) for x in arrays] != [layout.shape for layout in results]:
        raise _missing(op, " that gives PyTorch's shapes for these arguments")
    return [_cast(x, jax_dtype(layout.dtype)) for x, layout in zip(arrays, results, strict=True)]


def _cast(x: Any, dtype: Any) -> Any:
    is_right = isinstance(x, jax.Array) and x.dtype == dtype and not x.weak_type
    return x if is_right else jnp.asarray(x, dtype)


def _reader() -> Callable[[Tensor], Any]:
    """How an operation gets an operand's array, so that JAX's derivative is autograd's."""
    if torch.is_grad_enabled():
        return Tensor.jax
    # Both modes are off inside an `autograd.Function`.
    is_custom = not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    stop = None
    if is_custom:
        stop = functools.partial(
            without_derivative,
            f"Cannot differentiate inside the `torch.autograd.Function` at {caller(folders())}, "
            "where autograd is off. Pass it each tensor as an argument, and take only gradients "
            "that its `backward` gives.",
        )
    return lambda x: (stop or lax.stop_gradient)(x.jax()) if x.is_floating_point() else x.jax()
