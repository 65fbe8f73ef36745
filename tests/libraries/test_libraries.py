"""Forward functions as distrax, flowjax, NumPyro and TensorFlow Probability ship them."""

import pathlib
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import same
from jacobians import around, check, each, matrix, points, table

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import bijectors
    import distrax
    import equinox as eqx
    import flowjax.bijections as fj
    import survey
    from flowjax import distributions, flows
    from tensorflow_probability.substrates.jax import bijectors as tfb

pytestmark = pytest.mark.sample(1)

DOC = (pathlib.Path(__file__).parents[2] / "docs" / "libraries.md").read_text()
X = points(6, low=-2.5, high=2.5)


@pytest.mark.parametrize(
    ("library", "name"), [(k, name) for k, own in bijectors.MAKERS.items() for name in own]
)
def test_the_survey_in_the_docs_is_true(library, name):
    verdict = survey.judge(library, name, seed=7)
    assert verdict.result != "WRONG"
    assert survey.row(library, name, verdict) in DOC


def test_the_survey_notices_a_wrong_log_det(monkeypatch):
    right = jh.inverse_and_ildj

    def wrong(*args):
        return lambda y: (right(*args)(y)[0], right(*args)(y)[1] + 1e-4)

    monkeypatch.setattr(jh, "inverse_and_ildj", wrong)
    assert survey.judge("distrax", "Tanh", 0).result == "WRONG"


def shift_and_log_scale(x, units, **_):
    hidden = jnp.tanh(x @ points(x.shape[-1], 2 * units))
    return hidden[..., :units], hidden[..., units:]


def masked_shift_and_log_scale(x):
    return jnp.tanh(jnp.triu(points(2, 6, 6), 1).mT @ x)[0], jnp.sin(jnp.tril(matrix(6, 6), -1) @ x)


TFP = {
    "SinhArcsinh": lambda: tfb.SinhArcsinh(np.float64(0.4), np.float64(1.6)),
    "Sigmoid": tfb.Sigmoid,
    "Sigmoid with bounds": lambda: tfb.Sigmoid(np.float64(-1), np.float64(3)),
    "Softplus": tfb.Softplus,
    "Softplus with a hinge": lambda: tfb.Softplus(np.float64(0.5)),
    "RealNVP": lambda: tfb.RealNVP(num_masked=2, shift_and_log_scale_fn=shift_and_log_scale),
    "Ascending": tfb.Ascending,
    "FillScaleTriL": lambda: tfb.FillScaleTriL(diag_shift=np.float64(1e-5)),
    "ScaleMatvecTriL": lambda: tfb.ScaleMatvecTriL(np.tril(matrix(6, 6)) + 2 * np.eye(6)),
    "Softsign": tfb.Softsign,
    "NormalCDF": tfb.NormalCDF,
    "MaskedAutoregressiveFlow": lambda: tfb.MaskedAutoregressiveFlow(masked_shift_and_log_scale),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(TFP))
def test_tensorflow_probability(case):
    with jax.enable_x64():
        y = jnp.array(case().forward(X))  # A new bijector, since each caches its pairs.
        own = case().inverse(y), case().inverse_log_det_jacobian(y, y.ndim)
        same(jax.jit(jh.inverse_and_ildj(case().forward, X))(y), own, 1e-8)
        same(jax.jit(jh.call_and_ldj(case().forward))(X), (y, -own[1]), 1e-8)


@pytest.mark.slow
def test_a_simplex_of_tensorflow_probability():
    x = np.float32(X)
    forward = tfb.IteratedSigmoidCentered().forward
    same(jax.jit(jh.inverse(forward, x))(forward(x)), x, 1e-4)

    softmax = tfb.SoftmaxCentered().forward
    same(jh.inverse(softmax, x)(softmax(x)), x, 1e-5)
    marked = jh.custom_inverse(lambda x: softmax(x))
    marked.def_inverse_unary(lambda y: jnp.log(y[:-1] / y[-1]))
    same(jh.inverse(marked, x)(softmax(x)), tfb.SoftmaxCentered().inverse(softmax(x)), 1e-5)


def spline():
    return fj.RationalQuadraticSpline(knots=5, interval=2)


FLOWS = {
    "coupling": (flows.coupling_flow, dict, ()),
    "spline coupling": (flows.coupling_flow, lambda: dict(transformer=spline()), ()),
    "autoregressive": (flows.masked_autoregressive_flow, dict, ()),
    "autoregressive spline": (
        flows.masked_autoregressive_flow,
        lambda: dict(transformer=spline()),
        "monotone",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize(**table(FLOWS))
def test_whole_flows_passed_through_jit(case):
    make, settings, assume = case

    @eqx.filter_jit
    def both(bijection, x):
        y = bijection.transform(x)
        ours = jh.inverse_and_ildj(bijection.transform, assume=assume)(y)
        return ours, bijection.inverse_and_log_det(y)

    with jax.enable_x64():
        base = distributions.Normal(jnp.zeros(6))
        flow = make(
            jax.random.key(0), base_dist=base, flow_layers=3, nn_width=8, invert=False, **settings()
        )
        ours, own = both(bijectors.shaken(flow.bijection, np.random.default_rng(0)), X)
        same(ours, own, 1e-8)
        same(ours[0], X, 1e-8)


@pytest.mark.slow
def test_a_chain_of_distrax_spline_couplings():
    def layer(i):
        conditioner = lambda x: jnp.sin(x @ points(6, 78, seed=i)).reshape(6, 13)  # noqa: E731
        inner = lambda params: distrax.RationalQuadraticSpline(params, -2.0, 2.0)  # noqa: E731
        return distrax.MaskedCoupling(jnp.arange(6) % 2 == i, conditioner, inner)

    def chain():
        return distrax.Chain([layer(0), distrax.Block(distrax.ScalarAffine(1.0, 0.5), 1), layer(1)])

    with jax.enable_x64():
        expected = chain().forward_log_det_jacobian(X)
    check(lambda x: chain().forward(x), X, expected=expected)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("library", ["distrax", "flowjax"])
def test_splines_on_and_around_their_knots(library, dtype):
    with jax.enable_x64(dtype == np.float64):
        if library == "distrax":
            own = distrax.RationalQuadraticSpline(points(16).astype(dtype), -2.0, 2.0)
            knots, forward = own.x_pos, own.forward_and_log_det
        else:
            own = bijectors.shaken(spline(), np.random.default_rng(0))
            knots, forward = bijectors.paramax.unwrap(own).x_pos[1:-1], own.transform_and_log_det
        x = np.concatenate([around(knots, dtype), dtype([-1e30, -7, 1e30])])
        y, ldj = jax.jit(jax.vmap(forward))(x)
        found, ildj = each(lambda x: forward(x)[0], y)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(found, x, 32 * eps, 64 * eps)
    np.testing.assert_allclose(-ildj, ldj, 0, 2e3 * eps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "joins"),
    [(lambda: fj.LeakyTanh(3.0).transform, [-3, 3]), (lambda: distrax.Sigmoid().forward, [-9])],
)
def test_pieces_that_do_not_quite_meet(make, joins):
    x = around(joins, np.float32)
    found, ildj = each(make(), jax.vmap(make())(x))
    np.testing.assert_allclose(found, x, 3e-5)
    assert np.isfinite(ildj).all()
