"""`tersely estimate`, and the same check at the start of every run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.config.catalogue import DEFAULT_RECIPE
from tersely.config.layers import given
from tersely.config.resolve import resolve_train
from tersely.config.schema import Pipeline, SftConfig, TrainConfig
from tersely.engines.hardware import Hardware, detect_profile, rank_counts
from tersely.engines.memory import Memory, available_gb, estimate_memory
from tersely.engines.models import outline_model
from tersely.errors import InputError
from tersely.workflows.run_record import locate

log = logging.getLogger(__name__)

ADVICE = (
    "Use more ranks, LoRA (learner.lora_rank=16), vLLM servers, a lower learner.micro_batch_tokens or "
    "sampler.cache_gb, or learner.gradient_checkpointing=true."
)


def estimate(
    model: str | Path | None = None,
    *,
    recipe: str | Path = DEFAULT_RECIPE,
    profile: str | None = None,
    ranks: int = 1,
    gpu_gb: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Memory:
    """What each of `ranks` ranks would need, on this machine or on GPUs of `gpu_gb`."""
    if ranks < 1 or (gpu_gb is not None and not gpu_gb > 0):
        raise InputError("The ranks and the GPU's memory must be above 0. Correct --ranks or --gpu-gb.")
    flags = given(model=model and locate(model), data="", profile=profile) | dict(settings or {})
    detect = (
        detect_profile
        if gpu_gb is None
        else lambda _: "gpu" if ranks == 1 else "node" if ranks <= 8 else "cluster"
    )
    config = resolve_train(str(recipe), flags, detect_profile=detect)
    stages = config.stages.values() if isinstance(config, Pipeline) else [config]
    return max((_memory(stage, None, ranks, gpu_gb) for stage in stages), key=lambda memory: memory.total)


def check_memory(config: TrainConfig | SftConfig, longest: int) -> None:
    """Refuses only what cannot fit whatever the batch; the rest of the estimate is too rough for that."""
    memory = _memory(config, longest, rank_counts()[0], None)
    need = f"The run needs about {memory.total:.1f} GB a rank, and there are {memory.available:.1f}."
    if memory.weights + memory.optimiser + memory.reference + memory.sampler > memory.available:
        raise InputError(f"{need} {ADVICE}")
    if memory.fits:
        log.info(need)
    else:
        log.warning(f"{need} {ADVICE}")


def _memory(config: TrainConfig | SftConfig, longest: int | None, ranks: int, gpu_gb: float | None) -> Memory:
    hardware = Hardware.detect(config.hardware)
    shape: dict[str, Any]
    if isinstance(config, SftConfig):
        samples = config.eval_data is not None
        shape = {"longest": longest or config.max_length, "responses": config.batch_size, "reference": False}
    else:
        samples = True
        shape = {
            "longest": longest or config.max_prompt_tokens + config.max_tokens,
            "responses": 2 * config.prompts * config.group_size,
            "reference": config.loss.needs_reference,
        }
    return estimate_memory(
        outline_model(config.model),
        config.learner,
        config.sampler if samples and not config.sampler.servers else None,
        product_bytes=2 if gpu_gb and config.hardware.precision != "fp32" else hardware.dtype.itemsize,
        ranks=ranks,
        available=gpu_gb or available_gb(hardware),
        **shape,
    )
