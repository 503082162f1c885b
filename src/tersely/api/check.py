"""`tersely check` and `tersely estimate`, which say what a run would meet."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from tersely.api.arguments import Data, SamplingOptions, as_settings, detect_profile, locate_data, spelled_out
from tersely.config.resolve import DetectProfile, RecipeSource, resolve_shorten, resolve_train
from tersely.config.schema import Pipeline, SftConfig, TrainConfig
from tersely.core.errors import InputError
from tersely.core.progress import show_messages, without_messages
from tersely.core.values import Measure, measure_of
from tersely.data.loading import Reading, Rejection
from tersely.data.suggestion import WrongVerifierError
from tersely.evaluation.problem_sets import drop_failing, odd_labels, open_grader, try_own_answers
from tersely.inference.memory_plan import Memory, plan_memory
from tersely.tasks.duplicates import Repeat, describe_repeats, find_repeats

if TYPE_CHECKING:
    from tersely.shortening.model_check import ModelCheck

_PREVIEW = 5


@dataclass(frozen=True)
class Check:
    """What `check` found.

    Attributes:
        problems: The number of usable rows, duplicates included.
        solutions: The number of those that have a worked solution.
        columns: For each file, the column that was taken for each role.
        preview: The first problems, each with its `question` and `answer` as they were read.
        rejected: The rows that were left out, each with its `file`, `line` and `reason`.
        duplicates: The problems that repeat an earlier one.
        overlap: The problems that the evaluation data has too.
        model: With a model, its prompt and stop tokens, and how well it does under the token limit.
        warnings: What may stop training from working, in plain sentences.
        verifier: The verifier for which the data was read.
        measure: `accuracy`, or `agreement` if the prompts alone are used, with the model's answers as golds.
        encodings: For each text file, the encoding in which it was read.
    """

    problems: int
    solutions: int
    columns: dict[str, dict[str, Any]]
    preview: list[dict[str, str]]
    rejected: list[Rejection]
    duplicates: list[Repeat]
    overlap: list[Repeat]
    model: "ModelCheck | None"
    warnings: list[str]
    verifier: str
    measure: Measure
    encodings: dict[str, str]


@spelled_out
def check(
    data: Data,
    model: str | Path | None = None,
    *,
    eval_data: Data | None = None,
    recipe: str | Path | None = None,
    max_tokens: int | None = None,
    gold: str | None = None,
    samples: int = 4,
    limit: int = 32,
    **options: Unpack[SamplingOptions],
) -> Check:
    """Show how your data is read and what is wrong with it, and whether a model can learn from it.

    If you name no verifier and the rows are not maths, it names the one that fits, and checks them with that.
    Data with no golds is checked as prompts alone, and data with no usable row raises `InputError`. The
    arguments that are not listed here are those of `train`.

    Args:
        model: A model to sample from, to see whether training under this token limit has rewards to learn
            from.
        recipe: A recipe of `train` to check for. If you leave it out, the check is for the run of `shorten`.
        eval_data: Evaluation problems, which the data must not repeat.
        samples: With a model, the number of responses to each problem.
        limit: The number of problems to try with a model, a judge or a verifier of your own.

    Example:
        >>> found = tersely.check("problems.jsonl", eval_data="test.jsonl")
        >>> print(found.problems, found.warnings)
    """
    show_messages()
    if min(samples, limit) < 1:
        raise InputError("--samples and --limit must be above 0. Raise them.")
    flags = as_settings(model=model or "", data=data, max_tokens=max_tokens, gold=gold, **options)
    config, reading, warnings = _read(recipe, flags)
    drop_failing(reading, open_grader(config))
    problems, found = reading.problems, None
    held_out = []
    if eval_data is not None:
        (evaluated := config.task_on(locate_data(eval_data)).read("eval", golds_optional=True)).warn()
        held_out = evaluated.problems
    duplicates = find_repeats(problems, same=config.verifier.same_answer)
    overlap = find_repeats(problems, held_out)
    warnings += [
        *reading.doubts,
        *describe_repeats(duplicates, overlap),
        *try_own_answers(config, problems[:limit]),
        *odd_labels(config, problems),
    ]
    if model:
        from tersely.shortening.model_check import check_model

        found = check_model(config, problems, samples, limit)
        warnings += found.warnings(config)
    columns = {file: {k: v for k, v in asdict(own).items() if v} for file, own in reading.layouts.items()}
    return Check(
        problems=len(problems),
        solutions=sum(problem.solution is not None for problem in problems),
        columns=columns,
        preview=[{"question": reading.question_in_row(p), "answer": p.gold} for p in problems[:_PREVIEW]],
        rejected=reading.rejected,
        duplicates=duplicates,
        overlap=overlap,
        model=found,
        warnings=warnings,
        verifier=config.verifier.name,
        measure=measure_of(problems),
        encodings=reading.encodings,
    )


def _read(recipe: RecipeSource | None, flags: Mapping[str, Any]) -> tuple[TrainConfig, Reading, list[str]]:
    """Read the data for the named verifier, or else for the one that fits, with a warning that says so."""

    def read(config: TrainConfig) -> Reading:
        return config.tasks[0].read("train", golds_optional=True)

    config, reading = _config(recipe, flags), None
    try:
        reading = read(config)
        fitting = reading.suggestion
    except WrongVerifierError as error:
        fitting = error.suggestion
    if fitting and "verifier" not in config.model_fields_set:
        try:
            other = _config(recipe, {**flags, "verifier": fitting.kind})
            other.verifier.check_ready()
            used = f"{fitting.evidence}, so this check used --verifier {fitting.kind}."
            return other, read(other), [f"{used} Give that to the other commands too."]
        except InputError as error:
            if not reading:
                raise InputError(f"{fitting} {error}") from None
    return config, reading or read(config), [str(fitting)] if fitting else []


def _stages(
    recipe: RecipeSource | None, flags: Mapping[str, Any], profile: DetectProfile
) -> list[TrainConfig | SftConfig]:
    """Resolve the run of `shorten`, or each stage of a named recipe."""
    if recipe is None:
        return [resolve_shorten(None, flags, detect_profile=profile)]
    config = resolve_train(recipe, flags, detect_profile=profile)
    return list(config.stages.values()) if isinstance(config, Pipeline) else [config]


def _config(recipe: RecipeSource | None, flags: Mapping[str, Any]) -> TrainConfig:
    """Resolve the first stage that samples. With no model, no hardware is needed."""
    for stage in _stages(recipe, flags, detect_profile if flags["model"] else lambda _: "cpu"):
        if isinstance(stage, TrainConfig):
            return stage
    raise InputError(
        f"The recipe '{recipe}' samples nothing, so there is no limit to check. Leave --recipe out."
    )


def estimate(
    model: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    profile: str | None = None,
    ranks: int = 1,
    gpu_gb: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Memory:
    """Say whether a run fits in memory, without loading the model's weights.

    A run measures its model's lengths. Here, unless `max_tokens` is set, a response has up to 4,096 tokens.
    The arguments that are not listed here are those of `train`.

    Args:
        recipe: A recipe of `train`. If you leave it out, the estimate is for the run of `shorten`.
        ranks: The number of GPUs that learn.
        gpu_gb: The memory of each GPU, in GB. If you leave it out, this machine is measured.

    Example:
        >>> memory = tersely.estimate("MODEL", gpu_gb=24, settings={"learner.lora_rank": 16})
        >>> print(memory.fits, memory.total)
    """
    from tersely.trainer.memory import choose_trained_weights, expected_device, workload

    show_messages()
    if ranks < 1 or (gpu_gb is not None and not gpu_gb > 0):
        raise InputError("The ranks and the GPU's memory must be above 0. Correct --ranks or --gpu-gb.")
    flags = as_settings(settings, model=model, data="", profile=profile)
    on_gpus = "gpu" if ranks == 1 else "node" if ranks <= 8 else "cluster"
    plans = []
    for stage in _stages(recipe, flags, (lambda _: on_gpus) if gpu_gb else detect_profile):
        device = expected_device(stage, work := workload(stage), ranks, gpu_gb)
        with without_messages():  # the result says it
            plans.append(plan_memory(choose_trained_weights(stage, work, device)[1], device))
    return max(plans, key=lambda memory: (not memory.fits, memory.total))
