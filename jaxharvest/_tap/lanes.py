"""Keeps a `vmap` inside a tapped function from being applied before its sites are made.

JAX batches each operation as it is traced, and leaves no record of which axis holds the lanes. So
while `tap` traces, the mapped function is traced for one lane, and becomes a `deferred_vmap`. The
sows then go into that body, where they are just what a `sow` in the function would have been.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax

from .. import _jax
from .._base import is_jax_array, partition
from .._interpreter import defer, may_defer
from .._jax import Jaxpr
from .search import has_names


def is_users_vmap() -> bool:
    """Whether `tap` is tracing, and the `vmap` that starts is not that of a `deferred_vmap`."""
    if not (_jax.keeping_scopes.value and may_defer()):
        return False
    frame: FrameType | None = sys._getframe(3)  # The caller of the patch.
    while frame and _jax.is_transforming(frame):
        frame = frame.f_back
    is_ours = frame is not None and frame.f_code.co_filename == defer.__code__.co_filename
    return not (is_ours or _jax.is_folding_constants() or _jax.is_under_foreign_trace())


def keep_lanes(_: None, f: Callable[..., Sequence[Any]], *args: Any) -> Sequence[Any]:
    """Calls the flat function of a `vmap`, under that `vmap`."""
    if not all(is_jax_array(x) or not isinstance(x, jax.core.Tracer) for x in args):
        with _jax.marked("vmap"):  # Its lanes are not kept, so its sites are refused.
            return f(*args)
    mapped, with_mapped = partition(args, _jax.is_mapped, lambda x: x is not args)
    rebuilds = []

    def lane(*xs: Any) -> list[Any]:
        outs = list(f(*with_mapped(xs)))
        tracers, rebuild = partition(outs, _is_tracer, lambda x: x is not outs)
        rebuilds.append(rebuild)
        return tracers

    jaxpr, consts = _jax.hoist_consts(_jax.trace(lane, list(map(jax.typeof, mapped))))
    run = functools.partial(_jax.evaluate, jaxpr)
    may_have_sites = has_names(jaxpr) or not _jax.scopes_only.value
    is_plain = all(map(_is_plain, jaxpr.outvars))
    if not (may_have_sites and is_plain) or _ends_a_derivative(jaxpr):
        with _jax.marked("vmap"):
            return rebuilds[0](run(*consts, *mapped))
    rule = functools.partial(defer, run)
    return rebuilds[0](_jax.beneath_lanes(rule, [*consts, *mapped]))


def _is_tracer(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def _is_plain(atom: Any) -> bool:
    return type(atom.aval) is jax.core.ShapedArray


def _ends_a_derivative(jaxpr: Jaxpr) -> bool:
    """Whether it is only a backward pass, as in `jacrev`, which must stay with the forward one."""
    forward, backward = set[int](), set[int]()
    for eqn in jaxpr.eqns:
        stack = _jax.name_stack(eqn)
        entries = (id(e) for e in stack if e.name == "jvp" and not _jax.is_scope(e))
        (backward if _jax.is_transposed(eqn) else forward).update(entries)
    return bool(backward) and not backward & forward
