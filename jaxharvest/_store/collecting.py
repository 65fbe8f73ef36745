"""`collect`: reaps a function on each of many batches, into a store."""

import dataclasses
import os
import pathlib
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from .._base import (
    StoreError,
    UsageError,
    caller,
    checked_function,
    checked_progress,
    progress_bar,
    require,
)
from .._batches import END, BatchReaper, Team, length_of, no_batches, wait_for
from .._harvest import Index, OptionsDict, nested, parse
from .fingerprint import Fingerprinter, combined
from .folder import checked_folder
from .resume import ResumeChecks, Shards, Verify, sites_changed
from .schema import Node, Route, describe, difference, nodes, path_of
from .session import writing
from .store import Store
from .tensors import Shard
from .weights import digest_of_weights, is_on_host
from .writer import Writer


def collect(
    f: Callable[[Any], Any],
    batches: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    outputs: bool = False,
    resume: bool = False,
    verify: Verify = True,
    progress: bool | None = None,
    **options: Unpack[OptionsDict],
) -> Store:
    """Reaps `f(batch)` for each batch, and writes the reaps to a folder while the next is computed.

    Whatever fails, the store holds whole batches only. If `f` or `batches` raises, every earlier
    batch is committed first.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     store = jh.collect(lambda x: jh.sow(2 * x, "h"), [jnp.ones(2), jnp.ones(3)], folder)
    ...     print(len(store), store[1])
    2 {'h': array([2., 2., 2.], dtype=float32)}

    Args:
        f: A function of one batch. It is not jitted for you.
        batches: Any iterable. Batches may differ in size.
        path: A folder that is new or empty. Nothing is ever overwritten.
        outputs: Whether to keep the result of `f` too, as `"outputs"`.
        resume: Whether to add to the store at `path`, if there is one. The first `len(store)`
            batches are then skipped, and the sites must be as they were.
        verify: Whether resuming checks that the skipped batches are the stored ones, and that `f`
            gives the last of them again, or all if the arrays that it closes over have changed.
            With `"data"` it checks only the batches, which is for a function that is random.
        progress: Whether to show a bar. By default only a long run does.
        **options: Those of `reap`.

    Returns:
        The [store](stores.md) of all the batches.

    Raises:
        HarvestError: If the folder is in use, a value cannot be stored exactly, a `capacity`
            overflows, the sites change, or a resumed run differs from the stored one.
    """
    checked_function(f, "collect", "jh.collect(f, batches, path)")
    parsed = parse(options, "collect", own=("outputs", "resume", "verify", "progress"))
    folder, progress = checked_folder(path), checked_progress(progress)
    if verify not in (True, False, "data"):
        raise UsageError(f"`verify` must be True, False or 'data', but got {verify!r:.60}.")
    verify = verify if verify == "data" else bool(verify)
    total = length_of(batches)
    for library in ("filelock", "safetensors"):
        require(library, "experiments", "`collect`")

    team, reap = Team("collect", str(folder)), BatchReaper(f, options, parsed, outputs)
    with writing(folder, resume, team) as (writer, leftovers):
        weights = combined(team.exchange(digest_of_weights(f)))
        checks = ResumeChecks(folder, writer.manifest, verify, leftovers, weights)
        collector = _Collection(reap, outputs, folder, writer, team, checks)
        shown = progress if team.rank == 0 else False
        with progress_bar(shown, "collect", "batch", total, writer.added) as show:
            collector.run(iter(batches), show)
        if not writer.added and total != 0:
            raise no_batches("store")
    return Store(folder, writer.counting(writer.added, finished=True), range(writer.added))


class _Reaped(NamedTuple):
    """One batch's reaps: each site's setting, the schema, its arrays, and the result of `f`."""

    sites: dict[str, str]
    tree: Node
    arrays: dict[Route, Any]
    out: Any


