"""The models that the tools are compared on. Each also needs a loader in `with_jaxharvest.py`."""

from typing import NamedTuple


class Model(NamedTuple):
    """A checkpoint on the Hugging Face Hub, and the paths of its modules in transformers."""

    checkpoint: str
    blocks: str
    projection: str  # In a block, the layer that takes the heads' outputs side by side.
    norm: str  # After the last block.


GPT2 = Model("openai-community/gpt2", "transformer.h", "attn.c_proj", "transformer.ln_f")
SMOLLM2 = Model(
    "HuggingFaceTB/SmolLM2-135M-Instruct", "model.layers", "self_attn.o_proj", "model.norm"
)
MODELS = {"gpt2": GPT2, "smollm2": SMOLLM2}
