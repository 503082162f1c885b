"""The controller of `shorten`, which carries out what its `ControllerState` decides."""

import logging
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tersely.config.schema import ShortenConfig
from tersely.evaluation.stored import StoredEvaluation
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.forecast import Forecaster
from tersely.storage.files import link_files, whole_folder
from tersely.trainer.metrics import StepResult
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.run import OpenRun
from tersely.trainer.saving import publish, save_unrounded

log = logging.getLogger(__name__)


@dataclass
class Controller:
    """Wraps the training step, sets its token limit, and rolls the learner back when accuracy falls.

    It keeps the best model so far as the run's model, and under candidates/ what it may go back to.
    """

    config: ShortenConfig
    run: OpenRun
    step: ReinforcementStep
    forecaster: Forecaster
    decisions: ControllerState = field(init=False)

    def __call__(self, step: int, lr: float) -> StepResult:
        self._discard_candidates()
        self.step.set_token_limit(self.decisions.limit)
        return self.step(step, lr)

    def state(self) -> dict[str, Any]:
        return {**self.step.state(), "course": self.decisions.record()}

    def restore(self, state: Mapping[str, Any]) -> None:
        self.step.restore(state)
        self.decisions = ControllerState.from_record(state["course"])

    @property
    def finished(self) -> bool:
        return self.decisions.finished

    def steer(self, step: int, *, last: bool) -> None:
        """Act on the validation after `step`."""
        evaluation = StoredEvaluation(self.run.folder.evaluation(step))
        lengths = evaluation.lengths
        if step == 0:
            most = self.config.token_limit
            # A teacher does the shortening itself, and a tight limit would only hide the ends of responses.
            self.decisions = ControllerState(most, most, most)
            if not self.config.teacher:
                # The goal is a cut of the original's length, and the run may start from a shorter model.
                kept = (1 - self.config.goal.cut / 100) * self.forecaster.original_length
                self.decisions = ControllerState.begin(
                    lengths, 1 - kept / evaluation.result.mean_tokens, most
                )
            for doubt in self.forecaster.doubts():
                log.warning(doubt)
            log.info("The token limit starts at %d.", self.decisions.limit)
            self._save_safe_state()
            return

        # The room is needed for what is written next. A resume can start from the last validation.
        self.run.folder.drop_checkpoints(self.config.keep_checkpoints - 1, self._validated)
        candidate = self.decisions.advance(step, self.forecaster.forecast(evaluation), lengths, last=last)
        log.info(f"Against the original: {candidate.forecast}; {candidate.action}.")
        if candidate in self.decisions.kept:
            prepared, model = self.run.prepared, self.run.folder.candidate("model", step)
            save_unrounded(self.run.learner, prepared.original, prepared.chat, model)
            if candidate == self.decisions.best:
                publish(model, prepared.original, self.config.export.dtype, self.run.folder)
        if candidate.forecast.fell:
            self.run.learner.restore(self._safe_state)
            self.step.sync_weights()
        elif not self.finished:
            self._save_safe_state()

    def save(self, step: int, state: Mapping[str, Any]) -> None:
        """Save a checkpoint. After a validation the learner is in its safe state, whose files are linked."""
        fell = bool(self.decisions.candidates) and self.decisions.candidates[-1].forecast.fell
        is_safe = step == self._validated and (fell or not self.finished)
        write = partial(link_files, self._safe_state) if is_safe else self.run.learner.save
        self.run.folder.save_checkpoint(step, state, write, self.config.keep_checkpoints, self._validated)

    def free_disk(self) -> None:
        """Delete all but the last checkpoint and the candidates that compete, once training is over."""
        self.run.folder.drop_checkpoints(1)
        self._discard_candidates()

    @property
    def _validated(self) -> int | None:
        """The step of the latest validation, whose checkpoint shares its files with the safe state."""
        return self.decisions.candidates[-1].step if self.decisions.candidates else None

    @property
    def _safe_state(self) -> Path:
        return self.run.folder.candidate("state", self.decisions.safe_step)

    def _save_safe_state(self) -> None:
        with whole_folder(self._safe_state) as draft:
            self.run.learner.save(draft)

    def _discard_candidates(self) -> None:
        """Delete what is no longer needed. Only at a step's start is the last checkpoint sure to agree."""
        models = [self.run.folder.candidate("model", candidate.step) for candidate in self.decisions.kept]
        for path in set(self.run.folder.candidates.iterdir()) - {self._safe_state, *models}:
            shutil.rmtree(path)
