"""Whether a model has enough to learn from under a token limit."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

from tersely.config.schema import ShortenConfig, TrainConfig
from tersely.core.values import Group, Measure, Rollout, measure_of, thinking_share

# Below this share of rewarded responses, training has shortened a model and ruined it.
SCARCE = 0.02
FEW_OF_THE_CORRECT = 0.1
_MUST_FIT = 0.4  # of the correct responses
# The loosest limit of `shorten` fits this share of them, with room to loosen a tighter one after a fall.
_LOOSE_FIT, _HEADROOM = 0.95, 1.5

Lengths = Sequence[tuple[int, bool]]  # each response's tokens, and whether it was correct


@dataclass(frozen=True)
class Readiness:
    """How a model does when sampled up to `sampled_to` tokens, in shares from 0 to 1.

    `lengths` holds percentiles of the responses' tokens. `correct_that_fit` is a share of the correct ones,
    and `rewarded` the share of all that are both correct and within `limit`. Where the `measure` is
    agreement, correct means agreeing with the model's own majority, and `no_majority` is a share of problems.
    """

    problems: int
    samples: int
    sampled_to: int
    limit: int
    accuracy: float
    never_solved: float
    always_solved: float
    no_answer: float
    truncated: float
    lengths: dict[str, int]
    correct_that_fit: float | None
    rewarded: float
    thinking_share: float | None = None
    measure: Measure = "accuracy"
    no_majority: float | None = None

    def warnings(self, *, maths: bool = True) -> Iterator[str]:
        if self.no_answer > 0.5:
            yield f"Most responses commit to no answer. {advice_on_answers(maths, self.measure)}"
        elif self.no_majority == 1:
            yield "No problem has a clear majority to learn from. For free text, use --verifier judge."
        elif self.accuracy < SCARCE:
            yield f"Only {self.accuracy:.1%} of responses are right, too few to learn from. Use easier data."
        starved = self.rewarded < SCARCE or (self.correct_that_fit or 0) < FEW_OF_THE_CORRECT
        if starved and self.accuracy >= SCARCE:
            yield (
                f"Only {self.correct_that_fit:.0%} of the correct responses fit in {self.limit} tokens "
                f"({self.rewarded:.1%} of all), too few to learn from. Raise --max-tokens, or leave it out."
            )


def limit_that_fits(lengths: Lengths, share: float) -> int | None:
    """Find the least token limit that this share of the correct responses fit.

    Enough of all responses must fit to learn from. It is None if no response is correct.
    """
    correct = sorted(tokens for tokens, right in lengths if right)
    needed = math.ceil(max(share * len(correct), 2 * SCARCE * len(lengths)))
    return correct[min(needed, len(correct)) - 1] if correct else None


def tightest_limit(lengths: Lengths) -> int | None:
    """Find the least token limit that training can learn under."""
    return limit_that_fits(lengths, _MUST_FIT)


def measured_limit(lengths: Lengths, config: TrainConfig, context: int | None) -> int:
    """Choose a run's token limit. If no response is correct, the lengths of all of them are used.

    `shorten` takes a loose one, and tightens it by itself.
    """
    share, headroom = (_LOOSE_FIT, _HEADROOM) if isinstance(config, ShortenConfig) else (config.limit_fits, 1)
    limit = limit_that_fits(lengths, share) or limit_that_fits([(n, True) for n, _ in lengths], share)
    assert limit
    limit = math.ceil(headroom * limit)
    # Responses that fill the context must still leave room for a prompt.
    return min(limit, context - context // 8) if context else limit


def lengths_of(rollouts: Iterable[Rollout], *, graded: bool = True) -> Lengths:
    """List the responses' lengths. Where nothing is `graded`, each one that ends counts as correct."""
    return [(rollout.tokens, rollout.correct if graded else not rollout.cut_off) for rollout in rollouts]


def advice_on_answers(extracts_strictly: bool, measure: Measure) -> str:
    """Say what to do where most responses commit to no answer."""
    small = "For a small model, use --extract last-number."
    advice = small if extracts_strictly else "Ask for its form with --instruction."
    return advice + " For free text, use --verifier judge." * (measure == "agreement")


def measure_readiness(groups: Sequence[Group], token_limit: int, no_majority: int | None = None) -> Readiness:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    lengths = sorted(rollout.tokens for rollout in rollouts)
    fits = [rollout.tokens <= token_limit for rollout in rollouts if rollout.correct]
    return Readiness(
        problems=len(groups),
        samples=len(groups[0].rollouts),
        sampled_to=groups[0].limit,
        limit=token_limit,
        accuracy=len(fits) / len(rollouts),
        never_solved=fmean(group.solve_rate == 0 for group in groups),
        always_solved=fmean(group.solve_rate == 1 for group in groups),
        no_answer=fmean(rollout.grade.status == "no_answer" for rollout in rollouts),
        truncated=fmean(rollout.cut_off for rollout in rollouts),
        lengths={f"p{rank}": lengths[len(lengths) * rank // 100] for rank in (10, 50, 90)},
        correct_that_fit=fmean(fits) if fits else None,
        rewarded=sum(fits) / len(rollouts),
        thinking_share=thinking_share(rollouts),
        measure=measure_of(group.problem for group in groups),
        no_majority=None if no_majority is None else no_majority / len(groups),
    )
