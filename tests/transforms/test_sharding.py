import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, compiled, jitted_or_not, layers, loop, normal, refused, same
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

kinds = pytest.mark.parametrize(
    "kind", [AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"]
)
checks = pytest.mark.parametrize("check_vma", [True, False])
X = np.arange(16.0, dtype=np.float32).reshape(4, 4)


def line(kind=AxisType.Auto):
    return jax.make_mesh((4,), ("d",), (kind,))


def grid(kind=AxisType.Auto):
    return jax.make_mesh((2, 2), ("a", "b"), (kind, kind))


def put(x, mesh, *spec):
    return jax.device_put(x, NamedSharding(mesh, P(*spec)))


def on_devices(f, mesh=None, **options):
    return jax.shard_map(f, mesh=mesh or line(), in_specs=P("d"), out_specs=P("d"), **options)


COLLECTIVES = {
    "psum": (lambda x: lax.psum(x, "d"), lambda x: np.stack([x.sum(0)] * 4)),
    "pmean": (lambda x: lax.pmean(x, "d"), lambda x: np.stack([x.mean(0)] * 4)),
    "pmax": (lambda x: lax.pmax(x, "d"), lambda x: np.stack([x.max(0)] * 4)),
    "pmin": (lambda x: lax.pmin(x, "d"), lambda x: np.stack([x.min(0)] * 4)),
    "all_gather": (lambda x: lax.all_gather(x, "d"), lambda x: np.stack([x] * 4)),
    "psum_scatter": (lambda x: lax.psum_scatter(x, "d"), lambda x: x.sum(0)),
    "all_to_all": (lambda x: lax.all_to_all(x, "d", 0, 0), lambda x: x.T),
    "ppermute": (
        lambda x: lax.ppermute(x, "d", [(i, (i + 1) % 4) for i in range(4)]),
        lambda x: np.roll(x, 1, 0),
    ),
    "axis_index": (lambda x: x + lax.axis_index("d"), lambda x: x + np.arange(4)[:, None]),
}
MAPS = {
    "shard_map": lambda f: on_devices(lambda x: f(x[0])[None]),
    "unchecked": lambda f: on_devices(lambda x: f(x[0])[None], check_vma=False),
    "pmap": lambda f: jax.pmap(f, "d"),
    "vmap": lambda f: jax.vmap(f, axis_name="d"),
}


@pytest.mark.sample(4)
@pytest.mark.parametrize("how", MAPS)
@pytest.mark.parametrize("name", COLLECTIVES)
def test_sites_before_and_after_collectives(name, how):
    collective, oracle = COLLECTIVES[name]
    f = MAPS[how](lambda x: jh.sow(collective(jh.sow(x, "before")), "after"))
    edited = X * np.array([1, 1, -1, 1])[:, None]
    plants = {"before": jh.at[2].multiply(-1), "after": lambda y: 2 * y}
    out, reaps = jax.jit(lambda x: jh.harvest(f)(plants, x))(X)
    same((out, reaps), (2 * oracle(edited), {"before": edited, "after": 2 * oracle(edited)}))


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", MAPS)
def test_unjitted_inside_and_outside(how):
    want = X[:, None] + np.arange(1, 4)[:, None]
    same(jh.reap(MAPS[how](layers))(X), {"h": want})
    same(MAPS[how](lambda x: jh.reap(layers)(x)["h"])(X), want)
    same(MAPS[how](lambda x: jh.reap(layers, capacity=2)(x)["h"].values)(X), want[:, :2])
    same(MAPS[how](lambda x: jh.reap(layers, select={"h": jh.at[1]})(x)["h"])(X), want[:, 1])


def test_an_invariant_reap_inside_shard_map_stays_invariant():
    def f(x):
        return jh.reap(lambda x: loop(lambda x: x + clobber(lax.psum(x, "d")), x, 1))(x)["h"]

    same(jax.shard_map(f, mesh=line(), in_specs=P("d"), out_specs=P())(X), X.sum(0, keepdims=True))


@pytest.mark.slow
@pytest.mark.sample(1)
@kinds
@checks
@jitted_or_not
def test_each_manual_axis_adds_a_leading_axis_that_stays_sharded(wrap, check_vma, kind):
    mesh = grid(kind)
    specs = {"in_specs": P("a", "b"), "out_specs": P("a", "b")}
    f = jax.shard_map(lambda x: clobber(layers(x), "last"), mesh=mesh, check_vma=check_vma, **specs)
    x, blocks = put(X, mesh, "a", "b"), X.reshape(2, 2, 2, 2).swapaxes(1, 2)
    reaps = wrap(jh.reap(f))(x)
    same(reaps, {"h": blocks[:, :, None] + np.arange(1, 4)[:, None, None], "last": blocks + 3})
    for leaf in reaps.values():
        assert leaf.sharding.is_equivalent_to(NamedSharding(mesh, P("a", "b")), leaf.ndim)
    assert jh.sites(f)(x)["h"].axes == ("device", "device", "append")
    same(wrap(jh.plant(f))({"last": blocks * 2}, x), 2 * X)
    same(wrap(jh.plant(f))({"h": reaps["h"] * 2}, x), 2 * X + 6)
    same(wrap(jh.plant(f))({"h": jh.at[1, :, 2].set(0)}, x), np.where(X < 8, X + 3, 0))
    same(wrap(jh.reap(f, select={"h": jh.at[:, :, 1]}, capacity=1))(x)["h"], blocks + 2)


@pytest.mark.sample(1)
@kinds
@checks
def test_partly_manual_and_nested(check_vma, kind):
    mesh = grid(kind)

    def over(axis, spec, f):
        options = {"in_specs": spec, "out_specs": spec, "check_vma": check_vma}
        return jax.shard_map(f, axis_names={axis}, **options)

    def rows(x):
        return over("b", P(None, "b"), layers)(clobber(x, "rows"))

    with jax.set_mesh(mesh):
        run = jax.jit(jh.harvest(over("a", P("a"), rows), select={"h": jh.at[:, :, 0]}))
        out, reaps = run({"h": jh.at[0, 1, 1].add(100)}, put(X, mesh, "a", "b"))
    blocks = X.reshape(2, 2, 2, 2).swapaxes(1, 2)
    same(reaps, {"rows": X.reshape(2, 2, 4), "h": blocks + 1})
    same(out, X + 3 + 100 * np.outer([1, 1, 0, 0], [0, 0, 1, 1]))


@pytest.mark.slow
def test_vmap_and_device_axes_come_outermost_first():
    xs = np.arange(24.0, dtype=np.float32).reshape(2, 4, 3)
    f = jax.vmap(MAPS["shard_map"](jax.vmap(append)))
    same(jh.reap(f)(xs), {"h": xs[..., None]})
    assert jh.sites(f)(xs)["h"].axes == ("vmap", "device", "vmap", "append")
    same(jh.plant(f)({"h": jh.at[1, 2, 0].set(-1)}, xs), jnp.array(xs).at[1, 2, 0].set(-1))
    same(jh.reap_grads(lambda xs: (f(xs) * xs).sum())(xs)[2], {"h": xs[..., None]})


def test_vmap_with_an_spmd_axis_name():
    mesh = grid()
    x, columns = put(X, mesh, "a", "b"), NamedSharding(mesh, P("b"))
    f = jax.vmap(lambda x: layers(lax.with_sharding_constraint(x, columns)), spmd_axis_name="a")
    same(jax.jit(jh.plant(f))({"h": jh.at[3, 2].set(0)}, x), jnp.array(X + 3).at[3].set(0))
    mapped = jax.shard_map(layers, mesh=mesh, in_specs=P("b"), out_specs=P("b"))
    with refused("'h'", "`spmd_axis_name`", "inside the `shard_map`"):
        jax.jit(jh.reap(jax.vmap(mapped, spmd_axis_name="a")))(x)


def test_an_invariant_site_takes_no_plant_or_gradient_per_device():
    f = on_devices(lambda x: x + clobber(lax.psum(x, "d")))
    same(jh.plant(f)({"h": 1.0}, X), X + 1)
    for plant in (X[:, None], jh.at[0].set(0), lambda h: h + lax.axis_index("d")):
        with refused("Site 'h' (sown at ", "same on every lane of a `shard_map`", "inside the map"):
            jh.plant(f)({"h": plant}, X)
    with refused("'h'", "same on every lane"):
        jh.reap_grads(lambda x: f(x).sum())(X)


@checks
def test_devices_may_take_different_paths(check_vma):
    def f(x):
        n = lax.axis_index("d")
        lax.cond(n % 2 == 0, lambda: clobber(jnp.float32(5), "even"), lambda: jnp.float32(0))
        return lax.while_loop(lambda h: h[0, 0] < 8, lambda h: append(h + 4), x)

    reaps = jax.jit(jh.reap(on_devices(f, check_vma=check_vma), capacity=2, reduce=jnp.min))(X)
    same(reaps["even"], [5, 0, 5, 0])
    same((reaps["h"].count, reaps["h"].values), ([2, 1, 0, 0], [[4, 8], [8, 0], [0, 0], [0, 0]]))


def test_an_unreduced_site():
    mesh = line(AxisType.Explicit)

    def f(x):
        partial = lax.pcast(x.sum(0), "d", to="unreduced")
        return lax.psum(clobber(partial), "d")

    g = jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=P())
    with refused("'h'", "unreduced"):
        jax.jit(jh.reap(g))(put(X, mesh, "d"))
    same(jax.jit(jh.call_and_reap(g, blocklist="h"))(put(X, mesh, "d"))[0], X.sum(0))


