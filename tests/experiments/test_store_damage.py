"""Damage to a file or to the manifest is never read as data."""

import contextlib
import hashlib
import json
import os
import pathlib
import shutil
import struct
import zlib

import numpy as np
import pytest
import safetensors
import safetensors.numpy
from helpers import refused, same

import jaxharvest as jh
from jaxharvest._store import checksums, schema, tensors
from jaxharvest._store import collecting as collect

V1, FIRST = pathlib.Path(__file__).parent / "store_v1", "batch-000000.safetensors"


def stored(batches, path, **options):
    return jh.collect(lambda x: x, batches, path, outputs=True, missing="ignore", **options)


@contextlib.contextmanager
def flipped(path, offset, bit=6):
    def flip():
        with path.open("r+b") as file:
            (byte,) = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1 << bit]), offset)

    flip()
    yield
    flip()


def test_a_flipped_bit_in_any_byte_of_a_file(tmp_path):
    store = stored([{"x": np.ones(3, np.float32), "n": np.arange(3, dtype=np.int8)}], tmp_path)
    for offset in range((tmp_path / FIRST).stat().st_size):
        with flipped(tmp_path / FIRST, offset, offset % 8), refused("Batch 0", FIRST):
            store[0]
    same(store[0]["outputs"], {"x": [1, 1, 1], "n": [0, 1, 2]})


@pytest.mark.filterwarnings("ignore:The store .* is not finished")
def test_a_flipped_bit_in_any_byte_of_the_manifest(tmp_path):
    want = {"x": np.ones(3, np.float32), "y": np.zeros(3, np.float32)}
    stored([want] * 3, tmp_path)
    for offset in range((tmp_path / "manifest.json").stat().st_size):
        with flipped(tmp_path / "manifest.json", offset, 0), contextlib.suppress(jh.HarvestError):
            store = jh.load(tmp_path)
            assert len(store) == 3 or store.finished is False
            for batch in store:
                same(batch, {"outputs": want})


def test_the_checksums_are_what_the_format_says(tmp_path):
    stored([np.random.default_rng(0).normal(size=1100)], tmp_path)
    file = (tmp_path / FIRST).read_bytes()
    header, data = np.split(np.frombuffer(file[8:], "u1"), [int.from_bytes(file[:8], "little")])
    metadata = safetensors.safe_open(tmp_path / FIRST, "np").metadata()
    weights = struct.unpack("<1024Q", hashlib.shake_128(b"jaxharvest").digest(8192))
    pages = struct.iter_unpack("<1024I", data.tobytes().ljust(3 * 4096, b"\0"))
    sums = (sum(a * b for a, b in zip(page, weights, strict=True)) % 2**64 for page in pages)
    assert metadata["checksums"] == "".join(f"{total >> 32:08x}" for total in sums)
    rest = header.tobytes().partition(metadata["checksums"].encode())[2]
    assert metadata["crc"] == f"{zlib.crc32(rest):08x}"
    # So one flipped bit changes the upper half, whatever the lower half carries into it.
    assert all(0 < (w << bit) % 2**64 >> 32 < 2**32 - 1 for w in weights for bit in range(32))


