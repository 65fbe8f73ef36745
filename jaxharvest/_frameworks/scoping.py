"""`add_scopes`, for the frameworks that name no layers, and how scopes join into a site's name."""

import copy
import functools
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax

from .. import _jax
from .layers import call_layer
from .reach import reachable
from .registry import frameworks, refuse_torch

T = TypeVar("T")
_NUMBER = re.compile(r"\d+")


def add_scopes(model: T) -> T:
    """Returns an equal NNX or Equinox model whose submodules run under their attribute paths.

    `jh.tap` can then name them. Each submodule becomes an instance of a subclass of its class. The
    arrays are shared, but NNX's variables are new, as they are after `nnx.clone`. Models of other
    frameworks name their layers themselves, and are returned as they are.

    >>> import equinox as eqx
    >>> model = jh.add_scopes(eqx.nn.MLP(2, 1, 8, depth=1, key=jax.random.key(0)))
    >>> list(jh.sites(jh.tap(model))(jnp.ones(2)))
    ['layers/0', 'layers/1']

    Args:
        model: A model, a method of one, or a pytree of models.

    Returns:
        A copy with scopes, which gives the same results. See
        [what it changes](frameworks.md#what-add_scopes-changes).
    """
    for leaf in jax.tree.leaves(model) if "torch" in sys.modules else ():
        refuse_torch(leaf)
    owner = getattr(model, "__self__", None)
    if owner is not None and (scoped := add_scopes(owner)) is not owner:  # A model's method.
        return getattr(scoped, model.__name__)  # type: ignore[attr-defined]
    for framework in frameworks():
        model = framework.add_scopes(model)
    return model


class Member(NamedTuple):
    """A submodule of a model of the class `root`, or one of its further methods."""

    root: type
    path: str
    method: str = ""


class _Scope(str):
    """A scope's name, with its module's whole path: inside a `jit`, outer scopes are hidden."""

    member: Member


class OperationScope(str):
    """The scope of one PyTorch operation, such as `aten::mul`. Its primitives are its module's."""


class Path(NamedTuple):
    """The scopes that are running, as one name.

    Attributes:
        member: The innermost submodule among them, if any.
        base: What `text` was where that submodule's model began.
        owner: The text without an `OperationScope` at its end, if it has one.
    """

    text: str = ""
    member: Member | None = None
    base: str = ""
    owner: str | None = None

    @property
    def prefix(self) -> str:
        """What comes before the colon in the name of a primitive that runs here."""
        return self.text if self.owner is None else self.owner

    def under(self, scope: str) -> "Path":
        if isinstance(scope, OperationScope):
            return self._replace(text=_join(self.text, scope), owner=self.prefix)
        if not isinstance(scope, _Scope):
            return self._replace(text=_join(self.text, scope))
        outer, (root, path, method) = self.member, scope.member
        base = self.base if outer and outer.root is root else self.text
        if outer and outer[:2] == (root, path):
            return self
        if outer and outer.root is root and not outer.method and path.startswith(f"{outer.path}/"):
            text = _join(self.text, path.removeprefix(f"{outer.path}/"))
        else:  # A shared module has one name, whoever calls it.
            text = _join(base, path)
        return Path(f"{text}.{method}" if method else text, scope.member, base)


def _join(outer: str, inner: str) -> str:
    return f"{outer}/{inner}" if outer and inner else outer or inner


# The arguments of `scoped_class` that made each class.
_RECIPES: dict[type, tuple[tuple[Any, ...], dict[str, Any]]] = {}


def original_class(module: Any) -> type:
    return _RECIPES[type(module)][0][0] if type(module) in _RECIPES else type(module)


@functools.lru_cache(maxsize=4096)
def methods_of(kind: type, base: type) -> dict[str, Any]:
    """Those that get a scope: `__call__`, and the public ones that `base` lacks."""
    names = (name for name in dir(kind) if name == "__call__" or not name.startswith("_"))
    found = {name: inspect.getattr_static(kind, name, None) for name in names}
    return {
        name: x
        for name, x in found.items()
        if callable(x) and hasattr(type(x), "__get__")
        if not isinstance(x, staticmethod) and name not in dir(base)
    }


