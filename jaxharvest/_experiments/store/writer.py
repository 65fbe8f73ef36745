"""Writes batches in the background, and commits them in order."""

import collections
import concurrent.futures
import dataclasses
import pathlib
from collections.abc import Mapping, Sequence

from . import tensors
from .folder import Manifest, replacing, write_manifest
from .team import Team

_IN_FLIGHT = 2  # One batch is written while the one before it is flushed.


class Writer:
    """Adds this process's part of each batch to a store.

    Attributes:
        manifest: That of the batches so far, committed or not.
    """

    def __init__(self, folder: pathlib.Path, manifest: Manifest, team: Team) -> None:
        self.manifest = manifest
        self._folder, self._team, self._committed = folder, team, manifest.batches
        self._pool = concurrent.futures.ThreadPoolExecutor(_IN_FLIGHT, "jaxharvest-writer")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()

    def add(self, arrays: Mapping[str, Sequence[tensors.Shard]]) -> None:
        """Waits until there is room. Raises the error of an earlier batch, if that failed."""
        while self._pending and (len(self._pending) >= _IN_FLIGHT or self._pending[0].done()):
            self._pending[0].result()
            self._pending.popleft()
        index, previous = self.manifest.batches, self._pending[-1] if self._pending else None
        self.manifest = dataclasses.replace(self.manifest, batches=index + 1)
        self._pending.append(self._pool.submit(self._write, index, arrays, previous))

    def _write(
        self,
        index: int,
        arrays: Mapping[str, Sequence[tensors.Shard]],
        previous: concurrent.futures.Future[None] | None,
    ) -> None:
        rank, size = self._team.rank, self._team.size
        stamp = {"store": self.manifest.id, "batch": index, "part": rank, "parts": size}
        with replacing(self._folder, tensors.file_name(index, rank)) as path:
            tensors.write(path, stamp, arrays)
        if previous is not None:
            previous.result()
        self.commit()

    def commit(self) -> None:
        """Counts the batches that every process has written."""
        count, parts = self._committed, range(self._team.size)
        while self._team.rank == 0 and all(
            (self._folder / tensors.file_name(count, part)).exists() for part in parts
        ):
            count += 1
        if count > self._committed:
            write_manifest(self._folder, dataclasses.replace(self.manifest, batches=count))
            self._committed = count

    def finish(self) -> None:
        """Waits for every write, and raises the first error."""
        self._pool.shutdown()
        for future in self._pending:
            future.result()
