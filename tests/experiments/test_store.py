"""What goes into a store comes out again, as batches and as rows."""

import collections
import dataclasses
import functools
import gc
import json
import pathlib
import shutil
import tracemalloc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from helpers import append, count_to, layers, normal, refused, same
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

HERE = pathlib.Path(__file__).parent


class Pair(NamedTuple):
    left: jax.Array
    right: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Cache:
    keys: jax.Array
    label: str = dataclasses.field(metadata={"static": True})


def identical(got, want):
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for a, b in zip(jax.tree.leaves(got), map(np.asarray, jax.tree.leaves(want)), strict=True):
        assert (type(a), a.dtype, a.shape) == (np.ndarray, b.dtype, b.shape)
        assert a.tobytes() == b.tobytes()


def stored(values, path):
    """A store whose batches are these values, under "outputs"."""
    return jh.collect(lambda x: x, values, path, outputs=True, missing="ignore")


def sown(batches, path):
    """A store of these dicts of arrays."""
    return jh.collect(lambda batch: [jh.sow(x, name) for name, x in batch.items()], batches, path)


def test_batches_of_any_size_with_options_and_outputs(tmp_path):
    batches = [normal(2, 3), np.ones((0, 3)), normal(5, 1)]
    f, options = jax.jit(layers), {"select": {"h": jh.at[1:]}, "reduce": jnp.negative}
    store = jh.collect(f, iter(batches), str(tmp_path / "a" / "b"), outputs=True, **options)
    want = [{"h": -np.stack([x + 2, x + 3]), "outputs": x + 3} for x in batches]
    for opened in (store, jh.load(tmp_path / "a" / "b")):
        assert len(opened) == 3
        same(tuple(opened), tuple(want))
    same(store[-1], want[2])
    same(tuple(store[1:][::-1]), (want[2], want[1]))
    same(tuple(store[np.array([2, 0])]), (want[2], want[0]))
    same(tuple(store[[True, False, True]]), (want[0], want[2]))
    store[0]["h"][:] = 0
    same(store[np.int64(0)], want[0])
    assert "3 batches" in repr(store)
    with pytest.raises(IndexError, match="no batch 3 in a store of 3"):
        store[3]
    with refused("indexed by batch", "`store[i][name]`"):
        store["h"]
    for index, culprit in [((0, "h"), "'h'"), ([0, 1.5], "1.5"), ([np.True_], "True")]:
        with refused(f"indexed by batch, but got {culprit}."):
            store[index]
    with refused("`'h' in store[0]`"):
        assert "h" in store
    with refused("`jh.load(path)`"):
        jh.Store(store.path)


def test_a_jit_gives_the_store_that_code_which_calls_it_does(tmp_path):
    f, batches = jax.jit(layers), [normal(2, 3), normal(4, 3), normal(1, 3)]
    for i, g in enumerate([f, lambda x: f(x), functools.partial(f)]):
        store = jh.collect(g, batches[: i + 1], tmp_path, outputs=True, resume=True)
    want = [{"h": np.stack([x + 1, x + 2, x + 3]), "outputs": x + 3} for x in batches]
    same(tuple(store), tuple(want))
    with refused("'g'"):
        jh.collect(f, batches, tmp_path / "other", allowlist="g")


def test_files_of_every_length_are_what_safetensors_reads(tmp_path):
    """They end before, on and after the edge of a disk's block, and reuse each other's memory."""
    rng = np.random.default_rng(0)
    batches = [
        {
            "bytes": rng.integers(0, 256, n, np.uint8),
            "halves": rng.normal(size=(3, 5)).astype(np.float16).T,
            "words": np.arange(6, dtype=">i4")[::-2],
            "flag": np.array(True),
        }
        for n in [10**6, 0, *range(7571, 7635), 2 * 10**6]
    ]
    stored(batches, tmp_path)
    paths = sorted(tmp_path.glob("batch-*"))
    assert {4095, 0, 1} <= {path.stat().st_size % 4096 for path in paths}
    for path, batch in zip(paths, batches, strict=True):
        want = {f"outputs/{name}": x.astype(x.dtype.name) for name, x in batch.items()}
        identical(safetensors.numpy.load_file(path), want)
        # So that a reader which maps the file gets aligned arrays.
        length = int.from_bytes((data := path.read_bytes())[:8], "little")
        header = json.loads(data[8 : 8 + length])
        assert all(
            (length + header[k]["data_offsets"][0]) % x.itemsize == 0 for k, x in want.items()
        )


