"""Choosing the model that `shorten` tests, among its candidates and their selective merges."""

import gc
import logging
import shutil
from dataclasses import asdict

from tersely.algorithms.merging.merge import merge_models
from tersely.algorithms.merging.settings import MergeSettings
from tersely.config.schema import ShortenConfig
from tersely.core.errors import InputError
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.stored import StoredEvaluation
from tersely.models.saved.model import SavedModel
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.forecast import Forecaster
from tersely.storage.files import write_record
from tersely.storage.run_folder import RunFolder
from tersely.trainer.saving import publish

log = logging.getLogger(__name__)


def choose_model(
    config: ShortenConfig,
    folder: RunFolder,
    original: SavedModel,
    state: ControllerState,
    validator: Evaluator,
    forecaster: Forecaster,
) -> None:
    """Leave the best candidate or merge as the run's model, and then search.json, which says how it won."""
    chosen, best, merged, merges = state.best, state.best.forecast, False, []
    for candidate in state.worth_merging:
        if evaluation := _evaluate_merge(config, folder, candidate.step, validator):
            forecast = forecaster.forecast(evaluation)
            log.info(f"The selective merge of step {candidate.step}, on validation: {forecast}.")
            merges.append({"step": candidate.step, "prospect": asdict(forecast)})
            if forecast.rank > best.rank:
                chosen, best, merged = candidate, forecast, True
    if merged:  # it was validated as it will be served, and the run keeps it unrounded too
        source, unrounded = str(folder.candidate("model", chosen.step)), MergeSettings(dtype="fp32")
        merge_models(config.model, source, folder.candidate("merge", chosen.step), unrounded)
    publish(
        folder.candidate("merge" if merged else "model", chosen.step), original, config.export.dtype, folder
    )
    log.info(f"Chose the {'selective merge of the model' if merged else 'model'} after step {chosen.step}.")
    choice = {"step": chosen.step, "merged": merged, "limit": chosen.limit}
    search = {"doubts": forecaster.doubts(), "checks": state.record()["checks"], "merges": merges}
    write_record(folder.search, {"chosen": choice, **search})


def _evaluate_merge(
    config: ShortenConfig, folder: RunFolder, step: int, validator: Evaluator
) -> StoredEvaluation | None:
    model, out = folder.candidate("merge", step), folder.evaluation(step).with_name(f"merge-{step:06d}")
    shutil.rmtree(model, ignore_errors=True)
    try:
        merge_models(
            config.model,
            str(folder.candidate("model", step)),
            model,
            MergeSettings(dtype=config.export.dtype),
        )
    except InputError as error:
        log.warning("The selective merge is left out. %s", error)
        return None
    validator.variant(model).run(load_policy(config, model), out)
    gc.collect()  # some systems cannot delete the files that a model is mapped from
    shutil.rmtree(model)
    return StoredEvaluation(out)
