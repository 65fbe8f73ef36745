"""The hooks that only `tap` needs, which its first call installs. They act only while it traces."""

import sys
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental import checkify
from jax.extend.core import Primitive

from .. import _host, _jax
from .._frameworks import folders
from .._jax import Hook, NeededBy, Params
from .lanes import is_users_vmap, keep_lanes


def install_tap_hooks() -> None:
    _jax.install(*HOOKS)
    _jax.define_sparsify(_host.note_p, lambda *_, role: [])


def _end_scope() -> None:
    """Notes a scope that has no equation. Unseen, it would shift the rows of a name."""
    if follower := _host.active_follower():
        follower.end_scope()
    if _jax.is_scope_empty() and not _jax.is_under_foreign_trace():
        # Frameworks open scopes for other things than calls, such as to make a layer's weights.
        opener = sys._getframe(2)
        if not opener.f_code.co_filename.startswith(folders()):
            _host.note("empty")


def _inlines_scopes(primitive: Primitive, params: Params) -> bool:
    if not (_jax.keeping_scopes.value and primitive.name == "jit"):
        return False
    is_inlined = params["inline"] is True or getattr(params["inline"], "name", "") == "JAX_EARLY"
    return is_inlined and any(map(_jax.name_stack, params["jaxpr"].eqns))


def _scopes_under(transformation: str) -> Callable[[Primitive, Params], bool]:
    return lambda primitive, params: (
        _jax.keeping_scopes.value and bool(_jax.current_scopes()) and _jax.is_under(transformation)
    )


def _traced(f: Callable[..., Any], x: Any = 1.0) -> Any:
    with _jax.keeping_scopes(True), _host.Follower(bool, opaque=False).following():
        return jax.make_jaxpr(f)(x)


_layer = jax.named_call(lax.sin, name="layer")


def _check_scope_exit() -> bool:
    def f(x: Any) -> None:
        with jax.named_scope("empty"):
            pass

    return list(map(_host.role_of, _traced(f).eqns)) == ["empty"]


def _check_constants() -> bool:
    def f(x: Any) -> Any:
        y = lax.add(x, array := np.zeros(2, np.float32))
        array += 1
        return y

    jaxpr = _traced(f, np.zeros(2, np.float32))
    (constant,) = jaxpr.consts or [jaxpr.eqns[-1].invars[1].val]
    return not np.any(np.asarray(constant))


def _check_inlining() -> bool:
    inline = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    layer = jax.jit(_layer, inline=inline)
    first, second = map(_jax.name_stack, _traced(lambda x: layer(layer(x))).eqns)
    return not first or first[0] is not second[0]


def _check_checkify() -> bool:
    eqn = _traced(checkify.checkify(_layer)).eqns[-1]
    return "checkify" in [entry.name for entry in _jax.name_stack(eqn)]


def _check_vmap() -> bool:
    (eqn,) = _traced(jax.vmap(_layer), np.zeros(2, np.float32)).eqns
    return bool(eqn.primitive.name == "deferred_vmap")


HOOKS = (
    Hook(
        "the end of a `named_scope`",
        lambda: [_jax.patch_scope_exit(_end_scope)],
        _check_scope_exit,
        NeededBy.EVERYTHING,
    ),
    # Without it, a later write to a NumPy array would change its earlier uses.
    Hook(
        "the constants of a jaxpr",
        lambda: [_jax.patch_constants(_host.frozen)],
        _check_constants,
        NeededBy.EVERYTHING,
    ),
    Hook(
        "the inlining of `jit`",
        lambda: [_jax.patch_inlining(), _jax.patch_whole_calls()],
        _check_inlining,
        _inlines_scopes,
    ),
    Hook(
        "the scopes of `checkify`",
        lambda: [_jax.patch_checkify_scopes()],
        _check_checkify,
        _scopes_under("checkify"),
    ),
    Hook(
        "`vmap`",
        lambda: [_jax.patch_vmap(is_users_vmap, keep_lanes)],
        _check_vmap,
        _scopes_under("vmap"),
    ),
)
