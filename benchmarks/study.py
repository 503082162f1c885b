"""Train recipes for the same sampled tokens, test them, and print a table for each study.

Each run adds a row to the results file and is not made again, and a run that was cut short resumes. Only its
test's responses are kept. Several copies of this command share the work. With one thread each, they are
faster than one copy with all threads.
"""

import argparse
import json
import re
import shutil
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from statistics import fmean

from filelock import FileLock, Timeout
from studies.designs import Arm, Study, all_studies
from studies.tables import RESULTS, Result, read_results, table

import tersely
from tersely.storage.files import read_lines


def measure(study: Study, name: str, seed: int, folder: Path) -> Result:
    arm, model, runs = study.arms[name], study.model, []
    for recipe in arm.shares:
        runs.append(_train(study, arm, model, recipe, seed, folder / "runs" / recipe))
        model = runs[-1].model
    if arm.merged:
        shutil.rmtree(merged := folder / "runs/merged", ignore_errors=True)
        model = tersely.merge(study.model, model, merged).model
    shutil.rmtree(test := folder / "test", ignore_errors=True)
    tersely.evaluate(model, study.test, test, seed=seed, settings=study.test_settings)
    rows = [*read_lines(test / "samples.jsonl")]
    return Result(
        study.name,
        name,
        seed,
        sampled=sum(step["sampled_tokens"] for run in runs for step in run.metrics),
        accuracy=round(fmean(row["correct"] for row in rows), 4),
        tokens=round(fmean(row["tokens"] for row in rows), 2),
        figures=study.figures([] if arm.merged else runs, rows),
    )


def _train(study: Study, arm: Arm, model: str | Path, recipe: str, seed: int, out: Path) -> tersely.Run:
    budget = round(arm.shares[recipe] * study.budget)
    length = {} if recipe == "stop" else {"steps": budget, **study.schedule}  # `stop` takes a single step
    return tersely.train(
        model,
        study.train,
        out,
        recipe=recipe,
        profile="cpu",
        seed=seed,
        stop_after_tokens=budget,
        resume=True,
        settings={"report": False, "keep_checkpoints": 1, **length, **study.settings, **arm.settings},
    )


def complete(study: Study, seeds: list[int], work: Path, results: Path) -> None:
    """Measure each arm that has no result yet, unless another copy of this command is at it."""
    for seed in seeds:
        for name in study.arms:
            folder = work / "-".join(re.findall(r"\w+", f"{study.name} {name} seed{seed}"))
            with suppress(Timeout), FileLock(f"{folder}.lock", blocking=False):
                if (name, seed) not in [(one.name, one.seed) for one in read_results(results, study)]:
                    line = json.dumps(asdict(measure(study, name, seed, folder)))
                    with results.open("a") as file:
                        print(line, file=file)
                    shutil.rmtree(folder / "runs", ignore_errors=True)  # all of them would take 60 GB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="overthinker, template or mawps. The default is all.")
    parser.add_argument("--mawps", nargs=2, metavar=("TRAIN", "TEST"), help="The files of that study.")
    parser.add_argument("--results", type=Path, default=RESULTS, help="The file of results.")
    parser.add_argument("--work", type=Path, default=Path("runs/study"), help="The runs' folder.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    given = parser.parse_args()
    (work := given.work.resolve()).mkdir(parents=True, exist_ok=True)
    with FileLock(work / "data.lock"):
        studies = {study.name: study for study in all_studies(work, given.mawps)}
    if unknown := set(given.names) - set(studies):
        parser.error(f"Choose among {', '.join(studies)}, and not {min(unknown)}. mawps needs --mawps.")
    for name in given.names or studies:
        complete(studies[name], given.seeds, work, given.results)
        print(table(read_results(given.results, studies[name]), studies[name]), end="\n\n")


if __name__ == "__main__":
    main()
