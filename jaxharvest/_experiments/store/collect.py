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

from ..._errors import MissingSiteError, StoreError, UsageError
from ..._extras import require
from ..._frameworks.loans import Loan
from ..._harvest.at import Index
from ..._harvest.fusion import Fusion
from ..._harvest.ledger import Ledger, nested
from ..._harvest.options import Options, OptionsDict, parse
from ..._harvest.site import Name
from ..._trees import is_jax_array, is_numpy_array, partition
from ..._wrapping import checked_function
from ..progress import checked_progress, progress_bar
from .folder import MANIFEST, Manifest, checked_folder, owning, read_manifest
from .schema import Node, Route, array_nodes, describe, difference, path_of
from .store import Store, load
from .team import Team
from .tensors import Batch, DamageError, Shard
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
    checked_function(f, "collect", "jh.collect(f, batches, path)")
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

    team, fusion = Team(folder), Fusion.of(f, options, parsed)
    with _writing(folder, resume, team) as writer:
        done, shown = writer.manifest.batches, progress if team.rank == 0 else False
        with progress_bar(shown, "collect", "batch", total, done) as show:
            _Collector(f, parsed, fusion, outputs, folder, writer, team).run(iter(batches), show)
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
    results: list[jax.Array]

    @property
    def shapes(self) -> dict[Route, tuple[int, ...]]:
        return {route: array.shape for route, array in self.arrays.items()}


