"""Each way to run some steps of a scan agrees with a loop in NumPy."""

import jax
import numpy as np
import pytest
from helpers import normal, same
from jax import lax

from jaxharvest._program import ScanSteps, unrolled

SCALE, INIT, XS = normal(3), normal(3, seed=1), normal(5, 3, seed=2)


def scan_params(reverse):
    def f(scale, init, xs):
        return lax.scan(lambda h, x: (h * scale + x, h - x), init, xs, reverse=reverse)

    return jax.make_jaxpr(f)(SCALE, INIT, XS).eqns[-1].params


def by_hand(rows):
    """The carry after these rows, and `ys` with zeros in the others."""
    h, ys = np.asarray(INIT), np.zeros(XS.shape, XS.dtype)
    for row in rows:
        h, ys[row] = h * np.asarray(SCALE) + np.asarray(XS)[row], h - np.asarray(XS)[row]
    return h, ys


@pytest.mark.parametrize(("reverse", "rows"), [(False, range(1, 3)), (True, range(3, 1, -1))])
def test_the_second_and_third_steps(reverse, rows):
    params, (carry, ys) = scan_params(reverse), by_hand(rows)

    @jax.jit
    def both(start, stop, *operands):
        steps = ScanSteps(params, operands)
        return steps.loop([INIT, 0 * XS], start, stop), steps.scan([INIT], rows)

    looped, ([scanned], [stacked]) = both(1, 3, SCALE, INIT, XS)
    same(tuple(looped), (carry, ys))
    same((scanned, stacked), (carry, ys[sorted(rows)]))


@pytest.mark.parametrize(("reverse", "rows"), [(False, range(5)), (True, range(4, -1, -1))])
def test_unrolled(reverse, rows):
    same(tuple(unrolled(scan_params(reverse), SCALE, INIT, XS)), by_hand(rows))
