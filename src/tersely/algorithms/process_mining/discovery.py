"""The Inductive Miner (Leemans, Fahland and van der Aalst, 2013), with no noise filter."""

from collections.abc import Callable, Collection
from itertools import groupby, pairwise

from tersely.algorithms.process_mining.cuts import Graph, Log, Parts, find_cut
from tersely.algorithms.process_mining.tree import TAU, Operator, Trace, Tree, combine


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
    if cut := find_cut(log):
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
    graph = Graph(log)
    everything = set(graph.activities)
    once = (a for a in graph.activities if all(trace.count(a) == 1 for trace in log))
    in_the_way = (a for a in graph.activities if find_cut(_project(log, everything - {a})))
    if (apart := next(once, None)) is not None or (apart := next(in_the_way, None)) is not None:
        return combine(
            Operator.PARALLEL, _mine(_project(log, {apart})), _mine(_project(log, everything - {apart}))
        )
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
