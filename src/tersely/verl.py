"""Tersely's grader as a score function for verl, which loads it from `pkg://tersely.verl`."""

from collections.abc import Mapping
from typing import Any

from tersely.errors import InputError
from tersely.grading.grader import grade_problem
from tersely.grading.thinking import OPEN
from tersely.methods.process_rewards import Conformance, Format
from tersely.methods.rewards import Correct, Reward
from tersely.problems.columns import Columns
from tersely.problems.loading import problems_of
from tersely.types import ExtractMode, Group, Rollout

__all__ = ["compute_score"]

_FROM_TEXT_ALONE: dict[str, Reward] = {reward.kind: reward for reward in (Correct(), Format(), Conformance())}


def compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Mapping[str, Any] | None = None,
    *,
    rewards: Mapping[str, float] | None = None,
    extract: ExtractMode = "committed",
    opens_thinking: bool = False,
    **_: Any,
) -> float:
    """1 if the response is right, else 0; or the sum of `rewards`, which gives a weight to each kind.

    verl shows one response at a time, without its tokens, so no length reward can work here. Conformance
    takes the teacher from `solution` or `teacher_trace` in `extra_info`, and is 0 without one.
    """
    teacher = {name: (extra_info or {}).get(name) for name in ("solution", "teacher_trace")}
    row = {"question": "?", "answer": ground_truth, **teacher}
    (problem,) = problems_of([row], Columns(answer="answer"), f"verl's '{data_source}'")
    grade = grade_problem(solution_str, problem, extract, opens_thinking=opens_thinking)
    group = Group(
        problem, (), (Rollout((), solution_str, grade),), 1, grade.correct, reply_prefix=OPEN * opens_thinking
    )
    total = 0.0
    for kind, weight in (rewards or {"correct": 1.0}).items():
        if kind not in _FROM_TEXT_ALONE:
            raise InputError(
                f"The reward '{kind}' cannot work in verl. Choose from: {', '.join(_FROM_TEXT_ALONE)}."
            )
        total += weight * (_FROM_TEXT_ALONE[kind].score(group)[0] or 0.0)
    return total
