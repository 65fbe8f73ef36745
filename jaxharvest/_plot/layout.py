"""Lays a graph out in layers, by Sugiyama's method. Lengths are in points.

Each depth is a layer. An edge gets a narrow slot of its own in each layer that it passes, so it
never crosses a node. Slots are ordered to reduce crossings, and then moved towards their
neighbours. Coordinates are `(across, along)`, where depth runs along.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .graph import Edge, Node

Point = tuple[float, float]
Slot = Node | tuple[int, int]  # A node, or an edge's number and a layer that it passes.
Link = tuple[Slot, Slot, float]  # Slots in successive layers, and how hard they pull together.
_SPACE = 6.0  # Between two slots of a layer.
_STUB = 8.0  # The straight end of an edge, which holds its arrowhead.


class Placement(NamedTuple):
    boxes: dict[Node, tuple[Point, Point]]  # Each node's centre and size.
    curves: list[list[Point]]  # For each edge, a start and then three points a cubic Bézier curve.
    size: Point


def arrange(
    edges: Sequence[Edge], widths: Sequence[float], sizes: dict[Node, Point], gap: float
) -> Placement:
    """Places nodes of at least these sizes, and edges of these widths. `gap` suits one arrow."""
    depths = sorted({node.depth for node in sizes})
    level: dict[Slot, int] = {node: depths.index(node.depth) for node in sorted(sizes)}
    breadth: dict[Slot, float] = {node: size[0] for node, size in sizes.items()}
    chains: list[list[Slot]] = []
    for i, edge in enumerate(edges):
        low, high = sorted(edge[:2], key=level.__getitem__)  # type: ignore[arg-type]
        passed = [(i, n) for n in range(level[low] + 1, level[high])]
        level.update({slot: slot[1] for slot in passed})
        breadth.update(dict.fromkeys(passed, widths[i] - 1))
        chains.append([low, *passed, high])

    # The edges that meet one side of a node lie side by side, each with room for an arrowhead.
    ports: dict[tuple[Slot, int], list[tuple[int, int]]] = defaultdict(list)
    for i, chain in enumerate(chains):
        ports[chain[0], 1].append((i, 0))
        ports[chain[-1], 1 if level[chain[0]] == level[chain[-1]] else -1].append((i, -1))
    rooms = [1.8 * width + 4 for width in widths]
    for (slot, _), ends in ports.items():
        breadth[slot] = max(breadth[slot], sum(rooms[i] for i, _ in ends) + 4)

    links = _twins(list(sizes)) + [
        (
            a,
            b,
            1.0 if isinstance(a, Node) or isinstance(b, Node) else 4.0,
        )  # Long edges run straight.
        for chain in chains
        for a, b in itertools.pairwise(chain)
        if level[a] != level[b]
    ]
    layers = [[slot for slot in level if level[slot] == n] for n in range(len(depths))]
    across = _placed(_ordered(layers, links), links, breadth)

    thickness = [max(size[1] for x, size in sizes.items() if x.depth == d) for d in depths]
    gaps = [_SPACE] * (len(depths) - 1) + [0.0]
    for chain in chains:
        for a, b in itertools.pairwise(chain):
            # An edge needs room for its ends, and more to be followed if it goes far across.
            least = gap if isinstance(b, Node) else gap / 2 if isinstance(a, Node) else 0
            far = abs(across[a] - across[b])
            slanted = min(1.6 * far, 0.7 * gap + 0.25 * far, 3 * gap)
            gaps[level[a]] = max(gaps[level[a]], least, slanted)
    starts = [0.0, *itertools.accumulate(map(sum, zip(thickness, gaps, strict=True)))]

    lanes = [[across[slot] for slot in chain] for chain in chains]
    for (slot, _), ends in ports.items():
        ends.sort(key=lambda end: across[chains[end[0]][-2 if end[1] else 1]])
        offset = across[slot] - sum(rooms[i] for i, _ in ends) / 2
        for i, end in ends:
            lanes[i][end], offset = offset + rooms[i] / 2, offset + rooms[i]

    curves = []
    for edge, chain, lane in zip(edges, chains, lanes, strict=True):
        bands = [(starts[level[x]], starts[level[x]] + thickness[level[x]]) for x in chain]
        curves.append(_curve(lane, bands, gap, is_backward=chain[0] != edge.sender))
    boxes = {
        x: ((across[x], starts[n] + thickness[n] / 2), (breadth[x], thickness[n]))
        for x in sorted(sizes)
        for n in [level[x]]
    }
    return Placement(boxes, curves, (max(across[x] + breadth[x] / 2 for x in level), starts[-1]))


def _twins(nodes: list[Node]) -> list[Link]:
    """Pulls a receiver in line with the next sender at the same index, as within one head."""
    return [
        (a, b, 20.0)
        for a, b in itertools.product(nodes, nodes)
        if a.shape and a.depth % 2 == 0 and (a.depth + 1, *a[2:]) == (b.depth, *b[2:])
    ]


def _curve(
    lane: list[float], bands: list[tuple[float, float]], gap: float, is_backward: bool
) -> list[Point]:
    """Runs through each layer at its place in `lane`, and bends between layers."""
    if bands[0] == bands[-1]:  # Within one layer, it leaves and returns on the far side.
        (a, b), side = lane, bands[0][1]
        arch = [(a, side + 0.8 * gap), (b, side + 0.8 * gap), (b, side + _STUB)]
        return [(a, side), *arch, (b, side + _STUB), (b, side + _STUB), (b, side)]
    if is_backward:
        lane, bands = lane[::-1], [(far, near) for near, far in bands[::-1]]
    tip = bands[-1][0]
    bands = [*bands[:-1], (tip + (_STUB if is_backward else -_STUB), tip)]
    centres = [bands[0][1], *(sum(band) / 2 for band in bands[1:-1]), bands[-1][0]]
    secants = np.diff(lane) / np.diff(centres)
    points, slope = [(lane[0], bands[0][1])], 0.0
    for i, (near, far) in enumerate(bands[1:], 1):
        # It slants as both its neighbouring stretches do, within the space around its slot.
        around = [secants[i - 1], secants[i] if i < len(secants) else 0, 0]
        most = 1.5 * _SPACE / abs(far - near)
        before, slope = slope, float(np.clip(np.median(around), -most, most))
        (x, y), shift = points[-1], slope * (far - near) / 2
        reach, entry = 0.42 * (near - y), (lane[i] - shift, near)
        points += [(x + before * reach, y + reach), (entry[0] - slope * reach, near - reach)]
        points += [entry, entry, entry, (lane[i] + shift, far)]
    return points


def _ordered(layers: list[list[Slot]], links: list[Link]) -> list[list[Slot]]:
    """Sorts layers by the mean place of their neighbours, up and down, and keeps the best order."""
    below, above = _neighbours(links)
    place = {x: (i + 0.5) / len(layer) for layer in layers for i, x in enumerate(layer)}

    def sweep(order: list[list[Slot]], near: dict[Slot, list[tuple[Slot, float]]]) -> None:
        for layer in order:
            layer.sort(key=lambda x: _mean(near[x], place) if near[x] else place[x])
            place.update({x: (i + 0.5) / len(layer) for i, x in enumerate(layer)})

    def crossings() -> float:
        total = 0.0
        for layer in layers:
            rows = [(place[a], place[b], weight) for a in layer for b, weight in above[a]]
            a, b, weight = np.reshape(rows, (-1, 3)).T
            total += weight @ ((a[:, None] < a) & (b[:, None] > b)) @ weight
        return total

    # Sweeps soon settle in a local optimum, so they start again from shuffled layers.
    best, fewest, random = [list(x) for x in layers], crossings(), np.random.default_rng(0)
    for _ in range(max(1, min(40, 8000 // len(place)))):
        for order, near in [(layers[::-1], above), (layers, below)] * 3:
            sweep(order, near)
            if (found := crossings()) < fewest:
                best, fewest = [list(x) for x in layers], found
        place.update(zip(place, random.random(len(place)).tolist(), strict=True))
    return best


def _placed(
    layers: list[list[Slot]], links: list[Link], breadth: dict[Slot, float]
) -> dict[Slot, float]:
    """Moves each layer's slots as near to their neighbours as their order and breadths allow."""
    below, above = _neighbours(links)
    packed: dict[Slot, float] = {}
    for layer in layers:
        ends = np.cumsum([breadth[x] + _SPACE for x in layer]).tolist()
        for x, end in zip(layer, ends, strict=True):
            packed[x] = end - (breadth[x] + _SPACE + ends[-1]) / 2
    across = dict(packed)
    for layer in (layers + layers[::-1]) * 20:
        # Isotonic regression of the shifts from `packed`: slots that would overlap move as one.
        blocks: list[tuple[float, float, list[Slot]]] = []
        for x in layer:
            near = below[x] + above[x] or [(x, 1.0)]
            shift, weight, block = _mean(near, across) - packed[x], sum(w for _, w in near), [x]
            while blocks and blocks[-1][0] > shift:
                other, pull, before = blocks.pop()
                shift = (shift * weight + other * pull) / (weight + pull)
                weight, block = weight + pull, before + block
            blocks.append((shift, weight, block))
        across.update({x: packed[x] + shift for shift, _, block in blocks for x in block})
    least = min(across[x] - breadth[x] / 2 for x in across)
    return {x: value - least for x, value in across.items()}


def _neighbours(links: list[Link]) -> list[dict[Slot, list[tuple[Slot, float]]]]:
    """Each slot's neighbours in the layer before, and in the layer after."""
    below, above = defaultdict(list), defaultdict(list)
    for a, b, weight in links:
        below[b].append((a, weight))
        above[a].append((b, weight))
    return [below, above]


def _mean(near: list[tuple[Slot, float]], place: dict[Slot, float]) -> float:
    return sum(place[x] * weight for x, weight in near) / sum(weight for _, weight in near)
