"""Adapters among a library's own bijections: invalid values, batches, `cdf` and training."""

import subprocess
import sys
import warnings

import cloudpickle
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import jitted_or_not, refused, same
from jax import lax
from jax.experimental import checkify
from jax.scipy import stats
from jax.tree_util import Partial

import jaxharvest as jh
from jaxharvest.interop import distrax_bijector, flowjax_bijection, numpyro_transform

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax
    import equinox as eqx
    import numpyro
    import numpyro.distributions as dist
    import optax
    import paramax
    from flowjax import bijections, distributions
    from flowjax.train import fit_to_data
    from numpyro.contrib.control_flow import scan
    from numpyro.distributions import transforms
    from numpyro.infer.util import log_density

KEY = jax.random.key(0)
Y = np.float32([-1, 2])


# Invalid values


@jitted_or_not
@pytest.mark.parametrize("scale", [float("nan"), np.float32("nan"), jnp.array(np.nan)])
def test_a_parameter_that_is_nan_gives_nan_and_not_a_density_of_zero(scale, wrap):
    def densities(scale):
        f = lambda x: scale * jnp.exp(x)  # noqa: E731
        return [
            dist.TransformedDistribution(dist.Normal(), numpyro_transform(f, 0.0)).log_prob(Y),
            distrax.Transformed(distrax.Normal(0.0, 1.0), distrax_bijector(f, 0.0)).log_prob(Y),
            jh.inverse_and_ildj(f, on_invalid="-inf", event_ndims=0)(Y)[1],
        ]

    assert np.isnan(wrap(densities)(scale)).all()
    assert [float(x[0]) for x in wrap(densities)(2.0)] == [-np.inf] * 3


INVERSES = {
    "numpyro": lambda f: numpyro_transform(f, 0.0).inv,
    "distrax": lambda f: distrax_bijector(f, 0.0).inverse,
    "flowjax": lambda f: jax.vmap(flowjax_bijection(f, 0.0).inverse),
    "flowjax chain": lambda f: jax.vmap(
        bijections.Chain([bijections.Identity(), flowjax_bijection(f, 0.0)]).inverse
    ),
    "flowjax invert": lambda f: jax.vmap(bijections.Invert(flowjax_bijection(f, 0.0)).transform),
    "distrax coupling": lambda f: (
        distrax.MaskedCoupling(
            np.zeros(2, bool), lambda x: None, lambda _: distrax_bijector(f, 0.0)
        ).inverse
    ),
}


@pytest.mark.parametrize("name", INVERSES)
def test_an_inverse_alone_is_nan_out_of_range(name):
    same(jax.jit(lambda y: INVERSES[name](jnp.exp)(y))(Y), [np.nan, np.log(2)])


@pytest.mark.slow
def test_also_when_the_first_adapter_is_made_inside_the_call():
    script = """
import distrax, jax.numpy as jnp, numpy as np, jaxharvest as jh
make = lambda _: jh.interop.distrax_bijector(jnp.exp, 0.0)
coupling = distrax.MaskedCoupling(np.zeros(2, bool), lambda x: None, make)
print(coupling.inverse(jnp.array([-1.0, 1.0])))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "[nan  0.]\n", done.stderr


@pytest.mark.slow
def test_also_through_a_jit_that_has_been_traced_for_a_density():
    class Jitted(distrax.Bijector):
        forward_and_log_det = None
        inverse_and_log_det = staticmethod(
            jax.jit(distrax_bijector(jnp.exp, 0.0).inverse_and_log_det)
        )

    assert np.isfinite(Jitted(0).inverse_and_log_det(Y)[0]).all()
    same(Jitted(0).inverse(Y), [np.nan, np.log(2)])
    assert np.isfinite(Jitted(0).inverse_and_log_det(Y)[0]).all()


@pytest.mark.slow
def test_other_bijectors_compute_and_compile_as_they_did():
    script = """
import distrax, jax, jax.numpy as jnp, jaxharvest as jh
from flowjax import bijections
traces = []
conditioner = jax.jit(lambda x: traces.append(x) or x)
coupling = distrax.SplitCoupling(1, 1, conditioner, distrax.Shift)
def run():
    y = jnp.array([0.0, 2.0])
    return coupling.inverse(y).tolist(), bijections.Power(0.5, (2,)).inverse(y).tolist()
before = run()
jh.interop.distrax_bijector(jnp.exp, 0.0), jh.interop.flowjax_bijection(jnp.exp, 0.0)
print(run() == before, len(traces))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "True 1\n", done.stderr


