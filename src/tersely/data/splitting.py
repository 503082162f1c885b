"""Holding problems out of training."""

import random
from collections.abc import Sequence

from tersely.data.repeats import find_repeats
from tersely.seeds import derive_seed
from tersely.types import Problem


def distinct(problems: Sequence[Problem]) -> list[Problem]:
    repeats = {repeat.id for repeat in find_repeats(problems)}
    return [problem for problem in problems if problem.id not in repeats]


def without(problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
    """Leave out every problem that asks what one of `others` does."""
    taken = {id(problem) for problem in others}
    repeats = {repeat.id for repeat in find_repeats(problems, others)}
    return [problem for problem in problems if id(problem) not in taken and problem.id not in repeats]


def draw(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Draw a random sample with no repeats, since a file is often sorted by topic or difficulty."""
    pool = distinct(problems)
    return random.Random(derive_seed(seed, "split")).sample(pool, min(count, len(pool)))
