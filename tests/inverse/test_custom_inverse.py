"""`custom_inverse`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import check, log_det, points, table
from jax import lax
from jax.experimental import checkify

import jaxharvest as jh

pytestmark = pytest.mark.sample(1)

X = jnp.array([0.3, -0.7, 1.1, 0.9])


def root(y):
    return 2 * jnp.sinh(jnp.arcsinh(y / 2) / 3)


def terms(y):
    return -jnp.log(3 * root(y) ** 2 + 3)


def cubic(f_ildj=None):
    f = jh.custom_inverse(lambda x: x**3 + 3 * x)
    f.def_inverse_unary(root, f_ildj)
    return f


@jh.custom_inverse
def scaled_cubic(x, scale):
    return scale * (x**3 + 3 * x)


@scaled_cubic.def_inverse_and_ildj
def _(invals, outvals, out_ildjs):
    _, scale = invals
    if scale is None:
        raise jh.NonInvertibleError("the scale must be known")
    unscaled = outvals / scale
    return (root(unscaled), scale), (out_ildjs + terms(unscaled) - jnp.log(jnp.abs(scale)), None)


KINDS = {
    "derived": cubic(),
    "terms": cubic(terms),
    "total": cubic(lambda y: terms(y).sum()),
    "rule": lambda x: scaled_cubic(x, jnp.array(-2.0)),
}
PLACES = {
    "alone": lambda f: f,
    "jit and remat": lambda f: jax.checkpoint(jax.jit(lambda x: jnp.exp(f(x) / 9))),
    "vmap": lambda f: lambda x: jax.vmap(f, 1)(x.reshape(2, 2)),
    "scan": lambda f: lambda x: lax.fori_loop(0, 2, lambda i, x: f(x) / 4, x),
    "cond": lambda f: lambda x: lax.cond(X[0] > 0, f, jnp.exp, x),
    "coupling": lambda f: lambda x: jnp.concatenate([x[:2], f(x[2:] + f(x[:2]))]),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(**table(KINDS))
def test_it_inverts_wherever_it_stands(case, place):
    check(PLACES[place](case), points(4))


@pytest.mark.parametrize(**table(KINDS))
@pytest.mark.slow
def test_its_inverse_has_second_derivatives(case):
    def total(y):
        x, ildj = jh.inverse_and_ildj(case)(y)
        return x.sum() + ildj

    scale = case(1.0) / 4
    expected = jax.jit(jax.hessian(lambda y: (root(y / scale) + terms(y / scale)).sum()))(X)
    same(jax.jit(jax.hessian(total))(X), expected, 1e-5)


def halve(y, bracket):
    middle = sum(bracket) / 2
    above = middle**3 + 3 * middle > y
    return jnp.where(above, bracket[0], middle), jnp.where(above, middle, bracket[1])


def newton(y):
    def step(state):
        return state[0] + 1, (2 * state[1] ** 3 + y) / (3 * state[1] ** 2 + 3)

    return lax.while_loop(lambda state: state[0] < 20, step, (0, y))[1]


SEARCHES = {
    "bisection": lambda y: lax.fori_loop(0, 30, lambda _, b: halve(y, b), (y - 9, y + 9))[0],
    "written out": lambda y: functools.reduce(lambda b, _: halve(y, b), range(24), (-1, 1))[0],
    "while": newton,
}


@pytest.mark.slow
@pytest.mark.parametrize("given", ["derived", "terms", "total"])
@pytest.mark.parametrize(**table(SEARCHES))
def test_a_search_has_the_derivatives_of_the_true_inverse(case, given):
    def ours(y, scale):
        f = jh.custom_inverse(lambda x: scale * (x**3 + 3 * x))
        each = lambda y: -jnp.log(scale * (3 * case(y / scale) ** 2 + 3))  # noqa: E731
        f_ildj = {"derived": None, "terms": each, "total": lambda y: each(y).sum()}[given]
        f.def_inverse_unary(lambda y: case(y / scale), f_ildj)
        x, ildj = jh.inverse_and_ildj(f)(y)
        return x.sum() + ildj + jh.call_and_ldj(f)(y)[1]

    def exact(y, scale):
        return (root(y / scale) + terms(y / scale) + jnp.log(3 * y**2 + 3)).sum()

    def derivatives(f):
        gradient = jax.value_and_grad(f, (0, 1))
        return jax.jit(lambda *args: jax.jvp(gradient, args, args))(X / 2, 1.5)

    same(derivatives(ours), derivatives(exact), 1e-4)


def bisect(y, steps, side):
    """Halves a bracket that moves with `y`, so its written derivative is 1."""
    x = y
    for step in range(steps):
        x = x - side(x**3 + 3 * x - y) / 2**step
    return x


SIDES = {
    "comparison": lambda d: jnp.where(d > 0, 1.0, -1.0),
    "floor": lambda d: 2 * jnp.floor(jnp.tanh(d / 99)) + 1,
    "clip": lambda d: jnp.clip(1e30 * d, -1, 1),
    "argmax": lambda d: 2 * jnp.argmax(jnp.stack([-d, d]), 0) - 1,
    "ratio": lambda d: d / jnp.abs(d),
    "tanh": lambda d: jnp.tanh(1e9 * d),
    "sqrt": lambda d: d / jnp.sqrt(d * d + 1e-30),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(SIDES))
def test_a_short_search_has_them_however_it_decides(case):
    def total(y):
        f = jh.custom_inverse(lambda x: x**3 + 3 * x)
        f_inv = functools.partial(bisect, steps=12, side=case)
        f.def_inverse_unary(f_inv, lambda y: -jnp.log(3 * f_inv(y) ** 2 + 3))
        x, ildj = jh.inverse_and_ildj(f)(y)
        return x.sum() + ildj

    same(jax.jit(jax.grad(total))(X), jax.grad(lambda y: (root(y) + terms(y)).sum())(X), 1e-3)


def in_a_scan(y):
    step = lambda x, width: (x - width * SIDES["tanh"](x**3 + 3 * x - y), None)  # noqa: E731
    return lax.scan(step, y, 0.5 ** jnp.arange(12))[0]


def on_a_grid(y):
    grid = jnp.linspace(-1, 1, 4001)
    return jax.nn.sigmoid(1e9 * (y[:, None] - grid**3 - 3 * grid)).sum(1) / 2000 - 1


@pytest.mark.parametrize("f_inv", [lambda y: bisect(y, 12, SIDES["tanh"]), in_a_scan, on_a_grid])
def test_a_search_need_not_decide(f_inv):
    f = jh.custom_inverse(lambda x: x**3 + 3 * x)
    f.def_inverse_unary(f_inv)
    same(jax.jit(jax.grad(lambda y: jh.inverse(f)(y).sum()))(X), 1 / (3 * root(X) ** 2 + 3), 1e-3)


def test_a_formula_is_differentiated_as_it_is_written():
    f = jh.custom_inverse(lambda x: x**3 + 3 * x)
    f.def_inverse_unary(root)
    assert "custom_jvp" not in str(jax.make_jaxpr(jh.inverse(f))(X))


@pytest.mark.slow
def test_a_wide_inverse_is_differentiated_as_written_if_that_is_right():
    def gradient(f_inv):
        f = jh.custom_inverse(lambda x: jnp.cumsum(x**3 + 3 * x))
        f.def_inverse_unary(lambda y: f_inv(jnp.diff(y, prepend=0)))
        return jax.grad(lambda y: jh.inverse(f)(y).sum())

    y = jnp.cumsum(jnp.float32(points(100)))
    with_cases = gradient(lambda y: jnp.where(y > 0, root(y), -root(-y)))
    same(jax.jit(with_cases)(y), jax.grad(lambda y: root(jnp.diff(y, prepend=0)).sum())(y), 1e-5)
    assert "100,100" not in str(jax.make_jaxpr(with_cases)(y))
    search = gradient(functools.partial(bisect, steps=9, side=jnp.sign))
    error, slopes = jax.jit(checkify.checkify(search))(y)
    same(slopes, with_cases(y), 1e-2)  # Nine halvings find the root to 1 / 256.
    assert error.get() is None


def test_a_wide_log_det_that_searches_has_the_true_slopes():
    f = jh.custom_inverse(lambda x: jnp.cumsum(jnp.sinh(x)))
    f.def_inverse_unary(
        f_ildj=lambda y: -jnp.round(512 * jnp.log1p(jnp.diff(y, prepend=0) ** 2)).sum() / 1024
    )
    x = jnp.float32(points(100))
    same(jax.jit(jax.grad(lambda x: jh.call_and_ldj(f)(x)[1]))(x), np.tanh(x), 1e-5)


def test_a_look_up_has_them_too():
    grid, f = jnp.linspace(-1, 1, 20001), jh.custom_inverse(lambda x: x**3 + 3 * x)
    f.def_inverse_unary(lambda y: grid[jnp.searchsorted(grid**3 + 3 * grid, y)])
    same(jax.jit(jax.jacrev(jh.inverse(f)))(X), jax.jacrev(root)(X), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["alone", "jit and remat", "scan", "cond"])
def test_a_derived_log_det_ignores_rules_for_derivatives(place):
    straight_through = jax.custom_jvp(lambda x: x**3)
    straight_through.defjvp(lambda xs, dots: (xs[0] ** 3, dots[0]))
    f = jh.custom_inverse(PLACES[place](lambda x: straight_through(x) + 3 * lax.stop_gradient(x)))
    f.def_inverse_unary(jh.inverse(PLACES[place](cubic())))
    if place in ("scan", "cond"):
        with refused("Cannot derive", f"`{place}`", "custom derivative", "f_ildj"):
            jh.ildj(f)(X)
        return
    with jax.enable_x64():
        expected = log_det(PLACES[place](lambda x: x**3 + 3 * x), points(4))
    check(f, points(4), expected=expected)


def test_a_search_in_several_unknowns_has_them_too():
    f = jh.custom_inverse(lambda x: jnp.cumsum(x**3 + 3 * x))
    f.def_inverse_unary(lambda y: newton(jnp.diff(y, prepend=0)))
    expected = jax.jacrev(lambda y: root(jnp.diff(y, prepend=0)))(X)
    same(jax.jit(jax.jacrev(jh.inverse(f)))(X), expected, 1e-5)


def test_a_search_with_nothing_to_differentiate_refuses():
    f = jh.custom_inverse(lambda x: jax.pure_callback(np.exp, x, x))
    f.def_inverse_unary(lambda y: jax.pure_callback(np.log, y, y))
    same(jh.inverse(f)(jnp.exp(X)), X)
    with refused("Cannot differentiate", "custom_jvp"):
        jax.grad(lambda y: jh.inverse(f)(y).sum())(jnp.exp(X))


def test_outside_an_inversion_it_leaves_no_trace():
    plain = jax.make_jaxpr(lambda x: x**3 + 3 * x)(X)
    assert str(jax.make_jaxpr(cubic())(X)) == str(plain)


def test_a_jitted_call_that_has_already_run_still_carries_it():
    f = jax.jit(cubic())
    same(jh.inverse(f)(f(X)), X, 1e-5)


def test_a_rule_is_trusted():
    f = jh.custom_inverse(jnp.exp)
    f.def_inverse_unary(lambda y: y + 1, lambda y: 7.0)
    same(jh.inverse_and_ildj(f)(2.0), (3.0, 7.0))


def test_without_a_rule_the_body_is_inverted():
    same(jh.inverse_and_ildj(jh.custom_inverse(jnp.exp))(2.0), (np.log(2), -np.log(2)))


def test_a_log_det_can_be_given_alone():
    f = jh.custom_inverse(jnp.exp)
    f.def_inverse_unary(f_ildj=lambda y: 7.0)
    same(jh.inverse_and_ildj(f)(2.0), (np.log(2), 7.0))


def test_a_derived_log_det_takes_the_whole_jacobian():
    f = jh.custom_inverse(lambda x: x * jnp.linalg.norm(x))
    f.def_inverse_unary(lambda y: y / jnp.sqrt(jnp.linalg.norm(y)))
    check(f, points(3))


def test_keywords_pytrees_and_closures():
    def f(x, shift, scale):
        @jh.custom_inverse
        def inner(pair, *, scale):
            return {"y": scale * (pair[0] ** 3 + 3 * pair[0]) + shift, "z": pair[1]}

        inner.def_inverse_unary(lambda y, *, scale: (root((y["y"] - shift) / scale), y["z"]))
        return inner((x[:2], x[2:]), scale=scale)

    check(f, points(4), kwargs=dict(shift=0.5, scale=-2.0))


@pytest.mark.slow
def test_gradients_reach_what_a_rule_closes_over():
    def inverse(shift):
        f = jh.custom_inverse(lambda x: x**3 + 3 * x + shift)
        f.def_inverse_unary(lambda y: root(y - shift))
        return sum(jh.inverse_and_ildj(f)(2.0))

    same(jax.grad(inverse)(0.5), jax.grad(lambda s: root(2 - s) + terms(2 - s))(0.5), 1e-5)


@pytest.mark.parametrize("place", ["alone", "jit and remat", "vmap", "scan"])
def test_a_rule_may_close_over_what_the_function_does(place):
    def f(x, w):
        def bent(x):
            scale = jnp.exp(w)
            inner = jh.custom_inverse(lambda x: scale * (x**3 + 3 * x))
            inner.def_inverse_and_ildj(
                lambda _, y, zeros: ((root(y / scale),), (terms(y / scale) - jnp.log(scale),))
            )
            return inner(x)

        return PLACES[place](bent)(x)

    check(f, points(4), kwargs={"w": -0.5})


def test_a_rule_that_closes_over_anything_else_is_refused():
    def f(x, w):
        other, inner = w + 1, jh.custom_inverse(jnp.exp)
        inner.def_inverse_and_ildj(lambda _, y, zeros: ((jnp.log(y) + other,), (zeros,)))
        return inner(x)

    with refused("closes over a traced value", "keyword"):
        jh.inverse(f)(X, w=X)


def test_a_method():
    class Layer:
        @jh.custom_inverse
        def forward(self, x):
            return x**3 + 3 * x

    @Layer.forward.def_inverse_and_ildj
    def _(invals, outvals, out_ildjs):
        return (invals[0], root(outvals)), (None, terms(outvals))

    check(Layer().forward, points(2))


def test_a_rule_waits_until_it_knows_enough():
    check(lambda x, s: (scaled_cubic(x, jnp.exp(s)), jnp.sinh(s)), points(2), points(2, seed=1))


def test_a_rule_that_declines_is_not_bypassed():
    f = jh.custom_inverse(jnp.exp)

    @f.def_inverse_and_ildj
    def _(invals, outvals, out_ildjs):
        raise jh.NonInvertibleError("not today")

    for call in (jh.inverse(f), jh.call_and_ldj(f)):
        with refused(__file__, "not today"):
            call(X)


def test_terms_for_each_element():
    for f in (cubic(), cubic(terms)):
        same(jh.ildj(f, reduce_ildj=False)(X), terms(X), 1e-5)
    with refused("reduce_ildj=False"):
        jh.ildj(KINDS["total"], reduce_ildj=False)(X)


def test_a_nan_from_a_rule_is_invalid():
    f = jh.custom_inverse(jnp.exp)
    f.def_inverse_unary(jnp.log, lambda y: -jnp.log(y))
    inverse = jh.inverse_and_ildj(f, on_invalid="-inf")
    x, ildj = inverse(-1.0)
    assert np.isfinite(x)
    assert ildj == -np.inf
    same(jax.grad(lambda y: sum(inverse(y)))(-1.0), 0.0)


@pytest.mark.parametrize(
    ("f_inv", "f_ildj", "phrases"),
    [
        (lambda y: y[:2], None, ["(2,)", "(4,)"]),
        (lambda y: (y, y), None, ["laid out"]),
        (jnp.log, lambda y: y[:2], ["(2,)", "one total"]),
        (jnp.log, lambda y: jnp.outer(y, y), ["(4, 4)", "one total"]),
        (None, None, ["needs `f_inv`"]),
        (1.0, None, ["function"]),
    ],
)
def test_mistakes_are_named(f_inv, f_ildj, phrases):
    f = jh.custom_inverse(jnp.exp)
    with refused(*phrases):
        f.def_inverse_unary(f_inv, f_ildj)
        jh.inverse(f)(X)


def test_a_unary_inverse_is_for_one_argument():
    f = jh.custom_inverse(jnp.add)
    f.def_inverse_unary(lambda y: y)
    with refused("2 arguments", "def_inverse_and_ildj"):
        jh.inverse(lambda x: f(x, 1.0))(X)
