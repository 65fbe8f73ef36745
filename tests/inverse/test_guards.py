"""What is refused at trace time, and what fails at run time."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same
from jacobians import matrix, points, table
from jax import lax, nn
from jax.experimental import checkify, io_callback
from jax.scipy import special

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = jnp.array([0.3, -0.7, 1.1, 0.9])
SINGULAR = np.arange(16.0).reshape(4, 4)
MASK = np.array([1.0, 0.0, 1.0, 0.0])

LOSSY = {
    "square": (lambda x: x**2, "integer_pow"),
    "product with itself": (lambda x: x * x, "square"),
    "float square": (lambda x: x**2.0, "pow"),
    "abs": (jnp.abs, "abs"),
    "sin": (jnp.sin, "sin"),
    "cos": (jnp.cos, "cos"),
    "tan": (jnp.tan, "tan"),
    "cosh": (jnp.cosh, "cosh"),
    "fold": (lambda x: jnp.where(x > 0, x, -2 * x), "select_n"),
    "step": (lambda x: jnp.where(x > 0, 1.0, -1.0), "select_n"),
    "floor": (jnp.floor, "floor"),
    "sign": (jnp.sign, "sign"),
    "remainder": (lambda x: lax.rem(x, 1.0), "rem"),
    "comparison": (lambda x: x > 0, "gt"),
    "to integers": (lambda x: x.astype(int), "convert_element_type"),
    "narrowing": (lambda x: x.astype(jnp.bfloat16), "convert_element_type"),
    "sum": (jnp.sum, "reduce_sum"),
    "sort": (jnp.sort, "sort"),
    "cummax": (lax.cummax, "cummax"),
    "times zero": (lambda x: x * MASK, "mul"),
    "one to the power": (lambda x: 1.0**x, "pow"),
    "slice": (lambda x: x[1:], "slice"),
    "repeated index": (lambda x: x[np.array([0, 1, 1, 3])], "gather"),
    "overwritten": (lambda x: x.at[0].set(1.0), "scatter"),
    "masked away": (lambda x: jnp.where(MASK, x, 0), "select_n"),
    "singular matrix": (lambda x: SINGULAR @ x, "dot_general"),
    "wide matrix": (lambda x: SINGULAR[:2] @ x, "dot_general"),
    "minus the mean": (lambda x: x - x.mean(), "sub"),
    "softmax": (nn.softmax, "div"),
    "normalised": (lambda x: x / jnp.linalg.norm(x), "div"),
    "minus itself": (lambda x: x - x, "sub"),
    "in a scan": (lambda x: lax.fori_loop(0, 3, lambda i, x: x**2 - 1, x), "integer_pow"),
    "in a branch": (lambda x: lax.cond(x[0] < 0, jnp.exp, jnp.abs, x[1:]), None),
}
UNPROVED = {
    "monotone": lambda x: x / jnp.sqrt(1 + x**2),
    "three roots": lambda x: x + 2 * jnp.sin(x),
    "gelu": nn.gelu,
    "special function": special.gammaln,
    "residual block": lambda x: x + jnp.tanh(matrix(4, 4) @ x),
    "leaky mask": lambda x: x + MASK * jnp.sin(x.sum()),
    "sorted by itself": lambda x: x[jnp.argsort(x)],
    "branch on itself": lambda x: lax.cond(x.sum() > 0, nn.gelu, lambda x: x, x),
    "while": lambda x: lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x),
    "callback": lambda x: jax.pure_callback(np.exp, x, x),
}


@pytest.mark.parametrize(**table(LOSSY))
def test_what_loses_information_is_refused(case):
    f, name = case
    phrases = [f"`{name}`", " at ", "is not injective", "unresolved"] if name else ["unresolved"]
    for call in (lambda: jh.inverse(f, X)(f(X)), lambda: jh.call_and_ldj(f)(X)):
        with refused("Cannot invert", *phrases) as caught:
            call()
        assert caught.type is jh.NonInvertibleError


@pytest.mark.parametrize(**table(UNPROVED))
def test_what_cannot_be_proved_is_refused(case):
    with refused("could not prove that", "is injective", "`x", "unresolved", "custom_inverse"):
        jh.ildj(case)(X)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
def test_a_refusal_names_the_line_the_elements_and_a_remedy(wrap):
    def squash(x):
        return jnp.cosh(x)

    def layer(state):
        return {"z": state["z"].at[1:3].set(wrap(squash)(state["z"][1:3]))}

    line = f"{__file__}:{inspect.getsourcelines(squash)[1] + 1} "
    with refused("`layer`", "`cosh`", line, "`state['z'][1:3]`", "domain=(low, high)"):
        jh.inverse(layer)({"z": X})


def test_scattered_elements_are_listed():
    places = np.array([0, 1, 3, 7, 8])
    with refused("5 elements of `x` (`x[0]`, `x[1]`, `x[3]`, `x[7]`, ...)"):
        jh.inverse(lambda x: x.at[places].set(abs(x[places])))(jnp.ones(9))


def test_an_unused_argument_is_named():
    with refused("is not injective", "`scale` unresolved", "keyword"):
        jh.inverse(lambda x, scale: 2 * x, X, 1.0)(X)


def test_a_domain_that_spans_a_turning_point_is_refused():
    with refused("`sin`", "turning point"):
        jh.inverse(jnp.sin, domain=(0, 2))(0.5)


def test_a_traced_float_mask_is_refused():
    f = lambda x, m: m * x + (1 - m) * (x + jnp.sin(matrix(4, 4) @ (m * x)))  # noqa: E731
    with refused("could not prove", "boolean"):
        jax.jit(jh.inverse(f))(X, m=MASK)


def test_side_effects_are_refused():
    with refused("side effects", "`io_callback`", __file__):
        jh.inverse(lambda x: x + io_callback(lambda: np.float32(1), X[0]))(X)


def test_the_complex_exponential_is_refused():
    with refused("`exp`", "is not injective", "complex"):
        jh.inverse(jnp.exp)(X + 1j)


def test_a_dense_region_past_the_limit_is_refused():
    with refused("ties 4097 unknowns", "limit is 4096", "event_ndims"):
        jax.eval_shape(jh.inverse(lambda x: x + x.mean()), jnp.ones(4097))


# At run time. Each case has a function of x and k, a good k and y, and a bad pair.

ORDER = np.array([2, 0, 3, 1])
EYE, ONES = np.eye(4), np.ones(4)


def beyond(f, good, bad):
    return lambda x, k: f(x) + k, (0.0, good * ONES), (0.0, np.array([good, bad, good, good]))


INVALID = {
    "exp": beyond(jnp.exp, 2.0, -1.0),
    "edge of exp": beyond(jnp.exp, 2.0, 0.0),
    "sqrt": beyond(jnp.sqrt, 2.0, -2.0),
    "tanh": beyond(jnp.tanh, 0.5, 1.0),
    "sigmoid": beyond(nn.sigmoid, 0.5, 1.5),
    "softplus": beyond(nn.softplus, 0.5, 0.0),
    "arctan": beyond(jnp.arctan, 0.5, 2.0),
    "arccos": beyond(jnp.arccos, 0.5, -0.5),
    "ndtr": beyond(special.ndtr, 0.5, 1.0),
    "reciprocal": beyond(lambda x: 2 / x, 0.5, 0.0),
    "power": beyond(lambda x: x**1.5, 0.5, -1.0),
    "overflow": beyond(jnp.log, 0.5, 1000.0),
    "nan": beyond(jnp.sinh, 0.5, np.nan),
    "infinity": beyond(jnp.negative, 0.5, np.inf),
    "upstream": beyond(lambda x: jnp.exp(x) ** 3, 0.5, -8.0),
    "past a valid edge": beyond(lambda x: jnp.sqrt(jnp.exp(x)), 0.5, 0.0),
    "root in a conditioner": beyond(lambda x: x.at[2:].multiply(jnp.sqrt(x[:2])), 2.0, -1.0),
    "cumprod": beyond(jnp.cumprod, 0.5, 0.0),
    "in a scan": beyond(lambda x: lax.fori_loop(0, 2, lambda i, x: jnp.exp(x), x), 2.0, 0.5),
    "in a branch": beyond(lambda x: lax.cond(X[0] > 0, jnp.exp, jnp.sinh, x), 2.0, -1.0),
    "in a conditioner": beyond(lambda x: x.at[2:].add(jnp.log(x[:2])), 2.0, -1.0),
    "zero scale": (lambda x, k: k * x, (ONES, X), (MASK, X * MASK)),
    "zero slope": (lambda x, k: k * x + x, (ONES, X), (-MASK, X)),
    "singular matrix": (lambda x, k: k @ x, (EYE, X), (SINGULAR / 7, X)),
    "singular region": (lambda x, k: k @ x + x, (EYE, X), (SINGULAR / 7 - EYE, X)),
    "singular under a mask": (
        lambda x, k: x + jnp.where(k > 0, x, 0)[::-1],
        (MASK - 0.5, X),
        (ONES, X),
    ),
    "singular triangle": (lambda x, k: jnp.tril(k) @ x, (EYE, X), (np.diag(MASK), X)),
    "repeated index": (lambda x, k: x[k.astype(int)], (ORDER * 1.0, X), (ORDER % 3 * 1.0, X)),
    "index past the end": (
        lambda x, k: jnp.zeros(4).at[k.astype(int)].set(x),
        (ORDER * 1.0, X),
        (ORDER + 1.0, X),
    ),
}


@pytest.mark.parametrize(**table(INVALID))
def test_what_fails_at_run_time(case):
    f, *pairs = case
    ks, ys = (jnp.array(values) for values in zip(*pairs, strict=True))

    def outcome(on_invalid, k, y):
        def total(k, y):
            x, ildj = jh.inverse_and_ildj(f, on_invalid=on_invalid)(y, k=k)
            return x.sum() + ildj, (x, ildj)

        gradients, (x, ildj) = jax.grad(total, (0, 1), has_aux=True)(k, y)
        return x, ildj, *gradients

    @jax.jit
    def outcomes(ks, ys):
        return [
            jax.vmap(lambda k, y, how=how: outcome(how, k, y))(ks, ys) for how in ("nan", "-inf")
        ]

    marked, mended = jax.device_get(outcomes(ks, ys))
    same(f(jnp.asarray(marked[0][0]), ks[0]), ys[0], 1e-5)
    for a, b in zip(marked, mended, strict=True):
        same(a[0], b[0], 1e-5)
        assert np.isfinite(a[0]).all()
    x, ildj, _, by_y = (value[1] for value in marked)
    assert np.isnan([*x, ildj]).all()
    assert np.isnan(by_y).any()
    x, ildj, by_k, by_y = (value[1] for value in mended)
    assert np.isfinite(x).all()
    assert ildj == -np.inf
    assert not by_k.any()
    assert not by_y.any()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda f: f,
        jax.jit,
        jax.vmap,
        lambda f: jax.grad(lambda y: f(y).sum()),
        lambda f: lambda y: lax.map(f, y),
    ],
)
def test_checkify_says_why(wrap):
    def f(x):
        return jnp.tanh(x) * 2

    checked = checkify.checkify(wrap(jh.inverse(f)))
    assert checked(X)[0].get() is None
    line = f"{__file__}:{inspect.getsourcelines(f)[1] + 1}"
    assert f"outside the range of `tanh` at {line}" in checked(2 * X)[0].get()


@jitted_or_not
def test_a_singular_keyword_has_one_outcome(wrap):
    assert np.isnan(wrap(jh.ildj(lambda x, k: k @ x))(X, k=jnp.array(SINGULAR)))
    assert np.isnan(wrap(jh.ildj(lambda x, k: k * x))(X, k=jnp.zeros(())))


@pytest.mark.slow
def test_a_numpy_keyword_is_a_constant():
    with refused("`dot_general`", "is singular"):
        jh.ildj(lambda x, k: k @ x)(X, k=SINGULAR)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "dtype"), [(41, "float32"), (784, "float32"), (100, "float64"), (7, "bfloat16")]
)
def test_rounding_does_not_hide_a_singular_region(size, dtype):
    with jax.enable_x64(dtype == "float64"):
        y = jnp.ones(size, dtype)
        with refused("is singular"):
            jh.ildj(lambda x: x - x.mean())(y)
        same(jax.jit(jh.ildj(lambda x: x - x.mean() / 2))(y), np.log(2), 2e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: x - k * (k @ x) / (k @ k),
        lambda x, k: x - nn.softmax(k) @ x,
        lambda x, k: x * k / 3 + x * 2 * k / 3 - x * k,
    ],
)
def test_nor_does_cancellation(f):
    ks = jnp.float32(points(500, 2))
    assert np.isnan(jax.jit(jax.vmap(lambda k: jh.ildj(f)(X[:2], k=k)))(ks)).all()


def test_a_python_integer_that_does_not_fit_is_refused():
    inverse = jh.inverse(lambda x: x + 1, jnp.uint8(0))
    assert inverse(200) == 199
    with refused("uint8"):
        inverse(300)


def test_apply_at_traced_indices_is_not_taken_for_set():
    with refused("could not prove", "scatter-apply"):
        jax.jit(jh.inverse(lambda x, i: x.at[i].apply(jnp.exp)))(X, i=1)


@pytest.mark.parametrize(("f", "at_edge"), [(jnp.sqrt, -np.inf), (lambda x: x**3, np.inf)])
def test_a_valid_edge_does_not_spoil_the_other_gradients(f, at_edge):
    def last(s, y):
        x, ildj = jh.inverse_and_ildj(lambda x: s * f(x), event_ndims=0, on_invalid="-inf")(y)
        return x[-1] + ildj[-1], (x[0], ildj[0])

    gradient = jax.jit(jax.grad(last, has_aux=True))
    same(gradient(0.5, jnp.array([0.0, 1.0])), (gradient(0.5, jnp.ones(2))[0], (0.0, at_edge)))


def test_a_loop_too_long_to_write_out_names_the_limit():
    def f(x):
        return lax.fori_loop(1, 999, lambda i, x: x.at[i // 2].add(jnp.sin(x[i])), x)

    with refused("too long to write out", "4096", "scan over the elements"):
        jh.inverse(f)(jnp.ones(999))


def test_mere_units_do_not_make_a_matrix_singular():
    a = jnp.float32(matrix(4, 4) * np.array([1e-9, 1, 1e9, 1e3])[:, None])
    same(jax.jit(jh.inverse(lambda x, a: a @ x))(a @ X, a=a), X, 1e-5)


@pytest.mark.slow
def test_a_result_outside_the_domain_is_invalid():
    inverse = jh.inverse(lambda x: 3 * x + 0.1, domain=(0.0, 0.7), event_ndims=0)
    x = jnp.array([0.0, 0.3, 0.7, 0.71, -0.01])
    same(inverse(3 * x + 0.1), [0.0, 0.3, 0.7, np.nan, np.nan])
    _, ldj = jh.call_and_ldj(jnp.square, domain=(0, 2), event_ndims=0)(jnp.array([1.0, -1.0]))
    same(ldj, [np.log(2), np.nan])


def test_an_input_at_which_the_function_is_undefined_is_invalid():
    x = jnp.array([2.0, -1.0])
    same(jh.call_and_ldj(jnp.log, event_ndims=0)(x)[1], [-np.log(2), np.nan])
    mended = jh.call_and_ldj(jnp.log, event_ndims=0, on_invalid="-inf")
    same(mended(x)[1], [-np.log(2), -np.inf])
    same(jax.grad(lambda x: sum(mended(x)).sum())(x), [0.0, 0.0])


# Outputs beyond those that determine the input.


def test_outputs_that_contradict_one_another_are_invalid():
    inverse = jax.jit(jh.inverse(lambda x: (x, 2 * x), 1.0))
    same([inverse(1.0, 2.0), inverse(1.0, 10.0)], [1.0, np.nan])


@pytest.mark.slow
def test_a_simplex_has_an_inverse_and_no_log_det():
    def simplex(x):
        z = nn.sigmoid(x)
        left = jnp.cumprod(1 - z)
        return jnp.append(z, 1) * jnp.append(1, left)

    inverse = jax.jit(jh.inverse(simplex, X))
    same(inverse(simplex(X)), X, 1e-5)
    assert np.isnan(inverse(simplex(X).at[-1].add(0.01))).all()
    for call in (lambda: jh.ildj(simplex, X)(simplex(X)), lambda: jh.call_and_ldj(simplex)(X)):
        with refused("No log-determinant", "has_aux=True"):
            call()


@pytest.mark.slow
def test_a_tall_matrix_is_checked():
    a = points(6, 4)
    inverse = jax.jit(jh.inverse(lambda x: a @ x, X))
    same(inverse(a @ X), X, 1e-5)
    assert np.isnan(inverse(jnp.ones(6))).all()


@pytest.mark.slow
def test_constant_outputs_are_checked_and_have_no_part_in_the_log_det():
    def cholesky(x):
        lower = jnp.zeros((2, 2)).at[np.tril_indices(2)].set(x)
        return jnp.tril(lower, -1) + jnp.diag(jnp.exp(jnp.diag(lower)))

    inverse, y = jax.jit(jh.inverse_and_ildj(cholesky, X[:3])), cholesky(X[:3])
    same(inverse(y), (X[:3], -X[0] - X[2]))
    assert np.isnan(inverse(y.at[0, 1].set(0.1))[1])


def test_a_traced_even_exponent_is_told_of_domain():
    power = lambda x, k: x**k  # noqa: E731
    error, x = jax.jit(checkify.checkify(jh.inverse(power)))(4.0, k=2.0)
    assert np.isnan(x)
    assert "pass `domain=(0, None)`" in error.get()
    same(jax.jit(jh.inverse(power, domain=(0, None)))(4.0, k=2.0), 2.0)
