"""A store's folder: its manifest, its lock, and the order in which a batch becomes part of it.

A file is written under `.partial`, flushed to the disk, and only then renamed. A batch counts once
the manifest does, which is replaced in the same way. So whatever stops a writer, the manifest
counts whole batches alone.
"""

import contextlib
import dataclasses
import json
import os
import pathlib
import shutil
import uuid
from collections.abc import Iterator
from typing import Any

from ..._errors import HarvestError, StoreError, UsageError
from ..._extras import require
from .schema import Node, nodes
from .tensors import index_of

FORMAT, VERSION = "jaxharvest-store", 1
MANIFEST, LOCK, PARTIAL = "manifest.json", ".lock", ".partial"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """`sites` holds each site's mode and selection. It and `tree` are None until a batch counts."""

    id: str
    batches: int = 0
    sites: dict[str, str] | None = None
    tree: Node | None = None


def checked_folder(path: Any) -> pathlib.Path:
    """Absolute, so that a store outlives a change of the working directory."""
    if not isinstance(path, str | os.PathLike) or path == "":
        raise UsageError(f"`path` must be a folder, as a `str` or a `Path`, but got {path!r:.60}.")
    if "://" in str(path):
        raise UsageError(f"A store is a local folder, but got the URL {path!r}. Mount it first.")
    return pathlib.Path(path).expanduser().resolve()


def read_manifest(folder: pathlib.Path) -> Manifest:
    def not_a_store(cause: str) -> StoreError:
        return StoreError(f"{folder} is not a store, or is a damaged one: {cause}.")

    if not folder.is_dir():
        raise not_a_store("it is not a folder" if folder.exists() else "it does not exist")
    try:
        data = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise not_a_store(f"it has no {MANIFEST}") from None
    except ValueError as error:
        raise not_a_store(f"its {MANIFEST} is not JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise not_a_store(f"its {MANIFEST} belongs to something else")
    if type(version := data.get("version")) is int and version > VERSION:
        raise StoreError(
            f"The store {folder} has format version {version}, which is newer than this release "
            f"reads (version {VERSION}). Upgrade jaxharvest."
        )
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        manifest = Manifest(*(data[field.name] for field in dataclasses.fields(Manifest)))
        is_counted = type(manifest.batches) is int and manifest.batches >= 0
        is_described = not manifest.batches or all(n["kind"] for _, n in nodes(data["tree"]))
        if version == VERSION and is_counted and is_described:
            return manifest
    raise not_a_store(f"its {MANIFEST} lacks a field, or has a wrong one")


def write_manifest(folder: pathlib.Path, manifest: Manifest) -> None:
    _flush(folder)  # The renames of what it counts must reach the disk first.
    text = json.dumps({"format": FORMAT, "version": VERSION, **vars(manifest)})
    (folder / PARTIAL / MANIFEST).write_text(text + "\n")
    publish(folder, MANIFEST)


def publish(folder: pathlib.Path, name: str) -> None:
    """Gives a file that was written under `.partial` its name, once it is on the disk."""
    _flush(path := folder / PARTIAL / name)
    path.replace(folder / name)


def _flush(path: pathlib.Path) -> None:
    if os.name == "nt" and path.is_dir():  # Windows cannot open one.
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def owning(folder: pathlib.Path, resume: bool) -> Iterator[None]:
    """Locks a store for writing, and makes it if it is new."""
    filelock = require("filelock", "experiments", "`collect`")
    if folder.exists() and not _is_unused(folder):  # Leave no lock in somebody else's folder.
        try:
            read_manifest(folder)
        except StoreError as error:
            raise StoreError(f"{error} `collect` never overwrites: choose a new folder.") from None
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(folder / LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise StoreError(
            f"Another writer is collecting into {folder}. Wait for it, or choose another folder."
        ) from None
    is_unused = refused = False
    try:
        with lock:
            is_unused = _is_unused(folder)
            count = 0 if is_unused else read_manifest(folder).batches
            if count and not resume:
                raise StoreError(
                    f"The store {folder} already exists, with {count} batches, and `collect` never "
                    "overwrites. Pass `resume=True` to go on after them, or choose a new folder."
                )
            _tidy(folder, count)
            (folder / PARTIAL).mkdir()
            try:
                if is_unused:
                    write_manifest(folder, Manifest(uuid.uuid4().hex))
                yield
            except HarvestError:
                refused = is_unused and not read_manifest(folder).batches
                raise
            finally:
                with contextlib.suppress(OSError, StoreError):  # The first error is the cause.
                    _tidy(folder, read_manifest(folder).batches)
                    _flush(folder)
                    if refused:
                        (folder / MANIFEST).unlink()
    finally:
        if refused:  # A call that was refused at its first batch leaves nothing behind.
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink(missing_ok=True)
                if is_new:
                    folder.rmdir()


def _is_unused(folder: pathlib.Path) -> bool:
    return folder.is_dir() and all(path.name in (LOCK, PARTIAL) for path in folder.iterdir())


def _tidy(folder: pathlib.Path, count: int) -> None:
    """Removes what a writer left of batches that never came to count."""
    shutil.rmtree(folder / PARTIAL, ignore_errors=True)
    for path in folder.iterdir():
        if (index := index_of(path.name)) is not None and index >= count:
            path.unlink()