def test_a_valid_value_with_an_infinite_log_det_is_kept():
    same(numpyro_transform(jnp.cbrt, 0.0).inv(0.0), 0.0)


def test_checkify_says_why():
    error, _ = checkify.checkify(distrax_bijector(jnp.exp, 0.0).inverse)(Y)
    assert "not one that `exp` takes" in error.get()


def test_a_sample_is_never_a_stand_in():
    ours = distrax.Transformed(distrax.Normal(-9.0, 1.0), distrax_bijector(jnp.log, 0.0))
    same(jax.jit(lambda: ours.sample_and_log_prob(seed=KEY))(), (np.nan, np.nan))
    ours = distributions.Transformed(distributions.Normal(-9.0), flowjax_bijection(jnp.log, 0.0))
    same(jax.jit(lambda: ours.sample_and_log_prob(KEY))(), (np.nan, np.nan))


def affine(p):
    return transforms.AffineTransform(0.3, p)


def compose(*parts):
    return transforms.ComposeTransform(list(parts))


# From a parameter and a transform that is `exp` to a base and its transforms.
CHAINS = {
    "in the middle": lambda p, exp: (dist.Normal(0, p), compose(affine(p), exp, affine(p))),
    "after a power": lambda p, exp: (dist.InverseGamma(p, p), exp),
    "far support": lambda p, exp: (dist.Pareto(0.55 * p / 1.1, p), [exp]),
    "nested": lambda p, exp: (
        dist.Normal(0, p),
        compose(compose(transforms.ExpTransform(), affine(p / 9), exp), affine(p)),
    ),
    "twice": lambda p, exp: (dist.Normal(0, p), compose(exp, affine(p), exp)),
    "inverted": lambda p, exp: (dist.Normal(0, p), compose(affine(p), exp.inv).inv),
    "independent": lambda p, exp: (
        dist.InverseGamma(p * jnp.ones(1)),
        transforms.IndependentTransform(exp, 1),
    ),
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("validate", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CHAINS)
def test_numpyro_gives_density_zero_wherever_the_adapter_stands(name, validate):
    def total(p, y, exp):
        with numpyro.validation_enabled(validate):
            densities = dist.TransformedDistribution(*CHAINS[name](p, exp)).log_prob(y).ravel()
        return jnp.where(densities > -jnp.inf, densities, 0).sum(), densities

    gradient, y = jax.jit(jax.grad(total, has_aux=True)), np.float32([[-1], [3]])
    slope, (density,) = gradient(1.2, y[1:], transforms.ExpTransform())
    assert np.isfinite(density)
    same(gradient(1.2, y, numpyro_transform(jnp.exp, 0.0)), (slope, [-np.inf, density]), 1e-5)


def test_numpyro_gives_density_zero_through_an_inverted_adapter():
    ours = dist.TransformedDistribution(dist.Normal(), numpyro_transform(jnp.log, 0.0).inv)
    same(jax.jit(ours.log_prob)(Y), [-np.inf, dist.LogNormal().log_prob(2.0)])


def test_numpyro_reuses_the_intermediates_of_a_sample():
    ours = dist.TransformedDistribution(dist.Normal(), compose(numpyro_transform(jnp.exp, 0.0)))
    y, intermediates = ours.sample_with_intermediates(KEY)
    same(ours.log_prob(y, intermediates), dist.LogNormal().log_prob(y), 1e-5)


def test_distrax_gives_density_zero_whatever_comes_before():
    def density(exp):
        chain = distrax.Chain([exp, distrax.Shift(1.6), distrax.Tanh()])
        return jax.jit(distrax.Transformed(distrax.Normal(0.0, 1.0), chain).log_prob)(Y)

    h = np.log(2) - 1.6
    want = stats.norm.logpdf(np.arctanh(h)) - np.log1p(-(h**2)) - np.log(2)
    same(density(distrax_bijector(jnp.exp, 0.0)), [-np.inf, want], 1e-5)


def test_flowjax_keeps_the_gradients_of_what_comes_before():
    def total(loc):
        base = distributions.Normal(loc)
        densities = distributions.Transformed(base, flowjax_bijection(jnp.exp, 0.0)).log_prob(Y)
        return jnp.where(densities > -jnp.inf, densities, 0).sum()

    same(jax.jit(jax.grad(total))(0.0), np.log(2))


def test_a_transform_that_cannot_be_flattened_still_works():
    class Double(transforms.Transform):
        __call__ = staticmethod(lambda x: 2 * x)
        _inverse = staticmethod(lambda y: y / 2)
        log_abs_det_jacobian = staticmethod(lambda x, y, _=None: np.log(2))

        def tree_flatten(self):
            raise NotImplementedError

    ours = dist.TransformedDistribution(dist.Normal(), [Double(), numpyro_transform(jnp.exp, 0.0)])
    same(jax.jit(ours.log_prob)(Y), [-np.inf, dist.LogNormal(0, 2).log_prob(2.0)])


@pytest.mark.parametrize("adapt", [numpyro_transform, distrax_bijector, flowjax_bijection])
def test_an_adapter_can_be_pickled(adapt):
    adapter = cloudpickle.loads(cloudpickle.dumps(adapt(Partial(stretch, jnp.ones(())), 0.0)))
    same((adapter.inv if adapt is numpyro_transform else adapter.inverse)(1.0), 0.0)


# Stacked arrays


def stretch(scale, x):
    return jnp.exp(scale * x)


SCALES = np.float32([0.5, 1, 2])
MAKERS = {
    "leaves": lambda scale, x: numpyro_transform(Partial(stretch, scale), x),
    "closure": lambda scale, x: numpyro_transform(lambda x: stretch(scale, x), x),
}


@pytest.mark.sample(2)
@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("layout", ["scalar", "event", "batch", "plate", "independent"])
def test_in_numpyros_scan(maker, layout):
    """Every axis is as long as time, so that no mix-up shows in a shape."""
    shape = () if layout == "scalar" else (3,)
    ys = np.random.default_rng(0).uniform(0.5, 2, (3, *shape)).astype(np.float32)

    def step(loc, given):
        scale, y = given
        base = dist.Normal(loc + np.zeros(() if layout == "plate" else shape, np.float32))
        base = base.to_event(int(layout in ("event", "independent")))
        transform = MAKERS[maker](scale, np.zeros(shape if layout == "event" else ()))
        ours = dist.TransformedDistribution(base, transform)
        numpyro.sample("y", ours.expand(shape) if layout == "plate" else ours, obs=y)
        return loc + 1, None

    got = jax.jit(lambda: log_density(lambda: scan(step, 0.0, (SCALES, ys)), (), {}, {})[0])()
    steps = enumerate(zip(SCALES, ys, strict=True))
    same(got, sum(dist.LogNormal(t * s, s).log_prob(y).sum() for t, (s, y) in steps), 1e-5)


def test_stacked_arrays_are_a_batch():
    bijector = jax.vmap(lambda s: distrax_bijector(Partial(stretch, s), jnp.zeros(3)))(SCALES)
    y = np.float32([[[2, 3, 4]], [[5, 6, 7]]])
    ildj = -np.log(y * SCALES[:, None]).sum(-1)
    same(jax.jit(bijector.inverse_and_log_det)(y), (np.log(y) / SCALES[:, None], ildj), 1e-5)
    with refused("batch shape (3,)", "(2,)"):
        bijector.forward(jnp.ones((2, 3)))


# Distribution functions


def transformed(f, base=None, **options):
    return dist.TransformedDistribution(base or dist.Normal(), numpyro_transform(f, 0.0, **options))


@pytest.mark.slow
@pytest.mark.parametrize("sign", [1, -1])
def test_cdf_and_icdf(sign):
    def both(sign):
        ours = transformed(lambda x: sign * jnp.exp(x))
        return (
            ours.transforms[0].sign,
            ours.cdf(sign * np.float32([-1, 0, 2])),
            ours.icdf(0.5 + sign / 4),
        )

    below = np.float32([0, 0, stats.norm.cdf(np.log(2))])
    want = sign, below if sign > 0 else 1 - below, sign * np.exp(stats.norm.ppf(0.75))
    same(jax.jit(both)(np.float32(sign)), want, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "ys", "xs"),
    [
        (jnp.tanh, [-2, 0.5, 2, np.nan], [-np.inf, np.arctanh(0.5), np.inf, np.nan]),
        (jax.nn.relu, [-1, 0, 1], [-np.inf, 0, 1]),
        (lambda x: jnp.where(x > 0.3, x + 1, x), [0, 0.8, 2], [0, 0.3, 1]),
    ],
)
def test_cdf_beyond_the_range_on_a_flat_piece_and_in_a_gap(f, ys, xs):
    same(jax.jit(transformed(f).cdf)(np.float32(ys)), stats.norm.cdf(np.float32(xs)), 1e-5)


