"""A forward function inside the distributions of NumPyro, distrax and flowjax."""

import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import log_det, matrix, points
from jax.scipy import stats

import jaxharvest as jh
from jaxharvest.interop import distrax_bijector, flowjax_bijection, numpyro_transform

with warnings.catch_warnings():
    warnings.simplefilter("ignore", DeprecationWarning)
    import distrax
    import equinox as eqx
    import numpyro.distributions
    from flowjax import distributions

pytestmark = pytest.mark.sample(1)

A = np.float32(matrix(3, 3))


def in_numpyro(f, example, **options):
    base = numpyro.distributions.Normal(jnp.zeros(np.shape(example))).to_event(np.ndim(example))
    own = numpyro.distributions.TransformedDistribution(
        base, numpyro_transform(f, example, **options)
    )
    return own.log_prob, own.sample


def in_distrax(f, example, **options):
    base = distrax.Independent(distrax.Normal(jnp.zeros(np.shape(example)), 1.0), np.ndim(example))
    own = distrax.Transformed(base, distrax_bijector(f, example, **options))
    return own.log_prob, lambda key, shape: own.sample(seed=key, sample_shape=shape)


def in_flowjax(f, example, **options):
    base = distributions.StandardNormal(np.shape(example))
    own = distributions.Transformed(base, flowjax_bijection(f, example, **options))
    return own.log_prob, own.sample


everywhere = pytest.mark.parametrize("inside", [in_numpyro, in_distrax, in_flowjax])
adapters = pytest.mark.parametrize(
    "adapt", [numpyro_transform, distrax_bijector, flowjax_bijection]
)


def warp(x, scale=1.0):
    x = A @ x
    return jnp.exp(scale * (x + jnp.tanh(x)))


def density(f, x):
    return stats.norm.logpdf(x).sum() - log_det(f, x)


@pytest.mark.slow
@everywhere
@pytest.mark.parametrize("batch", [(), (3,), (2, 4)])
def test_densities_of_a_batch(inside, batch):
    log_prob, sample = inside(warp, jnp.zeros(3))
    x = np.float32(points(*batch, 3))
    y = jnp.vectorize(warp, signature="(n)->(n)")(x)
    same(
        jax.jit(log_prob)(y),
        jnp.vectorize(lambda x: density(warp, x), signature="(n)->()")(x),
        1e-5,
    )
    assert sample(jax.random.key(0), batch).shape == (*batch, 3)


@pytest.mark.slow
@everywhere
def test_scalar_events(inside):
    y = np.float32([[0.5, 2], [1, 3]])
    same(inside(jnp.exp, 0)[0](y), stats.norm.logpdf(np.log(y)) - np.log(y))


@pytest.mark.slow
@everywhere
def test_gradients_in_values_and_parameters(inside):
    def ours(x, scale):
        f = lambda x: warp(x, scale)  # noqa: E731
        return inside(f, x)[0](f(x))

    def exact(x, scale):
        return density(lambda x: warp(x, scale), x)

    x = np.float32(points(3))
    same(*(jax.jit(jax.grad(g, (0, 1)))(x, 0.7) for g in (ours, exact)), 1e-4)


@pytest.mark.slow
@everywhere
def test_an_impossible_value_has_density_zero_and_spoils_nothing(inside):
    def total(scale, y):
        densities = inside(lambda x: warp(x, scale), jnp.zeros(3))[0](y)
        return jnp.where(densities > -jnp.inf, densities, 0).sum(), densities

    y = np.float32([[1, 2, 3], [1, -2, 3]])
    gradient = jax.jit(jax.grad(total, has_aux=True))
    slope, densities = gradient(0.7, y)
    assert np.isfinite(densities[0])
    assert densities[1] == -np.inf
    same(slope, gradient(0.7, y[:1])[0], 1e-5)


@pytest.mark.slow
@everywhere
def test_options(inside):
    log_prob = inside(jnp.square, jnp.zeros(2), domain=([0, 1], None), event_ndims=1)[0]
    y = np.float32([[0.25, 2.25], [4, 9], [4, 0.25]])
    exact = (stats.norm.logpdf(y**0.5) - np.log(2 * y**0.5)).sum(-1)
    same(log_prob(y), exact.at[2].set(-np.inf))
    assert inside(jax.nn.relu, 0.0)[0](0.0) == -np.inf
    same(
        inside(lambda x: x / jnp.hypot(1, x), 0.0, assume="monotone")[0](0.0), stats.norm.logpdf(0)
    )


