"""Showing what `tersely check` found."""

from __future__ import annotations

from textwrap import shorten
from typing import TYPE_CHECKING

from rich.table import Table

from tersely.cli.output import console

if TYPE_CHECKING:
    from tersely import Check
    from tersely.evaluation.model_check import ModelCheck


def show_check(result: Check) -> None:
    with_golds, verifier = result.measure == "accuracy", f"for the verifier '{result.verifier}'"
    console.print(
        f"{result.problems:,} usable problems {verifier}, {result.solutions:,} with a worked solution"
        if with_golds
        else f"{result.problems:,} prompts without golds, {verifier}",
        style="bold",
    )
    for file, roles in result.columns.items():
        named = (
            f"{role} from {' + '.join([own] if isinstance(own, str) else own)}" for role, own in roles.items()
        )
        encoding = [f"encoding {result.encodings[file]}"] if file in result.encodings else []
        console.print(f"{file}: {'; '.join([*named, *encoding])}")
    shown = ("question", "answer") if with_golds else ("question",)
    preview = Table(*map(str.capitalize, shown), box=None, pad_edge=False)
    for row in result.preview:
        preview.add_row(*(shorten(row[name], 160, placeholder=" ...") for name in shown))
    console.print("", preview)
    if result.rejected:
        console.print(f"\nRows left out: {len(result.rejected):,}", style="bold")
        console.print("\n".join(map(str, result.rejected)), soft_wrap=True)
    if result.model:
        _show_model(result.model)
    for warning in result.warnings:
        console.print(f"\nWarning: {warning}", style="yellow")


def _show_model(model: ModelCheck) -> None:
    found = model.responses
    lengths = found.lengths
    agreement = found.measure == "agreement"
    good = "consistent" if agreement else "correct"
    fit = (
        f"no response was {good}"
        if found.correct_that_fit is None
        else f"{found.correct_that_fit:.0%} of the {good}"
    )
    missing = f"{found.no_answer:.0%} unanswered, {found.truncated:.0%} cut off"
    solved = f"{found.never_solved:.0%} never solved, {found.always_solved:.0%} always"
    rows = {
        "Prompt": f"{model.prompt!r}" + ("" if model.chat_template else " (no chat template)"),
        "Stop tokens": " ".join(model.stop_tokens),
        "Tried": f"{found.problems} problems x {found.samples} samples, to {found.sampled_to} tokens",
        "Self-agreement" if agreement else "Correct": f"{found.accuracy:.1%}; {missing}",
        "Problems": f"{found.no_majority:.0%} with no clear majority" if agreement else solved,
        "Tokens": f"median {lengths['p50']}; four in five have {lengths['p10']} to {lengths['p90']}",
        "Thinking": f"{found.thinking_share or 0:.0%} of the tokens",
        f"Fit in {found.limit}": fit,
    }
    if model.replaced_instructions:
        rows["System message"] = "One replaces the chat template's own instructions to think"
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True, style="bold")
    for name, value in rows.items():
        table.add_row(name, value)
    console.print("", table)
