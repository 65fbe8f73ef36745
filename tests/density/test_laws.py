"""Each sampler of `jax.random` against SciPy, and against its own draws."""

import inspect
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jax import random
from jax.experimental import checkify
from scipy import special, stats

import jaxharvest as jh
from jaxharvest._density.samplers import KEEP_THEIR_KEY, RULES
from jaxharvest._program import all_equations

A, B, P = np.array([0.4, 1.0, 6.5]), np.array([[0.7], [3.0]]), np.array([0.05, 0.5, 0.9])


class DoubleMaxwell:
    def __init__(self, loc, scale):
        self.logpdf = lambda x: stats.maxwell.logpdf(abs(x - loc), scale=scale) - np.log(2)


# The arguments of each sampler, and SciPy's distribution for them.
SCALARS = {
    "normal": ({}, stats.norm),
    "laplace": ({}, stats.laplace),
    "logistic": ({}, stats.logistic),
    "gumbel": ({}, stats.gumbel_r),
    "cauchy": ({}, stats.cauchy),
    "exponential": ({}, stats.expon),
    "maxwell": ({}, stats.maxwell),
    "t": (dict(df=A), stats.t),
    "generalized_normal": (dict(p=A), stats.gennorm),
    "gamma": (dict(a=A), stats.gamma),
    "loggamma": (dict(a=A), stats.loggamma),
    "chisquare": (dict(df=2 * A), stats.chi2),
    # JAX 0.10 cannot draw this unless the parameters have the rank of the result.
    "f": (dict(dfnum=2 * A[None, None], dfden=2 * B[None]), stats.f),
    "beta": (dict(a=A, b=B), stats.beta),
    "pareto": (dict(b=A), stats.pareto),
    "lognormal": (dict(sigma=A), stats.lognorm),
    "rayleigh": (dict(scale=A), lambda s: stats.rayleigh(scale=s)),
    "wald": (dict(mean=A), stats.invgauss),
    "weibull_min": (dict(scale=B, concentration=A), lambda s, c: stats.weibull_min(c, scale=s)),
    "double_sided_maxwell": (dict(loc=A, scale=B), DoubleMaxwell),
    "uniform": (dict(minval=-A, maxval=B), lambda a, b: stats.uniform(a, b - a)),
    "truncated_normal": (dict(lower=A - 3, upper=B + 3), stats.truncnorm),
    "triangular": (
        dict(left=-A, mode=0.2, right=B),
        lambda a, c, b: stats.triang((c - a) / (b - a), a, b - a),
    ),
    "bernoulli": (dict(p=P), stats.bernoulli),
    "poisson": (dict(lam=5 * A), stats.poisson),
    "geometric": (dict(p=P), stats.geom),
    "binomial": (dict(n=10 * B, p=P), stats.binom),
    "randint": (dict(minval=np.array([-3, 0, 2]), maxval=np.array([[4], [90]])), stats.randint),
}
JOINT = {"multivariate_normal", "dirichlet", "ball", "multinomial", "categorical", "choice"}
OTHERS = JOINT | {"permutation", "rademacher", "bits", "orthogonal"}
KEY_FUNCTIONS = {"PRNGKey", "clone", "fold_in", "split", "wrap_key_data"}


def sampler_of(name, shape=(4, 2, 3)):
    return lambda key, arguments: getattr(random, name)(key, shape=shape, **arguments)


def expected(name, x, arguments):
    law = SCALARS[name][1](*(np.asarray(x, float) for x in arguments.values()))
    return (law.logpmf if hasattr(law, "logpmf") else law.logpdf)(np.asarray(x, float)).sum()


def test_every_function_of_jax_random_is_accounted_for():
    """One that JAX adds fails here. Until it has a rule, it is read by what it is made of."""
    names = {n for n, f in vars(random).items() if inspect.isfunction(f) and n[0] != "_"}
    names -= {name for name in names if name.split("_")[0] == "key"} | KEY_FUNCTIONS
    assert names == set(RULES) == set(SCALARS) | OTHERS
    known = {"key", "shape", "dtype", "out_sharding", "unroll", "order", "mode", "method"}
    for name, (_, read) in RULES.items():
        parameters = set(inspect.signature(getattr(random, name)).parameters)
        assert set(read.split()) <= parameters <= {*known, "num_streams", *read.split()}, name


