"""Holding problems out of training."""

import random
from collections.abc import Sequence

from tersely.data.near_duplicates import Wording, cluster, shared_with
from tersely.data.repeats import find_repeats
from tersely.seeds import derive_seed
from tersely.types import Problem


def distinct(problems: Sequence[Problem]) -> list[Problem]:
    """Keep the first of each problem's copies."""
    repeats = {repeat.id for repeat in find_repeats(problems)}
    leaders = cluster([*map(Wording.of, problems)])
    return [p for index, p in enumerate(problems) if leaders[index] == index and p.id not in repeats]


def without(problems: Sequence[Problem], others: Sequence[Problem]) -> list[Problem]:
    """Leave out every problem that asks what one of `others` does, in any wording."""
    repeats = {repeat.id for repeat in find_repeats(problems, others)}
    shared = shared_with([*map(Wording.of, problems)], [*map(Wording.of, others)])
    return [p for p, copied in zip(problems, shared, strict=True) if not copied and p.id not in repeats]


def draw(problems: Sequence[Problem], count: int, seed: int) -> list[Problem]:
    """Draw a random sample with no repeats, since a file is often sorted by topic or difficulty."""
    pool = distinct(problems)
    return random.Random(derive_seed(seed, "split")).sample(pool, min(count, len(pool)))