@pytest.mark.parametrize("width", [1, 300, 3000])
def test_rows_verify_the_pages_that_they_read_and_no_others(width, tmp_path, monkeypatch):
    count = 60_000 // width
    x, real = np.arange(60_000, dtype=np.float32).reshape(count, -1), np.zeros(count, bool)
    real[[0, 1, count // 2, -1]] = True
    store = stored([{"x": x, "real": real, "other": np.zeros(60_000, np.int8)}], tmp_path)
    start = (tmp_path / FIRST).read_bytes().index(x.tobytes())
    rows = lambda **options: np.concatenate(list(store.rows("outputs/x", 99, **options)))  # noqa: E731
    for row in np.flatnonzero(real):
        for offset in (4 * width * row, 4 * width * (row + 1) - 1):
            for options in ({}, {"where": "outputs/real"}, {"seed": 0, "buffer_bytes": 10**5}):
                with (
                    flipped(tmp_path / FIRST, start + offset),
                    refused("does not match its checks"),
                ):
                    rows(**options)
    with flipped(tmp_path / FIRST, start + x.nbytes // 4):
        same(rows(where="outputs/real"), x[real])
    sizes = []
    monkeypatch.setattr(
        tensors, "checksums", lambda data: sizes.append(data.size) or checksums.checksums(data)
    )
    same(rows(), x)
    assert x.nbytes <= sum(sizes) <= x.nbytes + 2 * checksums.PAGE


def test_a_damaged_last_batch_is_not_taken_for_other_weights(tmp_path):
    jh.collect(lambda x: jh.sow(x, "h"), [1.0], tmp_path)
    last = (tmp_path / FIRST).stat().st_size - 1
    with flipped(tmp_path / FIRST, last), refused("Batch 0", "checksum", 'set "batches" to 0'):
        jh.collect(lambda x: jh.sow(x, "h"), [1.0, 2.0], tmp_path, resume=True)


def test_a_file_that_has_lost_its_checksums(tmp_path):
    store = stored([np.ones(2)], tmp_path)
    metadata = safetensors.safe_open(tmp_path / FIRST, "np").metadata()
    del metadata["crc"]
    safetensors.numpy.save_file({"outputs": np.zeros(2)}, tmp_path / FIRST, metadata)
    with refused("has lost its checksums"):
        store[0]


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"float32"', '"int32"'),
        ('"float32"', '"float16"'),
        ('"float32"', '"float33"'),
        ('"bfloat16"', '"float16"'),
        ('"ndim": 3', '"ndim": 2'),
        ('"ndim": 3', '"ndim": 4'),
        ('"tensor": "loop/steps"', '"tensor": "loop/values"'),
        ('"keys": ["h"]', '"keys": ["g"]'),
        ('"kind": "buffer"', '"kind": "buffet"'),
        ('"../mask"', '"../task"'),
        ('"batches": 3', '"batches": 4'),
        ('"id": "', '"id": "0'),
        (
            '["h"], "children": [{"kind": "array", "tensor": "model/h", "dtype": "float32", '
            '"ndim": 3}]',
            '[], "children": []',
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:The store .* is not finished")
def test_a_manifest_that_the_files_contradict(old, new, version, tmp_path):
    manifest = shutil.copytree(V1.with_name(f"store_v{version}"), tmp_path / "s") / "manifest.json"
    assert old in manifest.read_text()
    manifest.write_text(manifest.read_text().replace(old, new))
    with refused("damaged"):
        list(jh.load(manifest.parent))


def test_shards_of_version_1_that_overlap(tmp_path):
    path = shutil.copytree(V1, tmp_path / "copy") / FIRST
    old, new = (json.dumps(f'"start": [0, {i}, 0]')[1:-1].encode() for i in (1, 0))
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new))
    with refused("the shards of 'model/h' do not fit together"):
        jh.load(path.parent)[0]


def test_a_store_of_version_1_that_shows_a_kill(tmp_path):
    (shutil.copytree(V1, tmp_path / "copy") / ".partial").mkdir()
    with pytest.warns(UserWarning, match="not finished"):
        assert jh.load(tmp_path / "copy").finished is False


def as_version_1(folder, **changes):
    """Takes from a store what version 2 added."""
    for path in list(folder.glob("batch-*")):
        metadata = safetensors.safe_open(path, "np").metadata()
        metadata = {key: metadata[key] for key in ("store", "batch", "part", "parts")}
        safetensors.numpy.save_file(safetensors.numpy.load_file(path), folder / "x", metadata)
        (folder / "x").replace(path)
    manifest = json.loads((folder / "manifest.json").read_text()) | changes
    fields = {key: manifest[key] for key in ("format", "id", "batches", "sites", "tree")}
    (folder / "manifest.json").write_text(json.dumps({**fields, "version": 1}))


@pytest.mark.parametrize("verify", [True, "data"])
@pytest.mark.parametrize("counted", [0, 1, 5])
def test_uncounted_files_of_version_1_are_not_lost(counted, verify, tmp_path):
    def resume(batches):
        return stored(batches, tmp_path, resume=True, verify=verify)

    batches = [{"x": np.full(2, i)} for i in range(6)]
    stored(batches, tmp_path)
    as_version_1(tmp_path, batches=counted)
    (tmp_path / ".partial").mkdir()  # As after a kill, which proves nothing of these files.
    last = (tmp_path / "batch-000005.safetensors").read_bytes()
    if not counted:
        with refused("batch 0 is whole on the disk", "other sites"):
            resume([{**batch, "y": 1} for batch in batches])
    with refused("batch 5 is whole on the disk", "other values"):
        resume([*batches[:5], batches[0]])
    with refused("batch 5 is whole on the disk", "`batches` ended before it"):
        resume(batches[:5])
    assert (tmp_path / "batch-000005.safetensors").read_bytes() == last
    same(tuple(batch["outputs"] for batch in resume(batches)), tuple(batches))


def test_an_overflow_that_version_1_stored(tmp_path, monkeypatch):
    values, steps = np.array([[1], [2]]), np.array([[0], [1]], np.int32)
    with monkeypatch.context() as patch:
        patch.setattr(collect._Collection, "_check_capacity", lambda *_: None)
        stored([jh.Buffer(values, np.int32(4), steps)], tmp_path)
    as_version_1(tmp_path)
    with pytest.warns(UserWarning, match="had 4 rows in batch 0, of which its `capacity` kept 2"):
        same(next(jh.load(tmp_path).rows("outputs", 99)), values)


def test_a_header_that_safetensors_could_not_read(tmp_path, monkeypatch):
    monkeypatch.setattr(tensors, "_MAX_HEADER", 1000)
    with refused("needs a header of", "at most 1,000", "shorter names"):
        stored([{"x" * 1000: 1.0}] * 5, tmp_path / "new")
    assert not list(tmp_path.iterdir())
    with refused("needs a header of", "smaller batches"):
        stored([np.ones(1), np.ones(10**5)], tmp_path)
    with pytest.warns(UserWarning, match="not finished"):
        same(tuple(jh.load(tmp_path)), ({"outputs": [1]},))


@pytest.mark.slow
def test_the_limit_on_a_header_is_that_of_safetensors(tmp_path):
    stored([{"x" * (10**8 - 345): 1.0}], tmp_path / "fits")
    assert len(safetensors.numpy.load_file(tmp_path / "fits" / FIRST)) == 1
    with refused("at most 100,000,000"):
        stored([{"x" * 10**8: 1.0}], tmp_path / "over")


def test_rows_of_many_names_walk_the_schema_no_more_often(tmp_path, monkeypatch):
    names = [f"h{i}" for i in range(50)]
    store = stored([{name: np.full((2, 1), i) for i, name in enumerate(names)}], tmp_path)
    visits, nodes = [], schema.nodes
    monkeypatch.setattr(schema, "nodes", lambda *args: visits.append(1) or nodes(*args))
    rows = next(store.rows([f"outputs/{name}" for name in names], 9))
    same(rows, {f"outputs/{name}": [[i], [i]] for i, name in enumerate(names)})
    assert len(visits) < 4 * len(names)
