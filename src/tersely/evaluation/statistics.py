"""The figures of an evaluation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from tersely.evaluation import breakdowns, intervals
from tersely.evaluation.breakdowns import Table
from tersely.grading.grader import same_answer
from tersely.types import Group, Rollout


@dataclass(frozen=True)
class Evaluation:
    """Shares run from 0 to 1, and K is `samples`. A cut-off response is wrong, and its tokens count.

    Each `_ci` is a 95% interval. The last four fields are tables, as lists of rows.
    """

    problems: int
    samples: int
    max_tokens: int
    pass_at_1: float
    pass_at_1_ci: tuple[float, float]
    pass_at_k: dict[int, float]
    cons_at_k: float
    mean_tokens: float
    mean_tokens_ci: tuple[float, float]
    truncated: float
    no_answer: float
    grader_failures: int
    by_limit: Table
    by_difficulty: Table
    traces: Table
    parallel: Table


def summarise(groups: Sequence[Group], difficulty_columns: Sequence[str] = ()) -> Evaluation:
    samples = len(groups[0].rollouts)
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    ks = sorted({*(2**power for power in range(samples.bit_length())), samples})
    accuracy = np.array([group.successes / samples for group in groups])
    tokens = np.array([fmean(rollout.tokens for rollout in group.rollouts) for group in groups])
    return Evaluation(
        problems=len(groups),
        samples=samples,
        max_tokens=groups[0].limit,
        pass_at_1=fmean(rollout.correct for rollout in rollouts),
        pass_at_1_ci=intervals.mean_accuracy(accuracy).interval,
        pass_at_k={k: fmean(pass_at_k(samples, group.successes, k) for group in groups) for k in ks},
        cons_at_k=majority_at_k(groups, samples),
        mean_tokens=fmean(rollout.tokens for rollout in rollouts),
        mean_tokens_ci=intervals.mean_tokens(tokens).interval,
        truncated=fmean(rollout.cut_off for rollout in rollouts),
        no_answer=fmean(rollout.grade.status == "no_answer" for rollout in rollouts),
        grader_failures=sum(rollout.grade.status in ("timeout", "error") for rollout in rollouts),
        by_limit=breakdowns.by_limit(rollouts, groups[0].limit),
        by_difficulty=breakdowns.by_difficulty(groups, difficulty_columns),
        traces=breakdowns.traces(rollouts),
        parallel=[],
    )


def majority_at_k(groups: Sequence[Group], k: int) -> float:
    """The accuracy of a vote among k samples, over as many disjoint votes as each problem has."""
    starts = range(0, len(groups[0].rollouts) - k + 1, k)
    return fmean(majority_credit(group.rollouts[start : start + k]) for group in groups for start in starts)


def pass_at_k(samples: int, correct: int, k: int) -> float:
    """The chance that k of the samples, drawn without replacement, hold a correct one (arXiv 2107.03374)."""
    return 1 - math.comb(samples - correct, k) / math.comb(samples, k)


def majority_credit(rollouts: Sequence[Rollout]) -> float:
    """1 if the right answer wins the vote. A tie earns the chance of a random pick; no answer, no vote."""
    right = sum(rollout.correct for rollout in rollouts)
    if not right:
        return 0.0
    wrong: dict[str, int] = {}
    for rollout in rollouts:
        if (answer := rollout.grade.answer) is not None and not rollout.correct:
            answer = next((known for known in wrong if same_answer(known, answer)), answer)
            wrong[answer] = wrong.get(answer, 0) + 1
    votes = [right, *wrong.values()]
    return 1 / votes.count(right) if right == max(votes) else 0.0
