"""The demo on three seeds, each tested on its own task and on 200 problems from outside its generator.

A seed that is finished is read from its folder.
"""

import argparse
import json
import random
import tomllib
from pathlib import Path
from statistics import fmean

import tersely
from tersely.api.demo import MODEL
from tersely.data.sources.demo import draw_numbers

Figures = tuple[float, float, float, float]  # accuracy before and after, then tokens before and after


def fresh_problems() -> list[dict[str, object]]:
    wordings = tomllib.loads(Path(__file__).with_name("fresh_wordings.toml").read_text("utf-8"))
    draw = random.Random(0)
    problems: dict[str, int] = {}
    for operation, own in wordings.items():
        for wording in own:
            wanted = len(problems) + 2
            while len(problems) < wanted:
                numbers = draw_numbers(operation, draw)
                problems[wording.format(**numbers)] = numbers["c"]
    return [{"question": question, "answer": answer} for question, answer in problems.items()]


def measure(seed: int, work: Path) -> dict[str, Figures]:
    run = work / f"seed-{seed}"
    if not (run / "verdict.json").exists():
        tersely.demo(run, seed=seed, resume=run.exists())
    fresh = {name: work / f"fresh-{name}-{seed}" for name in ("before", "after")}
    for model, out in zip((MODEL, run / "model"), fresh.values(), strict=True):
        options = {"samples": 1, "max_tokens": 512, "extract": "last-number", "seed": seed, "resume": True}
        tersely.evaluate(model, fresh_problems(), out, **options)
    return {
        "The demo's test": _figures(run / "test" / "before", run / "test" / "after"),
        "Fresh wordings": _figures(*fresh.values()),
    }


def _figures(*folders: Path) -> Figures:
    before, after = (json.loads((folder / "summary.json").read_text()) for folder in folders)
    return 100 * before["pass_at_1"], 100 * after["pass_at_1"], before["mean_tokens"], after["mean_tokens"]


def _spread(values: list[float]) -> str:
    return f"{fmean(values):.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("runs/demo-seeds"), help="The folder for the runs.")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    arguments = parser.parse_args()
    seeds = [measure(seed, arguments.work) for seed in arguments.seeds]
    print("| Problems | Accuracy before, % | After, % | Gain in points | Tokens before | After | Cut, % |")
    print("|---|---|---|---|---|---|---|")
    for name in seeds[0]:
        rows = [(a, b, b - a, m, n, 100 * (1 - n / m)) for a, b, m, n in (seed[name] for seed in seeds)]
        print(f"| {name} | {' | '.join(_spread(list(column)) for column in zip(*rows, strict=True))} |")


if __name__ == "__main__":
    main()
