"""The list of commands."""

from typing import Annotated

import typer

import tersely
from tersely.cli import data, measuring, scaling, training

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command()(training.demo)
app.command()(training.shorten)
app.command()(training.train)
app.command()(training.sft)
app.command()(training.merge)
app.command()(training.recipes)
app.command("eval")(measuring.evaluate)
app.command()(measuring.compare)
app.command()(measuring.report)
app.command()(measuring.rescue)
app.command()(scaling.estimate)
app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})(scaling.serve)
app.command()(data.check)
app.command()(data.grade)
app.command()(data.label)
app.command()(data.conformance)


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
