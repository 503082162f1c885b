"""Checking all that can be checked of a run before any weights load."""

import gc
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tersely.config.schema import LONGEST_RESPONSE, RunConfig, SftConfig, ShortenConfig, TrainConfig
from tersely.core.errors import InputError
from tersely.core.progress import without_messages
from tersely.core.values import Example, Plan, Problem, left_out
from tersely.evaluation.evaluator import Evaluator, load_policy
from tersely.evaluation.problem_sets import ProblemSet, load_set
from tersely.evaluation.votes import Vote
from tersely.hardware.device import rank_counts
from tersely.inference.memory_plan import Workload
from tersely.inference.vllm.launch import find_interpreter
from tersely.inference.vllm.server import Server
from tersely.models.chat_format import ChatFormat
from tersely.models.families import has_fast_path
from tersely.models.loading import outline_model
from tersely.models.saved.identity import identify
from tersely.models.saved.model import SavedModel
from tersely.models.saved.original import open_original
from tersely.rollout.chat_models import check_chat_model
from tersely.rollout.prompt_length import fitting_problems, prompt_room
from tersely.tasks.duplicates import describe_repeats, find_repeats
from tersely.tasks.splitting import without
from tersely.trainer.setup.memory import check_memory, choose_trained_weights, on_this_machine, workload
from tersely.trainer.setup.run_record import describe_run
from tersely.trainer.supervised import worked_examples
from tersely.trainer.trackers import check_trackers

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunData:
    """The problems to train on and to evaluate on, and the `record` for run.json that fingerprints them."""

    train: list[Problem]
    held_out: ProblemSet
    record: dict[str, Any]


@dataclass(frozen=True)
class PreparedRun:
    """A run that has passed its checks. It trains on `problems`, or in fine-tuning on `examples`.

    The `vote` has not been held yet, so problems that take the original's answers still lack them.

    Until the run has a token limit, its `workload` is only a lower bound. `selected` and `data_record` are
    the problems and the record from before the prompts that are too long for it were left out.
    """

    config: TrainConfig | SftConfig
    record: dict[str, Any]
    chat: ChatFormat
    problems: Sequence[Problem]
    examples: Sequence[Example]
    evaluator: Evaluator | None
    workload: Workload
    original: SavedModel
    vote: Vote
    selected: Sequence[Problem]
    data_record: dict[str, Any]
    limit_measured: bool = False


def read_data(config: TrainConfig | SftConfig, earlier: Mapping[str, Any] | None = None) -> RunData:
    """Read the run's data. `earlier` is the record of the run to resume."""
    known = earlier and earlier.get("failing_rows")
    graded = isinstance(config, TrainConfig)
    optional = isinstance(config, TrainConfig) and not config.needs_grades
    train = load_set(config.data, config, "train", graded=graded, golds_optional=optional, known=known)
    held_out = load_set(
        config.eval_data, config, "eval", golds_optional=optional, known=known, most=config.eval.limit
    )
    about = {"left_out": train.left_out, "failing_rows": {**train.failing, **held_out.failing}}
    about |= {"vote": earlier["vote"]} if earlier and "vote" in earlier else {}
    data = RunData(train.problems, held_out, describe_run(config, train.problems) | about)
    return data if isinstance(config, ShortenConfig) else _without_the_evaluation(data, config, earlier)


def _without_the_evaluation(data: RunData, config: RunConfig, earlier: Mapping[str, Any] | None) -> RunData:
    """Leave the problems that the run is evaluated on out of its training. A resume keeps its own choice."""
    places = earlier.get("evaluated_too", []) if earlier else []
    if not earlier and (evaluated := data.held_out.problems[: config.eval.limit]):
        kept = {problem.id for problem in without(data.train, evaluated)}
        if kept:
            places = [place for place, problem in enumerate(data.train) if problem.id not in kept]
        else:
            log.warning("The evaluation has every problem that the run trains on, so it can give no pass.")
    shared = dict.fromkeys(data.train[place].id for place in places if place < len(data.train))
    if shared:
        log.warning(f"Problems left out of training because the evaluation has them too: {len(shared):,}.")
    entries = data.record["left_out"] + left_out("training", "the evaluation has them too", [*shared])
    record = data.record | {"left_out": entries, "evaluated_too": places}
    return RunData([problem for problem in data.train if problem.id not in shared], data.held_out, record)


