"""Arguments, options and results of the four inversions."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same
from jacobians import check, log_det, matrix, points
from jax import lax, nn
from jax.scipy import special

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = jnp.array([0.3, -0.7, 1.1, 0.9])
W = jnp.float32(matrix(4, 4))
Pair = collections.namedtuple("Pair", "a b")


def coupling(x):
    a, b = jnp.split(x, 2)
    return jnp.concatenate([a, b * jnp.exp(a) + a.sum()])


# Layouts


@jitted_or_not
def test_the_three_inversions_agree(wrap):
    y, ldj = coupling(X), X[:2].sum()
    same(wrap(jh.inverse(coupling))(y), X)
    same(wrap(jh.ildj(coupling))(y), -ldj)
    same(wrap(jh.inverse_and_ildj(coupling))(y), (X, -ldj))


def test_pytrees_and_several_arguments():
    def f(state, pair):
        return (pair.b * jnp.exp(state["s"]), {"u": state["s"] + pair.a.sum()}), jnp.sinh(pair.a)

    check(f, {"s": points()}, Pair(points(2), points(3, seed=1)))


def test_outputs_come_as_one_tuple_or_one_by_one():
    inverse = jh.inverse(lambda a, b: (a + b, b), 0.0, 0.0)
    same([inverse(3.0, 1.0), inverse((3.0, 1.0))], [(2.0, 1.0)] * 2)


@pytest.mark.parametrize("example", [jnp.zeros((2, 2)), jax.ShapeDtypeStruct((2, 2), jnp.float32)])
def test_an_example_gives_the_shape_of_the_input(example):
    same(jh.inverse(lambda x: x.T.ravel(), example)(X), X.reshape(2, 2).T)


def test_nothing_broadcasts():
    with refused("shapes [(3, 4)]", "returns [(4,)]", "event_ndims"):
        jh.inverse(jnp.exp, X)(jnp.ones((3, 4)))
    with refused("shapes [(2, 2)]", "example arguments"):
        jh.inverse(jnp.ravel)(jnp.ones((2, 2)))


@pytest.mark.slow
def test_keywords_may_be_anything():
    def f(x, *, layers, activation, name):
        for layer in layers:
            x = activation(layer[name] @ x)
        return x

    kwargs = dict(layers=[{"w": W}, {"w": np.eye(4)}], activation=jnp.sinh, name="w")
    same(jh.inverse(f)(f(X, **kwargs), **kwargs), X, 1e-5)


def test_a_keyword_may_share_its_name_with_an_option():
    same(jh.inverse(lambda x, domain, f: domain * x + f)(7.0, domain=2.0, f=1.0), 3.0)


def test_a_key_is_carried_along():
    f = lambda x, key: (x + jax.random.normal(key, x.shape), key)  # noqa: E731
    x, key = jh.inverse(f)(*f(X, jax.random.key(1)))
    same(x, X)
    assert key == jax.random.key(1)


def test_an_empty_array_is_carried_along():
    f = lambda x, e: (jnp.exp(x), jnp.tanh(e))  # noqa: E731
    same(jh.inverse_and_ildj(f)(*f(X, X[:0])), ((X, X[:0]), -X.sum()))


# Input as people give it


@pytest.mark.parametrize("y", [[1.0, 2.0], [1, 2], np.array([1.0, 2.0]), np.array([1, 2])])
def test_lists_numpy_and_integers(y):
    same(jh.inverse_and_ildj(jnp.exp)(y), (np.log([1.0, 2.0]), -np.log(2)))


@jitted_or_not
def test_a_python_integer_is_a_number(wrap):
    same(wrap(jh.inverse_and_ildj(lambda x: 2 * x))(3), (1.5, -np.log(2)))
    same(wrap(jh.call_and_ldj(jnp.exp))(1), (np.e, 1.0))


def test_strict_promotion():
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        same(jh.inverse(jnp.square, domain=(-3, 0))(jnp.array([4.0, 1.0])), [-2.0, -1.0])


def test_integers_invert_exactly():
    x = jnp.array([2**30 + 1, 5, -7])
    f = lambda x: jnp.roll(x, 1).at[0].add(x[0] // 2) - 3  # noqa: E731
    got, ildj = jh.inverse_and_ildj(f)(f(x))
    assert (got.dtype, got.tolist(), ildj) == (x.dtype, x.tolist(), 0)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_keeps_its_type_and_sums_in_float32(dtype):
    y = jnp.full(4096, 3.0, dtype)
    x, ildj = jh.inverse_and_ildj(jnp.exp)(y)
    assert (x.dtype, ildj.dtype) == (dtype, jnp.float32)
    same(ildj, -4096 * np.log(3), 1e-5)
    x = jh.inverse(lambda x: W.astype(dtype) @ x)((W @ X).astype(dtype))
    assert x.dtype == dtype
    same(jnp.float32(x), X, 2e-2)


@pytest.mark.parametrize(
    ("f", "x", "expected"),
    [
        (jnp.tanh, 30.0, np.log(4) - 60),
        (nn.sigmoid, 200.0, -200.0),
        (nn.sigmoid, -200.0, -200.0),
        (nn.softplus, -200.0, -200.0),
        (nn.log_sigmoid, 200.0, -200.0),
        (special.ndtr, 20.0, -200 - np.log(2 * np.pi) / 2),
        (special.erf, 20.0, -400 + np.log(4 / np.pi) / 2),
        (jnp.arcsinh, 1e30, -np.log(1e30)),
        (jnp.arctan, 1e30, -2 * np.log(1e30)),
        (jnp.expm1, -200.0, -200.0),
        (jnp.cumprod, np.full(200, 0.5), 199 * 100 * np.log(0.5)),
    ],
)
def test_log_dets_are_stable_in_the_tails(f, x, expected):
    same(jax.jit(jh.call_and_ldj(f))(x)[1], expected, 1e-5)


@pytest.mark.parametrize(("y", "x"), [(1e-30, np.log(1e-30)), (500.0, 500.0)])
def test_softplus_inverts_in_both_tails(y, x):
    same(jh.inverse(nn.softplus)(y), x, 1e-6)


# Options


@pytest.mark.slow
def test_event_ndims_gives_a_log_det_for_each_event():
    x = jnp.float32(points(2, 3, 4))
    y, ldj = jax.vmap(jax.vmap(coupling))(x), x[..., :2].sum(-1)
    same(jh.inverse_and_ildj(coupling, event_ndims=1)(y), (x, -ldj), 1e-5)
    same(jh.call_and_ldj(coupling, event_ndims=1)(x), (y, ldj))


def test_a_constant_log_det_has_the_batch_shape():
    same(
        jh.ildj(lambda x, s: s * x, event_ndims=1)(jnp.ones((3, 2)), s=2.0), np.full(3, -np.log(4))
    )


def test_event_ndims_for_each_leaf():
    f = lambda v, s: (v * jnp.exp(s), s)  # noqa: E731
    v, s = jnp.ones((4, 3)), X
    same(jh.ildj(f, event_ndims=(1, 0))(v, s), -3 * s)
    with refused("batch shapes (4, 3), (4,)"):
        jh.ildj(f, event_ndims=0)(v, s)


def test_examples_describe_one_event():
    inverse = jh.inverse(jnp.ravel, jnp.zeros((2, 2)), event_ndims=1)
    same(inverse(jnp.stack([X, -X])), jnp.stack([X, -X]).reshape(2, 2, 2))


def test_only_the_invalid_event_is_marked():
    x, ildj = jh.inverse_and_ildj(jnp.exp, event_ndims=1)(jnp.array([[1.0, 1.0], [1.0, -1.0]]))
    same((x, ildj), (np.array([[0, 0], [np.nan, np.nan]]), np.array([0, np.nan])))


@pytest.mark.slow
def test_terms_are_laid_out_as_the_input_is():
    def f(x):
        return jnp.roll(jnp.exp(x.T).ravel(), 1) * jnp.arange(1.0, 5.0)

    x = X.reshape(2, 2)
    terms = jnp.log(jnp.abs(jax.jacfwd(f)(x)).sum(0))
    same(jh.ildj(f, x, reduce_ildj=False)(f(x)), -terms, 1e-5)
    same(jh.call_and_ldj(f, reduce_ildj=False)(x)[1], terms, 1e-5)


@pytest.mark.slow
def test_terms_pass_through_control_flow():
    def f(x, go):
        x = lax.fori_loop(0, 2, lambda i, x: jnp.roll(jnp.sinh(x), 1), x)
        return lax.cond(go, lambda x: 2 * x[::-1], jnp.exp, x)

    terms = jnp.log(jnp.abs(jax.jacfwd(f)(X, True)).sum(0))
    same(jax.jit(jh.ildj(f, reduce_ildj=False))(f(X, True), go=True), -terms, 1e-5)
    same(jax.jit(jh.call_and_ldj(f, reduce_ildj=False))(X, go=True)[1], terms, 1e-5)


@pytest.mark.parametrize("f", [coupling, lambda x: W @ x, jnp.cumsum, lambda x: x + x.sum()])
def test_terms_are_refused_where_elements_mix(f):
    for inversion in (jh.ildj, jh.call_and_ldj):
        with refused("reduce_ildj=False", "mixes elements"):
            inversion(f, reduce_ildj=False)(X)


def test_a_domain_selects_a_branch_for_each_element():
    domain = (np.array([0, -np.inf]), np.array([np.inf, 0]))
    got = jh.inverse_and_ildj(jnp.square, domain=domain)(jnp.array([4.0, 9.0]))
    same(got, (np.array([2.0, -3.0]), -np.log(24)))


def test_a_domain_is_laid_out_as_the_inputs_are():
    f = lambda x: {"a": x["a"] ** 2, "b": jnp.cos(x["b"])}  # noqa: E731
    domain = ({"a": -9, "b": np.pi}, {"a": 0, "b": 2 * np.pi})
    check(f, {"a": np.float64(-2), "b": np.float64(4)}, domain=domain)


def test_has_aux_carries_what_is_not_part_of_the_bijection():
    def f(x):
        return jnp.exp(x), {"norm": jnp.abs(x).sum(), "kind": "exp"}

    (y, aux), ldj = jh.call_and_ldj(f, has_aux=True, event_ndims=0)(X)
    assert aux.pop("kind") == "exp"
    same((y, aux, ldj), (jnp.exp(X), {"norm": jnp.abs(X)}, X))


def test_call_and_ldj_computes_no_inverse():
    f = lambda x: coupling(jnp.tanh(x))  # noqa: E731
    assert "atanh" not in str(jax.make_jaxpr(jh.call_and_ldj(f))(X))
    assert "atanh" in str(jax.make_jaxpr(jh.inverse(f))(X))


@pytest.mark.slow
def test_an_inverse_has_an_inverse():
    f = lambda x: coupling(W @ jnp.tanh(x))  # noqa: E731
    same(jax.jit(jh.inverse_and_ildj(jh.inverse(f)))(X), (f(X), log_det(f, X)), 1e-5)


@pytest.mark.parametrize(
    ("call", "phrases"),
    [
        (lambda: jh.inverse(X), ["inverse", "function"]),
        (lambda: jh.inverse(jnp.exp, event_dims=1), ["event_dims", "event_ndims"]),
        (lambda: jh.inverse(jnp.exp, on_invalid="raise"), ["on_invalid", "-inf"]),
        (lambda: jh.inverse(jnp.exp, event_ndims=2)(X), ["from 0 to 1", "(4,)"]),
        (lambda: jh.inverse(jnp.exp, event_ndims=-1)(X), ["event_ndims", "-1"]),
        (lambda: jh.inverse(jnp.exp, event_ndims=(0, 1))(X), ["event_ndims"]),
        (lambda: jh.inverse(jnp.exp, domain=1)(X), ["domain", "(low, high)"]),
        (lambda: jh.inverse(jnp.exp, domain=(1, 0))(X), ["domain"]),
        (lambda: jh.inverse(jnp.exp, domain=(np.zeros(3), 1))(X), ["domain", "(4,)"]),
        (lambda: jh.inverse(lambda d: {"b": d["a"]})({"a": X}), ["keys ['a']", "returns ['b']"]),
        (lambda: jh.inverse(lambda n: (n, 1), jnp.int32(0))(3, 1), ["on integers"]),
        (lambda: jh.inverse(jnp.exp)(x=X), ["positional"]),
        (lambda: jh.inverse(lambda x, name: x)(X, "text"), ["'text'", "keyword"]),
        (lambda: jh.inverse(lambda x: "text")(X), ["must return arrays"]),
        (lambda: jh.call_and_ldj(jnp.exp, has_aux=True)(X), ["pair"]),
    ],
)
def test_mistakes_are_named(call, phrases):
    with refused(*phrases):
        call()
