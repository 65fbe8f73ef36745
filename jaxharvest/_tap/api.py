"""`tap`: traces a call, finds the values that its scopes name, sows them, and runs the result."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, ParamSpec, TypeVar

import jax

from .. import _jax
from .._base import caller, like, transformation
from .._frameworks import folders, refuse_torch, watched
from .._host import active_follower, note_p
from .._program import with_equations
from .._runtime import (
    DEFAULT_TAG,
    Flaw,
    GateLevel,
    Name,
    Sown,
    checked_tag,
    freezes,
    gate,
    install_hooks,
    sow_effect,
    sow_p,
)
from .digits import with_digits
from .naming import TapRequest
from .patterns import why_incomplete, why_unmatched
from .sows import with_sows
from .surroundings import Surroundings
from .tracing import TracedCall, why_unfollowed
from .views import View, ViewTag, viewing

P = ParamSpec("P")
T = TypeVar("T")
Patterns = str | Iterable[str]


@transformation("jh.tap(f, scopes)(x)")
def tap(
    f: Callable[P, T],
    /,
    scopes: Patterns | Mapping[str, Patterns | View] = "**",
    *,
    tag: Hashable = DEFAULT_TAG,
    split: bool = False,
) -> Callable[P, T]:
    """Returns `f` with sites at its `jax.named_scope`s, which most frameworks give their layers.

    >>> def f(x):
    ...     for name in ("first", "second"):
    ...         with jax.named_scope(name):
    ...             x = 2 * x
    ...     return x
    >>> jh.reap(jh.tap(f))(jnp.array(1))
    {'first': Array(2, dtype=int32), 'second': Array(4, dtype=int32)}
    >>> jh.reap(jh.tap(f, {"inputs": "*:in0"}))(jnp.array(1))
    {'inputs': Array([1, 2], dtype=int32)}

    The site `a/b` is the last value to leave that scope. `a/b:in` is a layer's first array,
    `a/b:in0` and `a/b:out0` number all that enter and leave it, `a/b:dot_general` is the result of
    that primitive, and `a/b:while0` and `a/b:scan0` are loops' carries. `a/b:arg1` and `a/b:mask`
    are a layer's arguments, and `a/b:add#1` or `a/b#1` is the second run. `jh.sites` lists them.

    Args:
        f: A function or a model that can be traced. For NNX and Equinox, see `jh.add_scopes`.
        scopes: A pattern or several, or `{name: pattern}` to append all matches under one name.
            Only a pattern with a colon matches names with a suffix. In a dict, a `jh.view` may
            stand for a pattern.
        tag: The tag of the sites. Outside a harvest of it, `f` is simply called.
        split: With `{name: pattern}`, makes each run of matches that are alike in shape and in
            their loops a site of its own: `name/0`, `name/1` and so on.

    Returns:
        A function with the same arguments and results as `f`.

    Raises:
        HarvestError: In a harvest, if a pattern matches nothing, if `f` needs the value of an
            array as under `jit`, or if a site is asked for whose value `tap` cannot be sure of.
    """
    refuse_torch(f)
    checked_tag(tag)
    request = TapRequest(scopes, split)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _call(f, request, tag, args, kwargs)

    return like(f, watched(wrapper))


# At the top level, since cloudpickle would copy a closure, and with it the global `gate`.
def _call(f: Callable[..., Any], request: TapRequest, tag: Hashable, args: Any, kwargs: Any) -> Any:
    level = gate.value.level(tag)
    if not level:
        return f(*args, **kwargs)
    install_hooks()
    editable = level >= GateLevel.EDIT
    traced = TracedCall(f, args, kwargs, editable, request.patterns)
    search = request.patterns.search().run(
        traced.jaxpr, Surroundings(traced.ages, lacks_data=traced.lacks_data)
    )
    template = Sown(Name((), ""), tag, "clobber", jax.tree.structure(None), caller())

    def is_planted(name: str) -> bool:
        return editable and not freezes(tag, name)

    sites = request.sites(traced.jaxpr, search.found, is_planted)
    if level == GateLevel.EDIT and traced.follower.has_left_any:  # Asking may cost a trace.
        traced.follower.is_planted = any(is_planted(site.name) for site in sites)

    # A pattern that matches nothing becomes a flawed site, since only the harvest knows whether
    # to ignore what is missing.
    if not (request.is_default and sow_effect in traced.jaxpr.effects):
        for pattern in request.unmatched(search.found, sites)[:1]:
            flaw = Flaw(
                "unmatched", why_unmatched(pattern, search.names, why_unfollowed((args, kwargs)))
            )
            sow_p.bind(sown=template.but(name=Name((), f"({pattern})"), flaw=flaw))
        if why := why_incomplete(request.patterns.all, search.names, (f, args, kwargs)):
            sow_p.bind(sown=template.but(name=Name((), "(scopes)"), flaw=Flaw("unmatched", why)))

    template = template.but(editable=editable, saved=level == GateLevel.PROBE)
    sows: list[list[Sown]] = [[] for _ in search.found]
    libraries = folders()
    for i, name, mode in sites:
        source = _jax.user_line(search.found[i].eqn, libraries) or template.source
        sown = template.but(name=Name((), name), mode=mode, source=source)
        if view := request.view_name(name):
            # Its inverse is planned only if a harvest may edit it.
            may_be_planted = is_planted(name) or gate.value.is_ahead(tag)
            may_edit = editable and (may_be_planted or level == GateLevel.PROBE)
            sown = sown.but(tag=ViewTag(view, tag, may_be_planted), editable=may_edit)
        sows[i].append(sown)
    jaxpr = with_sows(traced.jaxpr, request.patterns, search, sows)
    if traced.follower.has_wide_steps:
        outer = active_follower() if _jax.keeping_scopes.value else None
        jaxpr = with_digits(jaxpr, is_outermost=outer is None)
        if outer is not None:
            outer.has_wide_steps = True
    if not _jax.keeping_scopes.value:  # Only a further `tap` around this one reads notes.
        jaxpr = with_equations(
            jaxpr, [e for e in jaxpr.eqns if e.primitive is not note_p], jaxpr.jaxpr.outvars
        )
    if request.views:
        return viewing(request.views, lambda: traced.run(jaxpr))
    return traced.run(jaxpr)
