"""Runs the examples on SmolLM2, and checks them against PyTorch's hooks. Downloads the model."""

import contextlib
import functools
import pathlib
import re
import runpy

import jax
import notebook_runs
import numpy as np
import pytest
import steering
import torch
import transformers
from absl import flags
from helpers import normal

import jaxharvest as jh

pytestmark = pytest.mark.slow
NAME = flags.FLAGS["checkpoint"].default


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")


def test_the_heads_that_matter(model, capsys):
    path = pathlib.Path(steering.__file__).with_name("llama_heads.py")
    assert len(path.read_text().splitlines()) < 30
    names, printed = runpy.run_path(str(path)), capsys.readouterr().out
    listed = re.findall(r"^  (\d+)\.(\d) +(\S+)$", printed, re.M)
    assert len(listed) == 8

    readme = (path.parents[1] / "README.md").read_text()
    (excerpt,) = re.findall(r"```py\n(.*?)```", readme, re.S)
    assert set(excerpt.splitlines()) <= set(path.read_text().splitlines())
    lead, best, loss = re.search(r"by (\S+) logits.*head (\S+) alone takes\s(\S+)", readme).groups()
    assert f"by {lead}." in printed
    assert f"{best}  -{loss}" in printed

    @torch.no_grad()
    def preference(ids, layer, hook):
        with model.model.layers[layer].self_attn.o_proj.register_forward_pre_hook(hook):
            logits = model(torch.tensor(ids)).logits[0, -1]
        return float(logits[names["mary"]] - logits[names["john"]])

    def effect(layer, head):
        donors, part = [], np.s_[..., 64 * head : 64 * (head + 1)]
        preference(names["swapped"], layer, lambda _, args: donors.extend(args))
        hook = lambda _, args: args[0].__setitem__(part, donors[0][part])  # noqa: E731
        return preference(names["prompt"], layer, hook) - clean

    clean = preference(names["prompt"], 0, lambda *_: None)
    effects = [effect(int(layer), int(head)) for layer, head, _ in listed]
    np.testing.assert_allclose([float(x) for *_, x in listed], effects, atol=0.006)
    assert min(effects) < -0.1 * clean < 0


def test_steered_generation_gives_the_tokens_and_activations_of_pytorch(model):
    ids = np.array([transformers.AutoTokenizer.from_pretrained(NAME).encode("Today I saw")])
    vector, count, seen = np.array(3 * normal(576)), 8, []
    apply, weights = jh.interop.from_torch(model)
    decode = functools.partial(steering.generate, apply, model.config, count)
    tokens, residuals = jax.jit(functools.partial(steering.steered, decode))(
        weights, ids, 15, vector
    )

    def hook(layer, _, __, out):
        if layer == 15:
            out[:, out.shape[1] > 1 :] += torch.tensor(vector)
        seen.append(out[0, -1].numpy().copy())

    def generate():
        options = dict(max_new_tokens=count, do_sample=False, eos_token_id=None)
        return model.generate(torch.tensor(ids), **options)[0, ids.size :].tolist()

    with contextlib.ExitStack() as hooks:
        for i, block in enumerate(model.model.layers):
            hooks.enter_context(block.register_forward_hook(functools.partial(hook, i)))
        assert tokens.tolist() == generate()
    assert tokens.tolist() != generate()
    np.testing.assert_allclose(residuals, np.reshape(seen, (count, 30, 576)), 1e-3, 5e-3)


def test_the_steering_example_reaches_its_topic(capsys):
    flags.FLAGS.mark_as_parsed()
    steering.main(None)
    plain, steered = re.findall(r"^Strength.*", capsys.readouterr().out, re.M)
    assert ("groom" in plain, "groom" in steered) == (False, True)


def test_the_notebook():
    (path,) = notebook_runs.paths(with_torch=True)
    text = notebook_runs.printed(path)
    (estimate, exact), (shares, whole) = np.array(re.findall(r"(\S+), exact (\S+)", text), float)
    assert exact < -0.1
    assert 0.5 < estimate / exact < 2
    assert abs(shares / whole - 1) < 0.05
    assert len(re.findall(r"^ +\d+\.\d  .*\[", text, re.M)) == 12
