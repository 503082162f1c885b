"""A training step that is steered by validation problems. It carries out what its `Course` decides."""

import logging
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.config.schema import ShortenConfig
from tersely.engines.learner import Trainable
from tersely.evaluation.prospects import Validation
from tersely.evaluation.stored import StoredEvaluation
from tersely.runs.files import link_folder, whole_folder
from tersely.runs.folder import RunFolder
from tersely.training.course import Course
from tersely.training.record import StepRecord
from tersely.training.step import ReinforcementStep

log = logging.getLogger(__name__)


class GuidedStep:
    """It keeps the best model so far as the run's model, and under candidates/ what it may go back to."""

    course: Course

    def __init__(
        self,
        config: ShortenConfig,
        folder: RunFolder,
        learner: Trainable,
        step: ReinforcementStep,
        validation: Validation,
    ) -> None:
        self._config = config
        self._folder = folder
        self._learner = learner
        self._step = step
        self._validation = validation

    def __call__(self, step: int, lr: float) -> StepRecord:
        self._discard_candidates()
        self._step.set_limit(self.course.limit)
        return self._step(step, lr)

    def state(self) -> dict[str, Any]:
        return {**self._step.state(), "course": self.course.state()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._step.restore(state)
        self.course = Course.from_state(state["course"])

    @property
    def finished(self) -> bool:
        return self.course.finished

    def steer(self, step: int, *, last: bool) -> None:
        """Act on the validation after `step`."""
        evaluation = StoredEvaluation(self._folder.evaluation(step))
        lengths = evaluation.lengths
        if step == 0:
            self.course = Course.begin(lengths, self._config.goal.cut / 100, self._config.max_tokens)
            for doubt in self._validation.doubts():
                log.warning(doubt)
            log.info("The limit starts at %d tokens.", self.course.limit)
            self._save_safe_state()
            return

        check = self.course.advance(step, self._validation.prospect(evaluation), lengths, last=last)
        log.info(f"Against the original: {check.prospect}; {check.action}.")
        if check in self.course.kept:
            with whole_folder(self._folder.candidate("model", step)) as draft:
                self._learner.export(draft)
            link_folder(self._folder.candidate("model", self.course.best.step), self._folder.model)
        if check.prospect.fell:
            self._learner.restore(self._safe_state)
            self._step.take_weights()
        elif not self.course.finished:
            self._save_safe_state()

    @property
    def _safe_state(self) -> Path:
        return self._folder.candidate("state", self.course.safe_step)

    def _save_safe_state(self) -> None:
        with whole_folder(self._safe_state) as draft:
            self._learner.save(draft)

    def _discard_candidates(self) -> None:
        """Only at a step's start, when the last checkpoint is sure to have no more need of them."""
        needed = {
            self._safe_state,
            *(self._folder.candidate("model", check.step) for check in self.course.kept),
        }
        for path in set(self._folder.candidates.iterdir()) - needed:
            shutil.rmtree(path)
