"""Complex values count as their real and imaginary parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import refused, same
from jacobians import matrix, points, table
from jax import lax
from jax.numpy import fft

import jaxharvest as jh


def complexes(*shape, seed=0):
    return points(*shape, seed=seed) + 1j * points(*shape, seed=seed + 9)


Z, C, X = complexes(6), complexes(6, seed=1), points(6)
A = matrix(6, 6) + 0.3j * matrix(6, 6, seed=1)


def reals(z):
    return jnp.stack([z.real, z.imag]).ravel() if jnp.iscomplexobj(z) else z.ravel()


def log_det(f, x, c):
    def real(v):
        own = lax.complex(*v.reshape(2, *x.shape)) if jnp.iscomplexobj(x) else v.reshape(x.shape)
        return reals(f(own, c))

    return jnp.linalg.slogdet(jax.jacfwd(real)(reals(x)))[1]


def coupling(z, c):
    a, b = jnp.split(z, 2)
    return jnp.concatenate([b * jnp.exp(jnp.sin(a) * c[:3] / 3) + jnp.abs(a), a])


def layers(f):
    return lambda z, c: lax.scan(lambda z, c: (f(z, c), None), z, jnp.stack([c, 1j * c]))[0]


CASES = {
    "scale": (lambda z, c: (c * z + 1j) / c[::-1], Z),
    "conjugate": (lambda z, c: -z.conj()[::-1] * 2, Z),
    "reciprocal": (lambda z, c: jnp.log(jnp.sqrt(c / z)), Z),
    "matrix": (lambda z, c: (A + jnp.diag(c) / 9) @ z, Z),
    "matrix on the right": (lambda z, c: z @ (A + c / 9), complexes(2, 6)),
    "real matrix": (lambda z, c: A.real @ z, Z),
    "solve": (lambda z, c: jnp.linalg.solve(A + c / 9, z), Z),
    "widely linear": (lambda z, c: z + c * z.conj() / 3, Z),
    "coupling": (lambda z, c: coupling(coupling(z, c), c), Z),
    "parts coupled": (lambda z, c: z.real + 1j * (z.imag * jnp.exp(z.real) + c.real), Z),
    "masked": (lambda z, c: jnp.where(X > 0, z, z * c + jnp.sin((X > 0) * z).sum()), Z),
    "traced permutation": (lambda z, c: z[jnp.argsort(c.real)], Z),
    "scan": (layers(coupling), Z),
    "scan of matrices": (layers(lambda z, c: A @ fft.fft(coupling(z, c), norm="ortho")), Z),
    "to complex": (lambda x, c: (x[:3] + 1j * x[3:]) * c[:3], X),
    "to real": (lambda z, c: jnp.concatenate([(c * z).real, jnp.sinh((c * z).imag)]), Z),
    "fft": (lambda z, c: fft.fftshift(fft.fft(z) * c), Z),
    "ifft2": (lambda z, c: fft.ifft2(z, norm="ortho"), Z.reshape(2, 3)),
    "split step": (lambda z, c: fft.ifft(fft.fft(z, axis=0) * c[:3], axis=0), Z.reshape(2, 3)),
    "real filter": (lambda x, c: fft.irfft(fft.rfft(x) * c[:4]), X),
    "odd filter": (lambda x, c: fft.irfft(fft.rfft(x) * jnp.exp(c.real[:3]), 5), X[:5]),
    "real part": (lambda x, c: fft.ifft(fft.fft(x) * c).real, X),
    "convolution": (lambda x, c: jnp.real(fft.ifft(fft.fft(x) * fft.fft(c.real))), X),
    "image filter": (lambda x, c: fft.irfft2(fft.rfft2(x) * c.reshape(2, 3)), points(3, 2, 4)),
    "image, real part": (lambda x, c: fft.ifft2(fft.fft2(x) / c.reshape(2, 3)).real, points(2, 3)),
}


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(CASES))
def test_against_the_real_jacobian(case):
    f, x = case

    @jax.jit
    def everything(x, c):
        y, ldj = f(x, c), log_det(f, x, c)
        got = jh.inverse_and_ildj(f, x)(y, c=c), jh.call_and_ldj(f)(x, c=c)
        return got, ((x, -ldj), (y, ldj))

    with jax.enable_x64():
        same(*jax.device_get(everything(x, C)), 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["coupling", "convolution"])
@pytest.mark.unoptimised
def test_derivatives(name):
    f, x = CASES[name]

    def ours(x, c):
        found, ildj = jh.inverse_and_ildj(f)(f(x, c), c=c)
        return jnp.abs(found + 1).sum() + ildj

    def exact(x, c):
        return jnp.abs(x + 1).sum() - log_det(f, x, c)

    with jax.enable_x64():
        same(*(jax.jit(jax.grad(g, (0, 1)))(x, C) for g in (ours, exact)), 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6,), (5,)])
@pytest.mark.unoptimised
def test_a_real_transform_has_constant_outputs(shape):
    with jax.enable_x64():
        x = points(*shape)
        y, jacobian = fft.rfft(x), jax.jacfwd(lambda x: reals(fft.rfft(x)))(x)
        inverse = jax.jit(jh.inverse_and_ildj(fft.rfft, x))
        same(inverse(y), (x, -np.linalg.slogdet(jacobian.T @ jacobian)[1] / 2), 1e-9)
        assert np.isnan(inverse(y + 1j)[0]).all()
        same(jax.jit(jh.inverse(fft.fft, x))(fft.fft(x)), x, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("real", [True, False])
def test_a_filter_has_no_size_limit(real):
    def f(x, k):
        if real:
            return fft.irfft(fft.rfft(x) * fft.rfft(k))
        return fft.ifft(fft.fft(x) * fft.fft(k)).real

    x, k = np.float32(points(2, 20000)), np.float32(np.pad([1, 0.4, -0.3], (0, 19997)))
    found, ildj = jax.jit(jh.inverse_and_ildj(f, event_ndims=1))(f(x, 2 * k), k=2 * k)
    np.testing.assert_allclose(found, x, atol=1e-5)
    np.testing.assert_allclose(-ildj, np.log(abs(np.fft.fft(np.float64(2 * k)))).sum(), 1e-4)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_singular_filter_gives_no_number():
    def f(x, k):
        return fft.irfft(fft.rfft(x) * fft.rfft(k))

    k = np.pad(np.full(5, 0.3), (1, 24))
    assert np.isnan(jax.jit(jh.inverse(f))(points(30), k=k)).all()
    with refused("Cannot invert"):
        jh.inverse(lambda x: fft.irfft(fft.rfft(x) * np.fft.rfft(k)))(points(30))
    with refused("Cannot invert"):  # An odd filter has no real part.
        jh.inverse(lambda x: fft.ifft(fft.fft(x) * 1j).real)(X)


@pytest.mark.slow
@pytest.mark.unoptimised
@pytest.mark.parametrize("kind", ["real", "complex", "image"])
def test_a_blur_that_leaves_only_rounding_gives_no_number(kind):
    def f(x, width):
        gains = jnp.exp(-width * fft.fftfreq(8) ** 2)
        if kind == "real":
            return fft.irfft(fft.rfft(x) * gains[:5])
        return (
            fft.ifft(fft.fft(x) * gains)
            if kind == "complex"
            else (fft.irfft2(fft.rfft2(x) * gains[:, None]))
        )

    x = np.float32(points(8, 8)) * (1 + 2j if kind == "complex" else 1)
    there_and_back = jax.jit(lambda width: jh.inverse(f)(f(x, width), width=width))
    same(there_and_back(10.0), x, 1e-4)
    assert np.isnan(there_and_back(100.0)).all()


LOSSY = {
    "exp": jnp.exp,
    "square": lambda z: z**2,
    "cube": lambda z: z**3,
    "product": lambda z: z * z.conj(),
    "size": jnp.abs,
    "real part": lambda z: z.real + 0j,
    "with its conjugate": lambda z: z + z.conj(),
    "zero factor": lambda z: z * (C * (X > 0)),
    "irfft": fft.irfft,
}


@pytest.mark.sample(1)
@pytest.mark.parametrize(**table(LOSSY))
def test_what_is_not_injective_is_refused(case):
    with refused("Cannot invert"):
        jh.call_and_ldj(case)(Z)


@pytest.mark.slow
@pytest.mark.unoptimised
def test_options():
    def f(z, c):
        return c * z

    z, c = np.complex64([1 + 2j, -1j]), np.complex64([2j, 0])
    found, ildj = jax.vmap(jh.inverse_and_ildj(f, on_invalid="-inf"))(z, c=c)
    same((found[0], ildj), (z[0] / 2j, np.float32([-np.log(4), -np.inf])))
    assert np.isfinite(found).all()
    same(jh.ildj(f, reduce_ildj=False)(z, c=c + 1), -np.log(np.float32([5, 1])))
    same(jh.call_and_ldj(f, reduce_ildj=False)(z, c=c + 1)[1], np.log(np.float32([5, 1])))
    inside = jh.inverse(f, event_ndims=0, domain=(0, None))(z, c=1.0)
    assert np.isnan(inside).tolist() == [False, True]
    same(jh.inverse(fft.fft)(X), fft.ifft(X))


def test_a_custom_inverse_and_a_plant_count_both_parts():
    square = jh.custom_inverse(lambda z: z**2)
    square.def_inverse_unary(jnp.sqrt)
    z = np.complex64([2 + 1j, 1 - 1j])
    same(jax.jit(jh.inverse_and_ildj(square))(z**2), (z, -np.log(np.float32(20 * 8))), 1e-5)
    edited = jh.plant(jh.call_and_ldj(lambda z: jh.sow(z, "h") + 1))
    same(edited({"h": lambda h: 3j * h}, z), (3j * z + 1, np.log(np.float32(81))), 1e-5)
