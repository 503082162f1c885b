"""`tersely estimate`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tersely.api.arguments import as_settings, detect_profile
from tersely.config.catalogue import DEFAULT_RECIPE
from tersely.config.resolve import resolve_train
from tersely.config.schema import Pipeline
from tersely.errors import InputError
from tersely.progress import show_messages, without_messages
from tersely.startup.memory_plan import Memory, plan_memory


def estimate(
    model: str | Path | None = None,
    *,
    recipe: str | Path = DEFAULT_RECIPE,
    profile: str | None = None,
    ranks: int = 1,
    gpu_gb: float | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Memory:
    """Say whether a run fits in memory, without loading the model's weights.

    A run measures its model's lengths. Here, unless `max_tokens` is set, a response has up to 4,096 tokens.
    The arguments that are not listed here are those of `train`.

    Args:
        ranks: The number of GPUs that learn.
        gpu_gb: The memory of each GPU, in GB. If you leave it out, this machine is measured.

    Example:
        >>> memory = tersely.estimate("MODEL", gpu_gb=24, settings={"learner.lora_rank": 16})
        >>> print(memory.fits, memory.total)
    """
    from tersely.trainer.setup.memory import choose_trained_weights, expected_device, workload

    show_messages()
    if ranks < 1 or (gpu_gb is not None and not gpu_gb > 0):
        raise InputError("The ranks and the GPU's memory must be above 0. Correct --ranks or --gpu-gb.")
    flags = as_settings(settings, model=model, data="", profile=profile)
    on_gpus = "gpu" if ranks == 1 else "node" if ranks <= 8 else "cluster"
    config = resolve_train(recipe, flags, detect_profile=(lambda _: on_gpus) if gpu_gb else detect_profile)
    stages = config.stages.values() if isinstance(config, Pipeline) else [config]
    plans = []
    for stage in stages:
        device = expected_device(stage, work := workload(stage), ranks, gpu_gb)
        with without_messages():  # the result says it
            plans.append(plan_memory(choose_trained_weights(stage, work, device)[1], device))
    return max(plans, key=lambda memory: (not memory.fits, memory.total))
