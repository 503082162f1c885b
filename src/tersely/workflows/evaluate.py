"""`tersely eval`."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache
from pathlib import Path
from statistics import fmean
from typing import Any

from tersely.config.catalogue import load_preset
from tersely.config.layers import given, merge, nest
from tersely.config.resolve import resolve_eval
from tersely.config.schema import EvalConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.backends import ServerBackend
from tersely.engines.chat_models.served_policy import ServedPolicy
from tersely.engines.hardware import detect_profile
from tersely.engines.policy import Policy
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.journal import check_same_plan, holds_only_a_journal
from tersely.evaluation.statistics import Evaluation
from tersely.evaluation.stored import SUMMARY, StoredEvaluation
from tersely.problems.loading import load_problems
from tersely.runs.files import check_unused, write_record
from tersely.runs.progress import show_messages
from tersely.types import Control, ExtractMode
from tersely.workflows.engines import load_policy
from tersely.workflows.run_record import locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Suite:
    """Evaluations by set. The three means weigh every set alike, as the papers' tables do."""

    sets: dict[str, Evaluation]
    problems: int
    samples: int
    pass_at_1: float
    mean_tokens: float
    truncated: float


def evaluate(
    model: str | Path,
    data: str | Path,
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
    seed: int | None = None,
    url: str | None = None,
    resume: bool = False,
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Sample `samples` responses to each problem, and write summary.json and samples.jsonl to `out`.

    `preset` brings a paper's settings, and `limit` takes the first problems only. With `url`, `model` is a
    name on that OpenAI-compatible server. `settings` reaches every other setting by its dotted key, such as
    {"eval.top_p": 0.95}. An interrupted evaluation goes on by itself; `resume` also accepts a finished one.
    Bad input raises `InputError`.
    """
    flags = _flags(
        model,
        preset=preset,
        samples=samples,
        max_tokens=max_tokens,
        limit=limit,
        temperature=temperature,
        control=control,
        control_limit=control_limit,
        parallel=parallel,
        extract=extract,
        seed=seed,
        url=url,
        settings=settings,
    )
    return _evaluate_each({Path(out): data}, flags, resume=resume)[Path(out)]


def evaluate_sets(
    model: str | Path, sets: Sequence[str | Path], out: str | Path, *, resume: bool = False, **options: Any
) -> Suite:
    """`evaluate`, with its options, into a folder under `out` for each set, or for each of the preset's."""
    out, flags = Path(out), _flags(model, **options)
    if not sets and not options.get("preset"):
        raise InputError("There is nothing to evaluate on. Give --data, or a --preset.")
    folders = {
        out / name: source for name, source in _named(sets or load_preset(options["preset"])["sets"]).items()
    }
    own = {*folders, *([out / SUMMARY, *out.glob("*.html")] if resume else [])}
    if not (out.is_dir() and set(out.glob("[!.]*")) <= own):
        check_unused(out)
    suite = _gathered({path.name: one for path, one in _evaluate_each(folders, flags, resume=True).items()})
    write_record(out / SUMMARY, asdict(suite))
    return suite


def _flags(
    model: str | Path,
    *,
    preset: str | None = None,
    extract: ExtractMode | None = None,
    seed: int | None = None,
    url: str | None = None,
    settings: Mapping[str, Any] | None = None,
    **eval_settings: Any,
) -> dict[str, Any]:
    flags = given(model=str(model) if url else locate(model), endpoint=url and {"url": url})
    flags["eval"] = (load_preset(preset)["eval"] if preset else {}) | given(**eval_settings)
    return merge(flags | given(extract=extract, seed=seed), nest(settings or {}))


def _evaluate_each(
    sources: Mapping[Path, str | Path], flags: Mapping[str, Any], *, resume: bool
) -> dict[Path, Evaluation]:
    """Every set is read and checked before the model loads, and the model loads once."""
    show_messages()
    configs = {
        out: resolve_eval({**flags, "data": locate(source)}, detect_profile=detect_profile)
        for out, source in sources.items()
    }
    finished = {out: StoredEvaluation(out) for out in sources if resume and (out / SUMMARY).exists()}
    for out in sources:
        if out not in finished and not holds_only_a_journal(out):
            check_unused(out)
    problems = {out: load_problems(c.data, c.columns, purpose="eval") for out, c in configs.items()}
    shared = next(iter(configs.values()))
    chat = None if shared.endpoint.url else ChatFormat.load(shared.model)
    evaluators = {out: Evaluator(problems[out], config, chat) for out, config in configs.items()}
    for out, stored in finished.items():
        check_same_plan(out, stored.record, evaluators[out].plan, configs[out])

    policy = cache(lambda: _open_policy(shared, chat))
    results = {}
    for out, evaluator in evaluators.items():
        if len(sources) > 1:
            log.info("%s: %s problems", out.name, f"{len(evaluator.problems):,}")
        results[out] = (
            finished[out].result if out in finished else evaluator.run(policy(), out, resumable=True)
        )
    return results


def _open_policy(config: EvalConfig, chat: ChatFormat | None) -> Policy | ServedPolicy:
    if chat:
        return load_policy(config, chat)
    return ServedPolicy(ServerBackend(config.model, config.endpoint), config.extract)


def _named(sources: Sequence[str | Path]) -> dict[str, str | Path]:
    """A distinct folder name for each set."""
    named: dict[str, str | Path] = {}
    for source in dict.fromkeys(sources):
        path = Path(source)
        name = stem = re.sub(r"[^\w-]+", "-", path.stem if path.is_file() else path.name).strip("-") or "set"
        while name.casefold() in map(str.casefold, named):
            name = f"{stem}-{len(named) + 1}" if name == stem else f"{name}-"
        named[name] = source
    return named


def _gathered(sets: dict[str, Evaluation]) -> Suite:
    results = list(sets.values())
    return Suite(
        sets,
        problems=sum(result.problems for result in results),
        samples=results[0].samples,
        pass_at_1=fmean(result.pass_at_1 for result in results),
        mean_tokens=fmean(result.mean_tokens for result in results),
        truncated=fmean(result.truncated for result in results),
    )
