"""Showing the results of the commands that give no verdict."""

from __future__ import annotations

from collections.abc import Sequence
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from rich import box
from rich.table import Table
from rich.tree import Tree as Branches

from tersely import Cleaned, Conformance, DryRun, Evaluation, Reproduction, Status, Suite
from tersely.algorithms.process_mining.tree import Operator, Tree
from tersely.cli.output import console, table
from tersely.core.progress import duration

if TYPE_CHECKING:
    from tersely import Check
    from tersely.evaluation.model_check import ModelCheck

_OPERATORS = {
    Operator.SEQUENCE: "in this order",
    Operator.CHOICE: "one of",
    Operator.PARALLEL: "all of, interleaved",
    Operator.LOOP: "loop: the first, with the second between rounds",
}
_NOTES = {
    "matched": "",
    "deleted": "no place for it",
    "inserted": "missing",
}


def show(result: Evaluation) -> None:
    figures = Table(box=None, show_header=False, pad_edge=False)
    figures.add_row("Problems", f"{result.problems} x {result.samples} samples")
    if result.measure == "agreement":
        _add_agreement(figures, result)
    else:
        _add_accuracy(figures, result)
    figures.add_row("Mean tokens", _tokens(result))
    if thinking := result.mean_thinking_tokens:
        parts = f"{thinking:.1f} of thinking, and {result.mean_reply_tokens:.1f} of reply"
        figures.add_row("Thinking", f"{thinking / result.mean_tokens:.0%}: {parts}")
    elif thinking == 0 and result.measure == "agreement":
        figures.add_row("Thinking", "0%")
    figures.add_row("Cut off", f"{result.truncated:.1%}, under a limit of {result.max_tokens} tokens")
    if result.grader_failures:
        figures.add_row("Not graded", f"{result.grader_failures} responses, counted as wrong")
    console.print(figures)
    if result.parallel:
        timings = table("Samples at once", "Seconds", "Pass@K", "Majority")
        for row in result.parallel:
            timings.add_row(
                str(row["k"]), f"{row['seconds']:.2f}", f"{row['pass_at_k']:.1%}", f"{row['majority']:.1%}"
            )
        console.print(timings)


def show_sets(suite: Suite) -> None:
    rows = table("Set", "Problems", "Pass@1", "Mean tokens", "Cut off")
    for name, result in suite.sets.items():
        share = _accuracy(result) + " agreement" * (result.measure == "agreement")
        rows.add_row(name, f"{result.problems:,}", share, _tokens(result), f"{result.truncated:.1%}")
    rows.add_row("Mean", "", f"{suite.pass_at_1:.1%}", f"{suite.mean_tokens:.1f}", f"{suite.truncated:.1%}")
    console.print(rows)


def show_reproduction(result: Reproduction) -> None:
    columns = {
        "before": "Before",
        "paper_before": "In the paper",
        "after": "After",
        "paper_after": "In the paper",
    }
    for measure, heading, form in (("pass_at_1", "Pass@1", ".1%"), ("mean_tokens", "Mean tokens", ",.0f")):
        rows = table(heading, *columns.values())
        for name, figures in result.sets.items():
            values = (figures[column][measure] for column in columns)
            rows.add_row(name, *("" if value is None else format(value, form) for value in values))
        console.print(rows)
    console.print(result.source)
    print(f"The model is in {result.model}")


def _add_accuracy(figures: Table, result: Evaluation) -> None:
    figures.add_row("Pass@1", _accuracy(result))
    for k, share in list(result.pass_at_k.items())[1:]:
        figures.add_row(f"Pass@{k}", f"{share:.1%}")
    if result.samples > 1:
        figures.add_row(f"Cons@{result.samples}", f"{result.cons_at_k:.1%}")


def _add_agreement(figures: Table, result: Evaluation) -> None:
    if result.no_majority is None:  # it held no vote of its own
        figures.add_row("Agreement", f"{_accuracy(result)}, with the original's answers")
    else:
        figures.add_row("Self-agreement", f"{_accuracy(result)}, with the answers of other samples")
        figures.add_row("No majority", f"{result.no_majority:,} problems")


def _accuracy(result: Evaluation) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(result.pass_at_1, *result.pass_at_1_ci)


def _tokens(result: Evaluation) -> str:
    return "{:.1f} ({:.1f} to {:.1f})".format(result.mean_tokens, *result.mean_tokens_ci)


