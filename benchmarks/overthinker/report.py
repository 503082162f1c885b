"""Shorten the model that overthinks, and report how much of its possible cut the run got, and at what cost.

The possible cut is known, since each problem's shortest sound response is one pass of working. It exits with
1 unless every run passes with 90% of that cut. A run that is finished is read from its folder.
"""

import argparse
import json
import random
import sys
from itertools import accumulate
from pathlib import Path
from statistics import fmean, stdev

from make import DEEP, TARGET, build_tokenizer, write_problems

import tersely
from tersely.config.layers import parse_assignments


def read(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def deep_solve_rates(evaluation: Path) -> list[float]:
    outcomes: dict[str, list[bool]] = {}
    for row in read(evaluation / "samples.jsonl"):
        if row["columns"]["depth"] >= DEEP:
            outcomes.setdefault(row["id"], []).append(row["correct"])
    return [*map(fmean, outcomes.values())]


def report(proof: tersely.Proof) -> bool:
    run = proof.folder
    shortest = fmean(row["columns"]["one_pass_tokens"] for row in read(run / "test/before/samples.jsonl"))
    share = proof.token_cut / (1 - shortest / proof.tokens_before)
    before, after = (deep_solve_rates(run / "test" / side) for side in ("before", "after"))
    error = stdev(b - a for a, b in zip(before, after, strict=True)) / len(before) ** 0.5
    steps = read(run / "metrics.jsonl")
    trained = sum(row["sampled_tokens"] for row in steps)
    length = 1 - TARGET * (1 - shortest / proof.tokens_before)  # of the original's, at the target
    first = fmean(row["tokens"] for row in read(run / "eval/step-000000/samples.jsonl"))
    spent = accumulate(row["sampled_tokens"] for row in steps)
    reached = (
        f"{n:,}"
        for row, n in zip(steps, spent, strict=True)
        if row.get("eval_mean_tokens", first) <= length * first
    )
    measured = sum(row["tokens"] for file in run.glob("*/*/samples.jsonl") for row in read(file))
    cells = (
        *(
            run.name,
            proof.verdict,
            f"{100 * proof.goal_max_loss:g}",
            f"{proof.token_cut:.1%}",
            f"{share:.0%}",
        ),
        f"{100 * proof.accuracy_change:+.1f}",
        f"{100 * (fmean(after) - fmean(before)):+.1f} ± {196 * error:.1f}",
        *(len(steps), next(reached, ""), f"{trained:,}", f"{measured:,}"),
    )
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    return proof.verdict == "pass" and share >= TARGET


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--work", type=Path, default=Path("runs/overthinker"), help="The folder for the runs."
    )
    parser.add_argument("--model", type=Path, default=Path(__file__).with_name("model"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--set", action="append", default=[], help="A setting of `shorten`, as KEY=VALUE.")
    parser.add_argument("--recipe", action="append", default=[], help="It may be repeated, as for `shorten`.")
    given = parser.parse_args()
    given.work.mkdir(parents=True, exist_ok=True)
    write_problems(data := given.work / "problems.jsonl", 2000, build_tokenizer(), random.Random(1))
    print("| Run | Verdict | Margin | Cut | Of the possible | Accuracy | On deep problems | Steps |", end="")
    print(" Tokens to the target | In training | In measuring |\n" + "|---" * 11 + "|")
    met, settings = [], parse_assignments(given.set)
    for seed in given.seeds:
        out = given.work / "-".join([f"seed{seed}", *given.recipe, *given.set])
        options = {"seed": seed, "recipe": given.recipe or None, "settings": settings}
        met.append(report(tersely.shorten(given.model, data, out, resume=True, **options)))
    sys.exit(not all(met))


if __name__ == "__main__":
    main()
