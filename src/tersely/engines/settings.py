"""The engines' options. They import no torch, so a config is checked before anything heavy loads."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from tersely.chat import checked_url
from tersely.options import Options

Beta = Annotated[float, Field(ge=0, lt=1)]
Engine = Literal["auto", "cuda", "plain"]


class Sampling(Options):
    """How a token is drawn. A model's own generation config is never consulted."""

    temperature: NonNegativeFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def truncates(self) -> bool:
        return self.top_p < 1 or self.top_k > 0 or self.min_p > 0


class HardwareSettings(Options):
    """Where matmuls run, and in what precision. Trainable weights are fp32 regardless.

    The `engine` is `cuda` on a GPU whose start-up check passes, and otherwise `plain`. On a CPU, `cuda` runs
    under Triton's interpreter.

    Under torchrun, a rank that gives no sign of life for `rank_timeout` seconds ends the job.
    """

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    engine: Engine = "auto"
    rank_timeout: PositiveFloat = 120.0


class SamplerSettings(Options):
    """`rows` responses are decoded at once, as far as their KV cache fits in `cache_gb`.

    Left unset, `cache_gb` follows the free memory. `compiled_attention` builds a kernel for the CPU, where
    there is a C compiler.

    With `servers`, vLLM samples instead, `rows` at once on each. It gets new weights by `sync`: `auto` is
    `lora` for a LoRA run and otherwise `folder`. Both go through `sync_folder`, by default in the run folder,
    which the servers must see under the same path. A server that is down is waited for `wait` seconds.
    """

    rows: PositiveInt = 128
    cache_gb: PositiveFloat | None = None
    compiled_attention: bool = True
    servers: tuple[str, ...] = ()
    sync: Literal["auto", "lora", "folder", "nccl"] = "auto"
    sync_folder: str | None = None
    wait: PositiveFloat = 600.0
    timeout: PositiveFloat = 7200.0
    probe_tolerance: PositiveFloat = 0.15

    @field_validator("servers", mode="before")
    @classmethod
    def _list_servers(cls, value: Any) -> Any:
        urls = value.strip("[]").split(",") if isinstance(value, str) else value
        if not isinstance(urls, list | tuple):
            return value
        return list(dict.fromkeys(checked_url(str(url).strip()).removesuffix("/v1") for url in urls))


class LearnerSettings(Options):
    """AdamW on all weights, or on LoRA adapters if `lora_rank` is above 0.

    Left unset, `micro_batch_tokens` and `gradient_checkpointing` follow the free memory. A response longer
    than a micro-batch is checkpointed whatever the setting.
    """

    micro_batch_tokens: PositiveInt | None = None
    gradient_checkpointing: bool | None = None
    max_grad_norm: PositiveFloat = 1.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    weight_decay: NonNegativeFloat = 0.0
    lora_rank: NonNegativeInt = 0
    lora_alpha: PositiveInt = 32
