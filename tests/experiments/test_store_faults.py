"""Whatever goes wrong gives a clear error, and whole batches survive."""

import contextlib
import errno
import io
import json
import os
import pathlib
import shutil
import signal
import subprocess
import sys
import threading
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import clobber, refused, same, two_processes

import jaxharvest as jh
from jaxharvest._store import collecting as collect
from jaxharvest._store import direct, tensors

BATCHES = [np.full((2, 3), i, np.float32) for i in range(6)]


def f(x):
    return jh.sow(x, "h")


def values(store):
    return [int(np.unique(batch["h"]).item()) for batch in store]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.name != ".lock"}


def load(folder, finished):
    with contextlib.nullcontext() if finished else pytest.warns(UserWarning, match="not finished"):
        store = jh.load(folder)
    assert store.finished is finished
    return store


def check_resumes(folder, count, finished=False):
    assert values(load(folder, finished)) == list(range(count))
    seen = []
    store = jh.collect(lambda x: seen.append(f(x)[0, 0]), BATCHES, folder, resume=True)
    assert (values(store), seen) == (list(range(6)), list(range(max(count - 1, 0), 6)))
    assert values(load(folder, finished=True)) == list(range(6))
    assert len(contents(folder)) == 7


@pytest.mark.parametrize("count", [0, 4])
@pytest.mark.parametrize("kind", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("culprit", ["source", "function"])
def test_earlier_batches_are_committed_before_an_error_is_raised(culprit, kind, count, tmp_path):
    error = kind("broken")

    def check(x, who):
        if who == culprit and x[0, 0] == count:
            raise error
        return x

    with pytest.raises(kind) as caught:
        jh.collect(
            lambda x: f(check(x, "function")), (check(x, "source") for x in BATCHES), tmp_path
        )
    assert caught.value is error
    check_resumes(tmp_path, count)


def test_a_failure_inside_a_compiled_function(tmp_path):
    def check(x):
        if x[0, 0] == 3:
            raise RuntimeError("broken")
        return x

    g = jax.jit(lambda x: jax.pure_callback(check, x, f(x)))
    # Which of the two JAX raises depends on how it dispatched the call.
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="broken"):
        jh.collect(g, BATCHES, tmp_path)
    check_resumes(tmp_path, 3)


