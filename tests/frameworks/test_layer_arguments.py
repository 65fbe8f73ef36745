"""Layers that get one array twice, return it, or cast it."""

import flax.linen as nn
import jax.numpy as jnp
import keras
import numpy as np
import pytest
from helpers import same

import jaxharvest as jh


class Mix(nn.Module):
    def __call__(self, query, value):
        return 10 * query + value


@pytest.mark.sample(3)
@pytest.mark.parametrize("kind", [jnp.array, np.array])
@pytest.mark.parametrize("wrap", [lambda layer: layer, nn.jit, nn.remat])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_input_is_one_argument(wrap, kind, by_keyword):
    class Net(nn.Module):
        @nn.compact
        def __call__(self, h):
            layer = wrap(Mix)(name="mix")
            return layer(h, value=h) if by_keyword else layer(h, h)

    f, h = jh.tap(lambda h: Net().apply({}, h), "Net/mix:in"), kind([1.0, 2.0])
    same(jh.plant(f)({"Net/mix:in": 0.0}, h), h)
    same(jh.reap_grads(lambda h: f(h).sum())(h)[2], {"Net/mix:in": [10, 10]})


def test_a_pattern_that_ends_in_its_name_finds_a_layer_that_returns_its_input():
    net = nn.Sequential([nn.Dropout(0.5, deterministic=True), jnp.negative])
    reaps = jh.reap(jh.tap(net.apply, "**/layers_0"))({}, jnp.ones(1))
    same(reaps, {"Sequential/layers_0": [1]})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_numpy_input_of_a_keras_model_can_be_planted(dtype):
    inputs = keras.Input((2,))
    model = keras.Model(inputs, keras.layers.Rescaling(2.0)(inputs), name="net")
    same(jh.plant(jh.tap(model, "net:in"))({"net:in": 3.0}, np.ones((1, 2), dtype)), [[6, 6]])
