"""The `sample` methods of NumPyro and distrax, against their own `log_prob`."""

import warnings

import densities
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from numpyro import distributions as npd

import jaxharvest as jh

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
A, L = jnp.array([0.8, 1.5, 3.0]), jnp.array([[2.0, 0, 0], [0.5, 1, 0], [-1, 0.3, 0.7]])

NUMPYRO = {
    "Normal": lambda a: npd.Normal(a, a),
    "HalfNormal": npd.HalfNormal,
    "HalfCauchy": npd.HalfCauchy,
    "LogNormal": lambda a: npd.LogNormal(a, a),
    "Exponential": npd.Exponential,
    "Gamma": lambda a: npd.Gamma(a, a),
    "InverseGamma": lambda a: npd.InverseGamma(a, a),
    "Chi2": npd.Chi2,
    "Beta": lambda a: npd.Beta(a, a + 1),
    "Dirichlet": npd.Dirichlet,
    "Uniform": lambda a: npd.Uniform(-a, a),
    "LogUniform": lambda a: npd.LogUniform(a, 2 * a),
    "Laplace": lambda a: npd.Laplace(a, a),
    "Logistic": lambda a: npd.Logistic(a, a),
    "Gumbel": lambda a: npd.Gumbel(a, a),
    "Pareto": lambda a: npd.Pareto(a, a),
    "Weibull": lambda a: npd.Weibull(a, a),
    "Gompertz": lambda a: npd.Gompertz(a, a),
    "MultivariateNormal": lambda a: npd.MultivariateNormal(a, scale_tril=a * L),
    "GaussianRandomWalk": lambda a: npd.GaussianRandomWalk(a, 5),
    "Poisson": npd.Poisson,
    "Bernoulli": lambda a: npd.Bernoulli(logits=a),
    "Categorical": lambda a: npd.Categorical(logits=a),
    "CategoricalProbs": lambda a: npd.Categorical(a / a.sum()),
    "DiscreteUniform": lambda a: npd.DiscreteUniform(1, 6),
    "Mixture": lambda a: npd.MixtureSameFamily(npd.Categorical(logits=a), npd.Normal(a, a)),
    "Sigmoid": lambda a: npd.TransformedDistribution(
        npd.Normal(a), npd.transforms.SigmoidTransform()
    ),
    "Ordered": lambda a: npd.TransformedDistribution(
        npd.Normal(a).to_event(1), npd.transforms.OrderedTransform()
    ),
}
DISTRAX = {
    "Normal": lambda a: distrax.Normal(a, a),
    "Gamma": lambda a: distrax.Gamma(a, a),
    "Beta": lambda a: distrax.Beta(a, a + 1),
    "Dirichlet": distrax.Dirichlet,
    "Laplace": lambda a: distrax.Laplace(a, a),
    "Logistic": lambda a: distrax.Logistic(a, a),
    "Gumbel": lambda a: distrax.Gumbel(a, a),
    "Uniform": lambda a: distrax.Uniform(-a, a),
    "Diagonal": lambda a: distrax.MultivariateNormalDiag(a, a),
    "Triangular": lambda a: distrax.MultivariateNormalTri(a, a * L),
    "Bernoulli": lambda a: distrax.Bernoulli(logits=a),
    "Categorical": lambda a: distrax.Categorical(logits=a),
    "OneHot": lambda a: distrax.OneHotCategorical(logits=a),
    "Mixture": lambda a: distrax.MixtureSameFamily(distrax.Categorical(a), distrax.Normal(a, a)),
    "Tanh": lambda a: distrax.Transformed(distrax.Normal(a / 9, 0.5), distrax.Tanh()),
    "Spline": lambda a: distrax.Transformed(
        distrax.Normal(0.0, 1.0), distrax.RationalQuadraticSpline(jnp.sin(jnp.resize(a, 10)), -2, 2)
    ),
    "Coupling": lambda a: distrax.Transformed(
        distrax.MultivariateNormalDiag(a, a),
        distrax.MaskedCoupling(
            np.array([True, False, True]),
            lambda x: jnp.tanh(x @ L),
            lambda h: distrax.ScalarAffine(h, log_scale=h),
        ),
    ),
}


def agree(make, sampler):
    x = jax.jit(sampler)(jax.random.key(0), A)
    ours = jax.jit(jax.value_and_grad(jh.log_prob(sampler), 1))
    theirs = jax.jit(jax.value_and_grad(lambda x, a: make(a).log_prob(x).sum(), 1))
    same(ours(x, A), theirs(x, A), 1e-3)


@pytest.mark.slow
@pytest.mark.sample(3)
@pytest.mark.parametrize("name", NUMPYRO)
def test_numpyro(name):
    agree(make := NUMPYRO[name], lambda key, a: make(a).sample(key, (20,)))


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("name", DISTRAX)
def test_distrax(name):
    agree(make := DISTRAX[name], lambda key, a: make(a).sample(seed=key, sample_shape=20))


def test_a_refusal_names_the_users_line_and_not_the_librarys():
    with refused(f"`normal` at {__file__}", f"at {__file__}"):
        jh.log_prob(lambda key: npd.StudentT(3.0).sample(key))(0.0)


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("name", densities.MODELS)
def test_whole_models_agree_with_numpyros_log_density(name):
    model = densities.MODELS[name]
    with jax.enable_x64():
        ours, theirs = (jax.jit(jax.value_and_grad(f)) for f in (model.ours, model.theirs))
        for args in map(model.example, range(2)):
            same(ours(*args), theirs(*args), 1e-6)
