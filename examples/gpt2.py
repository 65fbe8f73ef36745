"""GPT-2 in plain JAX, with its layers in a scan.

Each layer appends to these sites:

| name                  | one layer's shape                |
|-----------------------|----------------------------------|
| queries, keys, values | [batch, position, head, feature] |
| attention             | [batch, head, query, key]        |
| heads                 | [batch, position, head, feature] |
| mlp_input             | [batch, position, width]         |
| mlp                   | [batch, position, 4 * width]     |
| residual              | [batch, position, width]         |

The site "embedding" is the residual stream before the first layer.
"""

import json
import pathlib

import jax
import jax.numpy as jnp
import numpy as np

import jaxharvest as jh

try:
    import huggingface_hub
    import safetensors.numpy
    import tokenizers
except ImportError as error:
    raise ImportError(f'GPT-2 needs {error.name}. In a clone: pip install ".[gpt2]"') from error

_FILES = ("config.json", "model.safetensors", "tokenizer.json")


def load(source="openai-community/gpt2"):
    """Returns the weights and the tokenizer, from a folder or a model on the Hugging Face Hub."""
    if isinstance(source, pathlib.Path) or pathlib.Path(source).is_dir():
        paths = [pathlib.Path(source) / name for name in _FILES]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise FileNotFoundError(f"The folder {source} lacks {', '.join(missing)}.")
    else:
        paths = [pathlib.Path(huggingface_hub.hf_hub_download(source, name)) for name in _FILES]
    config = json.loads(paths[0].read_text())
    stored = safetensors.numpy.load_file(paths[1])
    stored = {name.removeprefix("transformer."): array for name, array in stored.items()}

    def pair(name):
        return stored[f"{name}.weight"], stored[f"{name}.bias"]

    def layer(i):
        names = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
        weights = {name: pair(f"h.{i}.{name}") for name in names}
        # The number of heads becomes part of a shape, so the weights are all that the model needs.
        split = (3, config["n_head"], -1)
        weights["attn.c_attn"] = tuple(
            a.reshape(*a.shape[:-1], *split) for a in weights["attn.c_attn"]
        )
        return weights

    layers = jax.tree.map(lambda *arrays: np.stack(arrays), *map(layer, range(config["n_layer"])))
    params = {
        "tokens": stored["wte.weight"],
        "positions": stored["wpe.weight"],
        "layers": layers,
        "ln_f": pair("ln_f"),
    }
    params = jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), params)
    tokenizer = tokenizers.Tokenizer.from_file(str(paths[2]))
    # From tokenizers 1.0, only a compiled tokenizer encodes.
    return params, tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


def _normalise(x, weights):
    gain, bias = weights
    return gain * jax.nn.standardize(x, epsilon=1e-5) + bias


def _dense(x, weights):
    matrix, bias = weights
    return jnp.tensordot(x, matrix, 1) + bias


def _layer(x, weights):
    qkv = _dense(_normalise(x, weights["ln_1"]), weights["attn.c_attn"])
    named = zip(jnp.unstack(qkv, axis=2), ("queries", "keys", "values"), strict=True)
    queries, keys, values = (jh.sow(part, name, mode="append") for part, name in named)
    scores = jnp.einsum("bqhf,bkhf->bhqk", queries, keys) / queries.shape[-1] ** 0.5
    causal = jnp.tri(x.shape[1], dtype=bool)
    attention = jh.sow(jax.nn.softmax(scores, where=causal), "attention", mode="append")
    heads = jh.sow(jnp.einsum("bhqk,bkhf->bqhf", attention, values), "heads", mode="append")
    x = x + _dense(heads.reshape(x.shape), weights["attn.c_proj"])

    read = jh.sow(x, "mlp_input", mode="append")  # A plant here does not change the stream.
    hidden = jax.nn.gelu(_dense(_normalise(read, weights["ln_2"]), weights["mlp.c_fc"]))
    x = x + _dense(jh.sow(hidden, "mlp", mode="append"), weights["mlp.c_proj"])
    return jh.sow(x, "residual", mode="append"), None


def forward(params, tokens):
    """Maps tokens `[batch, position]` to logits `[batch, position, vocabulary]`."""
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or tokens.shape[1] > len(params["positions"]):
        raise ValueError(
            f"Tokens must be [batch, at most {len(params['positions'])}], but are {tokens.shape}."
        )
    x = params["tokens"][tokens] + params["positions"][: tokens.shape[1]]
    x, _ = jax.lax.scan(_layer, jh.sow(x, "embedding"), params["layers"])
    return _normalise(x, params["ln_f"]) @ params["tokens"].T
