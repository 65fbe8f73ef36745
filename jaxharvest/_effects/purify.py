"""`pure` and `unzip`: from a function with variables to one that takes and returns them."""

from collections.abc import Callable
from typing import Any

from .. import _jax
from .._base import (
    NEEDS_VALUES,
    UsageError,
    check_not_lazy,
    is_jax_array,
    partition,
    transformation,
    with_leading,
)
from .._frameworks import Loan, watched
from .._interpreter import as_jax_array, silenced
from .._runtime import Gate, gate
from . import mirror
from .run import PureRun

Variables = dict[str, Any]


@transformation("state.pure(f)(variables, keys, x)")
def pure(
    f: Callable[..., Any], /, *, create: bool = True, modify: bool = True
) -> Callable[..., tuple[Any, Variables]]:
    """Turns `f` into a function of `(variables, keys, *args, **kwargs)` with no hidden state.

    It returns `(out, variables)`. `variables` is a flat dict keyed by path, and all of it comes
    back. `keys` is a key, a seed, `{stream: key}`, or None if `f` draws none.

    >>> def total(x):
    ...     state.assign("sum", state.variable("sum", lambda: 0.0) + x)
    >>> step = jax.jit(state.pure(total))
    >>> step(step({}, 0, 2.0)[1], 0, 3.0)
    (None, {'sum': Array(5., dtype=float32)})

    Args:
        f: Any function.
        create: Whether `f` may make variables.
        modify: Whether it may assign to them.
    """
    for name, flag in (("create", create), ("modify", modify)):
        if flag not in (True, False):
            raise UsageError(f"`{name}` must be True or False, but got {flag!r:.60}.")

    def wrapper(*args: Any, **kwargs: Any) -> tuple[Any, Variables]:
        if len(args) < 2:
            raise UsageError(
                "The variables and the keys must be the first two positional arguments: "
                "`pure(f)({}, seed, *args)`. Keywords go to `f`."
            )
        mirror.install()
        run = PureRun(args[0], args[1], create, modify)
        out = run.call(lambda: f(*args[2:], **kwargs), (args, kwargs))
        check_not_lazy(out, (args, kwargs), "`pure`")
        return out, run.variables()

    return with_leading(f, watched(wrapper), "variables", "keys")


@transformation("state.unzip(f)[0](keys, x)")
def unzip(
    f: Callable[..., Any], /
) -> tuple[Callable[..., Variables], Callable[..., tuple[Any, Variables]]]:
    """Returns `init(keys, *args, **kwargs)`, which gives the variables, and `apply`.

    `init` gives each variable as it was made, before any assignment, and computes only what that
    takes. `apply` is `pure(f, create=False)`.

    >>> def dense(x):
    ...     return x @ state.variable("w", lambda: jnp.ones((x.shape[-1], 2)))
    >>> init, apply = state.unzip(dense)
    >>> apply(init(0, jnp.ones(3)), 0, jnp.ones(3))[0]
    Array([3., 3.], dtype=float32)
    """

    def init(*args: Any, **kwargs: Any) -> Variables:
        if not args:
            raise UsageError("The keys must be the first positional argument: `init(seed, *args)`.")
        mirror.install()
        loan, rebuilds = Loan(f, args, kwargs), []

        def initial() -> list[Any]:
            run = PureRun({}, args[0], create=True, modify=True)
            with gate(Gate()):  # A site would keep the work that leads to it.
                out = loan.call(
                    lambda: run.call(lambda: f(*args[1:], **kwargs), (args[1:], kwargs))
                )
            check_not_lazy(out, (args, kwargs), "`init`")
            arrays, rebuild = partition(run.variables(initial=True), is_jax_array)
            rebuilds.append(rebuild)
            return arrays

        try:
            jaxpr = silenced(_jax.trace(initial, []))
        except NEEDS_VALUES:  # Python looks at values, so all of it has to run.
            arrays = initial()
        else:
            arrays = _jax.evaluate(_jax.prune(jaxpr))
        return rebuilds[-1](map(as_jax_array, arrays))

    return with_leading(f, init, "keys"), pure(f, create=False)
