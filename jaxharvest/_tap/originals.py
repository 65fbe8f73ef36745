"""Finds the arguments whose stand-ins a tapped function could tell from the originals.

`tap` passes tracers for arrays, proxies for floats and NumPy arrays, and copies of the containers
that hold those. That would change the answer of `a is b` and of `type(x) is float`.
"""

import collections
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import _host
from .._base import is_jax_array, one_level
from .._frameworks import callees, identity_tests, is_users, reachable, variables


class Originals:
    """What `f` must get of these arguments, where it may ask for their class or identity.

    Otherwise each place gets its own stand-in, so that sites do not depend on what is shared.

    Attributes:
        merged: The ids of the arrays that get one stand-in for all their places.
    """

    def __init__(
        self,
        f: Any,
        values: Sequence[Any],
        leaves: Sequence[Any],
        opaque: Callable[[Any], bool],
    ) -> None:
        roots = [f, *filter(callable, values)]
        self._kinds = _tested_types(roots, {type(x) for x in leaves if not is_jax_array(x)})
        # `in` and `==` on containers find a NaN by its identity alone.
        self._kept = {id(x) for x in leaves if isinstance(x, float) and np.isnan(x)}
        self.merged: set[int] = set()
        functions = list(callees(roots)) if leaves else []
        if tests := [test for function in functions for test in identity_tests(function)]:
            self._find_shared(tests, [f, *functions], values, opaque)

    @property
    def keeps_any(self) -> bool:
        return bool(self._kinds or self._kept)

    def keeps(self, x: Any) -> bool:
        """Whether `f` gets the very object, as if it closed over that."""
        return type(x) in self._kinds or id(x) in self._kept

    def _find_shared(
        self, tests: list[list[Any]], functions: list[Any], values: Sequence[Any], opaque: Any
    ) -> None:
        nodes = list(values)
        for node in nodes:
            nodes += () if _is_numeric(node) or opaque(node) else one_level(node)[0]
        counts = collections.Counter(map(id, nodes))
        containers = {id(x) for x in nodes if not (_is_numeric(x) or opaque(x)) and one_level(x)[0]}
        if not any(all(_is_numeric(x) or id(x) in containers for x in test) for test in tests):
            return
        # Python makes one object of equal constants, so numbers are kept and not merged.
        twice = [x for x in nodes if counts[id(x)] > 1]
        self.merged = {id(x) for x in twice if is_jax_array(x) or (_is_numeric(x) and np.ndim(x))}
        others = [x for x in nodes if id(x) not in containers and not _is_numeric(x)]
        kept = [x for x in twice if id(x) not in self.merged]
        for x in reachable([tests, functions, others, kept], functions=True):
            self._kept.add(id(x))
            if isinstance(x, dict | set | frozenset):  # It may be keyed by `id`.
                self._kept.update(key for key in x if type(key) is int)
        self._kept &= counts.keys()


def _is_numeric(x: Any) -> bool:
    return is_jax_array(x) or isinstance(x, np.ndarray | np.inexact | float | complex)


def _tested_types(roots: list[Any], kinds: set[type]) -> set[type]:
    """Those of the classes that the code may test for, as `type(x) is float` does."""
    names = set[str]()
    for callee in callees(roots, libraries=True) if kinds else ():
        if is_users(callee) and _host.compares_unnamed_types(callee.__code__):
            return kinds
        for name in _host.compared_with_types(callee.__code__, is_users(callee)):
            named = variables(callee).get(name)  # It may be an alias, or a table of types.
            held = named if isinstance(named, tuple | list | set | frozenset | dict) else [named]
            names.update([name], (x.__name__ for x in held if isinstance(x, type)))
    return {kind for kind in kinds if kind.__name__ in names}