@pytest.mark.slow
@jitted_or_not
def test_only_the_support_needs_to_be_in_order(wrap):
    ours = transformed(lambda x: 1 / x, dist.Exponential())
    same(wrap(ours.cdf)(Y), [0, np.exp(-0.5)], 1e-5)


@pytest.mark.slow
def test_a_function_that_is_not_monotone_has_no_cdf():
    ours = transformed(lambda x: 1 / x)
    with refused("monotone", "`domain`"):
        ours.cdf(1.0)
    error, value = jax.jit(checkify.checkify(ours.cdf))(1.0)
    assert np.isnan(value)
    assert "monotone" in error.get()


def notch(x):
    """It is one-to-one, and runs backwards on a stretch that is too narrow for any grid."""
    return jnp.where((x > 0.3011) & (x < 0.3012), 0.6023 - x, x)


def stepped(x):
    return lax.fori_loop(0, 2, lambda _, x: jnp.sinh(x), x)


def given(f, f_inv):
    f = jh.custom_inverse(f)
    f.def_inverse_unary(f_inv)
    return f


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("f", "options", "sign"),
    [
        (notch, {}, np.nan),
        (notch, dict(domain=(0.4, None)), 1),
        (notch, dict(domain=(0.3011, 0.3012)), -1),
        (lambda x: jnp.where(x > 0.3011, x - 1e-4, x), {}, np.nan),
        (lambda x: 1 / (x - 1e7), {}, np.nan),
        (lambda x: (x - 1e7) ** -3, {}, np.nan),
        (lambda x: x / (x - 1e7), {}, np.nan),
        (lambda x: jnp.where(x > 1, 1 / (1e7 - x), x - 9), {}, np.nan),
        (lambda x: 1 / (x - 1), dict(domain=(None, 1)), -1),
        (lambda x: jnp.arctan2(x, -1.0), {}, np.nan),
        (lambda x: 1 / (1 + jnp.exp(x)), {}, -1),
        (lambda x: -jax.nn.elu(jax.nn.soft_sign(x) - 0.3), {}, -1),
        (lambda x: jax.nn.leaky_relu(x + jnp.tanh(x)), {}, 1),
        (given(lambda x: -jnp.sinh(x), lambda y: -jnp.arcsinh(y)), {}, -1),
        (stepped, dict(assume="monotone"), 1),
    ],
)
def test_the_sign_is_proved(f, options, sign):
    same(jax.jit(lambda: numpyro_transform(f, 0.0, **options).sign)(), sign)


