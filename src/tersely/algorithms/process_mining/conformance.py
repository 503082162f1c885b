"""Scoring how well a student's reasoning conforms to a teacher's."""

from dataclasses import dataclass
from functools import cache

from tersely.algorithms.process_mining.alignment import deviations
from tersely.algorithms.process_mining.discovery import discover
from tersely.algorithms.process_mining.tree import Operator, Trace, Tree

# Alignment is cubic at worst. This allows a line for every 8 tokens of a 16k-token response.
MOST_EVENTS = 2048
MOST_ACTIVITIES = 100


@dataclass(frozen=True)
class Scores:
    """How a teacher's trace fits the `tree` that was mined from a student's.

    `deviations` counts the insertions and deletions that make the trace a run of the tree, and `fitness` is 1
    less their share of the most that could be needed. `precision` is how little else the tree allows.
    `overlap` is the share of all steps that the two traces have in common, in order. `shortened` says that a
    trace lost its middle to fit `MOST_EVENTS`.
    """

    tree: Tree
    deviations: int
    fitness: float
    precision: float
    overlap: float
    shortened: bool

    def score(self, *, guarded: bool) -> float:
        """Return PM4GRPO's score, the harmonic mean of fitness and precision, or else the padding-proof one.

        Padding can raise the paper's score. Precision stops counting where the replay first fails, so it
        forgives a tree that allows anything, and a tree cannot see how often a step was repeated. With
        `guarded`, overlap takes its place, which charges for every step beyond the teacher's.
        """
        other = self.overlap if guarded else self.precision
        return 2 * self.fitness * other / (self.fitness + other) if self.fitness and other else 0.0


def compare_traces(student: Trace, teacher: Trace) -> Scores:
    """Mine the student's trace, and replay the teacher's on it. An empty trace scores 0."""
    shortened = max(len(student), len(teacher)) > MOST_EVENTS
    length = len(student) + len(teacher)  # before any shortening, so that padding is never free
    student, teacher = bounded(student), bounded(teacher)
    tree = discover(student)
    cost = deviations(tree, teacher)
    if not student or not teacher:
        return Scores(tree, cost, 0.0, 0.0, 0.0, shortened)
    fitness = 1 - cost / (len(teacher) + tree.shortest_run)
    overlap = 2 * _shared_steps(student, teacher) / length
    return Scores(tree, cost, fitness, precision(tree, teacher), overlap, shortened)


def bounded(trace: Trace) -> Trace:
    """Cut the middle out of a trace that has more than `MOST_EVENTS` steps."""
    half = MOST_EVENTS // 2
    return trace if len(trace) <= MOST_EVENTS else [*trace[:half], *trace[-half:]]


def _shared_steps(first: Trace, second: Trace) -> int:
    """Compute the length of the longest common subsequence.

    One integer's bits hold a whole row of the usual table, which is much faster than a list.
    """
    places: dict[str, int] = {}
    for index, activity in enumerate(first):
        places[activity] = places.get(activity, 0) | 1 << index
    unmatched = every = (1 << len(first)) - 1
    for activity in second:
        matches = unmatched & places.get(activity, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & every
    return len(first) - unmatched.bit_count()


@dataclass(frozen=True)
class _Again:
    """The rest of a loop: redo and do, any number of times."""

    loop: Tree


# A remainder lists, in order, what is still to run. A state is the set of remainders that the events so far
# leave possible. A parallel node that has begun is a tuple with one state for each child.
_Remainder = tuple["Tree | _Again | tuple[_State, ...]", ...]
_State = frozenset[_Remainder]


def precision(tree: Tree, trace: Trace) -> float:
    """Compute Align-ETC precision, which measures how little the tree allows beyond what the trace does.

    It is the share of the allowed next steps that the trace takes, for as long as the tree can replay it.
    """
    replay = _Replay()
    state: _State = frozenset({(tree,)})
    taken = allowed = 0
    for event in trace:
        successors = replay.successors(state)
        allowed += len(successors)
        if event not in successors:
            break
        taken += 1
        state = successors[event]
    return taken / allowed if allowed else 1.0


class _Replay:
    """Steps through a tree by working out what is left to run after each activity. It skips silent steps."""

    def __init__(self) -> None:
        self.successors = cache(self._successors)
        self._openings = cache(self._first_steps)

    def _successors(self, state: _State) -> dict[str, _State]:
        found: dict[str, set[_Remainder]] = {}
        for remainder in state:
            for activity, rest in self._steps(remainder):
                found.setdefault(activity, set()).add(rest)
        return {activity: frozenset(rests) for activity, rests in found.items()}

    def _steps(self, remainder: _Remainder) -> list[tuple[str, _Remainder]]:
        steps = []
        for index, item in enumerate(remainder):
            steps += [(activity, rest + remainder[index + 1 :]) for activity, rest in self._openings(item)]
            if not _may_be_skipped(item):
                break
        return steps

    def _first_steps(self, item: Tree | _Again | tuple[_State, ...]) -> list[tuple[str, _Remainder]]:
        if isinstance(item, _Again):
            return [(activity, (*rest, item)) for activity, rest in self._steps(item.loop.children[::-1])]
        if isinstance(item, tuple):
            return [
                (activity, ((*item[:index], state, *item[index + 1 :]),))
                for index, child in enumerate(item)
                for activity, state in self.successors(child).items()
            ]
        if item.operator is Operator.SEQUENCE:
            return self._steps(item.children)
        if item.operator is Operator.LOOP:
            return self._steps((item.children[0], _Again(item)))
        if item.operator is Operator.PARALLEL:
            return self._openings(tuple(frozenset({(child,)}) for child in item.children))
        own: list[tuple[str, _Remainder]] = [] if item.activity is None else [(item.activity, ())]
        return own + [step for child in item.children for step in self._openings(child)]


def _may_be_skipped(item: Tree | _Again | tuple[_State, ...]) -> bool:
    if isinstance(item, tuple):
        return all(any(all(map(_may_be_skipped, rest)) for rest in state) for state in item)
    return isinstance(item, _Again) or item.shortest_run == 0
