"""How NumPy arrays, and the proxies of `_host`, enter JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.interpreters import partial_eval as pe
from jax.interpreters.partial_eval import dce_jaxpr

from .conversions import remember_origin
from .hooks import Hook, Monkeypatch, NeededBy, install
from .jaxprs import Aval, hoist_consts
from .name_stacks import keeping_scopes
from .sources import JAX_FOLDER, is_transforming
from .traces import traced_for
from .versions import private

_TAKE_CONSTANTS = (
    *("scan", "fori_loop", "while_cond", "while_body"),
    *("cond", "switch", "checkpoint / remat"),
)

# For each class of proxies, the function that gives JAX the array which a proxy stands for.
_STAND_INS: dict[type, Callable[[Any], Any]] = {}


def as_constant(array: Any, aval: Aval) -> Any:
    """A NumPy array that JAX takes as it is, with this type."""
    return private("literals", "TypedNdArray")(array, aval=aval)


def patch_constants(edit: Callable[[Any], Any]) -> Monkeypatch:
    """While `tap` traces, passes each NumPy array through `edit` as it enters a jaxpr.

    JAX caches the trace of a loop's body, and passes it the arrays anew at each call. So those are
    edited only then, as they enter the jaxpr around the loop. A scalar stays in the body.
    """

    def new_const(original: Any, self: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(value, np.ndarray) and keeping_scopes.value:
            is_passed = value.ndim and traced_for(self) in _TAKE_CONSTANTS
            array, value = value, value if is_passed else edit(value)
            if value is not array and traced_for(self) == "jit":
                remember_origin(value, lambda: array)
        return original(self, value, *args, **kwargs)

    return Monkeypatch.around(pe.DynamicJaxprTrace, "new_const", new_const)


def register_stand_in(
    kind: type, for_jax: Callable[[Any], Any], like: Callable[[Any], Any]
) -> None:
    """Has primitives take `for_jax(x)` for each `x` of this class, typed as `like(x)` is."""
    install(STAND_INS)
    canonical = private("dtypes", "canonicalize_value")
    private("core", "pytype_aval_mappings")[kind] = lambda x: jax.typeof(like(x))
    private("dtypes", "register_canonicalize_value_handler")(kind, lambda x: canonical(for_jax(x)))
    _STAND_INS[kind] = for_jax


def _new_typed_array(new: Any, cls: type, val: Any, aval: Any = None) -> Any:
    """`jnp.asarray` would take the memory of a proxy that has the right dtype, and ask nothing."""
    if type(val) in _STAND_INS and aval is None:
        val = _STAND_INS[type(val)](val)
        if type(val) is not np.ndarray:
            return val
    return new(cls, val, aval)


def _check_stand_ins() -> bool:
    def convert(tracer: Any) -> Any:
        kind = type("Proxy", (np.ndarray,), {"__jax_array__": lambda _: tracer})
        register_stand_in(kind, lambda _: tracer, np.asarray)
        return jnp.asarray(np.ones(2, np.float32).view(kind), np.float32)

    jaxpr = jax.make_jaxpr(convert)(np.zeros(2, np.float32))
    return dce_jaxpr(hoist_consts(jaxpr)[0], [True])[1][-1]  # Whether it reads the tracer.


STAND_INS = Hook(
    "the conversion of NumPy arrays",
    lambda: [Monkeypatch.around(private("literals", "TypedNdArray"), "__new__", _new_typed_array)],
    _check_stand_ins,
    NeededBy.EVERYTHING,
)


def patch_array_methods(wraps: Mapping[str, Callable[[Any], Any]]) -> list[Monkeypatch]:
    """Wraps these attributes of concrete arrays and of tracers."""
    kinds = private("array", "ArrayImpl"), jax.core.Tracer
    return [Monkeypatch(kind, name, wrap) for kind in kinds for name, wrap in wraps.items()]


def patch_asarray(f: Callable[..., Any]) -> Monkeypatch:
    """Has `jnp.asarray` call `f(jnp.array, ...)` in the place of `jnp.array(...)`."""
    return Monkeypatch.around(private("numpy.array_constructors"), "array", f)


def only_checks_range(frame: Any) -> bool:
    """Whether a caller of `__array__` is JAX's test that a number fits, which drops the array."""
    names = frame.f_code.co_name, frame.f_back and frame.f_back.f_code.co_name
    return names == ("coerce_to_array", "array") and frame.f_code.co_filename.startswith(JAX_FOLDER)


def wants_integers(frame: Any) -> bool:
    """Whether a caller of `__jax_array__` treats concrete integers otherwise than traced ones."""
    return frame.f_code.co_name in ("delete", "power", "_operator_pow") and is_transforming(frame)


def dtype_wanted_by(frame: Any) -> Any:
    """The dtype that a caller of `__jax_array__` is converting to, if it is one of JAX's casts."""
    frame = frame.f_back if frame.f_code.co_name == "<listcomp>" else frame
    name = {"array": "dtype", "_convert_element_type": "new_dtype"}.get(frame.f_code.co_name)
    return (
        frame.f_locals[name] if name and frame.f_code.co_filename.startswith(JAX_FOLDER) else None
    )
