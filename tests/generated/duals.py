"""Forward-mode differentiation of NumPy code, to any order, so that the oracle needs no JAX."""

import dataclasses
import itertools

import numpy as np

_tags = itertools.count(1)
OUTER = 0  # The tag of a derivative that is taken outside the harvest.


@dataclasses.dataclass(frozen=True)
class Dual:
    tag: int
    primal: object
    tangent: object

    __array_ufunc__ = None  # NumPy defers to the methods below.

    def __add__(self, other):
        tag, (a, da), (b, db) = _align(self, other)
        return Dual(tag, a + b, da + db)

    def __mul__(self, other):
        tag, (a, da), (b, db) = _align(self, other)
        return Dual(tag, a * b, da * b + a * db)

    def __getitem__(self, index):
        return Dual(self.tag, self.primal[index], self.tangent[index])

    def sum(self):
        return Dual(self.tag, self.primal.sum(), self.tangent.sum())

    __radd__, __rmul__ = __add__, __mul__


def split(x, tag):
    if isinstance(x, Dual) and x.tag == tag:
        return x.primal, x.tangent
    return x, np.zeros_like(value(x), float)


def _align(a, b):
    tag = max(x.tag for x in (a, b) if isinstance(x, Dual))
    return tag, split(a, tag), split(b, tag)


def value(x, keep=None):
    """Drops every derivative, or all but that of the tag `keep`."""
    while isinstance(x, Dual) and x.tag != keep:
        x = x.primal
    return x


def next_tag():
    """One that is above those of all the derivatives so far."""
    return next(_tags)


def older(x, tag):
    """Drops the derivatives that began after `tag`."""
    while isinstance(x, Dual) and x.tag > tag:
        x = x.primal
    return x


def sin(x):
    if isinstance(x, Dual):
        return Dual(x.tag, sin(x.primal), sin(x.primal + np.pi / 2) * x.tangent)
    return np.sin(x)


def jvp(f, x, direction):
    """The derivative of `f(x)[0]`, and `f(x)[1]`."""
    tag = next(_tags)
    y, aux = f(Dual(tag, x, np.asarray(direction, float)))
    return split(y, tag)[1], aux
