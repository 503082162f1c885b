"""What the step lends to its parts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tersely.chat import ChatModelSettings, Question, Reply
from tersely.engines.chat_models.chat_model import ChatModels
from tersely.engines.policy import Policy
from tersely.engines.sampler import Request
from tersely.engines.settings import Sampling
from tersely.seeds import derive_seed
from tersely.types import Group, Message, Rollout

Attempts = Sequence[tuple[Group, Sequence[Message]]]


class StepWorkbench:
    def __init__(self, policy: Policy, models: ChatModels, sampling: Sampling, counts: Counter[str]) -> None:
        self._policy = policy
        self._models = models
        self._sampling = sampling
        self._counts = counts
        self.notes: dict[int, dict[str, Any]] = {}  # by the response's id(), since equal ones may differ here
        self._calls = 0

    def retry(self, attempts: Attempts, writer: ChatModelSettings | None = None) -> list[Rollout | None]:
        self._calls += 1
        seeds = [derive_seed(group.seed, self._calls, index) for index, (group, _) in enumerate(attempts)]
        found = self._written_by(writer, attempts, seeds) if writer else self._sampled(attempts, seeds)
        self.count("sampled_tokens", sum(rollout.tokens for rollout in found.values()))
        # They will be trained under the original prompt, where the sampler's log-probs mean nothing.
        refined = {i: replace(rollout, log_probs=None, origin="refined") for i, rollout in found.items()}
        return [refined.get(index) for index in range(len(attempts))]

    def ask(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]:
        replies = self._models[model].ask(questions)
        if model.model is None:
            self.count("sampled_tokens", sum(reply.tokens for reply in replies))
        return replies

    def fits(self, model: ChatModelSettings, messages: Sequence[Message]) -> bool:
        return self._models[model].fits(messages)

    def count(self, metric: str, amount: int = 1) -> None:
        self._counts[metric] += amount

    def note(self, rollout: Rollout, **fields: Any) -> None:
        self.notes.setdefault(id(rollout), {}).update(fields)

    def _sampled(self, attempts: Attempts, seeds: Sequence[int]) -> dict[int, Rollout]:
        chat = self._policy.chat
        prompts = [chat.prompt(messages) for _, messages in attempts]
        requests = {
            index: Request(prompt.token_ids, 1, group.limit, seeds[index])
            for index, ((group, _), prompt) in enumerate(zip(attempts, prompts, strict=True))
            if chat.context_length is None or len(prompt.token_ids) + group.limit <= chat.context_length
        }
        answers = self._policy.sampler.generate(list(requests.values()), self._sampling)
        return {
            index: self._policy.rollout(completion, attempts[index][0].problem, prompts[index])
            for index, (completion,) in zip(requests, answers, strict=True)
        }

    def _written_by(
        self, writer: ChatModelSettings, attempts: Attempts, seeds: Sequence[int]
    ) -> dict[int, Rollout]:
        questions = [Question(messages, seed) for (_, messages), seed in zip(attempts, seeds, strict=True)]
        return {
            index: self._policy.adopt(reply.text, attempts[index][0], finished=reply.finished)
            for index, reply in enumerate(self._models[writer].ask(questions))
            if reply.fault is None
        }
