"""A resumed store is the one that an unbroken run would have made, and no good batch is lost."""

import collections
import dataclasses
import functools
import json
import pathlib
import threading
import types
import weakref

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import count_to, normal, refused, same

import jaxharvest as jh

BATCHES = [np.full((2, 3), i + 1, np.float32) for i in range(10)]


def scaled(gain):
    return lambda x: jh.sow(gain * x, "h")


f = scaled(1.0)


def constant(_):
    jh.sow(1.0, "h")


def contents(folder):
    return {p: p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != ".lock"}


def test_a_half_used_iterator(tmp_path):
    def interrupted(x):
        if x[0, 0] == 4:
            raise KeyboardInterrupt
        return f(x)

    batches = iter(BATCHES)
    with pytest.raises(KeyboardInterrupt):
        jh.collect(interrupted, batches, tmp_path)
    before = contents(tmp_path)
    with refused("batch 0 of `batches` is not the data", "make a new one", "test_store_resume.py"):
        jh.collect(f, batches, tmp_path, resume=True)
    assert contents(tmp_path) == before
    with pytest.warns(UserWarning, match="not finished.*3 whole batches") as caught:
        store = jh.load(tmp_path)
    assert caught[0].filename == __file__
    assert (store.finished, store[:1].finished, "unfinished" in repr(store)) == (False, False, True)
    store = jh.collect(f, iter(BATCHES), tmp_path, resume=True)
    same(tuple(store), tuple({"h": x} for x in BATCHES))
    assert store.finished is jh.load(tmp_path).finished is True


@dataclasses.dataclass
class Example:
    text: str
    ids: np.ndarray


class Tensor:
    def __init__(self, n):
        self.n, self.lock = n, threading.Lock()

    def __array__(self, dtype=None, copy=None):
        return np.arange(self.n, self.n + 3)


def cyclic(n):
    batch = {"n": n}
    batch["self"] = batch
    return batch


def one_changed(n):
    x = np.ones(5000)
    x[[n, 4000 + n]] = -1
    return x


@pytest.mark.sample(10)
@pytest.mark.parametrize(
    "make",
    [
        int,
        str,
        lambda n: 2**70 + n,
        lambda n: b"x" * n,
        lambda n: pathlib.Path(f"{n}.npy"),
        lambda n: [[1, 2], [n, 4]],
        lambda n: np.roll(np.arange(4096), 1024 * n),
        lambda n: np.zeros((n + 1, 6 // (n + 1))),
        lambda n: np.zeros(2, ["int32", "float32", "uint32"][n]),
        lambda n: np.array([str(n), None]),
        lambda n: np.array(["a", "b", "c"])[n : n + 1],
        lambda n: np.ma.array([1, 2, 3], mask=np.arange(3) == n),
        lambda n: jnp.full(2, n, jnp.bfloat16),
        lambda n: {"key": jax.random.key(n)},
        lambda n: collections.UserDict({str(n): 1}),
        lambda n: {"a", "b", n},
        lambda n: Example("text", np.array([n])),
        lambda n: range(n, 5),
        lambda n: slice(n, 5),
        np.random.default_rng,
        Tensor,
        cyclic,
        one_changed,
    ],
)
def test_other_data_in_any_batch_of_any_kind(make, tmp_path):
    jh.collect(constant, map(make, [0, 1, 2]), tmp_path)
    with refused("batch 1 of `batches` is not the data"):
        jh.collect(constant, map(make, [0, 2, 2, 0]), tmp_path, resume=True)
    assert len(jh.collect(constant, map(make, [0, 1, 2, 0]), tmp_path, resume=True)) == 4


def test_the_same_data_in_another_form(tmp_path):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    jh.collect(constant, [{"x": x, "n": 1}], tmp_path)
    for form in (jnp.array(x), np.asfortranarray(x), x.astype(">f4")):
        assert jh.collect(constant, [{"n": np.int32(1), "x": form}], tmp_path, resume=True).finished


def test_batches_that_have_no_fingerprint_are_all_computed_again(tmp_path):
    def run(numbers, **options):
        batches = [lambda n=n: n for n in numbers]
        return jh.collect(lambda get: jh.sow(get(), "h"), batches, tmp_path, resume=True, **options)

    run([1, 2, 3])
    with refused("batch 1 was computed again", "such as 5 for 2"):
        run([1, 5, 3])
    with refused("batch 0 has no fingerprint", "`verify=False`"):
        run([1, 2, 3], verify="data")
    assert len(run([1, 2, 3, 4])) == 4


def test_a_batch_that_is_donated_or_whose_memory_is_reused(tmp_path):
    def source(count):
        x = np.zeros(3, np.float32)
        for i in range(count):
            x[:] = i
            yield x, jnp.full(3, i, float)

    step = jax.jit(lambda x, y: jh.sow(x + y, "h"), donate_argnums=1)
    for count in (2, 4):
        store = jh.collect(lambda batch: step(*batch), source(count), tmp_path, resume=True)
    same(tuple(store), tuple({"h": np.full(3, 2 * i)} for i in range(4)))


@pytest.mark.parametrize("more", [0, 1])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f, scaled(2.0)),
        (f, scaled(1.0001)),
        (f, scaled(np.nan)),
        (scaled(1e-20), scaled(2e-20)),
        (lambda x: f(x.astype(jnp.bfloat16)), lambda x: scaled(1.01)(x.astype(jnp.bfloat16))),
        (lambda x: f(np.array([-1e9, -1e9, 1])), lambda x: f(np.array([-1e9, -1e9, 2]))),
        (lambda x: jh.sow(x > 0, "h"), lambda x: jh.sow(x < 0, "h")),
    ],
)
def test_other_weights(before, after, more, tmp_path):
    jh.collect(before, BATCHES[:2], tmp_path)
    files = contents(tmp_path)
    with refused("batch 1 was computed again", "'h' has other values", '`verify="data"`'):
        jh.collect(after, BATCHES[: 2 + more], tmp_path, resume=True)
    assert contents(tmp_path) == files