@pytest.mark.slow
@pytest.mark.parametrize(
    "f", [stepped, given(notch, notch), given(lambda x: 1 / x, jnp.reciprocal)]
)
def test_what_may_jump_unseen_has_no_sign(f):
    with refused("monotone", __file__, "`assume="):
        _ = numpyro_transform(f, 0.0).sign


def test_a_function_of_a_vector_has_no_sign():
    with refused("one number", "(2,)"):
        _ = numpyro_transform(jnp.cumsum, jnp.zeros(2)).sign


# paramax


class Line(eqx.Module):
    slope: jax.Array
    shift: jax.Array

    def __call__(self, x):
        return self.slope * x + self.shift


def line(freeze):
    return Line(paramax.Parameterize(jnp.exp, jnp.log(2.0)), freeze(jnp.ones(())))


@pytest.mark.parametrize(
    "adapter",
    [
        lambda: flowjax_bijection(line(paramax.non_trainable), 0.0),
        lambda: flowjax_bijection(paramax.NonTrainable(line(lambda x: x)), 0.0),
        lambda: paramax.non_trainable(flowjax_bijection(line(lambda x: x), 0.0)),
    ],
)
def test_wrapped_parameters_are_unwrapped(adapter):
    adapter = adapter()
    same(jax.jit(lambda b: (b.transform(1.0), b.inverse(3.0)))(adapter), (3.0, 1.0))


def test_flowjaxs_own_methods_are_still_pytrees():
    flowjax_bijection(jnp.exp, 0.0)
    assert jax.tree.leaves(bijections.Loc(2.0).transform) == [2.0]


@pytest.mark.slow
def test_frozen_parameters_are_not_trained():
    adapter = flowjax_bijection(line(paramax.non_trainable), 0.0)
    flow = distributions.Transformed(distributions.StandardNormal(), adapter)
    decaying = optax.adamw(0.1, weight_decay=0.5)
    data = jnp.linspace(4, 5, 20)
    flow, _ = fit_to_data(KEY, flow, data, optimizer=decaying, max_epochs=2, show_progress=False)
    assert flow.bijection.transform(0.0) == 1
    assert abs(flow.bijection.transform(1.0) - 3) > 0.01
