"""`tersely demo`: train a small model, and test it beside the original."""

import logging
import shutil
from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from tersely.api.arguments import detect_profile
from tersely.api.train import train
from tersely.config.catalogue import SHORTEN_RECIPE
from tersely.config.layers import given
from tersely.config.resolve import resolve_eval
from tersely.config.schema import EvalConfig, Goal
from tersely.evaluation.stored import StoredEvaluation
from tersely.storage.migrations import stage_configs
from tersely.storage.records import ResponseRow
from tersely.storage.run_folder import RunFolder
from tersely.verdict.proof import Proof

log = logging.getLogger(__name__)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sized for this model and task, whatever the hardware could hold, so that results can be compared.
_SHARED = {"profile": "cpu", "extract": "last-number"}
_TRAINING = {"data": "demo2:train", "steps": 40, "prompts": 8, "lr": 3e-5, "save_every": 100, "report": False}
_TESTING = {"data": "demo2:test", "eval.samples": 1, "eval.max_tokens": 512}
# Only about 1% of the first responses are rewarded within it, and on this task that is known to be enough.
_TOKEN_LIMIT = 32
_LIMIT = {"max_tokens": _TOKEN_LIMIT, "check_limit": False}
_SHOWN_PROBLEMS = 3


@dataclass(frozen=True, kw_only=True)
class Demo(Proof):
    """The demo's verdict, with the fields of `Proof`.

    Attributes:
        examples: The first test problems, each with its row of samples.jsonl before and after training.
    """

    examples: list[tuple[ResponseRow, ResponseRow]]


def demo(
    out: str | Path | None = None,
    *,
    recipe: str | Path | None = None,
    seed: int | None = None,
    stop_after_tokens: int | None = None,
    resume: bool = False,
) -> Demo:
    """Shorten SmolLM2-135M-Instruct on word problems, and show it before and after. It needs no GPU.

    The test has wordings that training never saw. The arguments that are not listed here are those of
    `train`.

    Args:
        out: The run folder. If you leave it out, a new one is made under runs/.
        stop_after_tokens: A budget of sampled tokens, in place of the demo's number of steps.

    Example:
        >>> print(tersely.demo(seed=1).reason)
    """
    from tersely.hardware.ranks import drive
    from tersely.trainer.resuming import stored_config

    folder = RunFolder(Path(out) if out else _default_folder(resume))
    shared, flags = _SHARED | {"model": MODEL}, given(seed=seed, stop_after_tokens=stop_after_tokens)
    if stored := stored_config(folder, flags, resume=resume):
        seed = stage_configs(stored)[0]["seed"]
    else:
        recipe, flags = recipe or SHORTEN_RECIPE, shared | _TRAINING | _LIMIT | flags
    if stop_after_tokens is not None:
        flags["steps"] = max(stop_after_tokens, 1)  # never reached: a step samples more than one token
    train(None, None, folder.path, recipe=recipe, resume=resume, settings=flags)

    config = resolve_eval(shared | _TESTING | given(seed=seed), detect_profile=detect_profile)
    return drive(lambda _: _test(folder, config), config.hardware)


def _test(folder: RunFolder, config: EvalConfig) -> Demo:
    from tersely.evaluation.evaluator import Evaluator
    from tersely.evaluation.problem_sets import load_set
    from tersely.models.chat_format import ChatFormat
    from tersely.shortening.final_test import final_test

    test = Evaluator(load_set(config.tasks[0], config, "eval"), config, ChatFormat.load(MODEL))
    with folder.locked():
        shutil.rmtree(folder.tests / "after", ignore_errors=True)  # a resumed demo may have trained on
        proof = final_test(folder, test, Goal(), _TOKEN_LIMIT)
    before, after = (StoredEvaluation(folder.tests / name).groups() for name in ("before", "after"))
    pairs = islice(zip(before, after, strict=True), _SHOWN_PROBLEMS)
    return Demo(**vars(proof), examples=[(first[0], second[0]) for first, second in pairs])


def _default_folder(resume: bool) -> Path:
    """Choose the first unused of runs/demo, runs/demo-2, ..., or the last used one to resume."""
    latest = None
    for number in count(1):
        folder = Path("runs", "demo" if number == 1 else f"demo-{number}")
        if not folder.exists():
            break
        latest = folder
    return latest if resume and latest else folder