# One class for each place, so that two scoped copies of a model have one pytree structure.
@functools.cache
def scoped_class(
    kind: type,
    member: Member,
    base: type,
    unwrap: Callable[[Any], Any] | None,
    **options: Any,
) -> type:
    """A subclass whose methods, but for those of the framework's `base`, run under a path."""
    namespace = {}
    for name, method in methods_of(kind, base).items():
        inner = unwrap(method) if unwrap else method
        if member.path:
            # A further method gives another kind of value, so it needs a name of its own.
            further = name != "__call__" and "__call__" in dir(kind)
            namespace[name] = _scoped(inner, member._replace(method=name * further))
        elif inner is not method:
            namespace[name] = inner
    if not namespace:
        return kind
    namespace.update({name: getattr(kind, name) for name in ("__module__", "__doc__")})
    copying = {name: _copy for name in ("__copy__", "__deepcopy__") if not hasattr(kind, name)}
    namespace.update(copying, __reduce_ex__=_reduce)
    scoped = types.new_class(kind.__name__, (kind,), options, lambda body: body.update(namespace))
    _RECIPES[scoped] = (kind, member, base, unwrap), options
    return scoped


def _reduce(self: Any, protocol: int) -> tuple[Any, ...]:
    """A pickle holds the original class, and so opens without jaxharvest.

    cloudpickle sends a function to where it will run, so there its model keeps the scopes.
    """
    kind: Any = original_class(self)
    state = kind.__reduce_ex__(self, 2)[2:]
    if "cloudpickle" in sys._getframe(1).f_globals.get("__name__", ""):
        return _scoped_instance, _RECIPES[type(self)], *state
    return object.__new__, (kind,), *state


def _scoped_instance(args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return object.__new__(scoped_class(*args, **options))


def _copy(self: Any, memo: dict[int, Any] | None = None) -> Any:
    new = object.__new__(type(self))
    vars(new).update(vars(self) if memo is None else copy.deepcopy(vars(self), memo))
    return new


def _scoped(method: Any, member: Member) -> Callable[..., Any]:
    @functools.wraps(method, updated=())
    def scoped(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return call_member(member, method.__get__(self, type(self)), args, kwargs)

    return scoped


def call_member(
    member: Member, f: Callable[..., Any], args: Any, kwargs: Any, method: Any = None
) -> Any:
    """Calls a submodule under its path. The other arguments are those of `call_layer`."""
    running = (name for name in _jax.current_scopes()[::-1] if isinstance(name, _Scope))
    outer = next((scope.member.path for scope in running), "")
    scope = _Scope(member.path.removeprefix(f"{outer}/"))  # What a profiler shows.
    scope.member = member
    with jax.named_scope(scope):
        return call_layer(scope, f, args, kwargs, method)


def unscoped_members(root: Any) -> Iterator[tuple[list[str], list[str]]]:
    """Finds the models in reach of `root` that have gained submodules since `add_scopes`.

    For each, it yields the scopes that the model has, and the paths that have none.
    """
    kinds = {recipe[0][1].root for recipe in list(_RECIPES.values())}
    holders = tuple(kind for framework in frameworks() for kind in framework.holders)
    for model in reachable(root, holders, functions=True) if kinds else ():
        if (kind := original_class(model)) not in kinds or _member_of(model).path:
            continue
        try:
            members = [pair for framework in frameworks() for pair in framework.members(model)]
        except Exception:  # It may be a stray list or dict, which cannot be flattened.
            continue
        owned = [(path, _member_of(module)) for path, module in members if path]
        # A new item moves those after it in a list, so numbers do not count.
        scopes = [
            own.path
            for path, own in owned
            if own.root is kind and _NUMBER.sub("", own.path) == _NUMBER.sub("", path)
        ]
        if scopes and (new := [path for path, own in owned if not own.path]):
            yield scopes, new


def _member_of(module: Any) -> Member:
    return _RECIPES[type(module)][0][1] if type(module) in _RECIPES else Member(object, "")
