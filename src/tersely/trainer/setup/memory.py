"""A run's workload, and its memory plan on this machine or on GPUs of a given size."""

import logging

from tersely.config.schema import RunConfig, SftConfig, TrainConfig
from tersely.errors import InputError
from tersely.hardware.device import Hardware, rank_counts
from tersely.hardware.memory import available_gb
from tersely.models.shape import ModelShape
from tersely.startup.memory_plan import (
    Device,
    Memory,
    MemoryPlan,
    Workload,
    cannot_fit,
    plan_memory,
    remedies,
)
from tersely.startup.paths import wants_cuda_path

log = logging.getLogger(__name__)

_USUAL_PROMPT_TOKENS = 1024  # for an estimate, which reads no data


def workload(
    config: TrainConfig | SftConfig, longest: int | None = None, evaluated: int | None = None
) -> Workload:
    """Describe a run's work. The longest trained and evaluated sequences default to the config's limits."""
    if evaluated is None:
        evaluated = config.eval.max_tokens if config.eval_data else 0
    model, sampler = ModelShape.load(config.model), None if config.sampler.servers else config.sampler
    if isinstance(config, SftConfig):
        sampler = sampler if evaluated else None
        return Workload(
            model, config.learner, sampler, config.batch_size, longest or config.max_length, evaluated
        )
    local = {
        asked.model
        for part in (*config.parts, config.verifier)
        for asked in part.chat_models()
        if not asked.url
    }
    return Workload(
        model,
        config.learner,
        sampler,
        responses=2 * config.prompts * config.group_size,  # with refinements
        longest=longest or (config.max_prompt_tokens or _USUAL_PROMPT_TOKENS) + config.max_tokens,
        longest_evaluated=evaluated,
        reference=config.loss.needs_reference,
        teacher=config.teacher is not None,
        overlap=config.overlap,
        others=tuple(ModelShape.load(name) for name in local if name),
    )


def check_memory(config: TrainConfig | SftConfig, work: Workload) -> None:
    """Refuse a run that cannot fit even if the start-up check passes, before any weights load."""
    device = expected_device(config, work, rank_counts()[0], None)
    if cannot_fit(work, device, memory := plan_memory(work, device)):
        raise InputError(_too_large(config, work, device, memory))


def plan_on_this_machine(config: RunConfig, work: Workload) -> Memory:
    return plan_memory(work, expected_device(config, work, rank_counts()[0], None))


def plan_run(config: RunConfig, work: Workload, device: Device, earlier: MemoryPlan | None) -> MemoryPlan:
    memory = plan_memory(work, device, earlier)
    if cannot_fit(work, device, memory):
        raise InputError(_too_large(config, work, device, memory))
    assert memory.plan
    if memory.fits:
        log.info(f"{_need(memory)} It uses {memory.plan}." if device.kind == "cuda" else _need(memory))
    else:
        log.warning(_too_large(config, work, device, memory))
    return memory.plan


def _need(memory: Memory) -> str:
    return f"The run needs about {memory.total:.1f} GB a rank, and there are {memory.available:.1f}."


def _too_large(config: RunConfig, work: Workload, device: Device, memory: Memory) -> str:
    found = list(remedies(work, device, config.max_tokens if isinstance(config, TrainConfig) else None))
    advice = (
        f"It would fit with {'; or with '.join(found)}."
        if found
        else "Use a smaller model or a larger device."
    )
    return f"{_need(memory)} {advice}"


def expected_device(config: RunConfig, work: Workload, ranks: int, gpu_gb: float | None) -> Device:
    if gpu_gb:
        fast = work.model.fast and config.hardware.engine != "plain"
        return Device("cuda", gpu_gb, 4 if config.hardware.precision == "fp32" else 2, ranks, fast, fast)
    hardware = Hardware.detect(config.hardware)
    fast = work.model.fast and wants_cuda_path(hardware)
    return Device(
        hardware.device.type, available_gb(hardware.device), hardware.dtype.itemsize, ranks, fast, fast
    )
