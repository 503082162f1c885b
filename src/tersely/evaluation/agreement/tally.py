"""Counting one problem's vote, by the verifier's own sense of which answers are the same."""

from dataclasses import dataclass, replace

from tersely.rollout.grader import Grader
from tersely.rollout.grading import Response, UngradedGroup, grade_group
from tersely.types import Group


@dataclass(frozen=True)
class Tally:
    """The commonest answer among `samples` responses, which took `tokens` in all.

    The `gold` has `votes` of them and the next answer `runner_up`. It is empty if no response had an answer.
    """

    gold: str
    votes: int
    runner_up: int
    samples: int
    tokens: int

    def is_clear(self, majority: float) -> bool:
        return self.votes > max(self.runner_up, majority * self.samples)


def count_votes(grader: Grader, group: Group) -> tuple[Tally, bool]:
    """Tally responses that had no gold, and tell whether the verifier gave a verdict each time.

    Each answer is tried as the gold in turn, so two queries that return the same rows vote together. A tie
    goes to the earlier answer, which is a fair pick among independent samples.
    """
    waiting = [rollout for rollout in group.rollouts if rollout.grade.answer]
    camps: list[tuple[str, int]] = []
    sound = True
    while waiting:
        gold = waiting[0].grade.answer or ""
        responses = [Response(rollout.token_ids, rollout.text) for rollout in waiting]
        trial = UngradedGroup.like(replace(group, problem=replace(group.problem, gold=gold)), responses)
        first, *others = graded = grade_group(grader, trial).rollouts
        sound &= not any(rollout.grade.failed for rollout in graded)
        if first.correct:  # an answer that fails against itself, such as a broken query, gets no vote
            camps.append((gold, sum(rollout.correct for rollout in graded)))
        waiting = [
            own for own, now in zip(waiting[1:], others, strict=True) if not (first.correct and now.correct)
        ]
    (gold, votes), (_, runner_up), *_ = [*sorted(camps, key=lambda camp: -camp[1]), ("", 0), ("", 0)]
    return Tally(gold, votes, runner_up, len(group.rollouts), sum(r.tokens for r in group.rollouts)), sound
