"""Tersely's rewards and grader as reward functions for TRL's trainers."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from tersely.errors import InputError
from tersely.grading.grader import grade_problem
from tersely.grading.thinking import CLOSE, OPEN, is_thinking
from tersely.methods.part import build_part
from tersely.methods.rewards import Reward
from tersely.options import Options
from tersely.problems.columns import Columns
from tersely.problems.loading import problems_of
from tersely.types import ExtractMode, Group, Problem, Rollout, solve_rate

if TYPE_CHECKING:
    from tersely.engines.chat_format import ChatFormat

__all__ = ["RewardFunction"]

_NEED_THE_LIMIT = ("overlong", "cosine", "l1-max", "laser")


class _Settings(Options):
    reward: Annotated[Reward, BeforeValidator(partial(build_part, Reward))]
    model: str | None
    max_tokens: PositiveInt | None
    extract: ExtractMode
    columns: Columns


class RewardFunction:
    """The reward `kind`, with its `options`, for `reward_funcs`. The gold's column is found as in any data.

    Give `model`, the one in training, so that a response without a stop token counts as cut off and thinking
    that the chat template opens is known. Otherwise one of `max_tokens` tokens counts as cut off. A reward
    that compares responses sees those to one prompt that this process holds.
    """

    def __init__(
        self,
        kind: str = "correct",
        *,
        model: str | None = None,
        max_tokens: int | None = None,
        extract: ExtractMode = "committed",
        columns: Mapping[str, str] | None = None,
        **options: Any,
    ) -> None:
        self.__name__ = kind  # TRL logs a reward under this name
        reward = {"kind": kind, **options}
        self._settings = _Settings.parse(
            {
                "reward": reward,
                "model": model and str(model),
                "max_tokens": max_tokens,
                "extract": extract,
                "columns": columns or {},
            }
        )
        if kind in _NEED_THE_LIMIT and not (max_tokens or options.get("target")):
            raise InputError(
                f"The reward '{kind}' needs the token limit. Give max_tokens=max_completion_length."
            )

    def __call__(
        self,
        prompts: Sequence[Any],
        completions: Sequence[Any],
        completion_ids: Sequence[Sequence[int]],
        **columns: Any,
    ) -> list[float | None]:
        listed = {name: values for name, values in columns.items() if isinstance(values, list)}
        rows = [
            {name: values[i] for name, values in listed.items()} | {"prompt": p}
            for i, p in enumerate(prompts)
        ]
        problems = problems_of(rows, self._settings.columns, "TRL's batch")
        reward = self._settings.reward
        scores: list[float | None] = []
        responses = zip(problems, completions, completion_ids, strict=True)
        for _, alike in groupby(responses, lambda response: (response[0].messages, response[0].gold)):
            scores += reward.score(self._group(list(alike)))
        return [None if score is None else reward.weight * score for score in scores]

    @cached_property
    def _chat(self) -> "ChatFormat | None":
        from tersely.engines.chat_format import ChatFormat

        return ChatFormat.load(self._settings.model) if self._settings.model else None

    def _group(self, responses: Sequence[tuple[Problem, Any, Sequence[int]]]) -> Group:
        problem, limit = responses[0][0], self._settings.max_tokens or sys.maxsize
        # TRL applies the chat template only to messages.
        prefix = OPEN * problem.question.endswith(OPEN)
        if self._chat and problem.conversational:
            prefix = self._chat.prompt(problem.messages).reply_prefix
        rollouts = []
        for _, completion, ids in responses:
            text = self._chat.decode(ids) if self._chat else _text(completion)
            stopped = bool(ids) and ids[-1] in self._chat.stop_ids if self._chat else len(ids) < limit
            grade = grade_problem(
                text, problem, self._settings.extract, opens_thinking=is_thinking(prefix), finished=stopped
            )
            rollouts.append(Rollout(tuple(ids), text, grade))
        return Group(problem, (), tuple(rollouts), limit, solve_rate(rollouts), reply_prefix=prefix)


def _text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """TRL may have parsed the thinking out of a reply."""
    if isinstance(completion, str):
        return completion
    thinking, reply = completion[-1].get("reasoning_content"), completion[-1].get("content") or ""
    return f"{OPEN}{thinking}{CLOSE}{reply}" if thinking else reply
