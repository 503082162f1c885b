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
from tersely.core.errors import InputError, ServiceError
from tersely.core.progress import report_step
from tersely.core.values import Measure
from tersely.evaluation.statistics import Evaluation
from tersely.learner.learner import Trainable
from tersely.plugins.user_code import InterruptedInUserCode
from tersely.storage.run_folder import METRICS, ROLLOUTS, Checkpoint, RunFolder
from tersely.trainer.interrupts import deferred_interrupts
from tersely.trainer.trackers import tracking

log = logging.getLogger(__name__)

Metrics = Mapping[str, Any]

_STEPS_BETWEEN_WARNINGS = 20


class Result(Protocol):
    """What a step returns: its rows of metrics.jsonl and rollouts.jsonl."""

    def metrics(self) -> dict[str, Any]: ...

    def rollouts(self) -> Iterable[dict[str, Any]]: ...


class Step(Protocol):
    """One step of training, with the state that a checkpoint saves beside the weights."""

    def __call__(self, step: int, lr: float) -> Result: ...

    def state(self) -> dict[str, Any]: ...

    def restore(self, state: Mapping[str, Any]) -> None: ...


class Steering(Protocol):
    """A controller acts on each evaluation. What it does is saved at once, so no resume undoes it."""

    @property
    def finished(self) -> bool: ...

    def steer(self, step: int, *, last: bool) -> None: ...

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Save the checkpoint in the loop's place, so that tensors which it keeps anyway are written once."""


