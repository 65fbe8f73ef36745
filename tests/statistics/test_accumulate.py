"""`accumulate`: its sites, batches, devices and refusals."""

import functools
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, compilations, count_to, loop, normal, refused, same, two_processes
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh
from jaxharvest import stats

BATCHES = [normal(4, 3, seed=seed) for seed in range(3)]
ALL = np.concatenate(BATCHES)
MEAN = {"mean": stats.mean("h", axes=0)}


def sown(x):
    return jh.sow(x, "h")


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: lambda x: jax.jit(f)(x)])
def test_layers_and_options(wrap):
    def model(x):
        count_to(x.sum().astype(int), functools.partial(append, name="cannot be reaped"))
        return loop(lambda h: append(2 * h), x, 3)

    means = np.outer([2, 4, 8], ALL.mean(0))
    same(jh.accumulate(wrap(model), BATCHES, {1: stats.mean("h", axes=1)}), {1: means})
    found = jh.accumulate(wrap(model), iter(BATCHES), MEAN, select=jh.at[1], reduce=jnp.abs)
    same(found, {"mean": 4 * abs(ALL).mean(0)})


def test_pytrees_scopes_patterns_and_views():
    def model(x):
        jh.nest(lambda: jh.sow({"k": x, "v": (2 * x,)}, "cache"), scope="block")()
        with jax.named_scope("mlp"):
            return 3 * x

    tapped = jh.tap(model, {"flat": jh.view("mlp", jnp.ravel)})
    wanted = {name: stats.maximum(name, axes=0) for name in ("block/cache", "block", "*/c*")}
    found = jh.accumulate(tapped, BATCHES, wanted | {"flat": stats.maximum("flat", axes=None)})
    cache = {"k": ALL.max(0), "v": (2 * ALL.max(0),)}
    several = {"block/cache": cache}
    same(found, {**several, "block": several, "*/c*": several, "flat": 3 * ALL.max()})


def test_only_the_filled_rows_of_a_buffer_count():
    counting = jax.jit(jax.vmap(count_to))
    batches, wanted = [np.array([2, 3]), np.array([1])], {"mean": stats.mean("h", axes=(0, 1))}
    same(jh.accumulate(counting, batches, wanted, capacity=3), {"mean": 10 / 6})
    with refused("'mean' of 'h', in batch 0", "`capacity` leaves out 1 rows"):
        jh.accumulate(counting, batches, wanted, capacity=2)


@pytest.mark.slow
def test_one_program_for_each_shape_and_no_batch_is_kept():
    wanted = {"variance": stats.variance("h", axes=0), "best": stats.top_k("h", 2, axes=0)}
    seen = []

    def batches():
        for i in range(6):
            assert not any(ref() is not None for ref in seen)
            yield jax.device_put(np.full((11 + i % 2, 5), i, np.float32), jax.devices()[-1])

    @jax.jit
    def model(x):
        jh.sow(x, "h")

    class Spy(stats.Statistic):
        def start(self, shape, dtype):
            return np.float32(0)

        def update(self, state, x, axes, where):
            traces.append(x.shape)
            return state + x.sum()

    jh.accumulate(model, batches(), wanted)
    with compilations() as events:
        jh.accumulate(model, batches(), dict(wanted))
    assert not events
    traces = []
    jh.accumulate(model, batches(), {"sum": Spy("h", axes=0)})
    traces.clear()
    with compilations() as events:
        found = jh.accumulate(model, batches(), {"sum": Spy("h", axes=0)})
    assert (found["sum"], traces, len(events)) == (870, [(11, 5), (12, 5)], 2)

    def keeping(x):
        seen.append(weakref.ref(y := jnp.array(x)))
        jh.sow(y, "h")

    jh.accumulate(keeping, batches(), wanted)
    assert len(seen) == 6


def test_a_source_may_reuse_its_memory_and_a_batch_may_be_empty():
    def batches():
        buffer = np.zeros((4, 3), np.float32)
        yield buffer[:0]
        for batch in BATCHES:
            buffer[:] = batch
            yield buffer

    wanted = MEAN | {"best": stats.top_k("h", 1, axes=0), "least": stats.minimum("h", axes=0)}
    places = np.stack(np.divmod(ALL.argmax(0) + 4, 4), -1)[:, None]
    expected = {"mean": ALL.mean(0), "best": (ALL.max(0)[:, None], places), "least": ALL.min(0)}
    same(jh.accumulate(jax.jit(sown), batches(), wanted), expected)


def test_a_statistic_of_ones_own_is_never_stale():
    class Above(stats.Statistic):
        def start(self, shape, dtype):
            return jnp.zeros(shape, int)

        def update(self, state, x, axes, where):
            return state + (x > self.level).sum(axes, where=where)

    above = Above("h", axes=0)
    for above.level in (0, 1):
        same(jh.accumulate(sown, BATCHES, {"n": above}), {"n": (above.level < ALL).sum(0)})


def everything():
    given = dict(axes=0, where="real")
    names = ("sum", "mean", "variance", "covariance", "minimum", "maximum")
    wanted = {name: getattr(stats, name)("h", **given) for name in names}
    wanted |= {f"best {k}": stats.top_k("h", k, **given) for k in (2, 70)}
    return wanted | {"counts": stats.histogram("h", [-9, 0, 1, 9], **given)}


