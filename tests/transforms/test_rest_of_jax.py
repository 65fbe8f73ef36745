"""Each construct in the table of docs/transformations.md works or is refused, as it says."""

import contextlib
import pathlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, count_to, jitted_or_not, layers, loop, refused, same
from jax import lax
from jax.experimental import checkify, io_callback, pallas, sparse
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

X = jnp.array([1.0, 2.0, 3.0, 4.0])


def site(x):
    return clobber(2 * x)


def with_jvp(x):
    f = jax.custom_jvp(site)
    f.defjvp(lambda xs, dots: (f(*xs), 2 * dots[0]))
    return f(x)


def with_vjp(x):
    f = jax.custom_vjp(site)
    f.defvjp(lambda x: (f(x), None), lambda _, g: (2 * g,))
    return f(x)


def with_vmap_rule(x):
    f = jax.custom_batching.custom_vmap(site)
    f.def_vmap(lambda size, batched, x: (2 * x, True))
    return f(x)


def with_ref(x):
    ref = jax.new_ref(x)

    def step(i, _):
        ref[...] = site(ref[...])

    lax.fori_loop(0, 1, step, None)
    return jax.freeze(ref)


def with_kernel(x):
    def kernel(x_ref, out_ref):
        out_ref[...] = site(x_ref[...])

    return pallas.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)(x)


def with_check(x):
    def f(x):
        checkify.check(x[0] > 0, "negative")
        return loop(site, x, 1)

    return checkify.checkify(f)(x)[1]


def with_callback(x):
    def step(x):
        return site(
            io_callback(lambda x: x, jax.ShapeDtypeStruct(x.shape, x.dtype), x, ordered=True)
        )

    return loop(step, x, 1)


def with_sampler(x):
    return loop(lambda x: site(x + 0 * jax.random.gamma(jax.random.key(0), x)), x, 1)


def with_compile_time_eval(x):
    with jax.ensure_compile_time_eval():
        return jax.jit(site)(X)


def flagged(flag, f):
    def run(x):
        if flag not in jax.config.values:
            pytest.skip(f"This JAX has no flag {flag}.")
        with flag_on(flag):
            return f(x)

    return run


@contextlib.contextmanager
def flag_on(flag):
    jax.config.update(flag, True)
    try:
        yield
    finally:
        jax.config.update(flag, False)


def sharded(x):
    mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType.Auto,))
    return jax.shard_map(site, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)


# Each doubles X, by way of one site.
CONSTRUCTS = {
    "jit": jax.jit(site),
    "scan": lambda x: loop(site, x, 1),
    "fori_loop": lambda x: lax.fori_loop(0, 1, lambda _, x: site(x), x),
    "while_loop": lambda x: lax.while_loop(
        lambda s: s[0], lambda s: (False, site(s[1])), (True, x)
    )[1],
    "cond": lambda x: lax.cond(x[0] > 0, site, lambda x: x, x),
    "switch": lambda x: lax.switch(1, [lambda x: x, site], x),
    "checkpoint": jax.checkpoint(site, prevent_cse=(True,)),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "vmap": jax.vmap(site),
    "shard_map": sharded,
    "pmap": jax.pmap(site),
    "jvp": lambda x: jax.jvp(site, (x,), (x,))[0],
    "grad": lambda x: jax.grad(lambda x: (site(x).sum(), site(x)), has_aux=True)(x)[1],
    "custom_root": lambda x: lax.custom_root(
        lambda y: y - 2 * x, x, lambda f, y: site(x), lambda g, y: y
    ),
    "associative_scan": lambda x: lax.associative_scan(
        lambda a, b: site(a + b), jnp.stack([x, 0 * x])
    )[1],
    "custom_linear_solve": lambda x: lax.custom_linear_solve(
        lambda y: y / 2, x, lambda _, y: site(y), symmetric=True
    ),
    "custom_vmap": with_vmap_rule,
    "linear_call": lambda x: jax.custom_derivatives.linear_call(
        lambda _, x: site(x), lambda _, g: 2 * g, (), x
    ),
    "pallas_call": with_kernel,
    "ensure_compile_time_eval": jax.jit(with_compile_time_eval),
    "new_ref": with_ref,
    "io_callback": with_callback,
    "checkify": with_check,
    "random.gamma": with_sampler,
    "sparse.sparsify": lambda x: sparse.sparsify(lambda m, x: site(m @ x))(sparse.eye(4), x),
    "jax_custom_jvp3": flagged("jax_custom_jvp3", with_jvp),
    "jax_custom_vjp3": flagged("jax_custom_vjp3", with_vjp),
    "jax_remat3": flagged("jax_remat3", lambda x: jax.checkpoint(site)(x)),
    "jax_scan3": flagged("jax_scan3", lambda x: lax.map(site, x[None])[0]),
}