@dataclasses.dataclass
class _Collection:
    """The loop over batches, in which all processes keep in step."""

    call: BatchReaper
    outputs: bool
    folder: pathlib.Path
    writer: Writer
    team: Team
    checks: ResumeChecks
    fingerprinter: Fingerprinter = dataclasses.field(default_factory=Fingerprinter)

    def run(self, batches: Iterator[Any], show: Callable[[int], None]) -> None:
        writer, checks = self.writer, self.checks
        self._skip_stored(batches)
        writer.begin()
        while self._all_have(batch := next(batches, END)):
            fingerprint = self._fingerprint(batch)  # First, since `f` may donate or change it.
            reaped = self._checked_reap(batch)
            shards = self._shards(reaped)
            self._check_capacity(shards, reaped.arrays)
            checks.check_leftover(writer.manifest, writer.added, fingerprint, shards)
            self.team.exchange(None)  # No process writes a batch that another has refused.
            copied = writer.add(shards, fingerprint=fingerprint, weights=checks.weights)
            # The source may overwrite host memory for the next batch. Also, XLA reuses a buffer
            # only if it is free by then, and otherwise each batch costs fresh pages.
            if any(map(is_on_host, reaped.arrays.values())):
                copied.wait()
            del batch, reaped, shards
            show(writer.added)
        for index in sorted(i for i in checks.leftovers if i >= writer.added):
            checks.check_leftover(writer.manifest, index, None, None)

    def _skip_stored(self, batches: Iterator[Any]) -> None:
        for index in range(count := self.writer.added):
            if not self._all_have(batch := next(batches, END)):
                raise StoreError(
                    f"`batches` ended after {index}, but the store has {count}. To resume, pass "
                    "all the batches from the first: the stored ones are skipped. An iterator that "
                    "an earlier run has used goes on where it stopped, so make a new one."
                )
            fingerprint = self._fingerprint(batch) if self.checks.verify else None
            if any(self.team.exchange(self.checks.check_data(index, fingerprint))):
                self.checks.check_values(index, self._shards(self._checked_reap(batch)))
        self.team.exchange(None)

    def _all_have(self, batch: Any) -> bool:
        """Whether there is another batch. Processes also share how many they have written."""
        has_batch, written = self.team.all_have(batch, self.writer.written)
        self.writer.learn(written)
        return has_batch

    def _fingerprint(self, batch: Any) -> str | None:
        return combined(self.team.exchange(self.fingerprinter(batch)))

    def _checked_reap(self, batch: Any) -> _Reaped:
        reaped = self._reap(batch)
        self._check_sites(reaped)
        wait_for(reaped.out)
        return reaped

    def _reap(self, batch: Any) -> _Reaped:
        """Does not wait for the values, so that they are checked while the device is busy."""
        out, values, settings = self.call(batch)
        reaps = nested(values)
        if self.outputs and "outputs" in reaps:
            raise StoreError("A site or scope is named 'outputs', which `outputs=True` needs.")
        if not reaps and not self.outputs and not self.call.options.ignore_missing:
            raise StoreError("The filters leave out every site, so there is nothing to store.")
        sites = {name.path: _setting(*setting) for name, setting in settings.items()}
        tree, arrays = describe({**reaps, "outputs": out} if self.outputs else reaps)
        return _Reaped(sites, tree, arrays, out)

    def _check_sites(self, reaped: _Reaped) -> None:
        manifest, count = self.writer.manifest, self.writer.added
        if not count:
            self.writer.describe(reaped.sites, reaped.tree)
            return
        assert manifest.tree is not None
        if changed := difference(manifest.tree, reaped.tree):
            raise sites_changed(self.folder, count, changed)
        for path, was in (manifest.sites or {}).items():
            if (now := reaped.sites.get(path)) != was:
                changed = f"{path!r} was reaped as `{was}`, and now as `{now}`"
                raise sites_changed(self.folder, count, changed)

    def _check_capacity(self, shards: Shards, arrays: dict[Route, Any]) -> None:
        assert self.writer.manifest.tree is not None
        for route, node in nodes(self.writer.manifest.tree):
            if node["kind"] == "buffer":
                room = arrays[*route, "steps"].shape[-2]
                counts = shards[node["children"][1]["tensor"]]
                if (most := max((s.block.max(initial=0) for s in counts), default=0)) > room:
                    raise StoreError(
                        f"{path_of(route)!r} has {most} rows in batch {self.writer.added}, but its "
                        f"`capacity` keeps {room}, so the rest would be lost. Raise `capacity`, "
                        "and pass `resume=True` to keep the earlier batches. "
                        f"(Called at {caller()}.)"
                    )

    def _shards(self, reaped: _Reaped) -> dict[str, list[Shard]]:
        """What this process writes, as NumPy arrays."""
        tensors, team = self.writer.manifest.arrays, self.team
        shards, digests = {}, {}
        for route, array in reaped.arrays.items():
            name, digest = tensors[route]["tensor"], 0
            if isinstance(array, jax.core.Tracer):
                raise StoreError(
                    f"{name!r} is traced, and has no value to store. Call `collect` outside `jit`, "
                    "`vmap` and `grad`, and transform the function that you pass to it."
                )
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                shards[name] = self._own_shards(name, array)
            else:
                whole = np.asarray(array)
                shards[name] = [Shard(whole, (0,) * whole.ndim, whole.shape)] * (team.rank == 0)
                digest = zlib.crc32(whole.tobytes()) if team.size > 1 else 0
            digests[name] = [list(array.shape), array.dtype.name, digest]
        for theirs in team.exchange(digests):
            for name in sorted({*digests, *theirs}) if theirs != digests else ():
                if digests.get(name) != theirs.get(name):
                    raise StoreError(
                        f"{name!r} differs between processes, but is no array that is sharded over "
                        "them. Make the batch one, with `jax.make_array_from_process_local_data`, "
                        "or give each process a folder of its own."
                    )
        return shards

    def _own_shards(self, name: str, array: jax.Array) -> list[Shard]:
        if self.team.size < jax.process_count():
            raise StoreError(f"{name!r} is sharded over processes, so all must name one folder.")
        if not array.size:
            empty = np.empty(array.shape, array.dtype)
            return [Shard(empty, (0,) * array.ndim, array.shape)] * (self.team.rank == 0)
        return [
            Shard(np.asarray(shard.data), tuple(s.start or 0 for s in shard.index), array.shape)
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]


def _setting(mode: str, select: Index | None) -> str:
    """A site's mode and `select`, as stores hold them. Long index arrays add a checksum."""
    long = [np.asarray(x, "<i8") for x in select.arrays if np.size(x) > 8] if select else []
    digests = (f"#{zlib.crc32(x.tobytes()):08x}" for x in long)
    return " ".join([mode, *([repr(select)] if select else []), *digests])
