"""`tersely shorten` from start to end: split, train, choose and test."""

import gc
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from tersely.config.schema import ShortenConfig
from tersely.evaluation.stored import StoredEvaluation
from tersely.evaluation.verdict.proof import Proof
from tersely.hardware.ranks import Ranks
from tersely.shortening.candidates import choose_model
from tersely.shortening.continuing import take_baseline
from tersely.shortening.controller import Controller
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.final_test import final_test
from tersely.shortening.forecast import Forecaster
from tersely.shortening.setup import Shortening, set_up
from tersely.shortening.split import save_split
from tersely.storage.files import read_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.run import open_run, reinforcement_loop
from tersely.trainer.setup.run_record import check_folder, check_same_run

log = logging.getLogger(__name__)


def shorten_run(config: ShortenConfig, folder: RunFolder, ranks: Ranks | None, *, resume: bool) -> Proof:
    """Run `shorten`, or go on from any point of it. Only the final test samples the test problems."""
    earlier = check_folder(folder, resume=resume)
    work = set_up(config, folder, earlier)
    with folder.locked():
        if config.start_from and not earlier:
            folder.write_record(work.run.record)
            take_baseline(RunFolder(Path(config.start_from)), folder)
        if earlier and folder.search.exists():
            check_same_run(earlier, work.run.record, config)
            log.info("This run has chosen its model. It trains no more, since a test counts only once.")
        else:
            sizes = len(work.test.problems), config.eval.samples
            forecaster = Forecaster(
                folder.original_validation, config.goal, *sizes, rewarded=not config.teacher
            )
            state = _train(work, forecaster, folder, ranks, resume=resume)
            gc.collect()  # the merges and the test need the learner's memory
            if ranks:
                ranks.unload()
            choose_model(config, folder, work.run.original, state, work.validator, forecaster)
        shutil.rmtree(folder.candidates, ignore_errors=True)
        search = read_record(folder.search)
        left_out = (work.run.record | (folder.record() or {}))["left_out"]  # the stored one knows of the vote
        limit = search["chosen"]["limit"]
        if config.teacher:  # which trains under no tight limit, so the controls get a reward's first
            lengths = StoredEvaluation(folder.original_validation).lengths
            limit = ControllerState.begin(lengths, config.goal.cut / 100, limit).limit
        about = search["doubts"], left_out, work.guards, config.price
        return final_test(folder, work.test, config.goal, limit, *about)


def _train(
    work: Shortening, forecaster: Forecaster, folder: RunFolder, ranks: Ranks | None, *, resume: bool
) -> ControllerState:
    """Run the usual loop with the controller around its step. The controller exports the candidates."""
    config = work.config
    start = RunFolder(Path(config.start_from)).unrounded if config.start_from else None

    def tokens_ahead(steps: float, length: float) -> float:
        validations = steps / config.eval_every * work.validation_tokens(length)
        return validations + work.test_tokens(forecaster.original_length, length)

    with open_run(work.run, folder, ranks, resume=resume, start=start) as run:
        save_split(work.split, folder)
        loop = reinforcement_loop(run, config)
        assert isinstance(loop.step, ReinforcementStep)
        controller = Controller(config, run, loop.step, forecaster)
        replace(loop, step=controller, controller=controller, tokens_ahead=tokens_ahead).run(run.checkpoint)
    return controller.decisions
