"""Splits and compiles each program once, however often its function is traced."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

from .. import _jax
from .._interpreter import (
    caught,
    checked,
    fingerprint_of,
    holds_wide,
    is_concrete,
    transform,
    widened,
)
from .._jax import Jaxpr
from .._program import Program, inner_jaxprs, split
from .._runtime import Remove, Sown, gate, install_hooks
from .layout import Parted
from .locating import CutRequest, locate
from .results import Same
from .tracing import as_harvested


class CutPlan:
    """A program and where to cut it. It holds no operands, and compares by its equations.

    Attributes:
        line: Where the function that `cut` returned was called.
    """

    def __init__(
        self, jaxpr: Jaxpr, request: CutRequest, line: str, with_rules: bool = True
    ) -> None:
        self.jaxpr, self.request, self.line = jaxpr, request, line
        eqns = [eqn for _, _, eqn in Program(jaxpr).equations()]
        consts = (x for eqn in eqns for body in inner_jaxprs(eqn) for x in _jax.parts(body)[1])
        self._embedded = frozenset(id(x) for x in consts if isinstance(x, jax.Array))
        scopes = tuple(tuple(entry.name for entry in _jax.name_stack(eqn)) for eqn in eqns)
        fingerprint = fingerprint_of(jaxpr, with_rules, key=functools.partial(_param_key, line))
        self._key: Hashable = request, fingerprint, scopes
        self._hash = hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is CutPlan and self._key == other._key)

    def __repr__(self) -> str:
        return f"Cut({self.request.pattern!r}, step={self.request.step})"

    def __reduce__(self) -> Any:
        return _unpickled, (_jax.dumps((self.jaxpr, self.request, self.line)),)

    def __deepcopy__(self, memo: Any) -> "CutPlan":
        return self

    def compiled(self) -> "Compiled":
        """The halves of an equal plan. Custom rules count only if a derivative may be taken."""
        return self._for_values if is_concrete() else self._for_derivatives

    @functools.cached_property
    def _for_derivatives(self) -> "Compiled":
        return _cache(CutPlan, self._embedded)(self)

    @functools.cached_property
    def _for_values(self) -> "Compiled":
        """A user's rule is a new closure in each trace, and so would always compile again."""
        return CutPlan(self.jaxpr, self.request, self.line, with_rules=False)._for_derivatives


def _param_key(line: str, param: Any) -> Hashable:
    if type(param) is Sown and param.source == line:
        return param.but(source="")  # A tapped library's site: the next call may have another line.
    if _jax.is_callback_or_policy(param):
        return _content_key(param)
    try:
        hash(param)
    except TypeError:  # As a backward rule may be. The plan keeps it alive.
        return id(param)
    return param


def _content_key(x: Any) -> Any:
    """JAX makes a new closure around a callback or a policy each time, so this looks inside.

    A user's function or mutable object counts by identity. A cached program then uses that very
    object, and so is never stale.
    """
    if _jax.is_callback_or_policy(x):
        return x.__code__, _content_key(_jax.closed_over(x))
    if type(x) is functools.partial:
        return type(x), _content_key((x.func, x.args, tuple(x.keywords.items())))
    if type(x) is tuple:
        return tuple, *map(_content_key, x)
    if type(x) in (str, bytes, bool, int, float):
        return type(x), repr(x)
    by_value = types.MethodType | types.BuiltinMethodType | jax.tree_util.PyTreeDef | frozenset
    is_policy = dataclasses.is_dataclass(x) and type(x).__module__.startswith("jax.")
    return x if is_policy or isinstance(x, by_value) else Same(x)


def _unpickled(data: bytes) -> CutPlan:
    install_hooks()
    return CutPlan(*_jax.loads(data))


class Compiled:
    """The halves of a plan, as functions.

    Attributes:
        site: The sow that ends the first half.
        consts: What the second half closes over, such as the weights of a `jit` that was split.
        before: Takes the program's operands.
        after: Takes `consts`, and then the inputs of the second half.
    """

    def __init__(self, plan: CutPlan) -> None:
        jaxpr, request = plan.jaxpr, plan.request
        parted = Parted()
        self.is_wide = holds_wide(jaxpr)
        with widened(self.is_wide):
            if request.exclusive:
                jaxpr = transform(jaxpr, Remove(request.tag, own=False, others=True))
            found = locate(jaxpr, request)
            self.site = found[0]
            self.halves = split(jaxpr, [one.address for one in found], parted.is_ragged)
        before, consts = _jitted(self.halves.before, parted, request.tag, is_after=False)
        self.before = functools.partial(before, *consts)
        self.after, self.consts = _jitted(self.halves.after, parted, request.tag, is_after=True)


def _jitted(closed: Jaxpr, parted: Parted, tag: Hashable, is_after: bool) -> tuple[Any, list[Any]]:
    jaxpr, consts = _jax.closure_convert(closed)

    def run(*args: Any) -> list[Any]:
        # `jit` traces this again for each gate.
        outs, checks = caught(as_harvested(jaxpr, parted), args, tag, bool(gate.value.level(tag)))
        # Before the cut, only a plant from outside can make a view fail, and it gets the check too.
        return checked(outs, checks) if is_after else outs

    run.__name__ = "after_cut" if is_after else "before_cut"
    return jax.jit(run), consts


@_jax.weak_cache(maxsize=8, trace_context_in_key=False)
def _cache(_: type, embedded: frozenset[int]) -> Callable[[CutPlan], Compiled]:
    """A cache for the plans that keep these arrays alive. They may be weights, so few are kept.

    The first argument never dies. A weak cache is used since `jax.clear_caches` empties those.
    """
    return functools.lru_cache(maxsize=256)(Compiled)
