"""Turns a traced sampler into a *model*: a jaxpr with a `draw` for each draw that matters.

A draw matters if its key derives from the sampler's, and it reaches an output.
"""

import dataclasses
import enum
import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Literal

from .. import _jax
from .._base import caller
from .._effects import starts_a_counter
from .._inverse import raises_for_equinox
from .._jax import Jaxpr
from .._program import (
    Body,
    Call,
    Cond,
    Scan,
    While,
    all_equations,
    as_call,
    bodies_of,
    called_jaxpr,
    higher_order,
    is_ref,
    with_equations,
)
from .draws import draw_of, draw_p, draws_in, mark_p
from .refusals import DensityError, described, line_of, listed


class Source(enum.Flag):
    """What a value depends on. One that depends on a key only through draws has no `KEY`."""

    NONE = 0
    KEY = enum.auto()
    DRAW = enum.auto()
    TRACER = enum.auto()
    COUNTER = enum.auto()  # How many keys `state.next_key` has given.


class Sources(dict[Any, Source]):
    """The sources of each variable of a jaxpr, given those of its inputs."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Source]) -> None:
        jaxpr = _jax.parts(jaxpr)[0]
        super().__init__(zip(jaxpr.invars, inputs, strict=True))
        for eqn in jaxpr.eqns:
            self.update(zip(eqn.outvars, results_of(eqn, self.of(eqn.invars)), strict=True))
        self.outputs = self.of(jaxpr.outvars)

    def of(self, atoms: Sequence[Any]) -> list[Source]:
        return [Source.NONE if type(x) is Literal else self.get(x, Source.NONE) for x in atoms]


def _joined(sources: Sequence[Source]) -> Source:
    return functools.reduce(operator.or_, sources, Source.NONE)


@_jax.weak_cache(trace_context_in_key=False)
def sources_in(jaxpr: Jaxpr, inputs: tuple[Source, ...]) -> Sources:
    return Sources(jaxpr, inputs)


def inputs_of(body: Body, operands: Sequence[Source]) -> tuple[Source, ...]:
    """The sources of a body's inputs, at any step."""
    inputs = [operands[i] for i in body.operands]
    while body.kind == "step":
        made = zip(body.carry, sources_in(body.jaxpr, tuple(inputs)).outputs, strict=False)
        if not (more := {i: inputs[i] | new for i, new in made if new not in inputs[i]}):
            break
        inputs = [more.get(i, old) for i, old in enumerate(inputs)]
    return tuple(inputs)


def results_of(eqn: Any, operands: Sequence[Source]) -> list[Source]:
    if eqn.primitive is draw_p or (eqn.primitive is mark_p and Source.KEY in operands[1]):
        return [Source.DRAW]
    if eqn.primitive is mark_p:
        return [_joined(operands) & ~Source.COUNTER]
    if starts_a_counter(eqn):
        return [Source.COUNTER]
    how, bodies = higher_order(eqn.primitive), bodies_of(eqn)
    if not bodies or not (any(operands) or draws_in(eqn)):
        return [_joined(operands)] * len(eqn.outvars)
    ins = [inputs_of(body, operands) for body in bodies]
    outs = [sources_in(body.jaxpr, own).outputs for body, own in zip(bodies, ins, strict=True)]
    if isinstance(how, While):
        return [_joined([*operands, *outs[0], *outs[1]])] * len(eqn.outvars)
    chooser = operands[0] if isinstance(how, Cond) else Source.NONE
    return [_joined([chooser, *each]) for each in zip(*outs, strict=True)]


def with_draws(jaxpr: Jaxpr, inputs: Sequence[Source]) -> Jaxpr:
    """The jaxpr with a numbered `draw` for each mark that matters. Those still take their keys."""
    return _jax.prune(_numbered(jaxpr, tuple(inputs), itertools.count()))


def _numbered(jaxpr: Jaxpr, inputs: tuple[Source, ...], numbers: Iterator[int]) -> Jaxpr:
    sources = sources_in(jaxpr, inputs)

    def edit(eqn: Any) -> Any:
        operands = sources.of(eqn.invars)
        if Source.KEY not in _joined(operands):
            return eqn
        if eqn.primitive is mark_p and Source.KEY in operands[1]:
            draw = dataclasses.replace(eqn.params["draw"], number=next(numbers))
            params = {"draw": draw, "aval": eqn.outvars[0].aval}
            return eqn.replace(primitive=draw_p, invars=eqn.invars[1:], params=params)
        if not _has_marks(eqn):
            return eqn
        if called_jaxpr(eqn) is not None:  # JAX prunes no call that has a custom rule.
            eqn = as_call(eqn, _jax.close(called_jaxpr(eqn)))
        if isinstance(higher_order(eqn.primitive), While):
            operands = [Source.KEY] * len(operands)
        return _with_bodies(eqn, lambda b: _numbered(b.jaxpr, inputs_of(b, operands), numbers))

    return _edited(jaxpr, edit)


