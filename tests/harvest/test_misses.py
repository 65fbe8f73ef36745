"""Nothing that a harvest is asked for goes missing without a NaN or an error."""

import functools
import itertools
from types import SimpleNamespace

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, count_to, fails_at_run_time, jitted_or_not, layers, loop, refused, same
from jax import lax
from jax.experimental import checkify

import jaxharvest as jh

NAN = np.nan
MISS = {"h": jh.at[3].set(False)}


def test_a_miss_shows_in_floats_that_nan_would_not_reach():
    def f(x):
        best = layers(x).argmax()
        return {"accuracy": (best == 1).astype(jnp.bfloat16), "phase": best * 1j, "best": best}

    out = jax.jit(jh.plant(f))(MISS, jnp.arange(2.0))
    assert np.isnan([float(out["accuracy"]), out["phase"]]).all()
    same(jax.jit(jh.plant(f))({"h": jh.at[0].add(0.0)}, jnp.arange(2.0)), f(jnp.arange(2.0)))


def test_a_miss_shows_in_reaps_and_gradients_and_in_its_own_lane_alone():
    same(jax.jit(jh.harvest(layers))(MISS, 0.0), (NAN, {"h": [NAN] * 3}))
    same(jax.jit(jax.grad(jh.plant(layers), 1))(MISS, 0.0), NAN)
    edits = jax.vmap(lambda i: jh.at[i].set(0.0))(jnp.array([1, 3]))
    same(jax.vmap(jh.plant(layers), (0, None))({"h": edits}, 0.0), [1, NAN])


@pytest.mark.sample(1)
@pytest.mark.parametrize("f", [layers, lambda x: every_other(x)])
def test_the_gradient_in_the_value_of_an_edit_that_misses(f):
    def loss(gain, i):
        return jh.plant(f)({"h": jh.at[i].multiply(gain)}, 1.0)

    slopes = jax.vmap(jax.grad(loss), (None, 0))
    for run in (slopes, jax.jit(slopes)):
        same(run(1.0, jnp.array([0, 3])), [2, NAN])


def test_a_miss_shows_in_what_is_not_returned():
    def f(ref, x):
        ref[...] = layers(x)
        jh.state.assign("kept", ref[...])
        return x

    ref = jax.new_ref(jnp.zeros(()))
    same(jax.jit(jh.state.pure(jh.plant(f)))({}, 0, MISS, ref, 0.0), (NAN, {"kept": NAN}))
    same(ref[...], NAN)


def test_an_index_that_jit_would_wrap_around():
    same(jax.jit(jh.plant(layers))({"h": jh.at[np.array([2**32 + 1])].set(0.0)}, 0.0), NAN)


def test_a_hit_keeps_types_and_infinities():
    f = lambda x: (layers(x), lax.complex(jnp.inf + x, 0 * x))  # noqa: E731
    got, want = jax.jit(jh.plant(f))({"h": jh.at[0].add(0.0)}, 0.0), jax.jit(f)(0.0)
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert got == want


def test_a_result_without_floats_raises():
    plant = jax.jit(jh.plant(layers))
    same(plant({"h": jh.at[-1].set(False)}, 0), 0)
    with fails_at_run_time("Site 'h'", "out of range on axis 0", 'mode="drop"'):
        plant(MISS, 0).block_until_ready()
    with fails_at_run_time("Site 'h'", "out of range"):  # The NaN of its reaps is not enough.
        jax.block_until_ready(jax.jit(jh.harvest(lambda x: layers(x) > 0))(MISS, 0.0))
    assert "out of range" in checkify.checkify(plant)(MISS, 0)[0].get()
    with fails_at_run_time("Site 'h'", "out of range"):
        jax.block_until_ready(jax.jit(lambda i: jh.reap(layers, select=jh.at[i])(0))(3))


