"""The settings of the learner. They import no torch."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tersely.core.options import Options

Beta = Annotated[float, Field(ge=0, lt=1)]


class LearnerSettings(Options):
    """These settings describe the optimiser, which is AdamW, and what it trains.

    Attributes:
        micro_batch_tokens: The tokens in one forward and backward pass. It changes memory and speed, and
            never the gradient. The memory plan chooses it unless you set it.
        gradient_checkpointing: Compute activations again to save memory. The memory plan chooses it unless
            you set it, and a response longer than a micro-batch is always checkpointed.
        max_grad_norm: The norm that the gradient is clipped to.
        betas: AdamW's betas.
        weight_decay: AdamW's weight decay.
        lora_rank: The rank of LoRA adapters on every linear layer but the head. With 0, all weights are
            trained. Unless you set it, it is 0 where all weights fit in memory, and 16 where only LoRA does.
        lora_alpha: LoRA's alpha. An adapter is scaled by alpha / rank.
    """

    micro_batch_tokens: PositiveInt | None = None
    gradient_checkpointing: bool | None = None
    max_grad_norm: PositiveFloat = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    lora_rank: NonNegativeInt | None = None
    lora_alpha: PositiveInt = 32


def logit_rows(micro_batch_tokens: int) -> int:
    """Choose how many tokens' logits the CUDA path holds at once. Fewer would slow the head's gradient."""
    return min(max(micro_batch_tokens // 4, 256), 4096)
