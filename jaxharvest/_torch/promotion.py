"""Gives a rule its operands in the dtype that PyTorch computes in, which is not always JAX's."""

from collections.abc import Callable
from typing import Any

import torch

from .arrays import jax_dtype
from .schemas import leaves, mapped
from .tensors import Tensor, TensorLayout


def _packets(names: str) -> set[Any]:
    return {getattr(torch.ops.aten, name) for name in names.split()}


_COMPARISONS = _packets("eq ne lt le gt ge")
# These promote all their tensors, though PyTorch does not tag them as pointwise.
_PROMOTING = _packets("cat stack floor_divide sum prod mean cumsum cumprod linalg_vector_norm")
# PyTorch computes half precision in float32, and rounds once. In these that changes nothing.
_ROUNDING_ONCE = _packets("add sub mul div neg abs relu maximum minimum clone cat stack")
_WIDENED = _packets(
    "_softmax _log_softmax native_layer_norm native_group_norm var var_mean avg_pool2d avg_pool3d "
    "scaled_dot_product_attention"
)
_SELECTING = _packets("where masked_fill")
_HALF = (torch.float16, torch.bfloat16)


def promoted(
    op: Any, args: Any, kwargs: Any, results: list[TensorLayout], read: Callable[[Tensor], Any]
) -> tuple[Any, Any]:
    """The arguments of an operation, with an array for each tensor."""
    packet = op.overloadpacket
    is_pointwise = torch.Tag.pointwise in op.tags or packet in _PROMOTING
    common = None
    if packet in _COMPARISONS:
        common = torch.result_type(*mapped(lambda x: TensorLayout.of(x).on_meta(), args))
    elif is_pointwise and results[0].dtype != torch.bool and not _has_complex_part(args, results):
        common = results[0].dtype
    # A number, or a tensor without axes, is not rounded to the precision of the other operand.
    has_number = any(
        isinstance(x, float) or (isinstance(x, Tensor) and not x.ndim and x.dtype not in _HALF)
        for x in (*args, *kwargs.values())
    )
    is_exact = packet in _COMPARISONS | _SELECTING or (packet in _ROUNDING_ONCE and not has_number)
    widens = (is_pointwise and not is_exact) or packet in _WIDENED

    def convert(x: Tensor) -> Any:
        is_condition = x.dtype == torch.bool and packet in _SELECTING
        dtype = x.dtype if is_condition else common or x.dtype
        dtype = jax_dtype(torch.float32 if widens and dtype in _HALF else dtype)
        return array if (array := read(x)).dtype == dtype else array.astype(dtype)

    return mapped(convert, (args, kwargs))


def _has_complex_part(args: Any, results: list[TensorLayout]) -> bool:
    """Whether it takes a real part of complex numbers, as `abs` does."""
    return not results[0].dtype.is_complex and any(x.is_complex() for x in leaves(args))
