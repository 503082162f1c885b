"""The commands that work on files of problems or responses."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tersely
from tersely.cli import findings, flags, output, traces
from tersely.config.catalogue import DEFAULT_RECIPE
from tersely.config.layers import parse_assignments


def check(
    data: flags.Data,
    model: Annotated[str | None, flags.MODEL] = None,
    eval_data: Annotated[
        str | None, Option(help="Evaluation problems that the data must not repeat.")
    ] = None,
    recipe: flags.Recipe = DEFAULT_RECIPE,
    max_tokens: flags.MaxTokens = None,
    extract: flags.Extract = None,
    samples: Annotated[int, Option(help="With a model, responses a problem.")] = 4,
    limit: Annotated[int, Option(help="With a model, the problems to try.")] = 32,
    seed: flags.Seed = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Show how data is read and what is wrong with it; with a model, whether training can learn from it."""
    output.present(
        lambda: tersely.check(
            data,
            model,
            eval_data=eval_data,
            recipe=recipe,
            max_tokens=max_tokens,
            extract=extract,
            samples=samples,
            limit=limit,
            seed=seed,
            settings=parse_assignments(settings or ()),
        ),
        findings.show_check,
        as_json,
    )


def grade(
    file: Annotated[Path, Argument(help="JSONL with `gold` and `response`.")],
    extract: flags.Extract = None,
    opens_thinking: Annotated[bool, Option("--opens-thinking", help="The prompts ended in <think>.")] = False,
    as_json: flags.Json = False,
) -> None:
    """Grade responses against their golds, as a JSON line a row."""
    from tersely.workflows.grade_file import grade_file

    grades = grade_file(file, extract or "committed", opens_thinking)
    output.print_rows(
        [{"correct": g.correct, "status": g.status, "answer": g.answer} for g in grades], as_json
    )


def label(
    data: flags.Data,
    out: Annotated[Path, Option(help="The JSONL file to write.")],
    teacher: Annotated[str | None, Option(help="A model that writes the missing solutions.")] = None,
    teacher_url: Annotated[str | None, Option(help="An OpenAI-compatible server that has --teacher.")] = None,
    labeller: Annotated[str | None, Option(help="A chat model in place of the offline labeller.")] = None,
    labeller_url: Annotated[
        str | None, Option(help="An OpenAI-compatible server that has --labeller.")
    ] = None,
    extract: flags.Extract = None,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Add teacher traces to problems, for the conformance reward. Run it again to resume."""
    output.present(
        lambda: tersely.label(
            data,
            out,
            teacher=teacher,
            teacher_url=teacher_url,
            labeller=labeller,
            labeller_url=labeller_url,
            extract=extract,
            settings=parse_assignments(settings or ()),
        ),
        output.show_labels,
        as_json,
    )


def conformance(
    file: Annotated[
        Path, Argument(help="JSONL with `student` and `teacher`: texts, or lists of activities.")
    ],
    guarded: Annotated[bool, Option("--guarded", help="Use the score that padding cannot raise.")] = False,
    explain: Annotated[
        bool, Option("--explain", help="Show each tree and alignment, in place of JSON.")
    ] = False,
    settings: flags.Settings = None,
    as_json: flags.Json = False,
) -> None:
    """Score how students' reasoning conforms to teachers', as a JSON line a row."""
    from tersely.workflows.conformance import conformance_of_file

    results = conformance_of_file(file, guarded=guarded, settings=parse_assignments(settings or ()))
    if explain and not as_json:
        traces.explain(results)
    else:
        output.print_rows([traces.as_row(result) for result in results], as_json)