def test_other_weights_that_the_last_batches_do_not_show(tmp_path):
    batches = [BATCHES[0], 0 * BATCHES[0], BATCHES[0][:0]]
    jh.collect(f, batches, tmp_path)
    with refused("batch 0 was computed again"):
        jh.collect(scaled(2.0), batches, tmp_path, resume=True)
    with refused("batch 0 was computed again"):
        jh.collect(f, batches, tmp_path, resume=True, reduce=jnp.negative)


def test_rounding_and_nans_are_no_change(tmp_path):
    x, w = normal(8, 64), normal(64, 8, seed=1).at[0, 0].set(jnp.nan)
    assert not np.array_equal(x @ w, x[:, ::-1] @ w[::-1], equal_nan=True)
    jh.collect(lambda x: f(x @ w), [x], tmp_path)
    assert len(jh.collect(lambda x: f(x[:, ::-1] @ w[::-1]), [x, x], tmp_path, resume=True)) == 2


def test_a_random_function(tmp_path):
    rng = np.random.default_rng(0)
    noisy = lambda x: f(x + rng.normal())  # noqa: E731
    jh.collect(noisy, BATCHES[:2], tmp_path)
    with refused("If the function is random", '`verify="data"`'):
        jh.collect(noisy, BATCHES[:3], tmp_path, resume=True)
    assert len(jh.collect(noisy, BATCHES[:3], tmp_path, resume=True, verify="data")) == 3
    with refused("is not the data", "`verify=False`"):
        jh.collect(noisy, BATCHES[1:5], tmp_path, resume=True, verify="data")
    assert len(jh.collect(noisy, BATCHES[1:5], tmp_path, resume=True, verify=False)) == 4
    with refused("The sites have changed"):
        jh.collect(constant, BATCHES, tmp_path, resume=True, verify=False)
    with refused("`verify` must be True, False or 'data'"):
        jh.collect(noisy, BATCHES, tmp_path, resume=True, verify="all")


