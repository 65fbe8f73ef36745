"""The reasons why `tap` cannot offer a site, or can only let it be read.

A site with a flaw still gets a `sow`, which carries the flaw. A harvest raises it only if that
site is asked for, so that the model's other sites stay usable.
"""

from .._program import registering_hint
from .._runtime import Flaw

_INSIDE = "Put `tap` inside the derivative, as in `jax.grad(jh.tap(f))`."

DIFFERENTIATED = Flaw(
    "read",
    "it is under a derivative inside the tapped function, which was taken before the site was "
    f"made. So it can be reaped, but has no plant or gradient. {_INSIDE}",
)
ENTANGLED = Flaw(
    "nothing",
    "it is under a derivative inside the tapped function, where its value cannot be told from "
    f"its tangents or residuals. {_INSIDE} Or leave the site out.",
)
CHECKED = Flaw(
    "nothing",
    "it is under `checkify` inside the tapped function, where its value cannot be told from the "
    "state of the checks. Put `tap` inside, as in `checkify(jh.tap(f))`, or leave the site out.",
)
UNDONE = Flaw(
    "nothing",
    "it is in a function that is inverted inside the tapped one, where its value cannot be told "
    "from its log-determinant or its inverse. Put `tap` inside, as in "
    "`jh.call_and_ldj(jh.tap(f))`, or leave the site out.",
)
BATCHED = Flaw(
    "nothing",
    "it is under a `vmap` that JAX had applied before `tap` saw it, so it is unclear which axis "
    "holds the lanes. Put `tap` inside, as in `jax.vmap(jh.tap(f))`, or leave the site out.",
)
REPLAYED = Flaw(
    "nothing",
    "it holds one jaxpr that is evaluated several times in a row, so it is unclear whether these "
    "are one execution or several. Wrap that jaxpr's function in `jax.jit`, or leave the site out.",
)
FORKED = Flaw(
    "read",
    "its value goes on both through a `sow` and past it, so it can be reaped, but has no one plant "
    "or gradient. Use the result of that `sow` everywhere, or plant at the `sow`.",
)
TAKEN = Flaw(
    "read",
    "Python or NumPy goes on with its value in a way that JAX cannot repeat, such as an `if` or "
    "`math.exp`, so it can be reaped, but has no plant or gradient. Pass a JAX array to the "
    "tapped function, and compute with `jax.numpy`.",
)
OVERWRITTEN = Flaw(
    "nothing",
    "its NumPy array was written to where `tap` could not see it, maybe before its scope ended. "
    "Pass a JAX array to the tapped function, or leave the site out.",
)
EMPTY = Flaw(
    "nothing",
    "one execution of its scope computes nothing, or ends in code that `tap` cannot follow, such "
    "as `float` or `math.exp`. So it cannot tell which value is that row. Compute one in the "
    "scope, as `x = jnp.copy(x)` does, or leave that scope out.",
)
UNMARKED = Flaw(
    "nothing",
    "JAX has rewritten its layer inside the tapped function, and dropped the mark on that value. "
    "Put `tap` inside the transformation, or leave the site out.",
)


def hidden_in(primitive: str) -> Flaw:
    return Flaw(
        "nothing",
        f"it is inside `{primitive}`, which `tap` cannot enter. Tap a scope around it, or leave "
        f"the site out.{registering_hint(primitive)}",
    )


def worse(one: Flaw | None, other: Flaw | None) -> Flaw | None:
    """The flaw that allows less, or else the first."""
    return one if one and (one.allows == "nothing" or not other) else other
