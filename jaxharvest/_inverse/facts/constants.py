"""Constant folding: values that are known at trace time, outright or for each case of a predicate.

A plan never depends on the value of a tracer, which may be differentiated: `x + W @ x` looks
diagonal at `W = 0`, yet its log-determinant has a gradient there.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph.graph import Op, Var, memoised
from ..graph.links import Copies, ids
from ..graph.masks import Cases, TangledError, compress
from ..graph.primitives import RETYPING
from ..graph.rule import rule_of

# Primitives whose results are not decided by their operands alone.
_UNFOLDABLE = {"axis_index", "platform_index", "dim_as_value", "pure_callback", "empty", "empty2"}


@contextlib.contextmanager
def evaluating() -> Iterator[None]:
    """Has JAX compute at once, whatever is being traced."""
    no_mesh = jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))
    with jax.core.eval_context(), no_mesh, jax.debug_nans(False), jax.debug_infs(False):
        yield


def constant(var: Var) -> Any:
    """A variable's value, or None if it is not known until the program runs."""
    return memoised(var, _fold, _sources) if memoised(var, _is_fixed, _sources) else None


def fixed(var: Var) -> np.ndarray | None:
    """The `constant` value as the smallest NumPy array that broadcasts to it, or None."""
    if fixed not in var.facts:
        value = None if jnp.issubdtype(var.dtype, jax.dtypes.extended) else constant(var)
        var.facts[fixed] = None if value is None else compress(np.asarray(value))
    return var.facts[fixed]


def exponent_of(op: Op) -> float | None:
    """The constant power that an operation raises its first operand to, if that is what it does."""
    if op.name == "pow":
        return None if (k := fixed(op.ins[1])) is None or k.size != 1 else float(k.item())
    if op.name == "integer_pow":
        return op.params["y"]
    return {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}.get(op.name)


def _sources(var: Var) -> Sequence[Var]:
    if var.live:
        return []
    return var.producer.ins if var.producer else [var.outer] if var.outer and var.is_copy else []


def _is_fixed(var: Var) -> bool:
    if var.live or not isinstance(var.aval, jax.core.ShapedArray):
        return False
    if var.producer is None and not var.is_copy:
        return var.value is not None and not isinstance(var.value, jax.core.Tracer)
    return (var.producer is None or _folds(var.producer)) and all(
        source.facts[_is_fixed] for source in _sources(var)
    )


def hide(var: Var) -> None:
    """Treats a variable as if it were traced."""
    var.facts[_is_fixed] = False


def _folds(op: Op) -> bool:
    if op.name in RETYPING or op.name == "identity":
        return True
    return op.name not in _UNFOLDABLE and not op.origin.eqn.effects


def _fold(var: Var) -> Any:
    values = [source.facts[_fold] for source in _sources(var)]
    if (op := var.producer) is None:
        return values[0] if values else var.value
    if op.name in RETYPING:
        return values[op.outs.index(var)]
    if op.name == "broadcast_in_dim" and not jnp.issubdtype(var.dtype, jax.dtypes.extended):
        # A view, which takes no memory and no compilation.
        return broadcast(np.asarray(values[0]), **op.params)
    if "folded" not in op.memo:
        op.memo["folded"] = applied(op, values)
    return op.memo["folded"][op.outs.index(var)]


def broadcast(x: np.ndarray, shape: Any, broadcast_dimensions: Any, **_: Any) -> np.ndarray:
    new = tuple(set(range(len(shape))) - set(broadcast_dimensions))
    return np.broadcast_to(np.expand_dims(x, new), shape)


def applied(op: Op, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
    """Runs an operation at once, on one device."""
    with evaluating():
        return unsharded(op, args, **changes)


def unsharded(op: Op, args: Sequence[Any], **changes: Any) -> Sequence[Any]:
    params = {k: None if k.endswith("sharding") else v for k, v in op.params.items()}
    return op.apply(*args, **params | changes)


# Cases

_BY_CASE: dict[str, Any] = {
    "not": np.logical_not,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "eq": np.equal,
    "ne": np.not_equal,
    "neg": np.negative,
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    **dict.fromkeys(["convert_element_type", "identity", "stop_gradient", "pvary"], np.asarray),
}
_MAX_CASES = 64


def cases(var: Var) -> Cases | None:
    """A variable's value as a function of one predicate or branch index, if it is such."""
    return memoised(var, _tabulate, _tabulated_from)


def _tabulated_from(var: Var) -> Sequence[Var]:
    op = var.producer
    if op is None or memoised(var, _is_fixed, _sources):
        return []
    return op.ins if op.name in _BY_CASE or _copies(op) else []


def _copies(op: Op) -> Copies | None:
    if len(op.ins) != 1 or len(op.outs) != 1:
        return None
    link = rule_of(op).links(op)[0][2]
    return link if isinstance(link, Copies) else None


def _tabulate(var: Var) -> Cases | None:
    if (value := fixed(var)) is not None:
        return Cases(value[..., None])
    op, operands = var.producer, [v.facts[_tabulate] for v in _tabulated_from(var)]
    if op and operands and all(operands):
        if link := _copies(op):
            return Cases.of(*link.move_cases(operands[0], 0))
        if op.name != "not" or var.dtype == bool:
            with contextlib.suppress(TangledError):
                return Cases.combine(lambda *x: _BY_CASE[op.name](*x).astype(var.dtype), *operands)
    if var.dtype == bool:
        return Cases(np.array([False, True]), var, ids(var.shape))
    if op and op.name == "clamp" and jnp.issubdtype(var.dtype, jnp.integer):  # `lax.switch`
        low, high = fixed(op.ins[0]), fixed(op.ins[2])
        if low is not None and high is not None and not low.any() and high.size == 1:
            return branch_index(var, high.item() + 1)
    return None


def branch_index(var: Var, count: int) -> Cases | None:
    """The cases of a variable that is known to lie in `range(count)`."""
    return Cases(np.arange(count), var, ids(var.shape)) if 0 < count <= _MAX_CASES else None
