"""The `Workbench` that a step lends to its parts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from tersely.chat.models import ChatModelSettings, Question, Reply
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Message, Rollout
from tersely.inference.sampler import Request
from tersely.inference.settings import Sampling
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.grading import UngradedGroup, grade_groups
from tersely.rollout.policy import Task, TokenPolicy

Attempts = Sequence[tuple[Group, Sequence[Message]]]


class StepWorkbench:
    """Serves the parts for one batch. `counts` holds the metrics that they have counted."""

    def __init__(
        self,
        policy: TokenPolicy,
        models: ChatModels,
        sampling: Sampling,
        memory: dict[str, Any] | None = None,
    ) -> None:
        self.memory = {} if memory is None else memory
        self.counts: Counter[str] = Counter()
        self._policy = policy
        self._models = models
        self._sampling = sampling
        self._calls = 0

    def retry(self, attempts: Attempts, writer: ChatModelSettings | None = None) -> list[Rollout | None]:
        self._calls += 1
        tasks = {
            i: Task(replace(g.problem, messages=tuple(chat)), derive_seed(g.seed, self._calls, i), 1, g.limit)
            for i, (g, chat) in enumerate(attempts)
        }
        found = self._written_by(writer, attempts, tasks) if writer else self._sampled(tasks)
        # They will be trained under the original prompt, where the sampler's log-probs mean nothing.
        refined = {i: replace(g.rollouts[0], log_probs=None, origin="refined") for i, g in found.items()}
        self.count("sampled_tokens", sum(rollout.tokens for rollout in refined.values()))
        return [refined.get(index) for index in tasks]

    def carry_on(self, beginnings: Sequence[tuple[Group, str, int]]) -> list[str]:
        chat, requests = self._policy.chat, []
        for index, (group, text, most) in enumerate(beginnings):
            begun = chat.encode(text)[: group.limit - 1]  # only the token limit is sure to fit the context
            requests.append(Request(group.prompt_ids + begun, 1, min(most, group.limit - len(begun)), index))
        added = [own.token_ids for (own,) in self._policy.sampler.generate(requests, Sampling(temperature=0))]
        self.count("sampled_tokens", sum(map(len, added)))
        return [chat.decode(token_ids) for token_ids in added]

    def ask(self, model: ChatModelSettings, questions: Sequence[Question]) -> list[Reply]:
        replies = self._models.ask(model, questions)
        if model.model is None:
            self.count("sampled_tokens", sum(reply.tokens for reply in replies))
        return replies

    def fits(self, model: ChatModelSettings, messages: Sequence[Message]) -> bool:
        return self._models[model].fits(self._policy.chat.settings.apply(messages))

    def count(self, metric: str, amount: int = 1) -> None:
        self.counts[metric] += amount

    def note(self, rollout: Rollout, **fields: Any) -> None:
        cast(dict[str, Any], rollout.notes).update(fields)

    def _sampled(self, tasks: dict[int, Task]) -> dict[int, Group]:
        room = self._policy.chat.room_after
        fitting = {
            i: task
            for i, task in tasks.items()
            if room(task.problem.messages, task.problem.tools) >= task.token_limit
        }
        return dict(zip(fitting, self._policy.sample([*fitting.values()], self._sampling), strict=True))

    def _written_by(
        self, writer: ChatModelSettings, attempts: Attempts, tasks: dict[int, Task]
    ) -> dict[int, Group]:
        told = self._policy.chat.settings.apply
        replies = self._models[writer].ask(
            [Question(told(t.problem.messages), t.seed, tools=t.problem.tools) for t in tasks.values()]
        )
        written = {}
        for index, ((group, _), reply) in enumerate(zip(attempts, replies, strict=True)):
            if reply.fault is None:
                response = self._policy.retokenise(reply.text, group, finished=reply.finished)
                written[index] = UngradedGroup.like(group, [response])
        return dict(zip(written, grade_groups(self._policy.grader, written.values()), strict=True))
