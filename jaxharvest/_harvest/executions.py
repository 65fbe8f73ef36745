"""How often and under which axes one site has run so far, and whether its mode allows that."""

from collections.abc import Iterable, Sequence

from .. import _jax
from .._interpreter import NEVER, Extent, Length, Use
from .._runtime import Layout, Misfit, Name, Sown, Unlayable, unlike


class Executions:
    """The executions of one site so far.

    Attributes:
        uses: Each distinct sow of the site, with the loops and maps around it.
        final: The extent at the end of the program, if the harvest has looked ahead for it.
        may_be_empty: Whether an index may select nothing.
        copies: Whether it runs outside `jit`, where arrays are shared unless they are copied.
    """

    def __init__(self, sown: Sown) -> None:
        self.sown = sown
        self.extent = NEVER
        self.uses: dict[Use, None] = {}
        self.final: Extent | None = None
        self.length = Length()
        self.may_be_empty = self.copies = False

    @property
    def name(self) -> Name:
        return self.sown.name

    def layout(self, use: Use, complete: bool = False) -> Layout:
        if self.sown.mode != "append":
            return Layout(use.lanes, (), complete)
        extent, complete = self.final or self.extent, complete or self.final is not None
        append = extent.shape
        if len(extent.inner) > 1:
            append = (extent.size, *[None] * (use.depth - 1))
        return Layout(use.lanes, append, complete, None if self.final else self.length)

    def add(self, uses: Sequence[Use]) -> None:
        """Notes the sows of the equation that `extent` ends with, if the site's mode allows it."""
        self.uses.update(dict.fromkeys(uses))
        self._check_mode(uses)
        if any(_jax.is_partial(aval) for use in uses for aval in use.info.avals):
            raise Misfit(
                "its value is typed as unreduced or reduced over a mesh axis, and so has no one "
                "value on each device. Sow it before the `pcast`, or after the `psum`."
            )

    def _check_mode(self, uses: Sequence[Use]) -> None:
        for use in uses:
            if (other := use.info.sown).mode != self.sown.mode:
                raise Misfit(
                    f"it has the mode {self.sown.mode!r}, but {other.mode!r} at {other.source}. "
                    "One name has one mode: change one of them, or use two names."
                )
        if self.sown.mode != "strict" or (self.extent.single and self.extent.rows == 1):
            return
        others = sorted({use.info.sown.source for use in self.uses} - {self.sown.source})
        also = f" (also at {', '.join(others)})" if others else ""
        if self.extent.single:
            raise Misfit(
                "its mode is 'strict', but only some branches of a `cond` sow it. Sow it in every "
                "branch, or use mode='clobber', which gives zeros if it did not run."
            )
        raise Misfit(
            f"its mode is 'strict', but it {'is in a loop' if self.extent.looped else 'runs again'}"
            f"{also}. Use mode='append' to stack the executions, mode='clobber' to keep the last, "
            "or `jh.nest` to give each call a scope."
        )

    def check_same_lanes(self, first: Use, uses: Iterable[Use]) -> None:
        for use in uses:
            one, other = ([(lane.kind, lane.size) for lane in u.lanes] for u in (first, use))
            if one != other:
                raise unlike((f"under the maps {one}", first), (f"under the maps {other}", use))

    def check_same_axes(self, first: Use, uses: Iterable[Use]) -> None:
        self.check_same_lanes(first, uses)
        if self.sown.mode == "append" and len(self.extent.inner) > 1:
            shapes = sorted(Layout((), shape, True).describe() for shape in self.extent.inner)
            sources = sorted({use.info.sown.source for use in self.uses})
            cure = next(filter(None, (use.info.sown.parted for use in self.uses)), "") or (
                "Give them different names, or scopes with `jh.nest`. For tapped sites, use "
                "`jh.tap(f, {name: pattern}, split=True)`."
            )
            raise Unlayable(
                f"its executions and loops cannot be concatenated, since their inner append axes "
                f"differ: {' and '.join(shapes)} (sown at {', '.join(sources)}). {cure}"
            )
