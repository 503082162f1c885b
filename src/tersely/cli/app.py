"""The commands, in the order and the groups that `--help` shows."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

import tersely
from tersely.cli import files, output, verdicts
from tersely.cli import results as evaluations
from tersely.cli import results as findings
from tersely.cli import results as runs
from tersely.cli.flags import as_command
from tersely.cli.serve import serve
from tersely.config.catalogue import DEFAULT_RECIPE, SHORTEN_RECIPE

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

_START, _STEPS, _SCALE, _PAPERS = "Start here", "Step by step", "Larger runs", "For single papers and graders"
_TIMED_PROBLEMS = 8
_Sets = Annotated[list[str] | None, typer.Option(help="The problems, as for `train`. May be repeated.")]
_JUDGED = "It exits with 3 unless the verdict is a pass."
_Out = Annotated[str | None, typer.Option(help="The run folder to write to. A dry run needs none.")]
_DryRun = Annotated[bool, typer.Option("--dry-run", help="Only say what the run would do and take.")]
_Parallel = Annotated[bool, typer.Option("--parallel", help="Also time 1, 2, 4, ... samples at once.")]


def _add(group: str, function: Callable[..., Any], show: Callable[[Any], None], **options: Any) -> None:
    """Add a command that calls a public function and shows its result."""

    def run(as_json: bool, **arguments: Any) -> None:
        output.present(lambda: function(**arguments), show, as_json)

    app.command(function.__name__, rich_help_panel=group)(as_command(function, run, **options))


def _shorten(as_json: bool, dry_run: bool, out: str | None, resume: bool, **options: Any) -> None:
    if dry_run and resume:
        raise tersely.InputError(
            "A dry run is for a run that has not begun. For this one, use `tersely status`."
        )
    if dry_run:
        output.present(lambda: tersely.dry_run(**options), runs.show_dry_run, as_json)
    elif out is None:
        raise tersely.InputError("Give --out, the run folder to write to.")
    else:
        verdicts.present(
            lambda: tersely.shorten(out=out, resume=resume, **options), verdicts.show_proof, as_json
        )


def _compare(as_json: bool, before: str, after: str | None, more: list[Path] | None, **options: Any) -> None:
    verdicts.present(
        lambda: tersely.compare(before, after, *more or (), **options), verdicts.show_comparison, as_json
    )


def _evaluate(as_json: bool, model: str, data: list[str] | None, out: str, **options: Any) -> None:
    options["parallel"] = _TIMED_PROBLEMS if options["parallel"] else None
    if data and len(data) == 1:
        output.present(lambda: tersely.evaluate(model, data[0], out, **options), evaluations.show, as_json)
    else:
        sets = data or ()
        output.present(
            lambda: tersely.evaluate_sets(model, sets, out, **options), evaluations.show_sets, as_json
        )


def _report(as_json: bool, folders: list[Path], **options: Any) -> None:
    output.present(lambda: {"report": tersely.report(*folders, **options)}, output.show_report, as_json)


def _recipes(as_json: bool, name: str | None) -> None:
    output.present(
        lambda: tersely.recipes(name), output.show_settings if name else output.show_recipes, as_json
    )


app.command("shorten", rich_help_panel=_START, epilog=_JUDGED)(
    as_command(tersely.shorten, _shorten, default_recipe=SHORTEN_RECIPE, out=_Out, dry_run=_DryRun)
)
_add(_START, tersely.check, findings.show_check)
_add(_START, tersely.demo, verdicts.show_demo, default_recipe=SHORTEN_RECIPE)
_add(_STEPS, tersely.train, output.show_run, default_recipe=DEFAULT_RECIPE)
_add(_STEPS, tersely.sft, output.show_run)
app.command("eval", rich_help_panel=_STEPS)(
    as_command(tersely.evaluate, _evaluate, data=_Sets, parallel=_Parallel)
)
app.command("compare", rich_help_panel=_STEPS, epilog=_JUDGED)(
    as_command(tersely.compare, _compare, positional=True)
)
app.command("report", rich_help_panel=_STEPS)(as_command(tersely.report, _report, positional=True))
_add(_STEPS, tersely.export, output.show_export, positional=True)
_add(_STEPS, tersely.status, runs.show_status, positional=True)
_add(_STEPS, tersely.clean, runs.show_cleaned, positional=True)
app.command("recipes", rich_help_panel=_STEPS)(as_command(tersely.recipes, _recipes, positional=True))
_add(_SCALE, tersely.estimate, output.show_memory)
app.command(
    rich_help_panel=_SCALE, context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(serve)
_add(_PAPERS, tersely.reproduce, evaluations.show_reproduction, positional=True)
_add(_PAPERS, tersely.merge, output.show_merge)
_add(_PAPERS, tersely.rescue, output.show_rescue)
_add(_PAPERS, tersely.label, output.show_labels)
app.command(rich_help_panel=_PAPERS)(files.conformance)
app.command(rich_help_panel=_PAPERS)(files.grade)


def _print_version(asked: bool) -> None:
    if asked:
        print(tersely.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Train a reasoning model to be right more often in far fewer tokens."""
