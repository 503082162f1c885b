"""Holding problems out of training."""

import random
from collections.abc import Sequence

from tersely.core.seeds import derive_seed
from tersely.core.values import Problem
from tersely.tasks.duplicates import cluster, find_repeats, shared_with
from tersely.tasks.keys import ProblemKey


def distinct(problems: Sequence[Problem]) -> list[list[Problem]]:
    """Keep the first of each problem's copies, and put the steps of one conversation together."""
    repeats, wordings = {repeat.id for repeat in find_repeats(problems)}, [*map(ProblemKey.of, problems)]
    leaders = cluster(wordings)
    copies = cluster(wordings, conversations=False) if any(one.steps[1:] for one in wordings) else leaders
    together: dict[int, list[Problem]] = {}
    for index, problem in enumerate(problems):
        if copies[index] == index and problem.id not in repeats:
            together.setdefault(leaders[index], []).append(problem)
    return [*together.values()]


def without(problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
    """Leave out every problem that asks what one of `others` does, in any wording, or is a step of it."""
    repeats = {repeat.id for repeat in find_repeats(problems, others)}
    shared = shared_with([*map(ProblemKey.of, problems)], [*map(ProblemKey.of, others)])
    return [p for p, copied in zip(problems, shared, strict=True) if not copied and p.id not in repeats]


def draw(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Draw a random sample with no repeats, since a file is often sorted by topic or difficulty."""
    pool = distinct(problems)
    drawn = random.Random(derive_seed(seed, "split")).sample(pool, min(count, len(pool)))
    return [problem for steps in drawn for problem in steps]
