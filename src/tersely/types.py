"""The values that pass between the parts of a training step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, TypedDict

if TYPE_CHECKING:
    from torch import Tensor

ExtractMode = Literal["committed", "last-number"]
Control = Literal["brief", "cut", "forced"]
Origin = Literal["sampled", "refined"]
Status = Literal["correct", "wrong", "no_answer", "cut_off", "timeout", "error"]

UNKNOWN_TOKEN = -1  # stands in where only the number of tokens is known


class Message(TypedDict):
    role: str
    content: str


@dataclass(frozen=True, slots=True)
class Problem:
    """One usable row of the data. `columns` is the row as read; `conversational` says it held messages.

    With `choices`, the gold is a letter. A number within the share `tolerance` of the gold is right.
    """

    id: str
    messages: tuple[Message, ...]
    gold: str
    solution: str | None = None
    columns: Mapping[str, Any] = field(default_factory=dict)
    conversational: bool = False
    choices: tuple[str, ...] = ()
    tolerance: float = 0.0
    teacher_trace: tuple[str, ...] | None = None

    @property
    def question(self) -> str:
        return next(turn["content"] for turn in reversed(self.messages) if turn["role"] == "user")


@dataclass(frozen=True, slots=True)
class Grade:
    """The grader's verdict. A time-out or an error is not correct, but is told apart from a wrong answer."""

    status: Status
    answer: str | None = None

    @property
    def correct(self) -> bool:
        return self.status == "correct"


@dataclass(frozen=True, slots=True)
class Rollout:
    """One graded response. `token_ids` are the sampled ids, stop token included. `notes` go to the log."""

    token_ids: tuple[int, ...]
    text: str
    grade: Grade
    log_probs: tuple[float, ...] | None = None
    origin: Origin = "sampled"
    notes: Mapping[str, Any] = field(default_factory=dict)

    @property
    def tokens(self) -> int:
        return len(self.token_ids)

    @property
    def correct(self) -> bool:
        return self.grade.correct

    @property
    def cut_off(self) -> bool:
        return self.grade.status == "cut_off"


@dataclass(frozen=True, slots=True)
class Group:
    """The responses to one problem.

    `solve_rate` is measured on the first samples, before any tighter limit or refinement.
    `terms` holds each named reward, weighted, with one value a response.
    `reply_prefix` is what the chat template writes after the last message, such as an opening think tag.
    """

    problem: Problem
    prompt_ids: tuple[int, ...]
    rollouts: tuple[Rollout, ...]
    limit: int
    solve_rate: float
    seed: int = 0
    reply_prefix: str = ""
    terms: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    @property
    def rewards(self) -> list[float]:
        return [sum(term[row] for term in self.terms.values()) for row in range(len(self.rollouts))]

    @property
    def successes(self) -> int:
        return sum(rollout.correct for rollout in self.rollouts)


@dataclass(frozen=True, slots=True)
class Example:
    """One response as the learner and the loss see it. Tensors hold one value a response token.

    `weight` multiplies the sum of the token losses. It is set over the whole update, so the split into
    micro-batches cannot change the gradient. `old_log_probs` is None while the policy is still the one
    that sampled.
    """

    prompt_ids: tuple[int, ...]
    token_ids: tuple[int, ...]
    advantage: float = 1.0
    weight: float = 1.0
    origin: Origin = "sampled"
    sampler_log_probs: Tensor | None = None
    old_log_probs: Tensor | None = None
    reference_log_probs: Tensor | None = None


@dataclass(frozen=True, slots=True)
class TokenScores:
    """What the policy makes of a response now, one value a token, with gradients."""

    log_probs: Tensor
    entropy: Tensor | None = None


@dataclass(frozen=True, slots=True)
class Plan:
    """What a part can know of a run before any weights load."""

    problems: Sequence[Problem]
    max_tokens: int


def solve_rate(rollouts: Sequence[Rollout]) -> float:
    return sum(rollout.correct for rollout in rollouts) / len(rollouts)


def response_row(problem: Problem, rollout: Rollout) -> dict[str, Any]:
    """The fields that rollouts.jsonl and samples.jsonl share."""
    return {
        "id": problem.id,
        "problem": problem.question,
        "gold": problem.gold,
        "response": rollout.text,
        "tokens": rollout.tokens,
        "correct": rollout.correct,
        "status": rollout.grade.status,
        "answer": rollout.grade.answer,
    }


def describe_control(kind: str, limit: int | None) -> str:
    names = {"brief": "told to be brief", "cut": f"cut at {limit}", "forced": f"forced to answer at {limit}"}
    return names[kind]
