"""What each study compares, on which model and problems, and which figures of its own it takes."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from statistics import fmean
from typing import Any

from overthinker.make import DEEP, TARGET, build_tokenizer, write_problems

import tersely
from tersely.api.demo import MODEL
from tersely.storage.files import read_lines

Settings = dict[str, Any]
Figures = dict[str, float]
Rows = Sequence[dict[str, Any]]

_OVERTHINKER = Path(__file__).parents[1] / "overthinker/model"
_GDPO = {"advantage": f"{Path(__file__).with_name('gdpo.py')}:Decoupled"}
_EIGHT = {"updates": 8}  # as in DLER's paper. In the profile's two, no token ever reaches the clip
_HASTY = {"lr": 5e-4}
_ROOM = {"max_tokens": 256}  # as in PM4GRPO's paper, nearly every response of the original fits


@dataclass(frozen=True)
class Arm:
    """Recipes that run one after another, each up to its share of the budget. No recipe is the original."""

    shares: dict[str, float]
    settings: Settings = field(default_factory=dict)
    merged: bool = False


_DLER_AND_THEN_DA = Arm({"dler": 0.75, "da-dler": 0.25})  # the paper's split


@dataclass(frozen=True)
class Study:
    """`figures` takes an arm's runs and the responses of its test, and names each figure by its column."""

    name: str
    model: str | Path
    train: str | Path
    test: str | Path
    budget: int
    arms: dict[str, Arm]
    settings: Settings
    schedule: Settings
    test_settings: Settings
    figures: Callable[[Sequence[tersely.Run], Rows], Figures]


def all_studies(work: Path, mawps: Sequence[str] | None) -> list[Study]:
    return [_overthinker(work), _template(), *([_mawps(*mawps)] if mawps else [])]


def _plain(*recipes: str) -> dict[str, Arm]:
    return {"The original": Arm({}), **{f"`{recipe}`": Arm({recipe: 1}) for recipe in recipes}}


def _overthinker(work: Path) -> Study:
    arms = {
        **_plain("grpo", "lead", "dler", "combined"),
        "`da-dler`": _DLER_AND_THEN_DA,
        # These two reach the target long before the budget is spent.
        "`trim`": Arm({"trim": 0.15}),
        "`stop`": Arm({"stop": 0.15}),
        "`combined` with GDPO": Arm({"combined": 1}, _GDPO),
        "`dler` in 8 updates": Arm({"dler": 1}, _EIGHT),
        "That without batch scaling": Arm({"dler": 1}, _EIGHT | {"advantage.scale": "group"}),
        "That without the higher clip": Arm({"dler": 1}, _EIGHT | {"loss.clip_high": 0.2}),
        "That without dynamic sampling": Arm({"dler": 1}, _EIGHT | {"filter": "all"}),
        "`dler` at too high a rate": Arm({"dler": 1}, _HASTY),
        "That merged": Arm({"dler": 1}, _HASTY, merged=True),
    }
    train, validation, test = _write_sums(work, {"train": 1000, "validation": 100, "test": 1000})
    return Study(
        "overthinker",
        _OVERTHINKER,
        train,
        test,
        400_000,
        arms,
        settings={"eval_data": str(validation), "eval.samples": 1, "eval.max_tokens": 512},
        schedule={"eval_every": 4, "save_every": 20},
        test_settings={"eval.samples": 4, "eval.max_tokens": 512},
        figures=_depth_and_speed,
    )


def _template() -> Study:
    arms = {
        **_plain("lead", "dler", "combined"),
        "`da-dler`": _DLER_AND_THEN_DA,
        "`pm4grpo` with room": Arm({"pm4grpo": 1}, _ROOM),
        "`gspo` with room": Arm({"gspo": 1}, _ROOM),
    }
    return _word_problems("template", "demo:train", "demo:test", arms, 32, lambda *_: {})


def _mawps(train: str, test: str) -> Study:
    arms = _plain("dr-grpo", "critique")
    arms["That without the leakage check"] = Arm({"critique": 1}, {"refiner.guard": False})  # as published
    return _word_problems("mawps", train, test, arms, 64, _wrong_groups)


def _word_problems(
    name: str,
    train: str,
    test: str,
    arms: dict[str, Arm],
    token_limit: int,
    figures: Callable[[Sequence[tersely.Run], Rows], Figures],
) -> Study:
    grading = {"extract": "last-number"}
    return Study(
        name,
        MODEL,
        train,
        test,
        100_000,
        arms,
        settings={"prompts": 16, "max_tokens": token_limit, "check_limit": False, "lr": 1.5e-5, **grading},
        schedule={"save_every": 5},
        test_settings={"eval.samples": 2, "eval.max_tokens": 256, **grading},
        figures=figures,
    )


def _write_sums(work: Path, sizes: dict[str, int]) -> list[Path]:
    write_problems(whole := work / "problems.jsonl", sum(sizes.values()), build_tokenizer(), random.Random(1))
    rows = whole.read_text().splitlines(keepends=True)
    random.Random(0).shuffle(rows)  # the shallow problems run out, so the later rows are deeper
    files = [work / f"{part}.jsonl" for part in sizes]
    for file, size in zip(files, sizes.values(), strict=True):
        if not file.exists():
            file.write_text("".join(rows[:size]))
        del rows[:size]
    return files


def _depth_and_speed(runs: Sequence[tersely.Run], test: Rows) -> Figures:
    deep = fmean(row["correct"] for row in test if row["columns"]["depth"] >= DEEP)
    figures = {"On deep problems": round(100 * deep, 2)}
    if runs and (sampled := _sampled_to_the_target(runs)):
        figures["Thousands sampled to the target"] = sampled / 1000
    return figures


def _sampled_to_the_target(runs: Sequence[tersely.Run]) -> int | None:
    original = [*read_lines(runs[0].folder / "eval/step-000000/samples.jsonl")]
    before = fmean(row["tokens"] for row in original)
    target = before - TARGET * (before - fmean(row["columns"]["one_pass_tokens"] for row in original))
    steps = [step for run in runs for step in run.metrics]
    spent = zip(steps, accumulate(step["sampled_tokens"] for step in steps), strict=True)
    return next((tokens for step, tokens in spent if step.get("eval_mean_tokens", before) <= target), None)


def _wrong_groups(runs: Sequence[tersely.Run], test: Rows) -> Figures:
    """A rescued group is no longer counted among the wrong ones, though it was sampled as one."""
    if not (steps := [step for run in runs for step in run.metrics]):
        return {}
    groups, wrong, rescued = (
        sum(step.get(metric, 0) for step in steps)
        for metric in ("groups", "groups_all_wrong", "groups_rescued")
    )
    return {
        "Steps": len(steps),
        "Groups all wrong, in %": round(100 * (wrong + rescued) / groups, 2),
        "Of those rescued, in %": round(100 * rescued / (wrong + rescued), 2),
    }