def test_an_impossible_value_in_a_composed_transform():
    own = numpyro.distributions
    ours, shift = numpyro_transform(jnp.exp, 0.0), own.transforms.AffineTransform(0.3, 1.7)
    unsure = numpyro_transform(jnp.exp, 0.0, on_invalid="nan")
    for parts, invalid in [
        ([ours, shift], -np.inf),
        ([shift, ours], -np.inf),
        ([shift, unsure, shift], np.nan),
    ]:
        theirs = [own.transforms.ExpTransform() if part is not shift else part for part in parts]
        got, want = (
            own.TransformedDistribution(
                own.Normal(validate_args=False),
                own.transforms.ComposeTransform(each),
                validate_args=False,
            ).log_prob
            for each in (parts, theirs)
        )
        same(jax.jit(got)(np.float32([-1, 2])), [invalid, want(2.0)])


@adapters
def test_going_forwards_is_the_function_itself(adapt):
    adapter = adapt(jnp.log, 0.0)
    forward = getattr(adapter, "forward", getattr(adapter, "transform", adapter))
    assert np.isnan(forward(-1.0))


def test_numpyro_keeps_the_log_det_where_values_saturate():
    transform = numpyro_transform(jnp.tanh, 0.0)
    same(transform.log_abs_det_jacobian(30.0, transform(30.0)), np.log(4) - 60)
    same(transform.log_abs_det_jacobian(0.0, None), 0)


@pytest.mark.slow
def test_events_that_change_shape():
    def lower(x):
        return jnp.zeros((2, 2)).at[np.tril_indices(2)].set(jnp.exp(x))

    x = np.float32(points(5, 3))
    transform, bijector = numpyro_transform(lower, x[0]), distrax_bijector(lower, x[0])
    assert transform.forward_shape((5, 3)) == (5, 2, 2)
    assert transform.inverse_shape((5, 2, 2)) == (5, 3)
    assert (transform.domain.event_dim, transform.codomain.event_dim) == (1, 2)
    same(transform.log_abs_det_jacobian(x, transform(x)), x.sum(-1))
    same(bijector.inverse_and_log_det(bijector.forward(x)), (x, -x.sum(-1)))
    with refused("keeps its shape", "(3,)", "(2, 2)"):
        flowjax_bijection(lower, x[0])


class Scale(eqx.Module):
    log_scale: jax.Array

    def __call__(self, x):
        return jnp.sinh(x * jnp.exp(self.log_scale))


@adapters
def test_an_adapter_is_a_pytree_of_the_functions_arrays(adapt):
    def invert(adapter):
        return (adapter.inv if adapt is numpyro_transform else adapter.inverse)(jnp.sinh(2.0))

    adapter = adapt(Scale(jnp.zeros(())), 0.0)
    same(jax.jit(invert)(adapter), 2)
    same(jax.tree.leaves(jax.grad(invert)(adapter))[0], -2)
    same(jax.jit(invert)(adapt(jnp.sinh, 0.0, domain=(0, 5))), 2)


@adapters
def test_refusals(adapt):
    with refused("`integer_pow`", "is not injective"):
        adapt(lambda x: x**2, 0.0)
    with refused("No log-determinant"):
        adapt(lambda x: jnp.append(x, x.sum()), jnp.zeros(2))
    with refused("from one array to one array"):
        adapt(lambda x: (x[0], x[1]), jnp.zeros(2))
    with refused("must be one array"):
        adapt(jnp.exp, {"x": 0.0})
    for options in (dict(event_ndims=0), dict(reduce_ildj=False)):
        with refused("its example is one event"):
            adapt(jnp.exp, jnp.zeros(2), **options)
    with refused("asume"):
        adapt(jnp.exp, 0.0, asume="monotone")


@pytest.mark.slow
def test_an_array_of_other_events_is_refused():
    with refused("have the shape (3,)", "(3, 2)"):
        distrax_bijector(warp, jax.ShapeDtypeStruct((3,), np.float32)).inverse(jnp.ones((3, 2)))


def test_a_missing_library_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "numpyro", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'jaxharvest\[numpyro\]'"):
        jh.interop.numpyro_transform(jnp.exp, 0.0)


@pytest.mark.slow
def test_libraries_are_imported_only_on_use():
    code = "import sys, jaxharvest; print({'numpyro', 'distrax', 'flowjax'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