def show_dry_run(found: DryRun) -> None:
    power, memory, (least, most) = found.power, found.memory, found.seconds_range
    cut = "unknown: no response was correct" if found.likely_cut is None else f"about {found.likely_cut:.0%}"
    test = (
        f"It shows a change to {100 * power.reach:.1f} points, so an equally good model would pass "
        f"--max-loss {100 * found.goal_max_loss:g} about {power.chance:.0%} of the time."
    )
    if power.chance < 0.5 and power.problems_needed:
        test += f" For an even chance, it needs {power.problems_needed:,} problems."
    split = "{train:,} problems to train on, {validation:,} to validate and {test:,} to test"
    original = f"{found.measure} {found.accuracy:.0%} in {found.mean_tokens:,.0f} tokens"
    times = f"from {duration(least)}, if the first validation meets the goal, to {duration(most)}"
    held = f"the trial held {found.memory_in_trial_gb:.1f}"
    _print_rows(
        {
            "Split": split.format(**found.split),
            "Original": f"{original}, on {found.trial_responses} responses",
            "Likely cut": f"{cut}, with a goal of {found.goal_cut:.0%}",
            "Token limit": f"{found.token_limit:,} at the start",
            "Test": test,
            "Time": f"about {duration(found.seconds)}: {times}",
            "Memory": f"about {memory.total:.1f} of {memory.available:.1f} GB; {held}",
            "Disk": f"up to {found.disk_gb:.1f} GB",
        }
    )
    print("This was a dry run, and nothing was written.")


def show_status(status: Status) -> None:
    of = f" of at most {status.steps:,}" if status.steps else ""
    left = f", with up to {duration(status.seconds_left)} of training left" if status.seconds_left else ""
    rows = {
        "State": status.state if status.phase == "done" else f"{status.state} while {status.phase}",
        "Step": f"{status.step:,}{of}{left}",
    }
    for one in status.evaluations[:1] + status.evaluations[1:][-3:]:
        rows[f"At step {one['step']:,}"] = f"{one['pass_at_1']:.1%} in {one['mean_tokens']:,.1f} tokens"
    if verdict := status.verdict:
        rows["Verdict"] = " ".join([f"{verdict['verdict']}.", verdict["reason"], *verdict.get("doubts", ())])
    if status.model:
        rows["Model"] = str(status.model)
    freed = (
        f", of which `tersely clean` would free {status.reclaimable_gb:.1f}" if status.reclaimable_gb else ""
    )
    rows["Disk"] = f"{status.disk_gb:.1f} GB{freed}"
    if status.state == "stopped":
        rows["To go on"] = f"tersely {status.command} --resume --out RUN"
    _print_rows(rows)


def show_cleaned(cleaned: Cleaned) -> None:
    print(f"Freed {cleaned.freed_gb:.1f} GB. The model and the records take {cleaned.disk_gb:.1f} GB.")


def _print_rows(rows: dict[str, str]) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True, style="bold")
    table.add_column(overflow="fold")
    for row in rows.items():
        table.add_row(*row)
    console.print(table)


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


def as_row(result: Conformance) -> dict[str, Any]:
    return {name: value for name, value in vars(result).items() if name not in ("student", "teacher")} | {
        "tree": str(result.tree)
    }


def explain(results: Sequence[Conformance]) -> None:
    for number, result in enumerate(results, 1):
        console.print(
            f"Row {number}: score {result.score:.3f} (fitness {result.fitness:.3f}, precision "
            f"{result.precision:.3f}, overlap {result.overlap:.3f}; {result.deviations} deviations)",
            style="bold",
        )
        root = Branches(f"The student's process, from {len(result.student)} steps")
        _grow(root, result.tree)
        table = Table("Teacher", "Student's process", "Deviation", box=box.SIMPLE_HEAD, pad_edge=False)
        for move in result.alignment():
            sides = ("-" if move.kind == lacking else move.activity for lacking in ("inserted", "deleted"))
            table.add_row(*sides, _NOTES[move.kind], style="" if move.kind == "matched" else "yellow")
        console.print(root, table)


def _grow(parent: Branches, tree: Tree) -> None:
    branch = parent.add(_OPERATORS[tree.operator] if tree.operator else tree.activity or "(nothing)")
    for child in tree.children:
        _grow(branch, child)
