"""Each statistic, against NumPy in float64 on all the batches at once."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same

import jaxharvest as jh
from jaxharvest import stats


def marked(batch):
    x, mask = batch if isinstance(batch, tuple) else (batch, True)
    jh.sow(x, "h"), jh.sow(mask, "real")


def run(statistic, batches):
    return jh.accumulate(marked, batches, {"it": statistic})["it"]


def pooled(batches, axes):
    """Values, whether they count, and positions, each with the pooled elements on one last axis."""
    parts = []
    for number, (x, mask) in enumerate(batches):
        ends = range(-len(axes), 0)
        arrays = [x.astype(float), mask, number, *(np.indices(x.shape)[axis] for axis in axes)]
        moved = (np.moveaxis(np.broadcast_to(a, x.shape), axes, ends) for a in arrays)
        count = np.prod([x.shape[axis] for axis in axes], dtype=int)
        parts.append([a.reshape(*a.shape[: a.ndim - len(axes)], count) for a in moved])
    x, mask, *positions = (np.concatenate(column, -1) for column in zip(*parts, strict=True))
    return x, mask, np.stack(positions, -1)


def best(x, mask, positions, k):
    order = np.lexsort([np.where(np.isnan(x), 0, -x), ~np.isnan(x), ~mask])[..., :k]
    values, found = (np.take_along_axis(a, order, -1) for a in (x, mask))
    positions = np.take_along_axis(positions, order[..., None], -2)
    return np.where(found, values, np.nan), np.where(found[..., None], positions, -1)


def drawn(seed):
    """Batches that differ in size, with ties, and with NaN or infinity in their padding."""
    random = np.random.default_rng(seed)
    shape = random.integers(1, 5, random.integers(1, 5))
    axes = tuple(map(int, random.permutation(len(shape))[: random.integers(len(shape) + 1)]))
    dtype = [np.float32, jnp.bfloat16, np.float16][seed % 3]
    varies, batches = random.random(len(shape)) < 0.7, []
    for _ in range(4):
        shape[list(axes)] = random.choice([1, 5, 7], len(axes))
        mask = random.random(np.where(varies, shape, 1)) < 0.8
        x = np.round(random.normal(size=shape) * 8) / 4
        batches.append((np.where(mask, x, random.choice([np.nan, np.inf])).astype(dtype), mask))
    return batches, axes


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("seed", range(16))
def test_generated_batches(seed):
    batches, axes = drawn(seed)
    given = dict(axes=[a - seed % 2 * batches[0][0].ndim for a in axes], where="real")
    edges = [-3, -0.25, 0, 0.1, 2.5]
    names = ("sum", "mean", "variance", "minimum", "maximum")
    wanted = {name: getattr(stats, name)("h", **given) for name in names}
    wanted |= {"counts": stats.histogram("h", edges, **given), "best": stats.top_k("h", 3, **given)}
    found = jh.accumulate(marked, batches, wanted)

    x, mask, positions = pooled(batches, axes)
    real = np.where(mask, x, np.nan)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        oracles = [f(real, -1) for f in (np.nansum, np.nanmean, np.nanvar, np.nanmin, np.nanmax)]
    expected = dict(zip(names, oracles, strict=True), best=best(x, mask, positions, 3))
    expected["counts"] = np.apply_along_axis(lambda row: np.histogram(row, edges)[0], -1, real)
    same(found, expected, 2e-6)
    assert found["mean"].dtype == np.float32
    assert found["best"][0].dtype == found["minimum"].dtype == batches[0][0].dtype


@pytest.mark.sample(2)
@pytest.mark.parametrize("k", [1, 20, 65, 400])
@pytest.mark.parametrize("rising", [False, True])
def test_top_k_with_many_ties_and_every_kind_of_float(k, rising):
    random = np.random.default_rng(k)
    x = random.integers(-30, 5, (4, 2, 131, 3)).astype(np.float32)
    x += rising * 40 * np.arange(4, dtype=np.float32).reshape(4, 1, 1, 1)
    x[1, 0, 7], x[2, 0, 5, 0], x[3, 0, 9, 0], x[:, 1, :, 2] = np.inf, -np.nan, np.nan, -np.inf
    batches = [(batch, random.random((131, 1)) < 0.7) for batch in x]
    found = run(stats.top_k("h", k, axes=1, where="real"), batches)
    jax.tree.map(np.testing.assert_array_equal, found, best(*pooled(batches, (1,)), k))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("shape", "mask"),
    [
        ((3, 21, 300), (1, 21, 1)),
        ((300, 21, 1), (300, 21, 1)),
        ((7, 21, 100), (7, 1, 100)),
        ((1, 21, 512), (1, 21, 512)),
    ],
)
def test_top_k_of_more_lists_than_fit_in_a_tile(shape, mask):
    random = np.random.default_rng(0)
    x = random.integers(-20, 20, (3, *shape)).astype(np.float32)
    batches = [(batch, random.random(mask) < 0.8) for batch in x]
    found = run(stats.top_k("h", 4, axes=1, where="real"), batches)
    expected = best(*pooled(batches, (1,)), 4)
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.sample(1)
@pytest.mark.parametrize("axes", [(0,), (1, 0), ()])
@pytest.mark.parametrize("ddof", [0, 1])
def test_covariance(axes, ddof):
    random = np.random.default_rng(0)
    x = random.normal(size=(6, 7, 2, 3)) @ random.normal(size=(3, 3)) + 1000
    masks = random.random((6, 7, 1, 1)) < 0.9
    batches = [(np.where(m, b, np.nan).astype("f4"), m) for b, m in zip(x, masks, strict=True)]
    x, mask, _ = pooled(batches, axes)
    expected = np.vectorize(
        lambda x, mask: np.cov(x[:, mask[0]], ddof=ddof), signature="(d,n),(d,n)->(d,d)"
    )
    found = run(stats.covariance("h", axes=axes, where="real", ddof=ddof), batches)
    same(found, expected(x, mask), 1e-5)
    np.testing.assert_array_equal(found, found.mT)


@pytest.mark.sample(1)
@pytest.mark.parametrize(("count", "size"), [(1000, 1), (20, 5000), (1, 10**6)])
@pytest.mark.parametrize("centre", [1e3, 1e6])
def test_a_variance_far_from_zero(centre, count, size):
    x = np.random.default_rng(0).normal(centre, 1, (count, size, 2)).astype(np.float32)
    same(run(stats.variance("h", axes=0), x), x.astype(float).var((0, 1)), 1e-5)


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("count", [1, 500])
def test_a_mean_of_ten_million_bfloat16_rows(count):
    x = (1 + np.random.default_rng(0).random((count, 10**7 // count, 2), "f4")).astype(jnp.bfloat16)
    same(run(stats.mean("h", axes=0), x), x.astype("f4").mean((0, 1), float), 2e-6)


def test_small_batches_still_count_after_a_large_one():
    assert run(stats.sum("h", axes=()), [2.0**25, *[1.0] * 100]) == 2**25 + 100


def test_integers_are_summed_exactly():
    x = np.array([[2**31 - 1, -(2**31), 3]] * 5, np.int32)
    wanted = {"sum": stats.sum("h", axes=0), "mean": stats.mean("h", axes=0)}
    found = jh.accumulate(marked, [x, x], wanted)
    assert found["sum"].tolist() == [10 * n for n in x[0].tolist()]
    same(found["mean"], x[0])


@pytest.mark.sample(1)
@pytest.mark.parametrize("dtype", ["?", "i1", "u1", "i4", "u4", "i8", "u8", "f8"])
def test_other_dtypes(dtype):
    limits = np.iinfo(dtype) if dtype[0] in "iu" else np.finfo(dtype) if dtype[0] == "f" else None
    low, high = (limits.min, limits.max) if limits else (0, 1)
    x = np.array([high, low, 1, high, 0], dtype)
    edges = [-np.inf, -0.5, 0.5, 1.0, 1e30]
    wanted = {"least": stats.minimum("h", axes=0), "most": stats.maximum("h", axes=None)}
    wanted |= {"best": stats.top_k("h", 5, axes=0), "counts": stats.histogram("h", edges, axes=0)}
    with jax.enable_x64(dtype[-1] == "8"):
        found = jax.device_get(jh.accumulate(marked, [x], wanted))
    assert (found["least"], found["most"], found["least"].dtype) == (low, high, dtype)
    assert found["best"][0].tolist() == sorted(x.tolist(), reverse=True)
    assert found["counts"].tolist() == np.histogram(x.astype(float), edges)[0].tolist()


def test_edges_are_not_rounded():
    edges = np.linspace(-1, 1, 101)
    x = edges.astype(np.float32)
    expected = np.histogram(x.astype(float), edges)[0]
    assert len(set(expected)) > 1
    same(run(stats.histogram("h", edges, axes=0), [x]), expected)


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", ["sum", "mean", "variance", "minimum", "maximum"])
def test_a_nan_stays_where_it_counts(name):
    batches = np.array([[[1, 2]], [[-np.nan, 4]], [[3, 9]]], np.float32)
    expected = getattr(np, name.removesuffix("imum").removesuffix("iance"))(batches, (0, 1))
    same(run(getattr(stats, name)("h", axes=0), batches), expected)


def test_an_infinite_sum_stays_infinite():
    assert run(stats.mean("h", axes=()), [1.0, np.inf, 1.0]) == np.inf


def test_what_has_no_nan_to_show_is_refused():
    with refused("'it' of 'h', in batch 1", "NaN", "`where`"):
        run(stats.histogram("h", [0, 1], axes=()), [0.5, np.nan])
    batch = np.ones((2, 2), int), np.array([True, False])
    with refused("no element counts", "int32 has no NaN"):
        run(stats.minimum("h", axes=0, where="real"), [batch])
    with refused("fewer than `k`", "int32 has no NaN"):
        run(stats.top_k("h", 3, axes=0), [batch])


@pytest.mark.parametrize(("dtype", "mean"), [("i4", 2**25), ("i4", -(2**30)), ("u4", 2**31 + 4094)])
def test_the_variance_of_large_integers(dtype, mean):
    batches = (np.arange(16).reshape(2, 4, 2) % 7 + mean).astype(dtype)
    wanted = {"v": jh.stats.variance("x", axes=0), "c": jh.stats.covariance("x", axes=0)}
    found = jh.accumulate(lambda x: jh.sow(x, "x"), batches, wanted)
    expected = np.cov(batches.reshape(8, 2).T, ddof=0)
    np.testing.assert_allclose(found["c"], expected, atol=1e-3)
    np.testing.assert_allclose(found["v"], expected.diagonal(), atol=1e-3)


def sow_with_mask(x):
    jh.sow(x, "x"), jh.sow(np.array([[True], [True], [False]]), "m")


def test_the_mask_of_a_users_statistic_has_the_shape_of_the_site():
    class Count(jh.stats.Statistic):
        def start(self, shape, dtype):
            return jnp.zeros(shape, int)

        def update(self, state, x, axes, where):
            return state + where.sum(axes)

    wanted = {where: Count("x", axes=(0, 1), where=where) for where in (None, "m")}
    found = jh.accumulate(sow_with_mask, [np.ones((4, 3, 2))], wanted)
    assert (found[None].tolist(), found["m"].tolist()) == ([12, 12], [8, 8])


def test_an_option_for_all_sites_is_refused_beside_a_mask():
    dead, batches = {"dead": jh.stats.mean("x", axes=0, where="m")}, [np.arange(3.0)[:, None]]
    for name, option in ("reduce", jnp.logical_not), ("select", jh.at[::-1]):
        with pytest.raises(jh.HarvestError, match=f"the mask 'm' too.*`{name}={{'x': ...}}`"):
            jh.accumulate(sow_with_mask, batches, dead, **{name: option})
    assert jh.accumulate(sow_with_mask, batches, dead, reduce={"x": jnp.logical_not})["dead"] == 0.5
