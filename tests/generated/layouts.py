"""The reaped shape of each site of a program, by the documented rules."""

from typing import NamedTuple

from .programs import LANES, Node, Sow


class Info(NamedTuple):
    """`append` has None for an axis that depends on data. `valid` is False if a reap must fail."""

    sow: Sow
    lanes: tuple
    append: tuple
    valid: bool

    @property
    def leading(self):
        return self.lanes + self.append


class _DisagreeError(Exception):
    pass


def occurrences(nodes, scope="", lanes=()):
    for node in nodes:
        if isinstance(node, Sow):
            yield scope + node.name, node, lanes
        elif isinstance(node, Node) and (node.op != "python" or node.size):
            for body in node.bodies:
                inner = scope + "in/" * (node.op == "nest")
                yield from occurrences(body, inner, lanes + LANES.get(node.op, ()))


def holds(nodes, path, scope):
    return any(found == path for found, _, _ in occurrences(nodes, scope))


def paths_through(nodes, path, scope):
    """Each way through a body: a list of "sow" and of loops' (length, is it filled, inner axes)."""
    ways = {()}
    for node in nodes:
        if holds([node], path, scope):
            ways = {a + b for a in ways for b in _ways(node, path, scope)}
    return ways


def _ways(node, path, scope):
    if isinstance(node, Sow):
        return {("sow",)}
    if node.op == "python":
        return paths_through(node.bodies[0] * node.size, path, scope)
    if node.op in ("scan", "reverse", "fori", "while"):
        ways, length = step_ways(node, path, scope), None if node.op == "while" else node.size
        if is_single(ways):
            return {((length, () not in ways, ()),)}
        return {((length, True, _axes(ways)),)}
    scope += "in/" * (node.op == "nest")
    return set().union(*(paths_through(body, path, scope) for body in node.bodies))


def step_ways(loop, path, scope):
    *test, body = loop.bodies
    ways = paths_through(body, path, scope)
    if test and holds(test[0], path, scope):
        tested = paths_through(test[0], path, scope)
        return tested | {a + b for a in tested for b in ways}
    return ways


def is_single(ways):
    return ways <= {(), ("sow",)}


def _axes(ways):
    rows = [[(1, True, ()) if item == "sow" else item for item in way] for way in ways]
    items = [item for way in rows for item in way]
    if len({inner for _, _, inner in items}) > 1:
        raise _DisagreeError
    static = all(length is not None and filled for length, filled, _ in items)
    totals = {sum(length for length, _, _ in way) for way in rows} if static else {None}
    return (totals.pop() if len(totals) == 1 else None, *items[0][2])


def analyse(program):
    infos = {}
    for path, sow, lanes in occurrences(program):
        try:
            ways = paths_through(program, path, "") if sow.mode in ("append", "strict") else None
            append = _axes(ways) if sow.mode == "append" else ()
            infos[path] = Info(sow, lanes, append, sow.mode != "strict" or ways == {("sow",)})
        except _DisagreeError:
            infos[path] = Info(sow, lanes, (), False)
    return infos