def test_a_harvest_around_the_plant_hears_of_it():
    def outer(f):
        return jax.jit(jh.reap(jh.plant(lambda x: jh.sow(f(x) * 1.0, "y")), allowlist="y"))

    same(outer(layers)(MISS, 0.0), {"y": NAN})
    same(outer(layers)({"h": jh.at[-1].set(False)}, 0.0), {"y": 0})
    for f, x in ((layers, 0), (count_to, 2.0)):
        with fails_at_run_time("Site 'h'", "out of range"):
            jax.block_until_ready(outer(f)(MISS, x))


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("index", "want"),
    [
        (np.s_[3], [NAN, NAN]),
        (np.s_[[0, 3, -1]], [[1, 11], [NAN, NAN], [3, 13]]),
        (np.s_[:, [1, 2]], [[11, NAN], [12, NAN], [13, NAN]]),
        (np.s_[[0, 1, -4], [2, 1, 0]], [NAN, 12, NAN]),
    ],
    ids=str,
)
def test_select_gives_nan_where_it_is_out_of_range(index, want):
    def run(at, x):
        _, reaps, grads = jh.reap_grads(lambda x: layers(x).sum(), select=at)(x)
        return jh.reap(layers, select=at)(x)["h"], reaps["h"], grads["h"]

    error, got = checkify.checkify(jax.jit(run))(jh.at[index], jnp.array([0.0, 10.0]))
    same(got, (want, want, np.where(np.isnan(want), NAN, 1)))
    assert "out of range" in error.get()


def test_select_out_of_range_with_lanes_a_reduction_or_a_capacity():
    def reap(f, index, x, **options):
        return jax.jit(lambda at: jh.reap(f, select=at, **options)(x)["h"])(jh.at[index])

    x = jnp.array([0.0, 10.0])
    same(reap(jax.vmap(layers), np.s_[[1, 2], 0], x), [11, NAN])
    same(reap(layers, np.s_[[0, 5]], x, reduce=jnp.max), [11, NAN])
    same(reap(layers, np.s_[:, [0, 2]], x, reduce=jnp.min), [NAN] * 3)
    same(reap(layers, np.s_[:, 2], x, capacity=2).values, [NAN] * 2)


def every_other(x):
    def step(x, i):
        return lax.cond(i % 2 == 0, lambda: append(x + 1), lambda: x), None

    return lax.scan(step, x, jnp.arange(4))[0]


def ragged(n):
    return lax.map(count_to, jnp.stack([n - 2, n])).sum()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("f", "hit", "miss"),
    [
        (count_to, np.s_[2], np.s_[3]),
        (count_to, np.s_[2:], np.s_[3:]),
        (count_to, np.s_[[0, 2]], np.s_[[0, 3]]),
        (lambda n: append(count_to(append(n))), np.s_[[0, 4]], np.s_[5]),
        (every_other, np.s_[2], np.s_[1]),
        (ragged, np.s_[:, 2], np.s_[0, 2]),
        (lambda n: jax.vmap(count_to)(jnp.stack([n - 2, n])).sum(), np.s_[1, 2], np.s_[0, 2]),
    ],
)
def test_an_edit_of_a_step_that_never_runs(f, hit, miss):
    plant, plain = jh.plant(f), f(3.0)
    same(jax.jit(plant)({"h": jh.at[hit].add(0.0)}, 3.0), plain)
    same(jax.jit(plant)({"h": jh.at[miss].add(0.0)}, 3.0), NAN)
    same(plant({"h": jh.at[miss].add(0.0, mode="drop")}, 3.0), plain)
    with refused("Site 'h'", "a step that never ran", 'mode="drop"'):
        plant({"h": jh.at[miss].add(0.0)}, 3.0)


def test_a_select_of_only_steps_that_never_run():
    with refused("Site 'h'", "a step that never ran", "capacity"):
        jh.reap(count_to, select=jh.at[3])(3.0)
    same(jax.jit(jh.reap(count_to, select=jh.at[[3, 4]]))(3.0), {"h": [NAN, NAN]})
    same(jh.reap(count_to, select=jh.at[3], missing="ignore")(3.0), {"h": 0})


@pytest.mark.slow
def test_a_step_that_only_some_lanes_reach():
    limits, want = jnp.array([1.0, 3.0]), {"h": [NAN, 3]}
    same(jax.vmap(jh.reap(count_to, select=jh.at[2]))(limits), want)
    same(jax.jit(jh.reap(jax.vmap(count_to), select=jh.at[:, 2]))(limits), want)
    window = jh.reap(jax.vmap(count_to), select=jh.at[::-1, [1, 5]])
    same(jax.jit(window)(limits), {"h": [[2, NAN], [NAN, NAN]]})
    same(jh.plant(jax.vmap(count_to))({"h": jh.at[:, 2].add(5.0)}, limits), [1, 8])
    with refused("a step that never ran"):
        jh.plant(jax.vmap(count_to))({"h": jh.at[:, 3].add(0.0)}, limits)