@pytest.mark.parametrize("count", [0, 1])
def test_an_older_manifest_costs_no_batch(count, tmp_path):
    jh.collect(f, BATCHES[:count], tmp_path)
    older = (manifest := tmp_path / "manifest.json").read_text()
    jh.collect(f, BATCHES, tmp_path, resume=True)
    manifest.write_text(older)
    (tmp_path / ".partial").mkdir()
    (tmp_path / ".partial" / "batch-000010.safetensors").write_text("cut short")
    before = contents(tmp_path)
    del before[manifest]
    with pytest.warns(UserWarning, match="manifest is out of date"):
        assert not jh.load(tmp_path).finished
    for g, batches, resume, phrase in [
        (f, BATCHES, False, "already exists, with 10 batches"),
        (scaled(2.0), BATCHES, True, "other values"),
        (constant, BATCHES, True, "sites"),
        (f, BATCHES[::-1], True, "data"),
        (f, iter([]), True, "ended" if count else "would be lost"),
        (f, [*BATCHES[:2], *BATCHES], True, "batch 2 is whole on the disk"),
        (f, BATCHES[:4], True, "would be lost: `batches` ended before it"),
    ]:
        with refused(phrase):
            jh.collect(g, batches, tmp_path, resume=resume)
        assert before.items() <= contents(tmp_path).items()
    store = jh.collect(f, BATCHES, tmp_path, resume=True)
    same(tuple(store), tuple({"h": x} for x in BATCHES))
    assert len(contents(tmp_path)) == 11


@pytest.mark.parametrize("was_killed", [False, True])
def test_a_last_batch_that_the_manifest_does_not_count(was_killed, tmp_path):
    with pytest.raises(ZeroDivisionError):
        jh.collect(f, (BATCHES[0] * (1 / n) for n in (1, 0)), tmp_path)
    older = (manifest := tmp_path / "manifest.json").read_text()
    jh.collect(f, BATCHES[:2], tmp_path, resume=True)
    manifest.write_text(older)
    for batches, cause in (BATCHES[::2], "other data"), (BATCHES[:1], "ended before it"):
        if was_killed:
            (tmp_path / ".partial").mkdir()
        with refused("batch 1 is whole on the disk", cause):
            jh.collect(f, batches, tmp_path, resume=True)
    same(tuple(jh.collect(f, BATCHES, tmp_path, resume=True)), tuple({"h": x} for x in BATCHES))


def test_batches_that_are_dropped_by_hand_may_be_replaced(tmp_path):
    jh.collect(f, BATCHES[:5], tmp_path)
    manifest = tmp_path / "manifest.json"
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "batches": 1}))
    jh.collect(f, [BATCHES[0], BATCHES[9]], tmp_path, resume=True)
    same(tuple(jh.load(tmp_path)), ({"h": BATCHES[0]}, {"h": BATCHES[9]}))
    assert len(contents(tmp_path)) == 3


def test_an_exhausted_iterator(tmp_path):
    class Loader:
        used = iter([])

        def __iter__(self):
            return self.used

    for batches in (Loader.used, Loader()):
        for resume in (False, True):
            with refused("gave no batch", "used up", "test_store_resume.py"):
                jh.collect(f, batches, tmp_path / "new", resume=resume)
    assert not list(tmp_path.iterdir())
    assert (len(store := jh.collect(f, [], tmp_path)), store.finished) == (0, True)


def test_a_capacity_that_overflows_and_its_cure(tmp_path):
    def lanes(limits):
        return jax.vmap(count_to)(jnp.array(limits))

    batches = [[1, 2], [1, 3]]
    with refused("'h' has 3 rows in batch 1", "`capacity` keeps 2", "Raise `capacity`"):
        jh.collect(lanes, batches, tmp_path, capacity=2)
    store = jh.collect(lanes, batches, tmp_path, capacity=3, resume=True)
    same(tuple(batch["h"].values for batch in store), ([[1, 0], [1, 2]], [[1, 0, 0], [1, 2, 3]]))


