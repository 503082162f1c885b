"""The Inductive Miner (Leemans, Fahland and van der Aalst, 2013), with no noise filter.

It looks for a cut, which divides the activities into parts that one operator joins, and then mines each part.
A log is a set of traces.
"""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import groupby, pairwise

from tersely.algorithms.process_mining.tree import TAU, Operator, Trace, Tree, combine

Log = Collection[tuple[str, ...]]
Parts = list[set[str]]


def discover(trace: Trace) -> Tree:
    """Mine a tree that can replay the trace."""
    return _mine({tuple(trace)})


def _mine(log: set[tuple[str, ...]]) -> Tree:
    if not any(log):
        return TAU
    if () in log:
        return combine(Operator.CHOICE, TAU, _mine(log - {()}))
    if len(log) == 1 and len(only := next(iter(log))) == 1:
        return Tree(activity=only[0])
    if cut := _find_cut(log):
        return combine(cut[0], *map(_mine, _split(log, *cut)))
    return _without_cut(log)


def _split(log: Log, operator: Operator, parts: Parts) -> list[set[tuple[str, ...]]]:
    if operator is Operator.CHOICE:
        return [{trace for trace in log if trace[0] in part} for part in parts]
    if operator is Operator.LOOP:
        runs = {tuple(run) for trace in log for _, run in groupby(trace, parts[0].__contains__)}
        return [{run for run in runs if run[0] in part} for part in parts]
    return [_project(log, part) for part in parts]


def _without_cut(log: Log) -> Tree:
    """Mine a log that has no cut, by the miner's fall-throughs. The last of them allows any order."""
    graph = _Graph(log)
    everything = set(graph.activities)
    once = (a for a in graph.activities if all(trace.count(a) == 1 for trace in log))
    in_the_way = (a for a in graph.activities if _find_cut(_project(log, everything - {a})))
    if (apart := next(once, None)) is not None or (apart := next(in_the_way, None)) is not None:
        sides = _split(log, Operator.PARALLEL, [{apart}, everything - {apart}])
        return combine(Operator.PARALLEL, *map(_mine, sides))
    for restarts in (lambda a, b: a in graph.ends and b in graph.starts, lambda _, b: b in graph.starts):
        if (pieces := _pieces(log, restarts)) != log:
            return combine(Operator.LOOP, _mine(pieces), TAU)
    flower = combine(Operator.CHOICE, *(Tree(activity=activity) for activity in graph.activities))
    return combine(Operator.LOOP, TAU, flower)


def _project(log: Log, activities: Collection[str]) -> set[tuple[str, ...]]:
    return {tuple(filter(activities.__contains__, trace)) for trace in log}


def _pieces(log: Log, restarts: Callable[[str, str], bool]) -> set[tuple[str, ...]]:
    found = set()
    for trace in log:
        breaks = [index for index, pair in enumerate(pairwise(trace), 1) if restarts(*pair)]
        found |= {trace[start:end] for start, end in pairwise([0, *breaks, len(trace)])}
    return found


class _Graph:
    """The directly-follows graph of a log, with the activities that start and end its traces."""

    def __init__(self, log: Log) -> None:
        traces = [trace for trace in log if trace]
        self.activities = sorted(set().union(*traces))
        self.edges: set[tuple[str, str]] = set().union(*map(pairwise, traces))
        self.starts = {trace[0] for trace in traces}
        self.ends = {trace[-1] for trace in traces}

    def linked(self, a: str, b: str) -> bool:
        return (a, b) in self.edges or (b, a) in self.edges

    def reachable(self) -> dict[str, set[str]]:
        reach: dict[str, set[str]] = {activity: set() for activity in self.activities}
        for source, target in self.edges:
            reach[source].add(target)
        for middle, onward in reach.items():
            for reached in reach.values():
                if middle in reached:
                    reached |= onward
        return reach


