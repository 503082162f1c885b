"""`tersely shorten` from start to end: split, train, choose and test."""

import gc
import logging
import shutil
from dataclasses import replace
from pathlib import Path

from tersely.config.schema import ShortenConfig
from tersely.evaluation.evaluator import load_policy
from tersely.evaluation.stored import StoredEvaluation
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
from tersely.trainer.setup.disk import check_disk
from tersely.trainer.setup.run_record import check_folder, check_same_run
from tersely.verdict.proof import Proof

log = logging.getLogger(__name__)


def shorten_run(config: ShortenConfig, folder: RunFolder, ranks: Ranks | None, *, resume: bool) -> Proof:
    """Run `shorten`, or go on from any point of it. Only the final test samples the test problems."""
    earlier = check_folder(folder, resume=resume)
    work = set_up(config, folder, earlier)
    if not (earlier and folder.search.exists()):
        check_disk([work.run], folder)
    with folder.locked():
        folder.discard_an_unbegun_run()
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
            work = _with_measured_limit(work, folder)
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


def _with_measured_limit(work: Shortening, folder: RunFolder) -> Shortening:
    """Unless the run has a token limit, hold its first validation now, and take the limit from that."""
    if work.config.max_tokens:
        return work
    folder.write_record(work.run.record)  # any votes are then known as a run's
    work.validator.find_golds()  # before a second model takes the memory
    log.info("Measuring the model on the validation problems, to choose the token limit.")
    work.validator.variant(work.start).run(load_policy(work.config, work.start), folder.evaluation(0))
    return work.sized_for(StoredEvaluation(folder.evaluation(0)).lengths)


def _train(
    work: Shortening, forecaster: Forecaster, folder: RunFolder, ranks: Ranks | None, *, resume: bool
) -> ControllerState:
    """Run the usual loop with the controller around its step. The controller exports the candidates."""
    config = work.config

    def tokens_ahead(steps: float, length: float) -> float:
        validations = steps / config.eval_every * work.validation_tokens(length)
        return validations + work.test_tokens(forecaster.original_length, length)

    with open_run(work.run, folder, ranks, resume=resume, start=work.start) as run:
        save_split(work.split, folder)
        loop = reinforcement_loop(run, config)
        assert isinstance(loop.step, ReinforcementStep)
        controller = Controller(config, run, loop.step, forecaster)
        loop = replace(loop, step=controller, controller=controller, tokens_ahead=tokens_ahead)
        if work.run.limit_measured:  # the first validation is what it was measured on
            first, later = StoredEvaluation(folder.evaluation(0)).result, loop.evaluate
            assert later
            loop.evaluate = lambda step: later(step) if step else first
        loop.run(run.checkpoint)
        controller.free_disk()
    return controller.decisions
