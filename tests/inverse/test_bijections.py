"""Functions that must invert, by family, against the Jacobian."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jacobians import check, matrix, points, table
from jax import lax, nn
from jax.scipy import linalg, special

pytestmark = pytest.mark.sample(1)

K = np.array([2.0, -0.5, 1.5, -3.0, 0.7, 1.1])
A, B, V = matrix(6, 6), matrix(3, 3, seed=1), points(6, 6, seed=2)
EVEN = np.arange(6) % 2 == 0
ORDER = np.array([3, 0, 4, 1, 5, 2])

ON_THE_LINE = {
    "exp": jnp.exp,
    "exp2": jnp.exp2,
    "expm1": jnp.expm1,
    "tanh": jnp.tanh,
    "sinh": jnp.sinh,
    "arcsinh": jnp.arcsinh,
    "arctan": jnp.arctan,
    "cbrt": jnp.cbrt,
    "erf": special.erf,
    "erfc": special.erfc,
    "sigmoid": nn.sigmoid,
    "expit": special.expit,
    "softplus": nn.softplus,
    "log_sigmoid": nn.log_sigmoid,
    "ndtr": special.ndtr,
    "normal cdf": lambda x: jax.scipy.stats.norm.cdf(x, 1.0, 2.0),
    "negative": lambda x: -x,
    "identity": lambda x: x,
    "cube": lambda x: x**3,
    "fifth power": lambda x: x**5,
    "float cube": lambda x: x**3.0,
    "inverse cube": lambda x: x**-3,
    "reciprocal": jnp.reciprocal,
    "into": lambda x: K / x,
    "over": lambda x: x / K,
    "affine": lambda x: K * x + 1,
    "from": lambda x: K - x,
    "exponential": lambda x: 2**x,
    "falling exponential": lambda x: 0.3**x,
    "logaddexp": lambda x: jnp.logaddexp(K, x),
    "logaddexp2": lambda x: jnp.logaddexp2(x, K),
    "arctan2 of x": lambda x: jnp.arctan2(x, K),
    "arctan2 by x": lambda x: jnp.arctan2(K, x),
    "degrees": jnp.rad2deg,
    "sinh-arcsinh": lambda x: jnp.sinh((jnp.arcsinh(x) + 0.3) * 1.5),
    "gumbel cdf": lambda x: jnp.exp(-jnp.exp(-x)),
    "sigmoid by hand": lambda x: 1 / (1 + jnp.exp(-x)),
    "softplus by hand": lambda x: jnp.log1p(jnp.exp(x)),
    "square of a positive": lambda x: jnp.exp(x) ** 2,
    "abs of a negative": lambda x: jnp.abs(-nn.softplus(x)),
    "sine of a small angle": lambda x: jnp.sin(jnp.tanh(x)),
    "relu of a positive": lambda x: nn.relu(jnp.exp(x)),
    "twice": lambda x: x + x,
    "scaled residual": lambda x: x * np.exp(K) + x,
    "mix": lambda x: 0.3 * x - (x - 1) / 4,
}
ON_THE_UNIT_INTERVAL = {
    "log": jnp.log,
    "log2": jnp.log2,
    "log10": jnp.log10,
    "log1p": jnp.log1p,
    "sqrt": jnp.sqrt,
    "rsqrt": lax.rsqrt,
    "power": lambda x: x**1.7,
    "negative power": lambda x: x**-0.5,
    "arctanh": jnp.arctanh,
    "arcsin": jnp.arcsin,
    "arccos": jnp.arccos,
    "arccosh": lambda x: jnp.arccosh(1 + x),
    "erfinv": special.erfinv,
    "logit": special.logit,
    "ndtri": special.ndtri,
    "kumaraswamy": lambda x: (1 - (1 - x) ** (1 / 2.5)) ** (1 / 1.5),
}
MOVEMENT = {
    "reshape": lambda x: 3 * x.reshape(2, 3),
    "fortran order": lambda x: x.reshape(2, 3, order="F"),
    "transpose": lambda x: jnp.exp(x.reshape(1, 2, 3).transpose(2, 0, 1)),
    "squeeze": lambda x: x[None, :, None].squeeze(0),
    "reverse": lambda x: K * x[::-1],
    "roll": lambda x: K * jnp.roll(x, 2),
    "rot90": lambda x: jnp.rot90(x.reshape(2, 3)),
    "slices": lambda x: (jnp.exp(x[4:]), x[:4]),
    "strides": lambda x: jnp.concatenate([x[1::2], 2 * x[::2]]),
    "split": lambda x: jnp.stack(jnp.split(x, 3), 1),
    "unstack": lambda x: [*jnp.unstack(x.reshape(3, 2))],
    "elements": lambda x: jnp.array([x[i] * (i + 1) for i in ORDER]),
    "copy": lambda x: jnp.array(x, copy=True),
    "gather": lambda x: K * x[ORDER],
    "take_along_axis": lambda x: jnp.take_along_axis(x, ORDER, 0),
    "scatter": lambda x: jnp.zeros(6).at[ORDER].set(K * x),
    "scatter-add": lambda x: jnp.ones(6).at[ORDER].add(K * x),
    "update": lambda x: x.at[2].set(jnp.exp(x[2])),
    "update by a slice": lambda x: x.at[1:4].multiply(3.0),
    "dynamic slices": lambda x: lax.dynamic_update_slice(
        x, 2 * lax.dynamic_slice(x, [1], [2]), [1]
    ),
    "select": lambda x: jnp.where(EVEN, jnp.exp(x), 3 * x),
    "select of several": lambda x: lax.select_n(np.int32(ORDER % 3), x, -x, jnp.sinh(x)),
    "pad and crop": lambda x: jnp.pad(x, (2, 1))[2:-1],
    "tile and crop": lambda x: jnp.tile(x, 2)[3:9],
    "repeat and stride": lambda x: jnp.repeat(x, 2)[::2],
    "diagonal": lambda x: jnp.diagonal(jnp.diag(2 * x)),
    "triangle": lambda x: jnp.zeros((3, 3)).at[np.tril_indices(3)].set(x)[np.tril_indices(3)],
    "dict": lambda x: {"b": jnp.exp(x[0]), "a": x[1:]},
    "widening": lambda x: x.astype(float),
    "barrier": lambda x: lax.optimization_barrier((x[:2], 2 * x[2:])),
}


def conditioner(a):
    """Anything but injective."""
    return jnp.sin(nn.relu(a @ V[: len(a)]) ** 2 + jnp.sort(a).sum())


def split_coupling(x):
    a, b = jnp.split(x, 2)
    shift, log_scale = jnp.split(conditioner(a), 2)
    return jnp.concatenate([a, b * jnp.exp(log_scale) + shift])


def float_masked(x, mask=EVEN * 1.0):
    h = conditioner(x * mask)
    return mask * x + (1 - mask) * (x * jnp.exp(h) + h)


def boolean_masked(x, mask=EVEN):
    h = conditioner(jnp.where(mask, x, 0))
    return jnp.where(mask, x, x * nn.softplus(h) + h)


def made(x):
    h = jnp.tanh(x @ (V * np.triu(np.ones((6, 6)))))
    h = h @ (V * np.triu(np.ones((6, 6)), 1))
    return x * jnp.exp(h) + h


def revnet(x):
    a = x[:3] + conditioner(x[3:])[:3]
    return jnp.concatenate([a, x[3:] + conditioner(a)[3:]])


COUPLINGS = {
    "split": split_coupling,
    "slice written twice": lambda x: jnp.concatenate([x[:2], x[2:] * jnp.exp(x[:2].sum())]),
    "strided": lambda x: x.at[1::2].set(x[1::2] * jnp.exp(conditioner(x[::2])[:3])),
    "added in place": lambda x: x.at[3:].add(conditioner(x[:3])[:3]),
    "multiplied in place": lambda x: x.at[3:].multiply(2 + conditioner(x[:3])[:3]),
    "float mask": float_masked,
    "float mask in the scale": lambda x: x * jnp.exp(~EVEN * conditioner(x * EVEN)),
    "boolean mask": boolean_masked,
    "mask built with jnp": lambda x: float_masked(x, jnp.arange(6) % 2),
    "stack": lambda x: float_masked(boolean_masked(split_coupling(x)[::-1]), ~EVEN * 1.0),
    "revnet": revnet,
    "autoregressive": made,
    "conditioned on an output": lambda x: (y := jnp.exp(x[:3]), x[3:] * y),
    "a while loop as conditioner": lambda x: x.at[1:].add(
        lax.while_loop(lambda a: a < 9, lambda a: a + 1, x[0])
    ),
    "ordered": lambda x: jnp.cumsum(x.at[1:].set(jnp.exp(x[1:]))),
    "stick-breaking": lambda x: (z := nn.sigmoid(x)) * jnp.append(1, jnp.cumprod(1 - z)[:-1]),
}
KERNEL = matrix(3, 3)[None, None]
convolve = functools.partial(
    lax.conv_general_dilated,
    window_strides=(1, 1),
    padding="SAME",
    dimension_numbers=("NHWC", "HWIO", "NHWC"),
)
LINEAR = {
    "on the left": lambda x: A @ x,
    "on the right": lambda x: x @ A + K,
    "shared by rows": lambda x: x.reshape(2, 3) @ B,
    "shared by columns": lambda x: B @ x.reshape(3, 2),
    "batched": lambda x: jnp.einsum("bij,bj->ib", matrix(2, 3, 3), x.reshape(2, 3)),
    "two axes": lambda x: jnp.tensordot(A.reshape(3, 2, 2, 3), x.reshape(2, 3)),
    "three operands": lambda x: jnp.einsum("ij,jk,kl->il", matrix(2, 2), x.reshape(2, 3), B),
    "elementwise einsum": lambda x: jnp.einsum("i,i->i", K, x),
    "triangular": lambda x: np.tril(A + 2 * np.eye(6)) @ x,
    "lu": lambda x: (jnp.tril(V, -1) + jnp.eye(6)) @ (jnp.triu(V, 1) + jnp.diag(K)) @ x,
    "solve": lambda x: jnp.linalg.solve(A, x),
    "solve for columns": lambda x: jnp.linalg.solve(B, x.reshape(3, 2)),
    "triangular solve": lambda x: linalg.solve_triangular(V + np.diag(K), x, lower=True),
    "transposed solve": lambda x: linalg.solve_triangular(V, x, trans=1, unit_diagonal=True),
    "solve on the right": lambda x: lax.linalg.triangular_solve(B + np.eye(3), x.reshape(2, 3)),
    "cholesky solve": lambda x: linalg.cho_solve(linalg.cho_factor(A @ A.T), x),
    "1x1 convolution": lambda x: convolve(x.reshape(1, 2, 1, 3), KERNEL),
    "depthwise": lambda x: convolve(x.reshape(1, 1, 2, 3), KERNEL[:, :, :1], feature_group_count=3),
    "wide convolution": lambda x: jnp.convolve(x, np.array([0.3, 2.0, -0.5]), "same"),
    "cumsum": jnp.cumsum,
    "reversed cumsum": lambda x: lax.cumsum(x.reshape(2, 3), 1, reverse=True),
    "cumprod": jnp.cumprod,
    "cumlogsumexp": lax.cumlogsumexp,
    "differences": lambda x: jnp.diff(x, prepend=0),
    "residual": lambda x: x + V @ x,
    "householder": lambda x: x - 2 * K * (K @ x) / (K @ K),
    "low rank": lambda x: K * x + V[:, :2] @ (V[:2] @ x),
    "plus the mean": lambda x: x + x.mean(),
    "sum and differences": lambda x: jnp.append(x.sum(), x[1:] - x[:-1]),
    "square of a sum of positives": lambda x: jnp.cumsum(jnp.exp(x)) ** 2,
    "psum over a vmap": jax.vmap(lambda x: x + lax.psum(x, "i"), axis_name="i"),
    "haar": lambda x: (x[::2] + x[1::2], x[::2] - x[1::2]),
    "rotation": lambda x: x.at[:2].set([0.6 * x[0] - 0.8 * x[1], 0.8 * x[0] + 0.6 * x[1]]),
    "circulant": lambda x: jnp.fft.irfft(jnp.fft.rfft(x) * np.fft.rfft(K), 6),
    "hartley": lambda x: (z := jnp.fft.fft(x)).real - z.imag,
    "between nonlinearities": lambda x: jnp.tanh((h := jnp.exp(x) / 9) + 0.5 * jnp.roll(h, 1)),
    "conditioned matrix": lambda x: (x[:3], (B + 0.1 * jnp.outer(x[:3], x[:3])) @ x[3:]),
}


@pytest.mark.parametrize(**table(ON_THE_LINE | MOVEMENT | COUPLINGS | LINEAR))
def test_inverts(case):
    check(case, points(6))


@pytest.mark.parametrize(**table(ON_THE_UNIT_INTERVAL))
def test_inverts_where_it_is_defined(case):
    check(case, points(6, low=0.05, high=0.95))


def test_apply():
    x = points(4)
    check(lambda x: x.at[1:3].apply(jnp.exp), x, expected=x[1:3].sum())


BRANCHES = {
    "square": (jnp.square, 0, np.inf),
    "left of a square": (lambda x: x * x, -np.inf, 0),
    "fourth power": (lambda x: x**4, -3, 0),
    "float square": (lambda x: x**2.0, -3, 0),
    "inverse square": (lambda x: x**-2, -3, 0),
    "shifted square": (lambda x: (x - 2) ** 2, -1, 2),
    "abs": (jnp.abs, -np.inf, 0),
    "cosh": (jnp.cosh, -3, 0),
    "sin": (jnp.sin, -np.pi / 2, np.pi / 2),
    "falling sin": (jnp.sin, np.pi / 2, 3 * np.pi / 2),
    "cos": (jnp.cos, 0, np.pi),
    "rising cos": (jnp.cos, -np.pi, 0),
    "tan": (jnp.tan, np.pi / 2, 3 * np.pi / 2),
    "relu": (nn.relu, 0, np.inf),
    "clip": (lambda x: jnp.clip(x, -1, 1), -1, 1),
    "a side for each element": (jnp.square, np.where(EVEN, 0, -2), np.where(EVEN, 2, 0)),
}


@pytest.mark.parametrize(**table(BRANCHES))
def test_a_domain_selects_a_branch(case):
    f, low, high = case
    start, end = np.maximum(low, -5), np.minimum(high, 5)
    check(f, start + (end - start) * points(6, low=0.05, high=0.95), domain=(low, high))


TRACED = {
    "scale": (lambda x, k: k * x, K),
    "divisor": (lambda x, k: x / k, K),
    "exponent": (lambda x, k: jnp.exp(x) ** k, K),
    "integer exponent": (lambda x, k: x**k, np.int32(3)),
    "base": (lambda x, k: k**x, np.abs(K)),
    "matrix": (lambda x, k: k @ x, A),
    "masked matrix": (lambda x, k: jnp.tril(k) @ x, V + np.diag(K)),
    "solve": (lambda x, k: jnp.linalg.solve(k, x), A),
    "residual": (lambda x, k: x + k @ x, V),
    "kernel": (lambda x, k: convolve(x.reshape(1, 2, 1, 3), k), KERNEL),
    "gather": (lambda x, k: K * x[k], ORDER),
    "gather of rows": (lambda x, k: x.reshape(3, 2)[k], np.array([2, 0, 1])),
    "scatter": (lambda x, k: jnp.zeros(6).at[k].set(jnp.exp(x)), ORDER),
    "scatter-add": (lambda x, k: jnp.ones(6).at[k].add(x), ORDER),
    "argsort": (lambda x, k: split_coupling(x[jnp.argsort(k)]), K),
    "shuffle": (lambda x, k: x[jax.random.permutation(jax.random.key(k), 6)], 1),
    "shuffled directly": (lambda x, k: K * jax.random.permutation(jax.random.key(k), x), 1),
    "roll": (lambda x, k: K * jnp.roll(x, k), 2),
    "predicate": (lambda x, k: jnp.where(k, jnp.exp(x), x[::1] * 3), EVEN),
    "boolean coupling": (lambda x, k: boolean_masked(x, k), EVEN),
    "boolean factor": (lambda x, k: float_masked(x, k * 1.0), EVEN),
    "mask, then mixed": (lambda x, k: x + 0.5 * jnp.where(k, x, 0)[::-1], K > 0),
    "mask, then a matrix": (lambda x, k: jnp.sinh(x) + V @ jnp.where(k, jnp.sinh(x), 1), EVEN),
    "boolean factor, then mixed": (lambda x, k: 2 * x + jnp.cumsum(k * x), EVEN),
    "one predicate": (lambda x, k: jnp.where(k > 0, x[::-1], 2 * x), 1.0),
}


@pytest.mark.parametrize(**table(TRACED))
def test_inverts_with_a_traced_parameter(case):
    f, k = case
    check(f, points(6), kwargs={"k": k})
