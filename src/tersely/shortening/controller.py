"""The controller of `shorten`, which carries out what its `ControllerState` decides."""

import logging
import shutil
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from pydantic import TypeAdapter

from tersely.config.schema import ShortenConfig
from tersely.evaluation.stored import StoredEvaluation
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.forecast import Forecaster
from tersely.shortening.run import Shortening
from tersely.storage.files import link_files, whole_folder
from tersely.trainer.loop import Trainer
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.saving import publish, save_unrounded

log = logging.getLogger(__name__)


class Controller:
    """Sets each step's token limit, and rolls the learner back when accuracy falls.

    It keeps the best model so far as the run's model, and under candidates/ what it may go back to. The
    starting model must have been validated. What it decides is saved at once, so no resume undoes it.
    """

    def __init__(self, run: Shortening, trainer: Trainer, forecaster: Forecaster) -> None:
        assert isinstance(trainer.step, ReinforcementStep)
        self._run, self._trainer, self._step, self._forecaster = run, trainer, trainer.step, forecaster
        if trainer.resumed:
            self.state = TypeAdapter(ControllerState).validate_python(trainer.resumed.controller)
            return
        config, most = run.config, run.config.token_limit
        # A teacher does the shortening itself, and a tight limit would only hide the ends of responses. The
        # goal is a cut of the original's length, though the run may start from a shorter model.
        wanted = most if config.teacher else (1 - config.goal.cut / 100) * forecaster.original_length
        self.state = ControllerState.begin(StoredEvaluation(run.folder.evaluation(0)).lengths, wanted, most)
        for doubt in forecaster.doubts():
            log.warning(doubt)
        log.info("The token limit starts at %d.", self.state.limit)
        self._save_safe_state()

    def prepare_step(self, recipe: ShortenConfig) -> None:
        """Give the next step its recipe and the present token limit."""
        self._discard_candidates()
        if recipe.recipe != self._step.recipe.recipe:
            log.info("From step %d on, the recipe is %s.", self._trainer.done + 1, recipe.recipe)
        self._step.follow(recipe, self.state.limit)

    def decide(self) -> None:
        """Act on the last validation: keep the model if it competes, and go back if accuracy fell."""
        run, learner, step = self._run, self._trainer.learner, self._trainer.done
        evaluation = StoredEvaluation(run.folder.evaluation(step))
        # The room is needed for what is written next. A resume can start from the last validation.
        run.folder.drop_checkpoints(run.config.keep_checkpoints - 1, self._validated)
        forecast = self._forecaster.forecast(evaluation)
        candidate = self.state.advance(step, forecast, evaluation.lengths, last=not self._trainer.steps_left)
        log.info(f"Against the original: {forecast}; {candidate.action}.")
        if candidate in self.state.kept:
            save_unrounded(learner, run.original, run.chat, model := run.folder.candidate("model", step))
            if candidate == self.state.best:
                publish(model, run.original, run.config.export.dtype, run.folder)
        if forecast.fell:
            learner.restore(self._safe_state)
            self._step.sync_weights()
        elif not self.state.finished:
            self._save_safe_state()

    def save(self) -> None:
        """Save a checkpoint. After a validation the learner is in its safe state, whose files are linked."""
        validated = self._trainer.done == self._validated
        is_safe = validated and (self.state.candidates[-1].forecast.fell or not self.state.finished)
        write = partial(link_files, self._safe_state) if is_safe else self._trainer.learner.save
        checkpoint = replace(self._trainer.checkpoint(), controller=asdict(self.state))
        self._run.folder.save_checkpoint(
            checkpoint, write, self._run.config.keep_checkpoints, self._validated
        )

    def free_disk(self) -> None:
        """Delete all but the last checkpoint and the candidates that compete, once training is over."""
        self._run.folder.drop_checkpoints(1)
        self._discard_candidates()

    @property
    def _validated(self) -> int | None:
        """The step of the latest validation, whose checkpoint shares its files with the safe state."""
        return self.state.candidates[-1].step if self.state.candidates else None

    @property
    def _safe_state(self) -> Path:
        return self._run.folder.candidate("state", self.state.safe_step)

    def _save_safe_state(self) -> None:
        with whole_folder(self._safe_state) as draft:
            self._trainer.learner.save(draft)

    def _discard_candidates(self) -> None:
        """Delete unneeded candidates. That is safe only while the last checkpoint is up to date."""
        models = [self._run.folder.candidate("model", candidate.step) for candidate in self.state.kept]
        for path in set(self._run.folder.candidates.iterdir()) - {self._safe_state, *models}:
            shutil.rmtree(path)
