"""`tersely eval`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tersely.api.arguments import Data, as_settings, detect_profile, locate_data, locate_model
from tersely.config.catalogue import load_preset
from tersely.config.layers import given, merge, nest
from tersely.config.resolve import resolve_eval
from tersely.core.errors import InputError
from tersely.core.progress import show_messages
from tersely.core.values import Control, ExtractMode
from tersely.evaluation.statistics import Evaluation, Suite, summarise_sets
from tersely.evaluation.stored import SUMMARY
from tersely.storage.files import check_unused, write_record
from tersely.verifiers.catalogue import VerifierSource

_SECONDS_A_RESPONSE = 3600.0  # the longest takes this long at nine tokens a second


def evaluate(
    model: str | Path,
    data: Data,
    out: str | Path,
    *,
    preset: str | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    temperature: float | None = None,
    control: Control | None = None,
    control_limit: int | None = None,
    parallel: int | None = None,
    extract: ExtractMode | None = None,
    verifier: VerifierSource | None = None,
    gold: str | Path | None = None,
    system: str | None = None,
    instruction: str | None = None,
    seed: int | None = None,
    url: str | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Measure a model's accuracy and length. After an interruption, the same call goes on where it was.

    The arguments that are not listed here are those of `train`.

    Args:
        out: The folder to write summary.json and samples.jsonl to.
        preset: A paper's prompt, evaluation settings and sets: dler, lead, pm4grpo or critique.
        samples: The number of responses to each problem.
        max_tokens: The token limit of a response. If you leave it out, it is what the context holds, up to
            32,768.
        limit: Take only this number of problems, from the start of the data.
        temperature: The sampling temperature. 0 is greedy.
        control: A way to shorten the model without training it.
        control_limit: The token limit at which the controls cut and forced end a response.
        parallel: The number of problems on which to time 1, 2, 4, ... samples at once.
        gold: With `self`, the model's own majority answers are the golds, as they are for data that has none.
            The folder of such an evaluation, or of a run, gives its golds to another model.
        url: The address of an OpenAI-compatible server that serves the model under its name.
        resume: Accept a folder that holds this evaluation already finished.

    Example:
        >>> result = tersely.evaluate("MODEL", "test.jsonl", "evals/before", samples=8)
        >>> print(result.pass_at_1, result.mean_tokens)
    """
    options = {name: value for name, value in locals().items() if name not in ("data", "out")}
    return _evaluate_each({Path(out): data}, **options)[Path(out)]


def evaluate_sets(
    model: str | Path, sets: Sequence[Data], out: str | Path, *, resume: bool = False, **options: Any
) -> Suite:
    """Evaluate a model on several sets, and average the results.

    The arguments that are not listed here are those of `evaluate`.

    Args:
        sets: The sources of the sets. If it is empty, the preset's sets are taken.
        out: The folder that gets a folder for each set, and a summary.json with their means.
        options: Any other argument of `evaluate`.

    Example:
        >>> suite = tersely.evaluate_sets("MODEL", ["test.jsonl", "problems.jsonl"], "evals/both", samples=1)
    """
    if not sets and not options.get("preset"):
        raise InputError("There is nothing to evaluate on. Give --data, or a --preset.")
    out, named = Path(out), _named(sets or load_preset(options["preset"])["sets"])
    folders = {out / name: source for name, source in named.items()}
    own = {*folders, *([out / SUMMARY, *out.glob("*.html")] if resume else [])}
    if not (out.is_dir() and set(out.glob("[!.]*")) <= own):
        check_unused(out)
    results = _evaluate_each(folders, model, resume=True, **options)
    suite = summarise_sets({path.name: result for path, result in results.items()})
    write_record(out / SUMMARY, asdict(suite))
    return suite


def _evaluate_each(
    sources: Mapping[Path, Data], model: str | Path, resume: bool, **options: Any
) -> dict[Path, Evaluation]:
    from tersely.evaluation.sets import evaluate_each

    show_messages()
    preset, url, settings = (options.pop(name, None) for name in ("preset", "url", "settings"))
    flags = given(
        model=str(model) if url else locate_model(model),
        endpoint=url and {"url": url, "timeout": _SECONDS_A_RESPONSE},
    )
    flags |= as_settings(
        **{
            name: options.pop(name, None)
            for name in ("extract", "seed", "verifier", "gold", "system", "instruction")
        }
    )
    published = {key: load_preset(preset)[key] for key in ("prompt", "eval")} if preset else {}
    flags = merge(merge(published, flags | {"eval": given(**options)}), nest(settings or {}))
    located = {out: locate_data(source) for out, source in sources.items()}
    configs = {
        out: resolve_eval(flags | {"data": data}, detect_profile=detect_profile)
        for out, data in located.items()
    }
    return evaluate_each(configs, resume=resume)


def _named(sources: Sequence[Data]) -> dict[str, Data]:
    """Give each set a distinct folder name."""
    named: dict[str, Data] = {}
    for source in {s if isinstance(s, str | Path) else id(s): s for s in sources}.values():
        path = Path(source if isinstance(source, str | Path) else "set")
        name = stem = re.sub(r"[^\w-]+", "-", path.stem if path.is_file() else path.name).strip("-") or "set"
        while name.casefold() in map(str.casefold, named):
            name = f"{stem}-{len(named) + 1}" if name == stem else f"{name}-"
        named[name] = source
    return named
