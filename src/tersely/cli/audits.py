"""Showing an audit."""

from tersely import Audit
from tersely.cli.output import console, table
from tersely.verdict.bill import money


def show_audit(audit: Audit) -> None:
    totals = table("Task", "Requests", "Prompt tokens", "Generated", "Thinking", "Cost")
    for name, one in [
        *((task.name, task) for task in audit.tasks),
        *[("All", audit)] * (len(audit.tasks) > 1),
    ]:
        counts = (f"{count:,}" for count in (one.requests, one.prompt_tokens, one.completion_tokens))
        share = f"{one.thinking_tokens / (one.completion_tokens or 1):.0%}"
        totals.add_row(name, *counts, share, "" if one.cost is None else money(one.cost))
    longest = table("Tokens", "Where", "The longest calls")
    for call in audit.longest:
        longest.add_row(f"{call.completion_tokens:,}", f"{call.file}:{call.line}", call.question)
    tried = table("Task", "Option", "Right", "Points", "Tokens", "")
    for task in audit.tasks:
        for option in task.options:
            right = f"{option.accuracy_before:.0%} → {option.accuracy_after:.0%}"
            change = " to ".join(f"{100 * bound:+z.1f}" for bound in option.accuracy_change_ci)
            tried.add_row(task.name, option.name, right, change, f"{-option.token_cut:+z.0%}", option.status)
    console.print(*(one for one in (totals, longest, tried) if one.rows))
    for line in (*audit.notes, *audit.left_out):
        console.print(line)
    console.print(f"\n{audit.advice}")
    console.print(f"\nThe page is in {audit.report}")