def test_odd_names_stay_names(tmp_path):
    names = ["../up", "/root", "a/b", "__metadata__", "CON", "é\n\0", "\ud800", "x" * 5000, "a/b'"]

    def f(x):
        for i, name in enumerate(names):
            jh.sow(x + i, name)
        jh.sow({"b": -x}, "a")

    store = jh.collect(f, [1.0], tmp_path / "store")
    identical(store[0], jh.reap(f)(1.0))
    assert list(store[0]) == [*names, "a"]
    files = {path.name for path in tmp_path.rglob("*")} - {".lock"}
    assert files == {"store", "manifest.json", "batch-000000.safetensors"}


def test_pytrees_scopes_and_buffers(tmp_path):
    def f(n):
        x = jnp.arange(n)
        jh.nest(jh.sow, scope="s")({1: [x, None], 2: (), 3: {}}, "tree")
        jh.sow(
            (Pair(x, {(0, "k"): x}), Cache(x, "old"), collections.OrderedDict(z=x, a=1)), "nodes"
        )
        count_to(n, lambda i: append({"i": i}, "loop")["i"])

    store = jh.collect(f, [2, 5], tmp_path, capacity=5)
    identical(list(store), [jh.reap(f, capacity=5)(n) for n in (2, 5)])


def test_a_class_that_is_not_imported_gives_its_fields(tmp_path, monkeypatch):
    store = stored([(Pair(1, 2), Cache(3, "old"))], tmp_path)
    monkeypatch.delitem(globals(), "Pair")
    monkeypatch.delitem(globals(), "Cache")
    pair, cache = store[0]["outputs"]
    assert (pair.left, pair.right, cache) == (1, 2, {"keys": 3})


@pytest.mark.parametrize(
    "dtype",
    [
        "bool",
        "int8",
        "uint16",
        "int64",
        "uint64",
        "int4",
        "uint2",
        "float8_e4m3fn",
        "float8_e5m2",
        "float4_e2m1fn",
        "bfloat16",
        "float16",
        "float32",
        "float64",
        "complex64",
        "complex128",
    ],
)
def test_every_bit_of_every_dtype(dtype, tmp_path):
    size = np.dtype(dtype).itemsize
    bits = np.random.default_rng(0).integers(2 if dtype == "bool" else 256, size=(4, 6 * size))
    x = bits.astype(np.uint8).view(dtype)
    arrays = [x, x.T, x[::-2, 1::2], np.broadcast_to(x[0], (2, 6)), x[0, 0, ...], x[:0]]
    store = stored([arrays], tmp_path)
    identical(store[0]["outputs"], arrays)
    identical(next(store.rows("outputs/1", 99)), x.T)


def test_python_numbers_and_foreign_byte_order(tmp_path):
    got = stored([(True, 2**40, 0.1, np.arange(3, dtype=">i4"))], tmp_path)[0]["outputs"]
    identical(got, (True, 2**40, 0.1, np.arange(3, dtype=np.int32)))


def local_node():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass
    class Local:
        x: int

    return Local(1)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: jax.random.key(0), "PRNG keys"),
        (lambda: "text", "it is 'text'"),
        (lambda: np.array(["text"]), "dtype <U4"),
        (lambda: np.zeros(2, jax.dtypes.float0), "dtype"),
        (lambda: np.zeros(2, "timedelta64[s]"), "dtype timedelta64"),
        (lambda: 2**70, "dtype object"),
        (lambda: np.ma.masked_all(2), "masked_array"),
        (lambda: Cache(1, print), "JSON cannot"),
        (local_node, "Local has no global name"),
    ],
)
def test_what_cannot_come_back_is_refused_before_anything_is_written(make, cause, tmp_path):
    for folder in (tmp_path, tmp_path / "new"):
        with refused("'outputs/x' cannot be stored exactly", cause):
            stored([{"x": make()}], folder)
        assert not list(tmp_path.iterdir())