CHILD = """
import os, resource, signal, sys
import numpy as np
import jaxharvest as jh

folder, fault = sys.argv[1:]
wide = 3 if fault == "before the manifest" else 10**6  # A whole batch must be the one that resumes.
batches = [np.full((2, 3 if i < 3 else wide), i, np.float32) for i in range(6)]
if fault == "before the manifest":
    replace = os.replace
    def dying(source, target):
        if b'"batches": 4' in open(source, "rb").read():
            os.kill(os.getpid(), signal.SIGKILL)
        replace(source, target)
    os.replace = dying
else:  # The kernel stops the write at this size: with a signal that kills, or with an error.
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL if fault == "mid-write" else signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, 10**6))
jh.collect(lambda x: jh.sow(x, "h"), batches[:3], folder)
try:
    jh.collect(lambda x: jh.sow(x, "h"), batches[:4], folder, resume=True)
except OSError as error:
    sys.exit(error.errno)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ("mid-write", -signal.SIGXFSZ),
        ("before the manifest", -signal.SIGKILL),
        ("no room", errno.EFBIG),
    ],
)
def test_a_process_that_is_killed_or_runs_out_of_room(fault, status, tmp_path):
    done = subprocess.run([sys.executable, "-c", CHILD, tmp_path, fault], timeout=120)
    assert done.returncode == status
    assert (tmp_path / ".partial").exists() == (status < 0)
    check_resumes(tmp_path, 3)


@pytest.mark.parametrize("name", ["batch-000002.safetensors", "batch-000005.safetensors"])
def test_a_full_disk_that_shows_only_when_a_file_is_flushed(name, tmp_path, monkeypatch):
    error, flush = OSError(errno.ENOSPC, "No space left on device"), os.fsync

    def full(descriptor):
        path = tmp_path / ".partial" / name
        if path.exists() and os.path.samestat(os.fstat(descriptor), path.stat()):
            raise error
        flush(descriptor)

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(OSError, match="No space") as caught:
            jh.collect(f, BATCHES, tmp_path)
    assert caught.value is error
    check_resumes(tmp_path, tensors.index_of(name))


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="Needs Linux's device with no room.")
@pytest.mark.parametrize("width", [3, 10**5])
def test_a_device_with_no_room(width, tmp_path):
    def source():
        (tmp_path / ".partial" / tensors.file_name(2)).symlink_to("/dev/full")
        yield from BATCHES[:2]
        yield np.ones((2, width), np.float32)
        yield from BATCHES[3:]

    with pytest.raises(OSError, match="No space left on device"):
        jh.collect(f, source(), tmp_path)
    check_resumes(tmp_path, 2)


@pytest.mark.parametrize("accepted", [None, 0, 4096])
def test_a_file_system_that_refuses_direct_writes(accepted, tmp_path, monkeypatch):
    refusals = []

    def refuse():
        refusals.append(1)
        raise OSError(errno.EINVAL, "Invalid argument")

    class File(io.FileIO):
        def write(self, data):
            return super().write(data[:accepted]) if self.tell() < accepted else refuse()

    def opened(path, mode, *_, **__):
        return refuse() if accepted is None else File(path, mode)

    monkeypatch.setattr(direct, "open", opened, raising=False)
    x = np.arange(10**4, dtype=np.float32)
    same(jh.collect(f, [x], tmp_path)[0], {"h": x})
    assert refusals == [1]


def test_an_accelerator_does_not_wait_for_a_batch_to_be_copied(tmp_path, monkeypatch):
    serialize, ahead = tensors.serialize, threading.Event()

    def slow(*args):
        assert ahead.wait(60)
        return serialize(*args)

    def source():
        yield from map(jnp.array, BATCHES[:2])
        ahead.set()
        yield from map(jnp.array, BATCHES[2:])

    monkeypatch.setattr(collect, "is_on_host", lambda _: False)
    monkeypatch.setattr(tensors, "serialize", slow)
    assert values(jh.collect(f, source(), tmp_path)) == list(range(6))


def test_computing_overlaps_writing_but_does_not_run_away(tmp_path, monkeypatch):
    write, ahead, computed, written = direct.write, threading.Event(), [], []

    def slow(*args):
        assert ahead.wait(60)
        write(*args)
        written.append(1)

    def g(x):
        computed.append(f(x))
        assert len(computed) - len(written) <= 3
        if len(computed) == 3:
            ahead.set()

    monkeypatch.setattr(direct, "write", slow)
    assert values(jh.collect(g, BATCHES, tmp_path)) == list(range(6))


@pytest.mark.slow
def test_a_second_writer_is_refused_and_a_reader_is_not(tmp_path):
    script = f"import jaxharvest as jh; jh.collect(abs, [], {str(tmp_path)!r}, resume=True)"

    def source():
        yield from BATCHES[:4]
        for resume in (False, True):
            with refused("Another writer"):
                jh.collect(f, BATCHES, tmp_path, resume=resume)
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
        assert b"Another writer" in done.stderr
        assert values(load(tmp_path, finished=False))[:2] == [0, 1]
        yield from BATCHES[4:]

    assert values(jh.collect(f, source(), tmp_path)) == list(range(6))


def test_batches_are_committed_while_the_source_stalls(tmp_path):
    def source():
        yield from BATCHES[:5]
        deadline = time.monotonic() + 60
        while len(load(tmp_path, finished=False)) < 5:
            assert time.monotonic() < deadline
            time.sleep(0.02)

    assert values(jh.collect(f, source(), tmp_path)) == list(range(5))


def test_nothing_is_overwritten(tmp_path):
    jh.collect(f, BATCHES[:2], tmp_path, resume=True)
    before = contents(tmp_path)
    with refused("already exists, with 2 batches", "`resume=True`"):
        jh.collect(f, BATCHES, tmp_path)
    assert len(jh.collect(f, BATCHES[:2], tmp_path, resume=True)) == 2
    with refused("ended after 1", "has 2"):
        jh.collect(f, BATCHES[:1], tmp_path, resume=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (pathlib.Path.unlink, "is missing"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "is cut short"),
        (lambda path: os.truncate(path, 20), "is cut short"),
        (lambda path: os.truncate(path, 0), "is cut short"),
        (lambda path: shutil.copy(path.with_stem("batch-000001"), path), "was written for another"),
    ],
)
def test_a_damaged_batch_leaves_the_others(damage, cause, tmp_path):
    jh.collect(f, BATCHES[:4], tmp_path)
    damage(tmp_path / "batch-000002.safetensors")
    store = jh.load(tmp_path)
    for use in (
        lambda: store[2],
        lambda: list(store),
        lambda: store.rows("h", 2),
    ):
        with refused("Batch 2", f"batch-000002.safetensors {cause}", "`store[:2]`"):
            use()
    assert values(store[[0, 1, 3]]) == [0, 1, 3]
    with refused("Batch 2", cause, 'set "batches" to 2'):
        jh.collect(f, BATCHES, tmp_path, resume=True)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "batches": 2}))
    check_resumes(tmp_path, 2)


@pytest.mark.parametrize(
    ("edit", "phrases"),
    [
        (lambda m: None, ["not a store", "no manifest.json"]),
        (lambda m: json.dumps(m)[:50], ["not a store", "not JSON"]),
        (lambda m: '{"name": "an app"}', ["not a store", "something else"]),
        (lambda m: json.dumps({**m, "version": 3}), ["format version 3", "Upgrade"]),
        (lambda m: json.dumps({**m, "batches": "2"}), ["has a wrong one"]),
        (lambda m: json.dumps({**m, "tree": None}), ["has a wrong one"]),
    ],
)
def test_a_folder_that_we_cannot_read_is_left_alone(edit, phrases, tmp_path):
    jh.collect(f, BATCHES[:2], tmp_path)
    manifest = tmp_path / "manifest.json"
    text = edit(json.loads(manifest.read_text()))
    manifest.write_text(text) if text else manifest.unlink()
    before = contents(tmp_path)
    with refused(*phrases):
        jh.load(tmp_path)
    for resume in (False, True):
        with refused(*phrases):
            jh.collect(f, BATCHES, tmp_path, resume=resume)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("g", "options", "change"),
    [
        (lambda x: jh.sow(x, "g"), {}, "'h' was float32 of rank 2, and is now absent"),
        (lambda x: jh.sow(f(x), "g"), {}, "'g' was absent"),
        (lambda x: f(x.astype(jnp.bfloat16)), {}, "is now bfloat16"),
        (lambda x: f(x[0]), {}, "is now float32 of rank 1"),
        (lambda x: f([x]), {}, "is now a list"),
        (lambda x: f(x[:, :2]), {}, "had the shape (2, 3), and now has (2, 2)"),
        (clobber, {}, "was reaped as `strict`, and now as `clobber`"),
        (f, {"select": jh.at[::-1]}, "now as `strict jh.at[::-1]`"),
        (f, {"outputs": True}, "'outputs' was absent"),
    ],
)
def test_resuming_with_changed_sites(g, options, change, tmp_path):
    jh.collect(f, BATCHES[:2], tmp_path)
    for more in ([], [np.ones((7, 3), np.float32)]):
        with refused("The sites have changed", change):
            jh.collect(g, [*BATCHES[:2], *more], tmp_path, resume=True, **options)
    check_resumes(tmp_path, 2, finished=True)


def test_resuming_with_another_long_selection(tmp_path):
    batches, index = [np.arange(50)] * 3, np.arange(20)
    jh.collect(f, batches[:1], tmp_path, select=jh.at[index])
    jh.collect(f, batches[:2], tmp_path, select=jh.at[index.tolist()], resume=True)
    with refused("The sites have changed", "was reaped as"):
        jh.collect(f, batches, tmp_path, select=jh.at[index + 1], resume=True)


@pytest.mark.parametrize(("verify", "count"), [(True, 7), ("data", 6), (False, 6)])
def test_resuming_a_finished_store_computes_only_what_it_checks(verify, count, tmp_path):
    calls = []

    def g(x):
        jax.debug.callback(lambda: calls.append(1))
        return f(x)

    for _ in range(2):
        jh.collect(g, BATCHES, tmp_path, resume=True, verify=verify)
    jax.effects_barrier()
    assert len(calls) == count


def test_stop_iteration_from_the_function_is_an_error_like_any_other(tmp_path):
    extras = iter([0, 0])
    with pytest.raises(StopIteration):
        jh.collect(lambda x: f(x + next(extras)), BATCHES, tmp_path)
    check_resumes(tmp_path, 2)


def test_resuming_with_sizes_that_follow_the_data(tmp_path):
    g = lambda n: f(jnp.full(n, n))  # noqa: E731
    jh.collect(g, [1, 2], tmp_path)
    assert values(jh.collect(g, [1, 2, 3], tmp_path, resume=True)) == [1, 2, 3]


def test_sites_that_change_within_a_run(tmp_path):
    with refused("The sites have changed since the first 2 batches", "now int32"):
        jh.collect(f, [*BATCHES[:2], np.ones((2, 3), int)], tmp_path)
    check_resumes(tmp_path, 2)


def test_refused_calls(tmp_path, monkeypatch):
    (file := tmp_path / "file").write_text("mine")
    for call, phrases in [
        (lambda: jh.load(tmp_path / "new"), ["does not exist"]),
        (lambda: jh.load(file), ["not a folder"]),
        (lambda: jh.load(3), ["`str` or a `Path`"]),
        (lambda: jh.collect(f, BATCHES, file), ["not a folder", "never overwrites"]),
        (lambda: jh.collect(f, BATCHES, tmp_path), ["no manifest.json", "never overwrites"]),
        (lambda: jh.collect(f, BATCHES, "gs://bucket/acts"), ["local folder"]),
        (lambda: jh.collect(f, {"x": 1}, tmp_path / "new"), ["iterable of batches"]),
        (lambda: jh.collect(abs, BATCHES, tmp_path / "new"), ["No site has the tag"]),
        (lambda: jh.collect(f, BATCHES, tmp_path / "new", blocklist="h"), ["every site"]),
        (lambda: jax.jit(lambda x: jh.collect(f, [x], tmp_path / "new"))(1), ["outside `jit`"]),
        (
            lambda: jh.collect(jh.nest(f, scope="outputs"), [1], tmp_path / "new", outputs=True),
            ["named 'outputs'"],
        ),
    ]:
        with refused(*phrases):
            call()
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxharvest\[experiments\]'"):
        jh.collect(f, BATCHES, tmp_path / "new")
    assert contents(tmp_path) == {"file": b"mine"}


WORKER = """
import os, pathlib
import pytest
root = pathlib.Path(sys.argv[3])