@pytest.mark.parametrize("name", sorted(KEEP_THEIR_KEY))
def test_a_sampler_that_is_said_to_keep_its_key_derives_none(name):
    others = {"categorical": dict(logits=A), "multivariate_normal": dict(mean=A, cov=np.eye(3))}
    arguments = others.get(name) or SCALARS.get(name, [{}])[0]
    jaxpr = jax.make_jaxpr(lambda key: sampler_of(name)(key, arguments))(random.key(0))
    is_key = lambda v: jnp.issubdtype(v.aval.dtype, jax.dtypes.prng_key)  # noqa: E731
    readers = {e.primitive.name for e in all_equations(jaxpr.eqns) if any(map(is_key, e.invars))}
    assert readers <= {"jit", "random_bits"}


@pytest.mark.sample(5)
@pytest.mark.parametrize("name", SCALARS)
def test_the_density_and_its_gradient_are_scipys(name):
    arguments = SCALARS[name][0]
    with jax.enable_x64():
        sampler = sampler_of(name)
        x = sampler(random.key(1), arguments)
        floats = {k: jnp.asarray(v) for k, v in arguments.items() if k != "n" and name != "randint"}
        density = lambda floats: jh.log_prob(sampler)(x, arguments | floats)  # noqa: E731
        value, grads = jax.jit(jax.value_and_grad(density))(floats)
        same(value, expected(name, x, arguments), 1e-6)
        for k, grad in grads.items():
            ends = [expected(name, x, arguments | {k: arguments[k] + h}) for h in (-1e-5, 1e-5)]
            same(grad.sum(), np.diff(ends)[0] / 2e-5, 1e-3)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("name", SCALARS)
def test_the_draws_follow_that_density(name):
    """This would catch a release of JAX that changed what an argument means."""
    arguments = {k: np.ravel(v)[-1].item() for k, v in SCALARS[name][0].items()}
    x = np.asarray(sampler_of(name, (4000,))(random.key(2), arguments), float)
    law = SCALARS[name][1](*arguments.values())
    if name == "double_sided_maxwell":
        x, law = abs(x - arguments["loc"]), stats.maxwell(scale=arguments["scale"])
    points = np.quantile(x, np.linspace(0.02, 0.98, 25), method="nearest")
    assert np.abs((x[:, None] <= points).mean(0) - law.cdf(points)).max() < 0.035


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize("name", SCALARS)
def test_tails_edges_and_beyond(name):
    arguments = {k: np.ravel(v)[-1].item() for k, v in SCALARS[name][0].items()}
    density = jh.log_prob(sampler_of(name, ()))
    xs = [-np.inf, -1e25, -1e4, -60, -1, 0, 1e-25, 0.5, 1, 3, 60, 1e4, 1e25, np.inf]
    floats = {k: v for k, v in arguments.items() if isinstance(v, float) and k != "n"}
    both = jax.value_and_grad(lambda x, own: density(x, arguments | own), (0, 1))
    values, grads = jax.jit(jax.vmap(both, (0, None)))(np.float32(xs), floats)
    for i, x in enumerate(xs):
        with np.errstate(all="ignore"):
            want = -np.inf if np.isinf(x) else expected(name, np.float32(x), arguments)
            want = -abs(x) - np.log(2) if name == "laplace" else want  # SciPy's underflows.
        is_beyond_integers = name in ("poisson", "geometric") and x > 2**31
        if want < -1e37 or is_beyond_integers:
            assert values[i] < -1e3 if abs(x) > 50 else values[i] == -np.inf, x
        else:
            np.testing.assert_allclose(values[i], want, 2e-5, 2e-5, err_msg=str(x))
        if want == -np.inf and (abs(x) < 50 or np.isinf(x)):
            assert all(grad[i] == 0 for grad in jax.tree.leaves(grads)), x


