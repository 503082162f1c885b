"""Train every recipe on the same budget of sampled tokens, and measure its accuracy and length.

Each measurement adds a row to the results file and is not made again; a run that was cut short resumes.
Several copies of this command share the work. `combined` is `combined-full` less the parts that do not pay on
validation problems, so run with `--skip combined` until those are known.
"""

import argparse
import json
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean, stdev

import torch
from common import MODEL
from filelock import FileLock, Timeout
from study_results import (
    CONTROLS,
    FULL,
    RECIPES,
    RESULTS,
    SEEDS,
    WITHOUT,
    Measurement,
    Split,
    append_result,
    preferred,
    read_results,
)

import tersely
from tersely.engines.hardware import Hardware
from tersely.engines.settings import HardwareSettings
from tersely.runs.files import link_folder

BUDGET, TRIAL_BUDGET, DLER_BEFORE_DA = 100_000, 30_000, 75_000
TRIAL_LIMITS = (32, 56)
MAWPS_LIMIT = 64


@dataclass(frozen=True)
class Task:
    name: str
    train: str
    test: str


@dataclass(frozen=True)
class Arm:
    task: Task
    recipe: str
    seed: int = 0
    without: str = ""

    @property
    def name(self) -> str:
        return f"{self.recipe} less {self.without}" if self.without else self.recipe


DEMO = Task("demo", "demo:train", "demo:test")


class Study:
    def __init__(self, results: Path, work: Path) -> None:
        self._results, self._work = results, work
        work.mkdir(parents=True, exist_ok=True)

    def arms(self, mawps: Task | None) -> Iterator[Arm]:
        """One seed of everything comes first, so that a study cut short still compares all recipes."""
        singles = [recipe for recipe in RECIPES if recipe != "combined"]
        yield from (Arm(DEMO, recipe) for recipe in (FULL, *singles, *CONTROLS))
        yield from (Arm(DEMO, FULL, without=part) for part in WITHOUT)
        yield from (Arm(DEMO, recipe, seed) for seed in SEEDS for recipe in (*RECIPES, *CONTROLS))
        if mawps:
            yield from (Arm(mawps, recipe) for recipe in (*self._best_without_teacher(), *CONTROLS))

    def measure(self, arm: Arm) -> None:
        """Does nothing if the arm is measured, or another process has it."""
        if arm.recipe == "da-dler":  # it branches off dler's run
            arm = replace(arm, recipe="dler")
        with suppress(Timeout), self._lock(f"{arm.task.name}-{arm.name}-{arm.seed}", blocking=False):
            if self._rows(task=arm.task.name, name=arm.name, seed=arm.seed, split="test"):
                return
            if arm.recipe in CONTROLS:
                self._evaluate(arm, MODEL, "test", 0, 0)
                return
            limit = self._tuned_limit(arm.recipe) if arm.task == DEMO else MAWPS_LIMIT
            if arm.recipe == "dler":
                self._branch_off_da_dler(arm, limit)
            self._finish(arm, limit, *self._train(arm, limit, BUDGET))

    def _tuned_limit(self, recipe: str) -> int:
        """The winner's run goes on to become seed 0."""
        arm = Arm(DEMO, recipe)
        with self._lock(f"tuning-{recipe}"):
            for limit in TRIAL_LIMITS:
                if not self._rows(name=recipe, split="trial", limit=limit):
                    model, sampled = self._train(arm, limit, TRIAL_BUDGET)
                    self._evaluate(arm, model, "trial", limit, sampled)
            winner = preferred(self._rows(name=recipe, split="trial")).limit
            for loser in set(TRIAL_LIMITS) - {winner}:
                _drop_weights(self._folder(arm, loser))
        return winner

    def _branch_off_da_dler(self, dler: Arm, limit: int) -> None:
        """It starts from a DLER model, with the paper's three to one split of the budget."""
        arm = Arm(dler.task, "da-dler", dler.seed)
        if not self._rows(task=arm.task.name, name=arm.name, seed=arm.seed, split="test"):
            start = self._folder(dler, limit) / "branch"
            model, before = self._train(dler, limit, DLER_BEFORE_DA)
            link_folder(model, start)
            model, after = self._train(arm, limit, BUDGET - before, start)
            self._finish(arm, limit, model, before + after)

    def _train(self, arm: Arm, limit: int, budget: int, start: str | Path = MODEL) -> tuple[Path, int]:
        run = tersely.train(
            start,
            arm.task.train,
            self._folder(arm, limit),
            recipe=arm.recipe,
            profile="cpu",
            seed=arm.seed,
            steps=budget,
            stop_after_tokens=budget,
            prompts=16,
            max_tokens=limit,
            lr=4e-5,
            extract="last-number",
            save_every=5,
            resume=True,
            settings={"keep_checkpoints": 1, "report": False, **WITHOUT.get(arm.without, {})},
        )
        return run.model, sum(row["sampled_tokens"] for row in run.metrics)

    def _finish(self, arm: Arm, limit: int, model: Path, sampled: int) -> None:
        """The parts of `combined` are chosen on validation problems, so their runs are measured there too."""
        if arm.recipe == FULL and not self._rows(name=arm.name, split="validation"):
            self._evaluate(arm, model, "validation", limit, sampled)
        self._evaluate(arm, model, "test", limit, sampled)
        _drop_weights(model.parent)

    def _evaluate(self, arm: Arm, model: str | Path, split: Split, limit: int, sampled: int) -> None:
        out = self._folder(arm, limit).with_suffix(f".{split}")
        shutil.rmtree(out, ignore_errors=True)
        tersely.evaluate(
            model,
            arm.task.test if split == "test" else "demo:validation",
            out,
            samples=1 if split == "trial" else 2,
            max_tokens=256,
            extract="last-number",
            seed=arm.seed,
            settings=CONTROLS.get(arm.recipe),
        )
        row = Measurement(
            arm.task.name,
            arm.name,
            split,
            arm.seed,
            limit,
            sampled,
            *_mean_and_error(out / "samples.jsonl", "correct"),
            *_mean_and_error(out / "samples.jsonl", "tokens"),
            _processor(),
        )
        with self._lock("results"):
            append_result(self._results, row)

    def _best_without_teacher(self) -> list[str]:
        names = [name for name in RECIPES if name != "pm4grpo"]
        tests = {name: self._rows(task=DEMO.name, name=name, split="test") for name in names}
        if any(len(rows) < len(SEEDS) for rows in tests.values()):
            return []  # the process that measures the last of them goes on to MAWPS
        return sorted(names, key=lambda name: -fmean(row.accuracy for row in tests[name]))[:3]

    def _rows(self, **wanted: object) -> list[Measurement]:
        with self._lock("results"):
            return read_results(self._results, **wanted)

    def _folder(self, arm: Arm, limit: int) -> Path:
        return self._work / f"{arm.task.name}-{arm.name}-{limit}-{arm.seed}".replace(" ", "-")

    def _lock(self, name: str, *, blocking: bool = True) -> FileLock:
        return FileLock(self._work / f".{name}.lock", blocking=blocking)


