"""A store's manifest: what its batches hold, and how many of them count."""

import contextlib
import dataclasses
import functools
import json
import pathlib
import zlib
from typing import Any

from .._base import StoreError
from .disk import PARTIAL, flush, publish, retrying
from .schema import Node, Route, array_nodes, buffers_around, is_well_formed

FORMAT, VERSION = "jaxharvest-store", 2
MANIFEST = "manifest.json"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """docs/store-format.md describes the fields.

    Attributes:
        sites: Each site's mode and selection. It and `tree` are None until a batch counts.
        finished: None in a store of version 1, which did not record it.
        reached: The count as a writer left it. A user who lowers `batches` drops those in between.
        unsealed: How many of the first batches are of version 1, and so have no checksums.
    """

    id: str
    batches: int = 0
    sites: dict[str, str] | None = None
    tree: Node | None = None
    finished: bool | None = False
    reached: int = 0
    unsealed: int = 0

    @functools.cached_property
    def arrays(self) -> dict[Route, Node]:
        return array_nodes(self.tree) if self.tree else {}

    @functools.cached_property
    def buffers(self) -> dict[str, list[Node]]:
        return buffers_around(self.tree) if self.tree else {}

    @functools.cached_property
    def tree_crc(self) -> str:
        """Each file holds this checksum of `tree`, so that an edit of the manifest shows."""
        return f"{zlib.crc32(json.dumps(self.tree, sort_keys=True).encode()):08x}"


_FIELDS = [field.name for field in dataclasses.fields(Manifest)]


def read_manifest(folder: pathlib.Path) -> Manifest:
    def not_a_store(cause: str) -> StoreError:
        return StoreError(f"{folder} is not a store, or is a damaged one: {cause}.")

    try:
        data = json.loads(retrying((folder / MANIFEST).read_bytes, seconds=1))
    except (FileNotFoundError, NotADirectoryError):
        if folder.is_dir():
            raise not_a_store(f"it has no {MANIFEST}") from None
        cause = "it is not a folder" if folder.exists() else "it does not exist"
        raise not_a_store(cause) from None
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
        if manifest := _parsed(data):
            return manifest
    raise not_a_store(f"its {MANIFEST} lacks a field, or has a wrong one")


def _parsed(data: dict[str, Any]) -> Manifest | None:
    if data["version"] == 1:
        data = {**data, "finished": None, "reached": 0, "unsealed": data["batches"]}
    elif data["version"] != VERSION or type(data["finished"]) is not bool:
        return None
    manifest = Manifest(*(data[name] for name in _FIELDS))
    count, reached, unsealed = counts = manifest.batches, manifest.reached, manifest.unsealed
    if not all(type(n) is int and n >= 0 for n in counts):
        return None
    if count and not (is_well_formed(data["tree"]) and isinstance(manifest.sites, dict)):
        return None
    finished = manifest.finished and count == reached
    return dataclasses.replace(manifest, finished=finished, unsealed=min(unsealed, count))


def write_manifest(folder: pathlib.Path, manifest: Manifest, patient: bool = True) -> None:
    flush(folder)  # The renames of what it counts must reach the disk first.
    fields = {name: getattr(manifest, name) for name in _FIELDS}
    with contextlib.ExitStack() as on_failure:
        on_failure.callback((path := folder / PARTIAL / MANIFEST).unlink, missing_ok=True)
        path.write_text(json.dumps({"format": FORMAT, "version": VERSION, **fields}) + "\n")
        publish(folder, MANIFEST, patient)
        on_failure.pop_all()
