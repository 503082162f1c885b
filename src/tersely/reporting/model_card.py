"""What a model card says of a run: its training, its prompts and its verdict."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.chat.thinking import THINKING_SWITCHES
from tersely.core.text import code
from tersely.storage.files import read_record
from tersely.storage.records import RunRecord
from tersely.storage.run_folder import RunFolder
from tersely.verdict.comparison import Comparison, describe_agreement
from tersely.verdict.proof import Search

_PRIVATE_PROMPTS = {"system": "a system message", "instruction": "an instruction after the last user message"}
_UNTESTED = "This model has no verdict. `tersely eval` and `tersely compare` test it beside its original."
_FALLEN = "A slice of the test or a guard falls beyond the goal. The run's verdict.json says which."
_SERVING = (
    "Serve the weights as they are. Casting or quantising them can undo the training, so check a changed "
    "model with `tersely eval --url` and `tersely compare`."
)


def describe_model(run: RunFolder) -> dict[str, str]:
    """Write the card's sections in Markdown, by their titles. They name no path and no data."""
    record = run.record()
    return {
        "Verdict": _verdict(read_record(run.verdict, Comparison)) if run.verdict.exists() else _UNTESTED,
        "Prompts": _prompts(record.configs[-1]["prompt"]),
        "Training": _training(run, record),
        "Serving": _SERVING,
    }


def _verdict(result: Comparison) -> str:
    (least, most), (low, high) = result.accuracy_change_ci, result.token_cut_ci
    doubts = "\n\nverdict.json lists doubts about this test." if result.doubts else ""
    meaning = f" {describe_agreement(result.no_majority)}" if result.measure == "agreement" else ""
    # The reason for a regression would quote a value of the data, or a file's name.
    reason = _FALLEN if any(one.regressed for one in (*result.slices, *result.guards)) else result.reason
    return (
        f"**{result.verdict.capitalize()}** on {result.problems:,} test problems. "
        f"{reason}{meaning}{doubts}\n\n| | Original | This model | Change (95% interval) "
        f"|\n|---|---|---|---|\n| {result.measure.capitalize()} | {result.accuracy_before:.1%} | "
        f"{result.accuracy_after:.1%} | {100 * result.accuracy_change:+.1f} points ({100 * least:+.1f} to "
        f"{100 * most:+.1f}) |\n| Tokens | {result.tokens_before:,.1f} | {result.tokens_after:,.1f} | "
        f"{-result.token_cut:+.1%} ({-high:+.1%} to {-low:+.1%}) |"
    )


def _prompts(prompt: Mapping[str, Any]) -> str:
    """Name the prompt settings. A text of the user's may be private, so only switches are spelt out."""
    given = [label for key, label in _PRIVATE_PROMPTS.items() if prompt.get(key)]
    for name, value in prompt["template_kwargs"].items():
        is_switch = isinstance(value, bool | int) or any(name == switch.name for switch in THINKING_SWITCHES)
        shown = f"{name}={json.dumps(value)}" if is_switch else name
        given.append(f"the chat template's variable {code(shown)}")
    if not given:
        return "It was trained with the original's chat template, and with nothing added to the prompts."
    return (
        f"It was trained with {', and with '.join(given)}. Use the same when you serve it. The run's "
        "run.json has these settings in full, under `prompt`."
    )


def _training(run: RunFolder, record: RunRecord) -> str:
    steps = read_record(run.search, Search).chosen.step if run.search.exists() else len(run.metrics())
    last = record.configs[-1]
    rank, verifier = last["learner"]["lora_rank"], last["verifier"]["kind"]
    recipes = [one["recipe"] for one in (record.config, *last.get("then", ()))]
    facts = {
        "Recipe": ", then ".join(code(Path(recipe).name) for recipe in recipes),
        "Steps": f"{steps:,}",
        "Learning rate": f"{last['lr']:g}",
        "Trained weights": f"LoRA of rank {rank}" if rank else "all",
        "Verifier": code(Path(verifier).name),
        "Tersely": record.versions["tersely"],
    }
    return "\n".join(f"- {label}: {value}" for label, value in facts.items())
