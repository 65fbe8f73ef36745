"""Splits and compiles each program once, however often its function is traced."""

import functools
from collections.abc import Hashable
from typing import Any

import jax

from .. import _jax
from .._interpreter import fingerprint_of, holds_wide, is_concrete, transform, widened
from .._jax import Jaxpr
from .._program import Program, split
from .._runtime import Remove
from .locating import Request, locate
from .tracing import as_harvested


class Plan:
    """A program and where to cut it. It holds no operands, and compares by its equations."""

    def __init__(self, jaxpr: Jaxpr, request: Request, with_rules: bool = True) -> None:
        self.jaxpr, self.request = jaxpr, request
        scopes = tuple(_jax.name_stack(eqn) for _, _, eqn in Program(jaxpr).equations())
        self._key: Hashable = request, fingerprint_of(jaxpr, with_rules), scopes
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Plan and self._key == other._key)

    def __repr__(self) -> str:
        return f"Cut({self.request.pattern!r}, step={self.request.step})"

    def compiled(self) -> "Compiled":
        """The halves of an equal plan. Custom rules count only if a derivative may be taken."""
        return _compiled(Plan, self._without_rules if is_concrete() else self)

    @functools.cached_property
    def _without_rules(self) -> "Plan":
        """A user's rule is a new closure in each trace, and so would always compile again."""
        return Plan(self.jaxpr, self.request, with_rules=False)


class Compiled:
    """The halves of a plan, as functions.

    Attributes:
        site: The sow that ends the first half.
        consts: What the second half closes over, such as the weights of a `jit` that was split.
        before: Takes the program's operands.
        after: Takes `consts`, and then the inputs of the second half.
    """

    def __init__(self, plan: Plan) -> None:
        jaxpr, request = plan.jaxpr, plan.request
        self.is_wide = holds_wide(jaxpr)
        with widened(self.is_wide):
            if request.exclusive:
                jaxpr = transform(jaxpr, Remove(request.tag, own=False, others=True))
            found = locate(jaxpr, request)
            self.site, self.halves = found[0], split(jaxpr, [one.address for one in found])
        before, consts = _jitted(self.halves.before, "before_cut")
        self.before = functools.partial(before, *consts)
        self.after, self.consts = _jitted(self.halves.after, "after_cut")


def _jitted(closed: Jaxpr, name: str) -> tuple[Any, list[Any]]:
    jaxpr, consts = _jax.hoist_consts(closed)
    jaxpr = _jax.close(jaxpr)

    def run(*args: Any) -> list[Any]:
        return _jax.evaluate(as_harvested(jaxpr), *args)  # `jit` traces it again for each gate.

    run.__name__ = name
    return jax.jit(run), consts


@_jax.weak_cache(maxsize=128, trace_context_in_key=False)
def _compiled(_: type, plan: Plan) -> Compiled:
    """Its first argument never dies. This kind of cache is emptied by `jax.clear_caches`."""
    return Compiled(plan)
