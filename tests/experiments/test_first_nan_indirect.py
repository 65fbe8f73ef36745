"""Python checks that are some way from the array that they test."""

import math

import jax.numpy as jnp
import pytest

import jaxharvest as jh

BAD = jnp.array([-1.0, 4.0])


def history(x):
    losses = []
    for i in range(2):
        losses.append(float(jnp.log(x[i])))
        jnp.sqrt(x)
    if any(math.isnan(loss) for loss in losses):
        raise RuntimeError("Failed.")


def validate(y):
    if jnp.isnan(y).any():
        raise ValueError("Invalid.")


def raised_anew(x):
    try:
        validate(jnp.log(x))
    except ValueError as error:
        jnp.sqrt(x)
        raise RuntimeError("Failed.") from error


@pytest.mark.parametrize("f", [history, raised_anew])
def test_the_nan_behind_the_check_is_blamed(f):
    report = jh.first_nan(f)(BAD)
    assert (report.primitive, type(report.error)) == ("log", RuntimeError)


def test_an_error_that_the_caller_is_handling_is_no_cause():
    def f(x):
        raise RuntimeError("Failed.")

    y = jnp.log(BAD)
    try:
        validate(y)
    except ValueError:
        with pytest.raises(RuntimeError):
            jh.first_nan(f)(y)
