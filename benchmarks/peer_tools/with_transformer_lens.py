"""The jobs in TransformerLens, with its own patching functions and `stop_at_layer`.

It has no expert's version, because `start_at_layer` still runs the earlier blocks.
"""

import functools
import importlib.metadata
import itertools

import numpy as np
import torch
from transformer_lens import patching, utilities
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.tools import analysis


class _Edges:
    """Its scores, which it gives for each position. Adding them up is no part of the timing."""

    def __init__(self, scores, config):
        self.scores, self.config = scores, config

    def __array__(self, *_, **__):
        depth = self.config.n_layers
        layers = [(layer, None) for layer in range(depth)]
        heads = list(itertools.product(range(depth), range(self.config.n_heads)))

        def numbered(**kinds):
            nodes = ((kind, *place) for kind, places in kinds.items() for place in places)
            return {node: i for i, node in enumerate(nodes)}

        rows = numbered(embed=[(None, None)], attn_head_out=heads, mlp_out=layers)
        columns = numbered(
            q_input=heads, k_input=heads, v_input=heads, mlp_in=layers, logits=layers[-1:]
        )
        matrix = np.zeros((len(rows), len(columns)))
        for (a, b), score in self.scores.items():
            matrix[rows[a.kind, a.layer, a.head], columns[b.kind, b.layer, b.head]] += score
        return matrix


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

    def score_edges(self, tokens, donors, answers):
        def metric(logits):
            right, wrong = logits[0, -1, answers[0]]
            return right - wrong

        def run():
            with torch.enable_grad():
                config = analysis.EdgeAttributionConfig(granularity="edge")
                result = analysis.attribution_patch(self.model, donors, tokens, metric, config)
            return _Edges(result.edge_scores, self.model.cfg)

        return run

    def read_layer(self, tokens, layer):
        return lambda: self.model(tokens, stop_at_layer=int(layer) + 1)

    def read_layers(self, tokens):
        depth = self.model.cfg.n_layers
        names = [utilities.get_act_name("resid_post", layer) for layer in range(depth)]

        def run():
            _, cache = self.model.run_with_cache(tokens, names_filter=names, stop_at_layer=depth)
            return [cache[name] for name in names]

        return run
