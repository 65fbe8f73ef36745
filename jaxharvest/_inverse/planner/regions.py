"""What to do when no single operation can be undone: solve several together, as a *region*.

A solver takes the stuck operations, latest first, and yields a step or the obstacles that it met.
The affine solver is exact and is tried first. The others are passed in the graph's setting.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..execution.blocks import Blocks, Components, counts, unflatten
from ..facts.precision import hidden_cast
from ..graph.graph import Agenda, Op, Var, is_float
from ..graph.masks import NONE, Mask, TangledError, ranked
from ..graph.rule import Obstacle, State, Step, rule_of
from .affine import Region, affine_step

# With up to this many stuck operations, regions that leave one of them out are tried too.
_FEW = 8


def _affine(stuck: list[Op], state: State) -> Iterator[Step | Obstacle]:
    # An operation that also needs a nonlinear value adds unknowns that the others cannot solve.
    others = [[op for op in stuck if op is not out] for out in stuck if 1 < len(stuck) <= _FEW]
    for roots in [stuck, *others]:
        with contextlib.suppress(TangledError):
            for region in regions_of(roots, state):
                found = affine_step(region, state)
                yield found
                if isinstance(found, Obstacle) and not found.lossy:
                    return


Solver = Callable[[list[Op], State], Iterator[Step | Obstacle]]


def solvers_for(stuck: list[Op]) -> list[Solver]:
    if not stuck:
        return []
    setting = stuck[0].setting
    return [_affine, *(() if setting.affine_only else setting.solvers)]


def regions_of(roots: list[Op], state: State) -> Iterator[Region]:
    """The affine regions that end in these operations, from the smallest on."""

    def is_affine(op: Op, unknown: Sequence[Mask]) -> bool:
        return rule_of(op).is_affine(op, unknown) and not hidden_cast(op, state.known)

    last = 0
    for region in growing(roots, state, is_affine):
        if last != (last := int((region.blocks.rows >= 0).sum())):  # Not just refused.
            yield region


def growing(
    roots: list[Op],
    state: State,
    crosses: Callable[[Op, Sequence[Mask]], bool],
    by_case: bool = True,
    splits_blocks: bool = False,
) -> Iterator[Region]:
    """Grows a region backwards through the operations that it `crosses`, and yields it whenever it
    has as many credited elements as unknown ones. Unless `by_case`, a traced predicate is a mere
    coefficient. With `splits_blocks`, it may switch some elements of a block and not others.
    """
    pending = Agenda(-1)
    pending.push(roots)
    unknown: dict[Var, Mask] = {}
    region, components = Region([], {}, {}, {}), Components()
    while op := pending.pop():
        rule = rule_of(op)
        rows = [state.credit(var) if op in roots else NONE for var in op.outs]
        wanted = [row | unknown.get(var, NONE) for row, var in zip(rows, op.outs, strict=True)]
        needs = rule.needs(op, wanted, state.known)
        needs = needs if by_case and op.setting.by_case else [need.possibly for need in needs]
        known = [state.known(var) if by_case else state.known(var).surely for var in op.ins]
        operands = list(map(Mask.__sub__, needs, known))
        if not any(operands) or not crosses(op, operands):
            continue
        region.ops.insert(0, (op, needs, operands))
        components.join(op, operands, wanted)
        region.rows.update((var, row) for var, row in zip(op.outs, rows, strict=True) if row)
        region.inner.update((var, unknown.pop(var)) for var in op.outs if var in unknown)
        for var, mask in zip(op.ins, operands, strict=True):
            if mask:
                unknown[var] = unknown.get(var, NONE) | mask
                pending.push_producer(var)
        if found := _determined(region, unknown, components, splits_blocks):
            yield found


def _determined(
    region: Region, unknown: dict[Var, Mask], components: Components, splits_blocks: bool
) -> Region | None:
    """The part of a region whose components have enough rows for their unknowns."""
    if not all(is_float(var) for var in region.rows):
        return None
    rows, columns = components.labels(region.rows), components.labels(unknown)
    heights, widths = counts(rows, columns)
    solvable = (widths > 0) & (heights >= widths)
    real = [np.full(v.size, is_float(v)) for v in unknown]
    solvable[columns[~np.concatenate(real)]] = False
    if not solvable.any():
        return None
    if not splits_blocks:
        _check_cases(np.concatenate([rows, columns]), [*region.rows.items(), *unknown.items()])
    rows, columns = (np.where(solvable[labels], labels, -1) for labels in (rows, columns))
    return _labelled(region, unknown, rows, columns)


def first_group(region: Region) -> Region:
    """The part of a region whose blocks have the shape of the first."""
    blocks = region.blocks
    chosen = blocks.columns[blocks.groups[0].columns[:, 0]]
    labels = (np.where(np.isin(own, chosen), own, -1) for own in (blocks.rows, blocks.columns))
    return _labelled(region, region.columns, *labels)


def _labelled(
    region: Region, unknown: dict[Var, Mask], rows: np.ndarray, columns: np.ndarray
) -> Region:
    """The part of a region whose rows and columns have labels."""
    (spent, rows), (solved, columns) = _within(region.rows, rows), _within(unknown, columns)
    ops, needed = [], set(spent)
    for entry in reversed(region.ops):
        if not needed.isdisjoint(entry[0].outs):
            needed.update(entry[0].ins)
            ops.append(entry)
    return Region(ops[::-1], spent, dict(region.inner), solved, Blocks(rows, columns))


def _within(parts: dict[Var, Mask], labels: np.ndarray) -> tuple[dict[Var, Mask], np.ndarray]:
    """Keeps the labelled elements, and the labels of the variables that have some."""
    own = dict(zip(parts, unflatten(labels, list(parts)), strict=True))
    kept = {var: parts[var] & Mask.where(own[var] >= 0) for var in parts if (own[var] >= 0).any()}
    return kept, np.concatenate([own[var].ravel() for var in kept])


def _check_cases(labels: np.ndarray, parts: list[tuple[Var, Mask]]) -> None:
    """Raises unless a traced predicate switches all elements of each component together."""
    keys = {mask.key for _, mask in parts} - {None}
    if not keys:
        return

    def signature(var: Var, mask: Mask) -> np.ndarray:
        table = ranked(mask.table, len(var.shape) + 1).astype(np.uint64)
        code = (table << np.arange(table.shape[-1], dtype=np.uint64)).sum(-1)
        pair = np.broadcast_arrays(np.where(mask.at < 0, 0, code).astype(np.int64), mask.at)
        return np.stack([np.broadcast_to(x, var.shape).ravel() for x in pair], -1)

    signatures = np.concatenate([signature(*part) for part in parts])[labels >= 0]
    labels = labels[labels >= 0]
    first = np.zeros((labels.max() + 1, 2), np.int64)
    first[labels] = signatures
    if len(keys) > 1 or (first[labels] != signatures).any():
        raise TangledError
