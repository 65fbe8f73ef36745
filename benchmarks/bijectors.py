"""Every bijector that distrax, flowjax and NumPyro export, at random parameters.

Each maker takes a NumPy generator and returns a `Sample`. They need `jax.enable_x64`.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import distrax
import equinox as eqx
import flowjax.bijections as fj
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from numpyro import nn
from numpyro.distributions import flows
from numpyro.distributions import transforms as tr

N = 4
MONOTONE = dict(assume="monotone")


class Sample(NamedTuple):
    """A forward function, an input, and what is truly said of it. `inverse` is the library's."""

    f: Callable
    x: np.ndarray
    options: dict[str, Any]
    inverse: Callable | None


def _normal(rng, *shape, scale=1.0):
    return jnp.asarray(scale * rng.normal(size=shape))


def _key(rng):
    return jax.random.key(rng.integers(2**31))


def _lower(rng):
    return jnp.tril(_normal(rng, N, N), -1) + jnp.diag(jnp.exp(_normal(rng, N, scale=0.5)))


def _network(rng, ins, *shape):
    first, last = _normal(rng, ins, 8), _normal(rng, 8, int(np.prod(shape)), scale=0.4)
    return lambda x: (jax.nn.gelu(x @ first) @ last).reshape(shape)


def _distrax(make, **options):
    def sample(rng):
        bijector = make(rng)

        def inverse(y):
            x, log_det = bijector.inverse_and_log_det(y)
            return x, log_det.sum()

        return Sample(bijector.forward, rng.normal(size=N), options, inverse)

    return sample


def _affine(params):
    return distrax.ScalarAffine(params[..., 0], log_scale=params[..., 1])


DISTRAX = {
    "DiagLinear": _distrax(lambda r: distrax.DiagLinear(_normal(r, N))),
    "DiagPlusLowRankLinear": _distrax(
        lambda r: distrax.DiagPlusLowRankLinear(jnp.exp(_normal(r, N)), *_normal(r, 2, N, 2))
    ),
    "GumbelCDF": _distrax(lambda r: distrax.GumbelCDF()),
    "LowerUpperTriangularAffine": _distrax(
        lambda r: distrax.LowerUpperTriangularAffine(_normal(r, N, N), _normal(r, N))
    ),
    "MaskedCoupling": _distrax(
        lambda r: distrax.MaskedCoupling(jnp.arange(N) % 2 == 0, _network(r, N, N, 2), _affine)
    ),
    "RationalQuadraticSpline": _distrax(
        lambda r: distrax.RationalQuadraticSpline(_normal(r, N, 25), -2.0, 2.0)
    ),
    "ScalarAffine": _distrax(lambda r: _affine(_normal(r, N, 2))),
    "Shift": _distrax(lambda r: distrax.Shift(_normal(r, N))),
    "Sigmoid": _distrax(lambda r: distrax.Sigmoid()),
    "SplitCoupling": _distrax(
        lambda r: distrax.SplitCoupling(2, 1, _network(r, 2, N - 2, 2), _affine)
    ),
    "Tanh": _distrax(lambda r: distrax.Tanh()),
    "TriangularLinear": _distrax(lambda r: distrax.TriangularLinear(_lower(r))),
    "UnconstrainedAffine": _distrax(
        lambda r: distrax.UnconstrainedAffine(_normal(r, N, N), _normal(r, N))
    ),
}


def shaken(module, rng, scale=0.3):
    """A flowjax module whose trainable parameters have moved from where they start."""
    frozen = lambda leaf: isinstance(leaf, paramax.NonTrainable)  # noqa: E731
    shake = lambda a: a + _normal(rng, *a.shape, scale=scale).astype(a.dtype)  # noqa: E731
    return jax.tree.map(
        lambda a: shake(a) if eqx.is_inexact_array(a) else a, module, is_leaf=frozen
    )


def _flowjax(make, inverts=True, point=lambda x: x, scale=0.3, **options):
    def sample(rng):
        bijection = shaken(make(rng), rng, scale)
        condition = None if bijection.cond_shape is None else _normal(rng, *bijection.cond_shape)
        inverse = (lambda y: bijection.inverse_and_log_det(y, condition)) if inverts else None
        x = point(np.asarray(rng.normal(size=bijection.shape)))
        return Sample(lambda x: bijection.transform(x, condition), x, options, inverse)

    return sample


