"""Fits the plant of one site to its executions, and to their derivatives and recomputed copies."""

import functools
from collections import OrderedDict
from typing import Any

import jax

from .. import _jax
from .._interpreter import (
    PRINTING,
    Check,
    Frame,
    Staged,
    Tally,
    Use,
    all_of,
    differentiable,
    is_inexact,
    staged_in,
)
from .._program import Program
from .._runtime import TICKET_SIZE, Layout, Misfit, describe, unlike
from .executions import Executions
from .handler import Action, Echoes, Signature, SitePlan
from .indices.address import every
from .indices.at import Edit, Index
from .indices.kinds import addressed_kinds
from .indices.resolve import counts_back
from .planting import plants
from .planting.chains import Steps
from .planting.plants import Fitted, FunctionPlant, OnGrad, Replacement, Target


class Planter:
    """Keeps the plant of one site as it was fitted to each type of execution.

    Attributes:
        replaced: Whether the plant is a value.
        steps: For a `jh.at` edit, its fitted steps.
        fits: Whether its traced indices and integers fit, or None if it has none.
        in_range: The same, but None if its edit writes the NaN of a miss by itself.
    """

    def __init__(self, site: Executions, plant: Any) -> None:
        self._site, self.plant = site, plant
        self.replaced = plants.replaces(plant, site.sown.tree)
        self.steps: dict[Signature, Steps] = {}
        self.fits: Any = None
        self.in_range: Any = None
        self._is_pure_data = plants.holds_no_function(plant, site.sown.tree)
        self._fitted: dict[Signature, tuple[Use, Fitted]] = {}
        self._casts: list[Check] = []  # That traced integers fit the site's dtype.
        self._echoed = False  # Whether echoes may follow, which need functions to be traced.
        self._unsteady = False  # Whether two traces of a function plant have differed.

    def finish(self) -> list[Check]:
        """Checks the plant against the whole site. Returns what its traced parts must satisfy."""
        site, checks = self._site, list(self._casts)
        for signature, (use, fitted) in self._fitted.items():
            layout = site.layout(use, complete=True)
            if isinstance(fitted, Replacement):
                plants.check_value(fitted.arrays, use.info.avals, layout)
            elif steps := self.steps.get(signature):
                plants.check_edit(
                    self.plant, steps, use.info, layout, site.extent, site.may_be_empty
                )
                checks += plants.range_checks(self.plant, steps, str(site.sown), layout)
                if site.length.missed:
                    raise Misfit(counts_back(self.plant))
        return checks

    def prepare_echoes(self, frame: Frame, tally: Tally) -> None:
        """Fits the plant to the site's derivatives and recomputed copies."""
        # With no execution in sight, this is a backward pass whose forward pass was not planted.
        if not (self._site.uses or isinstance(self.plant, OnGrad)):
            return
        actions = OrderedDict()
        for use in tally.uses:
            if use.hidden_in:
                raise Misfit(
                    f"its derivative is used inside `{use.hidden_in}`, which jaxharvest cannot "
                    "enter. Put the `plant` inside the function that is differentiated."
                )
            action = differentiable(self._echo_action(use))
            actions[Signature.of(use.info, use.lanes, None)] = action
        frame.consts[Echoes(self._site.name)] = SitePlan(
            actions, planted=True, replaced=self.replaced
        )

    def _echo_action(self, echo: Use) -> Action:
        if isinstance(self.plant, OnGrad):
            uses = self._site.uses
            if echo.info.flagged and (not uses or any(use.info.sown.frozen for use in uses)):
                raise Misfit(
                    "its forward pass ran before this plant was known, and so did not go through "
                    "the inverse of its view. Call `jax.vjp` inside the `plant`."
                )
            target = Target(echo.info, Layout((), ()), echo.lanes, True, self._demand)
            return Action(plants.fit(self.plant, target))
        # The very functions that ran forwards: traced again, an impure one would differ.
        alike = [pair for pair in self._fitted.values() if pair[0].info.kind == echo.info.kind]
        settings = echo.info.sown.settings
        use, plant = max(
            alike,
            key=lambda pair: (pair[0].info.sown.settings == settings, len(staged_in(pair[1]))),
        )
        if not self._is_pure_data and not staged_in(plant):
            # A sow inside another harvest's function plant gave no sign that it would be echoed.
            target = Target(echo.info, self._site.layout(use), echo.lanes, True, self._demand)
            plant = plants.fit(self.plant, target)
        reads = self.reads(plant, use)
        if reads and echo.info.lost:
            raise Misfit(ran_again("its plant cannot depend on which execution it is"))
        if reads and len({(len(u.lanes), len(self._site.layout(u).append)) for u, _ in alike}) > 1:
            raise Misfit(_repeated("cannot depend on executions that differ in their axes"))
        if self._unsteady:
            raise Misfit(_repeated("must compute the same each time that it is traced"))
        for staged in staged_in(plant):
            if effects := _jax.unrepeatable_effects(staged.program.jaxpr):
                raise Misfit(_repeated(f"cannot have effects ({', '.join(effects)})"))
        return Action(plant, reads=reads)

    def moving_parts(self) -> list[Any]:
        """The plant's traced floats, in which a derivative may be taken."""
        leaves = jax.tree.leaves([fitted for _, fitted in self._fitted.values()])
        return [x for x in leaves if isinstance(x, jax.core.Tracer) and is_inexact(x)]

    def _demand(self, ok: Any, problem: str) -> None:
        self._casts.append(Check(ok, f"{self._site.sown}: {problem}"))

    def fit(self, tally: Tally, direct: bool, start: Any) -> dict[Use, Fitted]:
        fitted: dict[Use, Fitted] = {}
        by_type: dict[Signature, Fitted] = {}

        def addresses(use: Use, index: Index) -> bool:
            return use.info.kind in addressed_kinds(
                index, tally.extent, self._site.layout(use), start
            )

        for use in tally.uses:
            sown = use.info.sown
            if not sown.editable or (sown.frozen and not isinstance(self.plant, OnGrad)):
                raise Misfit(
                    "it was traced before this plant was known, and its result has been used as "
                    "it was. Trace it inside the `plant`, or under `jh.sowing` with JAX arrays, "
                    "not Python or NumPy values, as the value."
                )
            if sown.rounding and not sown.frozen:
                plants.check_digits(self.plant, sown)
            self._echoed |= sown.ticketed
            layout = self._site.layout(use)
            signature = Signature.of(use.info, use.lanes, len(layout.append))
            if signature not in by_type:
                staged = not direct or self._echoed
                target = Target(use.info, layout, use.lanes, staged, self._demand)
                target = target._replace(addresses=functools.partial(addresses, use))
                by_type[signature] = self._fit_one(signature, use, target, start)
            fitted[use] = by_type[signature]
        self._check_alike(fitted)
        return fitted

    def _fit_one(self, signature: Signature, use: Use, target: Target, start: Any) -> Fitted:
        """Arrays are cast once for each type. Functions are traced again for each equation."""
        _, known = self._fitted.get(signature, (None, None))
        steps = self.steps.get(signature)
        numbers = steps.within(start, self._site.extent.rows) if steps else None
        if steps and numbers is not None and self._is_pure_data:
            return steps.chain([steps.steps[n] for n in numbers])
        if steps and numbers is not None and not self._echoed:
            return steps.chain([plants.fit_step(self.plant.steps[n], target) for n in numbers])
        if known is not None and self._is_pure_data:
            if isinstance(known, Replacement):  # It must have the rows that are about to be read.
                plants.check_value(known.arrays, use.info.avals, target.layout)
            return known
        if isinstance(self.plant, Edit):
            steps = self.steps[signature] = plants.fit_edit(self.plant, target)
        other: Any = None if steps else plants.fit(self.plant, target)
        if known is None:
            self._spoil_site(steps, target.layout)
        new = steps.whole if steps else other
        self._fitted[signature] = use, new
        if use.info.sown.differentiated and not isinstance(self.plant, OnGrad):
            for function in staged_in(new):
                _check_prints(function)
        if self._echoed:
            pairs = zip(staged_in(known), staged_in(new), strict=False)
            self._unsteady |= not all(a.computes_as(b) for a, b in pairs)
        return new

    def _spoil_site(self, steps: Steps | None, layout: Layout) -> None:
        """Puts NaN at the site if an index misses, so that it reaches state as well as results."""
        ranges = plants.range_checks(self.plant, steps, "", layout) if steps else []
        if not (checks := [*self._casts, *ranges]):
            return
        ok = all_of(checks)
        self.fits = every([ok, self.fits is None or self.fits])
        if not steps or self.plant.steps[0].drops or not steps.spoils_own_part(ok):
            self.in_range = every([ok, self.in_range is None or self.in_range])

    def _check_alike(self, fitted: dict[Use, Fitted]) -> None:
        """A plant that addresses executions needs them laid out as one array."""
        pairs = [next(iter(self._fitted.values())), *fitted.items()]
        first, plant = pairs[0]
        addressed = any(self.reads(p, use) for use, p in pairs)
        if isinstance(plant, FunctionPlant):
            if addressed and self._site.extent.spread:
                self._site.check_same_lanes(first, fitted)
            return
        from_the_right = not isinstance(self.plant, Edit) or all(
            step.index.items[:1] == (...,) for step in self.plant.steps
        )
        if addressed or not from_the_right:
            self._site.check_same_axes(first, fitted)
        if addressed and self.replaced:
            for use in fitted:
                if use.info.kind != first.info.kind:
                    raise unlike(*((describe(*u.info.types), u) for u in (first, use)))

    def reads(self, plant: Fitted, use: Use) -> tuple[bool, ...]:
        """For each leading axis, whether the plant depends on it. Empty if it depends on none."""
        reads = tuple(map(plant.reads, range(len(use.lanes) + len(self._site.layout(use).append))))
        if len(reads) > TICKET_SIZE:
            raise Misfit(
                f"it has {len(reads)} leading axes, and a plant can address {TICKET_SIZE}."
            )
        return reads if any(reads) else ()


