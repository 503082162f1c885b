"""Opening the learner and the sampler that a config asks for."""

from pathlib import Path
from typing import Any

import torch

from tersely.config.schema import EvalConfig, RunConfig
from tersely.engines.chat_format import ChatFormat
from tersely.engines.cluster.ranks import Ranks
from tersely.engines.cluster.spread import SpreadLearner, SpreadSampler
from tersely.engines.hardware import Hardware
from tersely.engines.learner import Learner, Trainable
from tersely.engines.models import load_model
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


def load_policy(config: EvalConfig, chat: ChatFormat) -> Policy:
    """The model with the arithmetic that it has in training: fp32 weights, rounded only for the products."""
    if config.sampler.servers:
        return Policy(chat, VllmSampler(config.sampler, chat, SavedModel(config.model)), config.extract)
    hardware = Hardware.detect(config.hardware)
    sampler = build_sampler(load_model(config.model, torch.float32), chat, config.sampler, hardware)
    return Policy(chat, sampler, config.extract)


def open_learner(
    config: RunConfig, model: str, chat: ChatFormat, ranks: Ranks | None, **options: Any
) -> Trainable:
    if ranks:
        return SpreadLearner(ranks, model, chat, config.learner, seed=config.seed, **options)
    weights, hardware = load_model(model, torch.float32), Hardware.detect(config.hardware)
    return Learner(weights, chat, config.learner, hardware, seed=config.seed, **options)


def open_sampler(
    config: RunConfig,
    model: str,
    chat: ChatFormat,
    learner: Trainable,
    ranks: Ranks | None,
    scratch: Path,
    temperature: float,
) -> Sampler:
    """It holds the learner's present weights. `model` is what the learner was loaded from."""
    settings = config.sampler
    if not settings.servers:
        return (
            SpreadSampler(ranks, chat, settings)
            if ranks
            else build_sampler(learner.model, chat, settings, learner.hardware)
        )
    transport: Transport
    if settings.sync == "nccl":
        transport = NcclTransport(learner)
    elif settings.sync != "folder" and config.learner.lora_rank:
        transport = LoraTransport(learner, scratch, model, config.learner)
    else:
        transport = FolderTransport(learner, scratch)
    return VllmSampler(settings, chat, transport, learner, temperature)
