"""Training and measuring one arm of the study."""

import json
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev

import torch
from study_results import CONTROLS, WITHOUT, Measurement, Split

import tersely
from tersely.api.demo import MODEL


@dataclass(frozen=True)
class Task:
    name: str
    train: str
    test: str


DEMO = Task("demo", "demo:train", "demo:test")

# bf16 rounds the first updates away, so runs this short would differ by the processor that they met.
_FP32 = {"hardware.precision": "fp32"}


@dataclass(frozen=True)
class Arm:
    """A `limit` or `rate` of 0 is one that tuning has yet to fill in. A control has neither."""

    recipe: str
    task: Task = DEMO
    seed: int = 0
    without: str = ""
    limit: int = 0
    rate: float = 0.0

    @property
    def name(self) -> str:
        return f"{self.recipe} less {self.without}" if self.without else self.recipe

    @property
    def key(self) -> dict[str, object]:
        """What tells its rows from those of other arms."""
        return {
            "task": self.task.name,
            "name": self.name,
            "limit": self.limit,
            "rate": self.rate,
            "seed": self.seed,
        }

    def __str__(self) -> str:
        return "-".join(map(str, self.key.values())).replace(" ", "-")


def train(arm: Arm, folder: Path, budget: int, start: str | Path = MODEL) -> tuple[Path, int]:
    """The model, and the tokens that its run has sampled. A higher budget goes on with the same run."""
    run = tersely.train(
        start,
        arm.task.train,
        folder,
        recipe=arm.recipe,
        profile="cpu",
        seed=arm.seed,
        steps=budget,
        stop_after_tokens=budget,
        prompts=16,
        max_tokens=arm.limit,
        lr=arm.rate,
        extract="last-number",
        save_every=5,
        resume=True,
        settings={
            "keep_checkpoints": 1,
            "report": False,
            "check_limit": False,
            **_FP32,
            **WITHOUT.get(arm.without, {}),
        },
    )
    return run.model, sum(row["sampled_tokens"] for row in run.metrics)


def evaluate(arm: Arm, split: Split, model: str | Path, sampled: int, out: Path) -> Measurement:
    shutil.rmtree(out, ignore_errors=True)
    tersely.evaluate(
        model,
        arm.task.test if split == "test" else "demo:validation",
        out,
        samples=1 if split == "trial" else 2,
        max_tokens=256,
        extract="last-number",
        seed=arm.seed,
        settings=_FP32 | CONTROLS.get(arm.recipe, {}),
    )
    accuracy, accuracy_error = _mean_and_error(out / "samples.jsonl", "correct")
    tokens, tokens_error = _mean_and_error(out / "samples.jsonl", "tokens")
    return Measurement(
        **arm.key,
        split=split,
        sampled_tokens=sampled,
        accuracy=accuracy,
        accuracy_error=accuracy_error,
        tokens=tokens,
        tokens_error=tokens_error,
        processor=_processor(),
    )


def _mean_and_error(samples: Path, field: str) -> tuple[float, float]:
    """The error is the standard error over problems."""
    problems = defaultdict(list)
    for row in map(json.loads, samples.read_bytes().splitlines()):
        problems[row["id"]].append(row[field])
    means = [fmean(values) for values in problems.values()]
    return round(fmean(means), 4), round(stdev(means) / len(means) ** 0.5, 4)


def _processor() -> str:
    on_gpu = torch.cuda.is_available()
    return f"{torch.cuda.get_device_name() if on_gpu else torch.cpu.get_capabilities()['cpu_name']} fp32"