def test_an_empty_selection_may_be_asked_for():
    x = jnp.zeros(2)
    same(jh.plant(layers)({"h": jh.at[3:].set(0.0, mode="drop")}, x), [3, 3])
    assert jh.reap(layers, select=jh.at[3:], missing="ignore")(x)["h"].shape == (0, 2)


def test_a_predicate_that_leaves_no_site():
    with refused("predicate in `allowlist`", "no site is left", "'h'"):
        jh.reap(layers, allowlist=lambda path: path == "g")(0)
    with refused("predicate in `blocklist`", "no site is left"):
        jh.reap(layers, blocklist=lambda path: True)(0)
    assert jh.reap(layers, allowlist=lambda path: False, missing="ignore")(0) == {}


def test_a_traced_integer_that_the_site_cannot_hold():
    f, x = lambda x: append(x) * 1.0, jnp.int8(1)
    plant = jax.jit(jh.plant(f))
    same((plant({"h": -128}, x), plant({"h": 128}, x)), (-128, NAN))
    same(plant({"h": jh.at[0].set(300)}, x), NAN)
    same(plant({"h": -1}, jnp.uint32(1)), NAN)
    assert "int8 cannot" in checkify.checkify(plant)({"h": 128}, x)[0].get()
    widen = jax.jit(lambda x: jh.plant(f)({"h": lambda h: 100 * h.astype(int)}, x))
    same(widen(x), 100)
    with fails_at_run_time("Site 'h'", "function plant returns", "int8 cannot"):
        widen(2 * x).block_until_ready()


def narrowing(x):
    for size in (3, 3, 2):
        x = append(x[:size] + 1)
    return x


@pytest.mark.sample(1)
@pytest.mark.parametrize("f", [narrowing, jax.jit(narrowing)])
def test_select_may_leave_out_executions_that_are_unlike(f):
    x = jnp.zeros(3)
    for index, want in [(0, [1] * 3), (-1, [3] * 2), (np.s_[:2, 2], [1, 2]), ([2], [[3, 3]])]:
        same(jh.reap(f, select=jh.at[index])(x), {"h": want})
    same(jh.reap_grads(lambda x: f(x).sum(), select=jh.at[1])(x)[2], {"h": [1, 1, 0]})
    with refused("'h'", "executions differ"):
        jh.reap(f, select=jh.at[1:])(x)
    with refused("'h'", "out of range"):
        jh.reap(f, select=jh.at[3])(x)


@pytest.mark.parametrize("f", [narrowing, jax.jit(narrowing)])
def test_an_edit_need_fit_only_the_executions_that_it_addresses(f):
    x, plants = jnp.zeros(3), {"h": jh.at[1].set([5.0, 6.0, 7.0]).at[0, 2].set(0.0)}
    same(jh.plant(f)(plants, x), [6, 7])
    same(jh.plant(f)({"h": jh.at[-1].add([1.0, 2.0])}, x), [4, 5])
    for edit in (jh.at[2, 2].set(0.0), jh.at[1:].set([5.0, 6.0, 7.0]), jh.at[3].set([1.0] * 3)):
        with refused("Site 'h'"):
            jh.plant(f)({"h": edit}, x)


def test_select_tells_apart_unlike_executions_in_a_scan():
    f = lambda xs: lax.map(narrowing, xs)  # noqa: E731
    same(jh.reap(f, select=jh.at[:, -1])(jnp.zeros((4, 3))), {"h": [[3, 3]] * 4})


def test_sites_counts_each_shape():
    def shapes(f, *shape):
        return jh.sites(f)(jnp.zeros(shape))["h"]._shapes

    assert shapes(narrowing, 3) == ("[2] of float32[3]", "[1] of float32[2]")
    nested = jax.vmap(lambda xs: lax.map(jax.jit(narrowing), xs))
    assert shapes(nested, 5, 4, 3) == ("[5, 4, 2] of float32[3]", "[5, 4, 1] of float32[2]")
    mapped_or_not = lambda x: jax.vmap(layers)(x) + append(x[0])  # noqa: E731
    assert sorted(shapes(mapped_or_not, 2)) == ["[1] of float32[]", "[2, 3] of float32[]"]


