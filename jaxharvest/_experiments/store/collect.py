"""`collect`: reaps a function on each of many batches, into a store."""

import contextlib
import dataclasses
import os
import pathlib
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Unpack

import jax
import numpy as np

from ..._errors import StoreError, UsageError
from ..._extras import require
from ..._harvest.ledger import Ledger, nested
from ..._harvest.options import Options, OptionsDict, parse
from ..._trees import partition
from ..._wrapping import checked_function
from ..progress import checked_progress, progress_bar
from .folder import Manifest, checked_folder, owning, read_manifest
from .schema import Node, Route, array_nodes, describe, difference, path_of
from .store import Store, load
from .team import Team
from .tensors import Batch, Shard
from .writer import Writer

_END = object()


def collect(
    f: Callable[[Any], Any],
    batches: Iterable[Any],
    path: str | os.PathLike[str],
    *,
    outputs: bool = False,
    resume: bool = False,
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
        progress: Whether to show a bar. By default only a long run does.
        **options: Those of `reap`.
    """
    checked_function(f, "collect")
    parsed = parse(options, "collect", own=("outputs", "resume", "progress"))
    folder, progress = checked_folder(path), checked_progress(progress)
    if isinstance(batches, str | bytes | Mapping) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    ):
        raise UsageError(
            f"`batches` must be an iterable of batches, but got {batches!r:.60}. For one batch, "
            "pass `[batch]`."
        )
    for library in ("filelock", "safetensors"):
        require(library, "experiments", "`collect`")
    total = None
    with contextlib.suppress(TypeError):  # A data loader over a stream has a `len` that raises.
        total = len(batches) if isinstance(batches, Sized) else None

    team = Team(folder)
    with _writing(folder, resume, team) as writer:
        done, shown = writer.manifest.batches, progress if team.rank == 0 else False
        with progress_bar(shown, "collect", "batch", total, done) as show:
            for _ in _Collector(f, parsed, outputs, folder, writer, team).run(iter(batches)):
                show(writer.manifest.batches)
    return load(folder)


@contextlib.contextmanager
def _writing(folder: pathlib.Path, resume: bool, team: Team) -> Iterator[Writer]:
    """On the way out every process finishes its writes, and only then does the first commit."""
    with contextlib.ExitStack() as stack:
        stack.callback(team.part)
        with team.telling():
            if team.rank == 0:
                stack.enter_context(owning(folder, resume))
            team.exchange(None)
            writer = Writer(folder, read_manifest(folder), team)
            if len(set(team.exchange(writer.manifest.id))) > 1:
                raise StoreError(f"The processes see different folders at {folder}. Share one.")
        try:
            with team.telling():
                yield writer
                writer.finish()
                team.exchange(None)
        except BaseException as error:
            for step in (writer.finish, team.part, writer.commit):
                try:
                    step()
                except Exception as other:
                    if other is not error:
                        error.add_note(f"An earlier batch could not be committed: {other!r}")
            raise
        writer.commit()


class _Reaped(NamedTuple):
    sites: dict[str, str]
    tree: Node
    arrays: dict[Route, Any]

    @property
    def shapes(self) -> dict[Route, tuple[int, ...]]:
        return {route: array.shape for route, array in self.arrays.items()}


@dataclasses.dataclass
class _Collector:
    f: Callable[[Any], Any]
    options: Options
    outputs: bool
    folder: pathlib.Path
    writer: Writer
    team: Team

    def run(self, batches: Iterator[Any]) -> Iterator[None]:
        """Yields after each batch."""
        stored, last = self.writer.manifest, _END
        for index in range(stored.batches):
            Batch(self.folder, stored.id, index)  # Nothing is added to a damaged store.
            if (last := next(batches, _END)) is _END:
                raise StoreError(
                    f"`batches` ended after {index}, but the store has {stored.batches}. To "
                    "resume, pass all the batches from the first: the stored ones are skipped."
                )
        while self._all_have(batch := next(batches, _END)):
            reaped = self._reap(batch)
            self._check_sites(reaped)
            if last is not _END:
                self._check_sizes(reaped, batch, last)
            self.writer.add(self._shards(reaped, batch))
            del batch, reaped
            last = _END
            yield

    def _all_have(self, batch: Any) -> bool:
        if len(set(self.team.exchange(batch is _END))) > 1:
            raise StoreError("Some processes have run out of batches before the others.")
        return batch is not _END

    def _reap(self, batch: Any) -> _Reaped:
        ledger = Ledger(self.options)
        out = ledger.run(lambda: self.f(batch))
        reaps = nested(ledger.reaped())
        if self.outputs and "outputs" in reaps:
            raise StoreError("A site or scope is named 'outputs', which `outputs=True` needs.")
        if not reaps and not self.outputs and not self.options.ignore_missing:
            raise StoreError("The filters leave out every site, so there is nothing to store.")
        sites = {
            name.path: f"{record.sown.mode} {record.reaper.select or ''}".rstrip()
            for name, record in ledger.records.items()
            if record.reaper is not None
        }
        # A failure belongs to this batch, and the source may now reuse the batch's memory.
        jax.block_until_ready(partition(out, _is_live)[0])
        return _Reaped(sites, *describe({**reaps, "outputs": out} if self.outputs else reaps))

    def _check_sites(self, reaped: _Reaped) -> None:
        manifest = self.writer.manifest
        if not manifest.batches:
            self.writer.manifest = Manifest(manifest.id, 0, reaped.sites, reaped.tree)
            return
        assert manifest.tree is not None
        if changed := difference(manifest.tree, reaped.tree):
            raise self._changed(changed)
        for path, was in (manifest.sites or {}).items():
            if (now := reaped.sites.get(path)) != was:
                raise self._changed(f"{path!r} was reaped as `{was}`, and now as `{now}`")

    def _check_sizes(self, reaped: _Reaped, batch: Any, last: Any) -> None:
        """On resuming, a size may change with the batch, but not with the function.

        Where the batches do not explain a change, the last stored one is computed again to tell.
        """
        manifest = self.writer.manifest
        assert manifest.tree is not None
        on_disk = Batch(self.folder, manifest.id, manifest.batches - 1)
        stored = {route: on_disk.shape(node) for route, node in array_nodes(manifest.tree).items()}
        inputs = [(1, 1), *zip(_sizes(last), _sizes(batch), strict=False)]
        pairs = (
            p for r, shape in reaped.shapes.items() for p in zip(stored[r], shape, strict=True)
        )
        is_explained = all(any(a and old * b == new * a for a, b in inputs) for old, new in pairs)
        if not all(self.team.exchange(is_explained)):
            for route, shape in self._reap(last).shapes.items():
                if shape != stored.get(route):
                    raise self._changed(
                        f"for batch {manifest.batches - 1}, {path_of(route)!r} had the shape "
                        f"{stored.get(route)}, and now has {shape}"
                    )

    def _changed(self, change: str) -> StoreError:
        return StoreError(
            f"The sites have changed since the first {self.writer.manifest.batches} batches of "
            f"{self.folder}: {change}. Every batch of a store has the same sites, with the same "
            "dtypes and ranks. Restore the function and its options, or choose a new folder."
        )

    def _shards(self, reaped: _Reaped, batch: Any) -> dict[str, list[Shard]]:
        """What this process writes, on the host and safe from whatever runs next."""
        assert self.writer.manifest.tree is not None
        nodes, team = array_nodes(self.writer.manifest.tree), self.team
        lent = partition(batch, lambda x: isinstance(x, np.ndarray))[0]
        shards, digests = {}, {}
        for route, array in reaped.arrays.items():
            name, digest = nodes[route]["tensor"], 0
            if isinstance(array, jax.Array) and not array.is_fully_addressable:
                shards[name] = self._own_shards(name, array)
            else:
                whole = np.asarray(array)
                if isinstance(array, np.ndarray) or any(
                    np.may_share_memory(whole, x) for x in lent
                ):
                    whole = whole.copy()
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
            Shard(np.array(shard.data), tuple(s.start or 0 for s in shard.index), array.shape)
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]


def _sizes(batch: Any) -> list[int]:
    arrays, _ = partition(batch, lambda x: isinstance(x, np.ndarray | jax.Array))
    return [n for array in arrays for n in array.shape]


def _is_live(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.is_deleted()
