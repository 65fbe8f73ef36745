"""A store's folder: who may write to it, and what may be removed from it.

A batch counts once its files have their names and the manifest says so. Files that do not count may
still be good ones, if the manifest is an older copy. So only a resumed run removes any, and only
once it has passed every check and come to its end.
"""

import contextlib
import os
import pathlib
import re
import uuid
from collections.abc import Iterator
from typing import Any

from .._base import HarvestError, StoreError, UsageError
from .disk import LOCK, PARTIAL, SOFT_LOCK, flush, locked
from .manifest import MANIFEST, Manifest, read_manifest, write_manifest
from .tensors import file_name, index_of

_SCHEME = re.compile(r"[A-Za-z][\w+.:-]+:")  # One letter alone is a Windows drive.


def checked_folder(path: Any) -> pathlib.Path:
    """Absolute, so that a store outlives a change of the working directory."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"`path` must be a folder, as a `str` or a `Path`, but got {path!r:.60}.")
    folder = pathlib.Path(os.path.expanduser(path))
    if str(folder).startswith("~"):
        raise UsageError(f"{path!r} starts with no home folder that is known. Yours is `~/`.")
    if "://" in str(path) or _was_url(folder):
        raise UsageError(
            f"A store is a local folder, but got the URL {path!r}. Mount it first. If you do mean "
            "a local folder with a colon in its name, make it, and give its absolute path."
        )
    return folder.resolve()


def _was_url(path: pathlib.Path) -> bool:
    """`Path` makes "gs://bucket" into "gs:/bucket", which may then be joined to another path."""
    return any(
        _SCHEME.fullmatch(parent.name) and (len(parent.parts) == 1 or not parent.is_dir())
        for parent in path.parents
    )


def uncounted(folder: pathlib.Path, count: int) -> list[int]:
    """The batches from `count` on that have a file."""
    indices = map(index_of, os.listdir(folder))
    return sorted({i for i in indices if i is not None and i >= count})


def is_finished(folder: pathlib.Path, manifest: Manifest) -> bool | None:
    """What the manifest says, unless the files show that a run went on after it."""
    was_killed = manifest.finished is None and PARTIAL in os.listdir(folder)
    return False if was_killed or uncounted(folder, manifest.batches) else manifest.finished


@contextlib.contextmanager
def owning(folder: pathlib.Path, resume: bool) -> Iterator[Manifest]:
    """Locks a store for writing, and makes it if it is new."""
    is_new = not folder.exists()
    if not is_new and not _is_unused(folder):  # Leave no lock in somebody else's folder.
        try:
            read_manifest(folder)
        except StoreError as error:
            raise StoreError(f"{error} `collect` never overwrites: choose a new folder.") from None
    folder.mkdir(parents=True, exist_ok=True)
    refused = False
    try:
        with locked(folder):
            is_unused = _is_unused(folder)
            manifest = Manifest(uuid.uuid4().hex) if is_unused else read_manifest(folder)
            count = manifest.batches + len(uncounted(folder, manifest.batches))
            if count and not resume:
                raise StoreError(
                    f"The store {folder} already exists, with {count} batches, and `collect` never "
                    "overwrites. Pass `resume=True` to go on after them, or choose a new folder."
                )
            (folder / PARTIAL).mkdir(exist_ok=True)
            try:
                if is_unused:
                    write_manifest(folder, manifest)
                yield manifest
            except HarvestError:
                refused = is_unused and not uncounted(folder, 0)
                raise
            finally:
                with contextlib.suppress(OSError):  # It is not empty if a writer was killed.
                    (folder / PARTIAL).rmdir()
                with contextlib.suppress(OSError):  # The first error is the cause.
                    if refused:
                        (folder / MANIFEST).unlink()
                    flush(folder)
    finally:
        if refused:  # A call that was refused at its first batch leaves nothing behind.
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()


def _is_unused(folder: pathlib.Path) -> bool:
    return folder.is_dir() and {LOCK, SOFT_LOCK, PARTIAL}.issuperset(os.listdir(folder))


def tidy(folder: pathlib.Path, added: range, parts: int) -> None:
    """Removes files left by earlier runs, after one that wrote `added` in `parts` files each."""
    own = {file_name(index, part) for index in added for part in range(parts)}
    for name in os.listdir(folder):
        if (index := index_of(name)) is not None and index >= added.start and name not in own:
            (folder / name).unlink()
    for name in os.listdir(folder / PARTIAL):
        if index_of(name) is not None:
            (folder / PARTIAL / name).unlink(missing_ok=True)
