"""Train every recipe on the same budget of sampled tokens, and measure its accuracy and length.

Each measurement adds a row to the results file and is not made again; a run that was cut short resumes.
Several copies of this command share the work.
"""

import argparse
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from filelock import FileLock, Timeout
from study_results import (
    CONTROLS,
    FULL,
    RATES,
    RECIPES,
    RESULTS,
    SEEDS,
    TUNED,
    TUNED_AS,
    WITHOUT,
    Measurement,
    Split,
    append_result,
    preferred,
    ranked_without_teacher,
    rate_trials,
    read_results,
)
from study_runs import DEMO, Arm, Task, evaluate, train

from tersely.api.demo import MODEL
from tersely.storage.files import link_folder

BUDGET, TRIAL_BUDGET, DLER_BEFORE_DA = 100_000, 30_000, 75_000
TRIAL_LIMITS = (32, 56)
MAWPS_LIMIT = 64


class Study:
    def __init__(self, results: Path, work: Path) -> None:
        self._results, self._work = results, work
        work.mkdir(parents=True, exist_ok=True)

    def arms(self, mawps: Task | None) -> Iterator[Arm]:
        """One seed of everything comes first, so that a study cut short still compares all recipes."""
        yield from map(Arm, CONTROLS)
        yield from (Arm(recipe, rate=rate) for recipe in TUNED for rate in RATES)
        yield from (Arm(FULL, without=part) for part in WITHOUT)
        yield from (Arm(recipe, seed=seed) for seed in SEEDS for recipe in (*RECIPES, *CONTROLS))
        if mawps:
            yield from (Arm(recipe, mawps, limit=MAWPS_LIMIT) for recipe in self._best_without_teacher())
            yield from (Arm(control, mawps) for control in CONTROLS)

    def measure(self, arm: Arm) -> None:
        """Does nothing if the arm is measured, or another process has it."""
        if arm.recipe == "da-dler":  # it branches off dler's run
            arm = replace(arm, recipe="dler")
        if arm.recipe not in CONTROLS:
            recipe = TUNED_AS.get(arm.recipe, arm.recipe)
            arm = replace(
                arm, limit=arm.limit or self._tuned_limit(recipe), rate=arm.rate or self._tuned_rate(recipe)
            )
        with suppress(Timeout):
            self._run(arm, blocking=False)

    def _tuned_limit(self, recipe: str) -> int:
        """The winner's run goes on as the trial of the first rate."""
        trials = [Arm(recipe, limit=limit, rate=RATES[0]) for limit in TRIAL_LIMITS]
        with self._lock(f"limit-of-{recipe}"):
            for arm in trials:
                if not self._rows(**arm.key, split="trial"):
                    self._record(arm, "trial", *train(arm, self._folder(arm), TRIAL_BUDGET))
            winner = preferred(self._rows(name=recipe, split="trial")).limit
            for arm in trials:
                if arm.limit != winner:
                    self._drop_weights(arm)
        return winner

    def _tuned_rate(self, recipe: str) -> float:
        """These trials take the whole budget, since too high a rate wins early and does its harm late."""
        limit = self._tuned_limit(recipe)
        for rate in RATES:
            self._run(Arm(recipe, limit=limit, rate=rate), blocking=True)
        return preferred(rate_trials(self._rows(), recipe)).rate

    def _run(self, arm: Arm, *, blocking: bool) -> None:
        informs_a_choice = (
            arm.task == DEMO and arm.seed == SEEDS[0] and arm.recipe not in (*CONTROLS, "combined")
        )
        splits: tuple[Split, ...] = ("validation", "test") if informs_a_choice else ("test",)
        with self._lock(str(arm), blocking=blocking):
            if not (missing := [split for split in splits if not self._rows(**arm.key, split=split)]):
                return
            if arm.recipe == "dler":
                self._branch_off_da_dler(arm)
            model, sampled = (MODEL, 0) if arm.recipe in CONTROLS else train(arm, self._folder(arm), BUDGET)
            for split in missing:
                self._record(arm, split, model, sampled)
            self._drop_weights(arm)

    def _branch_off_da_dler(self, dler: Arm) -> None:
        """It starts from a DLER model, with the paper's three to one split of the budget."""
        arm = replace(dler, recipe="da-dler")
        if not self._rows(**arm.key, split="test"):
            start = self._folder(dler) / "branch"
            model, before = train(dler, self._folder(dler), DLER_BEFORE_DA)
            link_folder(model, start)
            model, after = train(arm, self._folder(arm), BUDGET - before, start)
            self._record(arm, "test", model, before + after)
            self._drop_weights(arm)

    def _record(self, arm: Arm, split: Split, model: str | Path, sampled: int) -> None:
        row = evaluate(arm, split, model, sampled, self._work / f"{arm}.{split}")
        with self._lock("results"):
            append_result(self._results, row)

    def _best_without_teacher(self) -> list[str]:
        ranked = ranked_without_teacher(self._rows(task=DEMO.name))
        if any(len(own) < len(SEEDS) for own in ranked.values()):
            return []  # the process that measures the last of them goes on to MAWPS
        return list(ranked)[:3]

    def _rows(self, **wanted: object) -> list[Measurement]:
        with self._lock("results"):
            return read_results(self._results, **wanted)

    def _folder(self, arm: Arm) -> Path:
        return self._work / str(arm)

    def _drop_weights(self, arm: Arm) -> None:
        for name in ("checkpoints", "model", "branch"):
            shutil.rmtree(self._folder(arm) / name, ignore_errors=True)

    def _lock(self, name: str, *, blocking: bool = True) -> FileLock:
        return FileLock(self._work / f".{name}.lock", blocking=blocking)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, default=RESULTS, help="The file of measurements.")
    parser.add_argument("--work", type=Path, default=Path("runs/study"), help="The folder for the runs.")
    parser.add_argument("--mawps", nargs=2, metavar=("TRAIN", "TEST"), help="The files of the second task.")
    arguments = parser.parse_args()
    study = Study(arguments.results, arguments.work)
    for arm in study.arms(arguments.mawps and Task("mawps", *arguments.mawps)):
        study.measure(arm)


if __name__ == "__main__":
    main()
