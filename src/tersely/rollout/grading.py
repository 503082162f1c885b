"""Turning responses into a graded group, in a pool of threads beside the sampler."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from tersely.chat.thinking import ThinkingFormat, prompt_opens
from tersely.core.values import Grade, Group, Problem, Rollout, solve_rate
from tersely.rollout.grader import Case, Grader

HandOver = Callable[[int, "UngradedGroup"], None]
OnGraded = Callable[[Group], object]


@dataclass(frozen=True)
class Response:
    """A response that has no grade yet. It is not `finished` if the token limit cut it off."""

    token_ids: tuple[int, ...]
    text: str
    finished: bool = True
    log_probs: tuple[float, ...] | None = None
    thinking_tokens: int | None = None


@dataclass(frozen=True)
class UngradedGroup:
    """The responses to one problem, with what a `Group` records of how they were sampled."""

    problem: Problem
    responses: Sequence[Response]
    token_limit: int
    seed: int = 0
    prompt_ids: tuple[int, ...] = ()
    reply_prefix: str = ""
    thinking: ThinkingFormat | None = None

    @classmethod
    def like(cls, group: Group, responses: Sequence[Response]) -> "UngradedGroup":
        """Put other responses under a group's problem and prompt."""
        about = group.limit, group.seed, group.prompt_ids, group.reply_prefix, group.thinking
        return cls(group.problem, responses, *about)


def grade_group(grader: Grader, group: UngradedGroup) -> Group:
    """Grade each response, one after the other."""
    return _graded(grader, group, (grader.grade(*case) for case in _cases(grader, group) if case))


def grade_groups(grader: Grader, groups: Iterable[UngradedGroup]) -> list[Group]:
    """Grade groups whose responses are all at hand, side by side."""
    groups = list(groups)
    grades = iter(grader.grade_all([case for group in groups for case in _cases(grader, group) if case]))
    return [_graded(grader, group, grades) for group in groups]


def grade_as_ready(
    grader: Grader, produce: Callable[[HandOver], object], on_graded: OnGraded = lambda _: None
) -> list[Group]:
    """Grade groups in a pool of threads while `produce` goes on sampling, and return them by their index.

    `produce` is given the function that hands over each group with its index. That function never waits, so
    a slow verifier cannot stall a GPU. `on_graded` runs on the pool's threads.
    """
    futures: dict[int, Future[Group]] = {}
    failures: list[Exception] = []

    def grade(ungraded: UngradedGroup) -> Group:
        if failures:
            raise failures[0]
        try:
            on_graded(group := grade_group(grader, ungraded))
        except Exception as error:
            failures.append(error)
            raise
        return group

    def hand_over(index: int, ungraded: UngradedGroup) -> None:
        if failures:  # the rest of the batch would be sampled for nothing
            raise failures[0]
        futures[index] = pool.submit(grade, ungraded)

    with ThreadPoolExecutor(grader.verifier.concurrency, "tersely-grading") as pool:
        produce(hand_over)
    return [futures[index].result() for index in sorted(futures)]


def _cases(grader: Grader, group: UngradedGroup) -> list[Case | None]:
    """Take each response's reply. The verifier sees none that was cut off, or whose thinking never ends."""
    opened, opening = prompt_opens(group.reply_prefix, group.thinking), group.problem.opening
    replies = (
        grader.verifier.reply_in(opening + r.text, opens_thinking=opened, form=group.thinking)
        if r.finished
        else None
        for r in group.responses
    )
    return [None if reply is None else (reply, group.problem) for reply in replies]


def _graded(grader: Grader, group: UngradedGroup, grades: Iterator[Grade]) -> Group:
    """Build the group from the grades of its cases, and let the grader count its failures."""
    rollouts = tuple(
        Rollout(
            r.token_ids,
            r.text,
            next(grades) if case else Grade("no_answer" if r.finished else "cut_off"),
            r.log_probs,
            thinking_tokens=r.thinking_tokens,
        )
        for r, case in zip(group.responses, _cases(grader, group), strict=True)
    )
    about = group.token_limit, solve_rate(rollouts), group.seed, group.reply_prefix
    grader.watch(graded := Group(group.problem, group.prompt_ids, rollouts, *about, thinking=group.thinking))
    return graded
