"""What PyTorch itself says of an operation: its arguments, and the layouts of its results."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .tensors import TensorLayout


def mapped(f: Callable[[Any], Any], x: Any, kind: Any = torch.Tensor) -> Any:
    """Applies `f` to the tensors, or other `kind`, in an operation's arguments or results."""
    if isinstance(x, kind):
        return f(x)
    if isinstance(x, list | tuple):
        return tuple(mapped(f, y, kind) for y in x)
    return {key: mapped(f, y, kind) for key, y in x.items()} if isinstance(x, dict) else x


def leaves(x: Any, kind: Any = torch.Tensor) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, x, kind)
    return found


def layouts(op: Any, args: Any, kwargs: Any) -> Any:
    """The layouts of the results. It raises what PyTorch would for arguments that do not fit."""
    args, kwargs = mapped(TensorLayout.of, (args, kwargs))
    # 1 == 1.0 == True, but they give different dtypes.
    kinds = tuple(map(type, (*args, *kwargs.values())))
    return _layouts(op, args, tuple(kwargs.items()), kinds, torch.get_default_dtype())


@functools.lru_cache(4096)
def _layouts(op: Any, args: Any, keywords: Any, *_: Any) -> Any:
    args, kwargs = mapped(TensorLayout.on_meta, (args, dict(keywords)), TensorLayout)
    arguments = op._schema.arguments if hasattr(op, "_schema") else ()
    if any(argument.name == "device" and argument.kwarg_only for argument in arguments):
        kwargs.update(device="meta", pin_memory=None)
    return mapped(TensorLayout.of, op(*args, **kwargs))


def with_defaults(op: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """Every positional argument. PyTorch leaves out those at the end that have their default."""
    rest = (a for a in op._schema.arguments[len(args) :] if not a.kwarg_only)
    return *args, *(kwargs.pop(a.name, a.default_value) for a in rest)


@functools.cache
def functional(op: Any) -> Any:
    """The operation that returns what this one writes to `self` or to `out`, or None."""

    def inputs(op: Any) -> list[str]:
        return [str(a.type) for a in op._schema.arguments if not a.is_out]

    name = op.overloadpacket.__name__
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    pure = (other for other in overloads if not other._schema.is_mutable)
    return next((other for other in pure if inputs(other) == inputs(op)), None)
