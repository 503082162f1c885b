"""What the step lends to a refiner."""

from collections.abc import Sequence
from dataclasses import replace

from tersely.config.schema import TrainConfig
from tersely.engines.policy import Policy
from tersely.engines.sampler import Request
from tersely.seeds import derive_seed
from tersely.training.record import StepRecord
from tersely.types import Group, Message, Rollout


class StepWorkbench:
    def __init__(self, policy: Policy, config: TrainConfig, record: StepRecord) -> None:
        self._policy = policy
        self._config = config
        self._record = record
        self._calls = 0

    def retry(self, attempts: Sequence[tuple[Group, Sequence[Message]]]) -> list[Rollout | None]:
        self._calls += 1
        chat = self._policy.chat
        prompts = [chat.prompt(messages) for _, messages in attempts]
        requests = {
            index: Request(prompt.token_ids, 1, group.limit, derive_seed(group.seed, self._calls, index))
            for index, ((group, _), prompt) in enumerate(zip(attempts, prompts, strict=True))
            if chat.context_length is None or len(prompt.token_ids) + group.limit <= chat.context_length
        }
        answers = self._policy.sampler.generate(list(requests.values()), self._config.sampling)
        rollouts: list[Rollout | None] = [None] * len(attempts)
        for index, (completion,) in zip(requests, answers, strict=True):
            self.count("sampled_tokens", len(completion.token_ids))
            rollout = self._policy.rollout(completion, attempts[index][0].problem, prompts[index])
            # It will be trained under the original prompt, where these log-probs mean nothing.
            rollouts[index] = replace(rollout, log_probs=None, origin="refined")
        return rollouts

    def count(self, metric: str, amount: int = 1) -> None:
        self._record.counts[metric] += amount