def generator(x):
    yield append(x)


async def coroutine(x):
    return append(x)


class Steps:
    def __init__(self, x, layers=(append,)):
        self.x, self.layers, self.step = x, layers, jax.jit(append)

    def __iter__(self):
        yield jh.sow(self.x, "late")


class ByMethod(Steps):
    def __iter__(self):
        return (self.advance() for _ in range(2))

    def advance(self):
        return self.step(self.x)


class ByLayers(Steps):
    def __iter__(self):
        for layer in self.layers:
            yield layer(self.x)


class Stored(Steps):
    def __iter__(self):
        return self.x


class Parts(Steps):
    def __iter__(self):
        yield from (self.x, self.step, *iter(self.layers))


def test_an_iterable_that_runs_no_site_is_fine():
    for kind in (Parts, Stored, lambda x: ByLayers(x, [jnp.sin, jh.reap(append)])):
        same(jh.reap(lambda x: kind(append(x)))(1), {"h": [1]})  # noqa: B023


@pytest.mark.parametrize(
    "lazy",
    [
        *(generator, coroutine, lambda x: map(append, [x])),
        *(Steps, ByMethod, ByLayers, lambda x: Stored(generator(x))),
        lambda x: [SimpleNamespace(a=generator(x))],
    ],
)
def test_code_that_would_run_after_the_harvest_is_refused(lazy):
    f = lambda x: lazy(append(x))  # noqa: E731
    for run in (jh.reap(f), jh.sites(f), lambda x: jh.plant(f)({"h": 0}, x)):
        with refused("returns a lazy", "after the harvest has ended", "list(f(x))"):
            run(1)
    with refused("returns a lazy", "`nest`"):
        jh.reap(lambda x: [jh.nest(lazy, scope="s")(x)][:0])(1)


def test_an_iterator_that_only_passes_through_is_fine():
    data = itertools.count(5)
    out, reaps = jh.call_and_reap(lambda data: (append(next(data)), data))(data)
    assert out[1] is data
    same(reaps, {"h": [5]})


consume = jax.jit(lambda x: x + 1, donate_argnums=0)


@pytest.mark.parametrize("mode", ["strict", "append", "clobber"])
@pytest.mark.parametrize("around", [lambda f: f, jax.checkpoint])
def test_a_donation_inside_deletes_neither_reaps_nor_plants(mode, around):
    def f(x):
        return consume(around(lambda x: jh.sow(2 * x, "h", mode=mode))(x))

    x, mine = jnp.ones(4), jnp.zeros(4)
    same(jh.reap(f)(x)["h"].ravel(), [2] * 4)
    same(jh.reap(f, reduce=lambda h: h)(x)["h"].ravel(), [2] * 4)
    for plant in (mine, lambda h: mine, jh.at[...].set(mine)):
        same(jh.plant(f)({"h": plant}, x), [1] * 4)
    same(jh.harvest(f)({"h": lambda h: mine}, x)[1]["h"].ravel(), [0] * 4)
    same(mine, [0] * 4)


@jitted_or_not
def test_every_transformation_can_be_pickled(wrap):
    f = jh.nest(layers, scope="s")
    same(wrap(cloudpickle.loads(cloudpickle.dumps(jh.reap(f))))(0), {"s": {"h": [1, 2, 3]}})
    plant, edit = cloudpickle.loads(cloudpickle.dumps((jh.plant(f), jh.at[-1].set(7))))
    same(wrap(plant)({"s/h": edit}, 0), 7)
    sweep = cloudpickle.loads(cloudpickle.dumps(jh.sweep(f, "s/h", axes=0)))
    same(wrap(sweep)(0.0), [2, 1, 0])


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_window_has_nan_for_the_steps_that_a_lane_never_ran(wrap, dtype):
    def countdown(x):
        return jax.lax.while_loop(lambda x: x > 0, lambda x: jh.sow(x - 1, "x", mode="append"), x)

    def window(**options):
        reap = jh.reap(jax.vmap(countdown), select=jh.at[:, np.arange(3)], **options)
        return wrap(reap)(jnp.array([1, 3], dtype))["x"].astype(float)

    np.testing.assert_array_equal(window(), [[0, np.nan, np.nan], [2, 1, 0]])
    np.testing.assert_array_equal(window(missing="ignore"), [[0, 0, 0], [2, 1, 0]])


