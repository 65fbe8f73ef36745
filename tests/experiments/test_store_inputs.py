"""`collect` with indices from the end, padding, lazy results and mistyped paths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, loop, refused, same

import jaxharvest as jh

BATCHES = [np.full(2, i, np.float32) for i in (1, 0, 2)]


def unrolled(x):
    for _ in range(3):
        x = append(x + 1)


def scanned(x):
    loop(lambda x: append(x + 1), x, 3)


@pytest.mark.parametrize("f", [unrolled, scanned, jax.jit(unrolled)])
def test_selecting_the_last_execution(f, tmp_path):
    jh.collect(f, BATCHES[:2], tmp_path, select=jh.at[-1])
    store = jh.collect(f, BATCHES, tmp_path, select=jh.at[-1], resume=True)
    same(np.stack([batch["h"] for batch in store]), [x + 3 for x in BATCHES])
    with refused("jh.at[-1]", "jh.at[-2]"):
        jh.collect(f, BATCHES, tmp_path, select=jh.at[-2], resume=True)


@pytest.mark.parametrize(
    ("fill", "dtype"),
    [
        (0, np.float32),
        (np.nan, jnp.bfloat16),
        (-np.inf, np.float16),
        (np.nan, jnp.float8_e4m3fn),
        (np.nan, np.complex64),
        (0, jnp.int4),
    ],
)
def test_other_weights_that_padding_hides_in_one_site(fill, dtype, tmp_path):
    def model(gain):
        def f(x):
            jh.sow(x + 1, "position")
            jh.sow(np.where(x == 0, fill, gain * x).astype(dtype), "h")

        return f

    jh.collect(model(2), BATCHES[:2], tmp_path)
    with refused("batch 0 was computed again", "'h' has other values"):
        jh.collect(model(3), BATCHES, tmp_path, resume=True)
    assert len(jh.collect(model(2), BATCHES, tmp_path, resume=True)) == 3


def test_a_site_that_is_always_zero_costs_no_call(tmp_path):
    calls = []

    def f(x):
        calls.append(x[0])
        jh.sow({"x": x, "zero": 0 * x}, "h")

    jh.collect(f, BATCHES, tmp_path)
    jh.collect(f, BATCHES, tmp_path, resume=True)
    assert calls == [1, 0, 2, 2]


def test_a_generator_may_only_be_passed_through(tmp_path):
    batch = {"x": 1.0, "texts": (text for text in "ab")}
    store = jh.collect(lambda b: {**b, "x": jh.sow(b["x"], "h")}, [batch], tmp_path / "a")
    assert store[0] == {"h": 1.0}
    with refused("lazy `generator`"):
        jh.collect(lambda x: (jh.sow(x, name) for name in "ab"), BATCHES, tmp_path / "b")


def test_a_home_folder_that_does_not_exist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with refused("'~activations/run'", "`~/`"):
        jh.collect(unrolled, BATCHES, "~activations/run")
    assert not list(tmp_path.iterdir())


def test_timestamps_that_a_jit_closes_over_are_not_stored_rounded(tmp_path):
    jitted = jax.jit(lambda x: (x, jh.sow(np.array([1.7e9 + 1, 1.7e9 + 2]), "t")))
    for i, f in enumerate([jitted, lambda x: jitted(x), lambda x: [jitted(x)]]):
        with refused("'t'", "loses too much in JAX's 32 bits"):
            jh.collect(f, [1.0], tmp_path / str(i))


def test_timestamps_are_not_stored_rounded(tmp_path):
    f = lambda t: jh.sow(t, "t")  # noqa: E731
    times = np.array([1.7e9 + 1, 1.7e9 + 2])
    with refused("'t'", "loses too much in JAX's 32 bits"):
        jh.collect(f, [times - 1.7e9, times], tmp_path)
    with refused("'t'", "loses too much in JAX's 32 bits"):
        jh.accumulate(f, [times], {"last": jh.stats.maximum("t", axes=0)})
    with pytest.warns(UserWarning, match="finish"):
        same([batch["t"] for batch in jh.load(tmp_path)], [np.float32([1, 2])])
