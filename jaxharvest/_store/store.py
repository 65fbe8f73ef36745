"""`load`, and the `Store` that it gives."""

import dataclasses
import operator
import os
import pathlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._base import UsageError, checked_size
from . import rows
from .batch import Batch
from .folder import checked_folder, is_finished
from .manifest import Manifest, read_manifest
from .schema import path_of, rebuild


def load(path: str | os.PathLike[str]) -> "Store":
    """Opens the batches that have been committed to a folder so far. It reads none of them yet.

    It warns if the run that wrote them has not finished.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = jh.collect(lambda x: jh.sow(x + 1, "h"), range(3), folder)
    ...     print([int(batch["h"]) for batch in jh.load(folder)])
    [1, 2, 3]
    """
    folder = checked_folder(path)
    manifest = read_manifest(folder)
    manifest = dataclasses.replace(manifest, finished=is_finished(folder, manifest))
    if manifest.finished is False:
        warnings.warn(
            f"The store {folder} is not finished: its `collect` failed or is still at work, or its "
            f"manifest is out of date. It has {manifest.batches} whole batches so far. To complete "
            "it, call `collect` with `resume=True`.",
            stacklevel=2,
        )
    return Store(folder, manifest, range(manifest.batches))


class Store:
    """Batches of reaps on disk, from `collect` or `load`.

    `len(store)` counts the batches, and `store[i]` reads one as NumPy arrays. So does iteration. A
    slice or a list of indices gives a store of those batches, such as a held-out set.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = jh.collect(lambda x: jh.sow(x, "h"), jnp.ones((3, 2, 5, 8)), folder)
    ...     print([rows.shape for rows in store[:2].rows("h", 16, seed=0)])
    [(16, 8), (4, 8)]

    Attributes:
        path: Its folder.
        finished: Whether `collect` had come to the end of its batches when the store was opened.
            None for a store of format version 1 that shows no sign either way.
    """

    def __init__(
        self, path: pathlib.Path, manifest: Manifest | None = None, indices: Sequence[int] = ()
    ) -> None:
        if not isinstance(manifest, Manifest):
            raise UsageError("Open a store with `jh.load(path)`, or make one with `jh.collect`.")
        self.path, self._manifest, self._indices = path, manifest, indices
        self.finished = manifest.finished

    def __len__(self) -> int:
        return len(self._indices)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[i] for i in range(len(self)))

    def __contains__(self, name: Any) -> bool:
        raise UsageError(f"A store holds batches. For a site, ask `{name!r:.60} in store[0]`.")

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return Store(self.path, self._manifest, self._indices[index])
        if not isinstance(index, str) and getattr(index, "ndim", isinstance(index, Iterable)):
            listed = np.asarray(items := list(index))
            if listed.dtype.kind not in "biu":  # NumPy has converted the good ones too.
                listed = np.array(items, object)
            if listed.dtype == bool and listed.shape == (len(self),):
                listed = np.flatnonzero(listed)
            indices = [self._indices[self._checked(i)] for i in listed.tolist()]
            return Store(self.path, self._manifest, indices)
        batch = self._open(self._checked(index))
        assert self._manifest.tree is not None
        return rebuild(self._manifest.tree, batch.read)

    def _checked(self, index: Any) -> int:
        if not hasattr(index, "__index__") or isinstance(index, bool):
            raise UsageError(
                f"A store is indexed by batch, but got {index!r:.60}. For a site, use "
                "`store[i][name]` or `store.rows(name, batch_size)`."
            )
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"There is no batch {index} in a store of {len(self)}.")
        return operator.index(index)

    def _open(self, i: int) -> Batch:
        return Batch(self.path, self._manifest, self._indices[i])

    def __repr__(self) -> str:
        names = [f"{path_of(r)!r}: {node['dtype']}" for r, node in self._manifest.arrays.items()]
        listed = ", ".join(names[:8] + ["..."] * (len(names) > 8))
        unfinished = ", unfinished," * (self.finished is False)
        return f"<Store of {len(self)} batches{unfinished} at {self.path}: {{{listed}}}>"

    def rows(
        self,
        names: str | Iterable[str],
        batch_size: int,
        *,
        where: str | None = None,
        seed: Any = None,
        buffer_bytes: int = 2**25,
    ) -> Iterator[Any]:
        """Yields each row once, in arrays `[batch_size, last axis]`. The last may be shorter.

        Args:
            names: A path, such as `"mlp"` or `"block/kv/k"`. Several give a dict of aligned rows.
                One that holds a pytree gives that pytree, and a `Buffer` only its filled rows.
            batch_size: How many rows to yield at a time.
            where: The path of a boolean array that picks rows, as a mask of padding does. It is
                broadcast against all but the last axis.
            seed: An integer, a key or a NumPy generator, to shuffle across batches.
            buffer_bytes: How much is read, and shuffled, at a time.
        """
        size = checked_size(batch_size, "`batch_size`")
        budget = checked_size(buffer_bytes, "`buffer_bytes`")
        generator = rows.generator(seed)
        if self._manifest.tree is None:
            return iter(())
        table = rows.RowTable(self._manifest.tree, names, where, self._open, len(self))
        return rows.in_batches(table, size, budget, generator)
