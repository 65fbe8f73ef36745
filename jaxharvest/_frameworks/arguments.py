"""Notes the arguments of a layer that `tap`'s patterns name, as `:arg1` and `:mask` do.

The layer gets an *alias* of each of their arrays: a copy, which `tap` takes for the same value. A
plant replaces the alias, and so reaches no other use of the array. For `layer(x, mask=m)`:

    n = copy m
    note[role=arguments] n
    y = select_n n x 0
"""

import collections
import contextlib
import dataclasses
import functools
import inspect
import operator
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .. import _jax
from .._base import one_level, partition, unbound
from .._host import can_follow, note, twin_of
from .identity import compares_arrays
from .reach import is_users
from .values import followed, is_fixed, is_value, passed_on

ALIAS = "alias"  # The last entry of an alias's name stack.
EVERY_POSITION = "arg*"
_MUTABLE = (list, dict, collections.OrderedDict)


class Argument(NamedTuple):
    """What one call of a layer got for one parameter.

    Attributes:
        operands: Where its leaves are among the operands of the note. Empty if it has none.
        has_arrays: False if its leaves are Python numbers.
        is_fixed: Whether a plant could not reach the layer.
        place: Its position, or else its keyword.
        is_compared: Whether it holds one of the `compared_arrays`, which get no alias.
    """

    tree: Any
    operands: range
    has_arrays: bool
    is_fixed: bool
    place: int | str
    is_compared: bool


class _Signature(NamedTuple):
    positional: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = {}  # Of each parameter that has a name.


_signatures = weakref.WeakKeyDictionary[Any, dict[int, _Signature]]()


def compared_arrays(method: Any, args: Any, kwargs: Any) -> set[int]:
    """The ids of the arrays that a layer gets twice, if its code may ask whether `q is k`."""
    function = method
    while (inner := unbound(inspect.unwrap(function))) is not function:
        function = inner
    if not (inspect.isfunction(function) and is_users(function) and compares_arrays(function)):
        return set()
    counts = collections.Counter(map(id, partition((args, kwargs), is_value)[0]))
    return {key for key, count in counts.items() if count > 1}


def signature_of(method: Any) -> _Signature:
    """It is cached by function, since `inspect` takes longer than tracing a small layer."""
    function, bound = method, 0
    if type(function) is functools.partial and not function.keywords:
        bound, function = len(function.args), function.func
    if inspect.ismethod(function):
        function, bound = function.__func__, bound + 1
    known = _signatures.setdefault(function, {}) if inspect.isfunction(function) else {}
    if bound not in known:
        known[bound] = _Signature()
        with contextlib.suppress(TypeError, ValueError):  # Not every callable has a signature.
            own = inspect.signature(method).parameters.values()
            named = [p for p in own if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            known[bound] = _Signature(
                tuple(p.name for p in named if p.kind is not p.KEYWORD_ONLY),
                {p.name: None if p.default is p.empty else p.default for p in named},
            )
    return known[bound]


class Arguments:
    """The arguments of one call, with aliases in those that are `wanted`.

    Attributes:
        names: The name of each argument, and of each position.
        noted: The wanted arguments, by name.
    """

    def __init__(
        self, wanted: Collection[str], method: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        signature = signature_of(method)
        # Where each name's value is: at an index of `args`, or else under a keyword or a default.
        places: dict[str, int | str] = {name: name for name in (*signature.defaults, *kwargs)}
        positions = [*range(len(args)), *signature.positional[len(args) :]]
        places.update(p for p in zip(signature.positional, positions, strict=False))
        places.update({name: name for name in kwargs})  # It may share a positional-only name.
        numbered = {f"arg{i}": place for i, place in enumerate(positions)}
        places.update(numbered)
        self.args, self.kwargs, self.names = list(args), dict(kwargs), tuple(places)
        self._compared = compared_arrays(method, args, kwargs)
        self.aliases: list[Any] = []
        self._leaves: list[Any] = []
        self._originals: dict[int, tuple[Any, Any]] = {}
        self._copies: list[tuple[int | str, Any, Any]] = []
        self._by_place: dict[int | str, Argument] = {}
        self._places = {
            name: place
            for name, place in places.items()
            if name in wanted or (name in numbered and EVERY_POSITION in wanted)
        }
        for place in dict.fromkeys(self._places.values()):
            self._by_place[place] = self._take(place, signature)
        if self._leaves:
            note("arguments", *map(twin_of, self._leaves))

    @property
    def noted(self) -> dict[str, Argument]:
        return {name: self._by_place[place] for name, place in self._places.items()}

    def _take(self, place: Any, signature: _Signature) -> Argument:
        holder: Any = self.args if isinstance(place, int) else self.kwargs
        if is_passed := holder is self.args or place in holder:
            holder[place] = self._aliased(holder[place], place)
        value = holder[place] if is_passed else signature.defaults[place]
        has_arrays = bool(partition(value, is_value)[0])
        is_leaf = is_value if has_arrays else _is_number
        try:
            leaves, tree = jax.tree.flatten(
                jax.tree.map(lambda x: x if is_leaf(x) else None, value)
            )
        except (TypeError, ValueError):  # It is no pytree, as a dict whose keys have no order.
            leaves, tree = jax.tree.flatten(None)
        is_reached = all(id(x) in self._originals and not is_fixed(x) for x in leaves)
        start = len(self._leaves)
        self._leaves += leaves
        operands = range(start, len(self._leaves))
        is_compared = any(id(x) in self._compared for x in leaves)
        return Argument(tree, operands, has_arrays, not is_reached, place, is_compared)

    def _aliased(self, node: Any, place: int | str) -> Any:
        if id(node) in self._compared:
            return node
        if is_value(node):
            self.aliases.append(copy := alias_of(node))
        elif _may_be_copied(node):
            old, build = one_level(node)
            new = [self._aliased(child, place) for child in old]
            if all(map(operator.is_, new, old)):
                return node
            if type(copy := build(new)) in _MUTABLE:
                self._copies.append((place, copy, copy.copy()))
        else:
            return node
        self._originals[id(copy)] = node, copy
        return copy

    def finish(self, out: Any) -> Any:
        """Gives the caller's dicts and lists what the layer wrote to its copies of them."""
        for place, copy, before in self._copies:
            original = self._original(copy)
            if _contents(copy) != _contents(before):
                original.clear()
                if type(copy) is list:
                    original.extend(map(self._original, copy))
                else:
                    original.update((key, self._original(x)) for key, x in copy.items())
            returned, rebuild = partition(out, functools.partial(operator.is_, copy))
            if returned:  # The caller may go on writing to it, but then no plant passes through.
                out = rebuild([original] * len(returned))
                self._by_place[place] = self._by_place[place]._replace(is_fixed=True)
        return out

    def _original(self, x: Any) -> Any:
        return self._originals.get(id(x), (x,))[0]


def alias_of(x: Any) -> Any:
    with _jax.marked(ALIAS):
        return passed_on(followed(x))


def _contents(container: Any) -> list[Any]:
    pairs = enumerate(container) if type(container) is list else container.items()
    return [(key, id(x)) for key, x in pairs]


def _is_number(x: Any) -> bool:
    return np.isscalar(x) and can_follow(x)


def _may_be_copied(node: Any) -> bool:
    """A layer may update any other object in place, so it must get the very same one."""
    if type(node) in _MUTABLE or isinstance(node, tuple):
        return True
    if dataclasses.is_dataclass(kind := type(node)):
        return bool(kind.__dataclass_params__.frozen)  # type: ignore[attr-defined]
    return isinstance(node, Mapping) and not isinstance(node, collections.abc.MutableMapping)
