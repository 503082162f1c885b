"""Results on standard output."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import asdict, is_dataclass
from typing import Any, TypeVar

import tomli_w
import typer
from rich import box
from rich.table import Table

from tersely import Export, Labels, Memory, Merge, Rescue, Run
from tersely.core.text import PlainConsole

T = TypeVar("T")

console = PlainConsole()


def present(job: Callable[[], T], show: Callable[[T], None], as_json: bool) -> T:
    """Run a job and print its result. What the job itself prints goes to standard error."""
    try:
        with redirect_stdout(sys.stderr):
            result = job()
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        raise typer.Exit(1) from None
    if os.environ.get("RANK", "0") != "0":  # under torchrun, the first rank speaks for all
        return result
    if as_json:
        print(json.dumps(asdict(result) if is_dataclass(result) else result, default=str))  # type: ignore[arg-type]
    else:
        show(result)
    return result


def table(*headings: str) -> Table:
    return Table(*headings, box=box.SIMPLE_HEAD, pad_edge=False)


def print_rows(rows: Sequence[Mapping[str, Any]], as_one_object: bool) -> None:
    for row in [{"rows": rows}] if as_one_object else rows:
        print(json.dumps(row))


def show_labels(result: Labels) -> None:
    print(f"{result.labelled:,} of {result.problems:,} problems have a teacher trace in {result.file}")


def show_memory(memory: Memory) -> None:
    rows = table("On each rank", "GB")
    for name in ("weights", "optimiser", "reference", "sampler", "cache", "activations"):
        rows.add_row("KV cache" if name == "cache" else name.capitalize(), f"{getattr(memory, name):.1f}")
    console.print(rows)
    print(
        f"About {memory.total:.1f} of {memory.available:.1f} GB at the peak: it "
        f"{'fits' if memory.fits else 'does not fit'}."
    )
    console.print(f"That is for prompts and responses of up to {memory.longest:,} tokens, in {memory.plan}.")
    if memory.lora_rank:
        print(f"It trains LoRA adapters of rank {memory.lora_rank}.")


def show_run(run: Run) -> None:
    trained = f"Trained to step {run.metrics[-1]['step']}. " if run.metrics else ""
    print(f"{trained}The model is in {run.model}")


def show_report(result: Mapping[str, Any]) -> None:
    print(f"The report is in {result['report']}")


def show_merge(result: Merge) -> None:
    print(
        f"Changed {result.changed / result.entries:.1%} of the base's weights. The model is in {result.model}"
    )


def show_export(result: Export) -> None:
    print(f"The export is in {result.model}, in {result.dtype}.")


def show_rescue(result: Rescue) -> None:
    console.print(f"{result.failed} of {result.problems} problems were failed in every sample.")
    rows = table("Critique", "Answered", "Rescued", "Critic's tokens", "Failures")
    for kind, figures in result.kinds.items():
        shares = (f"{figures[name]:.1%}" for name in ("answered", "rescued"))
        rows.add_row(kind, *shares, f"{figures['critique_tokens']:,}", str(figures["critique_failures"]))
    console.print(rows)
    console.print("Answered: a refinement reached the gold. Rescued: it also passed the leakage guard.")


def show_recipes(descriptions: Mapping[str, str]) -> None:
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True, style="bold")
    for name, description in descriptions.items():
        table.add_row(name, description)
    console.print(table)


def show_settings(settings: Mapping[str, Any]) -> None:
    print(tomli_w.dumps(_without_nulls(settings)), end="")


def _without_nulls(value: Any) -> Any:
    """Leave out the options that are unset, since TOML has no null."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return value