def _check_prints(function: Staged) -> None:
    """A plant's derivative prints nothing, so a print that only its rules hold would be lost."""

    def prints(jaxpr: Any) -> set[str]:
        eqns = (eqn for _, _, eqn in Program(jaxpr).equations())
        return {_jax.describe_print(eqn) for eqn in eqns if eqn.primitive.name in PRINTING}

    if not function.has_rules:
        return
    jaxpr, count = _jax.close(function.program.jaxpr), len(function.consts)
    moving = [i >= count and is_inexact(aval) for i, aval in enumerate(jaxpr.in_avals)]
    try:
        derivative, _ = _jax.jvp_jaxpr(jaxpr, moving, False)
    except Exception:  # If that is needed, the echo will say so.
        return
    for what in sorted(prints(derivative) - prints(jaxpr))[:1]:
        raise Misfit(
            f"its plant has {what} in a JVP or forward rule, which a derivative inside the `plant` "
            "runs several times or never. Print in the function itself or in a backward rule, or "
            "differentiate outside the `plant`."
        )


def ran_again(consequence: str) -> str:
    return (
        "it is in code that runs a second time for a derivative inside the harvest (a function "
        f"plant, or a `while_loop` under reverse mode or `linearize`), so {consequence}. "
        "Differentiate outside the harvest."
    )


def _repeated(demand: str) -> str:
    return (
        f"its plant runs again for a derivative inside the harvest, so it {demand}. "
        "Differentiate outside the harvest."
    )
