"""Draws effects, attention patterns and circuits. See [Pictures](pictures.md).

Each function draws on `ax`, or on a new figure, and returns the axes. They need matplotlib:
`pip install 'jaxharvest[plot]'`.

>>> from matplotlib.figure import Figure
>>> left, right = Figure(figsize=(8, 3), layout="constrained").subplots(1, 2)
>>> _ = jh.plot.heatmap(jnp.eye(2) - 0.25, x="head", y="layer", ax=left)
>>> _ = jh.plot.attention(jnp.eye(2), ["Hello", " world"], ax=right)
"""

from ._plot import attention, circuit, heatmap

__all__ = ["attention", "circuit", "heatmap"]
