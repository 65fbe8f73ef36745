"""Opens a store for a team of writers, and commits what they agree on however the run ends."""

import contextlib
import dataclasses
import os
import pathlib
import time
from collections.abc import Iterator
from typing import Any

from .._base import StoreError
from .._batches import Team
from .disk import PARTIAL
from .folder import owning, tidy, uncounted
from .manifest import Manifest, read_manifest
from .writer import Writer

_VISIBLE = 75.0  # Seconds until another host's file must show. NFS caches look-ups for up to 60.


@contextlib.contextmanager
def writing(folder: pathlib.Path, resume: bool, team: Team) -> Iterator[tuple[Writer, set[int]]]:
    """Yields the writer, and the batches past the manifest's count that have files."""
    with contextlib.ExitStack() as stack:
        stack.callback(team.leave)  # The others go on once the lock is free.
        with team.sharing_failures():
            if team.rank == 0:
                manifest = stack.enter_context(owning(folder, resume))
                fields = {k: getattr(manifest, k) for k in ("id", "batches", "reached", "unsealed")}
                left = uncounted(folder, manifest.batches)
                team.exchange([fields, left])
            else:
                fields, left = team.exchange(None)[0]
                manifest = _shared_manifest(folder, fields)
            team.exchange(None)
        writer = Writer(folder, manifest, team)
        try:
            with team.sharing_failures():
                yield writer, set(left)
                writer.wait()
                writer.learn(written := team.exchange(writer.written))
                if set(written) != {writer.added}:
                    raise StoreError(f"Of {writer.added} batches, the processes wrote {written}.")
                if team.rank == 0:
                    if resume:
                        tidy(folder, range(manifest.batches, writer.added), team.size)
                    writer.finish()
                team.exchange(None)
        except BaseException as error:
            steps = writer.wait, lambda: writer.learn(team.leave(writer.written)), writer.commit
            for step in steps:
                try:
                    step()
                except Exception as other:
                    if other is not error:
                        error.add_note(f"An earlier batch could not be committed: {other!r}")
            raise


def _shared_manifest(folder: pathlib.Path, fields: dict[str, Any]) -> Manifest:
    """The manifest that the first process has. Another host may see it late, or see an old one."""
    deadline = time.monotonic() + _VISIBLE
    while True:
        with contextlib.suppress(OSError):
            for path in (folder.parent, folder):
                os.listdir(path)  # That refreshes the cache.
        with contextlib.suppress(StoreError, FileNotFoundError):
            manifest = read_manifest(folder)
            if manifest.id == fields["id"] and (manifest.tree or not fields["batches"]):
                (folder / PARTIAL).mkdir(exist_ok=True)
                return dataclasses.replace(manifest, **fields)
        if time.monotonic() > deadline:
            raise StoreError(f"The processes see different folders at {folder}. Share one.")
        time.sleep(0.1)
