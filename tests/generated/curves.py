"""Random piecewise and monotone functions of one number, out to the far tails of a float type.

The oracle is NumPy in extended precision, with each slope written by hand. A result may be off by
as much as rounding the terms of its function explains, and no more."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxharvest as jh


def _bell(x):
    return np.exp(-np.abs(x)) / (1 + np.exp(-np.abs(x))) ** 2


# Each rises, keeps the sign of x, and comes with its slope. `m` is NumPy or `jax.numpy`.
SMOOTH = {
    "cube": (lambda m, x: x**3, lambda x: 3 * x**2),
    "fifth": (lambda m, x: x**5, lambda x: 5 * x**4),
    "cbrt": (lambda m, x: m.cbrt(x), lambda x: np.cbrt(x) ** -2 / 3),
    "expm1": (lambda m, x: m.expm1(x), np.exp),
    "sinh": (lambda m, x: m.sinh(x), np.cosh),
    "asinh": (lambda m, x: m.arcsinh(x), lambda x: 1 / np.hypot(1, x)),
    "tanh": (lambda m, x: m.tanh(x), lambda x: 4 * _bell(2 * x)),
    "atan": (lambda m, x: m.arctan(x), lambda x: 1 / (1 + x**2)),
}
# These rise without bound, so that every function is onto.
UNBOUNDED = {
    "line": (lambda m, x: x, np.ones_like),
    "asinh": SMOOTH["asinh"],
    "cube": SMOOTH["cube"],
    "symlog": (lambda m, x: m.sign(x) * m.log1p(abs(x)), lambda x: 1 / (1 + abs(x))),
    "signed square": (lambda m, x: x * abs(x), lambda x: 2 * abs(x)),
    "leaky": (lambda m, x: m.maximum(x, x / 64), lambda x: np.where(x > 0, 1, 1 / 64)),
}


class Case:
    """A sum of terms on either side of zero, with traced weights or constant ones."""

    def __init__(self, seed, dtype):
        self._rng = rng = np.random.default_rng(seed)
        self.dtype, self.traced, self.sign = dtype, bool(rng.integers(2)), int(rng.choice([-1, 1]))
        self.sides = [self._terms() for _ in range(rng.integers(1, 3))]
        self.weights = np.exp(rng.uniform(-4, 4, (2, 3))).astype(np.float32).astype(dtype)
        self.names = [[name for name, _ in side] for side in self.sides]

    def _terms(self):
        first = list(UNBOUNDED.items())[self._rng.integers(len(UNBOUNDED))]
        others = self._rng.permutation(len(SMOOTH))[: self._rng.integers(3)]
        return [first, *(list(SMOOTH.items())[i] for i in others)]

    def _sum(self, m, x, weights, term):
        sums = [
            sum(w * term(pair) for w, (_, pair) in zip(own, side, strict=False))
            for own, side in zip(weights, self.sides, strict=False)
        ]
        return m.where(x < 0, *sums) if len(sums) > 1 else sums[0]

    def f(self, x, weights=None, m=jnp):
        weights = self.weights if weights is None else weights
        return self.sign * self._sum(m, x, weights, lambda pair: pair[0](m, x))

    def check(self):
        info = np.finfo(self.dtype)
        reach = np.log(float(info.max)) / 6
        sizes = np.exp(self._rng.uniform(-1, 1, 256) * np.repeat([2, reach], 128))
        x = (sizes * self._rng.choice([-1, 1], 256)).astype(self.dtype).astype(np.longdouble)
        with np.errstate(over="ignore", invalid="ignore"):
            y = self.f(x, m=np)
            slope = self._sum(np, x, self.weights, lambda pair: pair[1](x))
        x, y, slope = (
            a[(abs(y) < info.max / 1e4) & (slope < info.max / 1e4)] for a in (x, y, slope)
        )
        assert len(x) >= 128

        @jax.jit
        def both(x, y, kwargs):
            options = dict(reduce_ildj=False)
            backwards = jh.inverse_and_ildj(self.f, **options)(y, **kwargs)
            return backwards, jh.call_and_ldj(self.f, **options)(x, **kwargs)[1]

        with jax.enable_x64(self.dtype == np.float64):
            kwargs = dict(weights=self.weights) if self.traced else {}
            (found, ildj), ldj = jax.device_get(
                both(x.astype(self.dtype), y.astype(self.dtype), kwargs)
            )
        assert found.dtype == ildj.dtype == self.dtype
        allowed = 16 * info.eps * (abs(x) + abs(y) / slope)
        np.testing.assert_array_less(abs(found - x), allowed)
        # No term's log-slope changes faster than this with x.
        steep = np.where((abs(x) > 1) & (abs(x) < 710), 4, 4 / abs(x))
        slack = steep * allowed + 16 * info.eps * (1 + abs(np.log(slope)))
        for log_slope in (-ildj, ldj):
            np.testing.assert_array_less(abs(log_slope - np.log(slope)), slack)


def check(seed):
    for dtype in (np.float32, np.float64):
        Case(seed, dtype).check()
    return "right"
