"""`tersely demo`: evaluate a small model, train it, and evaluate it again."""

import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tersely.config.layers import given
from tersely.evaluation.evaluator import read_evaluation
from tersely.evaluation.statistics import Evaluation
from tersely.runs.folder import RunFolder
from tersely.workflows.train import run_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sized for this model and task, and the same on any hardware, so that results can be compared.
_SETTINGS = {
    "profile": "cpu",
    "data": "demo:train",
    "eval_data": "demo:test",
    "extract": "last-number",
    "steps": 22,
    "prompts": 8,
    "max_tokens": 32,
    "lr": 3e-5,
    "save_every": 100,
    "eval.samples": 1,
    "eval.max_tokens": 256,
}
_SHOWN_PROBLEMS = 3


@dataclass(frozen=True)
class Demo:
    """`examples` holds the first test problems, each with its rows of samples.jsonl before and after."""

    folder: Path
    model: Path
    before: Evaluation
    after: Evaluation
    examples: list[tuple[dict[str, object], dict[str, object]]]

    @property
    def token_cut(self) -> float:
        return 1 - self.after.mean_tokens / self.before.mean_tokens


def demo(
    out: str | Path | None = None,
    *,
    recipe: str | Path = "dler",
    seed: int = 0,
    stop_after_tokens: int | None = None,
    resume: bool = False,
) -> Demo:
    """Shorten SmolLM2-135M-Instruct on generated word problems, and test it on wordings it never saw.

    The run goes to `out`, or to a new folder under runs/. With `stop_after_tokens`, that budget takes the
    place of the demo's number of steps.
    """
    flags = _SETTINGS | given(model=MODEL, seed=seed, stop_after_tokens=stop_after_tokens)
    if stop_after_tokens is not None:
        flags["steps"] = max(stop_after_tokens, 1)  # never reached: a step samples more than one token
    run = run_recipe(str(recipe), flags, Path(out) if out else _default_folder(resume), resume=resume)

    evaluations = list(RunFolder(run.folder).evaluations().values())
    folders = evaluations[0], evaluations[-1]
    before, after = (_first_responses(folder) for folder in folders)
    examples = list(zip(before, after, strict=True))
    return Demo(run.folder, run.model, read_evaluation(folders[0]), read_evaluation(folders[1]), examples)


def _default_folder(resume: bool) -> Path:
    """The first unused of runs/demo, runs/demo-2, ..., or the last used one to resume."""
    latest = None
    for number in count(1):
        folder = Path("runs", "demo" if number == 1 else f"demo-{number}")
        if not folder.exists():
            break
        latest = folder
    return latest if resume and latest else folder


def _first_responses(folder: Path) -> list[dict[str, object]]:
    samples = read_evaluation(folder).samples
    lines = (folder / "samples.jsonl").read_bytes().splitlines()
    return [json.loads(line) for line in lines[::samples][:_SHOWN_PROBLEMS]]
