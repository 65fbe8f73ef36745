"""The result of `edge_effects`."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax


@jax.tree_util.register_pytree_with_keys_class
class Edges(dict[tuple[str, str], Any]):
    """A dict of effects, which also knows how many axes of each array are its sender's."""

    def __init__(self, effects: Any = (), ranks: Mapping[str, int] | None = None) -> None:
        super().__init__(effects)
        self.ranks = dict(ranks or {})

    def tree_flatten_with_keys(self) -> Any:
        children = [(jax.tree_util.DictKey(key), x) for key, x in self.items()]
        return children, (tuple(self), tuple(self.ranks.items()))

    @classmethod
    def tree_unflatten(cls, static: Any, effects: Iterable[Any]) -> "Edges":
        return cls(zip(static[0], effects, strict=True), dict(static[1]))