def test_sharded_reaps_are_stored_whole(tmp_path):
    mesh = jax.make_mesh((2, 2), ("a", "b"))
    x = jax.device_put(normal(4, 6), NamedSharding(mesh, P("a", "b")))
    store = jh.collect(jax.jit(layers), [x], tmp_path)
    same(store[0]["h"], np.asarray(x) + np.arange(1, 4)[:, None, None])


def test_a_source_may_reuse_its_memory(tmp_path):
    def source():
        raw = np.zeros(2**18 + 16, np.float32)
        x = raw[-raw.ctypes.data % 64 // 4 :][: 2**18]  # Aligned, so that JAX need not copy it.
        for i in range(8):
            x[:] = i
            yield x

    f = lambda x: (jh.sow(jax.device_put(x), "h"), x)[1]  # noqa: E731
    for i, batch in enumerate(jh.collect(f, source(), tmp_path, outputs=True)):
        assert {*np.unique(batch["h"]), *np.unique(batch["outputs"])} == {i}


def test_the_next_batch_may_donate_what_was_stored(tmp_path):
    step, carry = jax.jit(lambda x: x + 1, donate_argnums=0), [jnp.zeros(2**18)]
    store = jh.collect(lambda _: carry.append(jh.sow(step(carry.pop()), "h")), range(8), tmp_path)
    assert [set(np.unique(batch["h"])) for batch in store] == [{i + 1} for i in range(8)]


def test_a_site_that_the_function_donates(tmp_path):
    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    f = lambda x: step(jh.sow(2 * x, "h"))  # noqa: E731
    for name, g in [("eager", f), ("jit", jax.jit(f))]:
        same(jh.collect(g, [jnp.ones(3)], tmp_path / name)[0], {"h": np.full(3, 2.0)})
    with refused("'outputs' cannot be stored", "donate or delete", "`jax.jit(f)`"):
        jh.collect(lambda x: (f(x), x.delete(), x)[2], [jnp.ones(3)], tmp_path / "s", outputs=True)


def branchy(x):
    return jax.vmap(layers)(x), count_to(3, lambda i: append(i, "loop"))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("f", [branchy, jax.jit(branchy)], ids=["eager", "jit"])
def test_batches_are_freed_without_the_garbage_collector(f, tmp_path):
    options = {"capacity": {"loop": 3}, "select": {"h": jh.at[:, 1]}, "reduce": jnp.negative}
    alive = []

    def source():
        for _ in range(12):
            alive.append(sum(x.shape[-1:] == (77,) for x in jax.live_arrays()))
            yield jnp.ones((2, 77))

    gc.disable()
    try:
        jh.collect(f, source(), tmp_path, outputs=True, **options)
    finally:
        gc.enable()
    assert max(alive) - alive[0] <= 6


def test_the_files_are_plain_safetensors_that_others_may_read(tmp_path):
    f = jh.nest(lambda x: jh.sow({"k": x}, "kv"), scope="block")
    jh.collect(f, [jnp.ones(2, jnp.bfloat16)], tmp_path)
    file, manifest = tmp_path / "batch-000000.safetensors", tmp_path / "manifest.json"
    identical(safetensors.numpy.load_file(file), {"block/kv/k": np.ones(2, jnp.bfloat16)})
    assert json.loads(manifest.read_text())["batches"] == 1
    assert file.stat().st_mode == manifest.stat().st_mode


def test_progress(tmp_path, capsys):
    jh.collect(layers, [1.0, 2.0], tmp_path)
    assert not capsys.readouterr().err
    jh.collect(layers, [1.0, 2.0, 3.0], tmp_path, resume=True, progress=True)
    assert "3/3" in capsys.readouterr().err


def fixture_function(n):
    """What made the fixtures: two processes collected 4 and 8, and then one collected 2."""
    x = jnp.arange(3.0 * n).reshape(n, 3)
    if jax.process_count() > 1:
        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
        x = jax.make_array_from_callback(
            x.shape, NamedSharding(mesh, P("d")), np.asarray(x).__getitem__
        )
    jh.nest(jax.jit(layers), scope="model")(x)
    jh.sow(jnp.arange(n) % 2 == 0, "../mask")
    count_to(n // 2, lambda i: append(i, "loop"))
    narrow = [np.array([1, 2], dtype) for dtype in ("bfloat16", "float8_e4m3fn", "int4")]
    return {(0, "k"): Pair(np.complex128(n + 1j), None), 1: (narrow, Cache(np.int8(n), "old"))}


FIXTURE_OPTIONS = {"outputs": True, "select": {"model/h": jh.at[1:]}}


@pytest.mark.sample(1)
@pytest.mark.parametrize(("version", "capacity", "finished"), [(1, 3, None), (2, 4, True)])
def test_each_format_version_opens_and_resumes(version, capacity, finished, tmp_path):
    """The fixtures are what users have on disk. They must never be made again."""

    def want(n):
        x = np.arange(3 * n, dtype=np.float32).reshape(n, 3)
        steps = np.arange(capacity, dtype=np.int32)
        ran = steps < n // 2
        narrow = [np.array([1, 2], dtype) for dtype in ("bfloat16", "float8_e4m3fn", "int4")]
        return {
            "model": {"h": np.stack([x + 2, x + 3])},
            "../mask": np.arange(n) % 2 == 0,
            "loop": jh.Buffer(
                (steps + 1) * ran, np.int32(n // 2), np.where(ran, steps, -1)[:, None]
            ),
            "outputs": {(0, "k"): Pair(n + 1j, None), 1: (narrow, Cache(np.int8(n), "old"))},
        }

    def check(store, sizes):
        for got, batch in zip(store, map(want, sizes), strict=True):
            identical([*got.pop("outputs").values(), got], [*batch.pop("outputs").values(), batch])
        rows = [want(n)["model"]["h"][:, ::2].reshape(-1, 3) for n in sizes]
        identical(next(store.rows("model/h", 99, where="../mask")), np.concatenate(rows))

    check(store := jh.load(HERE / f"store_v{version}"), [4, 8, 2])
    assert store.finished is finished
    copy = shutil.copytree(store.path, tmp_path / "copy")
    options = {**FIXTURE_OPTIONS, "capacity": {"loop": capacity}, "resume": True}
    with refused("batch 2" if version == 1 else "batch 2 of `batches` is not the data"):
        jh.collect(fixture_function, [4, 8, 4, 6], copy, **options)
    assert (copy / "manifest.json").read_text() == (store.path / "manifest.json").read_text()
    for sizes in ([4, 8, 2, 6], [4, 8, 2, 6, 2]):
        check(jh.collect(fixture_function, sizes, copy, **options), sizes)
        check(store := jh.load(copy), sizes)
        assert store.finished


# Rows.


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Rows that hold their own number, with every third as padding."""
    sizes = [*np.random.default_rng(0).integers(1, 20, 30), 0]
    ids = np.split(np.arange(10 * sum(sizes)).reshape(-1, 10), np.cumsum(sizes)[:-1])
    batches = [
        {"x": i[..., None] * np.ones(4), "flat": -i.reshape(-1, 1), "real": i % 3 > 0} for i in ids
    ]
    return sown(batches, tmp_path_factory.mktemp("numbered")), 10 * sum(sizes)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("where", [None, "real"])
@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize(("size", "buffer"), [(64, 2**25), (7, 20_000), (1000, 150_000), (50, 1)])
def test_each_row_comes_once_and_aligned(numbered, size, buffer, seed, where):
    store, count = numbered
    if buffer == 1:
        store, count = store[:2], sum(batch["real"].size for batch in store[:2])
    batches = list(store.rows(["x", "flat"], size, where=where, seed=seed, buffer_bytes=buffer))
    assert {batch["x"].shape for batch in batches[:-1]} == {(size, 4)}
    x, flat = (np.concatenate([batch[name] for batch in batches]) for name in ("x", "flat"))
    np.testing.assert_array_equal(x, -flat * np.ones(4))
    want = [i for i in range(count) if i % 3 or not where]
    assert sorted(x[:, 0]) == want
    assert (x[:, 0].tolist() == want) == (seed is None)


@pytest.mark.parametrize("buffer", [2**25, 30_000])
def test_every_batch_of_rows_samples_the_whole_store(numbered, buffer):
    store, count = numbered

    def order(seed):
        return np.concatenate(list(store.rows("x", 100, seed=seed, buffer_bytes=buffer)))[:, 0]

    first = order(0)
    for rows in first[: count // 100 * 100].reshape(-1, 100):
        assert np.histogram(rows, 4, (0, count))[0].min() >= 10
    assert abs(np.corrcoef(first, np.arange(count))[0, 1]) < 0.1
    assert (first == order(np.int64(0))).all()
    assert (first == order(jax.random.key(1))).mean() < 0.02


def test_a_mask_broadcasts_over_layers_and_positions(tmp_path):
    x, real = normal(2, 3, 4, 5), np.array([[True], [False], [True]])
    store = sown([{"x": x, "real": real, "none": False, "one": x[0, 0, 0]}], tmp_path)
    same(next(store.rows("x", 99, where="real")), x[:, ::2].reshape(-1, 5))
    assert not list(store.rows("x", 99, where="none"))
    same(next(store.rows(("one",), 99)), {"one": x[0, 0, :1]})


def test_rows_of_pytrees_and_of_the_filled_part_of_buffers(tmp_path):
    def f(limits):
        def sow(i):
            append(i % 2 == 1, "odd")
            return append({"i": i[None], "pair": jnp.stack([i, -i])})["i"][0]

        jax.vmap(lambda n: count_to(n, sow))(jnp.array(limits))

    store = jh.collect(f, [[2, 0], [3, 1]], tmp_path, capacity=3)
    i = np.array([[1], [2], [1], [2], [3], [1]])
    same(next(store.rows("h", 99)), {"i": i, "pair": i * [1, -1]})
    same(next(store[:1].rows("h/values/i", 99)), i[:2])
    same(next(store[:1].rows("h/values/i", 99, where="odd")), i[:1])


@pytest.mark.slow
def test_the_memory_of_rows_does_not_follow_the_store(tmp_path):
    store = sown([{"x": np.ones((2**15, 4), np.float32)}] * 16, tmp_path)

    def peak(store):
        tracemalloc.start()
        try:
            assert (
                sum(map(len, store.rows("x", 512, seed=0, buffer_bytes=2**20))) == len(store) << 15
            )
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(store) < min(1.2 * peak(store[:2]), 2**21)


def test_refused_rows(tmp_path):
    def batch(n):
        shapes = {"x": (2, 3, 4), "swapped": (3, 2, 4), "ids": (2, 3), "ragged": (n,), "loss": ()}
        return {**{name: np.ones(s) for name, s in shapes.items()}, "real": np.ones(2, bool)}

    store = sown([batch(2), batch(3)], tmp_path)
    for names, options, phrases in [
        ("y", {}, ["holds no 'y'", "closest names"]),
        ([], {}, ["at least one array"]),
        (["x", "ids"], {}, ["cannot be aligned", "'ids': [2, 3]", "`value[..., None]`"]),
        (["x", "swapped"], {}, ["cannot be aligned"]),
        ("ragged", {}, ["size 2 in batch 0, but 3 in batch 1"]),
        ("loss", {}, ["no last axis"]),
        ("x", {"where": "ids"}, ["boolean array", "float32"]),
        ("x", {"where": "real"}, ["shape [2]", "does not broadcast to [2, 3]"]),
        ("x", {"where": np.ones(2, bool)}, ["the name of a stored array"]),
        ("x", {"seed": 0.5}, ["`seed` must be"]),
        ("x", {"batch_size": 0}, ["`batch_size` must be a positive integer"]),
    ]:
        with refused(*phrases):
            store.rows(names, **{"batch_size": 4, **options})
