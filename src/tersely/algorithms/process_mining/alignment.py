"""The exact alignment of a trace with a tree, in polynomial time.

Each activity is in one leaf, so a subtree needs only the events of its own activities. Its table holds, for
each interval of those events, the least of (steps inserted) - (events matched) over its runs. Add the
interval's length and that is the number of deviations. Tables are indexed [end, start].
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from tersely.algorithms.process_mining.tree import Operator, Trace, Tree

Table = NDArray[np.int32]
_Run = list[tuple[str, int | None]]  # each activity, and the position of the event that it matches

_NEVER = 1 << 20  # the cost of an interval that ends before it starts


@dataclass(frozen=True)
class Move:
    """One step of an alignment: both sides have it, the tree has no place for it, or the trace lacks it."""

    activity: str
    kind: Literal["matched", "deleted", "inserted"]


def deviations(tree: Tree, trace: Trace) -> int:
    """Count the fewest insertions and deletions that turn the trace into a complete run of the tree."""
    return len(trace) + _Aligner(trace).whole(tree)


def align(tree: Tree, trace: Trace) -> list[Move]:
    """Find one alignment with the fewest deviations."""
    moves: list[Move] = []
    done = 0
    for activity, position in _Aligner(trace).best_run(tree, 0, len(trace)):
        if position is not None:
            moves += (Move(skipped, "deleted") for skipped in trace[done:position])
            done = position + 1
        moves.append(Move(activity, "inserted" if position is None else "matched"))
    return moves + [Move(skipped, "deleted") for skipped in trace[done:]]


class _Aligner:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._counts: dict[Tree, NDArray[np.intp]] = {}
        self._tables: dict[Tree, Table] = {}

    def whole(self, tree: Tree) -> int:
        """Compute the cost of the whole trace. Near the root that needs only one column of a table."""
        if tree.operator in (Operator.PARALLEL, Operator.CHOICE):
            costs = [self.whole(child) for child in tree.children]
            return sum(costs) if tree.operator is Operator.PARALLEL else min(costs)
        return int(self._compute(tree, starts=1)[-1, 0])

    def best_run(self, tree: Tree, start: int, end: int) -> _Run:
        """Find the cheapest run of the tree for the events at the positions from `start` up to `end`."""
        if tree.operator is None:
            found = next((at for at in range(start, end) if self._trace[at] == tree.activity), None)
            return [] if tree.activity is None else [(tree.activity, found)]
        if tree.operator is Operator.CHOICE:
            best = min(tree.children, key=lambda child: self._costs(child, start, end)[-1, 0])
            return self.best_run(best, start, end)
        if tree.operator is Operator.PARALLEL:
            timed = (step for child in tree.children for step in _timed(self.best_run(child, start, end)))
            return [step for _, step in sorted(timed, key=lambda entry: entry[0])]
        spans = self._sequence_spans if tree.operator is Operator.SEQUENCE else self._loop_spans
        found_spans = list(spans(tree, start, end))[::-1]
        return [step for child, i, j in found_spans for step in self.best_run(child, start + i, start + j)]

    def _sequence_spans(self, tree: Tree, start: int, end: int) -> Iterator[tuple[Tree, int, int]]:
        """Yield each child's interval, counted from `start`, last child first."""
        tables = [self._costs(child, start, end) for child in tree.children]
        reached = [tables[0][:, :1]]
        for table in tables[1:-1]:
            reached.append(_then(reached[-1], table))
        at = end - start
        for child, table, before in zip(tree.children[:0:-1], tables[:0:-1], reached[::-1], strict=True):
            split = int((before[: at + 1, 0] + table[at, : at + 1]).argmin())
            yield child, split, at
            at = split
        yield tree.children[0], 0, at

    def _loop_spans(self, tree: Tree, start: int, end: int) -> Iterator[tuple[Tree, int, int]]:
        do, redo = (self._costs(child, start, end) for child in tree.children)
        again = _then(redo, do)
        reached = _then(do[:, :1], again, repeat=True)[:, 0]
        at = end - start
        while reached[at] < do[at, 0]:
            first = int((reached[:at] + again[at, :at]).argmin())
            split = first + int((redo[first : at + 1, first] + do[at, first : at + 1]).argmin())
            yield from ((tree.children[0], split, at), (tree.children[1], first, split))
            at = first
        yield tree.children[0], 0, at

    def _count(self, tree: Tree) -> NDArray[np.intp]:
        """Count how many of the tree's own events lie before each position of the trace."""
        if tree not in self._counts:
            self._counts[tree] = np.cumsum([0, *map(tree.alphabet.__contains__, self._trace)])
        return self._counts[tree]

    def _costs(self, tree: Tree, start: int, end: int) -> Table:
        """Return the tree's table over those positions of the trace. It is cached, for tracing back."""
        if tree not in self._tables:
            self._tables[tree] = self._compute(tree)
        return _spread(self._tables[tree], self._count(tree)[start : end + 1])

    def _compute(self, tree: Tree, starts: int | None = None) -> Table:
        """Compute the tree's table over its own events. With `starts`, only so many columns are needed."""
        own = np.flatnonzero(np.diff(self._count(tree), prepend=-1))
        if tree.operator is None:
            lengths = np.subtract.outer(np.arange(len(own)), np.arange(len(own))[:starts])
            return np.where(lengths > 0, -1, tree.shortest_run).astype(np.int32)
        tables = (_spread(self._compute(child), self._count(child)[own]) for child in tree.children)
        if tree.operator is Operator.SEQUENCE:
            return reduce(_then, tables, next(tables)[:, :starts])
        if tree.operator is Operator.LOOP:
            do, redo = tables
            return _then(do[:, :starts], _then(redo, do) if tree.children[1].alphabet else do, repeat=True)
        return reduce(np.add if tree.operator is Operator.PARALLEL else np.minimum, tables)


def _spread(table: Table, counts: NDArray[np.intp]) -> Table:
    """Stretch a table over more positions than its own. `counts` says which of its own each one is."""
    return np.where(np.tri(len(counts), dtype=bool), table.take(counts, 0).take(counts, 1), np.int32(_NEVER))


def _then(reached: Table, table: Table, *, repeat: bool = False) -> Table:
    """Take the min-plus product: what was `reached`, then one run from `table`, or with `repeat` any number.

    A longer interval never costs more, so only those count that lose something if either end is trimmed.
    """
    result = reached.copy() if repeat else reached + table[0, 0]
    source = result if repeat else reached
    inner = table[1:, :-1]
    tight = (inner < table[:-1, :-1]) & (inner < table[1:, 1:])
    ends, firsts = np.nonzero(tight & np.tri(len(inner), dtype=bool))
    costs = inner[ends, firsts, None]
    bounds = np.searchsorted(ends, np.arange(len(table))).tolist()
    for end in range(1, len(table)):
        row = result[end, :end]
        np.minimum(row, result[end - 1, :end], out=row)
        if (low := bounds[end - 1]) < (high := bounds[end]):
            np.minimum(row, (source[firsts[low:high], :end] + costs[low:high]).min(0), out=row)
    return result


def _timed(run: _Run) -> Iterator[tuple[int, tuple[str, int | None]]]:
    """Give each step of a run its position. An inserted step happens with the matched one before it."""
    time = -1
    for step in run:
        time = time if step[1] is None else step[1]
        yield time, step
