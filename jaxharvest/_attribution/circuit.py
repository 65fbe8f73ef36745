"""The two runs that define an edge's effect, as plants on one call of the metric."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from .._base import UsageError
from .._harvest import at, harvest, plant, sow
from .._runtime import blame
from .._sweep import Experiment, MetricCall
from .slices import Part, Slices

Leaves = list[Any]  # The arrays of one site, laid out as it is reaped.
_BEFORE_HOLDING = "jaxharvest.edge_effects"


class Circuit:
    """The senders and receivers of a call, checked against their sites.

    Attributes:
        replacements: For each sender, the sweep that would give it its value.
    """

    def __init__(
        self,
        call: MetricCall,
        senders: Mapping[str, Part],
        receivers: Mapping[str, Part],
        values: Mapping[str, Any],
    ) -> None:
        self.call, self.tag = call, call.options.tag
        find = functools.cache(call.find)
        self.senders, self.receivers = _sliced(find, senders), _sliced(find, receivers)
        self.replacements = []
        for one in self.senders:
            with blame(one.site.execution.sown):
                self.replacements.append(Experiment(call, one.site, (), values.get(one.key, 0.0)))

    def metric(self) -> Any:
        """The metric's result, from the state in which the call found the model."""
        out, _ = self.call.loan.call(self.call.f)
        if not jax.extend.core.valid_jaxtype(out) or jnp.ndim(out) or jnp.iscomplexobj(out):
            got = jax.tree.map(lambda x: getattr(x, "shape", x), out)
            raise UsageError(
                f"The metric of `edge_effects` must return one real number, but its result has the "
                f"shape {got!r:.80}. Take its sum or its mean."
            )
        return jnp.asarray(out, jnp.result_type(out, float, jnp.float32))

    def unpatched(self) -> tuple[Any, list[Leaves], list[Leaves]]:
        """The metric, and the values of the senders and of the receivers."""
        wanted = paths([*self.senders, *self.receivers])
        out, reaps = harvest(self.metric, tag=self.tag, allowlist=wanted)({})
        return out, leaves_of(reaps, self.senders), leaves_of(reaps, self.receivers)

    def received(self, held: list[Leaves]) -> list[Leaves]:
        """What the receivers get when the senders are held at these values. This is run 1."""
        plants = {s.name.path: s.unflatten(x) for s, x in zip(self.senders, held, strict=True)}
        both = [one for one in self.receivers if one.name.path in plants]
        f: Any = self.metric
        if both:  # A site that is replaced is not reaped, so an edit sows what it had been.
            f = functools.partial(plant(f, tag=self.tag), dict(map(_resowing, both)))
        f = functools.partial(
            harvest(f, tag=self.tag, allowlist=[*plants, *paths(self.receivers)]), plants
        )
        (_, reaps), before = harvest(f, tag=_BEFORE_HOLDING, missing="ignore")({})
        return [
            jax.tree.leaves(before[one.name.path]) if one in both else leaves_of(reaps, [one])[0]
            for one in self.receivers
        ]

    def with_slice(self, receiver: Slices, i: Any, record: Leaves) -> Any:
        """The metric with one slice of a receiver replaced by that of `record`. This is run 2."""
        call = self.call._replace(f=self.metric)
        patch = Experiment(call, receiver.site, (), receiver.unflatten(record))
        return patch.run(list(map(jnp.asarray, receiver.masks(i))))

    def moved(self, sender: Slices, clean: Leaves, point: Leaves) -> "Circuit":
        """The same, with other values at a sender, through which the metric's gradient passes."""
        path, other, alone = sender.name.path, copy.copy(self), copy.copy(self)
        alone.senders = alone.receivers = [sender]
        zeroed = functools.partial(plant(self.call.f, tag=self.tag), {path: _zeros_with_slope})
        # A derivative of the effects must see only that of `point`, so this cancels the slope.
        replaced = alone.received([point])[0] if sender.site.repeats else clean
        point = list(map(jnp.subtract, point, _zeros_with_slope(replaced)))
        edit = at[...].add(sender.unflatten(point))
        other.call = self.call._replace(
            f=functools.partial(plant(zeroed, tag=self.tag), {path: edit})
        )
        return other


def _zeros_with_slope(value: Any) -> Any:
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x - lax.stop_gradient(x), 0), value)


def paths(sites: Iterable[Slices]) -> list[str]:
    return [one.name.path for one in sites]


def leaves_of(reaps: Mapping[str, Any], sites: Iterable[Slices]) -> list[Leaves]:
    routes = ((*one.name.scope, one.name.name) for one in sites)
    return [
        jax.tree.leaves(functools.reduce(lambda d, key: d[key], route, reaps)) for route in routes
    ]


def _resowing(one: Slices) -> tuple[str, Callable[[Any], Any]]:
    mode: Any = one.site.execution.sown.mode
    return one.name.path, functools.partial(sow, name=one.name.path, tag=_BEFORE_HOLDING, mode=mode)


def _sliced(find: Callable[[str], Any], parts: Mapping[str, Part]) -> list[Slices]:
    found: dict[str, Slices] = {}
    for key, part in parts.items():
        sown = (site := find(key)[0]).execution.sown
        if other := found.get(sown.name.path):
            raise UsageError(f"{other.key!r} and {key!r} are both {sown.name.path!r}. Drop one.")
        with blame(sown):
            found[sown.name.path] = Slices.of(key, site, part)
    return list(found.values())