@pytest.mark.parametrize(
    ("sampler", "x", "want", "slope"),
    [
        (lambda k, p: random.bernoulli(k, p + 1), True, 0, 1),
        (lambda k, p: random.bernoulli(k, p), False, 0, -1),
        (lambda k, p: random.bernoulli(k, p), True, -np.inf, 0),
        (lambda k, a: random.bernoulli(k, jax.nn.sigmoid(a + 200), (2,)), [0, 1], -200, -1),
        (lambda k, rate: random.poisson(k, rate), 0, 0, -1),
        (lambda k, rate: random.poisson(k, rate), 2, -np.inf, 0),
        (lambda k, p: random.binomial(k, 4, p), 0, 0, -4),
        (lambda k, p: random.binomial(k, 4, p + 1), 4, 0, 4),
        (lambda k, p: random.geometric(k, p + 1), 1, 0, 1),
        (lambda k, a: random.categorical(k, jnp.array([a, -np.inf])), 1, -np.inf, 0),
        (lambda k, a: random.truncated_normal(k, a, np.inf), 0.0, -0.2257914, 0.7978846),
        (lambda k, a: random.truncated_normal(k, a + 10, np.inf), 10.0, 2.3123466, 10.098093),
    ],
)
@pytest.mark.sample(3)
def test_parameters_at_their_edge(sampler, x, want, slope):
    same(jax.value_and_grad(jh.log_prob(sampler), 1)(x, 0.0), (want, slope), 2e-4)


def test_student_with_many_degrees_of_freedom():
    dfs = np.array([39.9, 40, 1e3, 1e7])
    same(jax.vmap(jh.log_prob(random.t), (None, 0))(1.5, dfs), stats.t(dfs).logpdf(1.5), 1e-5)


def test_an_invalid_parameter_gives_nan_and_checkify_says_where():
    density = jh.log_prob(lambda key, a: random.gamma(key, a))
    error, value = checkify.checkify(density)(1.0, -1.0)
    assert np.isnan(value)
    assert "the draw from `gamma` at " + __file__ in error.get()
    assert np.isnan(density(np.nan, 1.0))


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("method", ["cholesky", "svd", "eigh"])
def test_multivariate_normal(method):
    cov, mean = np.array([[2.0, 0.5, 0], [0.5, 1, 0.3], [0, 0.3, 3]]), np.stack([A, -A])
    sampler = lambda key: random.multivariate_normal(key, mean, cov, (4, 2), method=method)  # noqa: E731
    x, law = np.asarray(sampler(random.key(0))), stats.multivariate_normal
    same(jh.log_prob(sampler)(x), law(cov=cov).logpdf(x - mean).sum(), 1e-5)
    want = law(cov=cov[1:, 1:]).logpdf((x - mean)[..., 1:]).sum()
    same(jh.log_prob(lambda key: sampler(key)[..., 1:])(x[..., 1:]), want, 1e-5)


@pytest.mark.slow
def test_dirichlet_and_its_parts():
    sampler, x = lambda key: random.dirichlet(key, A), np.array([0.2, 0.3, 0.5])
    want = stats.dirichlet(A).logpdf(x)
    same(jh.log_prob(sampler)(x), want, 1e-5)
    assert jh.log_prob(sampler)(x + 0.01) == -np.inf
    same(jh.log_prob(lambda key: 2 * sampler(key)[:2])(2 * x[:2]), want - np.log(4), 1e-5)
    same(jh.log_prob(lambda key: sampler(key)[1])(0.3), stats.beta(1, 6.9).logpdf(0.3), 1e-5)
    with refused("`dirichlet` at", "fills no volume", "drop its last element"):
        jh.log_prob(lambda key: 2 * sampler(key))(2 * x)


@pytest.mark.slow
def test_ball_complex_normal_signs_and_bits():
    ball = jh.log_prob(lambda key, p: random.ball(key, 3, p, (2,)))
    x = np.full((2, 3), 0.4)
    same((ball(x, 2), ball(x / 2, 1)), (-2 * np.log(4 * np.pi / 3), -2 * np.log(4 / 3)), 1e-5)
    assert ball(x, 1) == -np.inf
    wave = jh.log_prob(lambda key: 2j * random.normal(key, dtype=complex))
    same(wave(1 + 2j), stats.norm(0, np.sqrt(2)).logpdf([1, 2]).sum(), 1e-5)
    signs = jh.log_prob(lambda key: random.rademacher(key, (2,), float))
    same((signs([1, -1]), signs([1, 0]), signs([1, 0.5])), (-np.log(4), -np.inf, -np.inf))
    same(jh.log_prob(lambda key: random.bits(key))(2**32 - 1), -32 * np.log(2))
    small = jh.log_prob(lambda key: random.randint(key, (), -1000, 1000, np.int8))
    same((small(127), small(128)), (-np.log(256), -np.inf))


