"""Random bijections of eight numbers, and the same with one step that loses information.

A step is `f(x, p)`, where `p` holds traced parameters. A lossy step is lossy at any point that
the others can bring it to."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from helpers import same
from jax import lax, nn
from jax.scipy import linalg, special
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxharvest as jh

from . import causal, closed_forms, mixing

SIZE = 8


def _matrix(rng, n):
    return np.linalg.qr(rng.normal(size=(n, n)))[0] * rng.uniform(0.7, 1.4, n)


def _traced_matrix(rng, n):
    base = _matrix(rng, n)
    return lambda p: base + jnp.outer(jnp.sin(p[:n]), jnp.cos(p[-n:])) / (4 * n)


def _conditioner(rng, ins, outs):
    """Any function at all, so far from injective."""
    w = rng.normal(size=(outs, ins)) / ins**0.5
    bend = _choose(
        rng, [jnp.sin, jnp.square, nn.gelu, jnp.sort, nn.softmax, jax.checkpoint(jnp.cos)]
    )
    return lambda x, p: jnp.tanh(bend(w @ x + p[:outs]))


def _choose(rng, options):
    return options[rng.integers(len(options))]


def _as_matrix(f):
    return lambda x, p: f(x.reshape(2, -1), p).ravel()


# Each takes a generator and an even size, and gives a step.

ELEMENTWISE = {
    "scale": lambda rng, n: lambda x, p: x * -jnp.exp(p[:n] / 4) + p[-n:],
    "divide": lambda rng, n: lambda x, p: (p[0] - x) / (1.5 + jnp.sin(p[:n])),
    "sinh": lambda rng, n: lambda x, p: jnp.sinh(jnp.arcsinh(x) * 0.8 + p[1] / 4),
    "odd powers": lambda rng, n: lambda x, p: jnp.log(-jnp.cbrt((-jnp.exp(x)) ** 5 / 2)) / 2,
    "softplus": lambda rng, n: lambda x, p: jnp.log(nn.softplus(x + 1)),
    "probit": lambda rng, n: lambda x, p: 2 * special.ndtri(nn.sigmoid(x)),
    "logit": lambda rng, n: lambda x, p: special.logit(special.ndtr(x / 2)),
    "erf": lambda rng, n: lambda x, p: 3 * jnp.arctanh(special.erf(x / 3)),
    "power": lambda rng, n: lambda x, p: jnp.log2(jnp.exp(x) ** (0.7 + p[2] ** 2 / 9)),
    "roots": lambda rng, n: lambda x, p: 2 * jnp.log(lax.rsqrt(1 + jnp.expm1(x))),
}


def _permutation(rng, n):
    order = rng.permutation(n)
    gathers = rng.integers(2)
    return lambda x, p: x[order] if gathers else jnp.zeros_like(x).at[order].set(x)


def _select(rng, n):
    mask = rng.permutation(n) < n // 2
    return lambda x, p: jnp.where(mask, jnp.arcsinh(x), -x)


MOVEMENT = {
    "permutation": _permutation,
    "select": _select,
    "traced permutation": lambda rng, n: lambda x, p: x[jnp.argsort(p[:n])],
    "traced roll": lambda rng, n: lambda x, p: jnp.roll(x, jnp.argmax(p)),
    "roll": lambda rng, n: lambda x, p: jnp.roll(x, 1)[::-1],
    "transpose": lambda rng, n: _as_matrix(lambda x, p: x.T),
    "interleave": lambda rng, n: lambda x, p: jnp.stack(jnp.split(x, 2), 1).ravel(),
    "pad": lambda rng, n: lambda x, p: jnp.pad(x[1:], (0, 1)) + jnp.pad(x[:1], (n - 1, 0)),
}


def _with_matrix(use, size=lambda n: n):
    def make(rng, n):
        matrix = (_traced_matrix if rng.integers(2) else _constant_matrix)(rng, size(n))
        return lambda x, p: use(matrix(p), x).ravel()

    return make


def _constant_matrix(rng, n):
    matrix = _matrix(rng, n)
    return lambda p: matrix


def _lower(a):
    return jnp.tril(a, -1) / 2 + jnp.diag(jnp.exp(jnp.diag(a) / 2))


LINEAR = {
    "matmul": _with_matrix(jnp.matmul),
    "einsum": _with_matrix(lambda a, x: jnp.einsum("ij,jk->ki", a, x.reshape(2, -1)), lambda n: 2),
    "solve": _with_matrix(jnp.linalg.solve),
    "triangle": _with_matrix(lambda a, x: _lower(a) @ x),
    "triangular solve": _with_matrix(
        lambda a, x: linalg.solve_triangular(_lower(a), x, lower=True)
    ),
    "convolution": _with_matrix(
        lambda a, x: lax.conv(x.reshape(1, 2, -1), jnp.asarray(a)[..., None], (1,), "VALID"),
        lambda n: 2,
    ),
    "residual": _with_matrix(lambda a, x: x + a @ x / 3),
    "cumsum": lambda rng, n: lambda x, p: jnp.cumsum(x) / 2,
    "reflection": lambda rng, n: lambda x, p: x - 2 * p[:n] * (p[:n] @ x) / (p[:n] @ p[:n]),
    "butterfly": lambda rng, n: _as_matrix(lambda x, p: jnp.stack([x[0] + x[1], x[0] - x[1]]) / 2),
}


def _masked(rng, n):
    mask, net = 1.0 * (rng.permutation(n) < n // 2), _conditioner(rng, n, n)
    return lambda x, p: mask * x + (1 - mask) * (x * jnp.exp(net(mask * x, p)) + p[:n])


def _traced_mask(rng, n):
    net = _conditioner(rng, n, n)
    return lambda x, p: jnp.where(p[:n] > 0, x, x + net(jnp.where(p[:n] > 0, x, 0), p))


def _recurrence(rng, n):
    def step(h, x):
        y = x * jnp.exp(jnp.sin(h) / 2) + h / 2
        return jnp.tanh(h + x * y), y

    reverse = bool(rng.integers(2))
    return lambda x, p: lax.scan(step, p[0], x, reverse=reverse)[1]


def _leapfrog(rng, n):
    force = _conditioner(rng, n // 2, n // 2)

    def f(x, p):
        def step(_, state):
            q = state[0] + 0.3 * state[1]
            return q, state[1] - 0.3 * force(q, p)

        return jnp.concatenate(lax.fori_loop(0, 3, step, tuple(jnp.split(x, 2))))

    return f


COUPLED = {
    "masked": _masked,
    "traced mask": _traced_mask,
    "recurrence": _recurrence,
    "leapfrog": _leapfrog,
}

PIECEWISE = {
    "leaky": lambda rng, n: lambda x, p: nn.leaky_relu(x, 0.4 + p[:n] ** 2),
    "hinge": lambda rng, n: lambda x, p: x + jnp.abs(x - p[0]) / 3,
    "symlog": lambda rng, n: lambda x, p: 2 * jnp.sign(x) * jnp.log1p(jnp.abs(x)),
    "elu": lambda rng, n: lambda x, p: jnp.log1p(nn.elu(x)),
    "softsign": lambda rng, n: lambda x, p: 2 * jnp.arctanh(nn.soft_sign(x)),
    "jump": lambda rng, n: lambda x, p: jnp.where(x > p[1], x + 0.25, x),
    "half-space": lambda rng, n: lambda x, p: lax.cond(p[:n] @ x > 0, lambda: x / 2, lambda: x),
}
MONOTONE = {
    "ripple": lambda rng, n: lambda x, p: x + jnp.sin(x) / 2,
    "ramp": lambda rng, n: lambda x, p: x / 2 + nn.softplus(x + p[:n]),
    "certified": lambda rng, n: lambda x, p: x + jnp.tanh(x) * p[:n] / (1 + p[:n] ** 2),
    "mixture": lambda rng, n: lambda x, p: x / 2 + nn.sigmoid(x[:, None] - p).mean(-1),
}


def _made(traced):
    def make(rng, n):
        order, w = rng.permutation(n), rng.normal(size=(3, n, n)) / n**0.5

        def f(x, p):
            degree = p[:n] if traced else order
            h = jnp.tanh(jnp.where(degree[:, None] >= degree, w[0], 0) @ x + p[-n:])
            shift, scale = jnp.where(degree[:, None] > degree, w[1:], 0) @ h
            return nn.leaky_relu(x * jnp.exp(scale / 2) + shift, 0.7)

        return f

    return make


AUTOREGRESSIVE = {"made": _made(False), "traced made": _made(True)}


def _spline(rng, n):
    """Rational-quadratic, with two bins between -1 and 1."""

    def f(x, p):
        knot, height = jnp.tanh(p[:2]) / 2
        xs, ys = jnp.stack([-1, knot, 1]), jnp.stack([-1, height, 1])
        slopes = jnp.stack([1, jnp.exp(p[2] / 2), 1])
        k = jnp.clip(jnp.searchsorted(xs, x) - 1, 0, 1)
        z = jnp.clip((x - xs[k]) / (xs[k + 1] - xs[k]), 0, 1)
        s = (ys[k + 1] - ys[k]) / (xs[k + 1] - xs[k])
        rise = (s * z**2 + slopes[k] * z * (1 - z)) / (
            s + (slopes[k] + slopes[k + 1] - 2 * s) * z * (1 - z)
        )
        return jnp.where(jnp.abs(x) < 1, ys[k] + (ys[k + 1] - ys[k]) * rise, x)

    return f


def _resnet(rng, n):
    first, last = _matrix(rng, n), _matrix(rng, n)
    return lambda x, p: x + last @ jnp.sin(first @ x + p[:n]) / 3


ASSUMED = {"resnet": _resnet}
PROVED = ELEMENTWISE | MOVEMENT | LINEAR | COUPLED | PIECEWISE | MONOTONE | AUTOREGRESSIVE
PROVED["spline"] = _spline

LOSSY = {
    "square": lambda x, p: x.at[1].set(x[1] ** 2),
    "abs": lambda x, p: jnp.abs(x),
    "sin": lambda x, p: jnp.sin(x),
    "relu": lambda x, p: nn.relu(x - 99),
    "overlap": lambda x, p: jnp.where(x > 99, x - 199, x),
    "traced fold": lambda x, p: nn.leaky_relu(x, -1 - p[0] ** 2),
    "traced ripple": lambda x, p: x + (2 + p[0] ** 2) * jnp.sin(x),
    "traced cycle": lambda x, p: (
        x + jnp.sin(jnp.where(p[: len(x), None] < 99, np.ones((len(x),) * 2), 0) @ x)
    ),
    "fold": lambda x, p: x + 2 * jnp.sin(x),
    "round": lambda x, p: jnp.round(x, 3),
    "sort": lambda x, p: jnp.sort(x),
    "centred": lambda x, p: x - x.mean(),
    "repeat": lambda x, p: x.at[0].set(x[1]),
    "product": lambda x, p: x * x[::-1],
    "softmax": lambda x, p: nn.log_softmax(x),
    "traced zero": lambda x, p: x * (p[: len(x)] - p[0]),
    "traced repeat": lambda x, p: x[jnp.argsort(p[: len(x)]) // 2],
    "traced rank": lambda x, p: jnp.outer(p[: len(x)], p[-len(x) :]) @ x,
}


# Each takes a generator, a size, and what makes a step of any even size.


def _coupling(halves, join):
    def make(rng, n, inner):
        net, f = _conditioner(rng, n // 2, SIZE), inner(n // 2)

        def coupled(x, p):
            a, b = halves(x)
            return join(x, a, f(b + net(a, p)[: n // 2], p + net(a, p) / 4))

        return coupled

    return make


def _scan(rng, n, inner):
    f, reverse = inner(n), bool(rng.integers(2))
    step = lambda x, p: (f(x, p), None)  # noqa: E731
    return lambda x, p: lax.scan(step, x, jnp.stack([p, -p]), reverse=reverse)[0]


def _fori(rng, n, inner):
    f = inner(n)
    return lambda x, p: lax.fori_loop(0, 2, lambda i, x: f(x, p + i / 3), x)


def _cond(rng, n, inner):
    f, other = inner(n), _choose(rng, list(PROVED.values()))(rng, n)
    return lambda x, p: lax.cond(p[0] > 99, other, f, x, p)


def _custom_jvp(rng, n, inner):
    f = inner(n)
    custom = jax.custom_jvp(lambda x, p: f(x, p))
    custom.defjvp(lambda primals, tangents: jax.jvp(f, primals, tangents))
    return custom


WRAPPERS = {
    "jit": lambda rng, n, inner: jax.jit(inner(n)),
    "remat": lambda rng, n, inner: jax.checkpoint(inner(n)),
    "custom_jvp": _custom_jvp,
    "scan": _scan,
    "fori": _fori,
    "cond": _cond,
}
HALVING = {
    "vmap": lambda rng, n, inner: _as_matrix(jax.vmap(inner(n // 2), (0, None))),
    "split": _coupling(lambda x: jnp.split(x, 2), lambda x, a, b: jnp.concatenate([b, a])),
    "strided": _coupling(lambda x: (x[::2], x[1::2]), lambda x, a, b: x.at[1::2].set(b)),
}
ENDS = [lambda x: x, jnp.exp, nn.softplus, lambda x: nn.sigmoid(x / 2), jnp.arctan]


def _shard_map(rng, n, inner):
    f, mesh = inner(n // 2), jax.make_mesh((2,), ("d",), (AxisType.Auto,))

    def device(x, p):
        return lax.ppermute(f(x, p + lax.axis_index("d") / 3), "d", [(0, 1), (1, 0)])

    return jax.shard_map(device, mesh=mesh, in_specs=(P("d"), P()), out_specs=P("d"))


# Modules of further steps. They take long to compile, so a function has one in one of its layers.
FAMILIES = [causal, closed_forms, mixing]


class Case:
    """A function and a point. `names` lists what it is made of."""

    def __init__(self, seed, lossy=False, family=None):
        self._seed, self._family = seed, family
        self._rng = rng = np.random.default_rng(seed)
        self.names, self._steps = [], PROVED if lossy else PROVED | ASSUMED
        place, end = rng.integers(3), _choose(rng, ENDS)
        steps = [self._nested(SIZE, 2, lossy, i == place) for i in range(3)]
        self.x, self.p = rng.uniform(-1, 1, (2, SIZE))

        def f(x, p):
            for step in steps:
                x = step(x, p)
            return end(x)

        self.f = f
        assume = ["monotone", "contractive"] if ASSUMED.keys() & self.names else []
        assume += ["bijective"] if mixing.ASSUMED.keys() & self.names else []
        self.options = dict(assume=assume) if assume else {}

    def _pick(self, table):
        self.names.append(name := _choose(self._rng, list(table)))
        return table[name]

    def _nested(self, n, depth, lossy, is_special):
        if not depth or self._rng.random() < 0.4:
            if family := is_special and self._family:
                steps = family.LOSSY if lossy else family.PROVED | family.ASSUMED
                return self._pick(steps)(self._rng, n)
            if lossy and is_special:
                return self._pick(LOSSY)
            return self._pick(self._steps)(self._rng, n)
        halves = n > (4 if is_special and self._family else 2)
        table = WRAPPERS | (HALVING if halves else {})
        table |= {"shard_map": _shard_map} if depth == 2 else {}
        inner = functools.partial(self._nested, depth=depth - 1, lossy=lossy, is_special=is_special)
        return self._pick(table)(self._rng, n, inner)

    def check(self, gradients=True):
        """Against `jacfwd` and `slogdet`, and gradients against finite differences."""
        f, weights = self.f, self._rng.normal(size=SIZE)

        @jax.jit
        def forwards(x, p):
            ldj = jnp.linalg.slogdet(jax.jacfwd(f)(x, p))[1]
            return (f(x, p), ldj), jh.call_and_ldj(f, **self.options)(x, p=p)

        def total(y, p):
            x, ildj = jh.inverse_and_ildj(f, **self.options)(y, p=p)
            return weights @ x + ildj, (x, ildj)

        with jax.enable_x64():
            (y, ldj), got = jax.device_get(forwards(self.x, self.p))
            assert np.isfinite(ldj)
            same(got, (y, ldj), 1e-8)
            if not gradients:
                return same(jax.jit(total)(y, self.p)[1], (self.x, -ldj), 1e-8)
            backwards = jax.jit(jax.value_and_grad(total, (0, 1), has_aux=True))
            (_, got), slopes = jax.device_get(backwards(y, self.p))
            same(got, (self.x, -ldj), 1e-8)
            for i, slope in enumerate(slopes):
                step = np.zeros((2, SIZE))
                step[i] = 1e-7 * self._rng.normal(size=SIZE)
                ahead, behind = (
                    float(backwards(*(np.stack([y, self.p]) + s))[0][0]) for s in (step, -step)
                )
                same(slope @ step[i] * 1e7, (ahead - behind) / 2 * 1e7, 1e-4)

    def check_single_precision(self):
        """Against double precision. The errors allowed follow from the Jacobian."""
        # JAX remembers the type that it first gave a NumPy array.
        f = Case(self._seed, family=self._family).f
        with jax.enable_x64():
            y, jacobian = (np.asarray(jax.jit(g)(self.x, self.p)) for g in (f, jax.jacfwd(f)))
        x, ildj = jax.jit(jh.inverse_and_ildj(self.f, **self.options))(y, p=self.p)
        assert x.dtype == ildj.dtype == np.float32
        tolerance = 1e-5 * max(1, np.abs(np.linalg.inv(jacobian)).sum(1).max() * np.abs(y).max())
        same(x, self.x, tolerance)
        same(ildj, -np.linalg.slogdet(jacobian)[1], 10 * tolerance)

    def check_lossy(self):
        """Neither direction may give a number. Returns how the inverse was turned down."""
        with jax.enable_x64():
            y = jax.jit(self.f)(self.x, self.p)
            _turned_down(lambda x, p: jh.call_and_ldj(self.f)(x, p=p)[1], self.x, self.p)
            return _turned_down(jh.inverse_and_ildj(self.f), y, self.p)


def _turned_down(f, x, p):
    try:
        results = jax.jit(f)(x, p=p)
    except jh.NonInvertibleError:
        return "refused"
    assert all(np.isnan(result).all() for result in jax.tree.leaves(results))
    return "marked"


def check(seed):
    make = functools.partial(Case, seed, family=[None, *FAMILIES][seed % 4])
    case = make()
    try:
        case.check()
    except jh.NonInvertibleError as error:
        # A documented limit, which only the half-space step can meet.
        where = f"{__file__}:{PIECEWISE['half-space'].__code__.co_firstlineno} "
        if "vmap" in case.names and where in str(error) and "each row takes" in str(error):
            return "refused: a branch for each row"
        raise
    make().check_single_precision()
    return f"right, and a lossy one is {make(lossy=True).check_lossy()}"