def with_flags(limit):
    """Sows a float and a boolean together."""
    return count_to(limit, lambda i: append((1.0 * i, i > 0))[0].astype(i.dtype))


def after_a_sow(limit):
    return count_to(append(limit))


def by_lane(limit):
    return jax.vmap(count_to)(jnp.stack([limit - 2, limit]))


def in_pairs(limit):
    return count_to(limit, lambda i: append(jnp.stack([i, -i]))[0])


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("f", "hit", "want", "miss"),
    [
        (count_to, np.s_[[2, 0, 2]], [3, 1, 3], np.s_[[0, 3]]),
        (count_to, np.s_[np.arange(300) % 3], np.arange(300) % 3 + 1, np.s_[np.arange(300) % 4]),
        (with_flags, np.s_[[0, 2]], ([1, 3], [True, True]), np.s_[[0, 3]]),
        (after_a_sow, np.s_[[0, 1, 3]], [3, 1, 3], np.s_[[0, 4]]),
        (every_other, np.s_[[0, 2]], [4, 5], np.s_[[0, 1]]),
        (ragged, np.s_[:, 0], [1, 1], np.s_[:, 1]),
        (by_lane, np.s_[1:, [0, 2]], [[1, 3]], np.s_[:, [0, 2]]),
        (by_lane, np.s_[[0, 1], [0, 2]], [1, 3], np.s_[[1, 0], [0, 2]]),
        (in_pairs, np.s_[[0, 2], [1, 0]], [-1, 3], np.s_[[0, 3], [1, 0]]),
    ],
)
def test_a_window_of_integers_raises_for_a_step_that_never_ran(f, hit, want, miss):
    traced = jax.jit(lambda at: jh.reap(f, select=at)(3))
    same(jh.reap(f, select=jh.at[hit])(3), {"h": want})
    same(traced(jh.at[hit]), {"h": want})
    phrases = "Site 'h'", "a step that never ran", "missing='ignore'", "capacity"
    with refused(*phrases):
        jh.reap(f, select=jh.at[miss])(3)
    with fails_at_run_time(*phrases):
        jax.block_until_ready(traced(jh.at[miss]))


def test_what_a_window_pads_with():
    def window(f, x, **options):
        return jh.reap(f, select=jh.at[[0, 1, 9]], **options)(x)["h"]

    same(window(after_a_sow, 3.0), [3, 1, NAN])
    same(window(after_a_sow, 3, missing="ignore"), [3, 1, 0])
    same(window(count_to, 3, reduce=lambda i: i / 2), [0.5, 1, NAN])
    with refused("have no NaN"):
        window(count_to, 3.0, reduce=lambda x: x > 1)


def predict(x):
    """A score, and an integer that no NaN reaches."""
    return (score := layers(x)), (score > 2).astype(int)


def ablated(i, x=0.0):
    return jh.plant(predict)({"h": jh.at[i].multiply(0.0)}, x + 0 * i)


def on_devices(f):
    mesh, spec = jax.sharding.Mesh(jax.devices()[:2], "d"), jax.P("d")
    mapped = jax.shard_map(jax.vmap(f), mesh=mesh, in_specs=spec, out_specs=spec)
    # All miss, since XLA aborts if one device raises while another waits for it.
    return lambda i: jax.tree.map(lambda x: x[1], mapped(jnp.stack([i, i])))


def in_lanes(mapper):
    return lambda f: lambda i: jax.tree.map(lambda x: x[1], mapper(f, jnp.stack([0, i])))


