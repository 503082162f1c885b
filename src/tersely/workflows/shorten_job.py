"""The training part of `tersely shorten`: split, steer, and choose a model. It never samples the test."""

import gc
import logging
import shutil
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

from tersely.config.schema import ShortenConfig
from tersely.engines.cluster.ranks import Ranks
from tersely.engines.learner import Trainable
from tersely.engines.policy import Policy
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.prospects import Prospect, Validation
from tersely.evaluation.stored import StoredEvaluation
from tersely.runs.files import link_folder, write_record
from tersely.runs.folder import RunFolder
from tersely.shortening.split import StoredSplit, split_data
from tersely.training.diagnosis import diagnose
from tersely.training.guide import GuidedStep
from tersely.training.loop import Loop
from tersely.types import Problem
from tersely.workflows.engines import load_policy
from tersely.workflows.job import ReinforcementJob
from tersely.workflows.merge import merge

log = logging.getLogger(__name__)


class ShortenJob(ReinforcementJob):
    """`test` holds the problems that are kept for the end."""

    config: ShortenConfig
    test: Evaluator

    def __init__(self, config: ShortenConfig, ranks: Ranks | None, split: StoredSplit | None) -> None:
        self._stored_split = split
        super().__init__(config, ranks)

    def choose(self, folder: RunFolder) -> None:
        """After `run`. Leaves the chosen model as the run's, and then search.json, which says how it won."""
        if self._ranks:
            self._ranks.unload()
        course = self._course
        chosen, merged = course.best, False
        best, merges = chosen.prospect, []
        for check in course.worth_merging:
            if prospect := self._try_merge(folder, check.step):
                merges.append({"step": check.step, "prospect": asdict(prospect)})
                if prospect.rank > best.rank:
                    chosen, merged, best = check, True, prospect
        link_folder(folder.candidate("merge" if merged else "model", chosen.step), folder.model)
        log.info(
            "Chose the %s after step %d.", "selective merge of the model" if merged else "model", chosen.step
        )
        write_record(
            folder.search,
            {
                "chosen": {"step": chosen.step, "merged": merged, "limit": chosen.limit},
                "doubts": self._validation(folder).doubts(),
                "checks": course.state()["checks"],
                "merges": merges,
            },
        )

    def _hold_out(self, problems: list[Problem], given: list[Problem]) -> tuple[list[Problem], list[Problem]]:
        self._split = split = split_data(problems, given, self.config, self._stored_split)
        log.info("Split: %s.", split)
        self.record["held_out"] = split.held_out
        self.test = Evaluator(split.test, self.config, self._chat)
        return split.train, split.validation

    def _loop(
        self, folder: RunFolder, learner: Trainable, open_policy: Callable[[], Policy], *, started: bool
    ) -> Loop:
        config, policy, evaluator = self.config, open_policy(), self._validator()
        write_record(folder.split, self._split.ids)
        step = self._step(folder, learner, policy, started=started)
        self._guide = guide = GuidedStep(config, folder, learner, step, self._validation(folder))
        return Loop(
            config,
            folder,
            learner,
            guide,
            config.steps,
            config.stop_after_tokens,
            evaluate=lambda number: evaluator.run(policy, folder.evaluation(number)),
            diagnose=partial(diagnose, config=config),
            guide=guide,
        )

    def _leave_model(self, folder: RunFolder, learner: Trainable) -> None:
        """The guide has left its best, which need not be the last."""
        self._course = self._guide.course
        del self._guide  # it holds the learner, whose memory the merges and the test need

    def _validator(self, model: Path | None = None) -> Evaluator:
        assert self._evaluator
        return self._evaluator.variant(model, samples=self.config.split.validation_samples, parallel=0)

    def _validation(self, folder: RunFolder) -> Validation:
        return Validation(
            folder.evaluation(0), self.config.goal, len(self.test.problems), self.config.eval.samples
        )

    def _try_merge(self, folder: RunFolder, step: int) -> Prospect | None:
        model, out = folder.candidate("merge", step), folder.evaluation(step).with_name(f"merge-{step:06d}")
        gc.collect()  # the model before must be gone before this one takes its memory
        shutil.rmtree(model, ignore_errors=True)
        try:
            merge(self.config.model, folder.candidate("model", step), model)
        except InputError as error:
            log.warning("The selective merge is left out. %s", error)
            return None
        config = self.config.model_copy(update={"model": str(model.resolve())})
        self._validator(model).run(load_policy(config, self._chat), out)
        prospect = self._validation(folder).prospect(StoredEvaluation(out))
        log.info(f"The selective merge of step {step}, on validation: {prospect}.")
        return prospect