@pytest.mark.parametrize("url", ["gs://bucket/x", "s3://bucket", "simplecache::s3://bucket/x"])
def test_a_url_in_a_path(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (url, pathlib.Path(url), str(pathlib.Path(url)), pathlib.Path(url).absolute()):
        for call in (jh.load, lambda path: jh.collect(f, BATCHES, path)):
            with refused("local folder", "Mount it"):
                call(path)
    assert not list(tmp_path.iterdir())
    (local := tmp_path / url).mkdir(parents=True)
    assert len(jh.collect(f, BATCHES[:1], local)) == len(jh.load(local)) == 1


class Embedding:
    def __init__(self, table):
        self.table = table

    def __call__(self, i):
        return jh.sow(self.table[i], "h")


@dataclasses.dataclass(slots=True)
class Slots:
    table: object


def through(wrap, get):
    def holding(table):
        holder = wrap(table)
        return lambda i: Embedding(get(holder))(i)

    return holding


def as_module(table):
    module = types.ModuleType("settings")
    module.table = table
    return module


def bound(table):
    layer = nn.Embed(4, 1).bind({"params": {"embedding": table[:, None]}})
    return lambda i: jh.sow(layer(jnp.asarray(i))[0], "h")


HOLDERS = {
    "slots": through(Slots, lambda holder: holder.table),
    "class": through(lambda table: type("Model", (), {"table": table})(), lambda x: x.table),
    "module": through(as_module, lambda module: module.table),
    "mapping": through(lambda table: collections.UserDict(w=table), lambda x: x["w"]),
    "ref": through(jax.new_ref, lambda ref: ref[...]),
    "linen": bound,
    "closure": lambda table: lambda i: Embedding(table)(i),
    "object": Embedding,
    "numpy": lambda table: Embedding(np.array(table)),
    "jit": lambda table: jax.jit(lambda i: Embedding(table)(i)),
    "partial": lambda table: functools.partial(
        jax.jit(lambda weights, i: Embedding(weights["table"])(i)), {"table": table}
    ),
}


@pytest.mark.parametrize("holding", HOLDERS.values(), ids=HOLDERS)
def test_a_row_of_the_weights_that_only_an_early_batch_uses(holding, tmp_path):
    table = jnp.array([1.0, 2.0, 3.0, 4.0])
    jh.collect(holding(table), [0, 1], tmp_path)
    with refused("batch 0 was computed again", "such as 9.0 for 1.0"):
        jh.collect(holding(table.at[0].set(9)), [0, 1, 2], tmp_path, resume=True)
    # No stored batch has used this row, so the store is what the new table gives.
    store = jh.collect(holding(table.at[2].set(9)), [0, 1, 2], tmp_path, resume=True)
    assert [batch["h"] for batch in store] == [1, 2, 9]
    with refused("batch 2 was computed again"):
        jh.collect(holding(table), [0, 1, 2, 3], tmp_path, resume=True)


def test_weights_that_have_changed_places(tmp_path):
    a, b = jnp.array([1.0, 2.0]), jnp.array([3.0, 2.0])
    holding = through(dict, lambda weights: weights["u"])
    jh.collect(holding({"u": a, "v": b}), [0, 1], tmp_path)
    with refused("batch 0 was computed again"):
        jh.collect(holding({"v": a, "u": b}), [0, 1], tmp_path, resume=True)


def test_a_function_may_hold_objects_that_cannot_be_looked_into(tmp_path):
    deleted = jnp.ones(2) + 1
    deleted.delete()
    jax.freeze(frozen := jax.new_ref(jnp.ones(2)))
    held = [jnp.ones(2), weakref.proxy(Embedding(None)), deleted, frozen, jax.random.key(0)]
    assert len(jh.collect(lambda i: Embedding(held[0])(i), [0, 1], tmp_path)) == 2


def test_with_equal_weights_only_the_last_batch_is_computed_again(tmp_path):
    calls = []

    def logged(table):
        return lambda i: calls.append(i) or Embedding(table)(i)

    jh.collect(logged(jnp.arange(1.0, 5)), range(3), tmp_path)
    jh.collect(logged(np.arange(1, 5, dtype=np.float32)), range(4), tmp_path, resume=True)
    assert calls == [0, 1, 2, 2, 3]
