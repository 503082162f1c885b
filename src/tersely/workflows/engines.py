"""Opening the learner and the sampler that a config asks for."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from tersely.config.schema import EvalConfig, RunConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.cluster.ranks import Ranks, Station
from tersely.engines.cluster.spread import SpreadLearner, SpreadSampler
from tersely.engines.hardware import Hardware
from tersely.engines.learner import Learner, Trainable
from tersely.engines.models import frozen_dtype, load_config, load_model
from tersely.engines.paths import Part, Paths, choose_paths, open_saved_model
from tersely.engines.policy import Policy
from tersely.engines.sampler import Sampler
from tersely.engines.samplers import build_sampler
from tersely.engines.vllm.sampler import VllmSampler
from tersely.engines.vllm.transports import (
    FolderTransport,
    LoraTransport,
    NcclTransport,
    SavedModel,
    Transport,
)
from tersely.models.device_memory import available_gb
from tersely.models.memory_plan import Device, MemoryPlan, Workload
from tersely.workflows.estimate import plan_run


def load_policy(config: EvalConfig, chat: ChatFormat) -> Policy:
    """Open the config's model, to answer problems and not to be trained."""
    if config.sampler.servers:
        return Policy(chat, VllmSampler(config.sampler, chat, SavedModel(config.model)), config.extract)
    sampler = open_saved_model(config.model, chat, config.sampler, Hardware.detect(config.hardware))
    return Policy(chat, sampler, config.extract)


@dataclass(frozen=True)
class Engines:
    """Opens a run's learner and sampler from `model`, on their paths and within the memory plan."""

    config: RunConfig
    model: str
    chat: ChatFormat
    ranks: Ranks | None
    hardware: Hardware
    paths: Paths
    plan: MemoryPlan

    @classmethod
    def prepare(
        cls,
        config: RunConfig,
        model: str,
        chat: ChatFormat,
        ranks: Ranks | None,
        work: Workload,
        earlier: dict[str, Any] | None,
    ) -> "Engines":
        """Run the start-up check, and plan the memory. `earlier` is the record of the run to resume."""
        hardware = ranks.station.hardware if ranks else Hardware.detect(config.hardware)
        parts: list[Part] = ["sampler", "learner"] if work.sampler else ["learner"]
        asked = model, chat, parts, config.learner.lora_rank
        if ranks:
            ranks.unload()
        surveys = ranks.all(_survey, *asked) if ranks else [_survey(Station(hardware), *asked)]
        paths = Paths.agreed([paths for paths, _ in surveys])
        paths.announce()
        kind, free = hardware.device.type, min(free for _, free in surveys)
        on_cuda_path = "sampler" in paths.cuda, "learner" in paths.cuda
        device = Device(kind, free, hardware.dtype.itemsize, len(surveys), *on_cuda_path)
        before = (earlier or {}).get("engine", {})
        stored = MemoryPlan(**before["memory_plan"]) if before.get("device") == kind else None
        return cls(config, model, chat, ranks, hardware, paths, plan_run(config, work, device, stored))

    @property
    def record(self) -> dict[str, Any]:
        """The `engine` table of run.json."""
        path = {part: "cuda" if part in self.paths.cuda else "plain" for part in ("sampler", "learner")}
        return {
            "device": self.hardware.device.type,
            "precision": self.hardware.precision,
            **path | ({"sampler": "vllm"} if self.config.sampler.servers else {}),
            "reasons": self.paths.reasons,
            "memory_plan": asdict(self.plan),
        }

    def open_learner(self, **options: Any) -> Trainable:
        plan, config = self.plan, self.config
        settings = config.learner.model_copy(
            update={
                "micro_batch_tokens": plan.micro_batch_tokens,
                "gradient_checkpointing": plan.gradient_checkpointing,
            }
        )
        options |= {"seed": config.seed, "cuda_path": "learner" in self.paths.cuda}
        if self.ranks:
            return SpreadLearner(self.ranks, self.model, self.chat, settings, **options)
        frozen = frozen_dtype(load_config(self.model), self.hardware.dtype)
        weights = load_model(self.model, frozen if settings.lora_rank else torch.float32)
        return Learner(weights, self.chat, settings, self.hardware, **options)

    def open_sampler(self, learner: Trainable, scratch: Path, temperature: float) -> Sampler:
        """Open a sampler that holds the learner's present weights."""
        config, chat = self.config, self.chat
        if config.sampler.servers:
            return VllmSampler(config.sampler, chat, self._transport(learner, scratch), learner, temperature)
        settings = config.sampler.model_copy(update={"cache_gb": self.plan.cache_gb})
        cuda_path = "sampler" in self.paths.cuda
        if self.ranks:
            return SpreadSampler(self.ranks, chat, settings, cuda_path)
        return build_sampler(learner.model, chat, settings, self.hardware, cuda_path=cuda_path)

    def _transport(self, learner: Trainable, scratch: Path) -> Transport:
        sync = self.config.sampler.sync
        if sync == "nccl":
            return NcclTransport(learner)
        if sync != "folder" and self.config.learner.lora_rank:
            return LoraTransport(learner, scratch, self.model, self.config.learner)
        return FolderTransport(learner, scratch)


def _survey(
    station: Station, model: str, chat: ChatFormat, parts: list[Part], lora_rank: int
) -> tuple[Paths, float]:
    """Run one rank's start-up check, and then measure its free memory."""
    paths = choose_paths(model, chat, station.hardware, parts, lora_rank)
    return paths, available_gb(station.hardware.device)
