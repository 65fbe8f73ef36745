"""Keys do not repeat when a stream's count outgrows 32 bits. The counts start near there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import append, count_to, loop, same
from jax import lax

import jaxharvest as jh
from jaxharvest import state
from jaxharvest._effects import keys, run


def draw():
    return jax.random.key_data(state.next_key())


def lanes():
    """Lanes that draw unequally often, so that they end on both sides of a boundary."""

    def lane(n):
        count_to(n, lambda i: i + 0 * append(draw()).astype(int)[0])

    jax.vmap(lane)(jnp.array([1, 4]))
    return lax.map(lambda _: draw(), jnp.ones(4))


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", pytest.param("rbg", marks=pytest.mark.slow)])
def test_no_key_repeats_past_a_boundary(impl, monkeypatch):
    drawn = []
    for start in (0, 2**31 - 2, 2**32 - 2, 2**33 - 2):
        first = keys.LongCount(*map(jnp.uint32, divmod(start, 2**32)))
        monkeypatch.setattr(run, "counter", lambda _, count, first=first: count or first)
        (later, _), reaps = jax.jit(jh.call_and_reap(state.pure(lanes), capacity=4))(
            {}, jax.random.key(0, impl=impl)
        )
        drawn += [*np.asarray(reaps["h"].values)[reaps["h"].steps[..., 0] >= 0], *later]
    assert len(np.unique(drawn, axis=0)) == len(drawn) == 4 * 9


@pytest.mark.slow
@pytest.mark.parametrize(
    "key", [jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")]
)
def test_a_long_counter_gives_the_keys_of_a_short_one(key):
    def f(repeat):
        first = draw()
        last = repeat(lambda _: draw(), first)
        return first, last, draw()

    bounded = lambda body, x: loop(body, x, 3)  # noqa: E731
    unbounded = lambda body, x: lax.fori_loop(0, jnp.array(3), lambda _, x: body(x), x)  # noqa: E731
    same(state.pure(f)({}, key, unbounded)[0], state.pure(f)({}, key, bounded)[0], 0)


@pytest.mark.parametrize(("lengths", "is_long"), [((2**15, 2**15), False), ((2**16, 2**15), True)])
def test_the_counter_is_long_only_where_it_has_to_be(lengths, is_long):
    def f():
        return loop(lambda x: loop(lambda _: draw(), x, lengths[1]), draw(), lengths[0])

    eqns = jax.make_jaxpr(state.pure(f))({}, 0).eqns
    (scan,) = (eqn for eqn in eqns if eqn.primitive.name == "scan")
    counts = [str(v.aval.dtype) for v in scan.outvars if not v.aval.shape]
    assert counts == (["uint32"] * 2 if is_long else ["int32"])


@pytest.mark.slow
def test_the_draw_after_two_to_the_32():
    def f():
        first = draw()
        loop(lambda _: loop(lambda _: draw(), first, 2**16 + 1), first, 2**16 - 1)
        return first, draw()

    first, last = jax.jit(state.pure(f))({}, 0)[0]
    assert (first != last).any()
