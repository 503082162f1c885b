"""Which problems a step samples next, and how many."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tersely.config.schema import TrainConfig
from tersely.problems.stream import ProblemStream
from tersely.seeds import derive_seed
from tersely.types import Group, Problem


class Feed:
    def __init__(self, problems: Sequence[Problem], config: TrainConfig) -> None:
        self._config = config
        self._count = len(problems)
        self._stream = ProblemStream(problems, config.seed)
        self._keep_rate = 1.0
        self._streaks: dict[str, int] = {}  # all-right results in a row; all-wrong ones count down
        self._wakes: dict[str, int] = {}  # the epoch at which a resting problem returns

    def take(self, step: int, missing: int) -> tuple[list[Problem], list[int]]:
        """Problems and their seeds: enough to fill the batch at the recent keep rate, two batches at most."""
        count = math.ceil(min(missing / max(self._keep_rate, 1e-3), 2 * self._config.prompts))
        problems: list[Problem] = []
        seeds = []
        while len(problems) < count:
            position = self._stream.position
            (problem,) = self._stream.take(1)
            if self._wakes.get(problem.id, 0) <= position // self._count:
                problems.append(problem)
                seeds.append(derive_seed(self._config.seed, step, position))
        return problems, seeds

    def observe(self, groups: Sequence[Group], passed: Sequence[bool]) -> None:
        self._keep_rate = (self._keep_rate + sum(passed) / len(passed)) / 2
        for group in groups if self._config.rest_after else ():
            name = group.problem.id
            outcome = (group.successes == len(group.rollouts)) - (group.successes == 0)
            streak = self._streaks.pop(name, 0)
            if outcome:
                self._streaks[name] = streak + outcome if streak * outcome > 0 else outcome
            if abs(self._streaks.get(name, 0)) >= (self._config.rest_after or 0):
                self._wakes[name] = (self._stream.position - 1) // self._count + 1 + self._config.rest_epochs

    @property
    def resting(self) -> int:
        return sum(epoch > self._stream.position // self._count for epoch in self._wakes.values())

    def state(self) -> dict[str, Any]:
        rests = {"streaks": dict(self._streaks), "wakes": dict(self._wakes)}
        return {"position": self._stream.position, "keep_rate": self._keep_rate, **rests}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._stream.position, self._keep_rate = state["position"], state["keep_rate"]
        self._streaks, self._wakes = dict(state["streaks"]), dict(state["wakes"])
