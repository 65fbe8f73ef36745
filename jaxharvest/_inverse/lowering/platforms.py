"""Inverts a function that holds a `lax.platform_dependent`, once for each platform that it names.

The platform is known only when the program is lowered, and an export may be for any. A plan has to
see through the branch, which may be a part of an affine region, so each platform gets its own.
"""

import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from ... import _jax
from ..._base import NonInvertibleError, Setting
from ..._jax import Jaxpr
from ..._program import all_equations

P = TypeVar("P")
T = TypeVar("T")

# The platform that is being planned for. `_OTHER` stands for all that the function does not name.
_planned_for: contextvars.ContextVar[str | None] = contextvars.ContextVar("platform", default=None)
_OTHER = "default"
# JAX's own functions name it, for use inside a Pallas kernel. No program is lowered for it.
_KERNELS = {"mosaic"}


def branch_taken(platforms: Sequence[Sequence[str] | None]) -> int | None:
    """Which branch of a `platform_dependent` runs, if that is known."""
    platform = _planned_for.get()
    if platform is None and any(set(names or ()) - _KERNELS for names in platforms):
        return None
    return next((i for i, own in enumerate(platforms) if own is None or platform in own), None)


def on_each_platform(jaxpr: Jaxpr, plan: Callable[[], P], run: Callable[[P], T]) -> T:
    """`run(plan())`, as it is for the platform that the program will be lowered for."""
    conds = (eqn.params.get("branches_platforms") for eqn in all_equations(jaxpr.eqns))
    names = sorted(set(jax.tree.leaves(list(conds))) - _KERNELS)
    if not names:
        return run(plan())
    here = [*names, _OTHER][_jax.own_platform([*([name] for name in names), None])]
    with Setting(_planned_for, here):
        own = plan()

    def branch(name: str) -> T:
        with Setting(_planned_for, name):
            try:
                found = own if name == here else plan()
            except NonInvertibleError as error:
                reason = f"{error} That is so on another platform than this one ({name})."
            else:
                return run(found)
        refused = _refused_p.bind(reason=reason)
        return jax.tree.map(lambda x: jnp.where(refused, jnp.zeros_like(x), x), branch(here))

    return lax.platform_dependent(**{n: functools.partial(branch, n) for n in [*names, _OTHER]})


def _refuse(context: Any, *, reason: str) -> Any:
    raise NonInvertibleError(reason)


# A boolean that cannot be lowered. JAX lowers only the branches of the platforms that it serves.
_refused_p = Primitive("refused_on_platform")
_refused_p.def_abstract_eval(lambda *, reason: jax.core.ShapedArray((), np.bool_))
_refused_p.def_impl(functools.partial(_refuse, None))
mlir.register_lowering(_refused_p, _refuse)
