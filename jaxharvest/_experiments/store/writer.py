"""Writes batches in the background, and commits them in order."""

import collections
import concurrent.futures
import dataclasses
import pathlib
import queue
import threading
from collections.abc import Mapping, Sequence

from . import direct, tensors
from .folder import PARTIAL, Manifest, publish, write_manifest
from .team import Team

_IN_FLIGHT = 3  # One batch is copied, while one is written and one is committed.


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
        self._committing = threading.Lock()
        self._spare: queue.LifoQueue[direct.Memory] = queue.LifoQueue()
        for _ in range(_IN_FLIGHT - 1):
            self._spare.put(direct.Memory())

    def add(self, arrays: Mapping[str, Sequence[tensors.Shard]]) -> threading.Event:
        """Waits until there is room. Raises the error of an earlier batch, if that failed.

        Returns an event that is set once the arrays are no longer needed.
        """
        while self._pending and (len(self._pending) >= _IN_FLIGHT or self._pending[0].done()):
            self._pending[0].result()
            self._pending.popleft()
        index, copied = self.manifest.batches, threading.Event()
        self.manifest = dataclasses.replace(self.manifest, batches=index + 1)
        self._pending.append(self._pool.submit(self._write, index, dict(arrays), copied))
        return copied

    def _write(
        self, index: int, arrays: dict[str, Sequence[tensors.Shard]], copied: threading.Event
    ) -> None:
        rank, size = self._team.rank, self._team.size
        stamp = {"store": self.manifest.id, "batch": index, "part": rank, "parts": size}
        name, memory = tensors.file_name(index, rank), self._spare.get()
        try:
            file = tensors.serialize(stamp, arrays, memory.allocate)
            arrays.clear()
            copied.set()
            direct.write(self._folder / PARTIAL / name, file)
        finally:
            copied.set()
            self._spare.put(memory)
        publish(self._folder, name)
        self.commit()

    def commit(self) -> None:
        """Counts the batches that every process has written, up to the first gap."""
        with self._committing:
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
