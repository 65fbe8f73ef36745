import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, clobber, compilations, count_to, layers, refused
from jax import ShapeDtypeStruct as Spec

import jaxharvest as jh


def model(xs, *, gain):
    xs = jh.sow({"x": xs * gain, "n": 1}, "z/first")
    return jh.nest(jax.vmap(layers), scope="blocks")(xs["x"].astype(jnp.bfloat16))


def test_sites_describe_what_reap_returns_in_program_order():
    sites = jh.sites(model)(jnp.ones((5, 2)), gain=2.0)
    assert list(sites) == ["z/first", "blocks/h"]
    first, h = sites.values()
    assert isinstance(h, jh.Site)
    assert first.spec == {"x": Spec((5, 2), np.float32), "n": Spec((), np.int32)}
    assert (first.axes, first.mode, first.nbytes) == ((), "strict", 44)
    assert first.source == f"{__file__}:{model.__code__.co_firstlineno + 1}"
    assert h.spec == Spec((5, 3, 2), jnp.bfloat16)
    assert (h.axes, h.mode, h.nbytes) == (("vmap", "append"), "append", 60)


def test_sites_computes_nothing():
    with compilations() as events, jax.checking_leaks():
        sites = jh.sites(model)(Spec((2**20, 2**20), np.float32), gain=np.ones(1))
    assert not events
    assert sites["blocks/h"].nbytes == 6 * 2**40


def test_symbolic_dimensions():
    batch, length = jax.export.symbolic_shape("b, t")
    sites = jh.sites(jax.vmap(lambda xs: jax.lax.map(append, xs)))(
        Spec((batch, length, 2), np.float32)
    )
    assert sites["h"].spec.shape == (batch, length, 2)
    assert sites["h"].nbytes == 8 * batch * length
    assert "float32[b,t,2]" in str(sites)


def test_python_arguments_stay_static():
    def f(size, config, name):
        assert list(config) == ["b", "a"]
        return jh.sow(jnp.ones(size), name)

    assert jh.sites(f)(3, {"b": 1, "a": 2}, "h")["h"].spec.shape == (3,)


@pytest.mark.parametrize(
    ("options", "axes"),
    [
        ({"select": {"h": jh.at[:, 1]}}, ("vmap",)),
        ({"select": {"h": jh.at[0, [1, 2], 0]}}, ("append",)),
        ({"reduce": jnp.sum}, ("vmap", "append")),
        ({"capacity": 7}, ("vmap", "append")),
    ],
)
def test_options_apply_as_in_reap(options, axes):
    f, xs = jax.vmap(layers), jnp.ones((5, 2))
    site = jh.sites(f, **options)(xs)["h"]
    want = jax.eval_shape(jh.reap(f, **options), xs)["h"]
    assert jax.tree.structure(site.spec) == jax.tree.structure(want)
    assert (jax.tree.leaves(site.spec), site.axes) == (jax.tree.leaves(want), axes)


def test_what_cannot_be_reaped_is_still_listed():
    def f(x):
        return count_to(x), clobber(jnp.ones(2), "mixed"), clobber(jnp.ones((4, 3), int), "mixed")

    sites = jh.sites(f)(jnp.int32(3))
    assert [(site.spec, site.nbytes) for site in sites.values()] == [(None, None)] * 2
    assert sites["h"].axes == ("append",)
    assert [line.split("  /")[0].split() for line in str(sites).splitlines()] == [
        ["site", "mode", "shape", "axes", "bytes", "source"],
        ["h", "append", "[?]", "of", "int32[]", "append", "?"],
        ["mixed", "clobber", "float32[2]", "?"],
        ["int32[4,3]"],
    ]


def test_sites_refuses_what_is_wrong_in_any_harvest():
    with refused("'h'", "strict"):
        jh.sites(lambda x: jh.sow(jh.sow(x, "h"), "h"))(1.0)
    with refused("'typo' in `allowlist`"):
        jh.sites(layers, allowlist="typo")(1.0)


def test_names_stay_text_in_html():
    page = jh.sites(lambda x: jh.sow({"<i>": x}, "<script>&"))(1.0)._repr_html_()
    assert "&lt;script&gt;&amp;" in page
    assert "<script" not in page
    assert "<i>" not in page
