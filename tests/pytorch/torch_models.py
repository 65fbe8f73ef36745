"""Tiny random models of many families, each with inputs and a submodule in its middle."""

import contextlib
import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import torch
import transformers as hf

import jaxharvest as jh

RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(3, 40, (2, 6))
PADDED = dict(input_ids=IDS, attention_mask=np.array([[1] * 6, [1] * 4 + [0] * 2]))
PIXELS = dict(pixel_values=RANDOM.normal(size=(2, 3, 16, 16)).astype(np.float32))
SIZES = dict(hidden_size=16, intermediate_size=24, num_hidden_layers=1, num_attention_heads=4)
DECODER = dict(SIZES, vocab_size=40, num_key_value_heads=2, head_dim=4, initializer_range=0.3)
DECODER.update(pad_token_id=0, bos_token_id=1, eos_token_id=2)


class Family(NamedTuple):
    kind: str
    config: dict[str, Any]
    inputs: dict[str, Any]
    middle: str


def floats(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


FAMILIES = {
    "llama": Family(
        "LlamaForCausalLM",
        dict(DECODER, num_hidden_layers=2, tie_word_embeddings=True, attn_implementation="eager"),
        dict(input_ids=IDS),
        "model.layers.0.mlp",
    ),
    "mistral": Family(
        "MistralForCausalLM", dict(DECODER, sliding_window=3), PADDED, "model.layers.0.self_attn"
    ),
    "gemma2": Family(
        "Gemma2ForCausalLM",
        dict(DECODER, sliding_window=3, attn_implementation="eager"),
        PADDED,
        "model.layers.0.mlp.up_proj",
    ),
    "gpt2": Family(
        "GPT2LMHeadModel",
        dict(vocab_size=40, n_embd=16, n_layer=1, n_head=4, bos_token_id=1, eos_token_id=2),
        dict(input_ids=IDS),
        "transformer.h.0.attn",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        dict(DECODER, num_local_experts=4),
        dict(input_ids=IDS),
        "model.layers.0.mlp.experts",
    ),
    "bert": Family(
        "BertForMaskedLM",
        dict(SIZES, vocab_size=40, initializer_range=0.3),
        PADDED,
        "bert.encoder.layer.0.intermediate",
    ),
    "t5": Family(
        "T5ForConditionalGeneration",
        dict(vocab_size=40, d_model=16, d_kv=4, d_ff=24, num_layers=1, num_heads=4),
        dict(PADDED, decoder_input_ids=IDS[:, :3]),
        "encoder.block.0.layer.1.DenseReluDense",
    ),
    "vit": Family(
        "ViTForImageClassification",
        dict(SIZES, image_size=16, patch_size=8, initializer_range=0.3),
        PIXELS,
        "vit.embeddings.patch_embeddings",
    ),
    "resnet": Family(
        "ResNetForImageClassification",
        dict(
            embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], layer_type="basic", num_labels=8
        ),
        PIXELS,
        "resnet.encoder.stages.0.layers.0.layer",
    ),
    "whisper": Family(
        "WhisperForConditionalGeneration",
        dict(vocab_size=40, num_mel_bins=8, d_model=16, max_source_positions=5, init_std=0.3)
        | {f"{half}_layers": 1 for half in ("encoder", "decoder")}
        | {f"{half}_attention_heads": 4 for half in ("encoder", "decoder")}
        | {f"{half}_ffn_dim": 24 for half in ("encoder", "decoder")}
        | dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1),
        dict(input_features=floats(2, 8, 10), decoder_input_ids=IDS),
        "model.encoder.layers.0.fc1",
    ),
    "wav2vec2": Family(
        "Wav2Vec2ForCTC",
        dict(SIZES, conv_dim=(8, 8), conv_stride=(2, 2), conv_kernel=(4, 3), initializer_range=0.3)
        | dict(num_conv_pos_embeddings=4, num_conv_pos_embedding_groups=2),
        dict(input_values=floats(2, 32), attention_mask=np.arange(32) < np.array([[32], [20]])),
        "wav2vec2.encoder.layers.0.feed_forward",
    ),
}


def build(name, **changes):
    """A new model in evaluation mode, whose batch norms have statistics."""
    torch.manual_seed(0)
    kind = getattr(hf, FAMILIES[name].kind)
    model = kind(kind.config_class(**FAMILIES[name].config | changes)).eval()
    for key, buffer in model.named_buffers():
        if "running" in key:
            buffer.uniform_(0.5, 1.5).sub_(1.0 * ("mean" in key))
    return model


shared = functools.cache(build)


def tensors(tree):
    return jax.tree.map(lambda x: torch.tensor(np.asarray(x)), tree)


def close(ours, theirs, tolerance=1e-4):
    """Compares an array with a tensor, relative to the largest element."""
    assert isinstance(ours, jax.Array)
    expected = theirs.detach().double().numpy()
    assert ours.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-3)
    np.testing.assert_allclose(np.asarray(ours, float), expected, rtol=0, atol=tolerance * scale)


@contextlib.contextmanager
def hooked(model, name, edit):
    """Replaces a submodule's first result by `edit` of it."""

    def hook(module, args, out):
        return (edit(out[0]), *out[1:]) if isinstance(out, tuple) else edit(out)

    with model.get_submodule(name).register_forward_hook(hook):
        yield


class Calling(torch.nn.Module):
    """Calls `f(self, *args)`, and has the given attributes."""

    def __init__(self, f, **attributes):
        super().__init__()
        self.f = f
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, *args, **kwargs):
        return self.f(self, *args, **kwargs)


def as_jax(f):
    """A function of tensors as a function of arrays."""
    apply, weights = jh.interop.from_torch(Calling(lambda _, *args: f(*args)))
    return functools.partial(apply, weights)
