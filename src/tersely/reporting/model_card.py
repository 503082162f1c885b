"""What a model card says of a run: its training, its prompts and its verdict."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.chat.thinking import THINKING_SWITCHES
from tersely.config.goal import Price
from tersely.core.text import code
from tersely.evaluation.stored import StoredEvaluation
from tersely.inference.settings import Sampling
from tersely.storage.files import read_record
from tersely.storage.records import RunRecord
from tersely.storage.run_folder import RunFolder
from tersely.verdict.comparison import Comparison, Slice, describe_agreement, describe_control
from tersely.verdict.proof import RunVerdict, Search
from tersely.verdict.savings import describe_savings, savings_of

_PRIVATE_PROMPTS = {"system": "a system message", "instruction": "an instruction after the last user message"}
_UNTESTED = "This model has no verdict. `tersely verify` tests it beside its original."
_WITHHELD = "The run's verdict.json says why."
_SERVING = (
    "Serve the weights as they are. Casting or quantising them can undo the training, so check a changed "
    "model with `tersely verify`."
)


def describe_model(run: RunFolder) -> dict[str, str]:
    """Write the card's sections in Markdown, by their titles. They name no path and no data."""
    record = run.record()
    return {
        **(_tested(run) if run.verdict.exists() else {"Verdict": _UNTESTED}),
        "Prompts": _prompts(record.configs[-1]),
        "Training": _training(run, record),
        "Serving": _SERVING,
    }


def _tested(run: RunFolder) -> dict[str, str]:
    result = read_record(run.verdict, RunVerdict)
    # A task's name, and a guard's, may be the user's own words.
    tasks = {f"Task {n}, by {code(one.verifier)}": one for n, one in enumerate(result.tasks, 1)}
    guards = {f"Guard {n}, by {code(one.verifier)}": one for n, one in enumerate(result.guards, 1)}
    controls = {describe_control(kind, result.control_limit): one for kind, one in result.controls.items()}
    sections = {
        "Verdict": _verdict(result),
        "Tasks and guards": _table("Problems of", {**tasks, **guards}),
        "Without training": _table("The original, when it is", controls),
        **(_from_the_test(run, result) if run.tests.exists() else {}),
    }
    return {title: text for title, text in sections.items() if text}


def _from_the_test(run: RunFolder, result: Comparison) -> dict[str, str]:
    before, after = (StoredEvaluation(run.tests / side) for side in ("before", "after"))
    savings = savings_of(before, after, result.tokens_before - result.tokens_after, Price(), run)
    settings = {name: after.settings.get(name) for name in Sampling.model_fields}
    sampling = ", ".join(f"{name} {value:g}" for name, value in settings.items() if value is not None)
    return {
        "Savings": "\n".join(f"- {label}: {text}" for label, text in describe_savings(savings)),
        "Sampling": f"It was tested with {sampling}, in {after.result.samples} responses to each problem of "
        f"up to {after.result.max_tokens:,} tokens. Other settings may give other results.",
    }


def _verdict(result: Comparison) -> str:
    (least, most), (low, high) = result.accuracy_change_ci, result.token_cut_ci
    meaning = f" {describe_agreement(result.no_majority)}" if result.measure == "agreement" else ""
    # Any other reason may quote a value of the data, or a file's name.
    is_plain = result.verdict == "pass" or not any(
        str(one) in result.reason for one in (*result.tasks, *result.slices, *result.guards)
    )
    reason = result.reason if is_plain else _WITHHELD
    lines = [
        f"**{result.verdict.capitalize()}** on {result.problems:,} test problems. {reason}{meaning}",
        "",
        "| | Original | This model | Change (95% interval) |",
        "|---|---|---|---|",
        f"| {result.measure.capitalize()} | {result.accuracy_before:.1%} | {result.accuracy_after:.1%} | "
        f"{100 * result.accuracy_change:+z.1f} points ({100 * least:+z.1f} to {100 * most:+z.1f}) |",
        f"| Tokens | {result.tokens_before:,.1f} | {result.tokens_after:,.1f} | {-result.token_cut:+z.1%} "
        f"({-high:+z.1%} to {-low:+z.1%}) |",
    ]
    if result.thinking_tokens_before:
        lines.append(
            f"| Of those, the reply | {result.reply_tokens_before:,.1f} | {result.reply_tokens_after:,.1f} "
            "| |"
        )
    if result.untested:
        lines += ["", f"The test leaves {result.untested:.1%} of the data untested."]
    return "\n".join(lines + ["", "verdict.json lists doubts about this test."] * bool(result.doubts))


def _table(heading: str, rows: Mapping[str, Slice | Comparison]) -> str:
    lines = [
        f"| {name} | {one.problems:,} | {one.accuracy_before:.1%} | {one.accuracy_after:.1%} | "
        f"{' to '.join(f'{100 * bound:+z.1f}' for bound in one.accuracy_change_ci)} | {-one.token_cut:+z.0%} "
        f"| {one.status if isinstance(one, Slice) else one.verdict} |"
        for name, one in rows.items()
    ]
    headings = f"| {heading} | Count | Right before | Right after | Change, points | Tokens | |"
    return "\n".join([headings, "|---" * 7 + "|", *lines]) if lines else ""


def _prompts(config: Mapping[str, Any]) -> str:
    """Name the prompt settings. A text of the user's may be private, so only switches are spelt out."""
    prompts = [config["prompt"], *(task["prompt"] for task in config.get("tasks", ()))]
    given = [label for key, label in _PRIVATE_PROMPTS.items() if any(prompt.get(key) for prompt in prompts)]
    for name, value in {
        name: value for one in prompts for name, value in one["template_kwargs"].items()
    }.items():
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
    rank, verifier = last["learner"]["lora_rank"], record.verifier.name
    recipes = [one["recipe"] for one in (record.config, *last.get("then", ()))]
    facts = {
        "Recipe": ", then ".join(code(Path(recipe).name) for recipe in recipes),
        "Steps": f"{steps:,}",
        "Learning rate": f"{last['lr']:g}",
        "Trained weights": f"LoRA of rank {rank}" if rank else "all",
        "Verifier": code(verifier),
        "Tersely": record.versions["tersely"],
    }
    return "\n".join(f"- {label}: {value}" for label, value in facts.items())