# As on NFS, a batch's file that was once looked for in vain stays missing, and a new manifest shows
# late on the second host.
missing, late = set(), [3 * rank]

def cached(look):
    def looking(path, *args, **kwargs):
        if str(path).endswith("manifest.json") and late[0]:
            late[0] -= 1
            raise FileNotFoundError(2, "No such file", path)
        if str(path) in missing:
            raise FileNotFoundError(2, "No such file", path)
        try:
            return look(path, *args, **kwargs)
        except FileNotFoundError:
            missing.update([str(path)] * str(path).endswith(".safetensors"))
            raise
    return looking

os.stat, pathlib.Path.open = cached(os.stat), cached(pathlib.Path.open)
mesh = jax.make_mesh((2, 2), ("process", "device"), (jax.sharding.AxisType.Auto,) * 2)

def batch(i):
    whole = np.arange(16.0, dtype=np.float32).reshape(4, 4) + 16 * i
    sharding = NamedSharding(mesh, P("process", "device"))
    return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index])

@jax.jit
def f(x):
    jh.sow(x, "h"), jh.sow(x[:, 0] % 8 == 0, "real"), jh.sow(x[:0], "empty")
    return x.sum()

def source(fault):
    yield from map(batch, range(3))
    if rank == 1:
        yield from fault()

