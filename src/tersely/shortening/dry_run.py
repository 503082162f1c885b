"""`shorten --dry-run`: what a run would do and take, from a short timed trial that leaves nothing behind."""

import math
import tempfile
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from tersely.config.schema import ShortenConfig
from tersely.evaluation.evaluator import Evaluator
from tersely.evaluation.verdict.power import power_of
from tersely.hardware.memory import in_use_gb
from tersely.hardware.ranks import Ranks
from tersely.hardware.settings import GB
from tersely.prompting import with_instruction
from tersely.rollout.policy import Task, TokenPolicy
from tersely.shortening.controller_state import ControllerState
from tersely.shortening.outlook import DryRun
from tersely.shortening.setup import Shortening, set_up
from tersely.storage.run_folder import RunFolder
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.run import OpenRun, open_run
from tersely.trainer.setup.golds import problems_to_vote_on
from tersely.trainer.setup.memory import plan_on_this_machine
from tersely.trainer.setup.preparation import PreparedRun
from tersely.types import Group

_TRIAL_SAMPLES = 2
_STEADY_SHARE = 0.75  # of the trial's problems; after them the batch is too empty to tell its speed


@dataclass(frozen=True)
class _Sampled:
    """The trial's responses, a full batch's tokens a second, and the wait for its last responses."""

    groups: list[Group]
    speed: float
    tail: float

    @property
    def lengths(self) -> list[tuple[int, bool]]:
        return [(rollout.tokens, rollout.correct) for group in self.groups for rollout in group.rollouts]

    @property
    def length(self) -> float:
        return fmean(tokens for tokens, _ in self.lengths)


def dry_run(config: ShortenConfig, ranks: Ranks | None) -> DryRun:
    """Sample one batch of validation problems, and take one step. The test problems stay unseen."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, start = RunFolder(Path(scratch, "run")), time.perf_counter()
        work = set_up(config, folder, None)
        memory = plan_on_this_machine(config, work.run.workload)
        count = max(1, min(config.sampler.rows // _TRIAL_SAMPLES, len(work.validator.problems)))
        weights = RunFolder(Path(config.start_from)).unrounded if config.start_from else None
        with open_run(_without_the_vote(work, count), folder, ranks, resume=False, start=weights) as run:
            policy, loading = run.open_policy(), time.perf_counter() - start
            assert run.prepared.evaluator
            sampled = _sample(run.prepared.evaluator, policy)
            limit = config.max_tokens
            if not config.teacher:
                limit = ControllerState.begin(sampled.lengths, config.goal.cut / 100, limit).limit
                fitting = [tokens for tokens, correct in sampled.lengths if correct and tokens <= limit]
                shortened = fmean(fitting) if fitting else None
            else:
                shortened = _sample(run.prepared.evaluator, policy, config.teacher.instruction).length
            step, peak = _time_a_step(run, config, policy, limit), in_use_gb()
    least, most = (
        _seconds(work, sampled, shortened or sampled.length, step, n) + loading for n in _steps(config)
    )
    outcomes = [[rollout.correct for rollout in group.rollouts] for group in sampled.groups]
    return DryRun(
        split={name: len(part) for name, part in vars(work.split).items()},
        measure=work.test.measure,
        trial_responses=len(sampled.lengths),
        accuracy=fmean(correct for _, correct in sampled.lengths),
        mean_tokens=sampled.length,
        token_limit=limit,
        likely_cut=None if shortened is None else 1 - shortened / sampled.length,
        goal_cut=config.goal.cut / 100,
        goal_max_loss=config.goal.max_loss / 100,
        power=power_of(outcomes, len(work.test.problems), config.eval.samples, config.goal),
        seconds=math.sqrt(least * most),
        seconds_range=(least, most),
        memory=memory,
        memory_in_trial_gb=peak,
        disk_gb=_disk_gb(work),
    )


def _without_the_vote(work: Shortening, count: int) -> PreparedRun:
    """Cut the run down to the trial's problems, so that only those are voted on, and any answer will do."""
    vote = work.config.vote.model_copy(update={"problems": 2 * work.config.prompts, "majority": 0})
    config = work.config.model_copy(update={"vote": vote})
    return replace(work.run, config=config, evaluator=work.validator.first(count))


def _sample(evaluator: Evaluator, policy: TokenPolicy, instruction: str | None = None) -> _Sampled:
    evaluator.find_golds()
    told = [replace(p, messages=with_instruction(p.messages, instruction)) for p in evaluator.problems]
    tasks = [Task(p, evaluator.seed_of(i), _TRIAL_SAMPLES, evaluator.max_tokens) for i, p in enumerate(told)]
    ends: list[tuple[float, int]] = []
    start = time.perf_counter()
    groups = policy.sample(
        tasks,
        evaluator.config.eval,
        lambda group: ends.append((time.perf_counter() - start, max(r.tokens for r in group.rollouts))),
    )
    seconds, reach = ends[int(_STEADY_SHARE * (len(ends) - 1))]
    lengths = [rollout.tokens for group in groups for rollout in group.rollouts]
    speed = sum(min(length, reach) for length in lengths) / seconds
    return _Sampled(groups, speed, max(0, time.perf_counter() - start - sum(lengths) / speed))


def _time_a_step(run: OpenRun, config: ShortenConfig, policy: TokenPolicy, limit: int) -> float:
    step = ReinforcementStep(
        config.model_copy(update={"steps": 1}), run.prepared.problems, policy, run.learner
    )
    step.set_token_limit(limit)
    start = time.perf_counter()
    step(1, config.lr)
    return time.perf_counter() - start


def _steps(config: ShortenConfig) -> tuple[int, int]:
    """Give the fewest steps, should the first validation meet the goal, and the most."""
    return min(config.eval_every, config.steps), config.steps


def _seconds(work: Shortening, sampled: _Sampled, shortened: float, step: float, steps: int) -> float:
    config, original = work.config, sampled.length
    validations = math.ceil(steps / config.eval_every)
    tokens = work.validation_tokens(original + validations * shortened) + work.test_tokens(
        original, shortened
    )
    voted = len(problems_to_vote_on(work.run)) + len(work.validator.problems) * (
        work.validator.measure == "agreement"
    )
    tokens += voted * work.run.vote.samples * original
    long_evaluations = 2 + len(work.guards)  # of the original, whose longest responses end a batch alone
    return steps * step + tokens / sampled.speed + long_evaluations * sampled.tail


def _disk_gb(work: Shortening) -> float:
    """Count the checkpoints with one being written, the search's states and models, and the export."""
    shape, config = work.run.workload.model, work.config
    trained = config.learner.lora_rank * shape.lora_sides or shape.weights
    state = (12 + 4 * bool(config.teacher)) * trained
    return ((config.keep_checkpoints + 3) * state + (3 * 4 + 2) * shape.weights) / GB
