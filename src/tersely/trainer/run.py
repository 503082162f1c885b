"""One run from start to end, as plain functions: open it, build its loop, and export the model."""

import gc
import json
import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tersely.config.schema import SftConfig, TrainConfig
from tersely.core.values import measure_of
from tersely.evaluation.problem_sets import open_grader
from tersely.evaluation.statistics import Evaluation
from tersely.hardware.ranks import Ranks
from tersely.learner.learner import Trainable
from tersely.rollout.policy import TokenPolicy
from tersely.storage.files import scratch_folder
from tersely.storage.run_folder import Checkpoint, RunFolder
from tersely.tasks.keys import ProblemKey, digest
from tersely.trainer.diagnosis import diagnose
from tersely.trainer.engines import Engines
from tersely.trainer.loop import Loop
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.saving import publish, save_unrounded
from tersely.trainer.setup.golds import with_own_golds
from tersely.trainer.setup.preparation import PreparedRun
from tersely.trainer.setup.run_record import check_same_run
from tersely.trainer.setup.token_limit import check_limit
from tersely.trainer.solve_rates import select_by_solve_rate
from tersely.trainer.supervised import SupervisedStep

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    """A run whose folder is locked and whose learner is loaded, from `checkpoint` if it has one."""

    prepared: PreparedRun
    folder: RunFolder
    learner: Trainable
    checkpoint: Checkpoint | None
    open_policy: Callable[[], TokenPolicy]


def train_run(
    prepared: PreparedRun, folder: RunFolder, ranks: Ranks | None, *, resume: bool, start: Path | None = None
) -> None:
    """Train to the end and export the model. `start` is the model of a pipeline's stage before."""
    config = prepared.config
    with folder.locked():
        folder.discard_an_unbegun_run()
    with open_run(prepared, folder, ranks, resume=resume, start=start) as run:
        loop = (
            supervised_loop(run, config) if isinstance(config, SftConfig) else reinforcement_loop(run, config)
        )
        loop.run(run.checkpoint, evaluate_first=start is None)  # the stage before has evaluated its model
        save_unrounded(run.learner, prepared.original, prepared.chat, folder.master)
        publish(folder.master, prepared.original, config.export.dtype, folder)
        folder.mark_finished()


@contextmanager
def open_run(
    prepared: PreparedRun, folder: RunFolder, ranks: Ranks | None, *, resume: bool, start: Path | None = None
) -> Iterator[OpenRun]:
    """Lock the folder, plan the memory, load the learner, and restore the last checkpoint."""
    config, chat = prepared.config, prepared.chat
    with (
        folder.locked(),
        scratch_folder(Path(config.sampler.sync_folder or folder.path), folder.path) as sync,
        ExitStack() as servers,
    ):
        if earlier := folder.earlier_record(resume=resume):
            check_same_run(earlier, prepared.record, config)
            folder.check_resumable()
        prepared = with_own_golds(prepared, folder)
        gc.collect()  # the stage before, or the model that voted, must be gone before the learner loads
        model = str(start.resolve()) if start else config.model
        engines = Engines.prepare(config, model, chat, ranks, prepared.workload, earlier)
        temperature = config.sampling.temperature if isinstance(config, TrainConfig) else 1.0
        work = prepared.workload
        learner = engines.open_learner(
            temperature=temperature, reference=work.reference, teacher=work.teacher
        )
        if checkpoint := folder.begin(prepared.record | {"engine": engines.record}):
            learner.restore(checkpoint.folder)
            log.info("Resuming after step %d.", checkpoint.step)
        folder.write_trained_on(ProblemKey.of(problem).to_store() for problem in prepared.problems)

        def open_policy() -> TokenPolicy:
            sampler = engines.open_sampler(learner, sync, temperature, folder.vllm_log, servers)
            return TokenPolicy(chat, sampler, open_grader(config))

        yield OpenRun(prepared, folder, learner, checkpoint, open_policy)


def reinforcement_loop(run: OpenRun, config: TrainConfig) -> Loop:
    policy, problems, started = run.open_policy(), run.prepared.problems, run.checkpoint is not None
    if not (started or run.prepared.limit_measured):
        check_limit(policy, problems, config)
    if config.select.measures:
        problems = select_by_solve_rate(problems, policy, config, run.folder.selection, started=started)
    batch = f"{config.prompts} x {config.group_size} responses a step, up to {config.token_limit} tokens"
    _announce(run, len(problems), batch)
    step, evaluate = (
        ReinforcementStep(config, problems, policy, run.learner),
        _evaluation(run, lambda: policy),
    )
    budget = config.steps, config.stop_after_tokens
    warnings, measure = partial(diagnose, config=config), measure_of(problems)
    return Loop(config, run.folder, run.learner, step, *budget, evaluate, warnings, measure=measure)


def supervised_loop(run: OpenRun, config: SftConfig) -> Loop:
    examples = run.prepared.examples
    size = min(config.batch_size, len(examples))
    steps = math.ceil(config.epochs * len(examples) / size)
    _announce(run, len(examples), f"{size} solutions a step")
    step, evaluate = SupervisedStep(config, examples, run.learner), _evaluation(run, run.open_policy)
    return Loop(config, run.folder, run.learner, step, min(steps, config.steps or steps), evaluate=evaluate)


def _evaluation(run: OpenRun, policy: Callable[[], TokenPolicy]) -> Callable[[int], Evaluation] | None:
    if (evaluator := run.prepared.evaluator) is None:
        return None
    training = digest(json.dumps(run.prepared.record, sort_keys=True))
    return lambda step: evaluator.run(policy(), run.folder.evaluation(step), at=f"step {step} of {training}")


def _announce(run: OpenRun, problems: int, batch: str) -> None:
    config, ranks = run.prepared.config, f", {run.learner.ranks} ranks" if run.learner.ranks > 1 else ""
    log.info(
        f"Training with {config.recipe} on {problems:,} problems ({run.learner.hardware}{ranks}; "
        f"profile {config.profile}): {batch}, learning rate {config.lr:g}."
    )
