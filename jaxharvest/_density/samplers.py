"""Recognises the calls of `jax.random`'s samplers while a function is traced, and marks them.

A call is known by the function object, and read by its documented arguments, so neither a user's
function of the same name nor a rewrite of JAX's own code can mislead. A sampler that is not listed
here is traced as usual. It is then made of listed ones, or of raw bits, which are refused.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .. import _jax
from .._jax import Aval, Jaxpr
from .draws import Draw, mark, mark_p
from .laws import continuous, discrete
from .laws.law import Law, real

_marking: Any = jax.make_user_context(False)

# Arguments that change no distribution. Any other must be known to the sampler's rule.
_HARMLESS = {"key", "shape", "dtype", "out_sharding", "unroll", "order"}
_EXACT = {
    "mode": (None, "low", "high", "highest"),
    "method": ("exact", "cholesky", "svd", "eigh"),
    "num_streams": (None,),
}
# These samplers only hash their key with a counter, and derive no further keys from it.
KEEP_THEIR_KEY = set(
    """bernoulli bits categorical cauchy exponential geometric gumbel laplace logistic lognormal
    maxwell multivariate_normal normal pareto rademacher rayleigh triangular truncated_normal
    uniform weibull_min""".split()  # noqa: SIM905
)


class SamplerCall:
    """A call of a sampler, with its `arguments` by name."""

    def __init__(self, name: str, original: Any, arguments: dict[str, Any]) -> None:
        self.name, self._original, self.arguments = name, original, arguments

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def result(self, **changes: Any) -> Any:
        with _marking(False):
            return self._original(**(self.arguments | changes))

    def marked(self, law: Law | str, result: Any, *parameters: Any, **facts: Any) -> Any:
        """Marks the result as a draw from this law. A string says why it has no law."""
        facts.setdefault("splits", self.name not in KEEP_THEIR_KEY)
        if (
            law is continuous.LAWS["uniform"]
            and 0 < (_constant(parameters[0], np.max) or 0) <= jnp.finfo(result.dtype).tiny
        ):
            parameters = np.zeros_like(parameters[0]), parameters[1]  # It only guards a logarithm.
        if isinstance(law, Law):
            ends = law.ends(parameters)
            facts["bounds"] = tuple(map(_constant, ends, (np.min, np.max)))
        key = self["key"]
        if not jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
            key = jax.random.wrap_key_data(key)
        return mark(Draw(self.name, law, **facts), result, key, *map(jnp.asarray, parameters))


def _constant(x: Any, extreme: Callable[[Any], Any]) -> Any:
    is_known = x is not None and not isinstance(x, jax.core.Tracer) and np.size(x)
    return extreme(np.asarray(x)).item() if is_known else None


def _floats(x: Any, like: Any) -> Any:
    """A parameter as floats. A constant stays a constant, since it may bound the draw."""
    dtype = like.dtype if jnp.issubdtype(like.dtype, jnp.floating) else np.dtype(float)
    dtype = jax.dtypes.canonicalize_dtype(jnp.promote_types(dtype, np.float32))
    if isinstance(x, jax.Array) and x.dtype == dtype:
        return x
    return x.astype(dtype) if isinstance(x, jax.core.Tracer) else np.asarray(x, dtype)


def _plain(law: Law, call: SamplerCall, **facts: Any) -> Any:
    result, shape = call.result(), call["shape"]
    batch = result.shape[: result.ndim - law.event_ndims]
    has_own_shape = call.name in ("double_sided_maxwell", "multinomial")
    if not (shape is None or has_own_shape or math.prod(batch) == np.prod(shape)):
        return call.marked("its elements share their randomness. Pass their `shape`", result)
    if call.name == "ball" and np.ndim(call["p"]):
        return call.marked("its `p` is no scalar", result)
    return call.marked(law, result, *(_floats(call[p], result) for p in law.parameters), **facts)


def _normal(call: SamplerCall) -> Any:
    if call["dtype"] is not None and jnp.issubdtype(call["dtype"], jnp.complexfloating):
        return _plain(continuous.COMPLEX_NORMAL, call, splits=True)
    return _plain(continuous.LAWS["normal"], call)


def _within(x: Any, dtype: Any) -> Any:
    """The nearest integers of this type. Constants stay constant."""
    xp = jnp if isinstance(x, jax.core.Tracer) else np
    x = xp.asarray(x)
    x = x if jnp.issubdtype(x.dtype, jnp.integer) else x.astype(int)
    own, wanted = jnp.iinfo(x.dtype), jnp.iinfo(dtype)
    ends = (x.dtype.type(end) for end in (max(own.min, wanted.min), min(own.max, wanted.max)))
    return xp.clip(x, *ends).astype(dtype)


def _integers(call: SamplerCall, result: Any, first: Any, last: Any) -> Any:
    first, last = _within(first, result.dtype), _within(last, result.dtype)
    if isinstance(first, jax.core.Tracer) or isinstance(last, jax.core.Tracer):
        return call.marked(discrete.INTEGERS, result, first, jnp.maximum(first, last))
    last = np.maximum(first, last)
    cases = range(int(first.min()), int(last.max()) + 1) if result.size else None
    return call.marked(discrete.INTEGERS, result, first, last, cases=cases)


def _randint(call: SamplerCall) -> Any:
    result, end = call.result(), call["maxval"]
    xp = jnp if isinstance(end, jax.core.Tracer) else np
    end = xp.asarray(end)
    end = end if jnp.issubdtype(end.dtype, jnp.integer) else end.astype(int)
    last = end - (end > end.dtype.type(jnp.iinfo(end.dtype).min)).astype(end.dtype)
    return _integers(call, result, call["minval"], last)


def _bits(call: SamplerCall) -> Any:
    result = call.result()
    return _integers(call, result, 0, result.dtype.type(jnp.iinfo(result.dtype).max))


def _categorical(call: SamplerCall) -> Any:
    result, logits = call.result(), jnp.moveaxis(jnp.asarray(call["logits"]), call["axis"], -1)
    count, batch = logits.shape[-1], logits.shape[:-1]
    if call["replace"]:
        return call.marked(discrete.CATEGORICAL, result, logits, cases=range(count))
    rows = jnp.moveaxis(result.reshape(-1, *batch), 0, -1)[..., None]
    rows = call.marked(discrete.WEIGHTED_ROWS, rows, np.arange(count)[:, None], logits)
    return jnp.moveaxis(rows[..., 0], -1, 0).reshape(result.shape)


def _rows(call: SamplerCall, result: Any, table: Any, axis: int, *logits: Any) -> Any:
    """Marks a result whose slices along `axis` were drawn from the table's without replacement."""
    result, table = jnp.moveaxis(result, axis, 0), jnp.moveaxis(table, axis, 0)
    law = discrete.WEIGHTED_ROWS if logits else discrete.SHUFFLED_ROWS
    rows, table = (x.reshape(len(x), math.prod(x.shape[1:])) for x in (result, table))
    return jnp.moveaxis(call.marked(law, rows, table, *logits).reshape(result.shape), 0, axis)