def _mean_and_error(samples: Path, field: str) -> tuple[float, float]:
    """The error is the standard error over problems."""
    problems = defaultdict(list)
    for row in map(json.loads, samples.read_bytes().splitlines()):
        problems[row["id"]].append(row[field])
    means = [fmean(values) for values in problems.values()]
    return round(fmean(means), 4), round(stdev(means) / len(means) ** 0.5, 4)


def _processor() -> str:
    hardware = Hardware.detect(HardwareSettings())
    on_gpu = hardware.device.type == "cuda"
    name = torch.cuda.get_device_name(hardware.device) if on_gpu else torch.cpu.get_capabilities()["cpu_name"]
    return f"{name} {'bf16' if hardware.dtype == torch.bfloat16 else 'fp32'}"


def _drop_weights(run: Path) -> None:
    for name in ("checkpoints", "model", "branch"):
        shutil.rmtree(run / name, ignore_errors=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="Name a new file to start afresh.")
    parser.add_argument("--work", type=Path, default=Path("runs/study"), help="The folder for the runs.")
    parser.add_argument("--mawps", nargs=2, metavar=("TRAIN", "TEST"), help="The files of the second task.")
    parser.add_argument("--skip", action="append", default=[], metavar="NAME", help="Leave a recipe out.")
    arguments = parser.parse_args()
    study = Study(arguments.results, arguments.work)
    for arm in study.arms(arguments.mawps and Task("mawps", *arguments.mawps)):
        if arm.recipe not in arguments.skip:
            study.measure(arm)


if __name__ == "__main__":
    main()
