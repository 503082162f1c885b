"""Running stages in turn. Each is a whole run under stages/, and the outer folder reads as one run."""

import json
import logging
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tersely.config.schema import Pipeline
from tersely.config.stages import about_stage
from tersely.engines.cluster.ranks import Ranks
from tersely.errors import InputError
from tersely.runs.files import json_line, link_folder, versions, whole_file
from tersely.runs.folder import METRICS, ROLLOUTS, RunFolder
from tersely.workflows.job import Job, ReinforcementJob, Run, prepare_job
from tersely.workflows.run_record import check_same_run

log = logging.getLogger(__name__)


def run_pipeline(pipeline: Pipeline, out: Path, ranks: Ranks | None, *, resume: bool) -> Run:
    """Every stage is checked before the first one starts."""
    jobs: dict[str, Job] = {}
    for name, config in pipeline.stages.items():
        with about_stage(name):
            jobs[name] = prepare_job(config, ranks)
    folder = RunFolder(out)
    stages = {name: RunFolder(out / "stages" / f"{i}-{name}") for i, name in enumerate(jobs, 1)}
    with folder.locked():
        if earlier := folder.earlier_record(resume=resume):
            _check_same_pipeline(earlier, jobs, stages)
        else:
            shutil.rmtree(out / "stages", ignore_errors=True)  # no stage had finished a step
        folder.write_record(_describe(pipeline, jobs))
        try:
            last = _run_stages(jobs, stages)
        finally:
            _gather(stages, folder)
        link_folder(last, folder.model)
    return Run(out, folder.model, folder.metrics())


def _run_stages(jobs: Mapping[str, Job], stages: Mapping[str, RunFolder]) -> Path:
    """Returns the last model. A stage that a later one has built on is final."""
    names = list(jobs)
    model: Path | None = None
    sampled = 0
    for index, (name, job) in enumerate(jobs.items()):
        if isinstance(job, ReinforcementJob) and (budget := job.config.stop_after_tokens):
            if sampled >= budget:
                log.info("The token budget is spent, so the stage '%s' does not run.", name)
                break
            job.config = job.config.model_copy(update={"stop_after_tokens": budget - sampled})
        if not any(stages[later].has_trained() for later in names[index + 1 :]):
            log.info("Stage %d of %d: %s", index + 1, len(jobs), name)
            steps = len(stages[name].metrics())
            with about_stage(name):
                run = job.run(stages[name].path, resume=stages[name].has_trained(), start=model)
            if len(run.metrics) != steps:  # solve rates measured on the old model no longer hold
                for later in names[index + 1 :]:
                    stages[later].selection.unlink(missing_ok=True)
        model = stages[name].model
        sampled += sum(row["sampled_tokens"] for row in stages[name].metrics())
    assert model
    return model


def _describe(pipeline: Pipeline, jobs: Mapping[str, Job]) -> dict[str, Any]:
    configs = {name: job.record["config"] for name, job in jobs.items()}
    return {
        "config": {"recipe": pipeline.recipe, "stages": configs},
        "versions": versions(),
        "data_fingerprint": {name: job.record["data_fingerprint"] for name, job in jobs.items()},
    }


def _check_same_pipeline(
    earlier: Mapping[str, Any], jobs: Mapping[str, Job], stages: Mapping[str, RunFolder]
) -> None:
    """Stages that have not begun may change, so a fault in one costs none of the work before it."""
    before = list(earlier["config"].get("stages", ()))
    if not before or before != list(jobs)[: len(before)]:
        raise InputError(
            f"Cannot resume: the run had {'the stages ' + ', '.join(before) if before else 'no stages'}, and "
            f"now has {', '.join(jobs)}. Repeat the first command with --resume, or change --out."
        )
    for name, job in jobs.items():
        if stages[name].has_trained() and (record := stages[name].earlier_record(resume=True)):
            with about_stage(name):
                check_same_run(record, job.record, job.config)


def _gather(stages: Mapping[str, RunFolder], folder: RunFolder) -> None:
    """Join the stages' logs and evaluations, with the steps counted through."""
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