@dataclasses.dataclass
class _Collector:
    f: Callable[[Any], Any]
    options: Options
    fusion: Fusion | None
    outputs: bool
    folder: pathlib.Path
    writer: Writer
    team: Team

    def run(self, batches: Iterator[Any], show: Callable[[int], None]) -> None:
        stored, last = self.writer.manifest, _END
        for index in range(stored.batches):
            self._check_whole(index)
            if (last := next(batches, _END)) is _END:
                raise StoreError(
                    f"`batches` ended after {index}, but the store has {stored.batches}. To "
                    "resume, pass all the batches from the first: the stored ones are skipped."
                )
        while self._all_have(batch := next(batches, _END)):
            reaped = self._reap(batch)
            self._check_sites(reaped)
            # A failure belongs to this batch, and the source may then reuse the batch's memory.
            jax.block_until_ready(reaped.results)
            if last is not _END and not all(
                self.team.exchange(self._explains(batch, last, reaped))
            ):
                self._check_again(last)
            copied = self.writer.add(self._shards(reaped))
            # The source may reuse such memory. So does XLA, for the next batch, if it is free by
            # then. Otherwise the allocator's pools fragment, and each batch costs fresh pages.
            if any(map(_is_on_host, reaped.arrays.values())):
                copied.wait()
            del batch, reaped
            last = _END
            show(self.writer.manifest.batches)
        if last is not _END and any(self.team.exchange(self._seems_changed(last))):
            self._check_again(last)

    def _check_whole(self, index: int) -> None:
        try:
            Batch(self.folder, self.writer.manifest.id, index)
        except DamageError as error:
            raise StoreError(
                f'{error.what} Restore the file, or set "batches" to {index} in {MANIFEST}: '
                "resuming then computes that batch and all later ones again."
            ) from None

    def _all_have(self, batch: Any) -> bool:
        if len(set(self.team.exchange(batch is _END))) > 1:
            raise StoreError("Some processes have run out of batches before the others.")
        return batch is not _END

    def _call(self, batch: Any) -> tuple[Any, dict[Name, Any], dict[Name, str]]:
        """Returns the result of `f`, and each reaped site's value and setting."""
        if self.fusion and self.fusion.applies():  # Then nothing is selected.
            return self.fusion.run(lambda: self.f(batch))
        ledger = Ledger(self.options)
        out = ledger.run(lambda: self.f(batch))
        settings = {
            name: _setting(record.sown.mode, record.reaper.select)
            for name, record in ledger.records.items()
            if record.reaper is not None
        }
        return out, ledger.reaped(), settings

    def _reap(self, batch: Any) -> _Reaped:
        """Does not wait for the values, so that they are checked while the device is busy."""
        out, values, settings = self._call(batch)
        reaps = nested(values)
        if self.outputs and "outputs" in reaps:
            raise StoreError("A site or scope is named 'outputs', which `outputs=True` needs.")
        if not reaps and not self.outputs and not self.options.ignore_missing:
            raise StoreError("The filters leave out every site, so there is nothing to store.")
        sites = {name.path: setting for name, setting in settings.items()}
        tree, arrays = describe({**reaps, "outputs": out} if self.outputs else reaps)
        return _Reaped(sites, tree, arrays, partition(out, _is_live)[0])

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

    def _last_shapes(self) -> dict[Route, tuple[int, ...]]:
        manifest = self.writer.manifest
        assert manifest.tree is not None
        batch = Batch(self.folder, manifest.id, manifest.batches - 1)
        return {route: batch.shape(node) for route, node in array_nodes(manifest.tree).items()}

    def _explains(self, batch: Any, last: Any, reaped: _Reaped) -> bool:
        """Whether each size has changed since the last stored batch as one of the batch's has."""
        inputs, stored = (
            [(1, 1), *zip(_sizes(last), _sizes(batch), strict=False)],
            self._last_shapes(),
        )
        pairs = (
            p for r, shape in reaped.shapes.items() for p in zip(stored[r], shape, strict=True)
        )
        return all(any(a and old * b == new * a for a, b in inputs) for old, new in pairs)

    def _seems_changed(self, last: Any) -> bool:
        """With no new batch to go by, a trace of the last one. It computes and updates nothing."""
        loan, (arrays, rebuild) = Loan(self.f, (last,), {}), partition(last, _is_array)

        def trace(arrays: list[Any]) -> None:
            loan.call(lambda: self._check_again(rebuild(arrays)))

        try:
            jax.eval_shape(trace, arrays)
        except Exception as error:  # Any other says only that it cannot be traced.
            return isinstance(error, StoreError | MissingSiteError)
        return False

    def _check_again(self, last: Any) -> None:
        """Reaps the last stored batch once more, whose sizes cannot have a reason to differ."""
        reaped, stored = self._reap(last), self._last_shapes()
        jax.block_until_ready(reaped.results)
        self._check_sites(reaped)
        for route, shape in reaped.shapes.items():
            if shape != stored[route]:
                raise self._changed(
                    f"for the last of them, {path_of(route)!r} had the shape {stored[route]}, and "
                    f"now has {shape}"
                )

    def _changed(self, change: str) -> StoreError:
        return StoreError(
            f"The sites have changed since the first {self.writer.manifest.batches} batches of "
            f"{self.folder}: {change}. Every batch of a store has the same sites, with the same "
            "dtypes and ranks. Keep the function, its options and the types of the batches as "
            "they were, or choose a new folder."
        )

    def _shards(self, reaped: _Reaped) -> dict[str, list[Shard]]:
        """What this process writes, as NumPy arrays."""
        assert self.writer.manifest.tree is not None
        nodes, team = array_nodes(self.writer.manifest.tree), self.team
        shards, digests = {}, {}
        for route, array in reaped.arrays.items():
            name, digest = nodes[route]["tensor"], 0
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
    """Stores hold this text, so it must stay as it is. A `repr` leaves out long index arrays."""
    long = [np.asarray(x, "<i8") for x in select.arrays if np.size(x) > 8] if select else []
    digests = (f"#{zlib.crc32(x.tobytes()):08x}" for x in long)
    return " ".join([mode, *([repr(select)] if select else []), *digests])


def _is_array(x: Any) -> bool:
    return is_jax_array(x) or is_numpy_array(x)


def _sizes(batch: Any) -> list[int]:
    arrays, _ = partition(batch, _is_array)
    return [n for array in arrays for n in array.shape]


def _is_on_host(x: jax.Array | np.ndarray) -> bool:
    return isinstance(x, np.ndarray) or any(device.platform == "cpu" for device in x.devices())


def _is_live(x: Any) -> bool:
    return isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) and not x.is_deleted()
