"""Which equations the key of a handler stands for.

A key is a primitive or a name, but one JAX function may bind several primitives. `lax.psum` binds
`psum_invariant` in a `shard_map`, where only the types differ. Such a *variant* goes to the handler
of `psum`. `x ** 2` binds `integer_pow`, whose operands the handler of `pow` could not take. If such
a *substitute* is met and has no handler of its own, the call is refused.
"""

import contextlib
import dataclasses
import functools
import gc
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive, primitives

from .._base import HandlerError, UsageError, caller, closest
from .._interpreter import Claim, Context, Frame, Handler, Outermost, Policy, handled, interpret
from .._jax import Aval, Params
from .._program import bind
from .results import Equation

UserHandler = Callable[..., tuple[Any, Any]]

_VARIANT_OF = {
    **dict.fromkeys(["psum_invariant", "unreduced_psum"], "psum"),
    **dict.fromkeys(["all_gather_invariant", "all_gather_reduced"], "all_gather"),
    **{f"unreduced_{name}": name for name in ("pmax", "pmin", "reduce_scatter")},
}
_RANDOM = ("random_bits", "random_split", "random_fold_in")
_SUBSTITUTES = {
    "pow": ["integer_pow"],
    "reduce": [f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or", "xor")],
    "reduce_window": [f"reduce_window_{x}" for x in ("sum", "max", "min")],
    "select_and_scatter": ["select_and_scatter_add"],
    "scatter": [f"scatter-{x}" for x in ("add", "sub", "mul", "max", "min")],
    "pbroadcast": ["pbroadcast_dynamic"],
    "debug_callback": ["debug_print"],
    # JAX binds these only while it lowers their substitutes.
    "geqrf": ["qr"],
    **dict.fromkeys(["threefry2x32", "threefry4x32", "philox2x32", "philox4x32"], _RANDOM),
    "rng_bit_generator": _RANDOM,
}
# These reach a trace as Python functions, and have no parameters that a handler could bind.
_UNHANDLED = ("custom_jvp_call", "custom_jvp_call_jaxpr", "custom_vjp_call", "shard_map")
# JAX has primitives of these names, but its functions of these names bind `broadcast_in_dim`.
_UNBOUND = ("zeros_like", "broadcast_to")


@dataclasses.dataclass(frozen=True)
class HandlerKeys:
    """The primitives and names that have a handler.

    Attributes:
        copied: The names of the primitives that were pickled, which makes a new object of each.
    """

    keys: frozenset[Primitive | str]
    copied: frozenset[str] = frozenset()

    def of(self, primitive: Primitive) -> Primitive | str | None:
        """The key that an equation of this primitive goes to."""
        if primitive in self.keys:
            return primitive
        if primitive.name in self.keys:
            return primitive.name
        namesakes = (key for key in self.keys if _name(key) == primitive.name)
        if primitive.name in self.copied or any(map(_may_be_a_copy, namesakes)):
            raise HandlerError(
                f"The function binds another `{primitive.name}` than its handler's key, which is a "
                "copy if it was pickled. Key the handler by "
                f"the name {primitive.name!r}, or pickle what `handle` returns. "
                f"(Called at {caller()}.)"
            )
        if (name := _VARIANT_OF.get(primitive.name)) is None:
            return None
        return next((key for key in (name, _jax_primitives().get(name)) if key in self.keys), None)


class UserHandlers:
    """The handlers of a `handle`, which survive pickling."""

    def __init__(
        self, rules: Mapping[Primitive | str, UserHandler], copied: frozenset[str] = frozenset()
    ) -> None:
        self._rules, self.keys = dict(rules), HandlerKeys(frozenset(rules), copied)

    def __reduce__(self) -> Any:
        """Pickling copies a primitive, so each goes with the places where the original lives."""
        held = (_jax_primitives().get(key) if isinstance(key, str) else key for key in self._rules)
        homes = {p: list(_homes(p)) for p in held if p is not None}
        return _unpickled, (self._rules, homes)

    def handler(self, equation: Equation) -> tuple[UserHandler, dict[str, Any]]:
        """An equation's handler, and the keywords that it takes."""
        key, params = self.keys.of(equation.primitive), dict(equation.params)
        assert key is not None
        rule = self._rules[key]
        if _name(key) == equation.primitive.name:
            return rule, params
        params.setdefault("axis_index_groups", None)
        variant = _AsVariant(_name(key), frozenset(params.items()), equation)
        wrapper = functools.wraps(rule)(lambda *a, **k: handled(variant, lambda: rule(*a, **k)))
        return wrapper, params

    def watching(self, f: Callable[[], Any]) -> Any:
        """Calls `f`, and refuses it if it binds a substitute that has no handler."""
        wanted = {n: _SUBSTITUTES[n] for n in map(_name, self._rules) if n in _SUBSTITUTES}
        if not wanted:
            return f()
        met: set[Any] = set()

        def note(frame: Frame, equation: Outermost) -> Any:
            met.update(equation.survey)
            return contextlib.nullcontext()

        out = interpret(Frame(Context(_Watch(frozenset().union(*wanted.values())))), f, note)
        unhandled = met.difference(map(_name, self._rules))
        for name in wanted:
            for other in unhandled.intersection(wanted[name]):
                raise HandlerError(
                    f"The handler of `{name}` never runs where JAX binds `{other}` in its place, "
                    f"with other operands or parameters, as it does here. Give {other!r} a handler "
                    "too. To leave it as it is, have that handler bind it again. "
                    f"(Called at {caller()}.)"
                )
        return out


def _name(key: Primitive | str) -> str:
    return key if isinstance(key, str) else key.name


def _homes(primitive: Primitive) -> Iterator[tuple[str, str]]:
    """The modules that hold a primitive, each with the name of that attribute."""
    for module_name, module in list(sys.modules.items()):
        for name, value in list(getattr(module, "__dict__", {}).items()):
            if value is primitive:
                yield module_name, name


@functools.lru_cache(64)
def _may_be_a_copy(primitive: Primitive) -> bool:
    return not any(_homes(primitive))


def _unpickled(
    saved: Mapping[Primitive | str, UserHandler],
    homes: Mapping[Primitive, Sequence[tuple[str, str]]],
) -> UserHandlers:
    """Keys each handler by the original primitive again, and has the copy bind the original.

    A handler may close over the copy, for which JAX's tables of rules have no entry.
    """
    originals = {}
    for copy, places in homes.items():
        for module, name in places:
            with contextlib.suppress(ImportError, AttributeError):
                found = getattr(importlib.import_module(module), name)
                if isinstance(found, Primitive) and found.name == copy.name and found is not copy:
                    vars(copy)["bind"], originals[copy] = _binder(found), found
                    break
    rules = {k if isinstance(k, str) else originals.get(k, k): rule for k, rule in saved.items()}
    return UserHandlers(rules, frozenset(key.name for key in rules if isinstance(key, Primitive)))


def _binder(primitive: Primitive) -> Callable[..., Any]:
    """Binds a primitive. A bound method would bring a copy of it if it were pickled again."""
    return lambda *args, **params: primitive.bind(*args, **params)


@dataclasses.dataclass(frozen=True)
class _AsVariant(Handler):
    """Runs around a handler of `psum` or the like, so that its `psum` binds the variant again."""

    name: str
    params: frozenset[tuple[str, Any]]
    equation: Equation

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        if primitive.name != self.name or params != dict(self.params):
            return None
        given, own = ([a.manual_axis_type for a in xs] for xs in (avals, self.equation.avals))
        return Claim(None, self.equation) if given == own else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return bind(self.equation.primitive, dict(self.equation.params), args)


@dataclasses.dataclass(frozen=True)
class _Watch(Handler):
    """Changes nothing, but claims some primitives so that surveys list them."""

    names: frozenset[str]

    policy = Policy(enters_jax_functions=True)

    def claim(self, primitive: Primitive, params: Params, avals: Sequence[Aval]) -> Claim | None:
        name = primitive.name
        return Claim(name, name, may_hide=True) if name in self.names else None

    def apply(
        self, frame: Frame, claim: Claim, primitive: Primitive, params: Params, args: list[Any]
    ) -> Sequence[Any]:
        return bind(primitive, params, args)


def checked_rules(handlers: Any) -> UserHandlers:
    if not isinstance(handlers, Mapping):
        raise UsageError(
            f"`handlers` must be a dict from primitives to functions, not {handlers!r:.60}."
        )
    for key, rule in handlers.items():
        if not isinstance(key, Primitive | str):
            raise UsageError(
                f"`handlers` is keyed by primitives, such as `lax.sin_p` or 'sin', not {key!r:.60}."
            )
        name = _name(key)
        if not callable(rule):
            raise UsageError(f"The handler of `{name}` must be a function, not {rule!r:.60}.")
        if name in _UNHANDLED:
            raise UsageError(f"`{name}` cannot have a handler. Handle the primitives inside it.")
        if key in _UNBOUND:
            raise UsageError(f"`{name}` binds `broadcast_in_dim`. Key its handler by that name.")
        if name != key and name in handlers:
            raise UsageError(
                f"`{name}` has two handlers: one by its name, and one by its primitive."
            )
        if name == key and name not in _known_names() and name not in (names := _all_names()):
            raise UsageError(
                f"No primitive is named {name!r}. The closest: {', '.join(closest(name, names))}. "
                "`jax.make_jaxpr` shows which ones a function binds."
            )
    return UserHandlers(handlers)


@functools.cache
def _jax_primitives() -> dict[str, Primitive]:
    found = (*vars(primitives).values(), *vars(jax.lax).values())
    return {x.name: x for x in found if isinstance(x, Primitive)}


@functools.cache
def _known_names() -> set[str]:
    return set(_jax_primitives())


def _all_names() -> set[str]:
    """JAX keeps no list of primitives. This is slow, and so only for uncommon names."""
    _known_names().update(x.name for x in gc.get_objects() if issubclass(type(x), Primitive))
    return _known_names()