def _conditioned(rng):
    return dict(key=_key(rng), transformer=fj.Affine(), dim=N, nn_width=8, nn_depth=1)


FLOWJAX = {
    "AdditiveCondition": _flowjax(lambda r: fj.AdditiveCondition(_network(r, 3, N), (N,), (3,))),
    "Affine": _flowjax(lambda r: fj.Affine(jnp.zeros(N))),
    "BlockAutoregressiveNetwork": _flowjax(
        lambda r: fj.BlockAutoregressiveNetwork(_key(r), dim=N, depth=1, block_dim=3),
        inverts=False,
        **MONOTONE,
    ),
    "Coupling": _flowjax(lambda r: fj.Coupling(untransformed_dim=2, **_conditioned(r))),
    "DiscreteCosine": _flowjax(lambda r: fj.DiscreteCosine((N,))),
    "Exp": _flowjax(lambda r: fj.Exp((N,))),
    "Flip": _flowjax(lambda r: fj.Flip((N,))),
    "Householder": _flowjax(lambda r: fj.Householder(_normal(r, N))),
    "Identity": _flowjax(lambda r: fj.Identity((N,))),
    "LeakyTanh": _flowjax(lambda r: fj.LeakyTanh(r.uniform(0.3, 1), (N,))),
    "Loc": _flowjax(lambda r: fj.Loc(jnp.zeros(N))),
    "MaskedAutoregressive": _flowjax(lambda r: fj.MaskedAutoregressive(**_conditioned(r))),
    "Permute": _flowjax(lambda r: fj.Permute(jnp.asarray(r.permutation(N)))),
    "Planar": _flowjax(lambda r: fj.Planar(_key(r), dim=N), inverts=False),
    "Power": _flowjax(lambda r: fj.Power(r.uniform(0.5, 3), (N,)), point=np.exp, domain=(0, None)),
    "RationalQuadraticSpline": _flowjax(lambda r: fj.RationalQuadraticSpline(knots=8, interval=3)),
    "Scale": _flowjax(lambda r: fj.Scale(jnp.ones(N))),
    "Sigmoid": _flowjax(lambda r: fj.Sigmoid((N,))),
    "SoftPlus": _flowjax(lambda r: fj.SoftPlus((N,))),
    "Tanh": _flowjax(lambda r: fj.Tanh((N,))),
    "TriangularAffine": _flowjax(lambda r: fj.TriangularAffine(jnp.zeros(N), _lower(r))),
}


def _numpyro(make, shape=(N,), inverts=True, point=lambda x: x, **options):
    def sample(rng):
        transform = make(rng)

        def inverse(y):
            x = transform.inv(y)
            return x, -jnp.sum(transform.log_abs_det_jacobian(x, y))

        x = point(rng.normal(size=shape))
        return Sample(transform, x, options, inverse if inverts else None)

    return sample


def _stax(rng, layer):
    start, apply = layer
    params = shaken(start(_key(rng), (N,))[1], rng)
    return lambda x: apply(params, x)


def _covariance(x):
    return x @ x.T + np.eye(len(x))


def _correlation(x):
    sizes = np.sqrt(np.diag(covariance := _covariance(x)))
    return covariance / np.outer(sizes, sizes)