def _has_marks(eqn: Any) -> bool:
    return any(own.primitive is mark_p for own in all_equations([eqn]))


def _edited(jaxpr: Jaxpr, edit: Callable[[Any], Any]) -> Jaxpr:
    inner = _jax.parts(jaxpr)[0]
    return with_equations(jaxpr, list(map(edit, inner.eqns)), inner.outvars)


def _with_bodies(eqn: Any, edit: Callable[[Body], Jaxpr]) -> Any:
    how, bodies = higher_order(eqn.primitive), bodies_of(eqn)
    return how.with_bodies(eqn, list(map(edit, bodies))) if how and bodies else eqn


def without_keys(jaxpr: Jaxpr) -> Jaxpr:
    """The model: the same jaxpr, whose draws take only their parameters."""

    def edit(eqn: Any) -> Any:
        if eqn.primitive is draw_p:
            return eqn.replace(invars=eqn.invars[1:])
        return _with_bodies(eqn, lambda body: _edited(body.jaxpr, edit)) if draws_in(eqn) else eqn

    return _jax.prune(_edited(jaxpr, edit))


def check_model(model: Jaxpr, inputs: Sequence[Source]) -> None:
    """Refuses randomness that is no known draw, and draws in places that we cannot follow."""
    eqns = _jax.parts(model)[0].eqns
    for eqn in all_equations(eqns):
        _check_equation(eqn)
    blamed = _reader_of_key(model, tuple(inputs))
    if blamed or Source.KEY in _joined(sources_in(model, tuple(inputs)).outputs):
        what = f"{described(blamed)} reads the key" if blamed else "the result holds a key"
        raise DensityError(
            f"{what}, which only the samplers of `jax.random` may do. Draw with those, in code "
            "that is traced during the call, and return no key."
        )
    if not any(map(draws_in, eqns)):
        raise DensityError(
            "the result depends on no draw. The sampler's first argument must be its key, and its "
            f"draws must use keys that derive from that. (Called at {caller()}.)"
        )


def _reader_of_key(jaxpr: Jaxpr, inputs: tuple[Source, ...]) -> Any:
    """The first equation that computes anything but keys from a key."""
    sources = sources_in(jaxpr, inputs)
    for eqn in _jax.parts(jaxpr)[0].eqns:
        if Source.KEY not in _joined(operands := sources.of(eqn.invars)):
            continue
        if draws_in(eqn) and (bodies := bodies_of(eqn)):
            inner = (_reader_of_key(body.jaxpr, inputs_of(body, operands)) for body in bodies)
            if found := next(filter(None, inner), None):
                return found
        elif not all(jnp.issubdtype(v.aval.dtype, jax.dtypes.prng_key) for v in eqn.outvars):
            return eqn
    return None


def _check_equation(eqn: Any) -> None:
    draw, how = draw_of(eqn), higher_order(eqn.primitive)
    if draw and isinstance(draw.law, str):
        raise DensityError(f"{described(eqn)} has none: {draw.law}.")
    if any(map(is_ref, eqn.invars)):
        raise DensityError(
            f"{described(eqn)} uses a `Ref`, and a density is computed out of order. Use arrays."
        )
    is_callback = eqn.primitive.name in ("pure_callback", "io_callback")
    if is_callback and eqn.outvars and not raises_for_equinox(eqn):
        raise DensityError(
            f"{described(eqn)} runs code that we cannot see, and that may draw. Draw with "
            "`jax.random`, or compute that value outside and pass it as an argument."
        )
    if draw or isinstance(how, Call | Cond | Scan) or not (inside := draws_in(eqn)):
        return
    if isinstance(how, While):
        raise DensityError(
            f"{listed(inside)} is in a `while_loop`, such as a rejection loop, so the result does "
            "not tell how often it ran. Use a `scan` of a fixed length, or a sampler that needs no "
            "loop, such as `truncated_normal`."
        )
    raise DensityError(
        f"{listed(inside)} is inside `{eqn.primitive.name}` at {line_of(eqn)}. Draw outside of it."
    )