@jax.jit
def masked(x):
    jh.sow(x[:, :1] > -1, "real"), jh.sow(x, "h")


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("is_set", [False, True])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_sharded_batches(kind, is_set):
    mesh = jax.make_mesh((2, 2), ("rows", "features"), (kind, kind))
    batches = [normal(6, 4, seed=seed) for seed in range(3)]
    sharded = jax.device_put(batches, NamedSharding(mesh, P("rows", "features")))

    @jax.jit
    def model(x):
        jh.sow(x.max(1, keepdims=True) > 0.5, "real"), jh.sow(x, "h")

    with jax.set_mesh(mesh if is_set else None):
        found = jh.accumulate(model, sharded, everything())
    same(found, jh.accumulate(model, batches, everything()), 1e-5)


@pytest.mark.slow
def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jh.accumulate(masked, BATCHES, everything())
    same(found["covariance"], np.cov(ALL[ALL[:, 0] > -1].T, ddof=0))


WORKER = """
import pytest
mesh = jax.make_mesh((4,), ("rows",))
whole = np.random.default_rng(0).normal(size=(3, 8, 4)).astype(np.float32)
f = jax.jit(lambda x: jh.sow(x, "h"))
wanted = {
    "variance": jh.stats.variance("h", axes=0),
    "rows": jh.stats.sum("h", axes=1),
    "best": jh.stats.top_k("h", 2, axes=0),
}

def batch(i):
    own = whole[i, 4 * rank : 4 * rank + 4]
    return jax.make_array_from_process_local_data(NamedSharding(mesh, P("rows")), own)

found = jh.accumulate(f, map(batch, range(3)), wanted)
np.testing.assert_allclose(found["variance"], whole.var((0, 1)), 1e-5)
np.testing.assert_allclose(found["rows"], whole.sum((0, 2)), 1e-5)
order = np.argsort(-whole.reshape(24, 4).T)[:, :2]
np.testing.assert_array_equal(found["best"][1], np.stack(np.divmod(order, 8), -1))
np.testing.assert_allclose(jh.accumulate(f, whole, wanted)["rows"], found["rows"], 1e-5)
with pytest.raises(jh.HarvestError, match="run out of batches"):
    jh.accumulate(f, map(batch, range(1 + rank)), wanted)
with pytest.raises(jh.HarvestError, match="'h' differs between processes"):
    jh.accumulate(f, [whole[rank]], wanted)
with pytest.raises((jh.HarvestError, IndexError)[rank], match="out of bounds"):
    jh.accumulate(f, map(batch, [0, 1 + 5 * rank]), wanted)
"""


@pytest.mark.slow
def test_two_processes():
    two_processes(WORKER)


def test_a_progress_bar(capsys):
    jh.accumulate(sown, BATCHES, MEAN, progress=True)
    assert "3/3" in capsys.readouterr().err


def run(statistic, f=masked, batches=BATCHES, **options):
    return lambda: jh.accumulate(f, batches, {"it": statistic()}, **options)


class Growing(stats.Statistic):
    def start(self, shape, dtype):
        return jnp.zeros(0)

    def update(self, state, x, axes, where):
        return jnp.append(state, x)


def mean(**given):
    return lambda: stats.mean(given.pop("name", "h"), **{"axes": 0} | given)


def with_mask(mask):
    return lambda x: (sown(x), jh.sow(mask(x), "real"))


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (run(mean(), batches=[]), "gave no batch"),
        (run(mean(), batches={"x": 1}), "iterable of batches"),
        (run(mean(name="hh")), "'hh' in the statistics matches no site. The closest names are 'h'"),
        (run(mean(), allowlist="real"), "'h' in the statistics matches no site that is reaped"),
        (run(mean(name=3)), "`name` is the path of a site"),
        (run(mean(where=ALL > 0)), "`where` is the path of a site"),
        (run(mean(axes="0")), "`axes` takes an axis"),
        (run(mean(axes=2)), "distinct axes of its reaped shape, which is (4, 3)"),
        (run(mean(axes=(0, -2))), "distinct axes"),
        (run(mean(where="h")), "one array of booleans, but 'h' holds float32"),
        (run(mean(where="real"), with_mask(lambda x: x[:, 0] > 0)), "`mask[..., None]`"),
        (run(mean(where="real"), with_mask(lambda x: x > 99)), "no element of any batch counts"),
        (
            run(mean(), batches=[ALL, ALL[:, :2]]),
            "batch 1: without its pooled axes it is float32[2]",
        ),
        (run(mean(), batches=[ALL, ALL.astype(int)]), "int32[3], but it was float32[3]"),
        (run(mean(), sown, [jax.random.split(jax.random.key(0))]), "needs real numbers"),
        (run(mean(), progres=True), "no option 'progres'"),
        (run(lambda: stats.mean), "must be a `jh.stats.Statistic`"),
        (run(lambda: Growing("h", axes=0)), "with the shapes that `start` gave"),
        (run(lambda: stats.covariance("h", axes=1)), "`axes` cannot hold it"),
        (
            run(lambda: stats.covariance("h", axes=0, where="real"), with_mask(jnp.isfinite)),
            "whole",
        ),
        (run(lambda: stats.variance("h", axes=0, ddof=-1)), "`ddof`"),
        (run(lambda: stats.histogram("h", 10, axes=0)), "two or more numbers in increasing order"),
        (run(lambda: stats.histogram("h", [1, 1], axes=0)), "increasing order"),
        (run(lambda: stats.top_k("h", 0, axes=0)), "`k` must be a positive integer"),
        (lambda: jh.accumulate(sown, BATCHES, [stats.mean("h", axes=0)]), "a dict of statistics"),
        (lambda: jax.jit(lambda x: jh.accumulate(sown, [x], MEAN))(ALL), "outside `jit`"),
    ],
)
def test_mistakes(mistake, message):
    with refused(message):
        mistake()
