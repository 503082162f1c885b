"""`tersely shorten` from start to end: split, train, choose and test."""

import gc
import logging
import shutil
from dataclasses import replace

from tersely.config.schema import ShortenConfig
from tersely.evaluation.comparison import Proof
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.problem_sets import load_set
from tersely.evaluation.stored import StoredEvaluation
from tersely.hardware.ranks import Ranks
from tersely.shortening.candidates import choose_model
from tersely.shortening.controller import Controller
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.final_test import final_test
from tersely.shortening.forecast import Forecaster
from tersely.shortening.split import DataSplit, split_data, stored_split
from tersely.storage.files import read_record, write_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.run import open_run, reinforcement_loop
from tersely.trainer.setup.preparation import PreparedRun, RunData, prepare_run, read_data
from tersely.trainer.setup.run_record import check_folder, check_same_run

log = logging.getLogger(__name__)


def shorten_run(config: ShortenConfig, folder: RunFolder, ranks: Ranks | None, *, resume: bool) -> Proof:
    """Run `shorten`, or go on from any point of it. Only the final test samples the test problems."""
    earlier = check_folder(folder, resume=resume)
    data = read_data(config, earlier)
    known, optional = earlier and earlier.get("failing_rows"), not config.needs_grades
    given = load_set(config.split.validation_data, config, "eval", golds_optional=optional, known=known)
    split = split_data(
        data.train, given.problems, data.held_out.problems, config, stored_split(folder, earlier)
    )
    log.info("Split: %s.", split)
    about = {"held_out": split.held_out, "failing_rows": {**data.record["failing_rows"], **given.failing}}
    run = prepare_run(
        config,
        RunData(split.train, replace(given, problems=split.validation), data.record | about),
        folder.votes,
    )
    assert run.evaluator
    validator = run.evaluator.variant(samples=config.split.validation_samples, parallel=0)
    test = Evaluator(split.test, config, run.chat, data.held_out.left_out, golds=run.vote)
    sizes = len(test.problems), config.eval.samples
    forecaster = Forecaster(folder.evaluation(0), config.goal, *sizes, rewarded=not config.teacher)
    with folder.locked():
        if earlier and folder.search.exists():
            check_same_run(earlier, run.record, config)
            log.info("This run has chosen its model. It trains no more, since a test counts only once.")
        else:
            state = _train(replace(run, evaluator=validator), split, forecaster, folder, ranks, resume=resume)
            gc.collect()  # the merges and the test need the learner's memory
            if ranks:
                ranks.unload()
            choose_model(config, folder, run.original, state, validator, forecaster)
        shutil.rmtree(folder.candidates, ignore_errors=True)
        search = read_record(folder.search)
        left_out = (run.record | (folder.record() or {}))["left_out"]  # the stored one knows of the vote
        limit = search["chosen"]["limit"]
        if config.teacher:  # which trains under no tight limit, so the controls get a reward's first
            lengths = StoredEvaluation(folder.evaluation(0)).lengths
            limit = ControllerState.begin(lengths, config.goal.cut / 100, limit).limit
        return final_test(folder, test, config, config.goal, limit, search["doubts"], left_out)


def _train(
    prepared: PreparedRun,
    split: DataSplit,
    forecaster: Forecaster,
    folder: RunFolder,
    ranks: Ranks | None,
    *,
    resume: bool,
) -> ControllerState:
    """Run the usual loop with the controller around its step. The controller exports the candidates."""
    config = prepared.config
    assert isinstance(config, ShortenConfig)
    with open_run(prepared, folder, ranks, resume=resume) as run:
        write_record(folder.split, split.ids)
        loop = reinforcement_loop(run, config)
        assert isinstance(loop.step, ReinforcementStep)
        controller = Controller(config, run, loop.step, forecaster)
        replace(loop, step=controller, controller=controller).run(run.checkpoint)
    return controller.decisions
