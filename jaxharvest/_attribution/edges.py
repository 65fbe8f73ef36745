"""The result of `edge_effects`."""

from collections.abc import Iterable
from typing import Any

import jax


@jax.tree_util.register_pytree_with_keys_class
class Edges(dict[tuple[str, str], Any]):
    """A dict of effects, which also knows whose axes are whose.

    Attributes:
        ranks: The number of axes of each sender.
        ndims: That of each entry as it was made, before any `vmap` or `jax.tree.map`.
    """

    def __init__(self, effects: Any = (), ranks: Any = (), ndims: Any = ()) -> None:
        super().__init__(effects)
        self.ranks: dict[str, int] = dict(ranks)
        self.ndims: dict[tuple[str, str], int] = dict(ndims)

    def tree_flatten_with_keys(self) -> Any:
        children = [(jax.tree_util.DictKey(key), x) for key, x in self.items()]
        return children, (tuple(self), tuple(self.ranks.items()), tuple(self.ndims.items()))

    @classmethod
    def tree_unflatten(cls, static: Any, effects: Iterable[Any]) -> "Edges":
        return cls(zip(static[0], effects, strict=True), *static[1:])
