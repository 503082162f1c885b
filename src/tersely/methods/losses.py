"""Slot 6: the loss. It uses tensors' methods only, so a config loads without torch."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat

from tersely.methods.part import Part
from tersely.types import Example, TokenScores

if TYPE_CHECKING:
    from torch import Tensor

_LARGEST_LOG_RATIO = 20.0


class Loss(Part):
    """`average` says what the token losses of one update are divided by:

    - `tokens`: the number of all tokens.
    - `responses`: each response's own length, and then the number of responses.
    - `limit`: the number of responses times `max_tokens`.
    """

    average: Literal["tokens", "responses", "limit"] = "tokens"

    @abstractmethod
    def token_losses(self, example: Example, scores: TokenScores) -> Tensor:
        """One value for each token of one response."""

    @property
    def needs_reference(self) -> bool:
        return False

    @property
    def needs_entropy(self) -> bool:
        return False

    @property
    def corrects_sampler(self) -> bool:
        """Whether the loss reweights by the gap between the sampler's log-probs and the learner's."""
        return False

    def ignores(self, example: Example) -> bool:
        """True if the response has no gradient, so that its passes can be skipped."""
        return False

    def needs_old_log_probs(self, example: Example) -> bool:
        return True

    def weights(self, lengths: Sequence[int], max_tokens: int) -> list[float]:
        if self.average == "responses":
            return [1 / (len(lengths) * length) for length in lengths]
        return [1 / (sum(lengths) if self.average == "tokens" else len(lengths) * max_tokens)] * len(lengths)


class Clipped(Loss):
    """-min(r*A, clip(r, 1 - clip_low, 1 + clip_high)*A) + kl * KL - entropy_bonus * entropy.

    r is pi/pi_old for the token, or with `ratio = "sequence"` the response's geometric mean of it (GSPO).
    For A < 0, `negative_cap` bounds the first term at -negative_cap*A (DLER: 10). With d = log pi - log
    pi_ref, KL is d^2/2 (`k2`) or exp(-d) + d - 1 (`k3`). `correction_cap` multiplies the first term by
    min(pi_old/pi_sampler, correction_cap).

    A refinement was not sampled under its prompt, so it has no ratio. Its first term is Critique-GRPO's
    (arXiv 2506.03106): -refined_weight * A * p/(p + shaping), with p the token's present probability. It
    favours tokens that the model finds unlikely. With no `shaping`, a refinement is clipped like the rest.
    """

    kind: ClassVar[str] = "clipped"
    clip_low: Annotated[float, Field(ge=0, le=1)] = 0.2
    clip_high: NonNegativeFloat = 0.2
    ratio: Literal["token", "sequence"] = "token"
    negative_cap: Annotated[float, Field(gt=1)] | None = None
    kl: NonNegativeFloat = 0.0
    kl_estimator: Literal["k2", "k3"] = "k3"
    entropy_bonus: NonNegativeFloat = 0.0
    correction_cap: Annotated[float, Field(ge=1)] | None = None
    shaping: Annotated[
        PositiveFloat | None, BeforeValidator(lambda value: None if value is False else value)
    ] = 0.1
    refined_weight: PositiveFloat = 1.0

    @property
    def needs_reference(self) -> bool:
        return self.kl > 0

    @property
    def needs_entropy(self) -> bool:
        return self.entropy_bonus > 0

    @property
    def corrects_sampler(self) -> bool:
        return self.correction_cap is not None

    def ignores(self, example: Example) -> bool:
        return example.advantage == 0 and not self.needs_reference and not self.needs_entropy

    def needs_old_log_probs(self, example: Example) -> bool:
        return example.advantage != 0 and (example.origin == "sampled" or self.shaping is None)

    def token_losses(self, example: Example, scores: TokenScores) -> Tensor:
        if example.origin == "refined" and self.shaping is not None:
            losses = -example.advantage * (scores.log_probs - math.log(self.shaping)).sigmoid()
        else:
            losses = self._clipped(example, scores.log_probs)
        if example.origin == "refined":
            losses = self.refined_weight * losses
        if example.reference_log_probs is not None:
            losses = losses + self.kl * self._divergence(scores.log_probs - example.reference_log_probs)
        if scores.entropy is not None:
            losses = losses - self.entropy_bonus * scores.entropy
        return losses

    def _clipped(self, example: Example, log_probs: Tensor) -> Tensor:
        old = log_probs.detach() if example.old_log_probs is None else example.old_log_probs
        log_ratio = log_probs - old
        if self.ratio == "sequence":
            log_ratio = log_ratio.mean().expand_as(log_probs)
        ratio = _bounded(log_ratio).exp()
        # The minimum of the two products is a clip on the one side that the advantage pushes towards.
        if example.advantage >= 0:
            ratio = ratio.clamp(max=1 + self.clip_high)
        else:
            ratio = ratio.clamp(min=1 - self.clip_low, max=self.negative_cap)
        if self.correction_cap is not None and example.sampler_log_probs is not None:
            ratio = ratio * _bounded(old - example.sampler_log_probs).exp().clamp(max=self.correction_cap)
        return -example.advantage * ratio

    def _divergence(self, difference: Tensor) -> Tensor:
        if self.kl_estimator == "k2":
            return difference.square() / 2
        difference = _bounded(difference)
        return (-difference).expm1() + difference


def _bounded(log_ratio: Tensor) -> Tensor:
    """An overflow in the exponential would make the gradient NaN even where the loss is clipped."""
    return log_ratio.clamp(-_LARGEST_LOG_RATIO, _LARGEST_LOG_RATIO)