HOW = {
    "log": {},
    "select": {"select": {"h": jh.at[1]}},
    "window": {"select": {"h": jh.at[[2, 0]]}},
    "capacity": {"capacity": 2},
}


@pytest.mark.sample(1)
@kinds
@pytest.mark.parametrize("how", HOW)
@pytest.mark.parametrize("mapped", [False, True])
def test_reaps_stay_sharded_and_nothing_is_gathered(kind, how, mapped):
    mesh = line(kind)
    f = on_devices(layers, mesh) if mapped else layers
    options = dict(HOW[how])
    if mapped and "select" in options:
        options["select"] = {"h": jh.at[:, *options["select"]["h"].arrays]}
    x = put(normal(8, 4), mesh, "d")
    with jax.set_mesh(mesh):
        program = compiled(jh.reap_grads(lambda x: (f(x) * x).sum(), **options), x)
        results = program(x)
    assert "all-gather" not in program.as_text()
    assert "all-to-all" not in program.as_text()
    for reaps in results[1:]:
        assert not jax.tree.leaves(reaps["h"])[0].sharding.is_fully_replicated


@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "plant",
    [
        0.0,
        np.ones((3, 4, 4)),
        lambda h: 0 * h + 1,
        lambda h: np.ones(4),
        jh.at[2].set(1.0),
        jh.at[2, 1].add(1.0),
        jh.at[[2], :, [1]].set(1.0),
        jh.at[2, [0, 3]].multiply(2.0),
        jh.at[2, 1:].map(jnp.sin),
    ],
)
@pytest.mark.parametrize("f", [layers, jax.jit(layers)])
@pytest.mark.parametrize("context", [True, False])
def test_plants_under_explicit_axes_keep_the_sharding(plant, f, context):
    mesh = line(AxisType.Explicit)
    x, want = put(X, mesh, "d"), jh.plant(f)({"h": plant}, X)
    with jax.set_mesh(mesh if context else None):
        out = jh.plant(f)({"h": plant}, x)
    same(out, want)
    assert out.sharding.is_equivalent_to(x.sharding, 2)


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "index", [np.s_[1], np.s_[1:, 2], np.s_[[0, 2], [1, 2]], np.s_[:, 1:3], np.s_[:, :, 0]], ids=str
)
@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("context", [True, False])
def test_select_and_vmap_under_explicit_axes(index, batched, context):
    mesh, f = line(AxisType.Explicit), jax.vmap(layers) if batched else layers
    constant = jax.vmap(lambda x: clobber(1.0, "constant"))
    run = jh.harvest(lambda x: (clobber(f(x), "last"), constant(x)), select={"h": jh.at[index]})
    plants = {"h": jh.at[1].add(1.0)}
    with jax.set_mesh(mesh if context else None):
        got = run(plants, put(X, mesh, "d"))
    same(got, run(plants, X))


