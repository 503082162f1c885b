"""Verdicts on standard output, and in the exit status."""

from collections.abc import Callable, Sequence
from textwrap import shorten
from typing import TypeVar

import typer

from tersely import Comparison, Demo, Proof, Verification
from tersely.cli import output
from tersely.cli.output import console, table
from tersely.verdict.bill import describe_bill
from tersely.verdict.comparison import describe_agreement, describe_control, describe_left_out
from tersely.verdict.savings import describe_savings

C = TypeVar("C", bound=Comparison | Verification)

_NO_PASS = 3
_STYLES = {"pass": "bold green", "fail": "bold red", "inconclusive": "bold yellow"}


def present(job: Callable[[], C], show: Callable[[C], None], as_json: bool) -> None:
    if output.present(job, show, as_json).verdict != "pass":
        raise typer.Exit(_NO_PASS)


def show_comparison(result: Comparison) -> None:
    for show in (_show_runs, _show_slices, _show_worst):
        show(result)
    rows = table("", "Before", "After", "Change", "95% interval")
    accuracy = result.accuracy_before, result.accuracy_after
    rows.add_row(result.measure.capitalize(), *_shares(*accuracy, result.accuracy_change_ci))
    tokens = map(_tokens, (result.tokens_before, result.tokens_after))
    cut = " to ".join(f"{-bound:+z.1%}" for bound in reversed(result.token_cut_ci))
    rows.add_row("Tokens", *tokens, f"{-result.token_cut:+z.1%}", cut)
    if any(thinking := (result.thinking_tokens_before, result.thinking_tokens_after)):
        rows.add_row("  thinking", *map(_tokens, thinking))
        rows.add_row("  reply", *map(_tokens, (result.reply_tokens_before, result.reply_tokens_after)))
    if result.all_tokens_cut is not None:
        rows.add_row("  with the prompt", "", "", f"{-result.all_tokens_cut:+z.1%}")
    if result.conversation_tokens:
        rows.add_row("  a conversation", *map(_tokens, result.conversation_tokens))
    rows.add_row(
        "Runaways", *_shares(result.runaways_before, result.runaways_after, result.runaways_change_ci)
    )
    console.print(rows)
    console.print(f"Verdict on {result.problems:,} problems: {result.verdict}", style=_STYLES[result.verdict])
    console.print(result.reason)
    if result.measure == "agreement":
        console.print(describe_agreement(result.no_majority))
    for doubt in result.doubts:
        if doubt not in result.reason:
            console.print(f"Doubt: {doubt}", style="yellow")
    for entry in result.left_out:
        console.print(describe_left_out(entry))


def _show_runs(result: Comparison) -> None:
    if not result.runs:
        return
    rows = table("Run", "Settings", result.measure.capitalize(), "Tokens", "Verdict")
    rows.add_row("baseline", "", f"{result.accuracy_before:.1%}", f"{result.tokens_before:.1f}")
    for run in result.runs:
        settings = "\n".join(f"{key}={value}" for key, value in run["settings"].items() if value is not None)
        accuracy = f"{run['accuracy_after']:.1%} ({_points(run['accuracy_change_ci'])})"
        tokens = f"{run['tokens_after']:.1f} ({-run['token_cut']:+z.1%})"
        rows.add_row(run["name"], settings, accuracy, tokens, run["verdict"])
    console.print(rows)
    for run in result.runs[:-1]:
        for doubt in run["doubts"]:
            console.print(f"Doubt, on {run['name']}: {doubt}", style="yellow")
    console.print(f"The rest is about {result.runs[-1]['name']}.")


def _show_slices(result: Comparison) -> None:
    rows = table("Slice", "Count", result.measure.capitalize(), "Points", "Tokens", "")
    rows.padding, rows.show_edge = (0, 0), False  # so that it fits 80 columns
    for one in (*(result.tasks if result.tasks[1:] else ()), *result.slices, *result.guards):
        shares = f"{one.accuracy_before:.0%} → {one.accuracy_after:.0%}", _points(one.accuracy_change_ci)
        name, cut = f"{one.column}: {one.value}", f"{-one.token_cut:+z.0%}"
        rows.add_row(name, f"{one.problems:,}", *shares, cut, one.status)
    if rows.rows:
        console.print(rows)


def _show_worst(result: Comparison) -> None:
    rows = table("Fell most", "Solve rate", "Problem")
    for one in result.worst:
        question = shorten(one.problem, 200, placeholder=" ...")
        rows.add_row(one.id, f"{one.solve_rate_before:.0%} to {one.solve_rate_after:.0%}", question)
    if rows.rows:
        console.print(rows)


def _shares(before: float, after: float, interval: Sequence[float]) -> tuple[str, ...]:
    return f"{before:.1%}", f"{after:.1%}", f"{100 * (after - before):+z.1f} points", _points(interval)


def _points(interval: Sequence[float]) -> str:
    return " to ".join(f"{100 * bound:+z.1f}" for bound in interval)


def _tokens(mean: float | None) -> str:
    return "not counted" if mean is None else f"{mean:.1f}"


def show_proof(proof: Proof) -> None:
    rows = table("The original, without training", proof.measure.capitalize(), "Tokens", "Verdict")
    for kind, control in proof.controls.items():
        figures = f"{control.accuracy_after:.1%}", f"{control.tokens_after:.1f}"
        rows.add_row(describe_control(kind, proof.control_limit), *figures, control.verdict)
    console.print(rows)
    show_comparison(proof)
    print()
    for label, text in describe_savings(proof.worth) if proof.worth else ():
        console.print(f"{label}: {text}")
    print(f"\nThe {'model' if proof.verdict == 'pass' else 'best model found'} is in {proof.model}")
    print(f"The report is in {proof.report}")


def show_demo(demo: Demo) -> None:
    for pair in demo.examples:
        console.print(f"\n{pair[0]['problem']}", style="bold")
        sides = table()
        sides.expand = True
        for title, row in zip(("Before", "After"), pair, strict=True):
            outcome = "right" if row["correct"] else "wrong"
            sides.add_column(f"{title}: {row['tokens']} tokens, {outcome}", ratio=1)
        sides.add_row(*(row["response"].strip() for row in pair))
        console.print(sides)
    console.print("On wordings that training never saw", style="bold")
    show_proof(demo)


def show_verification(result: Verification) -> None:
    rows = table("Task", "Under", "Right", "Points", "May lose", "Tokens", "")
    rows.padding, rows.show_edge = (0, 0), False  # so that it fits 80 columns
    for one in result.checks:
        right, change = (
            f"{one.accuracy_before:.0%} → {one.accuracy_after:.0%}",
            _points(one.accuracy_change_ci),
        )
        rows.add_row(
            one.task,
            one.under,
            right,
            change,
            f"{100 * one.max_loss:g}",
            f"{-one.token_cut:+z.0%}",
            one.status,
        )
    console.print(rows, "")
    for label, text in describe_bill(result.bill):
        console.print(f"{label}: {text}")
    for side, load in result.load.items():
        latency = f"median {load.median_seconds:.2f} s, 95th percentile {load.p95_seconds:.2f} s"
        console.print(f"Under load, {side}: {load.requests_per_second:.2f} requests a second; {latency}")
    console.print(f"Verdict: {result.verdict}", style=_STYLES[result.verdict])
    console.print(result.reason)
    for doubt in result.doubts:
        if doubt not in result.reason:
            console.print(f"Doubt: {doubt}", style="yellow")
    print(f"The report is in {result.report}")
