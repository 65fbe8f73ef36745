"""What a call leaves in a module is returned, refused, or of no use to the next call."""

import collections
import types

import jax
import numpy as np
import pytest
import torch
import transformers as hf
from helpers import fails_at_run_time
from torch import nn
from torch_models import DECODER, IDS, SIZES, Calling, as_jax, close, floats, tensors

import jaxharvest as jh
from jaxharvest.interop import from_torch

pytestmark = pytest.mark.unoptimised
X = floats(5, 3)


def recurrent(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h


def first_input(self, x):
    if not hasattr(self, "h"):
        self.h = x
    return x - self.h


def warm_up(self, x):
    self.h += 1
    return x if self.h < 100 else -x


def flag(self, x):
    was_set, self.h = self.h, True
    return x if was_set else -x


def history(self, x):
    self.h.append(x)
    return sum(self.h)


def in_object(self, x):
    self.h.n += 1
    return x * self.h.n


def counts_in_place(self, x):
    self.h = torch.zeros(()) if self.h is None else self.h
    return x * self.h.add_(1)


@pytest.mark.parametrize(
    ("forward", "attributes"),
    [
        (recurrent, dict(h=None)),
        (first_input, {}),
        (warm_up, dict(h=0)),
        (flag, dict(h=False)),
        (history, dict(h=[])),
        (history, dict(h=collections.deque(maxlen=2))),
        (in_object, dict(h=types.SimpleNamespace(n=0))),
        (counts_in_place, dict(h=None)),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_state_in_a_plain_attribute_is_refused(forward, attributes, wrap):
    apply, weights = from_torch(nn.Sequential(Calling(forward, **attributes)), updates=True)
    with pytest.raises(jh.HarvestError, match=r"plain attribute '0\.h.*a buffer.*updates=True"):
        wrap(apply)(weights, X)


def stash(self, x):
    self.attention, self.size = x.softmax(-1), len(x)
    self.log.append(self.attention)
    return self.attention * self.size


def table(self, x):
    if self.size < len(x):
        self.size, self.table = len(x), torch.arange(len(x))[:, None]
    return x + self.table


def scratch(self, x):
    return x * self.buffer.copy_(x[0])


@pytest.mark.parametrize("forward", [stash, table, scratch])
def test_what_the_next_call_does_not_depend_on_may_be_kept(forward):
    inner = Calling(forward, log=[], size=0, buffer=nn.Buffer(torch.ones(3)))
    apply, weights = from_torch(module := nn.Sequential(inner))
    for x in (X, 2 * X):
        close(apply(weights, x), expected := module(tensors(x)))
        close(jax.jit(jh.reap(jh.tap(apply)))(weights, x)["0"], expected)


def test_a_buffer_that_is_read_before_it_is_overwritten_is_state():
    module = Calling(lambda m, x: m.last.copy_(x + m.last), last=nn.Buffer(torch.ones(5, 3)))
    apply, weights = from_torch(module.eval())
    with pytest.raises(jh.HarvestError, match=r"updates 'last', and that would be lost\. Use `"):
        apply(weights, X)


@pytest.mark.parametrize("length", [3, 6])
def test_phi3_rewrites_its_frequencies(length):
    rope = dict(rope_type="longrope", rope_theta=1e4, short_factor=[1.0] * 2, long_factor=[3.0] * 2)
    lengths = dict(max_position_embeddings=8, original_max_position_embeddings=4)
    model = hf.Phi3ForCausalLM(hf.Phi3Config(**DECODER, **lengths, rope_parameters=rope)).eval()
    apply, weights = from_torch(model)
    close(jax.jit(apply)(weights, IDS[:, :length]).logits, model(tensors(IDS[:, :length])).logits)


def test_llava_checks_its_image_tokens():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**SIZES, image_size=16, patch_size=8),
        text_config=hf.LlamaConfig(**DECODER),
        image_token_index=30,
        vision_feature_layer=-1,
    )
    apply, weights = from_torch(model := hf.LlavaForConditionalGeneration(config).eval())
    inputs = dict(input_ids=np.array([[1, 30, 30, 5, 30, 30]]), pixel_values=floats(1, 3, 16, 16))
    close(jax.jit(apply)(weights, **inputs).logits, model(**tensors(inputs)).logits)


def test_distributions_check_their_arguments():
    def f(x):
        return torch.distributions.Normal(x, x[0]).log_prob(x.flip(0))

    close(jax.jit(as_jax(f))(abs(X)), f(tensors(abs(X))))
    with pytest.raises(ValueError, match="Expected parameter scale"):
        as_jax(f)(-abs(X))
    with fails_at_run_time("A check of PyTorch's failed, at ", "test_state.py"):
        jax.block_until_ready(jax.jit(as_jax(f))(-abs(X)))
