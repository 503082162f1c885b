"""How well a student's reasoning conforms to a teacher's."""

from dataclasses import dataclass

from tersely.algorithms.process_mining.alignment import deviations
from tersely.algorithms.process_mining.discovery import discover
from tersely.algorithms.process_mining.precision import precision
from tersely.algorithms.process_mining.tree import Trace, Tree

# Alignment is cubic at worst. This allows a line for every 8 tokens of a 16k-token response.
MOST_EVENTS = 2048
MOST_ACTIVITIES = 100


@dataclass(frozen=True)
class Scores:
    """The figures of one replay. `shortened` says that a trace lost its middle to fit `MOST_EVENTS`."""

    tree: Tree
    deviations: int
    fitness: float
    precision: float
    overlap: float
    shortened: bool

    def score(self, *, guarded: bool) -> float:
        """Return the harmonic mean of fitness and precision, as in PM4GRPO, or if `guarded` of fitness and
        overlap.

        Precision stops counting where the replay first fails, so it forgives a tree that allows anything, and
        a tree cannot see how often a step was repeated. Overlap charges for every step beyond the teacher's.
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
    return Scores(
        tree, cost, fitness, precision(tree, teacher), 2 * _shared_steps(student, teacher) / length, shortened
    )


def bounded(trace: Trace) -> Trace:
    half = MOST_EVENTS // 2
    return trace if len(trace) <= MOST_EVENTS else [*trace[:half], *trace[-half:]]


def _shared_steps(first: Trace, second: Trace) -> int:
    """Compute the length of the longest common subsequence, with a row of the usual table held as one
    integer.
    """
    places: dict[str, int] = {}
    for index, activity in enumerate(first):
        places[activity] = places.get(activity, 0) | 1 << index
    unmatched = every = (1 << len(first)) - 1
    for activity in second:
        matches = unmatched & places.get(activity, 0)
        unmatched = ((unmatched + matches) | (unmatched - matches)) & every
    return len(first) - unmatched.bit_count()
