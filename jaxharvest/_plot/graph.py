"""Reads the result of `edge_effects` as a graph: its nodes, their depths and its strongest edges.

A node is one slice of a site. Nothing here knows a model. Depth comes from which edges are not
zero, since an edge along which no path leads is exactly zero.
"""

import bisect
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._base import UsageError, closest
from .inputs import Floats, checked_numbers

Shape = tuple[int, ...]
Pair = tuple[str, str]
Ints = NDArray[np.intp]
_SENDER, _RECEIVER = 0, 1
Split = dict[tuple[str, int], Shape]  # The shape of each site as a sender or as a receiver.


class Node(NamedTuple):
    depth: int
    site: str
    position: Shape
    shape: Shape

    @property
    def label(self) -> str:
        return f"{self.site}{list(self.position) or ''}"


class Edge(NamedTuple):
    sender: Node
    receiver: Node
    effect: float


class Drawing(NamedTuple):
    edges: list[Edge]  # Strongest first.
    notes: list[str]  # What the picture must say, since its edges do not show it.


def strongest(edges: Any, top: int, ranks: Any) -> Drawing:
    """The `top` edges by absolute effect, between nodes whose depths come from all edges."""
    arrays = _checked_edges(edges)
    shapes = {pair: x.shape for pair, x in arrays.items()}
    split, assumed = _split(shapes, _checked_ranks(ranks, edges))

    # Slices are numbered through all sites. A site that is cut alike on both sides counts once.
    sites = list(dict.fromkeys((name, shape) for (name, _), shape in split.items()))
    starts = [0, *itertools.accumulate(math.prod(shape) for _, shape in sites)]
    start = dict(zip(sites, starts, strict=False))
    found = []
    for (sender, receiver), x in arrays.items():
        ends = (sender, split[sender, _SENDER]), (receiver, split[receiver, _RECEIVER])
        matrix = x.reshape([math.prod(shape) for _, shape in ends])
        rows, columns = np.nonzero(np.abs(matrix) > 0)  # NaN says nothing of a path.
        found.append((start[ends[0]] + rows, start[ends[1]] + columns, matrix[rows, columns]))
    sources, targets, effects = (np.concatenate(part) for part in zip(*found, strict=True))
    depths = _depths(sources, targets, starts[-1])

    def node(number: int) -> Node:
        which = bisect.bisect_right(starts, number) - 1
        name, shape = sites[which]
        position = tuple(map(int, np.unravel_index(number - starts[which], shape)))
        return Node(int(depths[number]), name, position, shape)

    notes = []
    if nans := sum(int(np.isnan(x).sum()) for x in arrays.values()):
        notes.append(
            f"Not drawn: {nans:,} {'edge that is' if nans == 1 else 'edges that are'} NaN."
        )
    if not effects.size:
        notes.append(f"Every {'other ' * bool(nans)}edge is zero.")
    elif assumed:
        taken = {name: len(split[name, _SENDER]) for name in assumed}
        notes.append(f"The shapes do not tell which axes are a sender's. Assumed ranks={taken}.")
    chosen = np.argsort(-np.abs(effects), kind="stable")[:top]
    return Drawing([Edge(node(sources[i]), node(targets[i]), effects[i]) for i in chosen], notes)


def _checked_edges(edges: Any) -> dict[Pair, Floats]:
    wanted = "`edges` must be a dict `{(sender, receiver): effects}`, as `jh.edge_effects` gives"
    if not isinstance(edges, Mapping):
        hint = " Call that function on the metric's arguments." * callable(edges)
        raise UsageError(f"{wanted}, but got {edges!r:.60}.{hint}")
    for key in edges:
        if not (isinstance(key, tuple) and [isinstance(x, str) for x in key] == [True, True]):
            raise UsageError(f"{wanted}, but has the key {key!r:.60}.")
    arrays = {key: checked_numbers(x, f"edges[{key!r}]") for key, x in edges.items()}
    if not any(x.size for x in arrays.values()):
        raise UsageError(f"{wanted}, but is empty.")
    return arrays


def _checked_ranks(ranks: Any, edges: Any) -> dict[str, int]:
    ranks = {} if ranks is None else ranks
    if not isinstance(ranks, Mapping) or not all(
        isinstance(rank, int | np.integer) for rank in ranks.values()
    ):
        raise UsageError(f"`ranks` maps senders to their numbers of axes, but got {ranks!r:.60}.")
    # Senders that have no entry are let be, so that the ranks of a whole result serve for a part.
    senders = {sender for sender, _ in edges}
    if (unknown := [name for name in ranks if name not in senders]) and senders - set(ranks):
        like = closest(str(unknown[0]), senders - set(ranks))[0]
        raise UsageError(f"`ranks` has {unknown[0]!r}, which is no sender, and lacks {like!r}.")
    for pair, ndim in getattr(edges, "ndims", {}).items():
        if pair in edges and pair[0] not in ranks and np.ndim(edges[pair]) != ndim:
            raise UsageError(
                f"edges[{pair!r}] had {ndim} axes, and now has the shape {np.shape(edges[pair])}. "
                "Index or average the axis of a `vmap` with `jax.tree.map`, or give `ranks=` the "
                "number of axes that each sender now has."
            )
    return {**(getattr(edges, "ranks", None) or {}), **ranks}


