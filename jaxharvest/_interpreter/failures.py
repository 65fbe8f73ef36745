"""Reports a mistake that shows only in traced values, and so only while the program runs.

The floats of the result become NaN, as those of `jnp.take` do. A result without floats raises at
run time, and so does a program that uses only its integers. Under `checkify`, all are errors that
say why.
"""

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching
from jax.interpreters import partial_eval as pe

from .. import _jax
from .._base import SiteError, is_jax_array, partition
from .derivatives import chosen, filled, is_inexact


class Check(NamedTuple):
    """A boolean array that must be true everywhere, and what is wrong if it is not."""

    ok: Any
    message: str


def checked(
    result: Any,
    checks: Sequence[Check],
    opaque: Callable[[Any], bool] = lambda _: False,
    inputs: Sequence[Any] = (),
) -> Any:
    """Returns `result`, with NaN in all its floats if a check fails. `opaque` nodes stay whole.

    Its derivatives in `inputs` are then NaN too, even if the failure left those unused.
    """
    if not (checks := undecided(checks)):
        return result
    arrays, rebuild = partition(result, is_jax_array, opaque)
    if not report(checks, arrays):
        return result
    ok, arrays = guarded(checks, arrays)
    return rebuild(tied([ok] * len(arrays), nan_unless(ok, arrays), inputs))


