"""Flushing, renaming and locking, on file systems that lack some of these or are slow to do them.

A file is written under `.partial`, flushed to the disk, and only then renamed. So whatever stops a
writer, a file that has its name is whole.
"""

import contextlib
import errno
import os
import pathlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from .._base import StoreError, require

T = TypeVar("T")

PARTIAL, LOCK, SOFT_LOCK = ".partial", ".lock", ".soft-lock"
PATIENCE = 30.0  # Seconds to wait for a reader to let go of a file.
_UNSUPPORTED = {errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP}
# Windows and SMB replace no file that is open, and on NFS a file that is replaced goes stale.
_TRANSIENT = {errno.EACCES, errno.EPERM, errno.EBUSY, errno.ETXTBSY, errno.ESTALE}


class BusyError(StoreError):
    """A file cannot be replaced for now."""


def _is_transient(error: OSError) -> bool:
    return isinstance(error, PermissionError) or error.errno in _TRANSIENT


def retrying(step: Callable[[], T], seconds: float) -> T:
    """Repeats a step for up to `seconds`, while it fails as if another process had its file."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while True:
        try:
            return step()
        except OSError as error:
            if not _is_transient(error) or time.monotonic() >= deadline:
                raise
        time.sleep(pause := min(2 * pause, 0.25))


def publish(folder: pathlib.Path, name: str, patient: bool = True) -> None:
    """Gives a file that was written under `.partial` its name, once it is on the disk."""
    flush(path := folder / PARTIAL / name)
    try:
        retrying(lambda: path.replace(folder / name), PATIENCE * patient)
    except OSError as error:
        if not _is_transient(error):
            raise
        raise BusyError(
            f"{folder / name} cannot be replaced ({error}). Close the program that has it open, or "
            "check its permissions. Then call `collect` again, with `resume=True`."
        ) from error


def flush(path: pathlib.Path) -> None:
    """Waits until a file or a folder is on the disk, if the file system has a way to ask that."""
    is_folder = path.is_dir()
    try:
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows cannot open a folder, and some systems flush nothing that is open for reading.
        refused = isinstance(error, PermissionError) or error.errno in (errno.EISDIR, errno.EBADF)
        if error.errno not in _UNSUPPORTED and not (is_folder and refused):
            raise


@contextlib.contextmanager
def locked(folder: pathlib.Path) -> Iterator[None]:
    """Keeps other writers out. Where the file system has no locks, a file's existence is one."""
    filelock = require("filelock", "experiments", "`collect`")
    refusal = f"Another writer is collecting into {folder}. Wait for it, or choose another folder."
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(filelock.FileLock(folder / LOCK).acquire(blocking=False))
            is_soft = SOFT_LOCK in os.listdir(folder)  # Another host may have no locks.
        except filelock.Timeout:
            raise StoreError(refusal) from None
        except NotImplementedError:
            is_soft = True
        except OSError as error:
            if error.errno not in (errno.ENOLCK, *_UNSUPPORTED):
                raise
            is_soft = True
        if is_soft:
            try:
                stack.enter_context(filelock.SoftFileLock(folder / SOFT_LOCK).acquire(timeout=0.25))
            except filelock.Timeout:
                raise StoreError(f"{refusal} If it was killed, delete {SOFT_LOCK} there.") from None
        yield