def _split(shapes: dict[Pair, Shape], ranks: dict[str, int]) -> tuple[Split, list[str]]:
    """The shape of each sender and receiver, and the senders whose shapes had to be assumed.

    One sender's rank settles those of all entries that are linked to it by a shared sender or
    receiver. Of the splits that fit, we prefer those that give a site one shape on both sides, and
    then the one in which senders have the most axes.
    """
    groups: list[list[Split]] = []
    for pair, shape in shapes.items():
        if not any((pair[0], _SENDER) in group[0] for group in groups):
            tried = (_spread(shapes, pair[0], shape[:n]) for n in range(len(shape), -1, -1))
            groups.append([split for split in tried if split and _has_ranks(split, ranks)])
            if not groups[-1]:
                listed = ", ".join(f"{key}: {shape}" for key, shape in shapes.items())
                raise UsageError(
                    "Each entry of `edges` must have its sender's axes and then its receiver's, "
                    f"but no such split fits {listed:.300}{f' with ranks {ranks}' * bool(ranks)}. "
                    "Index or pool a site's axes in all its entries alike, and give `ranks=` the "
                    "number of axes that each sender then has."
                )

    while True:  # Narrowing one group may narrow another that names the same sites.
        possible: dict[tuple[str, int], set[Shape]] = {}
        for end, shape in (item for group in groups for split in group for item in split.items()):
            possible.setdefault(end, set()).add(shape)
        narrowed = [[x for x in group if _is_alike(x, possible)] or group for group in groups]
        if narrowed == groups:
            break
        groups = narrowed
    split = {end: shape for group in groups for end, shape in group[0].items()}
    return split, [
        name for name, side in split if side == _SENDER and len(possible[name, side]) > 1
    ]


def _spread(shapes: dict[Pair, Shape], first: str, shape: Shape) -> Split | None:
    """The shapes that follow from this one of the sender `first`, or None if they conflict."""
    split, size = {(first, _SENDER): shape}, 0
    while size < len(split):
        size = len(split)
        for (sender, receiver), whole in shapes.items():
            if (sender, _SENDER) in split:
                rank = len(split[sender, _SENDER])
            elif (receiver, _RECEIVER) in split:
                rank = len(whole) - len(split[receiver, _RECEIVER])
            else:
                continue
            before = split.setdefault((sender, _SENDER), whole[:rank])
            if before + split.setdefault((receiver, _RECEIVER), whole[rank:]) != whole:
                return None
    return split


def _has_ranks(split: Split, ranks: dict[str, int]) -> bool:
    senders = {name: len(shape) for (name, side), shape in split.items() if side == _SENDER}
    return all(ranks.get(name, rank) == rank for name, rank in senders.items())


def _is_alike(split: Split, possible: dict[tuple[str, int], set[Shape]]) -> bool:
    """Whether each site can have the same shape on its other side."""
    return all(
        shape == split.get((name, 1 - side), shape)
        and shape in possible.get((name, 1 - side), [shape])
        for (name, side), shape in split.items()
    )


def _depths(sources: Ints, targets: Ints, count: int) -> Ints:
    """A depth for each node, which grows along every edge that closes no cycle.

    Receivers are ordered by the longest path to them, and then by how many senders reach them,
    which in a residual network grows with each layer. A node that only sends comes just before the
    first receiver that it reaches.
    """
    sources, targets = sources[sources != targets], targets[sources != targets]
    longest, reached = _longest_paths(sources, targets, count), np.bincount(targets, None, count)

    def ranked(tiebreak: Ints) -> tuple[Ints, Ints]:
        """Each node's place among receivers, and the first place that it sends to."""
        places = np.unique(longest * (count + 1) + tiebreak, return_inverse=True)[1]
        first = np.full(count, places.max() + 1)
        np.minimum.at(first, sources, places[targets])
        return places, first

    # An effect may also be zero by chance or by rounding, which would part the receivers of one
    # layer. The latest sender that reaches them varies less than the number of senders does.
    latest = np.zeros(count, np.intp)
    np.maximum.at(latest, targets, ranked(reached)[1][sources])
    places, first = ranked(latest)
    return np.where(reached > 0, 2 * places, 2 * first - 1)


def _longest_paths(sources: Ints, targets: Ints, count: int) -> Ints:
    """Kahn's algorithm. In a cycle it goes on from the node that most sends and least receives."""
    sent, waiting = np.bincount(sources, None, count), np.bincount(targets, None, count)
    following = np.split(targets[np.argsort(sources, kind="stable")], np.cumsum(sent)[:-1])
    longest, is_open = np.zeros(count, np.intp), sent > 0
    ready = list(np.flatnonzero(is_open & (waiting == 0)))
    is_done = np.zeros(count, bool)
    for _ in range(is_open.sum()):
        node = ready.pop() if ready else np.where(is_open, sent - waiting, -np.inf).argmax()
        is_open[node], is_done[node] = False, True
        later = following[node][~is_done[following[node]]]
        longest[later] = np.maximum(longest[later], longest[node] + 1)
        waiting[later] -= 1
        ready += list(later[is_open[later] & (waiting[later] == 0)])
    return longest