AROUND = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "vmap": in_lanes(lambda f, xs: jax.vmap(f)(xs)),
    "scan": in_lanes(lax.map),
    "cond": lambda f: lambda i: lax.cond(i > 0, f, lambda _: f(0), i),
    "shard_map": on_devices,
    "grad": lambda f: lambda i: jax.grad(lambda x: f(i, x), has_aux=True)(0.0),
    "jvp": lambda f: lambda i: jax.jvp(lambda x: f(i, x), (0.0,), (1.0,), has_aux=True)[1:],
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("around", AROUND)
def test_a_program_that_keeps_only_the_integers_of_a_miss_raises(around):
    f = AROUND[around](ablated)
    both, integer = jax.jit(f), jax.jit(lambda i: f(i)[1])
    same((both(2), integer(2)), ((0, 0), 0))
    same(both(3)[0], NAN)
    assert "callback" not in both.lower(3).as_text()
    with fails_at_run_time("Site 'h'", "out of range on axis 0"):
        integer(3).block_until_ready()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "run",
    [
        lambda i: lax.while_loop(lambda n: n < 0, lambda _: ablated(i)[1], -1),
        lambda i: jh.harvest(lambda x: 1.0 * layers(x))({"h": jh.at[i].set(0)}, 0)[1]["h"][2],
        lambda i: jh.reap(layers_with_flags, select=jh.at[i])()["h"][1],
        lambda i: jh.cut(lambda x: (count_to(x), jnp.int32(x > 5)), "h", step=2)(5.0 - i)[1](1.0)[
            1
        ],
    ],
    ids=["while", "reaps", "select", "resume"],
)
def test_other_ways_to_keep_only_the_integers(run):
    same(jax.jit(run)(2), 0)
    with fails_at_run_time("Site 'h'"):
        jax.jit(run)(3).block_until_ready()


def layers_with_flags():
    return lax.map(lambda i: append((1.0 * i, 2 - i)), jnp.arange(3))


def test_a_miss_among_integers_under_checkify_export_and_an_eager_vmap():
    assert "out of range" in jax.jit(checkify.checkify(lambda i: ablated(i)[1]))(3)[0].get()
    same(jax.export.export(jax.jit(ablated))(0).call(3)[0], NAN)
    with refused("Site 'h'", "out of range"):
        jax.vmap(ablated)(jnp.array([0, 3]))
    assert "guard" not in str(jax.make_jaxpr(lambda x: ablated(2, x))(0.0))


def test_a_float_shows_that_select_missed_only_the_integers_beside_it():
    f = lambda: append((jnp.ones(3), jnp.arange(2)))  # noqa: E731
    floats = jax.jit(lambda i: jh.reap(f, select=jh.at[0, i])()["h"][0])
    same((floats(1), floats(2)), (1, NAN))


def test_a_python_tangent_passes_a_traced_index():
    def planted(v, i):
        return jh.plant(lambda x: 2 * jh.sow(x, "h"))({"h": jh.at[i].add(v)}, jnp.ones(3)).sum()

    run = jax.jit(lambda i: jax.jvp(lambda v: planted(v, i), (1.0,), (1.0,)))
    assert run(1) == (8, 2)
    assert np.isnan(run(3)).all()


@pytest.mark.sample(2)
@pytest.mark.parametrize("inner", [lambda f: f, jax.jit, jax.checkpoint])
def test_an_outer_reap_sees_a_miss_that_an_argmax_hides(inner):
    def best(cast, i):
        def f(x):
            h = jh.sow(x, "h")
            inner(lambda h: jh.sow(cast(h.argmax()), "best"))(h)
            return h

        planted = lambda: jh.plant(f)({"h": jh.at[i].set(9.0)}, jnp.arange(3.0))  # noqa: E731
        return jh.reap(planted, allowlist=["best"])()["best"]

    as_float, as_int = (jax.jit(lambda i, c=c: best(c, i)) for c in (jnp.float32, jnp.int32))
    same((as_float(1), as_int(1), as_float(7)), (1, 1, np.nan))
    with fails_at_run_time("'h'", "out of range"):
        jax.block_until_ready((as_int(7), jax.effects_barrier()))


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "inner", [lambda f: f, jax.jit, lambda f: lambda x: jax.lax.map(f, x[None])]
)
def test_a_miss_reaches_variables_though_an_argmax_hides_it(inner):
    def kept(cast, i):
        def f(x):
            h = jh.sow(x, "h")
            jh.state.assign("best", cast(h.argmax()))
            return h

        planted = inner(lambda x: jh.plant(f)({"h": jh.at[i].set(9.0)}, x))
        return jh.state.pure(planted)({"best": cast(0), "other": 5.0}, None, jnp.arange(3.0))[1]

    as_float, as_int = (jax.jit(lambda i, c=c: kept(c, i)) for c in (jnp.float32, jnp.int32))
    same((as_float(1), as_int(1)), ({"best": 1, "other": 5},) * 2)
    same(jax.export.export(as_float)(7).call(7), {"best": np.nan, "other": 5})
    with fails_at_run_time("'h'", "out of range"):
        jax.block_until_ready((as_int(7), jax.effects_barrier()))


