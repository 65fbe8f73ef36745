"""Variables and random keys that pass through plain JAX control flow. See [State](state.md).

>>> def layer(x):
...     w = state.variable("w", lambda: jax.random.normal(state.next_key(), (2, 2)))
...     return jnp.tanh(x @ w), None
>>> def model(x):
...     return jax.lax.scan(lambda x, _: jh.nest(layer, scope="cell")(x), x, length=3)[0]
>>> out, variables = state.pure(model)({}, 0, jnp.ones(2))
>>> list(variables)
['cell/w']
"""

from ._effects import assign, next_key, pure, unzip, update, value_and_grad, variable, variables

__all__ = [
    "assign",
    "next_key",
    "pure",
    "unzip",
    "update",
    "value_and_grad",
    "variable",
    "variables",
]