def _find_cut(log: Log) -> tuple[Operator, Parts] | None:
    """Try the four ways to divide the directly-follows graph: choice, sequence, parallel and loop."""
    graph = _Graph(log)
    finders = {
        Operator.CHOICE: _choice,
        Operator.SEQUENCE: _sequence,
        Operator.PARALLEL: _parallel,
        Operator.LOOP: _loop,
    }
    for operator, find in finders.items() if len(graph.activities) > 1 else ():
        if len(parts := find(graph)) > 1:
            return operator, parts
    return None


def _components(activities: Iterable[str], together: Callable[[str, str], bool]) -> Parts:
    """Split activities into connected components, in the order of their first activities."""
    left, parts = sorted(activities), []
    while left:
        part = [left.pop(0)]
        for member in part:
            joining = [other for other in left if together(member, other)]
            left = [other for other in left if other not in joining]
            part += joining
        parts.append(set(part))
    return parts


def _choice(graph: _Graph) -> Parts:
    return _components(graph.activities, graph.linked)


def _sequence(graph: _Graph) -> Parts:
    reach = graph.reachable()
    parts = _components(graph.activities, lambda a, b: (b in reach[a]) == (a in reach[b]))
    parts.sort(key=lambda part: -len(reach[min(part)] - part))
    return _join_skipped_together(graph, parts)


def _join_skipped_together(graph: _Graph, parts: Parts) -> Parts:
    """Apply the strict sequence cut: a part joins a skippable neighbour that it never occurs without."""
    place = {activity: index for index, part in enumerate(parts) for activity in part}
    jumps: list[tuple[float, float]] = [(place[a], place[b]) for a, b in graph.edges]
    jumps += [(-math.inf, place[a]) for a in graph.starts] + [(place[a], math.inf) for a in graph.ends]
    entered_from = [min(source for source, target in jumps if target == i) for i in range(len(parts))]
    left_for = [max(target for source, target in jumps if source == i) for i in range(len(parts))]
    for pivot in range(len(parts)):
        place = {activity: index for index, part in enumerate(parts) for activity in part}
        skippable = (
            any(place[a] < pivot < place[b] for a, b in graph.edges)
            or any(place[a] > pivot for a in graph.starts)
            or any(place[a] < pivot for a in graph.ends)
        )
        if skippable:
            first = last = pivot
            while first > 0 and left_for[first - 1] <= pivot:
                first -= 1
            while last + 1 < len(parts) and entered_from[last + 1] >= pivot:
                last += 1
            joined = set().union(*parts[first : last + 1])
            parts[first : last + 1] = [joined if i == pivot else set() for i in range(first, last + 1)]
    return [part for part in parts if part]


def _parallel(graph: _Graph) -> Parts:
    found = _components(graph.activities, lambda a, b: (a, b) not in graph.edges or (b, a) not in graph.edges)
    parts: Parts = []
    waiting: set[str] = set()
    for part in sorted(found, key=len):  # one that cannot both start and end joins its smaller neighbour
        part |= waiting
        waiting = set()
        if part & graph.starts and part & graph.ends:
            parts.append(part)
        elif parts:
            parts[-1] |= part
        else:
            waiting = part
    return parts


def _loop(graph: _Graph) -> Parts:
    """Find a loop cut, as its body and all its redo parts in one."""
    body = graph.starts | graph.ends
    parts = _components(set(graph.activities) - body, graph.linked)
    redo = set().union(*(part for part in parts if all(_fits_redo(graph, body, a) for a in part)))
    return [set(graph.activities) - redo, redo] if redo else []


def _fits_redo(graph: _Graph, body: set[str], activity: str) -> bool:
    """Tell whether an activity can be in a loop's redo part.

    Of the body's activities, it must follow exactly the ends or none, and lead to exactly the starts or none.
    """
    sources = {other for other in body if (other, activity) in graph.edges}
    targets = {other for other in body if (activity, other) in graph.edges}
    return sources in (set(), graph.ends) and targets in (set(), graph.starts)