@dataclass
class Loop:
    """Takes steps until the run is over, and logs, evaluates and saves between them.

    `evaluate` measures the present weights, given the step number. `diagnose` yields (topic, warning).
    `tokens_ahead` estimates what is yet to be sampled outside the steps, from the steps left and the length.
    """

    config: RunConfig
    folder: RunFolder
    learner: Trainable
    step: Step
    steps: int
    token_budget: int | None = None
    evaluate: Callable[[int], Evaluation] | None = None
    diagnose: Callable[[Sequence[Metrics]], Iterable[tuple[str, str]]] = lambda _: ()
    controller: Steering | None = None
    tokens_ahead: Callable[[float, float], float] = lambda *_: 0
    measure: Measure = "accuracy"  # of the training problems

    def run(self, checkpoint: Checkpoint | None, *, evaluate_first: bool = True) -> None:
        """Train from the start, or from the step after the checkpoint, to the end."""
        if checkpoint:
            self.step.restore(checkpoint.state)
        done, history = checkpoint.step if checkpoint else 0, self.folder.metrics()
        warned: dict[str, int] = {}
        if done == 0 and evaluate_first:
            self._evaluate(0, last=False)
        with deferred_interrupts() as interrupted, tracking(self.config, self.folder.path, done) as track:
            while self._steps_left(done, history) > 0:
                with self._saving_on_failure(done):
                    result, seconds = self._take_step(done + 1)
                done += 1
                history.append(self._log(done, result, seconds, history))
                track(history[-1])
                left = self._steps_left(done, history)
                report_step(
                    history[-1], done + math.ceil(left), self._seconds_left(left, history), self.measure
                )
                self._warn(history, warned)
                stop = interrupted.is_set()
                steered = self.controller and "eval_pass_at_1" in history[-1]
                if left <= 0 or stop or steered or done % self.config.save_every == 0:
                    self._save(done, self.step.state())
                if stop:
                    log.info("Step %d is saved. Run the same command with --resume to go on.", done)
                    raise KeyboardInterrupt
        if not history or "eval_pass_at_1" not in history[-1]:  # resumed with no steps left, to end early
            self._evaluate(done, last=True)
            if self.controller:
                self._save(done, self.step.state())

    def _learning_rate(self, number: int) -> float:
        return self.config.lr * min(1.0, number / (self.config.warmup_steps + 1))

    def _take_step(self, number: int) -> tuple[Result, float]:
        start = time.perf_counter()
        result = self.step(number, self._learning_rate(number))
        self.folder.append(ROLLOUTS, ({"step": number} | row for row in result.rollouts()))
        return result, time.perf_counter() - start

    def _save(self, done: int, state: Mapping[str, Any]) -> None:
        if self.controller:
            self.controller.save(done, state)
        else:
            self.folder.save_checkpoint(done, state, self.learner.save, self.config.keep_checkpoints)

    @contextmanager
    def _saving_on_failure(self, done: int) -> Iterator[None]:
        """Save the finished steps if a verifier or a part fails before the next step changes any weight."""
        state, updates = self.step.state(), self.learner.updates
        try:
            try:
                yield
            except SystemExit as exited:  # it would end the run as a success, with no model
                raise InputError(
                    f"A reward or another part of yours called sys.exit({exited.code!r}) in step {done + 1}. "
                    "Remove that call, and add --resume to keep what was trained."
                ) from exited
        except (InputError, ServiceError, InterruptedInUserCode):
            if done and self.learner.updates == updates:
                self._save(done, state)
            raise

    def _log(self, number: int, result: Result, seconds: float, history: Sequence[Metrics]) -> dict[str, Any]:
        """Write the step's row of metrics.jsonl, with an evaluation if one is due.

        Metrics:
            step: The number of the step, from 1.
            seconds: The time that the whole step took, without its evaluation and checkpoint.
            lr: The learning rate of this step, after warm-up.
            eval_pass_at_1: The accuracy on `eval_data`, or in `shorten` on the validation problems. It is
                there only in steps that were evaluated.
            eval_mean_tokens: The mean length of a response in that evaluation.
        """
        metrics = {"step": number, "seconds": seconds, "lr": self._learning_rate(number), **result.metrics()}
        every = self.config.eval_every
        last = self._steps_left(number, [*history, metrics]) <= 0
        if last or (every and number % every == 0):
            try:
                metrics |= self._evaluate(number, last=last)
            except ServiceError:  # the step itself is finished
                self.folder.append(METRICS, [metrics])
                self._save(number, self.step.state())
                raise
        self.folder.append(METRICS, [metrics])
        return metrics

    def _steps_left(self, done: int, history: Sequence[Metrics]) -> float:
        """Count the steps left. Under a token budget it is an estimate, but 0 only when the run is over."""
        if self.controller and self.controller.finished:
            return 0
        left: float = self.steps - done
        if self.token_budget and history:
            unspent = self.token_budget - sum(row["sampled_tokens"] for row in history)
            left = min(left, unspent / history[-1]["sampled_tokens"])
        return max(left, 0)

    def _seconds_left(self, steps: float, history: Sequence[Metrics]) -> float:
        recent = history[-5:]
        sampling, tokens = (
            sum(row.get(key, 0) for row in recent) for key in ("seconds_sampling", "sampled_tokens")
        )
        ahead = self.tokens_ahead(steps, recent[-1]["mean_tokens"]) * sampling / (tokens or 1)
        return float(steps * fmean(row["seconds"] for row in recent) + ahead)

    def _evaluate(self, number: int, *, last: bool) -> dict[str, float]:
        if self.evaluate is None:
            return {}
        result = self.evaluate(number)
        figures = f"{result.measure} {result.pass_at_1:.1%}, {result.mean_tokens:.1f} tokens"
        log.info(f"Evaluation at step {number}: {figures}")
        if self.controller:
            self.controller.steer(number, last=last)
        return {"eval_pass_at_1": result.pass_at_1, "eval_mean_tokens": result.mean_tokens}

    def _warn(self, history: Sequence[Metrics], warned: dict[str, int]) -> None:
        step = history[-1]["step"]
        if history[-1]["skipped_updates"]:
            log.warning("Step %d skipped an update whose gradient was not finite. Try a lower --lr.", step)
        for topic, message in self.diagnose(history):
            if topic not in warned or step - warned[topic] >= _STEPS_BETWEEN_WARNINGS:
                warned[topic] = step
                log.warning(message)
