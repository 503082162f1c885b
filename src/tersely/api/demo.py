"""`tersely demo`: `shorten` on a small model, with responses from before and after."""

from dataclasses import dataclass
from itertools import count, islice
from pathlib import Path

from tersely.api.shorten import shorten
from tersely.evaluation.stored import StoredEvaluation
from tersely.storage.records import ResponseRow
from tersely.storage.run_folder import RunFolder
from tersely.verdict.proof import Proof

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# Sized for this model and task, whatever the hardware could hold, so that results can be compared.
_SETTINGS = {
    "model": MODEL,
    "data": "demo2:train",
    "eval_data": "demo2:test",
    "profile": "cpu",
    "extract": "last-number",
    "goal": {"cut": 70, "max_loss": 1},
    "steps": 64,
    "lr": 3e-5,
    "eval": {"samples": 1, "max_tokens": 512},
    "split.validation_samples": 1,
    # Only about 1% of the first responses are rewarded within it, and on this task that is known to be
    # enough.
    "max_tokens": 32,
    "check_limit": False,
}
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
        stop_after_tokens: A budget of sampled tokens, in place of the demo's most steps.

    Example:
        >>> print(tersely.demo(seed=1).reason)
    """
    folder = RunFolder(Path(out) if out else _default_folder(resume))
    settings = {} if resume and folder.has_trained() else _SETTINGS
    if stop_after_tokens is not None:  # these steps are never reached, since each samples more than one token
        settings = settings | {"stop_after_tokens": stop_after_tokens, "steps": max(stop_after_tokens, 1)}
    proof = shorten(None, None, folder.path, recipe=recipe, seed=seed, resume=resume, settings=settings)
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