def documented():
    page = (pathlib.Path(__file__).parents[2] / "docs" / "transformations.md").read_text()
    rows = re.findall(r"^\| (`.*`) +\| (works|refused) ", page, re.M)
    return {name: status for names, status in rows for name in re.findall("`(.*?)`", names)}


def test_the_table_lists_what_is_tested():
    assert documented().keys() == CONSTRUCTS.keys()


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", CONSTRUCTS)
@jitted_or_not
def test_each_construct_is_as_documented(wrap, name):
    f = CONSTRUCTS[name]
    run = wrap(lambda x: jh.harvest(f, reduce=jnp.sum)({"h": lambda h: h + 1}, x))
    if documented()[name] == "refused":
        with refused("Site 'h' (sown at ", name):
            run(X)
    elif name == "associative_scan":  # It calls its function on slices of its own choosing.
        same(run(X)[0], 2 * X + 1)
    else:
        out, reaps = run(X)
        same((out, reaps["h"].sum()), (2 * X + 1, 24))


@pytest.mark.parametrize(
    "name", ["custom_root", "custom_linear_solve", "jax_custom_jvp3", "jax_custom_vjp3"]
)
def test_high_level_primitives_keep_their_derivative(name):
    f = CONSTRUCTS[name]
    same(jax.grad(lambda x: jh.call_and_reap(f)(x)[0].sum())(X), [2] * 4)
    same(jax.grad(lambda x: jh.reap(f)(x)["h"].sum())(X), [2] * 4)
    same(jh.call_and_reap(jax.grad(lambda x: f(x).sum()))(X), ([2] * 4, {"h": 2 * X}))
    same(jh.reap(jax.vmap(f))(jnp.stack([X, -X])), {"h": jnp.stack([2 * X, -2 * X])})


@pytest.mark.parametrize("name", ["jax_remat3", "jax_scan3", "custom_vmap", "linear_call"])
@pytest.mark.parametrize(
    "inner",
    [lambda f: jax.grad(lambda x: jnp.sin(f(x)).sum()), lambda f: lambda x: jax.vmap(f)(x[None])],
    ids=["grad", "vmap"],
)
def test_what_is_refused_drops_or_repeats_no_site_under_an_inner_transformation(name, inner):
    f = inner(CONSTRUCTS[name])
    try:
        jax.eval_shape(f, X)
    except (ValueError, NotImplementedError):
        pytest.skip("JAX cannot transform this construct.")
    with refused("Site 'h'", name):
        jh.reap(f)(X)


def test_site_free_high_level_primitives_are_left_alone():
    for flag in ("jax_remat3", "jax_custom_vjp3"):
        with flag_on(flag):
            f = jax.grad(lambda x: jax.checkpoint(jnp.sin)(site(x)).sum())
            same(jh.call_and_reap(f)(X), (2 * jnp.cos(2 * X), {"h": 2 * X}))


def test_refs_callbacks_and_prints_run_once_and_in_order():
    calls, total = [], jax.new_ref(0.0)

    def step(x):
        jax.debug.callback(calls.append, x, ordered=True)
        total[...] += x
        return append(x + 1)

    same(jax.jit(jh.reap(lambda x: loop(step, x, 3)))(1.0), {"h": [2, 3, 4]})
    jax.effects_barrier()
    same((tuple(calls), total[...]), ((1, 2, 3), 6))


def test_checkify_outside_sees_checks_in_a_harvest_under_vmap():
    def f(x):
        return lax.cond(x > 0, lambda: site(x), lambda: (checkify.check(x > -5, "low"), x)[1])

    error, reaps = checkify.checkify(jh.reap(jax.vmap(f)))(jnp.array([1.0, -9.0]))
    assert "low" in error.get()
    same(reaps, {"h": [2, 0]})


def test_checkify_inside_keeps_the_lanes_of_a_vmap():
    def f(x):
        return lax.cond(x > 0, lambda: site(jnp.log(x)), lambda: site(jnp.sqrt(x + 5)))

    checked = checkify.checkify(jax.vmap(f), checkify.nan_checks)
    (error, _), reaps = jh.call_and_reap(checked)(jnp.array([1.0, -9.0]))
    assert "nan" in error.get()
    same(reaps["h"][0], 0)


