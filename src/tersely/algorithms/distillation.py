"""CRISP's loss, which teaches a model to be as concise unasked as it is when asked."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import NonNegativeInt, StringConstraints

from tersely.algorithms.losses import Loss
from tersely.types import Example, TokenScores

if TYPE_CHECKING:
    from torch import Tensor


class Distill(Loss):
    """CRISP's loss (arXiv 2603.05433) is the reverse KL divergence from a teacher, at each sampled token.

    The teacher is a frozen copy of the model, whose prompt also says to be concise. The divergence is exact,
    over the whole vocabulary, so vLLM and `overlap` switch on no importance sampling. The loss reads no
    reward, so training needs no gold.

    Attributes:
        instruction: What the teacher's prompt adds to the last user message.
        refresh_every: The number of steps after which the teacher becomes a copy of the present model. Each
            refresh shortens further. With 0 it stays the original.
    """

    kind: ClassVar[str] = "distill"
    instruction: Annotated[str, StringConstraints(pattern=r"\S")] = (
        "Be concise and correct. Give only the steps that the answer needs, and do not restate the question."
    )
    refresh_every: NonNegativeInt = 50

    def refreshes_after(self, step: int) -> bool:
        return self.refresh_every > 0 and step % self.refresh_every == 0

    def needs_old_log_probs(self, example: Example) -> bool:
        return self.correction_cap is not None

    def token_losses(self, example: Example, scores: TokenScores) -> Tensor:
        assert scores.teacher_kl is not None
        return scores.teacher_kl
