"""Writes batches in the background, and commits those that every process has written.

Processes tell each other how far they are. Looking for each other's files would not do, since a
network file system remembers for a while that a file was missing.
"""

import collections
import concurrent.futures
import contextlib
import dataclasses
import pathlib
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from .._batches import Team
from . import direct, tensors
from .disk import PARTIAL, BusyError, publish
from .manifest import Manifest, write_manifest
from .schema import Node

IN_FLIGHT = 3  # One batch is copied, while one is written and one is committed.
# A commit costs as much processor time as writing 10 MB. So batches that follow each other within
# so many seconds share one, in groups of this size.
_LINGER, _GROUP = 0.2, 4


class Writer:
    """Adds this process's part of each batch to a store.

    Attributes:
        manifest: The store's manifest as it was opened, with the sites once they are known.
        added: How many batches there are, written or not.
        written: How many of them have this process's file on the disk, up to the first gap.
    """

    def __init__(self, folder: pathlib.Path, manifest: Manifest, team: Team) -> None:
        self.manifest, self._folder, self._team = manifest, folder, team
        self.added = self.written = self._committed = manifest.batches
        self._others = [manifest.batches] * (team.size - 1)  # What they are known to have written.
        self._past_gap: set[int] = set()
        self._pool = concurrent.futures.ThreadPoolExecutor(IN_FLIGHT, "jaxharvest-writer")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._committing = threading.Lock()
        self._followed = threading.Event()  # Set once a later commit is sure to be made.
        self._spare: queue.LifoQueue[direct.Memory] = queue.LifoQueue()
        for _ in range(IN_FLIGHT - 1):
            self._spare.put(direct.Memory())

    def begin(self) -> None:
        """Marks the store as unfinished. Nothing in it changes before this."""
        if self.manifest.finished is not False and self._team.rank == 0:
            write_manifest(self._folder, self.counting(self.added))

    def describe(self, sites: dict[str, str], tree: Node) -> None:
        self.manifest = dataclasses.replace(self.manifest, sites=sites, tree=tree)

    def counting(self, count: int, finished: bool = False) -> Manifest:
        reached = count if finished else max(count, self.manifest.reached)
        return dataclasses.replace(self.manifest, batches=count, finished=finished, reached=reached)

    def add(
        self, arrays: Mapping[str, Sequence[tensors.Shard]], **digests: str | None
    ) -> threading.Event:
        """Waits until there is room. Raises the error of an earlier batch, if that failed.

        Returns an event that is set once the arrays are no longer needed.
        """
        self._followed.set()
        while self._pending and (len(self._pending) >= IN_FLIGHT or self._pending[0].done()):
            self._pending[0].result()
            self._pending.popleft()
        stamp = {
            "store": self.manifest.id,
            "batch": self.added,
            "part": self._team.rank,
            "parts": self._team.size,
            "tree": self.manifest.tree_crc,
            **{name: digest for name, digest in digests.items() if digest},
        }
        self.added, copied = self.added + 1, threading.Event()
        self._followed = threading.Event()
        self._pending.append(self._pool.submit(self._write, stamp, dict(arrays), copied))
        return copied

    def _write(
        self,
        stamp: dict[str, Any],
        arrays: dict[str, Sequence[tensors.Shard]],
        copied: threading.Event,
    ) -> None:
        name = tensors.file_name(stamp["batch"], stamp["part"])
        memory = self._spare.get()
        try:
            file = tensors.serialize(stamp, arrays, memory.allocate)
            arrays.clear()
            copied.set()
            tensors.seal(file)
            direct.write(self._folder / PARTIAL / name, file)
        finally:
            copied.set()
            self._spare.put(memory)
        publish(self._folder, name)
        with self._committing:
            self._past_gap.add(stamp["batch"])
            while self.written in self._past_gap:
                self._past_gap.remove(self.written)
                self.written += 1
        if self.written - self._committed >= _GROUP or not self._followed.wait(_LINGER):
            with contextlib.suppress(BusyError):  # A later commit counts this batch too.
                self.commit(patient=False)

    def learn(self, written: Sequence[int]) -> None:
        """Takes in how many batches each process has written."""
        self._others = list(map(max, self._others, written[1:]))

    def commit(self, patient: bool = True) -> None:
        with self._committing:
            count = min([self.written, *self._others])
            if self._team.rank == 0 and count > self._committed:
                write_manifest(self._folder, self.counting(count), patient)
                self._committed = count

    def finish(self) -> None:
        """Commits every batch, once all processes have written them, and marks the end."""
        write_manifest(self._folder, self.counting(self.added, finished=True))
        self._committed = self.added

    def wait(self) -> None:
        """Waits for every write, and raises the first error."""
        self._followed.set()
        self._pool.shutdown()
        for index in range(self.written, self.added):  # What failed writes have left.
            with contextlib.suppress(OSError):
                (self._folder / PARTIAL / tensors.file_name(index, self._team.rank)).unlink()
        for future in self._pending:
            future.result()
