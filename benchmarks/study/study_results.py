"""What the study compares, and its results file: one row for each measurement."""

import csv
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from statistics import fmean
from typing import Literal

from pydantic import TypeAdapter

RESULTS = Path(__file__).parents[2] / "docs" / "study.csv"
RECIPES = ("lead", "dler", "da-dler", "critique", "grpo", "pm4grpo", "combined")
FULL = "combined-full"
SEEDS = (0, 1, 2)
RATES = (4e-5, 1.5e-5)
TUNED_AS = {"da-dler": "dler", "combined": FULL}
TUNED = tuple(recipe for recipe in (FULL, *RECIPES) if recipe not in TUNED_AS)
WITHOUT = {
    "filter": {"filter": "all"},
    "critique": {"refiner": "none"},
    "conformance": {"rewards.conformance": False},
    "length reward": {"rewards.lead": False, "rewards.correct": True},
    "difficulty weights": {"advantage.difficulty": False},
    "difficulty limits": {"limit": "fixed"},
}
CONTROLS = {"untrained": {}, "be brief": {"eval.control": "brief"}}

Split = Literal["trial", "validation", "test"]


@dataclass(frozen=True)
class Measurement:
    """An error is the standard error over problems. A trial is a short run, on validation problems."""

    task: str
    name: str
    split: Split
    seed: int
    limit: int
    rate: float
    sampled_tokens: int
    accuracy: float
    accuracy_error: float
    tokens: float
    tokens_error: float
    processor: str


def read_results(path: Path, **wanted: object) -> list[Measurement]:
    if not path.exists():
        return []
    with path.open(newline="") as file:
        rows = TypeAdapter(list[Measurement]).validate_python(list(csv.DictReader(file)))
    return [row for row in rows if wanted.items() <= asdict(row).items()]


def append_result(path: Path, row: Measurement) -> None:
    with path.open("a", newline="") as file:
        writer = csv.DictWriter(file, [field.name for field in fields(row)], lineterminator="\n")
        if not file.tell():
            writer.writeheader()
        writer.writerow(asdict(row))


def preferred(rows: Sequence[Measurement]) -> Measurement:
    """The shortest of the rows whose accuracy is within a standard error of the best."""
    best = max(rows, key=lambda row: row.accuracy)
    close = [row for row in rows if row.accuracy >= best.accuracy - best.accuracy_error]
    return min(close, key=lambda row: row.tokens)


def rate_trials(rows: Sequence[Measurement], name: str) -> list[Measurement]:
    return [row for row in rows if (row.name, row.split) == (TUNED_AS.get(name, name), "validation")]


def at_tuned_rate(rows: Sequence[Measurement], name: str) -> list[Measurement]:
    """The rows of a name, less those at a rate that lost on validation problems."""
    trials, own = rate_trials(rows, name), [row for row in rows if row.name == name]
    return [row for row in own if row.rate == preferred(trials).rate] if trials else own


def ranked_without_teacher(rows: Sequence[Measurement]) -> dict[str, list[Measurement]]:
    """The test rows of each recipe that runs on data with no teacher, the most accurate recipe first."""
    tests = {
        name: [row for row in at_tuned_rate(rows, name) if row.split == "test"]
        for name in RECIPES
        if name != "pm4grpo"
    }
    return dict(sorted(tests.items(), key=lambda item: -fmean([row.accuracy for row in item[1]] or [0])))
