"""The one training step. A recipe fills its six slots; nothing here asks which recipe runs."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from tersely.config.schema import TrainConfig
from tersely.engines.chat_models.chat_model import ChatModels
from tersely.engines.learner import Trainable
from tersely.engines.policy import Policy
from tersely.methods.rewards import score_groups
from tersely.training.feed import Feed
from tersely.training.record import StepRecord
from tersely.training.updates import run_updates
from tersely.training.workbench import StepWorkbench
from tersely.types import Group, Problem


class ReinforcementStep:
    def __init__(
        self, config: TrainConfig, problems: Sequence[Problem], policy: Policy, learner: Trainable
    ) -> None:
        self._config = config
        self._feed = Feed(problems, config)
        self._policy = policy
        self._learner = learner
        self._chat_models = ChatModels(learner.hardware, config.sampler, policy)
        self._state = self._feed.state()
        self._ahead: StepRecord | None = None

    def __call__(self, step: int, lr: float) -> StepRecord:
        config = self._config
        record, self._ahead = self._ahead or self._collect(step), None
        self._state = self._feed.state()  # a batch that was sampled ahead is sampled again on resume
        with ThreadPoolExecutor(1) as aside:
            ahead = aside.submit(self._collect, step + 1) if config.overlap and step < config.steps else None
            record.advantages = config.advantage.compute(record.kept) if record.kept else []
            with record.timing("learning"):
                record.updates = run_updates(self._learner, record.kept, record.advantages, config, lr)
            self._ahead = ahead.result() if ahead else None
        with record.timing("syncing"):
            self._policy.sampler.load_weights(self._learner.weights())
        return record

    def set_limit(self, max_tokens: int) -> None:
        if max_tokens != self._config.max_tokens:
            self._config = self._config.model_copy(update={"max_tokens": max_tokens})
            self._forget_ahead()

    def take_weights(self) -> None:
        """For when the learner's weights were changed from outside."""
        self._forget_ahead()
        self._policy.sampler.load_weights(self._learner.weights())

    def state(self) -> dict[str, Any]:
        return self._state

    def restore(self, state: Mapping[str, Any]) -> None:
        self._feed.restore(state)
        self._state = dict(state)

    def _forget_ahead(self) -> None:
        self._ahead = None
        self._feed.restore(self._state)

    def _collect(self, step: int) -> StepRecord:
        config = self._config
        record = StepRecord(step, config, self._learner.ranks)
        workbench = StepWorkbench(self._policy, self._chat_models, config.sampling, record.counts)
        record.notes = workbench.notes
        for _ in range(config.max_rounds):
            with record.timing("sampling"):
                groups = self._sample(step, config.prompts - len(record.kept))
                record.add_sampled(groups)
            with record.timing("refining"):
                groups = [self._policy.cut(group, config.limit.tokens(group)) for group in groups]
                groups = config.refiner.refine(groups, workbench)
            with record.timing("scoring"):
                groups = score_groups(groups, config.rewards, workbench)
                passed = [config.filter.keep(group) for group in groups]
            record.add_scored(groups, passed)
            self._feed.observe(groups, passed)
            if len(record.kept) == config.prompts:
                break
        workbench.count("problems_resting", self._feed.resting)
        return record

    def _sample(self, step: int, missing: int) -> Sequence[Group]:
        config = self._config
        problems, seeds = self._feed.take(step, missing)
        return self._policy.attempt(problems, seeds, config.group_size, config.max_tokens, config.sampling)
