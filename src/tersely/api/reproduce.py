"""`tersely reproduce`: a paper's published run, with its figures beside the paper's."""

import logging
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from tersely.api.arguments import Data, as_settings, detect_profile
from tersely.api.evaluate import evaluate_sets
from tersely.config.catalogue import load_paper, load_preset
from tersely.config.layers import Layer, merge
from tersely.config.resolve import resolve_train
from tersely.config.schema import EvalConfig, Pipeline
from tersely.core.progress import show_messages
from tersely.evaluation.statistics import Suite
from tersely.storage.files import check_unused, write_record
from tersely.storage.run_folder import RunFolder

log = logging.getLogger(__name__)

MEAN = "mean"
_ABOUT_TRAINING_DATA = {"model", "data", "columns", "encoding"}

Figures = dict[str, float | None]


@dataclass(frozen=True)
class Reproduction:
    """The figures of a paper's run, beside those that the paper reports.

    Attributes:
        model: The folder of the trained model.
        sets: For each set, and for their `mean`, the figures `before` and `after` training, and the paper's
            as `paper_before` and `paper_after`. Each has `pass_at_1` and `mean_tokens`, or None in their
            place where the paper's is not known.
        source: Where the paper's figures come from.
    """

    model: Path
    sets: dict[str, dict[str, Figures]]
    source: str


def reproduce(
    paper: str,
    *,
    out: str | Path,
    model: str | Path | None = None,
    data: Data | None = None,
    sets: Sequence[Data] = (),
    profile: str | None = None,
    seed: int | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Reproduction:
    """Train as a paper did, evaluate on its sets before and after, and show the paper's figures beside yours.

    The arguments that are not listed here are those of `train`.

    Args:
        paper: The published run: dler-1.5b, dler-7b, lead-7b, lead-14b, critique-7b, critique-8b,
            pm4grpo-1.5b or pm4grpo-7b.
        out: The folder that gets the run, the two evaluations and reproduction.json.
        model: Another model than the paper's.
        data: Other training problems than the paper's.
        sets: A set to evaluate on, in place of the paper's. A file with the name of one of those, such as
            aime24.jsonl, is shown beside its figures.
        resume: Go on where the same command stopped.
        settings: Any setting of the training. One that an evaluation also has applies to both.

    Example:
        >>> result = tersely.reproduce(
        ...     "dler-1.5b", out="runs/paper", model="MODEL", data="problems.jsonl", sets=["test.jsonl"]
        ... )
        >>> print(result.sets["test"]["after"]["pass_at_1"])
    """
    from tersely.hardware.ranks import drive
    from tersely.trainer.launch import launch
    from tersely.trainer.resuming import stored_config

    show_messages()
    name, out = paper.removeprefix("paper-"), Path(out)
    published, folder = load_paper(name), RunFolder(out / "run")
    flags = as_settings(settings, model=model, data=data, profile=profile, seed=seed)
    stored = stored_config(folder, flags, resume=resume)
    resolve = partial(resolve_train, f"paper-{name}", detect_profile=detect_profile, stored=stored)
    config = resolve(flags)
    # Resuming a finished run writes its model again, which would outdate the evaluation of that model.
    trained = stored and folder.has_finished() and config == resolve({})
    first = next(iter(config.stages.values())) if isinstance(config, Pipeline) else config
    shared = {key: flags[key] for key in flags.keys() & EvalConfig.model_fields.keys() - _ABOUT_TRAINING_DATA}
    evaluation = merge({"profile": first.profile, "eval": published.get("eval", {})}, shared)

    def evaluate(weights: str | Path, side: str) -> Suite:
        log.info(f"Evaluating the model {side} training.")
        return evaluate_sets(
            weights, sets, out / side, preset=published["preset"], resume=True, settings=evaluation
        )

    def begin(_: object) -> Suite:
        if not resume:
            check_unused(out)
        if not trained:
            shutil.rmtree(out / "after", ignore_errors=True)
        log.info(f"As published, this run takes an estimated {published['gpu_hours']:,} hours of one H100.")
        return evaluate(first.model, "before")  # first, so that a set that cannot be read costs no training

    def finish(_: object) -> Reproduction:
        rows = _beside_the_paper(before, evaluate(folder.model, "after"), published)
        write_record(out / "reproduction.json", {"paper": name, "sets": rows, "source": published["source"]})
        return Reproduction(folder.model, rows, published["source"])

    before = drive(begin, first.hardware)
    if not trained:
        launch(config, folder, resume=resume)
    return drive(finish, first.hardware)


def _beside_the_paper(before: Suite, after: Suite, published: Layer) -> dict[str, dict[str, Figures]]:
    reported = dict(published.get("figures", {}))
    if set(after.sets) == set(load_preset(published["preset"])["sets"]):  # or the means are of other things
        reported[MEAN] = published.get(MEAN) or _mean(reported, list(after.sets))
    rows: dict[str, dict[str, Figures]] = {name: {} for name in (*after.sets, MEAN)}
    for side, suite in (("before", before), ("after", after)):
        for name, row in rows.items():
            result = suite if name == MEAN else suite.sets[name]
            row[side] = {"pass_at_1": result.pass_at_1, "mean_tokens": result.mean_tokens}
            row[f"paper_{side}"] = _reported(*reported.get(name, {}).get(side, ()))
    return rows


def _mean(reported: Layer, names: Sequence[str]) -> Layer:
    return {
        side: [fmean(column) for column in zip(*(reported[name][side] for name in names), strict=True)]
        for side in ("before", "after")
        if all(side in reported.get(name, {}) for name in names)
    }


def _reported(percent: float | None = None, tokens: float | None = None) -> Figures:
    return {"pass_at_1": percent and round(percent / 100, 6), "mean_tokens": tokens}
