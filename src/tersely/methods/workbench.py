"""What a part may ask of the run."""

from collections.abc import Sequence
from typing import Any, Protocol

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.types import Group, Message, Rollout


class Workbench(Protocol):
    def retry(
        self, attempts: Sequence[tuple[Group, Sequence[Message]]], writer: ChatModelSettings | None = None
    ) -> list[Rollout | None]:
        """An answer to each conversation, held to its group's limit and graded by its gold.

        The policy writes them, or else `writer`. None stands for a call that failed or did not fit.
        """

    def ask(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]: ...

    def fits(self, model: ChatModelSettings, messages: Sequence[Message]) -> bool:
        """Whether the model's context holds the conversation and a reply of its `max_tokens`."""

    def count(self, metric: str, amount: int = 1) -> None:
        """Add to a figure of this step in metrics.jsonl."""

    def note(self, rollout: Rollout, **fields: Any) -> None:
        """Add fields to a response's row in rollouts.jsonl."""
