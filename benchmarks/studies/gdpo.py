"""GDPO's advantage (arXiv 2601.05242), as a part of one's own for the study to try in `combined`."""

from collections.abc import Sequence
from statistics import fmean, stdev

from tersely.parts import Advantage, Group


class Decoupled(Advantage):
    """Standardises correctness and shortness apart in each group, and then their sum over the batch."""

    def compute(self, groups: Sequence[Group]) -> list[list[float]]:
        sums = [[*map(sum, zip(*map(_standardised, _rewards(group)), strict=True))] for group in groups]
        flat = iter(_standardised([value for row in sums for value in row]))
        return [[next(flat) for _ in row] for row in sums]


def _rewards(group: Group) -> tuple[list[float], list[float]]:
    """Shortness counts only among correct responses, or a wrong one would gain by stopping early."""
    usual = fmean([one.tokens for one in group.rollouts if one.correct] or [0])
    return (
        [float(one.correct) for one in group.rollouts],
        [usual - one.tokens if one.correct else 0.0 for one in group.rollouts],
    )


def _standardised(values: Sequence[float]) -> list[float]:
    mean, spread = fmean(values), stdev(values)
    return [(value - mean) / (spread + 1e-6) for value in values]
