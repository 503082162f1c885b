"""Tersely's rewards and grader as reward functions for TRL's trainers."""

import sys
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, PositiveInt

from tersely.algorithms.part import build_part
from tersely.algorithms.rewards import Reward
from tersely.data.columns import Columns
from tersely.data.loading import problems_of
from tersely.errors import InputError
from tersely.models.thinking import CLOSE, OPEN
from tersely.options import Options
from tersely.rollout.grading import Response, UngradedGroup, grade_group
from tersely.types import ExtractMode, Group, Problem
from tersely.verifiers.math.verifier import MathVerifier

if TYPE_CHECKING:
    from tersely.models.chat_format import ChatFormat

__all__ = ["RewardFunction"]

_NEED_THE_LIMIT = ("overlong", "cosine", "l1-max", "laser")


class _Settings(Options):
    reward: Annotated[Reward, BeforeValidator(partial(build_part, Reward))]
    model: str | None
    max_tokens: PositiveInt | None
    extract: ExtractMode
    columns: Columns


class RewardFunction:
    """A Tersely reward as a function for the `reward_funcs` of TRL's GRPOTrainer.

    A reward that compares responses sees those to one prompt that this process holds.

    Args:
        kind: The kind of a built-in reward, or FILE.py:CLASS.
        model: The model in training. With it, a response without a stop token counts as cut off, and thinking
            that the chat template opens is known.
        max_tokens: TRL's max_completion_length. Without a model, a response of this length counts as cut off.
        extract: How to find a response's answer.
        columns: Column names, such as {"answer": "target"}, where the guess is wrong.
        options: The reward's own options.

    Example:
        >>> from tersely.trl import RewardFunction
        >>> reward_funcs = [RewardFunction("lead", model="MODEL", alpha=0.1)]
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
        from tersely.models.chat_format import ChatFormat

        return ChatFormat.load(self._settings.model) if self._settings.model else None

    def _group(self, responses: Sequence[tuple[Problem, Any, Sequence[int]]]) -> Group:
        problem, limit = responses[0][0], self._settings.max_tokens or sys.maxsize
        # TRL applies the chat template only to messages.
        prefix = OPEN * problem.question.endswith(OPEN)
        if self._chat and problem.conversational:
            prefix = self._chat.prompt(problem.messages).reply_prefix
        ungraded = [self._response(completion, tuple(ids), limit) for _, completion, ids in responses]
        verifier = MathVerifier(self._settings.extract)
        return grade_group(verifier, UngradedGroup(problem, ungraded, limit, reply_prefix=prefix))

    def _response(self, completion: Any, ids: tuple[int, ...], token_limit: int) -> Response:
        if chat := self._chat:
            return Response(ids, chat.decode(ids), bool(ids) and ids[-1] in chat.stop_ids)
        return Response(ids, _text(completion), len(ids) < token_limit)


def _text(completion: str | Sequence[Mapping[str, Any]]) -> str:
    """Return a completion's text, with any thinking that TRL has parsed out of it put back."""
    if isinstance(completion, str):
        return completion
    thinking, reply = completion[-1].get("reasoning_content"), completion[-1].get("content") or ""
    return f"{OPEN}{thinking}{CLOSE}{reply}" if thinking else reply
