"""Everything around the step: the schedule, logs, evaluation, checkpoints and the export."""

import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import fmean
from typing import Any, Protocol

from tersely.config.schema import RunConfig
from tersely.engines.learner import Trainable
from tersely.errors import InputError, ServiceError
from tersely.evaluation.statistics import Evaluation
from tersely.runs.files import whole_folder
from tersely.runs.folder import METRICS, ROLLOUTS, RunFolder
from tersely.runs.progress import report_step
from tersely.training.interrupts import deferred_interrupts

log = logging.getLogger(__name__)

Metrics = Mapping[str, Any]

_STEPS_BETWEEN_WARNINGS = 20


class Record(Protocol):
    def metrics(self) -> dict[str, Any]: ...

    def rollouts(self) -> Iterable[Mapping[str, Any]]: ...


class Step(Protocol):
    def __call__(self, step: int, lr: float) -> Record: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


@dataclass
class Loop:
    """`evaluate` measures the present weights, given the step number. `diagnose` yields (topic, warning)."""

    config: RunConfig
    folder: RunFolder
    learner: Trainable
    step: Step
    steps: int
    token_budget: int | None = None
    evaluate: Callable[[int], Evaluation] | None = None
    diagnose: Callable[[Sequence[Metrics]], Iterable[tuple[str, str]]] = lambda _: ()

    def run(self, done: int, *, evaluate_first: bool = True) -> None:
        """Train from step `done + 1` to the end, then export the model."""
        history = self.folder.metrics()
        warned: dict[str, int] = {}
        if done == 0 and evaluate_first:
            self._evaluate(0)
        with deferred_interrupts() as interrupted:
            while self._steps_left(done, history) > 0:
                with self._saving_on_failure(done):
                    record, seconds = self._take_step(done + 1)
                done += 1
                history.append(self._log(done, record, seconds, history))
                left = self._steps_left(done, history)
                pace = fmean(row["seconds"] for row in history[-5:])
                report_step(history[-1], done + math.ceil(left), left * pace)
                self._warn(history, warned)
                stop = interrupted.is_set()
                if left <= 0 or stop or done % self.config.save_every == 0:
                    self._save(done, self.step.state())
                if stop:
                    log.info("Step %d is saved. Run the same command with --resume to go on.", done)
                    raise KeyboardInterrupt
        with whole_folder(self.folder.model) as draft:
            self.learner.export(draft)

    def _rate(self, number: int) -> float:
        return self.config.lr * min(1.0, number / (self.config.warmup_steps + 1))

    def _take_step(self, number: int) -> tuple[Record, float]:
        start = time.perf_counter()
        record = self.step(number, self._rate(number))
        self.folder.append(ROLLOUTS, record.rollouts())
        return record, time.perf_counter() - start

    def _save(self, done: int, state: Mapping[str, Any]) -> None:
        self.folder.save_checkpoint(done, state, self.learner.save, self.config.keep_checkpoints)

    @contextmanager
    def _saving_on_failure(self, done: int) -> Iterator[None]:
        """A reward or a critic that fails before any update costs none of the steps before."""
        state, updates = self.step.state(), self.learner.updates
        try:
            yield
        except (InputError, ServiceError):
            if done and self.learner.updates == updates:
                self._save(done, state)
            raise

    def _log(self, number: int, record: Record, seconds: float, history: Sequence[Metrics]) -> dict[str, Any]:
        metrics = {"step": number, "seconds": seconds, "lr": self._rate(number), **record.metrics()}
        every = self.config.eval_every
        if self._steps_left(number, [*history, metrics]) <= 0 or (every and number % every == 0):
            metrics |= self._evaluate(number)
        self.folder.append(METRICS, [metrics])
        return metrics

    def _steps_left(self, done: int, history: Sequence[Metrics]) -> float:
        """An estimate under a token budget, but 0 exactly when the run is over."""
        left: float = self.steps - done
        if self.token_budget and history:
            unspent = self.token_budget - sum(row["sampled_tokens"] for row in history)
            left = min(left, unspent / history[-1]["sampled_tokens"])
        return max(left, 0)

    def _evaluate(self, number: int) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        result = self.evaluate(number)
        log.info(
            "Evaluation at step %d: accuracy %.1f%%, %.1f tokens",
            number,
            100 * result.pass_at_1,
            result.mean_tokens,
        )
        return {"eval_pass_at_1": result.pass_at_1, "eval_mean_tokens": result.mean_tokens}

    def _warn(self, history: Sequence[Metrics], warned: dict[str, int]) -> None:
        step = history[-1]["step"]
        if history[-1]["skipped_updates"]:
            log.warning("Step %d skipped an update whose gradient was not finite. Try a lower --lr.", step)
        for topic, message in self.diagnose(history):
            if topic not in warned or step - warned[topic] >= _STEPS_BETWEEN_WARNINGS:
                warned[topic] = step
                log.warning(message)
