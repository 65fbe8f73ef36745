import re
from xml.etree import ElementTree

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


def listed(names, wide=()):
    return jh.sites(lambda: [jh.sow(jnp.ones(1 + (name in wide)), name) for name in names])()


def printed_paths(sites):
    return [line.split()[0] for line in str(sites).splitlines()[1:]]


def expanded(path):
    if not (braces := re.search(r"\{(.*?)\}", path)):
        return [path]
    runs = [[int(n) for n in run.split("..")] for run in braces[1].split(",")]
    numbers = [n for run in runs for n in range(run[0], run[-1] + 1)]
    return [p for n in numbers for p in expanded(path.replace(braces[0], str(n), 1))]


def test_repeated_layers_share_a_row():
    names = [f"model/layers/{i}{part}" for i in range(30) for part in ("/attn", "/mlp", "")]
    sites = listed(["embed", *names, "head"])
    assert list(sites) == ["embed", *names, "head"]
    layers = "model/layers/{0..29}"
    assert printed_paths(sites) == ["embed", f"{layers}/attn", f"{layers}/mlp", layers, "head"]


@pytest.mark.parametrize(
    ("names", "wide", "want"),
    [
        (["h/0", "h/1"], [], ["h/0", "h/1"]),
        (["b_2", "b_0", "b_1", "b"], [], ["b_{0..2}", "b"]),
        ([f"h/{i}" for i in range(7)], ["h/4"], ["h/{0..3,5,6}", "h/4"]),
        (["h01", "h02", "h03"], [], ["h01", "h02", "h03"]),
        ([f"{i}/e{j}" for i in range(3) for j in range(4)], [], ["{0..2}/e{0..3}"]),
    ],
)
def test_only_sites_that_are_alike_share_one(names, wide, want):
    assert printed_paths(listed(names, wide)) == want


def test_the_rows_stand_for_each_site_once_with_its_own_shape():
    rng = np.random.default_rng(0)
    every = [f"a{i}{tail}" for i in range(5) for tail in ("", *(f"/{j}" for j in range(12)))]
    for _ in range(8):
        names = [name for name in every if rng.random() < 0.8]
        wide = {name for name in names if rng.random() < 0.2}
        rows = [line.split() for line in str(listed(names, wide)).splitlines()[1:]]
        assert len(rows) < len(names)
        got = [(name, shape) for path, _, shape, *_ in rows for name in expanded(path)]
        assert sorted(got) == sorted((n, f"float32[{1 + (n in wide)}]") for n in names)


def test_a_pattern_filters():
    x = jnp.ones((5, 2))
    assert list(jh.sites(model, "**/h")(x, gain=1.0)) == ["blocks/h"]
    assert list(jh.sites(model, pattern=["z/*", "*/h"])(x, gain=1.0)) == ["z/first", "blocks/h"]
    with refused("'block/h'", "matches no site", "'blocks/h'"):
        jh.sites(model, "block/h")(x, gain=1.0)
    with refused("takes a pattern", "jh.sites(f)(x)"):
        jh.sites(model, x)
    with refused("both a pattern and an `allowlist`"):
        jh.sites(model, "*", allowlist="*")


def html_tree(sites):
    """Each path with whether it is open and what is inside it, or alone if it has nothing."""

    def node(element):
        path = next(element.iter("span")).text
        if element.tag == "div":
            return path
        return path, "open" in element.attrib, [node(child) for child in element[1]]

    page = ElementTree.fromstring(sites._repr_html_().replace("<details open", '<details open=""'))
    return [node(element) for element in page[1:]]


def test_in_a_notebook_it_is_a_tree():
    names = [f"net/h/{i}{part}" for i in range(4) for part in ("/attn/q", "/mlp", "")]
    layers = "net/h/{0..3}"
    assert html_tree(listed([*names, "net/head", "loss"])) == [
        ("net", True, [(layers, True, [f"{layers}/attn/q", f"{layers}/mlp"]), "net/head"]),
        "loss",
    ]
    assert html_tree(jh.sites(lambda: None, missing="ignore")()) == []


def test_a_large_tree_starts_closed():
    sites = listed([f"net/{a}/{b}" for a in "abcdefgh" for b in "abcdefgh"])
    ((_, is_open, inside),) = html_tree(sites)
    assert is_open
    assert [(is_open, len(leaves)) for _, is_open, leaves in inside] == [(False, 8)] * 8
    assert "(64 sites)" in sites._repr_html_()
