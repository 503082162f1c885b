"""`tersely check`. Without a model, it loads no torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tersely.config.catalogue import DEFAULT_RECIPE
from tersely.config.layers import given, nest
from tersely.config.resolve import resolve_train
from tersely.config.schema import Pipeline, TrainConfig
from tersely.errors import InputError
from tersely.problems.loading import Rejection, load_problems, read_problems
from tersely.problems.repeats import Repeat, describe_repeats, find_repeats
from tersely.runs.progress import show_messages
from tersely.types import ExtractMode
from tersely.workflows.run_record import locate

if TYPE_CHECKING:
    from tersely.workflows.check_model import ModelCheck

_PREVIEW = 5


@dataclass(frozen=True)
class Check:
    """`problems` counts the usable rows, duplicates included. `columns` says how each file was read."""

    problems: int
    solutions: int
    columns: dict[str, dict[str, Any]]
    preview: list[dict[str, str]]
    rejected: list[Rejection]
    duplicates: list[Repeat]
    overlap: list[Repeat]
    model: "ModelCheck | None"
    warnings: list[str]


def check(
    data: str | Path,
    model: str | Path | None = None,
    *,
    eval_data: str | Path | None = None,
    recipe: str | Path = DEFAULT_RECIPE,
    max_tokens: int | None = None,
    extract: ExtractMode | None = None,
    samples: int = 4,
    limit: int = 32,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Check:
    """Read `data` as `train` would, and report what is wrong with it.

    With a `model`, also draw `samples` responses to `limit` of the problems, to see whether training with
    this recipe and token limit has something to learn from. Data with no usable row raises `InputError`.
    """
    show_messages()
    if min(samples, limit) < 1:
        raise InputError("--samples and --limit must be above 0. Raise them.")
    flags = given(max_tokens=max_tokens, extract=extract, seed=seed) | nest(settings or {})
    config = _config(str(recipe), {"model": locate(model or ""), "data": locate(data)} | flags)
    reading = read_problems(config.data, config.columns, purpose="train")
    problems = reading.problems
    held_out = load_problems(locate(eval_data), config.columns, purpose="eval") if eval_data else []
    duplicates, overlap = find_repeats(problems), find_repeats(problems, held_out)
    warnings, found = list(describe_repeats(duplicates, overlap)), None
    if model:
        from tersely.workflows.check_model import check_model

        found = check_model(config, problems, samples, limit)
        warnings += found.warnings()
    return Check(
        problems=len(problems),
        solutions=sum(problem.solution is not None for problem in problems),
        columns={
            file: {k: v for k, v in asdict(layout).items() if v} for file, layout in reading.layouts.items()
        },
        preview=[{"question": problem.question, "answer": problem.gold} for problem in problems[:_PREVIEW]],
        rejected=reading.rejected,
        duplicates=duplicates,
        overlap=overlap,
        model=found,
        warnings=warnings,
    )


def _config(recipe: str, flags: Mapping[str, Any]) -> TrainConfig:
    """Of a pipeline, its first stage that samples."""

    def detect(settings: dict[str, Any]) -> str:
        if not flags["model"]:
            return "cpu"
        from tersely.engines.hardware import detect_profile

        return detect_profile(settings)

    config = resolve_train(recipe, flags, detect_profile=detect)
    for stage in config.stages.values() if isinstance(config, Pipeline) else [config]:
        if isinstance(stage, TrainConfig):
            return stage
    raise InputError(
        f"The recipe '{recipe}' samples nothing, so there is no limit to check. Leave --recipe out."
    )
