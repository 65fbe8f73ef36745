"""A handler gets the equations that its key means, or the call is refused."""

import cloudpickle
import jax
import jax.numpy as jnp
import pytest
from helpers import jitted_or_not, refused, same
from jax import lax
from jax.extend.core import Primitive
from jax.sharding import PartitionSpec as P

import jaxharvest as jh


def make(name):
    primitive = Primitive(name)
    primitive.def_impl(lambda x: x)
    primitive.def_abstract_eval(lambda x: x)
    return primitive


mark_p, REGISTRY = make("mark"), {"hidden": make("hidden")}


def marked(x):
    return mark_p.bind(x)


def hidden(x):
    return REGISTRY["hidden"].bind(x)


def counting(primitive):
    return lambda n, *xs, **params: (primitive.bind(*xs, **params), n + 1)


def doubling(n, x, **_):
    return 2 * x, n + 1


def on_devices(f, check_vma=True, out=P()):  # noqa: B008
    def mapped(x):
        mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Explicit,))
        x = jax.device_put(x, jax.NamedSharding(mesh, P("d")))
        return jax.shard_map(f, mesh=mesh, in_specs=P("d"), out_specs=out, check_vma=check_vma)(x)

    return mapped


def total(x):
    return lax.psum(x, "d")


@pytest.mark.sample(1)
@jitted_or_not
@pytest.mark.parametrize("key", ["psum", lax.psum_p])
@pytest.mark.parametrize(
    "f",
    [
        on_devices(total),
        on_devices(total, check_vma=False),
        on_devices(lambda x: lax.pmean(x, "d")),
        on_devices(lambda x: total(lax.pcast(x, "d", to="unreduced"))),
        jax.pmap(total, "d"),
        jax.vmap(total, axis_name="d"),
    ],
)
def test_psum_whatever_jax_binds_for_it(f, key, wrap):
    def doubled(n, x, *, axes, axis_index_groups):
        return 2 * lax.psum_p.bind(x, axes=axes, axis_index_groups=axis_index_groups), n + 1

    x = jnp.arange(4.0)
    same(wrap(jh.handle(f, {key: doubled}))(0, x), (2 * f(x), 1))


def test_a_variant_goes_to_its_own_handler_first_and_may_be_recomputed():
    again = lambda n, x, axes, **_: (lax.psum(x, axes), n + 10)  # noqa: E731
    f, x = on_devices(total), jnp.arange(4.0)
    same(jh.handle(f, {"psum": again})(0, x), ([6], 10))
    same(jh.handle(f, {"psum": counting(lax.psum_p), "psum_invariant": again})(0, x), ([6], 10))


def test_all_gather():
    f = on_devices(lambda x: lax.all_gather(x, "d", tiled=True, to="invarying"))
    same(
        jh.handle(f, {"all_gather": counting(lax.all_gather_p)})(0, jnp.arange(4.0)),
        ([0, 1, 2, 3], 1),
    )


@jitted_or_not
@pytest.mark.parametrize(
    ("name", "f", "other"),
    [
        ("pow", lambda x: jnp.pow(x, 2), "integer_pow"),
        ("reduce", lambda x: lax.reduce(x, 0.0, lax.add, [0]), "reduce_sum"),
        (
            "reduce_window",
            lambda x: lax.reduce_window(x, 0.0, lax.add, [2], [1], "SAME"),
            "reduce_window_sum",
        ),
        ("debug_callback", lambda x: jax.debug.print("{}", x), "debug_print"),
        ("threefry2x32", lambda x: jax.random.normal(jax.random.key(0)), "random_bits"),
    ],
)
def test_a_handler_that_only_a_substitute_would_reach(name, f, other, wrap):
    with refused(f"`{name}` never runs", f"binds `{other}`", "test_handler_keys.py"):
        jh.handle(wrap(f), {name: doubling})(0, jnp.ones(2))


def test_a_substitute_beside_the_primitive_or_with_its_own_handler():
    f, x = lambda x: x**2 + x**0.5, jnp.array(4.0)
    with refused("`pow` never runs", "binds `integer_pow`", "test_handler_keys.py"):
        jh.handle(f, {"pow": counting(lax.pow_p)})(0, x)
    each = {"pow": counting(lax.pow_p), "integer_pow": counting(lax.integer_pow_p)}
    same(jh.handle(f, each)(0, x), (18, 2))
    with refused("`scatter` never runs", "binds `scatter-add`"):
        jh.handle(lambda x: x.at[0].set(1).at[1].add(1), {"scatter": counting(lax.scatter_p)})(
            0, jnp.ones(2)
        )
    both = {"pow": doubling, "integer_pow": doubling}
    same(jh.handle(lambda x: x**2, both)(0, jnp.array(4.0)), (8, 1))


@pytest.mark.parametrize(
    "name", ["pmean", "psum_scatter", "dot", "remat", "zeros_like", "broadcast_to"]
)
def test_a_name_that_jax_never_binds(name):
    with refused(name, "binds"):
        jh.handle(jnp.sin, {name: doubling})


def test_after_cloudpickle():
    local_p, twin_p = make("local"), make("local")

    def copy(f, key):
        return cloudpickle.loads(cloudpickle.dumps(jh.handle(f, {key: doubling})))

    for f, key in [
        (jnp.sin, lax.sin_p),
        (marked, mark_p),
        (lambda x: mark_p.bind(x), mark_p),
        (lambda x: local_p.bind(x), local_p),
        (hidden, "hidden"),
    ]:
        same(copy(f, key)(0, 1.0), (2, 1))
        same(cloudpickle.loads(cloudpickle.dumps(copy(f, key)))(0, 1.0), (2, 1))
    for f, key in [(hidden, REGISTRY["hidden"]), (lambda x: twin_p.bind(x), local_p)]:
        with refused("was pickled", f"by the name {key.name!r}"):
            copy(f, key)(0, 1.0)
    with refused("was pickled", "by the name 'sin'"):
        jh.handle(jnp.sin, cloudpickle.loads(cloudpickle.dumps({lax.sin_p: doubling})))(0, 1.0)
