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
    console.print(
        f"{result.problems:,} usable problems for the verifier '{result.verifier}', "
        f"{result.solutions:,} with a worked solution",
        style="bold",
    )
    for file, roles in result.columns.items():
        named = (
            f"{role} from {' + '.join([own] if isinstance(own, str) else own)}" for role, own in roles.items()
        )
        console.print(f"{file}: {'; '.join(named)}")
    preview = Table("Question", "Answer", box=None, pad_edge=False)
    for row in result.preview:
        preview.add_row(
            shorten(row["question"], 160, placeholder=" ..."), shorten(row["answer"], 160, placeholder=" ...")
        )
    console.print("", preview)
    if result.rejected:
        console.print(f"\nRows left out: {len(result.rejected):,}", style="bold")
        print(*result.rejected, sep="\n")
    if result.model:
        _show_model(result.model)
    for warning in result.warnings:
        console.print(f"\nWarning: {warning}", style="yellow")


def _show_model(model: ModelCheck) -> None:
    found = model.responses
    lengths = found.lengths
    fit = (
        "no response was correct"
        if found.correct_that_fit is None
        else f"{found.correct_that_fit:.0%} of the correct"
    )
    rows = {
        "Prompt": f"{model.prompt!r}" + ("" if model.chat_template else " (no chat template)"),
        "Stop tokens": " ".join(model.stop_tokens),
        "Tried": f"{found.problems} problems x {found.samples} samples, to {found.sampled_to} tokens",
        "Correct": f"{found.accuracy:.1%}; {found.no_answer:.0%} unanswered, {found.truncated:.0%} cut off",
        "Problems": f"{found.never_solved:.0%} never solved, {found.always_solved:.0%} always",
        "Tokens": f"median {lengths['p50']}; four in five have {lengths['p10']} to {lengths['p90']}",
        f"Fit in {found.limit}": fit,
    }
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True, style="bold")
    for name, value in rows.items():
        table.add_row(name, value)
    console.print("", table)
