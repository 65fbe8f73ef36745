"""Brings in PyTorch models, and makes bijections for NumPyro, distrax and flowjax.

Each adapter to a flow library takes a function from one array to one array, an example of one
event, and the options of `jh.inverse_and_ildj`. `on_invalid` is `"-inf"` unless you say otherwise,
so a value that the function never takes has density zero. If the function is a pytree, its arrays
are the adapter's.

>>> jh.interop.distrax_bijector(jnp.exp, 0.0).inverse_and_log_det(jnp.array([1.0, -1.0]))[1]
Array([  0., -inf], dtype=float32)
"""

from collections.abc import Callable
from typing import Any, Unpack

from ._base import require
from ._interop import adapter
from ._inverse import InverseKeywords

__all__ = ["distrax_bijector", "flowjax_bijection", "from_torch", "numpyro_transform"]


def from_torch(module: Any, *, updates: bool = False) -> tuple[Callable[..., Any], dict[str, Any]]:
    """A PyTorch module as a pure JAX function and its weights. See [PyTorch models](pytorch.md).

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Linear(2, 1, bias=False))
    >>> _ = torch.nn.init.ones_(model[1].weight)
    >>> apply, weights = jh.interop.from_torch(model)
    >>> reaps = jh.reap(jh.tap(apply))(weights, jnp.array([-1.0, 2.0]))
    >>> {path: value.tolist() for path, value in reaps.items()}
    {'0': [0.0, 2.0], '1': [2.0]}

    Args:
        module: Any `torch.nn.Module`. It is left as it was, and later changes to it have no effect.
        updates: Whether `apply` returns `(result, new_weights)`, for a module that changes its
            buffers, as batch norm does in training. Otherwise such a change is refused.

    Returns:
        `apply(weights, *args, rng=None, **kwargs)`, which takes and returns arrays where the module
        has tensors, and runs each submodule under its path. `rng` is a key, for dropout. And
        `weights`, a dict with a copy of each parameter and buffer under its PyTorch name.

    Raises:
        HarvestError: In `apply`, for an operation that has no translation, or if Python needs the
            value of a traced tensor. It names the submodule and the line.
    """
    require("torch", "torch", "`from_torch`")
    from . import _torch

    return _torch.from_torch(module, updates)


def numpyro_transform(
    f: Callable[..., Any], example: Any, **options: Unpack[InverseKeywords]
) -> Any:
    """`f` as a `numpyro.distributions.transforms.Transform`, which takes any batch of events.

    >>> transform = jh.interop.numpyro_transform(lambda x: x + jnp.exp(x), 0.0)
    >>> print(f"{transform.inv(1 + jnp.e):.3f}")
    1.000

    Args:
        f: An invertible function from one array to one array.
        example: One event that `f` takes: an array or a `jax.ShapeDtypeStruct`.
        **options: Those of `jh.inverse_and_ildj`. `on_invalid` is `"-inf"` by default.

    Raises:
        NonInvertibleError: If `f` has no inverse or no log-determinant that we can prove.
    """
    return adapter("numpyro_transform", f, example, options)


def distrax_bijector(
    f: Callable[..., Any], example: Any, **options: Unpack[InverseKeywords]
) -> Any:
    """`f` as a `distrax.Bijector`, which takes any batch of events.

    The arguments are those of `numpyro_transform`.

    >>> bijector = jh.interop.distrax_bijector(jnp.cumsum, jnp.zeros(2))
    >>> bijector.inverse(jnp.array([[1.0, 3.0], [2.0, 2.0]])).tolist()
    [[1.0, 2.0], [2.0, 0.0]]
    """
    return adapter("distrax_bijector", f, example, options)


def flowjax_bijection(
    f: Callable[..., Any], example: Any, **options: Unpack[InverseKeywords]
) -> Any:
    """`f` as a flowjax bijection. Like any other, it takes one event, and distributions batch it.

    The arguments are those of `numpyro_transform`, and `f` must keep the event's shape.

    >>> bijection = jh.interop.flowjax_bijection(jax.nn.leaky_relu, jnp.zeros(2))
    >>> bijection.inverse(jnp.array([-1.0, 1.0])).tolist()
    [-100.0, 1.0]
    """
    return adapter("flowjax_bijection", f, example, options)
