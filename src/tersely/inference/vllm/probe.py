"""Proof that a server samples from the learner's present weights."""

from dataclasses import dataclass
from statistics import fmean

from tersely.errors import ServiceError
from tersely.inference.sampler import Completion, Request
from tersely.learner.learner import Trainable
from tersely.types import Example

# Long enough to fill a block of the prefix cache, so that a stale cache shows too.
PROMPT = "Tom has 12 apples and buys 30 more. Then he gives a third of them away. How many are left? " * 6
TOKENS = 24

_NOTICEABLE = 1e-3


@dataclass(frozen=True)
class _Reading:
    sample: Completion
    learner: list[float]


class Probe:
    """Checks a server's weights: it samples with a fixed seed, and the learner scores the same tokens.

    They must agree within the tolerance. A small update hides below that, so the server's log-probs must also
    move from one sync to the next if the learner's did.
    """

    def __init__(self, url: str, learner: Trainable, tolerance: float) -> None:
        self.gap = 0.0
        self._url = url
        self._learner = learner
        self._tolerance = tolerance
        self._last: _Reading | None = None

    def check_new(self, sample: Completion) -> None:
        samples = [sample, *([self._last.sample] if self._last else [])]
        scores = self._learner.log_probs([Example(s.request.prompt_ids, tuple(s.token_ids)) for s in samples])
        self._require_close(sample.log_probs, scores[0].tolist())
        if (last := self._last) and last.sample.token_ids == sample.token_ids:
            moved = _distance(scores[1].tolist(), last.learner)
            if moved > _NOTICEABLE and _distance(sample.log_probs, last.sample.log_probs) < moved / 10:
                raise ServiceError(
                    f"The server at {self._url} still samples from the old weights after a sync. Restart it "
                    "with `tersely serve`, then go on with --resume."
                )
        self._last = _Reading(sample, scores[0].tolist())

    def check_again(self, sample: Completion) -> None:
        """Check a restarted server against the learner's last scores, since it may be in an update now."""
        assert self._last
        pairs = enumerate(zip(sample.token_ids, self._last.sample.token_ids, strict=False))
        shared = next((index for index, (one, other) in pairs if one != other), TOKENS)
        self._require_close(sample.log_probs[:shared], self._last.learner[:shared])

    def _require_close(self, served: list[float], learnt: list[float]) -> None:
        self.gap = _distance(served, learnt) if served else float("inf")
        if not self.gap <= self._tolerance:
            raise ServiceError(
                f"The server at {self._url} is {self.gap:.3g} a token from the learner's log-probs, above "
                "sampler.probe_tolerance. It runs other weights, or reports raw log-probs. Start it with "
                "`tersely serve` on the same model."
            )


def probe_request(prompt_ids: tuple[int, ...]) -> Request:
    return Request(prompt_ids, 1, TOKENS, seed=0)


def _distance(first: list[float], second: list[float]) -> float:
    return fmean(abs(one - other) for one, other in zip(first, second, strict=False))
