"""The jobs in jaxharvest, with default arguments, on a model with logits at every position."""

import gpt2
import jax
import jax.numpy as jnp
from models import GPT2, SMOLLM2

import jaxharvest as jh


def _from_torch(model):
    """The very module that the peers run."""
    import transformers

    module = transformers.AutoModelForCausalLM.from_pretrained(model.checkpoint, dtype="float32")
    apply, weights = jh.interop.from_torch(module)
    blocks, projection = (path.replace(".", "/") for path in (model.blocks, model.projection))
    count = module.config.num_attention_heads
    heads = jh.view(f"{blocks}/*/{projection}:in", lambda z: z.reshape(*z.shape[:-1], count, -1))
    sites = {"heads": heads, "residual": f"{blocks}/*"}
    # The `jit` keeps its trace, which would otherwise cost each call of a sweep 4 seconds.
    return weights, jax.jit(jh.tap(lambda weights, tokens: apply(weights, tokens).logits, sites))


# Each gives weights, and a function of them and tokens with the sites "heads" and "residual".
_LOADERS = {
    GPT2: lambda: (gpt2.load(GPT2.checkpoint)[0], gpt2.forward),
    SMOLLM2: lambda: _from_torch(SMOLLM2),
}


class Jaxharvest:
    version = f"JAX {jax.__version__}"
    array = staticmethod(jnp.asarray)

    def __init__(self, model):
        jax.config.update("jax_platforms", "cpu")
        self.params, self.forward = _LOADERS[model]()

    def patch_heads(self, **inputs):
        return self._patch("heads", (0, 3), **inputs)

    def patch_residuals(self, **inputs):
        return self._patch("residual", (0, 2), **inputs)

    def _metric(self, answers):
        def metric(params, tokens):
            logits = self.forward(params, tokens)
            right, wrong = jnp.take_along_axis(logits[:, -1], answers, 1).T
            return (right - wrong).mean()

        return metric

    def _patch(self, name, axes, tokens, donors, answers):
        value = jax.jit(jh.reap(self.forward, allowlist=name))(self.params, donors)[name]
        sweep = jh.sweep(self._metric(answers), name, axes=axes, value=value.block_until_ready())
        return lambda: sweep(self.params, tokens).block_until_ready()

    def score_edges(self, tokens, donors, answers):
        """As TransformerLens does, it runs the donors too."""
        receivers = dict.fromkeys(["queries", "keys", "values"], (0, 3))
        receivers |= {"mlp_input": 0, "residual": jh.at[-1]}
        senders = {"embedding": (), "heads": (0, 3), "mlp": 0}

        @jax.jit
        def score(params, tokens, donors):
            values = jh.reap(self.forward, allowlist=list(senders))(params, donors)
            f = jh.edge_effects(self._metric(answers), senders, receivers, values=values)
            edges = f(params, tokens)
            rows = (edges[sender, "residual"].size for sender in senders)
            return jnp.block(
                [
                    [edges[sender, receiver].reshape(count, -1) for receiver in receivers]
                    for sender, count in zip(senders, rows, strict=True)
                ]
            )

        return lambda: score(self.params, tokens, donors).block_until_ready()

    def read_layer(self, tokens, layer):
        return self._read(tokens, select=jh.at[int(layer)])

    def read_layers(self, tokens):
        return self._read(tokens)

    def _read(self, tokens, **options):
        read = jax.jit(jh.reap(self.forward, allowlist="residual", **options))
        return lambda: read(self.params, tokens)["residual"].block_until_ready()
