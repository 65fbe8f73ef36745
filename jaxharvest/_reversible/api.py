"""`reversible_scan`: traces a `lax.scan`, checks that its step has an inverse, and marks it."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import jax
from jax import lax
from jax.extend.core import Literal

from .. import _jax
from .._base import NonInvertibleError, UsageError, checked_function, checked_size
from .._interpreter import trace_trees
from .._inverse import InverseKeywords, parse, per_leaf
from .._program import Environment, bind_scan, scan_operands
from .loop import Reversal, ReversibleLoop
from .primitives import reversible_p, scans_in, with_scans


def reversible_scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
    *,
    every: int | None = None,
    unroll: int | bool = 1,
    **options: Unpack[InverseKeywords],
) -> tuple[Any, Any]:
    """`lax.scan` for an `f` that is invertible in its carry. Its gradient stores no carries.

    >>> def layer(carry, w):
    ...     a, b = carry
    ...     return (b, a + jnp.tanh(w * b)), None
    >>> def loss(ws):
    ...     return jh.reversible_scan(layer, (1.0, 2.0), ws)[0][1]
    >>> jax.grad(loss)(jnp.zeros(3)).tolist()
    [2.0, 0.0, 2.0]

    Args:
        f: As for `lax.scan`, like `init`, `xs`, `length`, `reverse` and `unroll`.
        init: The first carry.
        xs: What is scanned over.
        length: The number of steps.
        reverse: Whether to start with the last row of `xs`.
        every: Also keeps each `every`-th carry, so that rounding drifts only that far.
        unroll: How many steps make one iteration of the compiled loop.
        **options: The `assume` and `domain` of `inverse`. A `domain` bounds every carry.

    Returns:
        The last carry, and the stacked outputs. If a rebuilt carry misses a kept one by more than
        rounding explains, the gradients are NaN. See [Reversible gradients](reversible.md).

    Raises:
        NonInvertibleError: If `f` cannot be inverted in the floats of its carry.
    """
    checked_function(f, "reversible_scan", "jh.reversible_scan(f, init, xs)")
    parsed = parse(options, "reversible_scan", own=["every", "unroll"])
    for name in options.keys() - {"assume", "domain"}:
        raise UsageError(
            f"`reversible_scan` inverts the whole carry and has no log-determinant, so it takes no "
            f"`{name}`."
        )
    every = None if every is None else checked_size(every, "`every`")
    sides = [per_leaf(side, (init,), "domain") for side in parsed.domain or (None, None)]
    if any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(sides)):
        raise UsageError("The `domain` of `reversible_scan` cannot be traced. Use NumPy for it.")

    scan = functools.partial(lax.scan, f, init, xs, length, reverse, unroll)
    jaxpr, tree = trace_trees(scan, jax.tree.structure(()), [])
    if not (scans := scans_in(jaxpr)):  # Under `disable_jit`, or with no steps.
        return tree.unflatten(_jax.evaluate(jaxpr))
    # JAX leaves out of the loop what `f` returns unchanged.
    (eqn,), outs = scans, list(map(id, _jax.parts(jaxpr)[0].outvars))
    consts, carry, _ = scan_operands(eqn.params, eqn.invars)
    bounds = [[side[outs.index(id(var))] for side in sides] for var in eqn.outvars[: len(carry)]]
    reversal = Reversal(getattr(f, "__name__", "<lambda>"), every, parsed.assume, bounds)
    try:
        guards = ReversibleLoop.of(eqn.params, reversal).count_guards()
    except NonInvertibleError:
        guards = None
    if guards is None:  # The inverse may need the values of constants, such as a mask.
        known = Environment.of(jaxpr, [])
        values = [x.val if type(x) is Literal else known.get(x) for x in consts]
        holding = functools.partial(_holding, values)
        jaxpr = _jax.trace(functools.partial(with_scans, jaxpr, holding), [])
        guards = ReversibleLoop.of(scans_in(jaxpr)[0].params, reversal).count_guards()
    jaxpr, operands = _jax.closure_convert(jaxpr)
    reversal = dataclasses.replace(reversal, guards=guards)
    return tree.unflatten(reversible_p.bind(*operands, jaxpr=jaxpr, reversal=reversal))


def _holding(values: Sequence[Any], params: Any, *operands: Any) -> Sequence[Any]:
    """Runs a scan whose step holds these values of its constants, unless traced or None."""
    body, values = params["jaxpr"], [None if isinstance(x, jax.core.Tracer) else x for x in values]

    @jax.jit  # The body of a scan holds no arrays, but that of a `jit` may.
    def step(*args: Any) -> list[Any]:
        consts = [x if value is None else value for x, value in zip(args, values, strict=False)]
        return _jax.evaluate(body, *consts, *args[len(consts) :])

    return bind_scan(
        params, _jax.trace(step, body.in_avals, body), *scan_operands(params, operands)
    )
