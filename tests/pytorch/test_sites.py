"""A submodule's results and arguments as sites, against hooks that return new tensors."""

import dataclasses
import functools

import jax
import pytest
import torch
import transformers as hf
from torch import nn
from torch_models import IDS, SIZES, Calling, close, floats, hooked, tensors

import jaxharvest as jh
from jaxharvest.interop import from_torch

pytestmark = pytest.mark.unoptimised
X = floats(2, 3, 3)


def edit(x):
    return 0.5 * x - 1


@pytest.mark.parametrize("returns_state", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_results_are_numbered_as_they_are_returned(returns_state, wrap):
    def forward(self, x):
        out, state = self.rnn(x)
        return (2 * out, state) if returns_state else (2 * out,)

    module = Calling(forward, rnn=nn.LSTM(3, 4, batch_first=True))
    apply, weights = from_torch(module)
    tapped = jh.tap(wrap(apply), ["rnn", "rnn:out*"])
    reaps, (out, (h, c)) = jh.reap(tapped)(weights, X), module.rnn(tensors(X))
    expected = {"rnn": out, "rnn:out0": out, "rnn:out1": h, "rnn:out2": c}
    assert reaps.keys() == expected.keys()
    for name, value in expected.items():
        close(reaps[name], value)
    with hooked(module, "rnn", edit):
        close(jh.plant(tapped)({"rnn": edit}, weights, X)[0], module(tensors(X))[0])


@dataclasses.dataclass(frozen=True)
class Pair:
    z: torch.Tensor
    a: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x: (x, None, x.tanh()), lambda out: out[::2]),
        (lambda x: [y := x.tanh(), y], list),
        (lambda x: {"z": x.sin(), "a": x.tanh()}, dict.values),
        (lambda x: Pair(x.sin(), x.tanh()), lambda out: (out.z, out.a)),
        (lambda x: x.sort(), tuple),
    ],
)
def test_a_plant_reaches_only_the_first_result(pack, unpack):
    def forward(self, x):
        first, second = unpack(self.inner(x))
        return first + 3 * second + 9 * x

    apply, weights = from_torch(Calling(forward, inner=Calling(lambda _, x: pack(x))))
    first, second = unpack(pack(x := tensors(X)))
    out, reaps = jh.harvest(jh.tap(apply, ["inner", "inner:out1"]))({"inner": edit}, weights, X)
    close(out, edit(first) + 3 * second + 9 * x)
    close(reaps["inner:out1"], second)


def test_an_output_class_stands_for_its_first_field():
    model = hf.BertForPreTraining(hf.BertConfig(**SIZES, vocab_size=40)).eval()
    apply, weights = from_torch(model)
    tapped = jh.tap(lambda w: apply(w, IDS).prediction_logits, "bert")
    expected = model.cls.predictions(edit(model.bert(tensors(IDS))[0]))
    close(jax.jit(lambda w: jh.plant(tapped)({"bert": edit}, w))(weights), expected)


def skip(self, x):
    return self.m(x).sum() + 10 * x


def add_after(self, x):
    h = self.m(x)
    h += 1
    return h


def add_and_skip(self, x):
    return add_after(self, x).sum() + 10 * x


def write_to_input(self, x):
    h = self.m(x)
    x[0] = 3
    return h


def reshape_and_skip(self, x):
    self.m(x).transpose_(1, 2)
    return 2 * x


def residual(self, x):
    out = self.m(x.sin())
    out += x
    return out.relu_()


RELU = functools.partial(nn.ReLU, inplace=True)


@pytest.mark.parametrize(
    ("forward", "make", "refused"),
    [
        (skip, RELU, {"m:in", "m:arg0"}),
        (skip, nn.Identity, set()),
        (residual, RELU, set()),
        (add_after, nn.Dropout, set()),
        (add_after, nn.Flatten, set()),
        (add_and_skip, nn.Tanh, set()),
        (add_and_skip, nn.Identity, {"m", "m:in", "m:arg0"}),
        (add_and_skip, nn.Flatten, {"m", "m:in", "m:arg0"}),
        (write_to_input, nn.Dropout, {"m", "m:in", "m:arg0"}),
        (reshape_and_skip, nn.Identity, {"m", "m:in", "m:arg0"}),
    ],
)
def test_shared_memory(forward, make, refused):
    module = Calling(forward, m=make()).eval()
    apply, weights = from_torch(module)
    for site in ("m", "m:in", "m:arg0"):
        tapped = jh.tap(apply, site)
        close(jh.call_and_reap(tapped)(weights, X)[0], module(tensors(X)))
        if site in refused:
            with pytest.raises(jh.HarvestError, match=f"{site}.*shares memory.*inplace=False"):
                jh.plant(tapped)({site: edit}, weights, X)
            continue
        before = functools.partial(module.m.register_forward_pre_hook, lambda _, xs: edit(*xs))
        with hooked(module, "m", edit) if site == "m" else before():
            close(jh.plant(tapped)({site: edit}, weights, X), module(tensors(X)))


def test_a_list_that_a_submodule_appends_to_is_still_the_callers():
    def forward(self, x):
        self.m(features := [x])
        return torch.stack(features)

    apply, weights = from_torch(Calling(forward, m=Calling(lambda _, xs: xs.append(2 * xs[0]))))
    found, x = jh.plant(jh.tap(apply, "m:in"))({"m:in": edit}, weights, X), tensors(X)
    close(found, torch.stack([x, 2 * edit(x)]))
