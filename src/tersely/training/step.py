"""The one training step. A recipe fills its six slots; nothing here asks which recipe runs."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tersely.config.schema import TrainConfig
from tersely.engines.chat_models.chat_model import ChatModels
from tersely.engines.learner import Learner
from tersely.engines.policy import Policy
from tersely.methods.rewards import score_groups
from tersely.problems.stream import ProblemStream
from tersely.runs.progress import progress_bar
from tersely.seeds import derive_seed
from tersely.training.record import StepRecord
from tersely.training.updates import run_updates
from tersely.training.workbench import StepWorkbench
from tersely.types import Group, Problem


class ReinforcementStep:
    def __init__(
        self, config: TrainConfig, problems: Sequence[Problem], policy: Policy, learner: Learner
    ) -> None:
        self._config = config
        self._stream = ProblemStream(problems, config.seed)
        self._policy = policy
        self._learner = learner
        self._chat_models = ChatModels(learner.hardware, config.sampler, policy)
        self._keep_rate = 1.0

    def __call__(self, step: int, lr: float) -> StepRecord:
        config = self._config
        record = StepRecord(step, config)
        workbench = StepWorkbench(self._policy, self._chat_models, config.sampling, record.counts)
        for _ in range(config.max_rounds):
            with record.timing("sampling"):
                groups = self._sample(step, self._round_size(config.prompts - len(record.kept)))
                record.add_sampled(groups)
            with record.timing("refining"):
                groups = [self._policy.cut(group, config.limit.tokens(group)) for group in groups]
                groups = config.refiner.refine(groups, workbench)
            with record.timing("scoring"):
                groups = score_groups(groups, config.rewards, workbench)
                passed = [config.filter.keep(group) for group in groups]
            record.add_scored(groups, passed)
            self._keep_rate = (self._keep_rate + sum(passed) / len(passed)) / 2
            if len(record.kept) == config.prompts:
                break

        record.advantages = config.advantage.compute(record.kept) if record.kept else []
        with record.timing("learning"):
            record.updates = run_updates(self._learner, record.kept, record.advantages, config, lr)
        with record.timing("syncing"):
            self._policy.sampler.load_weights(self._learner.weights())
        return record

    def state(self) -> dict[str, Any]:
        return {"position": self._stream.position, "keep_rate": self._keep_rate}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._stream.position, self._keep_rate = state["position"], state["keep_rate"]

    def _round_size(self, missing: int) -> int:
        """Enough problems to fill the batch at the recent keep rate, and at most two batches."""
        return math.ceil(min(missing / max(self._keep_rate, 1e-3), 2 * self._config.prompts))

    def _sample(self, step: int, count: int) -> Sequence[Group]:
        config = self._config
        seeds = [derive_seed(config.seed, step, self._stream.position + offset) for offset in range(count)]
        with progress_bar("Sampling", count * config.group_size) as advance:
            return self._policy.attempt(
                self._stream.take(count),
                seeds,
                config.group_size,
                config.max_tokens,
                config.sampling,
                advance,
            )