def tied(oks: Sequence[Any], arrays: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """`arrays`. A gradient that uses an element which is not ok is NaN in all the `inputs`.

    Each of `oks` is over the first axes of its array.
    """
    if not (inputs := [x for x in inputs if isinstance(x, jax.core.Tracer) and is_inexact(x)]):
        return list(arrays)
    floats = [is_inexact(x) for x in arrays]
    return filled(floats, _tied(chosen(floats, oks), chosen(floats, arrays), inputs), arrays)


@jax.custom_jvp
def _tied(oks: list[Any], outs: list[Any], inputs: list[Any]) -> list[Any]:
    return outs


@functools.partial(_tied.defjvp, symbolic_zeros=True)
def _tied_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    (oks, outs, inputs), (_, dots, input_dots) = primals, tangents
    totals = [
        _total(dot) * _one(_total(x))
        for x, dot in zip(inputs, input_dots, strict=True)
        if type(dot) is not SymbolicZero
    ]

    def with_alarm(ok: Any, x: Any, dot: Any) -> Any:
        own = [total for total in totals if _jax.varying(total) <= _jax.varying(x)]
        if not own or type(dot) is SymbolicZero:  # It has no derivative whether or not it is ok.
            return dot
        zeros = jnp.zeros_like(x)
        (alarm,) = _alarm_p.bind(zeros + sum(total.astype(x.dtype) for total in own))
        return dot + jnp.where(jnp.expand_dims(ok, range(np.ndim(ok), x.ndim)), zeros, alarm)

    return _tied(oks, outs, inputs), list(map(with_alarm, oks, outs, dots))


def _total(x: Any) -> Any:
    return jnp.sum(jnp.real(x))


# It has derivatives of every order, which carry an alarm to those of a gradient.
_one = jax.custom_jvp(lambda x: jnp.ones_like(x))
_one.defjvps(lambda dot, _, x: dot * _one(x))


# A tangent of zeros, whose transpose is NaN wherever the cotangent is not zero. A product with NaN
# would also spoil the gradient of code that masks a miss, as `where` and `nansum` do.
_alarm_p = Primitive("alarm")
_jax.define_by(_alarm_p, lambda x: [jnp.zeros_like(x)])
_alarm_p.def_abstract_eval(lambda x: [x])
ad.deflinear2(_alarm_p, lambda cts, _: [_alarmed(ct) for ct in cts])
batching.primitive_batchers[_alarm_p] = lambda args, dims: (_alarm_p.bind(*args), dims)


def _alarmed(ct: Any) -> Any:
    return ct if type(ct) is ad.Zero else lax.select(ct == 0, ct, jnp.full_like(ct, np.nan))


def undecided(checks: Sequence[Check]) -> list[Check]:
    """Raises for a check that is known to fail, and returns those that are traced."""
    for ok, message in checks:
        if not isinstance(ok, jax.core.Tracer):
            _raise_unless(ok, message=message)
    return [check for check in checks if isinstance(check.ok, jax.core.Tracer)]


def report(checks: Sequence[Check], arrays: Sequence[Any]) -> bool:
    """Whether `arrays` can show a failure as NaN. If they cannot, the program will raise."""
    shows = has_nan(arrays)
    for ok, message in checks:
        if shows:
            _jax.check_under_checkify(ok, message)
        else:
            require(Check(ok, message))
    return shows


def has_nan(arrays: Sequence[Any]) -> bool:
    """Whether any of these values, or types, has an element that could be NaN."""
    return any(is_inexact(x) and 0 not in x.shape for x in arrays)


def lacks_nan(arrays: Sequence[Any]) -> bool:
    """Whether any of these values, or types, has an element that could not be NaN."""
    return any(not is_inexact(x) and 0 not in x.shape for x in arrays)


def guarded(checks: Sequence[Check], arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Whether all checks hold, and `arrays`. Using their integers without that flag may raise."""
    exact = [isinstance(x, jax.core.Tracer) and lacks_nan([x]) for x in arrays]
    if not any(exact):
        return all_of(checks), list(arrays)
    oks, messages = zip(*checks, strict=True)
    operands = all_of(checks), *chosen(exact, arrays), *oks
    ok, *outs = _guard_p.bind(*operands, messages=messages, raises=True)
    return ok, filled(exact, outs, arrays)


def all_of(checks: Sequence[Check]) -> Any:
    return functools.reduce(operator.and_, (ok.all() if ok.ndim else ok for ok, _ in checks))


def nan_unless(ok: Any, arrays: Sequence[Any], only_scales: bool = False) -> list[Any]:
    """`ok` is over the first axes. It scales and does not select, so derivatives are NaN too.

    XLA turns a product with a cast mask into a select, which keeps its zeros. So NaN is added too.
    """

    def or_nan(value: float, x: Any) -> Any:
        out = lax.select(ok, *(np.full(ok.shape, one, x.dtype) for one in (value, np.nan)))
        if 0 < ok.ndim < x.ndim:
            out = lax.expand_dims(out, range(ok.ndim, x.ndim))
        return _jax.convert(out, x.dtype, True) if jax.typeof(x).weak_type else out

    def marked(x: Any) -> Any:
        if jnp.issubdtype(x.dtype, np.complexfloating):  # Or an infinite part would turn NaN.
            return lax.complex(marked(x.real), marked(x.imag))
        scaled = lax.mul(x, or_nan(1, x))
        return scaled if only_scales else lax.add(scaled, or_nan(-0.0, x))

    return [marked(x) if is_inexact(x) else x for x in arrays]


def require(check: Check, *catchers: Hashable) -> None:
    """Raises if the check fails: now, or else when the program runs. See also `catchers.py`."""
    for ok, message in undecided([check]):
        require_p.bind(ok, message=message, catchers=catchers)


def _raise_unless(ok: Any, *, message: str) -> None:
    if not np.all(ok):
        raise SiteError(message)


def _call_back(ok: Any, *, message: str, **_: Any) -> list[Any]:
    complain = functools.partial(_raise_unless, message=message)
    if isinstance(ok, jax.core.Tracer):
        lax.cond(ok.all(), lambda: None, lambda: jax.debug.callback(complain, ok))
    else:
        complain(ok)
    return []


@functools.cache
def callback_effects() -> Any:
    """The effects of a debug callback: JAX keeps such an equation, and allows it anywhere."""
    return _jax.trace(lambda: [jax.debug.callback(print)][:0], []).effects


require_p = Primitive("require")
_jax.define_by(require_p, _call_back)
_jax.define_checkify(require_p, _jax.check_rule)
require_p.def_effectful_abstract_eval(lambda ok, **_: ([], callback_effects()))
batching.primitive_batchers[require_p] = lambda args, _, **kw: (require_p.bind(*args, **kw), [])


# guard_p: (flag, *integers, *one operand for each message) -> (flag, *integers)
#
# Floats get their NaN from the flag, so dead code elimination knows whether any of them, or of
# their derivatives, survives. If none does, or if it never comes by, a failure raises.


def _guard(*args: Any, messages: tuple[str, ...], raises: bool) -> Sequence[Any]:
    for ok, message in zip(args[-len(messages) :], messages, strict=True) if raises else ():
        _call_back(ok, message=message)
    return args[: -len(messages)]


def _guard_dce(used: list[bool], *rest: Any) -> Any:
    eqn = rest[-1]  # JAX 0.10 passes only the equation.
    if not any(used):
        return [False] * len(eqn.invars), None
    kept = [True, *used[1:]]
    read = kept + [True] * len(eqn.params["messages"])
    return read, eqn.replace(
        invars=chosen(read, eqn.invars),
        outvars=chosen(kept, eqn.outvars),
        params=dict(eqn.params, raises=not used[0]),
    )


def _guard_checkify(_: Any, *args: Any, messages: tuple[str, ...], raises: bool) -> Any:
    """`report` has made the checks, so this only keeps the program from raising."""
    return args[: -len(messages)], lambda _: None, ()


def _guard_alongside(args: Sequence[Any], extras: Sequence[Any], **params: Any) -> Any:
    """Batch axes and tangents pass through as they are."""
    outs = _guard_p.bind(*args, **params)
    return outs, extras[: len(outs)]


_guard_p = Primitive("guard")
_jax.define_by(_guard_p, _guard)
_jax.define_checkify(_guard_p, _guard_checkify)
_guard_p.def_abstract_eval(lambda *avals, messages, raises: avals[: -len(messages)])
ad.primitive_jvps[_guard_p] = batching.primitive_batchers[_guard_p] = _guard_alongside
pe.dce_rules[_guard_p] = _guard_dce
