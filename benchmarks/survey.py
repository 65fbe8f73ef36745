"""Inverts every bijector of distrax, flowjax and NumPyro from its forward function alone.

It prints the table of docs/libraries.md. A value must match the input and the library's own
inverse. A log-determinant must match the library's and, for a square Jacobian, that of `jacfwd`.
"""

from importlib.metadata import version
from typing import NamedTuple

import bijectors
import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import jaxharvest as jh

_DRAWS = flags.DEFINE_integer("draws", 3, "How many sets of random parameters to try.")


class Verdict(NamedTuple):
    square: bool
    options: str
    result: str


def _close(a, b):
    return np.allclose(a, b, rtol=1e-6, atol=1e-6)


def judge(library, name, seed):
    with jax.enable_x64():
        f, x, options, own = bijectors.MAKERS[library][name](np.random.default_rng(seed))
        y = jax.jit(lambda x: f(x))(x)
        square = y.size == x.size and not jnp.iscomplexobj(y)
        listed = ", ".join(f"`{key}={value!r}`".replace("'", '"') for key, value in options.items())
        return Verdict(square, listed, _result(f, x, y, options, own, square))


def _result(f, x, y, options, own, square):
    try:
        found, log_det = jax.jit(jh.inverse_and_ildj(f, x, **options))(y)
    except jh.NonInvertibleError:
        try:
            found, log_det = jax.jit(jh.inverse(f, x, **options))(y), None
        except jh.NonInvertibleError:
            return "refused"
    values, log_dets = [x], []
    if own:
        values[1:], log_dets = ([part] for part in jax.jit(own)(y))
    if square:
        log_dets.append(
            -np.linalg.slogdet(jax.jit(jax.jacfwd(lambda x: f(x)))(x).reshape(x.size, -1))[1]
        )
    if not all(_close(found, value) for value in values):
        return "WRONG"
    if log_det is None:
        return "value only"
    return "inverts" if all(_close(log_det, other) for other in log_dets) else "WRONG"


def row(library, name, verdict):
    square = "yes" if verdict.square else "no"
    return f"| {library} | `{name}` | {square} | {verdict.result} | {verdict.options} |"


def main(_):
    print(", ".join(f"{name} {version(name)}" for name in ("jax", "distrax", "flowjax", "numpyro")))
    print("\n| Library | Bijector | Real and square | Result | Options |\n|---|---|---|---|---|")
    verdicts = []
    for library, makers in bijectors.MAKERS.items():
        for name in makers:
            draws = [judge(library, name, seed) for seed in range(_DRAWS.value)]
            result = " or ".join(sorted({draw.result for draw in draws}))
            verdicts.append(draws[0]._replace(result=result))
            print(row(library, name, verdicts[-1]), flush=True)
    results = [verdict.result for verdict in verdicts if verdict.square]
    print(f"\n{results.count('inverts')} of the {len(results)} real, square ones invert.")
    for library, makers in bijectors.MAKERS.items():
        if new := bijectors.exported(library) - {*makers, *bijectors.LEFT_OUT[library].split()}:
            print(f"Not surveyed in {library}: {', '.join(sorted(new))}.")
    return any("WRONG" in verdict.result for verdict in verdicts)


if __name__ == "__main__":
    app.run(main)
