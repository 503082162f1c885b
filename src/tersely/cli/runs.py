"""What a run would take, where it stands, and what was cleaned of it, on standard output."""

from rich.table import Table

from tersely import Cleaned, DryRun, Status
from tersely.cli.output import console
from tersely.progress import duration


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
