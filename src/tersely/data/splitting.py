"""Holding problems out of training."""

import random
from collections.abc import Sequence

from tersely.data.near_duplicates import cluster, shared_with
from tersely.data.repeats import find_repeats
from tersely.data.wording import Wording
from tersely.seeds import derive_seed
from tersely.types import Problem


def distinct(problems: Sequence[Problem]) -> list[list[Problem]]:
    """Keep the first of each problem's copies, and put the steps of one conversation together."""
    repeats, wordings = {repeat.id for repeat in find_repeats(problems)}, [*map(Wording.of, problems)]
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
    shared = shared_with([*map(Wording.of, problems)], [*map(Wording.of, others)])
    return [p for p, copied in zip(problems, shared, strict=True) if not copied and p.id not in repeats]


def draw(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Draw a random sample with no repeats, since a file is often sorted by topic or difficulty."""
    pool = distinct(problems)
    drawn = random.Random(derive_seed(seed, "split")).sample(pool, min(count, len(pool)))
    return [problem for steps in drawn for problem in steps]
