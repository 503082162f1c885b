"""`tersely train` and `tersely sft`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tersely.config.layers import given
from tersely.config.resolve import RewardSource, resolve_train
from tersely.config.schema import Goal, Pipeline
from tersely.engines.cluster.ranks import Ranks, drive
from tersely.engines.hardware import detect_profile
from tersely.reporting.page import write_report
from tersely.runs.folder import RunFolder
from tersely.runs.progress import show_messages
from tersely.types import ExtractMode
from tersely.workflows.job import Run, prepare_job
from tersely.workflows.pipeline import run_pipeline
from tersely.workflows.run_record import check_folder, locate, stored_config


def train(
    model: str | Path | None,
    data: str | Path | None,
    out: str | Path,
    *,
    recipe: str | Path | None = None,
    profile: str | None = None,
    eval_data: str | Path | None = None,
    seed: int | None = None,
    steps: int | None = None,
    stop_after_tokens: int | None = None,
    prompts: int | None = None,
    group_size: int | None = None,
    max_tokens: int | None = None,
    lr: float | None = None,
    extract: ExtractMode | None = None,
    rewards: Sequence[RewardSource] = (),
    save_every: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Train `model` on the problems in `data`, and write the run to the folder `out`.

    An argument left at None comes from the recipe (`dler` by default), as scaled by the hardware profile, or
    with `resume` from the stored run. `rewards` adds functions with TRL's signature, given directly or as
    "FILE.py:FUNCTION". `settings` reaches every other setting by its dotted key, such as {"loss.kl": 0}.
    Bad input raises `InputError`.
    """
    flags = given(
        model=model and locate(model),
        data=data and locate(data),
        eval_data=eval_data and locate(eval_data),
        profile=profile,
        seed=seed,
        steps=steps,
        stop_after_tokens=stop_after_tokens,
        prompts=prompts,
        group_size=group_size,
        max_tokens=max_tokens,
        lr=lr,
        extract=extract,
        save_every=save_every,
    )
    return run_recipe(recipe, {**flags, **(settings or {})}, Path(out), rewards, resume=resume)


def sft(
    model: str | Path | None,
    data: str | Path | None,
    out: str | Path,
    *,
    profile: str | None = None,
    eval_data: str | Path | None = None,
    seed: int | None = None,
    epochs: float | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    lr: float | None = None,
    extract: ExtractMode | None = None,
    save_every: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Run:
    """Fine-tune `model` on the worked solutions in `data`, thinking included. Otherwise as `train`."""
    return train(
        model,
        data,
        out,
        recipe="sft",
        profile=profile,
        eval_data=eval_data,
        seed=seed,
        steps=steps,
        lr=lr,
        extract=extract,
        save_every=save_every,
        resume=resume,
        settings={**given(epochs=epochs, batch_size=batch_size), **(settings or {})},
    )


def run_recipe(
    recipe: str | Path | None,
    flags: Mapping[str, Any],
    out: Path,
    rewards: Sequence[RewardSource] = (),
    *,
    resume: bool,
) -> Run:
    show_messages()
    stored = stored_config(RunFolder(out), flags, resume=resume)
    name = str(recipe) if recipe else None
    config = resolve_train(name, flags, rewards, detect_profile=detect_profile, stored=stored)
    first = next(iter(config.stages.values())) if isinstance(config, Pipeline) else config

    def job(ranks: Ranks | None) -> Run:
        check_folder(RunFolder(out), resume=resume)
        if isinstance(config, Pipeline):
            run = run_pipeline(config, out, ranks, resume=resume)
        else:
            run = prepare_job(config, ranks).run(out, resume=resume)
        if first.report:
            write_report([out], RunFolder(out).report, Goal())
        return run

    return drive(job, first.hardware)
