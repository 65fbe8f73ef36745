"""`state.value_and_grad`, which differentiates a function in its variables.

It traces the function, threads the variables through that jaxpr as explicit inputs and outputs, and
calls `jax.grad` on the result. The final values are then assigned in the `pure` around it.
"""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from .. import _jax
from .._base import (
    StateError,
    caller,
    check_not_lazy,
    checked_loss,
    closest,
    is_jax_array,
    like,
    partition,
    transformation,
)
from .._interpreter import Context, Frame, survey_jaxpr, walk
from .._runtime import Name, gate, place, placed
from .calls import as_patterns, listed, read_path
from .operations import StateOp
from .run import PureRun, check_type, current, matcher
from .threader import Threader, Variable


@transformation("state.value_and_grad(f, pattern)(x)")
def value_and_grad(
    f: Callable[..., Any], /, pattern: str | Iterable[str], *, has_aux: bool = False
) -> Callable[..., tuple[Any, dict[str, Any]]]:
    """Turns a loss into a function that returns it, and its gradient in some variables by path.

    The gradient is in the values that they have on entry, or are made with. The assignments of `f`
    are kept.

    >>> def loss(x):
    ...     return (x * state.variable("w", lambda: 3.0)) ** 2
    >>> state.pure(state.value_and_grad(loss, "w"))({}, None, 2.0)[0]
    (Array(36., dtype=float32), {'w': Array(24., dtype=float32)})

    Args:
        f: A function that can be traced, and returns a real scalar.
        pattern: An absolute pattern, or several. It covers the variables that `f` makes.
        has_aux: Whether `f` returns `(loss, aux)`, which is then the first result.
    """
    patterns = as_patterns(pattern)

    def wrapper(*args: Any, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        run, rebuilds = current("value_and_grad"), []

        def flat() -> list[Any]:
            loss, aux = checked_loss(f(*args, **kwargs), has_aux, "state.value_and_grad")
            check_not_lazy(aux, (args, kwargs), "`value_and_grad`")
            arrays, rebuild = partition(aux, is_jax_array)
            rebuilds.append(rebuild)
            return [loss, *arrays]

        with placed(place.get()._replace(gradients=place.get().gradients + 1)), _jax.snapshots():
            jaxpr = _jax.trace(flat, [])
        (loss, *aux), grads = _differentiate(run, jaxpr, patterns)
        return ((loss, rebuilds[0](aux)) if has_aux else loss), grads

    return like(f, wrapper)


def _differentiate(run: PureRun, jaxpr: Any, patterns: tuple[str, ...]) -> tuple[list[Any], Any]:
    scope = place.get().scope
    StateOp("placed", Name((), ""), caller(), assumed=scope)()
    handler = Threader("variables", scope)
    survey = survey_jaxpr(jaxpr, handler)
    used = {k: [u.info for u in t.uses] for k, t in survey.items() if isinstance(k, str)}
    for key in survey:
        if isinstance(key, StateOp):  # Checked now, before borrowing makes the variables.
            key.but(assumed=(*key.assumed[:2], False))()
    for path, operations in used.items():
        run.lanes_of.setdefault(path, survey[path].uses[0].lanes)
        for operation in operations:
            run.mention(path, operation)
            check_type(operation.but(name=Name((), path)), run.known[path])
    paths = listed(run, patterns, every_step=False)
    for pattern in patterns:
        if not any(map(matcher([pattern]), paths)):
            near = ", ".join(map(repr, closest(pattern, run.known)))
            raise StateError(
                f"{pattern!r} matches no variable, in `state.value_and_grad` (at {caller()}). "
                f"Patterns are absolute. {f'The closest paths are {near}.' * bool(near)}"
            )
    if gate.value.edit:
        run.differentiated.update(dict.fromkeys(paths, place.get().gradients))
    cells = {path: _borrowed(run, path) for path in dict.fromkeys([*used, *paths])}

    def loss(moving: dict[str, list[Any]], initial: dict[str, list[Any]]) -> Any:
        frame = Frame(Context(handler))
        frame.cells = {
            p: Variable(moving.get(p, c.leaves), c.made, initial.get(p, c.initial))
            for p, c in cells.items()
        }
        outs = walk(frame, jaxpr, [])
        return outs[0], (outs, {path: frame.cells[path] for path in used})

    moving = {path: cells[path].leaves for path in paths}
    made = {p: cells[p].leaves for p in used if any(op.kind == "initial" for op in used[p])}
    (grads, _), (outs, after) = jax.grad(loss, (0, 1), has_aux=True, allow_int=True)(moving, made)
    for path, cell in after.items():
        if cell.made is not None:
            read_path(run, path, "create")(cell.made, *cell.initial)
        for assigned in [op for op in used[path] if op.kind == "assign"][:1]:
            assign = read_path(run, path, "assign")
            assign.but(source=assigned.source, init=None, makes=False)(*cell.leaves)
    return list(map(jnp.asarray, outs)), {p: run.known[p].tree.unflatten(grads[p]) for p in paths}


def _borrowed(run: PureRun, path: str) -> Variable:
    """A cell that starts from the variable's present value in `pure`."""
    known = run.known[path]
    made = None if known.sure or known.init else jnp.asarray(read_path(run, path, "made")()[0])
    leaves = read_path(run, path)()
    return Variable(leaves, made, None if made is None else leaves)