def prepare_run(config: TrainConfig | SftConfig, data: RunData, votes: Path) -> PreparedRun:
    """Check the model's files, the prompts, the parts, the servers and the memory."""
    chat = ChatFormat.load(config.model, config.prompt)
    chat.warn_of_unused_variables()
    for part in (config.verifier, *(config.parts if isinstance(config, TrainConfig) else ())):
        for model in part.chat_models():
            check_chat_model(model)
    check_trackers(config)
    held_out, record = data.held_out.problems, data.record
    vote = Vote(config, chat, lambda: load_policy(config), votes, record.get("vote", {}).get("plan"))
    evaluator = (
        Evaluator(held_out, config, chat, data.held_out.left_out, "the evaluation", vote)
        if held_out
        else None
    )
    selected = config.select.before_measuring(data.train, config.seed)
    examples = worked_examples(selected, chat, config) if isinstance(config, SftConfig) else []
    for warning in describe_repeats(find_repeats(data.train, same=config.verifier.same_answer)):
        log.warning(warning)
    for url in config.sampler.servers:
        Server(url, config.sampler)
    if config.sampler.starts_vllm:
        find_interpreter(config.sampler.vllm_python, "sampler.vllm_python")
        if rank_counts()[0] > 1:
            raise InputError(
                "sampler.engine=vllm is for one GPU. With several, start `tersely serve` on some of them, "
                "and name it in sampler.servers."
            )
    original, work = open_original(config.model), workload(config)
    record = record | {"model": identify(config.model)}
    run = PreparedRun(
        config, record, chat, selected, examples, evaluator, work, original, vote, selected, record
    )
    if isinstance(config, SftConfig):
        return _within_memory(run, max(len(one.prompt_ids) + len(one.token_ids) for one in examples))
    if config.max_tokens:
        return with_token_limit(run, config.max_tokens)
    # What no limit could mend is refused now. The warnings come with the limit that is measured.
    with without_messages():
        _check_parts(config, selected, LONGEST_RESPONSE)
        problems, _, longest_prompt = _usable_problems(run, config, 1)
        least = _within_memory(run, longest_prompt + 1).workload
    return replace(run, problems=problems, workload=least)


def with_token_limit(run: PreparedRun, limit: int) -> PreparedRun:
    """Size a run for this limit: leave out the prompts that it crowds out, and check the parts and memory."""
    config = run.config.model_copy(update={"max_tokens": limit})
    assert isinstance(config, TrainConfig)
    problems, overlong, longest_prompt = _usable_problems(run, config, limit)
    _check_parts(config, problems, limit)
    record = run.data_record | {"left_out": run.data_record["left_out"] + overlong}
    return _within_memory(
        replace(run, config=config, record=record, problems=problems), longest_prompt + limit
    )


def _usable_problems(
    run: PreparedRun, config: TrainConfig, limit: int
) -> tuple[list[Problem], list[dict[str, Any]], int]:
    """Give the problems that leave room for the limit, an entry for the rest, and the longest prompt."""
    chat, teacher = run.chat, config.teacher  # whose prompt is longer by its instruction
    told = len(chat.encode(f"\n\n{teacher.instruction}")) + 1 if teacher else 0
    room = prompt_room(chat, limit + told, config.max_prompt_tokens)
    problems, overlong = fitting_problems(run.selected, chat, *room, "training")
    # A judge would be paid for grades that nothing learns from.
    if not config.needs_grades and config.verifier.chat_models():
        problems = [replace(problem, gold="", self_gold=True) for problem in problems]
    wordiest = max(problems, key=lambda problem: len(str((problem.messages, problem.tools))))
    return problems, overlong, len(chat.prompt(wordiest.messages, wordiest.tools).token_ids)


def _within_memory(run: PreparedRun, longest: int) -> PreparedRun:
    """Decide between all weights and LoRA for sequences this long, and refuse a run that cannot fit."""
    gc.collect()  # a model that was measured must be gone before the free memory is
    work = workload(run.config, longest, run.evaluator.longest if run.evaluator else 0, run.workload.model)
    config, work = choose_trained_weights(run.config, work, on_this_machine(run.config, work))
    check_memory(config, work)
    return replace(
        run, config=config, workload=work, record=run.record | {"config": config.model_dump(mode="json")}
    )


def _check_parts(config: TrainConfig, problems: Sequence[Problem], limit: int) -> None:
    for part in config.parts:
        part.check(Plan(problems, limit))
    if not config.needs_grades and (unread := [name for name in config.rewards if name != "correct"]):
        log.warning(f"The loss `distill` reads no reward, so these are only logged: {', '.join(unread)}.")
    local_overlap = config.overlap and not config.sampler.servers
    if local_overlap and (rank_counts()[0] > 1 or not has_fast_path(outline_model(config.model).config)):
        raise InputError(
            "With several ranks, or this architecture, the built-in sampler cannot run beside the "
            "learner. Switch `overlap` off, or sample from vLLM servers."
        )
