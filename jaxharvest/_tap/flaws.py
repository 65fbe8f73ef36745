"""The reasons why `tap` cannot offer a site, or can only let it be read.

A site with a flaw still gets a `sow`, which carries the flaw. A harvest raises it only if that
site is asked for, so that the model's other sites stay usable.
"""

from collections.abc import Sequence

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
UNFOLLOWED_DATA = Flaw(
    "nothing",
    "the tapped function may test the class or the identity of its data, so that was passed as it "
    "is, and cannot be told from a weight here. Name `:in0` or `:in1`, or pass a new JAX array, "
    "as `jnp.array(x)` makes.",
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
FOLDED = Flaw(
    "read",
    "Python reads a tensor that follows from it, as `x.item()` and `if x > 0` do, and would miss a "
    "change. So it can be reaped, but has no plant or gradient. Use `torch.where` there, or plant "
    "a later value.",
)
TIED = Flaw(
    "read",
    "its tensor shares memory with another, and one is changed in place before the other is read. "
    "A plant would have to part them, so it can be reaped, but has no plant or gradient. Write "
    "that step out of place, as `h = h + y` or `inplace=False` do, or plant another value.",
)
COMPARED = Flaw(
    "read",
    "the layer gets this array twice, and its code tests identity, as `q is k` does. A plant would "
    "have to part the two, so it can be reaped, but has no plant or gradient. Pass the layer a "
    "`jnp.copy` of one, or plant the value where it is made.",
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
FIXED = Flaw(
    "read",
    "it is a Python number, a default, or inside an object that the layer may update or hand back, "
    "so it can be reaped, but has no plant or gradient. Pass the layer JAX arrays, alone or in a "
    "tuple.",
)
_BY_INDEX = (
    "Leave out the `#n`, and pick the run with `select=jh.at[...]` or a plant of `jh.at[...]`."
)
LOOPED = Flaw(
    "nothing",
    "its `#n` counts runs in a `scan` or `while_loop`, whose steps share one place in the program, "
    f"or after a loop of unknown length. {_BY_INDEX}",
)
UNCOUNTED = Flaw(
    "nothing",
    "its `#n` counts runs that happen more often in one branch of a `cond` than in another, so "
    f"which run it is depends on data. {_BY_INDEX} Or give the branch a scope of its own.",
)
MISCOUNTED = Flaw(
    "nothing",
    "its `#n` counts runs in code that a derivative or a custom rule has changed, where it may be "
    f"another run. {_INSIDE} Inside a custom rule's function, give the value a scope of its own.",
)
_NARROW = "Narrow the pattern to the layers that have it."


def too_few(name: str, count: int) -> Flaw:
    runs = {0: "never runs", 1: "runs once"}.get(count, f"runs {count} times")
    return Flaw(
        "nothing",
        f"{name!r} {runs} in one run of the scope around it, and `#n` counts from 0. "
        f"`jh.sites(jh.tap(f, {name + '#*'!r}))` lists the runs. {_NARROW}",
    )


def no_argument(scope: str, key: str, parameters: Sequence[str] | None) -> Flaw:
    """`parameters` are those of the layer, or None if the scope is no layer."""
    if parameters is None:
        return Flaw(
            "nothing",
            f"{scope!r} is a bare `named_scope`, which has no arguments. Only a layer of a "
            "framework has them. Use `:in`, or `:in0`, `:in1` and so on.",
        )
    if key in parameters:
        cause = f"the argument {key!r} of {scope!r} is None, or is no pytree of arrays"
    else:
        cause = f"{scope!r} has no argument {key!r}, but only {', '.join(parameters) or 'self'}"
    return Flaw("nothing", f"{cause}. {_NARROW}")


def two_meanings(suffix: str) -> Flaw:
    return Flaw(
        "nothing",
        f"{suffix!r} is both a layer's argument and a primitive. Write `:{suffix}=` for the "
        f"argument, and `:{suffix}#0` for the primitive's first run.",
    )


def two_results(scope: str, is_named: bool) -> Flaw:
    """A listing of every scope can still read it."""
    return Flaw(
        "nothing" if is_named else "read",
        f"{scope!r} returns several arrays, and it is unclear which is its output. Name one that "
        "it computes as `:out0`, `:out1` and so on: "
        f"`jh.sites(jh.tap(f, {scope + ':out*'!r}))` lists them.",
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
