"""`narrow` on random programs, against their plain evaluation.

All values are small whole numbers, NaN or infinite, so the order of a sum changes nothing.
"""

import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from test_narrowing import narrowed, products

SIZES = (1, 2, 4, 6, 9, 12)
MODES = ("clip", "fill", "promise_in_bounds")


class Writer:
    """Traces a random program. `numbers` is a vector of traced integers, some out of any range."""

    def __init__(self, seed, numbers, pool):
        self.rng, self.numbers, self.pool = random.Random(seed), numbers, list(pool)

    def program(self, length, depth=0):
        for _ in range(length):
            x = self.rng.choice(self.pool[-3:])
            if x.ndim == 0 or x.size == 0 or x.size > 3000 or x.ndim > 4:
                x = self.pool[0]
            if depth < 2 and self.rng.random() < 0.12:
                self.pool += self.scan(x, depth)
            else:
                self.pool.append(self.rng.choice(OPERATIONS)(self, x))
        return self.pool[-1]

    def axis(self, x):
        return self.rng.randrange(x.ndim)

    def like(self, shape):
        """An earlier value that broadcasts to a shape, or else one that is made to."""
        alike = [x for x in self.pool if x.shape == tuple(shape)]
        if alike and self.rng.random() < 0.6:
            return self.rng.choice(alike)
        return jnp.resize(self.pool[0], tuple(shape))

    def number(self, n):
        kind = self.rng.randrange(6)
        if kind < 2:
            return self.rng.randrange(-n, n)
        if kind == 2:  # It depends on a value that may itself be narrowed.
            x = self.rng.choice([x for x in self.pool if x.size])
            return jnp.nan_to_num(x[(0,) * (x.ndim - 1)]).argmax()
        number = self.numbers[self.rng.randrange(len(self.numbers))]
        return number.astype(self.rng.choice(["int32", "int32", "int8", "uint32"]))

    def vector(self, n, length):
        kind = self.rng.randrange(4)
        if kind == 0:
            return np.array([self.rng.randrange(-n - 1, n + 2) for _ in range(length)])
        if kind == 1:
            return jnp.arange(length)
        if kind == 2:
            return jnp.stack([jnp.int32(self.number(n)) for _ in range(length)])
        return jnp.resize(jnp.roll(self.numbers, self.rng.randrange(8)), length)

    def index(self, x):
        length, index = self.rng.randint(1, 3), []
        for n in x.shape:
            kind = self.rng.randrange(7) if n else 0
            if kind < 2:
                index.append(slice(None))
            elif kind < 4:
                start, step = self.rng.randrange(n), self.rng.choice([1, 1, 2, 3, -1, -2])
                stop = start + step * self.rng.choices(range(4), [1, 20, 20, 10])[0]
                index.append(slice(start, stop if stop >= 0 else None, step))
            else:
                index.append(self.number(n) if kind < 6 else self.vector(n, length))
        return x.at[tuple(index)].get(mode=self.rng.choice(MODES))

    def window(self, x):
        sizes = [self.rng.choice([n, self.rng.randint(1, (n + 1) // 2)]) for n in x.shape]
        if self.rng.random() < 0.5:
            starts = [jnp.int32(self.number(n)) for n in x.shape]
            return lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        axes = self.rng.sample(range(x.ndim), self.rng.randint(1, x.ndim))
        at = jnp.stack([jnp.int32(self.vector(x.shape[axis], 2)) for axis in axes], -1)
        offsets = tuple(sorted(self.rng.sample(range(x.ndim + 1), x.ndim)))
        numbers = lax.GatherDimensionNumbers(offsets, (), tuple(axes))
        return lax.gather(x, at, numbers, sizes, mode=self.rng.choice(MODES))

    def one_for_each_row(self, x):
        if x.ndim < 2:
            return x
        rows, axis = self.rng.sample(range(x.ndim), 2)
        at = jnp.asarray(self.vector(x.shape[axis], x.shape[rows]))
        kind, mode = self.rng.randrange(3), self.rng.choice(MODES)
        if kind == 0:
            return jax.vmap(lambda r, i: r.take(i, axis - (axis > rows)), (rows, 0))(x, at)
        if kind == 1:
            index = {rows: jnp.arange(len(at)), axis: at}
            return x.at[tuple(index.get(a, slice(None)) for a in range(x.ndim))].get(mode=mode)
        at = at.reshape([-1 if a == rows else 1 for a in range(x.ndim)])
        return jnp.take_along_axis(x, at, axis, mode=mode)

    def elementwise(self, x):
        shape = [self.rng.choice([n, n, 1]) for n in x.shape][self.rng.randrange(x.ndim + 1) :]
        y = self.like(self.rng.choice([shape, x.shape]))
        return self.rng.choice(
            [lambda: x + y, lambda: x * y % 7, lambda: jnp.where(y > 0, x, 2), lambda: abs(x) - 1]
        )()

    def product(self, x):
        summed, *batch = self.rng.sample(range(x.ndim), self.rng.randint(1, min(x.ndim, 2)))
        y = self.like([self.rng.choice(SIZES), x.shape[summed], *(x.shape[a] for a in batch)])
        if self.rng.random() < 0.5:
            return lax.dot_general(x, y, (([summed], [1]), (batch, [2] * len(batch)))) % 7
        return lax.dot_general(y, x, (([1], [summed]), ([2] * len(batch), batch))) % 7

    def convolve(self, x):
        groups = self.rng.choice([1, 2])
        x = self.like([4, 2, 5]) if x.ndim != 3 or x.shape[1] % groups else x
        kernel = self.like([4, x.shape[1] // groups, 2])
        finite = (jnp.nan_to_num(a, posinf=0, neginf=0) for a in (x, kernel))
        return lax.conv_general_dilated(*finite, [1], "SAME", feature_group_count=groups) % 7

    def along_an_axis(self, x):
        axis = self.axis(x)
        return self.rng.choice(
            [
                lambda: x.sum(axis, keepdims=self.rng.random() < 0.5) % 7,
                lambda: jnp.nan_to_num(x).argmax(axis).astype(x.dtype),
                lambda: x.cumsum(axis) % 7,
                lambda: jnp.sort(x, axis),
                lambda: lax.top_k(jnp.nan_to_num(x), 1, axis=axis)[0],
                lambda: jnp.flip(x, axis),
                lambda: jnp.pad(x, [(a == axis, 0) for a in range(x.ndim)]),
                lambda: lax.pad(x, 0.0, [(a == axis, -(a == axis), 0) for a in range(x.ndim)]),
                lambda: jnp.tile(x, [1 + (a == axis) for a in range(x.ndim)]),
                lambda: x + lax.broadcasted_iota(x.dtype, x.shape, axis),
                lambda: jnp.repeat(jnp.expand_dims(x, axis), 4, axis),
            ]
        )()

    def update(self, x):
        axis = self.axis(x)
        n, before = x.shape[axis], (slice(None),) * axis
        row = self.like([1 if a == axis else n for a, n in enumerate(x.shape)])
        kind = self.rng.randrange(4 if x.ndim > 1 else 3)
        if kind == 0:
            return lax.dynamic_update_slice_in_dim(x, row, jnp.int32(self.number(n)), axis)
        if kind == 1:
            return x.at[(*before, self.number(n))].set(row.squeeze(axis))
        if kind == 2:
            return x.at[(*before, self.vector(n, 2))].add(row)
        return jax.vmap(lambda r, i: r.at[i].add(1), (axis, 0))(x, self.vector(4, n))

    def transpose(self, x):
        return x.transpose(self.rng.sample(range(x.ndim), x.ndim))

    def reshape(self, x):
        start = self.axis(x)
        stop = self.rng.randint(start + 1, x.ndim)
        size = math.prod(x.shape[start:stop])
        first = self.rng.choice([n for n in range(1, size + 1) if size % n == 0])
        middle = self.rng.choice([(size,), (first, size // first)])
        return x.reshape(*x.shape[:start], *middle, *x.shape[stop:])

    def take_apart(self, x):
        axis = self.axis(x)
        if self.rng.random() < 0.5:
            self.pool += self.rng.choices(jnp.unstack(x, axis=axis), k=2)
        else:
            self.pool += jnp.split(x, [self.rng.randint(0, x.shape[axis])], axis)[::-1]
        return self.pool[-1]

    def put_together(self, x):
        join = self.rng.choice([jnp.stack, jnp.concatenate])
        return join([x, self.like(x.shape), -x], self.axis(x))

    def scan(self, x, depth):
        length, seed = self.rng.choice([1, 2, 3, 6]), self.rng.random()

        def step(carry, row):
            (a, b, count), numbers = carry, self.numbers + carry[2]
            writer = Writer(seed, numbers, [self.pool[0], b, row, a])
            y, axis = writer.program(2, depth + 1), writer.axis(a)
            a = writer.rng.choice(
                [
                    lambda: (a * row + 1) % 7,
                    lambda: jnp.roll(a, 1, axis) + row,
                    lambda: (a + a.sum(axis, keepdims=True)) % 7,
                    lambda: jnp.moveaxis(
                        jnp.moveaxis(a, axis, -1) @ writer.like([a.shape[axis]] * 2) % 7, -1, axis
                    ),
                    lambda: b + writer.like(a.shape),
                ]
            )()
            return (a, writer.rng.choice([a, b, carry[0], row]), count + 1), (y, a)

        initial, xs = (x, self.like(x.shape), 0), self.like([length, *x.shape])
        (a, b, _), ys = lax.scan(step, initial, xs, reverse=self.rng.random() < 0.5)
        return self.rng.sample([a, b, *ys], 3)


READS = [Writer.index, Writer.index, Writer.window, Writer.one_for_each_row]
OPERATIONS = [
    *READS[1:],
    *[Writer.elementwise, Writer.product, Writer.along_an_axis, Writer.reshape] * 2,
    *[Writer.convolve, Writer.update, Writer.transpose, Writer.take_apart, Writer.put_together],
]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.sample(4)
def test_random_program(seed):
    rng = np.random.default_rng(seed)
    x = rng.integers(-3, 4, rng.choice(SIZES[1:], 3)).astype(np.float32)
    x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, 0], 2)

    def f(x, numbers):
        writer = Writer(seed, numbers, [x])
        writer.program(writer.rng.randint(2, 6))
        read = writer.rng.choices(writer.pool[-2:], k=writer.rng.randint(1, 2))
        return [writer.rng.choice(READS)(writer, x) if x.ndim and x.size else x for x in read]

    before, after = narrowed(f, x, rng.integers(-8, 14, 8, np.int32), tolerance=0)
    assert products(after) <= products(before)
