"""Finds the heads with which SmolLM2, unedited, decides who is given the bag."""

import jax
import numpy as np
from transformers import AutoModelForCausalLM, AutoTokenizer

import jaxharvest as jh

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
encode = AutoTokenizer.from_pretrained(NAME).encode
apply, weights = jh.interop.from_torch(AutoModelForCausalLM.from_pretrained(NAME, dtype="float32"))
text = "When John and Mary went to the shops, {} gave the bag to"
prompt, swapped = (np.array([encode(text.format(name))]) for name in ("John", "Mary"))
mary, john = encode(" Mary John")


def preference(weights, ids):
    logits = apply(weights, ids).logits[0, -1]
    return logits[mary] - logits[john]


heads = jh.view("**/o_proj:in", lambda z: z.reshape(*z.shape[:-1], 9, 64))
metric = jh.tap(preference, {"heads": heads})  # Its axes are layer, batch, position, head, width.
clean, donor = jax.jit(preference)(weights, prompt), jax.jit(jh.reap(metric))(weights, swapped)
effects = jh.sweep(metric, "heads", axes=(0, 3), value=donor["heads"])(weights, prompt) - clean
print(f"Mary leads John by {clean:.2f}. With one head's output from the swapped prompt:")
for layer, head in zip(*np.divmod(np.argsort(-abs(effects), axis=None)[:8], 9), strict=True):
    print(f"  {layer}.{head}  {effects[layer, head]:+.2f}")
