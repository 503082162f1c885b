"""`tersely eval`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.config.layers import given
from tersely.config.resolve import resolve_eval
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.backends import ServerBackend
from tersely.engines.chat_models.served_policy import ServedPolicy
from tersely.engines.hardware import detect_profile
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.statistics import Evaluation
from tersely.problems.loading import load_problems
from tersely.runs.files import check_unused
from tersely.runs.progress import show_messages
from tersely.types import ExtractMode
from tersely.workflows.engines import load_policy
from tersely.workflows.run_record import locate


def evaluate(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    samples: int | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    temperature: float | None = None,
    extract: ExtractMode | None = None,
    seed: int | None = None,
    url: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Sample `samples` responses to each problem, and write summary.json and samples.jsonl to `out`.

    With `url`, `model` is a name on that OpenAI-compatible server.
    `limit` takes the first problems only. `settings` reaches every other setting by its dotted key, such
    as {"eval.top_p": 0.95}. Bad input raises `InputError`.
    """
    show_messages()
    flags = given(
        model=str(model) if url else locate(model),
        endpoint=url and {"url": url},
        data=locate(data),
        extract=extract,
        seed=seed,
    )
    flags["eval"] = given(samples=samples, max_tokens=max_tokens, limit=limit, temperature=temperature)
    config = resolve_eval({**flags, **(settings or {})}, detect_profile=detect_profile)
    check_unused(Path(out))
    problems = load_problems(config.data, config.columns, purpose="eval")
    if config.endpoint.url:
        served = ServedPolicy(ServerBackend(config.model, config.endpoint), config.extract)
        return Evaluator(problems, config, None).run(served, Path(out))
    chat = ChatFormat.load(config.model)
    evaluator = Evaluator(problems, config, chat)
    return evaluator.run(load_policy(config, chat), Path(out))
