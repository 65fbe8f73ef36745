"""What `jh.accumulate` computes over a data set. See [Statistics](statistics.md).

Each takes the `name` of a site, the `axes` of its reaped shape that are pooled together with the
batches, and optionally `where`, the name of a boolean site that picks the elements that count.

>>> def f(x):
...     jh.sow(x > 0, "real")
...     return jh.sow(x, "h")
>>> batches = [jnp.array([1.0, 0.0]), jnp.array([2.0, 6.0, 0.0])]
>>> jh.accumulate(f, batches, {"mean": jh.stats.mean("h", axes=0, where="real")})
{'mean': Array(3., dtype=float32)}
"""

from ._statistics import (
    Statistic,
    covariance,
    histogram,
    maximum,
    mean,
    minimum,
    sum,
    top_k,
    variance,
)

__all__ = [
    "Statistic",
    "covariance",
    "histogram",
    "maximum",
    "mean",
    "minimum",
    "sum",
    "top_k",
    "variance",
]
