"""Plain sites skip most bookkeeping, until something about them needs it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxharvest as jh

modes = pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])


def mark(x):
    return jh.sow(x, "h", mode="append")


@modes
def test_rows_keep_their_order_around_a_loop(wrap):
    def f(x):
        x = mark(mark(x + 1) + 1)
        x = jax.lax.fori_loop(0, 2, lambda _, x: mark(x + 1), x)
        return mark(x + 1)

    np.testing.assert_array_equal(wrap(jh.reap(f))(jnp.array(0))["h"], [1, 2, 3, 4, 5])


@modes
def test_weak_and_strong_rows_stack(wrap):
    reaped = wrap(jh.reap(lambda x: (mark(1.0), mark(x), mark(3.0))))(jnp.float32(2))["h"]
    assert reaped.tolist() == [1, 2, 3]
    assert not jax.typeof(reaped).weak_type


def test_names_come_in_program_order_however_they_are_kept():
    def f(x):
        return mark(jax.jit(lambda x: jh.sow(x, "b"))(jh.sow(mark(x), "c"))), jh.sow(x, "a")

    assert list(jh.reap(f)(1.0)) == ["h", "c", "b", "a"]


@modes
@pytest.mark.parametrize(
    ("second", "message"),
    [
        (lambda x: mark(x[0]), "executions differ"),
        (lambda x: mark(x.astype(int)), "executions differ"),
        (lambda x: mark({"x": x}), "executions differ"),
        (lambda x: jh.sow(x, "h"), "has the mode 'append', but 'strict'"),
    ],
)
def test_a_later_execution_that_differs_is_refused(wrap, second, message):
    with pytest.raises(jh.HarvestError, match=message):
        wrap(jh.reap(lambda x: second(mark(x))))(jnp.ones(2))
