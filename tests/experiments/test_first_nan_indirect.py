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


def collected(x):
    y, bad = jnp.log(x), []
    jnp.sqrt(x)
    for i in range(2):
        if jnp.isnan(y[i]):
            bad.append(i)
    if bad:
        raise RuntimeError(f"Failed at {bad}.")


def counted(x):
    count = 0
    for y in jnp.log(x):
        count += int(jnp.isnan(y))
    if count:
        raise RuntimeError("Failed.")


def filtered(x):
    y = jnp.log(x)
    bad = [i for i in range(2) if jnp.isnan(y[i])]
    if bad:
        raise RuntimeError("Failed.")


@pytest.mark.slow
@pytest.mark.parametrize("f", [history, raised_anew, collected, counted, filtered])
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


def test_a_trail_that_is_lost_leaves_a_note():
    def f(x):
        bad = []

        def look(y):
            if jnp.isnan(y):
                bad.append("y")

        for y in jnp.log(x):
            look(y)
        if bad:
            raise ValueError(f"NaN in {bad}")

    with pytest.raises(ValueError, match=r"(?s)cannot tell whether.*made by `log`"):
        jh.first_nan(f)(BAD)