def test_a_miss_shows_in_a_mask_that_is_cast_to_floats():
    def f(x):
        return (jh.sow(x, "h") > 1).astype(float), -0.0 * x

    run = jax.jit(lambda i: jh.plant(f)({"h": jh.at[i].set(0.0)}, jnp.arange(4.0)))
    same(run(3)[0], [0, 0, 1, 0])
    assert np.signbit(run(3)[1]).all()
    assert np.isnan(run(9)).all()


def unrolled_sines(x):
    for _ in range(3):
        x = append(jnp.sin(x))
    return x


@pytest.mark.parametrize("f", [unrolled_sines, lambda x: loop(lambda h: append(jnp.sin(h)), x, 3)])
def test_the_gradient_of_a_select_that_misses(f):
    def read(total, x, *index):
        return total(jh.reap(f, select=jh.at[index])(x)["h"])

    def slope(*args, total=jnp.sum):
        return jax.jit(jax.grad(functools.partial(read, total)))(*args)

    x, padded = jnp.array([0.5, 1.0]), jnp.array([0, 3])
    same(slope(x, 0), np.cos(x))
    same(slope(x, 0, 1), [0, np.cos(1)])
    same(slope(x, 3), [NAN, NAN])
    same(slope(x, 0, 2), [NAN, NAN])
    same(slope(x, padded), [NAN, NAN])
    same(slope(x, 3, total=lambda h: h[0] - h[1]), [NAN, NAN])
    same(jax.vmap(slope, (None, 0))(x, padded), [np.cos(x), [NAN, NAN]])
    # Code that masks the miss keeps its gradient.
    same(slope(x, padded, total=jnp.nansum), np.cos(x))
    same(slope(x, 3, total=jnp.nansum), [0, 0])


def sines(x):
    return jh.sow(loop(lambda h: append(jnp.sin(h)), x, 3).sum(), "total")


def scaled(a, i):
    return functools.partial(jh.plant(sines), {"h": jh.at[i].multiply(a)})


PAIR = np.array([0.3, 0.7], np.float32)
USES_OF_AN_INDEX = {
    "a later site": lambda a, i: jh.reap(scaled(a, i))(PAIR)["total"],
    "the planted site": lambda a, i: jh.reap(scaled(a, i))(PAIR)["h"][1],
    "reduce": lambda a, i: jh.reap(sines, select={"h": jh.at[i]}, reduce=lambda h: a * h)(PAIR)[
        "h"
    ],
    "reap_grads": lambda a, i: jh.reap_grads(sines, select={"h": jh.at[i]})(a * PAIR)[2]["h"],
    "second derivative": jax.grad(lambda a, i: scaled(a, i)(PAIR)),
    "value of a sweep": lambda a, i: jh.sweep(sines, "h", select=jh.at[i], axes=0, value=a)(PAIR),
    "estimate": lambda a, i: jh.sweep(sines, "h", select=jh.at[i], axes=0, method="gradient")(
        a * PAIR
    ),
    "shares": lambda a, i: jh.sweep(sines, "h", select=jh.at[i], axes=0, method="integrated")(
        a * PAIR
    ),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", USES_OF_AN_INDEX)
def test_whatever_uses_an_index_that_misses_has_no_gradient(name):
    f = lambda a, i: USES_OF_AN_INDEX[name](a, i).sum()  # noqa: E731
    slope = jax.jit(jax.grad(f))
    same(slope(1.5, 1), (f(1.51, 1) - f(1.49, 1)) / 0.02, 1e-3)
    same(slope(1.5, 7), NAN)
