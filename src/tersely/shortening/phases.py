"""`tersely shorten` from start to end: prepare, measure, train, choose and test."""

import gc
import logging
import shutil
from pathlib import Path

from tersely.algorithms.merging.merge import merge_models
from tersely.algorithms.merging.settings import MergeSettings
from tersely.config.schema import ShortenConfig
from tersely.core.errors import InputError
from tersely.evaluation.evaluator import load_policy
from tersely.evaluation.stored import StoredEvaluation
from tersely.hardware.ranks import Ranks
from tersely.models.saved.settings import Dtype
from tersely.shortening.controller import Controller
from tersely.shortening.controller_state import ControllerState, first_limit
from tersely.shortening.final_test import final_test
from tersely.shortening.forecast import Forecaster
from tersely.shortening.run import Shortening
from tersely.shortening.split import save_split
from tersely.storage.files import read_record, write_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.baseline import take_measured_limit
from tersely.trainer.loop import open_trainer
from tersely.trainer.resuming import check_same_run, earlier_run
from tersely.trainer.saving import check_disk, publish
from tersely.verdict.proof import Choice, MergeCandidate, Proof, Search

log = logging.getLogger(__name__)


def shorten_run(config: ShortenConfig, folder: RunFolder, resume: bool, ranks: Ranks | None) -> Proof:
    """Run `shorten`, or go on from any point of it. Only the last phase samples the test problems."""
    run = prepare(config, folder, resume)
    with folder.locked():
        if not (run.earlier and folder.search.exists()):
            forecaster = measure(run)
            decisions = train(run, forecaster, ranks)
            choose(run, decisions, forecaster)
        return test(run)


def prepare(config: ShortenConfig, folder: RunFolder, resume: bool) -> Shortening:
    """Read and split the data, and check all that can be checked before any weights load."""
    run = Shortening(config, folder, earlier_run(folder, resume=resume))
    if run.earlier and folder.search.exists():
        check_same_run(run.earlier, run.record, config)
        log.info("This run has chosen its model. It trains no more, since a test counts only once.")
    else:
        check_disk([run], folder)
    return run


def measure(run: Shortening) -> Forecaster:
    """Measure the starting model on the validation problems, to choose the token limit."""
    config, folder = run.config, run.folder
    folder.discard_an_unbegun_run()
    if config.start_from and not run.earlier:
        run.take_baseline(RunFolder(Path(config.start_from)))
    if not config.max_tokens:
        folder.write_record(run.record)  # any votes are then known as a run's
        run.evaluator.find_golds()  # before a second model takes the memory
        log.info("Measuring the model on the validation problems, to choose the token limit.")
        run.evaluator.changed(run.start).run_afresh(load_policy(config, run.start), folder.evaluation(0))
        take_measured_limit(run, StoredEvaluation(folder.evaluation(0)).lengths)
    test_size = len(run.test.problems), config.eval.samples
    return Forecaster(folder.original_validation, config.goal, *test_size, rewarded=not config.teacher)


def train(run: Shortening, forecaster: Forecaster, ranks: Ranks | None) -> ControllerState:
    """Step, validate and decide, by each recipe in turn, until the goal or the budget is met."""
    with open_trainer(run, ranks) as trainer:
        save_split(run.split, run.folder)
        if not (trainer.done or run.limit_measured):  # or else that measurement was the first validation
            trainer.evaluate()
        controller, recipes = Controller(run, trainer, forecaster), run.config.recipes
        with trainer.stepping(controller.save):
            while trainer.steps_left and not controller.state.finished:
                controller.prepare_step(recipes[trainer.done * len(recipes) // run.config.steps])
                trainer.take_step()
                if trainer.evaluation_is_due:
                    trainer.evaluate()
                    controller.decide()
                left = 0 if controller.state.finished else trainer.steps_left
                ahead = run.tokens_ahead(left, forecaster.original_length, trainer.history[-1]["mean_tokens"])
                trainer.end_step(last=not left, save=trainer.has_evaluated, tokens_ahead=ahead)
        if not trainer.has_evaluated:  # it was resumed with no steps left, to end early
            trainer.evaluate()
            controller.decide()
            controller.save()
        controller.free_disk()
    if ranks:
        ranks.unload()
    return controller.state


def choose(run: Shortening, decisions: ControllerState, forecaster: Forecaster) -> None:
    """Make the best candidate the run's model. If accuracy is the main risk, its merges compete too."""
    gc.collect()  # the merges and the test need the learner's memory
    config, folder = run.config, run.folder
    chosen, best, merged, merges = decisions.best, decisions.best.forecast, False, []
    for candidate in decisions.worth_merging:
        if evaluation := _validate_merge(run, candidate.step):
            merges.append(MergeCandidate(candidate.step, forecast := forecaster.forecast(evaluation)))
            log.info(f"The selective merge of step {candidate.step}, on validation: {forecast}.")
            if forecast.rank > best.rank:
                chosen, best, merged = candidate, forecast, True
    model = folder.candidate("merge" if merged else "model", chosen.step)
    if merged:  # it was validated as it will be served, and the run keeps it unrounded too
        _merge(run, chosen.step, "fp32")
    publish(model, run.original, config.export.dtype, folder)
    log.info(f"Chose the {'selective merge of the model' if merged else 'model'} after step {chosen.step}.")
    choice = Choice(chosen.step, merged, chosen.limit)
    write_record(folder.search, Search(choice, forecaster.doubts(), decisions.candidates, merges))


def test(run: Shortening) -> Proof:
    """Test the chosen model beside the original, its controls and the guards, and give the verdict."""
    config, folder = run.config, run.folder
    shutil.rmtree(folder.candidates, ignore_errors=True)
    search = read_record(folder.search, Search)
    limit = search.chosen.limit
    if config.teacher:  # it had no tight limit, so the controls get the one that a reward would have set
        limit = first_limit(StoredEvaluation(folder.original_validation).lengths, config.goal, limit)
    left_out = folder.record().left_out
    return final_test(folder, run.test, config.goal, limit, search.doubts, left_out, run.guards, config.price)


def _merge(run: Shortening, step: int, dtype: Dtype) -> None:
    trained, merged = (run.folder.candidate(kind, step) for kind in ("model", "merge"))
    merge_models(run.config.model, str(trained), merged, MergeSettings(dtype=dtype))


def _validate_merge(run: Shortening, step: int) -> StoredEvaluation | None:
    config, folder = run.config, run.folder
    model, out = folder.candidate("merge", step), folder.evaluation(step).with_name(f"merge-{step:06d}")
    shutil.rmtree(model, ignore_errors=True)
    try:
        _merge(run, step, config.export.dtype)
    except InputError as error:
        log.warning("The selective merge is left out. %s", error)
        return None
    run.evaluator.changed(model).run_afresh(load_policy(config, model), out)
    gc.collect()  # some systems cannot delete the files that a model is mapped from
    shutil.rmtree(model)
    return StoredEvaluation(out)
