"""The checks that a resumed run has the data and the computation that were stored.

Each stored batch has a fingerprint of its data. The computation has none, since a function may
read anything, so the last stored batch is computed again and compared. That batch may not use the
row of a table that has changed. So each batch also has a digest of the arrays that the function
held. Where that differs, which need not matter, the batch is computed again as well.
"""

import contextlib
import dataclasses
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

import jax.numpy as jnp
import numpy as np

from .._base import StoreError, caller
from .batch import Batch, DamageError, MismatchError
from .manifest import MANIFEST, Manifest
from .tensors import Shard, file_name

Verify = bool | Literal["data"]
Shards = Mapping[str, Sequence[Shard]]

_ULPS = 16  # By how much another order of summation may move a float32 or a float64.


@dataclasses.dataclass
class ResumeChecks:
    """Compares a run with the batches that its folder held when it began."""

    folder: pathlib.Path
    manifest: Manifest
    verify: Verify
    leftovers: set[int]  # The batches that have files, but do not count.
    weights: str | None

    def __post_init__(self) -> None:
        self._recomputed = self._revealing_batches() if self.verify is True else set()

    def _revealing_batches(self) -> set[int]:
        """The last batch, and for each array the last batch in which it depends on the weights.

        Padding may give zeros, NaN or infinities for any weights, and in only some of the sites.
        """
        revealing, blank = {self.manifest.batches - 1}, list(self.manifest.arrays.values())
        for index in reversed(range(self.manifest.batches)):
            with self._opened(index) as batch:
                still = [node for node in blank if _is_blank(batch.read(node))]
            if len(still) < len(blank):
                revealing.add(index)
            if not (blank := still):
                break
        return revealing

    @contextlib.contextmanager
    def _opened(self, index: int) -> Iterator[Batch]:
        """A stored batch. Damage is reported with the cure for a writer, not that for a reader."""
        try:
            yield Batch(self.folder, self.manifest, index)
        except DamageError as error:
            raise StoreError(
                f'{error.what} Restore the file, or set "batches" to {index} in {MANIFEST}: '
                "resuming then computes that batch and all later ones again."
            ) from None

    def check_data(self, index: int, fingerprint: str | None) -> bool:
        """Checks a batch that is skipped. Returns whether it has to be computed again."""
        with self._opened(index) as batch:
            can_compare = bool(batch.fingerprint and fingerprint)
        if self.verify and can_compare and batch.fingerprint != fingerprint:
            raise self._refusal(
                f"batch {index} of `batches` is not the data that was stored as batch {index}",
                "Pass the same batches in the same order, from the first. An iterator that an "
                "earlier run has used goes on where it stopped, so make a new one. If the data is "
                "meant to differ, pass `verify=False`.",
            )
        is_opaque = batch.is_sealed and not can_compare
        if self.verify == "data" and is_opaque:
            raise self._refusal(
                f"batch {index} has no fingerprint, since it holds an object that cannot be "
                'pickled, so `verify="data"` has nothing to compare',
                "Pass `verify=False`.",
            )
        is_doubted = is_opaque or batch.weights not in (None, self.weights)
        return self.verify is True and (is_doubted or index in self._recomputed)

    def check_values(self, index: int, shards: Shards) -> None:
        with self._opened(index) as batch:
            change = _difference(batch, self.manifest, shards)
        if change and change[0] == "shape":
            cause = f"in batch {index}, {change[1]}"
            raise sites_changed(self.folder, self.manifest.batches, cause)
        if change:
            raise self._refusal(
                f"batch {index} was computed again, and {change[1]}",
                "The weights, the function, an option or the data is not what it was: restore it, "
                "or choose a new folder. If the function is random, keeps state, or now runs on "
                'hardware that rounds differently, pass `verify="data"`.',
            )

    def check_leftover(
        self, manifest: Manifest, index: int, fingerprint: str | None, shards: Shards | None
    ) -> None:
        """Refuses to replace a whole uncounted batch by another, or with no `shards` to drop it."""
        if not self.verify or index not in self.leftovers or index < manifest.reached:
            return
        try:
            # A file that no manifest vouches for may be of either format version.
            batch = Batch(self.folder, dataclasses.replace(manifest, unsealed=index + 1), index)
            can_compare = batch.fingerprint and fingerprint
            if shards is None:
                cause = "`batches` ended before it"
            elif can_compare and batch.fingerprint != fingerprint:
                cause = "it was computed from other data"
            else:
                by_value = self.verify is True or not can_compare
                if not (change := by_value and _difference(batch, manifest, shards)):
                    return
                cause = change[1]
        except DamageError:
            return
        except MismatchError:
            cause = "it holds other sites"
        raise self._refusal(
            f"batch {index} is whole on the disk, though {MANIFEST} does not count it, and would "
            f"be lost: {cause}",
            "Resume with the batches and the function that made it. To drop it, delete "
            f"{file_name(index)} and the files of later batches, or pass `verify=False`.",
        )

    def _refusal(self, cause: str, cure: str) -> StoreError:
        return StoreError(f"Cannot resume {self.folder}: {cause}. {cure} (Called at {caller()}.)")


def sites_changed(folder: pathlib.Path, count: int, change: str) -> StoreError:
    return StoreError(
        f"The sites have changed since the first {count} batches of {folder}: {change}. Every "
        "batch of a store has the same sites, with the same dtypes and ranks. Keep the function, "
        "its options and the types of the batches as they were, or choose a new folder."
    )


def _is_blank(array: np.ndarray) -> bool:
    is_float = jnp.issubdtype(array.dtype, np.inexact)
    return not (array[np.isfinite(array)] if is_float else array).any()


def _difference(batch: Batch, manifest: Manifest, shards: Shards) -> tuple[str, str] | None:
    """The first way in which this process's shards differ from a batch: its kind, and in words."""
    # A `Buffer` may have been given more room, which is the cure for an overflow.
    room_axes = {}
    for name, (_, count, steps) in manifest.buffers.items():
        room_axes[name] = room_axes[steps["tensor"]] = count["ndim"]
    for node in manifest.arrays.values():
        if not shards[name := node["tensor"]]:
            continue
        old, new = batch.shape(node), shards[name][0].shape
        if any(size != new[i] and i != room_axes.get(name) for i, size in enumerate(old)):
            return "shape", f"{name!r} had the shape {old}, and now has {new}"
        whole = batch.read(node)
        for block, start, _ in shards[name]:
            spans = (slice(i, i + n) for i, n in zip(start, block.shape, strict=True))
            stored = np.asarray(whole[tuple(spans)])
            block = np.asarray(block[tuple(map(slice, stored.shape))])
            if stored.tobytes() != block.tobytes() and (unlike := _unlike(stored, block)).any():
                return "values", (
                    f"{name!r} has other values than were stored, such as {block[unlike][0]} for "
                    f"{stored[unlike][0]}"
                )
    return None


def _unlike(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Where they differ by more than rounding. An error in a sum scales with its typical term."""
    if not jnp.issubdtype(old.dtype, np.inexact):
        return np.asarray(old != new)
    if old.itemsize < 4:  # Other weights may change these by one step, so they must be equal.
        old, new = old.astype(np.float32), new.astype(np.float32)
    with np.errstate(all="ignore"):
        sizes = np.unique(np.abs(old[np.isfinite(old)]))  # So that a mask's -1e9 counts once.
        share = _ULPS * np.finfo(old.dtype).eps
        typical = sizes[(sizes.size - 1) // 2] if sizes.size else 0
        return np.asarray(~np.isclose(new, old, share, share * typical, equal_nan=True))
