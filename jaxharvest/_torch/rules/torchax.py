"""Loads torchax's translations of PyTorch's operations, and nothing else of it.

`import torchax` changes PyTorch for the whole process: it makes "jax" the accelerator, and turns
the fast path of attention off. So its modules are loaded without its `__init__.py`, and forgotten.
"""

import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from typing import Any

from jax.extend import source_info_util

# The rules that we use. Some others give wrong values, as for a transposed convolution in groups.
_AGREEING = """
    _conj _conj_physical _log_softmax _softmax acos acosh asin asinh atan atan2 atanh bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm ceil cosh diagonal digamma eq erf erfc erfinv exp
    exp2 expand expm1 flip floor fmod ge gelu gt isinf isnan le lgamma log log10 log1p log2
    logical_and logical_not logical_or logical_xor lt maximum minimum mm ne neg permute reciprocal
    relu remainder repeat round rsqrt select sigmoid sign signbit sinh slice split
    split_with_sizes sqrt t tan tanh transpose trunc unfold view_as_complex view_as_real where
    native_layer_norm _fft_c2c _fft_c2r _fft_r2c _cdist_forward _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa linalg_qr linalg_solve_triangular linalg_matrix_exp logcumsumexp cummax
    cummin kthvalue median masked_scatter complex polar copysign hypot fmax fmin bitwise_left_shift
    bitwise_right_shift __lshift__ __rshift__ max_pool2d_with_indices max_pool3d_with_indices
    _trilinear nextafter i0 slice_scatter select_scatter diagonal_scatter tril_indices triu_indices
"""


def translations() -> dict[Any, Callable[..., Any]]:
    """From an operation, or all its overloads, to a JAX function with the same arguments."""
    is_imported = sys.modules.get("torchax") is not None
    if not is_imported:
        if (spec := importlib.util.find_spec("torchax")) is None:
            raise ModuleNotFoundError(
                "`from_torch` needs torchax. Run `pip install 'jaxharvest[torch]'`.", name="torchax"
            )
        sys.modules["torchax"] = importlib.util.module_from_spec(spec)
    try:
        rules: Any = importlib.import_module("torchax.ops.jaten")
    finally:
        for name in [] if is_imported else list(sys.modules):
            if name.partition(".")[0] == "torchax":
                del sys.modules[name]
    source_info_util.register_exclusion(os.path.dirname(rules.__file__) + os.sep)
    names = set(_AGREEING.split())
    return {
        op: translation.func
        for op, translation in rules.ops_registry.all_aten_ops.items()
        if getattr(op, "overloadpacket", op).__name__ in names
    }
