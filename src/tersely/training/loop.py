"""Everything around the step: the schedule, logs, evaluation and checkpoints."""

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
from tersely.runs.folder import METRICS, ROLLOUTS, RunFolder
from tersely.runs.progress import report_step
from tersely.training.interrupts import deferred_interrupts
from tersely.training.trackers import tracking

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


class Guide(Protocol):
    """Acts on each evaluation. What it does is saved at once, so that a resumed run never undoes it."""

    @property
    def finished(self) -> bool: ...

    def steer(self, step: int, *, last: bool) -> None: ...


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
    guide: Guide | None = None

    def run(self, done: int, *, evaluate_first: bool = True) -> None:
        """Train from step `done + 1` to the end."""
        history = self.folder.metrics()
        warned: dict[str, int] = {}
        if done == 0 and evaluate_first:
            self._evaluate(0, last=False)
        with deferred_interrupts() as interrupted, tracking(self.config, self.folder.path, done) as track:
            while self._steps_left(done, history) > 0:
                with self._saving_on_failure(done):
                    record, seconds = self._take_step(done + 1)
                done += 1
                history.append(self._log(done, record, seconds, history))
                track(history[-1])
                left = self._steps_left(done, history)
                pace = fmean(row["seconds"] for row in history[-5:])
                report_step(history[-1], done + math.ceil(left), left * pace)
                self._warn(history, warned)
                stop = interrupted.is_set()
                steered = self.guide and "eval_pass_at_1" in history[-1]
                if left <= 0 or stop or steered or done % self.config.save_every == 0:
                    self._save(done, self.step.state())
                if stop:
                    log.info("Step %d is saved. Run the same command with --resume to go on.", done)
                    raise KeyboardInterrupt
        if "eval_pass_at_1" not in history[-1]:  # resumed with no steps left, to end early
            self._evaluate(done, last=True)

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
        last = self._steps_left(number, [*history, metrics]) <= 0
        if last or (every and number % every == 0):
            metrics |= self._evaluate(number, last=last)
        self.folder.append(METRICS, [metrics])
        return metrics

    def _steps_left(self, done: int, history: Sequence[Metrics]) -> float:
        """An estimate under a token budget, but 0 exactly when the run is over."""
        if self.guide and self.guide.finished:
            return 0
        left: float = self.steps - done
        if self.token_budget and history:
            unspent = self.token_budget - sum(row["sampled_tokens"] for row in history)
            left = min(left, unspent / history[-1]["sampled_tokens"])
        return max(left, 0)

    def _evaluate(self, number: int, *, last: bool) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        result = self.evaluate(number)
        log.info(
            f"Evaluation at step {number}: accuracy {result.pass_at_1:.1%}, {result.mean_tokens:.1f} tokens"
        )
        if self.guide:
            self.guide.steer(number, last=last)
        return {"eval_pass_at_1": result.pass_at_1, "eval_mean_tokens": result.mean_tokens}

    def _warn(self, history: Sequence[Metrics], warned: dict[str, int]) -> None:
        step = history[-1]["step"]
        if history[-1]["skipped_updates"]:
            log.warning("Step %d skipped an update whose gradient was not finite. Try a lower --lr.", step)
        for topic, message in self.diagnose(history):
            if topic not in warned or step - warned[topic] >= _STEPS_BETWEEN_WARNINGS:
                warned[topic] = step
                log.warning(message)
