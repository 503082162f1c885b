"""What a model card says of a run: its training, its prompts and its verdict."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.chat.thinking import THINKING_SWITCHES
from tersely.core.text import code
from tersely.core.values import describe_agreement
from tersely.storage.files import read_record
from tersely.storage.run_folder import RunFolder

_PRIVATE_PROMPTS = {"system": "a system message", "instruction": "an instruction after the last user message"}
_UNTESTED = "This model has no verdict. `tersely eval` and `tersely compare` test it beside its original."
_FALLEN = "A slice of the test or a guard falls beyond the goal. The run's verdict.json says which."
_SERVING = (
    "Serve the weights as they are. Casting or quantising them can undo the training, so check a changed "
    "model with `tersely eval --url` and `tersely compare`."
)


def describe_model(run: RunFolder) -> dict[str, str]:
    """Write the card's sections in Markdown, by their titles. They name no path and no data."""
    configs = run.configs()
    return {
        "Verdict": _verdict(read_record(run.verdict)) if run.verdict.exists() else _UNTESTED,
        "Prompts": _prompts(configs[-1].get("prompt", {})),
        "Training": _training(run, configs),
        "Serving": _SERVING,
    }


def _verdict(proof: Mapping[str, Any]) -> str:
    (least, most), (low, high) = proof["accuracy_change_ci"], proof["token_cut_ci"]
    measure = proof.get("measure", "accuracy")
    doubts = "\n\nverdict.json lists doubts about this test." if proof.get("doubts") else ""
    meaning = f" {describe_agreement(proof['no_majority'])}" if measure == "agreement" else ""
    fallen = any(one["regressed"] for one in (*proof.get("slices", ()), *proof.get("guards", ())))
    reason = _FALLEN if fallen else proof["reason"]  # which would quote a value of the data, or a file's name
    return (
        f"**{proof['verdict'].capitalize()}** on {proof['problems']:,} test problems. {reason}"
        f"{meaning}{doubts}\n\n"
        "| | Original | This model | Change (95% interval) |\n|---|---|---|---|\n"
        f"| {measure.capitalize()} | {proof['accuracy_before']:.1%} | {proof['accuracy_after']:.1%} | "
        f"{100 * proof['accuracy_change']:+.1f} points ({100 * least:+.1f} to {100 * most:+.1f}) |\n"
        f"| Tokens | {proof['tokens_before']:,.1f} | {proof['tokens_after']:,.1f} | "
        f"{-proof['token_cut']:+.1%} ({-high:+.1%} to {-low:+.1%}) |"
    )


def _prompts(prompt: Mapping[str, Any]) -> str:
    """Name the prompt settings. A text of the user's may be private, so only switches are spelt out."""
    given = [label for key, label in _PRIVATE_PROMPTS.items() if prompt.get(key)]
    for name, value in prompt.get("template_kwargs", {}).items():
        is_switch = isinstance(value, bool | int) or any(name == switch.name for switch in THINKING_SWITCHES)
        given.append(
            f"the chat template's variable {code(f'{name}={json.dumps(value)}' if is_switch else name)}"
        )
    if not given:
        return "It was trained with the original's chat template, and with nothing added to the prompts."
    return (
        f"It was trained with {', and with '.join(given)}. Use the same when you serve it. The run's "
        "run.json has these settings in full, under `prompt`."
    )


def _training(run: RunFolder, configs: list[dict[str, Any]]) -> str:
    record = run.record() or {}
    steps = read_record(run.search)["chosen"]["step"] if run.search.exists() else len(run.metrics())
    last = configs[-1]
    rank, verifier = last["learner"]["lora_rank"], last.get("verifier", {}).get("kind", "math")
    facts = {
        "Recipe": code(Path(record["config"]["recipe"]).name),
        "Steps": f"{steps:,}",
        "Learning rate": f"{last['lr']:g}",
        "Trained weights": f"LoRA of rank {rank}" if rank else "all",
        "Verifier": code(Path(verifier).name),
        "Tersely": record["versions"]["tersely"],
    }
    return "\n".join(f"- {label}: {value}" for label, value in facts.items())
