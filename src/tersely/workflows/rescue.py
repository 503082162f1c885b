"""`tersely rescue`: Critique-GRPO's diagnostic."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from tersely.config.layers import given, merge, nest
from tersely.config.resolve import resolve_eval
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.chat_model import ChatModels, check_chat_model
from tersely.engines.hardware import Hardware, detect_profile
from tersely.errors import InputError
from tersely.evaluation.evaluator import Evaluator
from tersely.methods.critique.refiner import Critique, CritiqueKind, Refinement
from tersely.problems.loading import load_problems
from tersely.runs.files import check_unused, json_line, versions, whole_file, whole_folder, write_record
from tersely.runs.progress import show_messages
from tersely.training.workbench import StepWorkbench
from tersely.types import ExtractMode, Group
from tersely.workflows.engines import load_policy
from tersely.workflows.run_record import locate

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rescue:
    """`failed` of the `problems` were wrong in every sample. `kinds` has these figures for each critique:

    `answered` and `rescued`, the shares of them with a correct refinement before and after the guard;
    `refinements`, `refinements_rejected`, `critique_failures`, `critique_tokens` and `refinement_tokens`.
    """

    problems: int
    failed: int
    kinds: dict[str, dict[str, float]]


def rescue(
    model: str | Path,
    data: str | Path,
    out: str | Path,
    *,
    critiques: Sequence[str] = (),
    critic: str | None = None,
    critic_url: str | None = None,
    samples: int | None = None,
    max_tokens: int | None = None,
    limit: int | None = None,
    extract: ExtractMode | None = None,
    seed: int | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Rescue:
    """Of the problems that `model` fails in all `samples`, the share that each kind of critique rescues.

    `critiques` names the kinds to try, all by default.
    `critic` writes the `cot` critiques, and is the model itself by default. `settings` takes those of
    `evaluate`, and the refiner's under `refiner`. Writes summary.json and refinements.jsonl to `out`.
    """
    show_messages()
    flags = given(model=locate(model), data=locate(data), extract=extract, seed=seed)
    flags["eval"] = given(samples=samples, max_tokens=max_tokens, limit=limit)
    flags = merge(flags | {"refiner": {"critic": given(model=critic, url=critic_url)}}, nest(settings or {}))
    options = flags.pop("refiner")
    if not isinstance(options, Mapping):
        raise InputError("Bad setting 'refiner': it is a table. Use refiner.KEY=VALUE.")
    refiners = {
        kind: Critique.parse({**options, "critique": kind} | ({} if kind == "cot" else {"critic": {}}))
        for kind in critiques or get_args(CritiqueKind)
    }
    config = resolve_eval(flags, detect_profile=detect_profile)
    check_unused(Path(out))
    for helper in {helper for refiner in refiners.values() for helper in refiner.chat_models()}:
        check_chat_model(helper)
    chat = ChatFormat.load(config.model)
    evaluator = Evaluator(load_problems(config.data, config.columns, purpose="train"), config, chat)
    policy = load_policy(config, chat)
    groups = evaluator.sample(policy)
    failed = [group for group in groups if not group.successes]

    models = ChatModels(Hardware.detect(config.hardware), config.sampler, policy)
    result, rows = Rescue(len(groups), len(failed), {}), []
    for kind, refiner in refiners.items():
        log.info(f"Refining the responses to {len(failed)} failed problems after `{kind}` critiques.")
        counts: Counter[str] = Counter()
        found = refiner.refinements(failed, StepWorkbench(policy, models, config.eval, counts))
        result.kinds[kind] = _figures(found, counts)
        rows += [_row(kind, group, entry) for group, own in zip(failed, found, strict=True) for entry in own]
    with whole_folder(Path(out)) as draft:
        with whole_file(draft / "refinements.jsonl") as file:
            file.writelines(map(json_line, rows))
        described = config.model_dump(mode="json") | {"refiners": [r.describe() for r in refiners.values()]}
        write_record(draft / "summary.json", asdict(result) | {"config": described, "versions": versions()})
    return result


def _figures(found: Sequence[Sequence[Refinement]], counts: Counter[str]) -> dict[str, float]:
    correct = [[entry for entry in own if entry.rollout.correct] for own in found]
    names = (
        "refinements",
        "refinements_rejected",
        "critique_failures",
        "critique_tokens",
        "refinement_tokens",
    )
    return {
        "answered": sum(map(bool, correct)) / max(len(found), 1),
        "rescued": sum(any(not entry.leak for entry in own) for own in correct) / max(len(found), 1),
        **{name: counts[name] for name in names},
    }


def _row(kind: str, group: Group, entry: Refinement) -> dict[str, Any]:
    return {
        "kind": kind,
        "id": group.problem.id,
        "problem": group.problem.question,
        "gold": group.problem.gold,
        **entry.rollout.notes,
        "response": entry.rollout.text,
        "tokens": entry.rollout.tokens,
        "correct": entry.rollout.correct,
        "rejected": entry.leak,
    }