def test_checkify_inside_would_repeat_a_condition_and_is_refused():
    with refused("'h'", "condition of a `while_loop` under `checkify`"):
        jh.reap(
            checkify.checkify(lambda: lax.while_loop(lambda i: clobber(i) < 2, lambda i: i + 1, 0))
        )()


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "plants"),
    [
        ({}, {}),
        ({"capacity": 2}, {"h": lambda h: 2 * h}),
        ({"select": {"h": jh.at[:, 1]}}, {"h": jh.at[:, 0].add(1.0)}),
        (
            {"select": {"h": jh.at[:, 1:, -1]}, "reduce": jnp.sum},
            {"h": jh.at[0, [1], [-1]].set(1.0)},
        ),
    ],
)
def test_export_with_symbolic_shapes(options, plants):
    def f(xs):
        model = jax.vmap(lambda xs: lax.map(lambda x: append(clobber(x, "last") + 1), xs))
        return jh.harvest(model, **options)(plants, xs)

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, t, d"), np.float32)
    exported = jax.export.deserialize(jax.export.export(jax.jit(f))(spec).serialize())
    for shape in ((1, 2, 1), (2, 3, 4)):
        xs = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
        same(exported.call(xs), f(xs))


def test_disable_jit_runs_loops_as_python_does():
    with jax.disable_jit():
        same(jh.harvest(jax.jit(layers))({"h": jh.at[1].set(7.0)}, 0.0), (8, {"h": [1, 7, 8]}))
        same(jh.reap(count_to, capacity=3)(2)["h"].values, [1, 2, 0])
        same(jh.reap(jax.vmap(layers))(jnp.zeros(1)), {"h": [[1, 2, 3]]})


@pytest.mark.slow
@pytest.mark.sample(1)
@jitted_or_not
def test_x64(wrap):
    def f(x):
        return count_to(2, lambda i: i + 0 * layers(x).astype(int))

    with jax.enable_x64():
        x = jnp.float64(1e-12)
        plants = {"h": jh.at[np.array([1]), 0].add(1e-13).at[0, 1].map(lambda h: h)}
        reaped = wrap(jh.harvest(jax.vmap(f), capacity=2))(plants, x[None].repeat(2))[1]["h"]
        assert (reaped.values.dtype, reaped.count.dtype, reaped.steps.dtype) == (
            "float64",
            "int32",
            "int32",
        )
        same(reaped.values[:, 0, 0] - 1, [1e-12, 1.1e-12], rtol=1e-15)
        grads = wrap(jh.reap_grads(layers, select={"h": jh.at[[1]]}))(x)[2]
        assert grads["h"].dtype == np.float64
        gradient = wrap(jh.plant(jax.grad(layers)))({"h": jh.at[1].multiply(3.0)}, x)
        same(gradient, 3)


def test_scopes_metadata_and_source_lines_survive():
    def f(x):
        with jax.named_scope("block"), set_xla_metadata(colour="red"):
            return loop(lambda h: append(jnp.sin(h)), x, 2)

    text = jax.jit(jh.reap(jax.jit(f))).lower(X).as_text(debug_info=True)
    assert 'colour = "red"' in text
    assert "block/while/body" in text
    assert "test_rest_of_jax.py" in text


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("use_tracer", [False, True])
def test_a_value_that_is_sparse_under_sparsify(use_tracer):
    f = sparse.sparsify(lambda m: clobber(m * 2) @ X, use_tracer=use_tracer)
    out, reaps = jh.harvest(f)({"h": lambda m: m * 3}, sparse.eye(4))
    same((out, reaps["h"].todense()), (6 * X, 6 * np.eye(4)))
    same(jh.reap(f)(sparse.eye(4))["h"].todense(), 2 * np.eye(4))


@pytest.mark.slow
@pytest.mark.parametrize(
    "strictly",
    [
        jax.checking_leaks,
        lambda: jax.enable_checks(True),
        lambda: jax.numpy_rank_promotion("raise"),
        lambda: jax.numpy_dtype_promotion("strict"),
    ],
    ids=["leaks", "checks", "ranks", "dtypes"],
)
def test_jaxs_debugging_modes_find_nothing(strictly):
    def loss(x):
        cell = jax.checkpoint(lambda x: loop(jax.jit(lambda h: append(h + 1)), x, 3))
        return (cell(x) ** 2).sum() + layers(x).sum()

    def run(xs):
        edit = jh.at[:, [1], [0]].add(2.0).at[0, 1:].multiply(2).at[1, [0, 1]].map(jnp.sin)
        harvest = jh.harvest(jax.vmap(jax.grad(loss)), select={"h": jh.at[:, [0, 2]]})
        return harvest({"h": edit}, xs), jh.reap_grads(loss, capacity=2)(xs[0])

    xs = jnp.ones((2, 2))
    with strictly():
        got = jax.jit(lambda xs: run(xs))(xs)
    same(got, jax.jit(run)(xs))
