"""The jobs in nnsight: as its documentation teaches, and as fast as an expert can make them."""

import importlib.metadata
import operator

import nnsight
import numpy as np
import torch


def _metric(logits):
    """From the logits `[..., prompt, 2]` of the right and the wrong answers."""
    return (logits[..., 0] - logits[..., 1]).mean(-1)


class NNsight:
    """A layer's patches are `invoke`s of one trace, which is faster than a trace for each."""

    version = f"nnsight {importlib.metadata.version('nnsight')} on torch {torch.__version__}"
    array = staticmethod(torch.tensor)

    def __init__(self, model):
        torch.set_grad_enabled(False)
        self.model = nnsight.TransformersModel(
            model.checkpoint, device="cpu", dtype=torch.float32, dispatch=True
        )
        self.blocks, self.norm = operator.attrgetter(model.blocks, model.norm)(self.model)
        self.projections = [*map(operator.attrgetter(model.projection), self.blocks)]
        self.layers = range(len(self.blocks))

    def _heads(self, layer):
        return self.projections[layer].input

    def _residual(self, layer):
        return self.blocks[layer].output

    def patch_heads(self, **inputs):
        count = self.model.config.num_attention_heads
        width = self.model.config.hidden_size // count
        parts = [np.s_[..., head * width : (head + 1) * width] for head in range(count)]
        return self._patch(self._heads, parts, **inputs)

    def patch_residuals(self, **inputs):
        parts = [np.s_[:, position] for position in range(inputs["tokens"].shape[1])]
        return self._patch(self._residual, parts, **inputs)

    def _patch(self, site, parts, tokens, donors, answers):
        values = self._read(site, self.layers, donors)

        def patch(layer):
            with self.model.trace() as tracer:
                effects = nnsight.save([])
                for part in parts:
                    with tracer.invoke(tokens):
                        site(layer)[part] = values[layer][part]
                        effects.append(_metric(self.model.output.logits[:, -1].gather(1, answers)))
            return torch.stack(effects)

        return lambda: [patch(layer) for layer in self.layers]

    def read_layer(self, tokens, layer):
        return lambda: self._read(self._residual, [int(layer)], tokens)[0]

    def read_layers(self, tokens):
        return lambda: self._read(self._residual, self.layers, tokens)

    def _read(self, site, layers, tokens):
        with self.model.trace(tokens) as tracer:
            values = nnsight.save([])
            for layer in layers:
                values.append(site(layer))
            tracer.stop()
        return values


class Expert(NNsight):
    """Also skips the blocks before a patch, and computes only the logits that the metric reads."""

    def _patch(self, site, parts, tokens, donors, answers):
        values, count = self._read(site, self.layers, donors), len(parts)

        def patch(layer, unpatched):
            skipped = layer + (
                site == self._residual
            )  # A patch of its output skips that block too.
            start = unpatched[skipped - 1].repeat(count, 1, 1) if skipped else None
            with self.model.trace(tokens.repeat(count, 1), use_cache=False) as tracer:
                for earlier in range(skipped):
                    self.blocks[earlier].skip(start)
                for rows, part in zip(site(layer).split(len(tokens)), parts, strict=True):
                    rows[part] = values[layer][part]
                last = self.norm.output[:, -1].unflatten(0, (count, -1)).save()
                tracer.stop()
            return _metric(torch.einsum("npw,paw->npa", last, self.model.lm_head.weight[answers]))

        def run():
            unpatched = self._read(self._residual, self.layers, tokens)
            return [patch(layer, unpatched) for layer in self.layers]

        return run
