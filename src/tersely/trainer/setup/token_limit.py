"""A run's token limit: choosing one from the model's own responses, and refusing one that they cannot fit.

Where almost no correct response fits the limit, training shortens the model and ruins it.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tersely.algorithms.function_reward import FunctionReward
from tersely.config.schema import TrainConfig
from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.core.values import Problem, Rollout, measure_of
from tersely.evaluation.evaluator import load_policy
from tersely.evaluation.readiness import SCARCE, Lengths, lengths_of, measured_limit, tightest_limit
from tersely.rollout.policy import Task, TokenPolicy
from tersely.storage.run_folder import RunFolder
from tersely.tasks.selection import ShuffledEpochs
from tersely.trainer.setup.preparation import PreparedRun, with_token_limit

log = logging.getLogger(__name__)

_ROUNDS = (16, 48, 192)  # responses; a later round is sampled only while the answer is in doubt
_ENOUGH_CORRECT = 12
_RUNAWAY = 4  # times the longest response of the earlier rounds; one in a loop would fill the context
_PLENTY = 0.06  # of responses are right within a limit, so that a few of them already settle it
_FAR_MORE = 5  # times as many are right without the limit


def with_measured_limit(run: PreparedRun, folder: RunFolder, start: Path | None) -> PreparedRun:
    """Give a run that has no token limit the one that its starting model's responses call for."""
    config = run.config
    if not isinstance(config, TrainConfig) or config.max_tokens:
        return run
    folder.write_record(run.record)  # any votes are then known as a run's
    problems = ShuffledEpochs(run.problems, derive_seed(config.seed, "vote")).take(min(len(run.problems), 32))
    if config.needs_grades and measure_of(problems) == "agreement":
        problems = run.vote.fill_in(problems)  # the first that the run would vote on anyway
    log.info("Measuring the model's responses, to choose the token limit.")
    policy, rounds = load_policy(config, start), (sum(_ROUNDS[:2]), _ROUNDS[2])
    for rollouts in _sample(policy, problems, config, config.eval.token_limit, rounds):
        if sum(rollout.correct for rollout in rollouts) >= _ENOUGH_CORRECT or not config.needs_grades:
            break
    del policy  # the memory is measured next
    return choose_limit(run, lengths_of(rollouts, graded=config.needs_grades), config.limit_fits)


def choose_limit(run: PreparedRun, lengths: Lengths, share: float, headroom: float = 1) -> PreparedRun:
    """Size the run for the limit that this share of the correct responses fit, times `headroom`."""
    limit = measured_limit(lengths, share, run.chat.context_length, headroom)
    fitting = sum(tokens <= limit for tokens, _ in lengths) / len(lengths)
    log.info(
        f"Responses may have {limit:,} tokens, which {fitting:.0%} of {len(lengths):,} measured ones fit."
    )
    return replace(with_token_limit(run, limit), limit_measured=True)


def check_limit(policy: TokenPolicy, problems: Sequence[Problem], config: TrainConfig) -> None:
    """Refuse a limit under which almost no response is rewarded, though far more are right without it."""
    only_functions = all(isinstance(one, FunctionReward) for one in config.rewards.values())
    if only_functions or not (config.check_limit and config.needs_grades):
        return
    drawn = ShuffledEpochs(problems, derive_seed(config.seed, "limit")).take(min(len(problems), sum(_ROUNDS)))
    for limited in _sample(policy, drawn, config, config.token_limit):
        correct, cut_off = (sum(getattr(one, name) for one in limited) for name in ("correct", "cut_off"))
        rewarded = correct / len(limited)
        if (correct > 1 and rewarded >= _PLENTY) or not cut_off:
            return
        if cut_off == len(limited) > _ROUNDS[0]:
            break
    if rewarded >= SCARCE or config.eval.token_limit <= config.token_limit:
        return
    log.info("Few responses are correct within the token limit. Measuring them without it.")
    for free in _sample(policy, drawn, config, config.eval.token_limit):
        if sum(rollout.correct for rollout in free) >= _ENOUGH_CORRECT:
            break
    lengths = lengths_of(free)
    accuracy = sum(right for _, right in lengths) / len(lengths)
    needed = tightest_limit(lengths) or 0
    if accuracy >= max(2 * SCARCE, _FAR_MORE * rewarded) and needed > config.token_limit:
        raise InputError(
            f"Only {rewarded:.1%} of responses are right within the limit of {config.token_limit:,} tokens, "
            f"and {accuracy:.0%} are without it. Training would shorten the model and ruin it. Give "
            f"--max-tokens {needed} or more, or leave it out to have it measured."
        )


def _sample(
    policy: TokenPolicy,
    problems: Sequence[Problem],
    config: TrainConfig,
    most: int,
    rounds: Sequence[int] = _ROUNDS,
) -> Iterator[list[Rollout]]:
    """Sample the problems in turn, as training would, and yield all the responses so far after each round."""
    rollouts: list[Rollout] = []
    room = cache(lambda place: policy.chat.room_after(problems[place].messages, problems[place].tools))
    for count in rounds:
        numbers = range(len(rollouts), len(rollouts) + count)
        tasks = [
            Task(
                problems[place := n % len(problems)],
                derive_seed(config.seed, "lengths", n),
                1,
                min(most, room(place)),
            )
            for n in numbers
        ]
        rollouts += [group.rollouts[0] for group in policy.sample(tasks, config.sampling)]
        most = min(most, max(_RUNAWAY * max(rollout.tokens for rollout in rollouts), config.max_tokens or 0))
        yield rollouts
