"""The settings of the device, and the units of its memory. They import no torch."""

from typing import Annotated, Literal

from pydantic import Field, PositiveFloat

from tersely.core.options import Options

Engine = Literal["auto", "cuda", "plain"]

GB = 1e9
# Main memory is shared with other programs, and larger batches gain a CPU little.
CPU_CACHE_GB, CPU_MICRO_BATCH_TOKENS = 1.8, 1024
# Each branch of a prefix tree reads its own copy of the keys before it. A micro-batch may hold this many
# keys, copies included, for each token of its budget.
KEY_COPIES = 8


class HardwareSettings(Options):
    """These settings say where and in what precision a model runs.

    Attributes:
        device: `cpu`, `cuda` or `cuda:N`. `auto` takes a GPU if there is one.
        precision: The precision of matmuls. `auto` is bf16 where the hardware has a bf16 unit. Trainable
            weights are fp32 regardless.
        engine: `auto` takes the CUDA path on a GPU whose start-up check passes, and `plain` never does. On a
            CPU, `cuda` runs under Triton's interpreter.
        rank_timeout: Under torchrun, a rank that gives no sign of life for this many seconds ends the job.
    """

    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    engine: Engine = "auto"
    rank_timeout: PositiveFloat = 120.0