NUMPYRO = {
    "AbsTransform": _numpyro(
        lambda r: tr.AbsTransform(), inverts=False, point=np.exp, domain=(0, None)
    ),
    "AffineTransform": _numpyro(lambda r: tr.AffineTransform(*_normal(r, 2, N))),
    "BlockNeuralAutoregressiveTransform": _numpyro(
        lambda r: flows.BlockNeuralAutoregressiveTransform(
            _stax(r, nn.BlockNeuralAutoregressiveNN(N, [3]))
        ),
        inverts=False,
        **MONOTONE,
    ),
    "CholeskyTransform": _numpyro(lambda r: tr.CholeskyTransform(), (3, 3), point=_covariance),
    "ComplexTransform": _numpyro(lambda r: tr.ComplexTransform(), (N, 2)),
    "CorrCholeskyTransform": _numpyro(lambda r: tr.CorrCholeskyTransform(), (6,)),
    "CorrMatrixCholeskyTransform": _numpyro(
        lambda r: tr.CorrMatrixCholeskyTransform(), (3, 3), point=_correlation
    ),
    "DiscreteCosineTransform": _numpyro(lambda r: tr.DiscreteCosineTransform(smooth=r.random())),
    "ExpTransform": _numpyro(lambda r: tr.ExpTransform()),
    "HaarTransform": _numpyro(lambda r: tr.HaarTransform(), (7,)),
    "IdentityTransform": _numpyro(lambda r: tr.IdentityTransform()),
    "InverseAutoregressiveTransform": _numpyro(
        lambda r: flows.InverseAutoregressiveTransform(
            _stax(r, nn.AutoregressiveNN(N, [8], permutation=jnp.asarray(r.permutation(N))))
        )
    ),
    "L1BallTransform": _numpyro(lambda r: tr.L1BallTransform()),
    "LowerCholeskyAffine": _numpyro(lambda r: tr.LowerCholeskyAffine(_normal(r, N), _lower(r))),
    "LowerCholeskyTransform": _numpyro(lambda r: tr.LowerCholeskyTransform(), (6,)),
    "OrderedTransform": _numpyro(lambda r: tr.OrderedTransform()),
    "PackRealFastFourierCoefficientsTransform": _numpyro(
        lambda r: tr.PackRealFastFourierCoefficientsTransform()
    ),
    "PermuteTransform": _numpyro(lambda r: tr.PermuteTransform(jnp.asarray(r.permutation(N)))),
    "PowerTransform": _numpyro(lambda r: tr.PowerTransform(r.uniform(0.5, 3)), point=np.exp),
    "RealFastFourierTransform": _numpyro(lambda r: tr.RealFastFourierTransform()),
    "RecursiveLinearTransform": _numpyro(
        lambda r: tr.RecursiveLinearTransform(_normal(r, 2, 2)), (N, 2)
    ),
    "ReshapeTransform": _numpyro(lambda r: tr.ReshapeTransform((2, 2), (N,))),
    "ScaledUnitLowerCholeskyTransform": _numpyro(
        lambda r: tr.ScaledUnitLowerCholeskyTransform(), (6,)
    ),
    "SigmoidTransform": _numpyro(lambda r: tr.SigmoidTransform()),
    "SimplexToOrderedTransform": _numpyro(
        lambda r: tr.SimplexToOrderedTransform(), point=lambda x: np.exp(x) / np.exp(x).sum()
    ),
    "SoftplusLowerCholeskyTransform": _numpyro(lambda r: tr.SoftplusLowerCholeskyTransform(), (6,)),
    "SoftplusTransform": _numpyro(lambda r: tr.SoftplusTransform()),
    "StickBreakingTransform": _numpyro(lambda r: tr.StickBreakingTransform()),
    "ZeroSumTransform": _numpyro(lambda r: tr.ZeroSumTransform()),
}

MAKERS = {"distrax": DISTRAX, "flowjax": FLOWJAX, "NumPyro": NUMPYRO}

# Abstract classes, and wrappers that are whatever they are given.
LEFT_OUT = {
    "distrax": "Bijector Block Chain Inverse Lambda Linear",
    "flowjax": "AbstractBijection Chain Concatenate EmbedCondition Indexed Invert NumericalInverse "
    "Reshape Sandwich Scan Stack Vmap",
    "NumPyro": "CatTransform ComposeTransform IndependentTransform ParameterFreeTransform "
    "Transform UnpackTransform",
}


def exported(library):
    base, *modules = {
        "distrax": (distrax.Bijector, distrax),
        "flowjax": (fj.AbstractBijection, fj),
        "NumPyro": (tr.Transform, tr, flows),
    }[library]
    return {
        name
        for module in modules
        for name, kind in vars(module).items()
        if inspect.isclass(kind) and issubclass(kind, base) and not name.startswith("_")
    }
