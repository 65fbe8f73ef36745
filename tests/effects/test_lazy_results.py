"""Code that would run after `handle` or `pure` has ended, or never, is refused."""

import jax
import jax.numpy as jnp
import pytest
from helpers import refused

import jaxharvest as jh
from jaxharvest import state


def with_aux(f):
    return lambda *args, **kwargs: (state.variable("w", lambda: 1.0), f(*args, **kwargs))


CALLS = {
    "handle": lambda f, **kw: jh.handle(f, {"sin": lambda n, x, **_: (x, n + 1)})(0, **kw)[0],
    "pure": lambda f, **kw: state.pure(f)({}, 0, **kw)[0],
    "value_and_grad": lambda f, **kw: state.pure(
        state.value_and_grad(with_aux(f), "w", has_aux=True)
    )({}, 0, **kw)[0][0][1],
}


def sines():
    yield jnp.sin(1.0)


async def later():
    return jnp.sin(1.0)


@pytest.mark.parametrize("f", [sines, later, lambda: {"a": [map(jnp.sin, [1.0])]}])
@pytest.mark.parametrize("name", [*CALLS, "init"])
def test_a_lazy_result_is_refused(name, f):
    call = CALLS.get(name, lambda f: state.unzip(f)[0](0))
    with refused("returns a lazy", f"`{name}` has ended", "test_lazy_results.py"):
        call(f)


@pytest.mark.parametrize("name", CALLS)
def test_one_that_was_passed_in_comes_back(name):
    data = sines()
    assert CALLS[name](lambda data: data, data=data) is data


@pytest.mark.parametrize("name", CALLS)
def test_what_holds_no_code_comes_back_without_a_warning(name):
    for data in (iter([1, 2]), {"a": 1, "b": 2}.values()):
        assert list(CALLS[name](lambda data=data: data)) == [1, 2]


def test_a_value_that_a_transpose_never_computes():
    def f(x):
        state.assign("last", x)
        return 2 * x

    with refused("'last'", "test_lazy_results.py", "never computes", "`jax.vjp`"):
        state.pure(lambda: jax.linear_transpose(f, 1.0)(1.0))({}, None)
