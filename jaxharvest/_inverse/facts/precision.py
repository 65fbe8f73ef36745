"""How coarsely an operation rounds, which its parameters and the platform may decide.

A product of float32 matrices keeps 8 bits of its operands on a TPU and 11 on a GPU, unless its
`precision` asks for more. Guards allow for that error. A parameter that narrows the result's type
loses information as a cast does, and is refused as one.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..._jax import Params
from ..graph.graph import Op
from ..graph.masks import ALL
from ..graph.primitives import COPIES
from ..graph.rule import Known, Obstacle

# The significant bits of the operand types that the names of `lax.DotAlgorithmPreset` start with.
_BITS = {"BF16": 8, "F16": 11, "TF32": 11, "F32": 24, "F64": 53, "F8E4M3FN": 4}
# The bits that a float32 operand keeps on a GPU, and on a TPU.
_ON_ACCELERATORS = {
    lax.Precision.DEFAULT: (11, 8),
    lax.Precision.HIGH: (11, 15),
    lax.Precision.HIGHEST: (24, 23),
}


_EXACT = COPIES | {"neg", "abs", "max", "min", "clamp", "real", "imag", "conj", "complex"}
_ROUNDED_ONCE = {"add", "add_any", "sub", "mul", "square", "sqrt", "reduce_sum", "cumsum"}
# XLA's approximations of the other functions are off by up to this many roundings.
_APPROXIMATE = dict.fromkeys(["tanh", "erf", "erfc", "erf_inv", "ndtr", "ndtri"], 4)
_APPROXIMATE |= {"eigh": 8, "svd": 8, "qr": 8, "eig": 32}


def epsilon(dtype: Any) -> float:
    """The gap between 1 and the next number of this type."""
    return float(jnp.finfo(dtype).eps)


def roundoff(dtype: Any) -> float:
    """The largest relative error of rounding a number to this type."""
    return epsilon(dtype) / 2


def own_roundoff(name: str, params: Params, dtype: Any, operand: Any) -> float:
    """The relative error that an operation adds to a result of this type, but for cancellation."""
    if name in _EXACT:
        return 0.0
    if name == "reduce_precision":
        return max(roundoff(dtype), 2.0 ** -(params["mantissa_bits"] + 1))
    if name == "convert_element_type":
        is_exact = jnp.issubdtype(operand, jnp.inexact) and not is_narrower(dtype, operand)
        return 0.0 if is_exact else roundoff(dtype)
    if name in _ROUNDED_ONCE:
        return roundoff(dtype)
    # A function of a narrow type is computed in single precision, and then rounded once.
    count = _APPROXIMATE.get(name, 2) if np.dtype(dtype).itemsize > 2 else 1
    accuracy = params.get("accuracy")
    if isinstance(accuracy, lax.Tolerance):
        return max(accuracy.rtol, max(count, 2 * accuracy.ulps) * roundoff(dtype))
    return count * roundoff(dtype)


def operand_roundoff(params: Params, dtype: Any) -> Any:
    """The relative error to which a product or a convolution rounds its operands, and else 0."""
    if "precision" not in params:
        return 0.0
    precision = params["precision"]
    if (bits := _algorithm_bits(precision)) is not None:
        return 2.0**-bits
    if dtype not in (np.float32, np.complex64):
        return 0.0
    levels = precision if type(precision) is tuple else (precision,)
    kept = (_ON_ACCELERATORS.get(own, _ON_ACCELERATORS[lax.Precision.DEFAULT]) for own in levels)
    return _by_platform(*map(min, zip(*kept, strict=True)))


def _algorithm_bits(precision: Any) -> int | None:
    """An algorithm of several passes splits each operand into a sum of narrow numbers."""
    if isinstance(precision, lax.DotAlgorithm):
        bits = min(jnp.finfo(dtype).nmant + 1 for dtype in precision[:2])
        passes = precision.num_primitive_operations
    elif isinstance(precision, lax.DotAlgorithmPreset):
        first, *_, last = f"{precision.name}_".split("_")[:4]
        if first not in _BITS:
            return None
        bits, passes = _BITS[first], int(last[1:]) if last.startswith("X") else 1
    else:
        return None
    return bits if passes < 3 else 2 * bits - 1 if passes < 6 else 3 * bits - 1


@functools.partial(jax.jit, static_argnums=(0, 1))
def _by_platform(gpu: int, tpu: int) -> Any:
    """The error for these numbers of bits, chosen at lowering so that an export is right too."""
    on_gpu, on_tpu, none = (functools.partial(np.float32, u) for u in (2.0**-gpu, 2.0**-tpu, 0))
    return lax.platform_dependent(cuda=on_gpu, rocm=on_gpu, tpu=on_tpu, default=none)


def is_narrower(new: Any, old: Any) -> bool:
    """Whether a cast from `old` to `new` maps several values to one."""
    if not jnp.issubdtype(old, jnp.inexact):
        return not jnp.issubdtype(new, jnp.inexact) and np.dtype(new).itemsize < old.itemsize
    if not jnp.issubdtype(new, jnp.inexact):
        return True
    before, after = jnp.finfo(old), jnp.finfo(new)
    return after.nmant < before.nmant or after.nexp < before.nexp


def _types_asked_for(op: Op) -> list[tuple[str, Any]]:
    """The types that an operation's parameters have it round to, with each one's parameter."""
    asked = [(name, op.params.get(name)) for name in ("preferred_element_type", "out_dtype")]
    algorithm = op.params.get("precision")
    if isinstance(algorithm, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        asked.append(("precision", algorithm.accumulation_type))
    if isinstance(algorithm, lax.DotAlgorithm):  # No accelerator's default is coarser than this.
        asked += [("precision", dtype) for dtype in algorithm[:2] if np.dtype(dtype).itemsize < 2]
    return [(name, np.dtype(dtype)) for name, dtype in asked if dtype is not None]


def hidden_cast(op: Op, known: Known) -> Obstacle | None:
    """The obstacle, if a parameter has an operation round an unknown operand to a narrower type."""
    for name, dtype in _types_asked_for(op):
        for var in op.ins:
            # As with a cast, a return to the precision of the input is no loss.
            returns = jnp.issubdtype(var.dtype, jnp.floating) and dtype in op.setting.widest
            if known(var) is not ALL and is_narrower(dtype, var.dtype) and not returns:
                remedy = f"Leave `{name}` out, or give the input the type {dtype} to begin with."
                return Obstacle(op, True, f"its `{name}` rounds {var.dtype} to {dtype}", remedy)
    return None