@pytest.mark.slow
def test_multinomial_and_categorical():
    counts = jh.log_prob(lambda key: random.multinomial(key, np.array([5, 2]), P / P.sum() + 0 * B))
    x = np.array([[1, 0, 4], [0, 1, 1]])
    same(counts(x), stats.multinomial([5, 2], P / P.sum()).logpmf(x).sum(), 1e-5)
    assert counts(x + 1) == -np.inf
    logits, x = A * B, np.array([[0, 1, 1], [1, 0, 0]])
    density = jh.log_prob(lambda key: random.categorical(key, logits, 0, (2, 3)))
    same(density(x), np.take_along_axis(special.log_softmax(logits, 0), x, 0).sum(), 1e-5)
    assert density(x + 1) == density(x - 1) == -np.inf


TABLE = np.array([[1.5, 0], [1.5, 0], [2, 0], [2, 1]], np.float32)
WEIGHTS = np.array([1.0, 1, 0, 3])


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize(
    "sampler",
    [
        lambda key: random.permutation(key, 3),
        lambda key: random.permutation(key, 5)[1:3],
        lambda key: random.permutation(key, TABLE),
        lambda key: random.permutation(key, TABLE[:, 0]),
        lambda key: random.permutation(key, TABLE[1:].T, 1, independent=True),
        lambda key: random.choice(key, 3, (2,)),
        lambda key: random.choice(key, 4, (2,), p=WEIGHTS),
        lambda key: random.choice(key, TABLE, (2,), p=WEIGHTS),
        lambda key: random.choice(key, TABLE.T, axis=1),
        lambda key: random.choice(key, TABLE, (2,), replace=False),
        lambda key: random.choice(key, TABLE, (3,), replace=False, p=WEIGHTS),
        lambda key: random.categorical(key, A * B / 4, shape=(2, 2), replace=False),
    ],
)
def test_masses_of_orders_and_choices_are_their_frequencies(sampler):
    draws = np.asarray(jax.jit(jax.vmap(sampler))(random.split(random.key(0), 40_000)))
    values, counts = np.unique(draws, axis=0, return_counts=True)
    density = jax.jit(jax.vmap(jh.log_prob(sampler)))
    masses = np.exp(density(values))
    np.testing.assert_allclose(masses, counts / counts.sum(), atol=0.01)
    assert 0.998 < masses.sum() < 1.0001
    assert (density(values + 7) == -np.inf).all()


def test_a_long_permutation():
    same(
        jh.log_prob(lambda k: random.permutation(k, 5000))(np.arange(5000)),
        -math.lgamma(5001),
        1e-5,
    )


def test_what_has_no_known_density_is_refused():
    with refused("`orthogonal` at " + __file__, "fill no volume"):
        jh.log_prob(lambda key: random.orthogonal(key, 2))(np.eye(2))
    with refused("`weibull_min`", "share their randomness"):
        jh.log_prob(lambda key: random.weibull_min(key, A, 2.0))(A)
    if "method" in inspect.signature(random.gamma).parameters:
        with refused("`gamma`", "`method='approximate'`"):
            jh.log_prob(lambda key: random.gamma(key, 2.0, method="approximate"))(1.0)


def test_a_name_alone_is_no_sampler(monkeypatch):
    normal = random.normal
    same(jh.log_prob(normal)(0.5), stats.norm.logpdf(0.5))

    @jax.jit
    def _normal(key):
        return random.uniform(key) * 4

    same(jh.log_prob(_normal)(0.5), -np.log(4))
    monkeypatch.setattr(random, "normal", _normal)
    same(jh.log_prob(lambda key: random.normal(key))(0.5), -np.log(4))


def test_a_sampler_with_no_rule_is_read_by_its_parts_or_refused(monkeypatch):
    for name in ("lognormal", "t", "uniform"):
        monkeypatch.delitem(RULES, name)
    with jax.disable_jit():
        same(jh.log_prob(random.lognormal)(2.0), stats.lognorm(1).logpdf(2), 1e-5)
        with refused("does not determine", "`normal`", "`gamma`"):
            jh.log_prob(random.t)(0.5, 3.0)
        with refused("`random_bits`", "reads the key"):
            jh.log_prob(random.uniform)(0.5)


def test_the_samplers_are_left_as_they_were():
    def state():
        return [(f.__code__, f.__kwdefaults__) for f in map(vars(random).get, RULES)]

    before = state()
    with pytest.raises(ZeroDivisionError):
        jh.log_prob(lambda key: 1 / 0)(0.0)
    assert state() == before