def broken():
    raise RuntimeError("broken source")

with pytest.raises(RuntimeError if rank else jh.HarvestError, match="broken source"):
    jh.collect(f, source(broken), root / "store", outputs=True)
with pytest.warns(UserWarning, match="not finished"):
    assert len(jh.load(root / "store")) == 3
with pytest.raises(jh.HarvestError, match="batch 1 of `batches` is not the data"):
    jh.collect(f, map(batch, [0, 2, 2]), root / "store", outputs=True, resume=True)
with pytest.raises(jh.HarvestError, match="has other values"):  # In one process's shards alone.
    g = jax.jit(lambda x: (f(x.at[3, 3].add(1)), x.sum())[1])
    jh.collect(g, map(batch, range(5)), root / "store", outputs=True, resume=True)
with pytest.raises(jh.HarvestError, match="already exists"):
    jh.collect(f, [], root / "store")
assert len(jh.collect(f, map(batch, range(5)), root / "store", outputs=True, resume=True)) == 5
with pytest.raises(jh.HarvestError, match="run out of batches"):
    jh.collect(f, source(lambda: [batch(3)]), root / "uneven")
with pytest.raises(jh.HarvestError, match="'h' differs between processes"):
    jh.collect(lambda x: jh.sow(x, "h"), [rank], root / "local")
with pytest.raises(jh.HarvestError, match="all must name one folder"):
    jh.collect(f, [batch(0)], root / f"own{rank}")
assert jh.collect(lambda x: jh.sow(x, "h"), [rank], root / f"own{rank}")[0] == {"h": rank}
"""


@pytest.mark.slow
def test_each_process_writes_its_own_shards(tmp_path):
    two_processes(WORKER, tmp_path)
    store, whole = jh.load(tmp_path / "store"), np.arange(80.0).reshape(5, 4, 4)
    for got, x in zip(store, whole, strict=True):
        same(got, {"h": x, "real": x[:, 0] % 8 == 0, "empty": x[:0], "outputs": x.sum()})
    same(next(store.rows("h", 99, where="real")), whole[:, ::2].reshape(-1, 4))
    assert len(load(tmp_path / "uneven", finished=False)) == 3

    def alone(x):
        jh.sow(x, "h"), jh.sow(x[:, 0] % 8 == 0, "real"), jh.sow(x[:0], "empty")
        return x.sum()

    more = np.arange(96, dtype=np.float32).reshape(6, 4, 4)
    assert len(jh.collect(alone, more, store.path, outputs=True, resume=True)) == 6
    (tmp_path / "store" / "batch-000001.1.safetensors").unlink()
    with refused("batch-000001.1.safetensors is missing"):
        store[1]
