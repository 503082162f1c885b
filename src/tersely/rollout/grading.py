"""Turning responses into a graded group, in a pool of threads beside the sampler."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from tersely.models.thinking import is_thinking
from tersely.types import Grade, Group, Problem, Rollout, solve_rate
from tersely.verifiers.verifier import Verifier

HandOver = Callable[[int, "UngradedGroup"], None]
OnGraded = Callable[[Group], object]

_THREADS = 8


@dataclass(frozen=True)
class Response:
    """A response that has no grade yet. It is not `finished` if the token limit cut it off."""

    token_ids: tuple[int, ...]
    text: str
    finished: bool = True
    log_probs: tuple[float, ...] | None = None


@dataclass(frozen=True)
class UngradedGroup:
    """The responses to one problem, with what a `Group` records of how they were sampled."""

    problem: Problem
    responses: Sequence[Response]
    token_limit: int
    seed: int = 0
    prompt_ids: tuple[int, ...] = ()
    reply_prefix: str = ""

    @classmethod
    def like(cls, group: Group, responses: Sequence[Response]) -> "UngradedGroup":
        """Put other responses under a group's problem and prompt."""
        return cls(group.problem, responses, group.limit, group.seed, group.prompt_ids, group.reply_prefix)


def grade_group(verifier: Verifier, group: UngradedGroup) -> Group:
    """Grade each response. One that was cut off is never correct, and the verifier does not see it."""
    problem, opened = group.problem, is_thinking(group.reply_prefix)

    def graded(response: Response) -> Rollout:
        text = response.text
        grade = (
            verifier.grade(text, problem, opens_thinking=opened) if response.finished else Grade("cut_off")
        )
        return Rollout(response.token_ids, text, grade, response.log_probs)

    rollouts = tuple(map(graded, group.responses))
    rate = solve_rate(rollouts)
    return Group(problem, group.prompt_ids, rollouts, group.token_limit, rate, group.seed, group.reply_prefix)


def grade_as_ready(
    verifier: Verifier, produce: Callable[[HandOver], object], on_graded: OnGraded = lambda _: None
) -> list[Group]:
    """Grade groups in a pool of threads while `produce` goes on sampling, and return them by their index.

    `produce` is given the function that hands over each group with its index. That function never waits, so
    a slow verifier cannot stall a GPU. `on_graded` runs on the pool's threads.
    """
    futures: dict[int, Future[Group]] = {}
    failures: list[Exception] = []

    def grade(ungraded: UngradedGroup) -> Group:
        try:
            on_graded(group := grade_group(verifier, ungraded))
        except Exception as error:
            failures.append(error)
            raise
        return group

    def hand_over(index: int, ungraded: UngradedGroup) -> None:
        if failures:  # the rest of the batch would be sampled for nothing
            raise failures[0]
        futures[index] = pool.submit(grade, ungraded)

    with ThreadPoolExecutor(_THREADS, "tersely-grading") as pool:
        produce(hand_over)
    return [futures[index].result() for index in sorted(futures)]


def grade_groups(verifier: Verifier, groups: Iterable[UngradedGroup]) -> list[Group]:
    """Grade groups whose responses are all at hand, in a pool of threads."""
    with ThreadPoolExecutor(_THREADS, "tersely-grading") as pool:
        return list(pool.map(partial(grade_group, verifier), groups))
