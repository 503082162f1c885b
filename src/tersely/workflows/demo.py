"""`tersely demo`: train a small model, and test it beside the original."""

import shutil
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from tersely.config.catalogue import SHORTEN_RECIPE
from tersely.config.layers import given
from tersely.config.resolve import resolve_eval
from tersely.config.schema import EvalConfig, Goal
from tersely.engines.chat_format import ChatFormat
from tersely.engines.cluster.ranks import drive
from tersely.engines.hardware import detect_profile
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.stored import Row, StoredEvaluation
from tersely.problems.loading import load_problems
from tersely.runs.folder import RunFolder
from tersely.workflows.proof import Proof, prove
from tersely.workflows.run_record import stored_config
from tersely.workflows.train import run_recipe

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sized for this model and task, whatever the hardware could hold, so that results can be compared.
_SHARED = {"profile": "cpu", "extract": "last-number"}
_TRAINING = {"data": "demo:train", "steps": 22, "prompts": 8, "lr": 3e-5, "save_every": 100, "report": False}
_TESTING = {"data": "demo:test", "eval.samples": 1, "eval.max_tokens": 256}
_LIMIT = 32
_SHOWN_PROBLEMS = 3


@dataclass(frozen=True)
class Demo(Proof):
    """`examples` holds the first test problems, each with its rows of samples.jsonl before and after."""

    examples: list[tuple[Row, Row]]


def demo(
    out: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    seed: int | None = None,
    stop_after_tokens: int | None = None,
    resume: bool = False,
) -> Demo:
    """Shorten SmolLM2-135M-Instruct on generated word problems, and test it on wordings it never saw.

    The run goes to `out`, or to a new folder under runs/. With `stop_after_tokens`, that budget takes the
    place of the demo's number of steps. The default recipe is `lead`, and the default seed 0.
    """
    folder = RunFolder(Path(out) if out else _default_folder(resume))
    shared, flags = _SHARED | {"model": MODEL}, given(seed=seed, stop_after_tokens=stop_after_tokens)
    if stored := stored_config(folder, flags, resume=resume):
        seed = next(iter(stored.get("stages", {"": stored}).values()))["seed"]
    else:
        recipe, flags = recipe or SHORTEN_RECIPE, shared | _TRAINING | {"max_tokens": _LIMIT} | flags
    if stop_after_tokens is not None:
        flags["steps"] = max(stop_after_tokens, 1)  # never reached: a step samples more than one token
    run_recipe(recipe, flags, folder.path, resume=resume)

    config = resolve_eval(shared | _TESTING | given(seed=seed), detect_profile=detect_profile)
    return drive(lambda _: _test(folder, config), config.hardware)


def _test(folder: RunFolder, config: EvalConfig) -> Demo:
    problems = load_problems(config.data, config.columns, purpose="eval")
    with folder.locked():
        shutil.rmtree(folder.tests / "after", ignore_errors=True)  # a resumed demo may have trained on
        proof = prove(folder, Evaluator(problems, config, ChatFormat.load(MODEL)), config, Goal(), _LIMIT)
    before, after = (StoredEvaluation(folder.tests / name).groups() for name in ("before", "after"))
    pairs = islice(zip(before, after, strict=True), _SHOWN_PROBLEMS)
    return Demo(**vars(proof), examples=[(first[0], second[0]) for first, second in pairs])


def _default_folder(resume: bool) -> Path:
    """The first unused of runs/demo, runs/demo-2, ..., or the last used one to resume."""
    latest = None
    for number in count(1):
        folder = Path("runs", "demo" if number == 1 else f"demo-{number}")
        if not folder.exists():
            break
        latest = folder
    return latest if resume and latest else folder
