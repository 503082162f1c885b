"""Which problems a step samples next, and how many."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tersely.config.schema import TrainConfig
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem
from tersely.rollout.policy import Task
from tersely.tasks.selection import ShuffledEpochs


class ProblemStream:
    """Deals problems in shuffled epochs, and skips those that are resting because they taught nothing."""

    def __init__(self, problems: Sequence[Problem], config: TrainConfig) -> None:
        self._config = config
        self._count = len(problems)
        self._epochs = ShuffledEpochs(problems, config.seed)
        self._keep_rate = 1.0
        self._streaks: dict[str, int] = {}  # all-right results in a row; all-wrong ones count down
        self._wakes: dict[str, int] = {}  # the epoch at which a resting problem returns

    def take(self, step: int, missing: int, token_limit: int) -> list[Task]:
        """Take enough problems to find `missing` more groups at the recent keep rate, two batches at most."""
        config, tasks = self._config, list[Task]()
        count = math.ceil(min(missing / max(self._keep_rate, 1e-3), 2 * config.prompts))
        while len(tasks) < count:
            position = self._epochs.position
            (problem,) = self._epochs.take(1)
            if self._wakes.get(problem.id, 0) <= position // self._count:
                tasks.append(
                    Task(problem, derive_seed(config.seed, step, position), config.group_size, token_limit)
                )
        return tasks

    def observe(self, groups: Sequence[Group], passed: Sequence[bool]) -> None:
        self._keep_rate = (self._keep_rate + sum(passed) / len(passed)) / 2
        for group in groups if self._config.rest_after else ():
            name = group.problem.id
            outcome = (group.successes == len(group.rollouts)) - (group.successes == 0)
            streak = self._streaks.pop(name, 0)
            if outcome:
                self._streaks[name] = streak + outcome if streak * outcome > 0 else outcome
            if abs(self._streaks.get(name, 0)) >= (self._config.rest_after or 0):
                self._wakes[name] = (self._epochs.position - 1) // self._count + 1 + self._config.rest_epochs

    @property
    def resting(self) -> int:
        return sum(epoch > self._epochs.position // self._count for epoch in self._wakes.values())

    def state(self) -> dict[str, Any]:
        rests = {"streaks": dict(self._streaks), "wakes": dict(self._wakes)}
        return {"position": self._epochs.position, "keep_rate": self._keep_rate, **rests}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._epochs.position, self._keep_rate = state["position"], state["keep_rate"]
        self._streaks, self._wakes = dict(state["streaks"]), dict(state["wakes"])
