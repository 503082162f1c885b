"""Running the step's two halves in turn, or with `overlap` side by side, and syncing the weights."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from typing import Any

from tersely.config.schema import TrainConfig
from tersely.core.values import Problem
from tersely.learner.learner import Trainable
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.workbench import StepWorkbench
from tersely.trainer.batch import Batch
from tersely.trainer.metrics import StepResult
from tersely.trainer.problem_stream import ProblemStream
from tersely.trainer.step import collect_batch, learn_from


class ReinforcementStep:
    """Holds what lasts from step to step: the problem stream, the parts' memory, and any batch ahead."""

    def __init__(
        self, config: TrainConfig, problems: Sequence[Problem], policy: TokenPolicy, learner: Trainable
    ) -> None:
        self._config = config
        self._problems = ProblemStream(problems, config)
        self._policy = policy
        self._learner = learner
        self._chat_models = ChatModels(learner.hardware, config.sampler, policy)
        self._memory: dict[str, Any] = {}
        self._state = self._snapshot()
        self._ahead: Future[Batch] | None = None  # its failure is the next step's, so this one is kept

    def __call__(self, step: int, lr: float) -> StepResult:
        config = self._config
        batch, self._ahead = self._ahead.result() if self._ahead else self._collect(step), None
        self._state = self._snapshot()  # a batch that was sampled ahead is sampled again on resume
        with ThreadPoolExecutor(1) as aside:
            if config.overlap and step < config.steps:
                self._ahead = aside.submit(self._collect, step + 1)
            result = learn_from(batch, config, self._learner, self._policy.chat, lr)
        with batch.timing("syncing"):
            if config.teacher and config.teacher.refreshes_after(step):
                self._learner.refresh_teacher()
            self._policy.sampler.load_weights(self._learner.weights())
        return result

    def set_token_limit(self, max_tokens: int) -> None:
        if max_tokens != self._config.max_tokens:
            self._config = self._config.model_copy(update={"max_tokens": max_tokens})
            self.restore(self._state)

    def sync_weights(self) -> None:
        """Give the sampler the learner's weights, after something other than a step has changed them."""
        self.restore(self._state)
        self._policy.sampler.load_weights(self._learner.weights())

    def state(self) -> dict[str, Any]:
        return self._state

    def restore(self, state: Mapping[str, Any]) -> None:
        """Wind the problem stream and the memory to a saved state, and drop any batch sampled ahead."""
        self._problems.restore(state)
        self._memory = deepcopy(state.get("memory", {}))
        self._state, self._ahead = dict(state), None

    def _snapshot(self) -> dict[str, Any]:
        return self._problems.state() | {"memory": deepcopy(self._memory)}

    def _collect(self, step: int) -> Batch:
        workbench = StepWorkbench(self._policy, self._chat_models, self._config.sampling, self._memory)
        batch = collect_batch(step, self._config, self._problems, self._policy, workbench)
        workbench.count("problems_resting", self._problems.resting)
        return batch
