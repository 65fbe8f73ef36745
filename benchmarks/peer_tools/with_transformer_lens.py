"""The jobs in TransformerLens, with its own patching functions and `stop_at_layer`.

It has no expert's version, because `start_at_layer` still runs the earlier blocks.
"""

import functools
import importlib.metadata

import torch
from transformer_lens import patching, utilities
from transformer_lens.model_bridge import TransformerBridge


class TransformerLens:
    version = f"TransformerLens {importlib.metadata.version('transformer-lens')}"
    array = staticmethod(torch.tensor)

    def __init__(self, model):
        torch.set_grad_enabled(False)
        self.model = TransformerBridge.boot_transformers(
            model.checkpoint, device="cpu", dtype=torch.float32
        ).eval()

    def patch_heads(self, **inputs):
        return self._patch(patching.get_act_patch_attn_head_out_all_pos, **inputs)

    def patch_residuals(self, **inputs):
        patch = functools.partial(patching.get_act_patch_resid_pre, activation_name="resid_post")
        return self._patch(patch, **inputs)

    def _patch(self, patch, tokens, donors, answers):
        def metric(logits):
            right, wrong = logits[:, -1].gather(1, answers).T
            return (right - wrong).mean()

        _, cache = self.model.run_with_cache(donors)
        return lambda: patch(self.model, tokens, cache, metric)

    def read_layer(self, tokens, layer):
        return lambda: self.model(tokens, stop_at_layer=int(layer) + 1)

    def read_layers(self, tokens):
        depth = self.model.cfg.n_layers
        names = [utilities.get_act_name("resid_post", layer) for layer in range(depth)]

        def run():
            _, cache = self.model.run_with_cache(tokens, names_filter=names, stop_at_layer=depth)
            return [cache[name] for name in names]

        return run