def test_an_inner_jit_keeps_its_shardings_and_donation():
    columns = NamedSharding(line(), P(None, "d"))
    f = jax.jit(layers, out_shardings=columns, donate_argnums=0)
    x = put(X, line(), None, "d")
    out, reaps = jh.call_and_reap(f)(x)
    assert out.sharding == columns
    assert x.is_deleted()
    same(reaps["h"][0], X + 1)


@pytest.mark.slow
@pytest.mark.parametrize("to_auto", [True, False])
@jitted_or_not
def test_sites_where_the_kind_of_the_mesh_axes_changes(wrap, to_auto):
    def inner(x):
        if to_auto:
            return jax.sharding.auto_axes(lambda x: append(2 * x), out_sharding=P("d"))(x)
        return jax.sharding.explicit_axes(lambda x: append(2 * x), in_sharding=(P("d"),))(x)

    def run(inner, x):
        def f(x):
            return loop(inner, inner(append(x)), 2).sum()

        plants = {"h": jh.at[2].map(jnp.sin).at[1, :, 0].add(1.0)}
        return (
            jh.harvest(f)(plants, x),
            jh.reap(f, select={"h": jh.at[3]}, reduce=lambda h: h.sum(1))(x),
            jh.reap_grads(f, capacity=3)(x),
            jh.plant(f)({"h": np.ones((4, 4, 1))}, x),
        )

    want = run(lambda x: append(2 * x), X)
    mesh = line(AxisType.Explicit if to_auto else AxisType.Auto)
    with jax.set_mesh(mesh):
        same(wrap(lambda x: run(inner, x))(put(X, mesh, "d")), want, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.sample(1)
@jitted_or_not
def test_gradients_on_an_explicit_mesh_that_is_not_set(wrap):
    mesh = line(AxisType.Explicit)
    loss = lambda x: lax.psum((jh.sow(x, "h") ** 2).sum(), "d")  # noqa: E731
    f = jax.shard_map(loss, mesh=mesh, in_specs=P("d"), out_specs=P())
    same(wrap(jh.reap_grads(f))(put(X, mesh, "d"))[2], {"h": 2 * X[:, None]})


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("options", [{"capacity": 3}, {"select": {"h": jh.at[:, [1, 0]]}}])
def test_lanes_of_an_explicit_axis_may_take_different_numbers_of_steps(options):
    mesh = line(AxisType.Explicit)

    def step(h):
        return lax.cond(h[0] < 4, lambda h: append(h + 4), lambda h: h + 4, h)

    def run(x):
        f = jax.vmap(lambda x: lax.while_loop(lambda h: h[0] < 8, step, x))
        return jh.harvest(f, **options)({"h": jh.at[:, 0, 1].add(0.5)}, x)

    want = run(X)
    with jax.set_mesh(mesh):
        same(jax.jit(run)(put(X, mesh, "d")), want)


def test_a_custom_rule_on_devices_in_a_checkpoint_without_jit():
    double = jax.custom_vjp(lambda x: jh.sow(2 * x, "h"))
    double.defvjp(lambda x: (double(x), None), lambda _, ct: (3 * ct,))
    run = jh.call_and_reap(jax.checkpoint(on_devices(double)))
    same(run(X), (2 * X, {"h": 2 * X[:, None]}))
    same(jax.vmap(run)(X[None])[0], 2 * X[None])
    same(jax.grad(lambda x: run(x)[0].sum() + run(x)[1]["h"].sum())(X), np.full_like(X, 3 + 2))


@jitted_or_not
@pytest.mark.parametrize("order", [1, -1])
def test_layers_on_different_devices_without_jit(wrap, order):
    layer = wrap(lambda h: 2 * append(h))

    def f(h):
        for place in [*jax.devices()[:2], NamedSharding(line(), P("d"))][::order]:
            h = layer(jax.device_put(h, place))

    same(jh.reap(f)(X), {"h": np.stack([X, 2 * X, 4 * X])})
    same(jh.reap(f, reduce=jnp.max)(X), {"h": [15, 30, 60]})
