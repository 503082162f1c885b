"""The Inductive Miner's four ways to divide a directly-follows graph."""

import math
from collections.abc import Callable, Collection, Iterable
from itertools import pairwise

from tersely.algorithms.process_mining.tree import Operator

Log = Collection[tuple[str, ...]]
Parts = list[set[str]]


class Graph:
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


def find_cut(log: Log) -> tuple[Operator, Parts] | None:
    graph = Graph(log)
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


def _choice(graph: Graph) -> Parts:
    return _components(graph.activities, graph.linked)


def _sequence(graph: Graph) -> Parts:
    reach = graph.reachable()
    parts = _components(graph.activities, lambda a, b: (b in reach[a]) == (a in reach[b]))
    parts.sort(key=lambda part: -len(reach[min(part)] - part))
    return _join_skipped_together(graph, parts)


def _join_skipped_together(graph: Graph, parts: Parts) -> Parts:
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


def _parallel(graph: Graph) -> Parts:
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


def _loop(graph: Graph) -> Parts:
    """Find a loop cut, as its body and all its redo parts in one."""
    body = graph.starts | graph.ends
    parts = _components(set(graph.activities) - body, graph.linked)
    redo = set().union(*(part for part in parts if all(_fits_redo(graph, body, a) for a in part)))
    return [set(graph.activities) - redo, redo] if redo else []


def _fits_redo(graph: Graph, body: set[str], activity: str) -> bool:
    """Tell whether an activity follows all ends or none, leads to all starts or none, and no others."""
    sources = {other for other in body if (other, activity) in graph.edges}
    targets = {other for other in body if (activity, other) in graph.edges}
    return sources in (set(), graph.ends) and targets in (set(), graph.starts)
