"""Lets a handler see the rest of a program before it handles an equation.

A handler meets Python code one equation at a time, so it cannot tell which execution of a site is
the last. When it has to, the rest of the function is traced to a jaxpr instead of being run. The
handler gets the survey of that jaxpr, which is then evaluated. The function is still called once.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.extend.core import set_current_trace, take_current_trace

from .. import _jax
from .._base import is_jax_array, partition
from .channels import as_jax_array
from .claims import Survey
from .survey import survey_jaxpr


def looking_ahead(
    f: Callable[[], Any],
    needs_rest: Callable[[Survey], bool],
    foresee: Callable[[Survey], None],
    opaque: Callable[[Any], bool],
) -> Any:
    """Calls `f` inside `interpret`.

    From the first equation that `needs_rest`, if any does, the others are traced and shown to
    `foresee`. Nodes of the result that are `opaque` are never rebuilt.
    """
    with take_current_trace() as trace:
        parent, sieve, scopes = trace.parent_trace, trace.sieve, source_info_util.current()
    rebuilds = []

    def is_traced(x: Any) -> bool:
        is_tracer = isinstance(x, jax.core.Tracer) and is_jax_array(x)
        return is_tracer and trace.parent_trace is not parent

    def hold(x: Any) -> Any:
        """The function may write to a NumPy array before its use here is evaluated."""
        with set_current_trace(parent):
            return jnp.array(x) if isinstance(x, np.ndarray) and x.dtype != jax.float0 else x

    def record() -> list[Any]:
        with take_current_trace() as recorder:

            def postpones(survey: Survey) -> bool:
                with set_current_trace(parent):
                    if trace.parent_trace is parent and needs_rest(survey):
                        trace.parent_trace, trace.sieve, trace.hold = recorder, None, hold
                return trace.parent_trace is recorder

            trace.postpones = postpones
        with set_current_trace(trace), source_info_util.set_name_stack(scopes.name_stack):
            tracers, rebuild = partition(f(), is_traced, opaque)
        rebuilds.append(rebuild)
        return tracers

    try:
        with set_current_trace(parent), _jax.snapshots():
            rest = _jax.trace(record, [])
        postponed = trace.parent_trace is not parent
    finally:
        trace.parent_trace, trace.sieve, trace.postpones, trace.hold = parent, sieve, None, None
    if not postponed:
        return rebuilds[0]([])
    foresee(survey_jaxpr(rest, trace.frame.handler))
    with source_info_util.reset_name_stack():  # Its equations have their whole scopes.
        return rebuilds[0](map(as_jax_array, _jax.evaluate(rest)))