def _table(a: Any) -> Any:
    return jnp.asarray(a) if np.ndim(a) else jnp.arange(int(a))


def _permutation(call: SamplerCall) -> Any:
    result, table, axis = call.result(), _table(call["x"]), call["axis"]
    if not call["independent"]:
        return _rows(call, result, table, axis)
    rows, table = (jnp.moveaxis(x, axis, -1)[..., None] for x in (result, table))
    return jnp.moveaxis(call.marked(discrete.SHUFFLED_ROWS, rows, table)[..., 0], -1, axis)


def _choice(call: SamplerCall) -> Any:
    result, table, p = call.result(), _table(call["a"]), call["p"]
    axis = call["axis"] % table.ndim
    count, p = table.shape[axis], None if p is None else real(jnp.asarray(p))
    if not result.size:
        return result
    if not call["replace"]:
        flat = result.reshape(*table.shape[:axis], -1, *table.shape[axis + 1 :])
        logits = [] if p is None else [discrete.log_weight(p)]
        return _rows(call, flat, table, axis, *logits).reshape(result.shape)
    index = call.result(a=count, axis=0)
    if p is None:
        index = _integers(call, index, 0, count - 1)
    else:
        index = call.marked(discrete.PROPORTIONAL, index, p, cases=range(count))
    return jnp.take(table, index, axis) if np.ndim(call["a"]) else index


def _orthogonal(call: SamplerCall) -> Any:
    return call.marked("orthogonal matrices fill no volume", call.result())


def _plain_rule(law: Law, **facts: Any) -> tuple[Callable[[SamplerCall], Any], str]:
    return functools.partial(_plain, law, **facts), " ".join(law.parameters)


# For each sampler, its rule and the names of the arguments that the rule reads.
RULES: dict[str, tuple[Callable[[SamplerCall], Any], str]] = {
    **{name: _plain_rule(law) for name, law in (continuous.LAWS | discrete.LAWS).items()},
    "bernoulli": _plain_rule(discrete.LAWS["bernoulli"], cases=range(2)),
    "rademacher": _plain_rule(discrete.LAWS["rademacher"], cases=range(-1, 2, 2)),
    "ball": (functools.partial(_plain, continuous.LAWS["ball"]), "d p"),
    "normal": (_normal, ""),
    "randint": (_randint, "minval maxval"),
    "bits": (_bits, ""),
    "categorical": (_categorical, "logits axis replace"),
    "permutation": (_permutation, "x axis independent"),
    "choice": (_choice, "a replace p axis"),
    "orthogonal": (_orthogonal, "n m"),
}


def _called(name: str, original: Any, *args: Any, **kwargs: Any) -> Any:
    if not _marking.value:
        return original(*args, **kwargs)
    try:
        bound = inspect.signature(original).bind(*args, **kwargs)
    except TypeError:
        return original(*args, **kwargs)  # For Python's own message.
    rule, read = RULES[name]
    given = {k: v for k, v in bound.arguments.items() if k not in (*_HARMLESS, *read.split())}
    bound.apply_defaults()
    call = SamplerCall(name, original, dict(bound.arguments))
    for option, value in given.items():
        if not any(type(value) is type(own) and value == own for own in _EXACT.get(option, ())):
            reason = f"with `{option}={value!r:.40}` its distribution is not known"
            return jax.tree.map(functools.partial(call.marked, reason), call.result())
    return rule(call)


def _patches() -> list[_jax.Monkeypatch]:
    functions = {name: getattr(jax.random, name, None) for name in RULES}
    rules = {f: functools.partial(_called, name) for name, f in functions.items()}
    return [patch for f, rule in rules.items() for patch in _jax.patch_calls(f, rule)]


def _check() -> bool:
    with _marking(True):
        jaxpr = jax.make_jaxpr(lambda: jax.random.normal(jax.random.key(0)))()
    return jaxpr.eqns[-1].primitive is mark_p


SAMPLERS = _jax.Hook(
    "the samplers of `jax.random`", _patches, _check, _jax.NeededBy.EVERYTHING, is_temporary=True
)


def trace_with_marks(f: Callable[..., Sequence[Any]], key: Aval) -> Jaxpr:
    with SAMPLERS.applied(), _marking(True), _jax.snapshots():
        return _jax.trace(f, [key])
