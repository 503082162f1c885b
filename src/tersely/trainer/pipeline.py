"""Running stages in turn. Each is a whole run under stages/, and the outer folder reads as one run."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from tersely.config.schema import Pipeline, TrainConfig
from tersely.config.stages import about_stage
from tersely.core.errors import InputError
from tersely.hardware.ranks import Ranks
from tersely.storage.files import json_line, link_folder, versions, whole_file
from tersely.storage.run_folder import METRICS, ROLLOUTS, RunFolder
from tersely.trainer.run import train_run
from tersely.trainer.saving import write_run_card
from tersely.trainer.setup.disk import check_disk
from tersely.trainer.setup.preparation import PreparedRun, prepare_run, read_data
from tersely.trainer.setup.run_record import check_same_run
from tersely.trainer.setup.token_limit import with_measured_limit

log = logging.getLogger(__name__)


def run_pipeline(pipeline: Pipeline, folder: RunFolder, ranks: Ranks | None, *, resume: bool) -> None:
    """Check every stage, then run them in turn, and leave the last one's model as the folder's own."""
    runs: dict[str, PreparedRun] = {}
    stages = {
        name: RunFolder(folder.path / "stages" / f"{i}-{name}") for i, name in enumerate(pipeline.stages, 1)
    }
    for name, config in pipeline.stages.items():
        with about_stage(name):
            earlier = stages[name].record() if resume and stages[name].has_trained() else None
            runs[name] = prepare_run(config, read_data(config, earlier), folder.votes)
    check_disk(runs.values(), folder)
    with folder.locked():
        if earlier := folder.earlier_record(resume=resume):
            _check_same_pipeline(earlier, runs, stages)
            for stage in [stage for stage in stages.values() if stage.has_trained()][-1:]:
                stage.check_resumable()
        else:
            shutil.rmtree(folder.path / "stages", ignore_errors=True)  # no stage had finished a step
        folder.write_record(_describe(pipeline, runs) | {"finished": False})
        try:
            last = _run_stages(pipeline, runs, stages, folder, ranks)
        finally:
            _gather(stages, folder)
        link_folder(last.unrounded, folder.master)
        link_folder(last.model, folder.model)
        write_run_card(folder, folder.model, next(iter(runs.values())).original.folder)
        folder.mark_finished()


def _run_stages(
    pipeline: Pipeline,
    runs: dict[str, PreparedRun],
    stages: Mapping[str, RunFolder],
    folder: RunFolder,
    ranks: Ranks | None,
) -> RunFolder:
    """Run the stages and return the last that ran. A stage that a later one has built on is final."""
    last: RunFolder | None = None
    sampled = 0
    for number, name in enumerate(list(runs), 1):
        stage, later, config = stages[name], list(stages.values())[number:], runs[name].config
        budget = config.stop_after_tokens if isinstance(config, TrainConfig) else None
        if budget and sampled >= budget:
            log.info("The token budget is spent, so the stage '%s' does not run.", name)
            break
        if not any(other.has_trained() for other in later):
            log.info("Stage %d of %d: %s", number, len(runs), name)
            steps, start = len(stage.metrics()), last.unrounded if last else None
            with about_stage(name), stage.locked():
                run = runs[name] = with_measured_limit(runs[name], stage, start)
                # A resume reads the stages' settings from the outer record.
                folder.write_record(_describe(pipeline, runs) | {"finished": False})
                if budget:
                    run = replace(
                        run, config=run.config.model_copy(update={"stop_after_tokens": budget - sampled})
                    )
                train_run(run, stage, ranks, resume=stage.has_trained(), start=start)
            if len(stage.metrics()) != steps:  # solve rates measured on the old model no longer hold
                for other in later:
                    other.selection.unlink(missing_ok=True)
        last = stage
        sampled += sum(row["sampled_tokens"] for row in stage.metrics())
    assert last
    return last


def _describe(pipeline: Pipeline, runs: Mapping[str, PreparedRun]) -> dict[str, Any]:
    configs = {name: run.record["config"] for name, run in runs.items()}
    return {
        "config": {"recipe": pipeline.recipe, "stages": configs},
        "versions": versions(),
        "data_fingerprint": {name: run.record["data_fingerprint"] for name, run in runs.items()},
    }


def _check_same_pipeline(
    earlier: Mapping[str, Any], runs: Mapping[str, PreparedRun], stages: Mapping[str, RunFolder]
) -> None:
    """Refuse a resume that changes a stage which has begun. The others may change freely."""
    before = list(earlier["config"].get("stages", ()))
    if not before or before != list(runs)[: len(before)]:
        raise InputError(
            f"Cannot resume: the run had {'the stages ' + ', '.join(before) if before else 'no stages'}, and "
            f"now has {', '.join(runs)}. Repeat the first command with --resume, or change --out."
        )
    for name, run in runs.items():
        if stages[name].has_trained() and (record := stages[name].earlier_record(resume=True)):
            with about_stage(name):
                check_same_run(record, run.record, run.config)


def _gather(stages: Mapping[str, RunFolder], folder: RunFolder) -> None:
    """Join the stages' logs and evaluations, with the steps counted through.

    Metrics:
        stage: In a pipeline's outer folder, the name of the stage that took the step.
    """
    offsets, steps = {}, 0
    for name, stage in stages.items():
        offsets[name] = steps
        steps += len(stage.metrics())

    def rows(log_name: str) -> Iterator[str]:
        for name, stage in stages.items():
            if (path := stage.path / log_name).exists():
                with path.open("rb") as lines:
                    for row in map(json.loads, (line for line in lines if line.endswith(b"\n"))):
                        yield json_line(row | {"step": row["step"] + offsets[name], "stage": name})

    for log_name in (METRICS, ROLLOUTS):
        with whole_file(folder.path / log_name) as file:
            file.writelines(rows(log_name))
    for name, stage in stages.items():
        for step, evaluation in stage.evaluations().items():
            link_folder(evaluation, folder.evaluation(step + offsets[name]))
