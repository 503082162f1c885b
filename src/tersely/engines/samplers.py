"""Choosing the built-in sampler for a model."""

import torch
from transformers import PreTrainedModel

from tersely.engines.chat_format import ChatFormat
from tersely.engines.decoder import Decoder
from tersely.engines.generic_sampler import GenericSampler
from tersely.engines.hardware import Hardware, keep_freed_memory
from tersely.engines.models import has_fast_path, load_model
from tersely.engines.paged_sampler import PagedSampler
from tersely.engines.sampler import Sampler
from tersely.engines.settings import SamplerSettings
from tersely.engines.weights import PlainWeights


def build_sampler(
    model: PreTrainedModel,
    chat: ChatFormat,
    settings: SamplerSettings,
    hardware: Hardware,
    *,
    sharded: bool = False,
) -> Sampler:
    """The fastest sampler that can run this model, holding its present weights."""
    keep_freed_memory(hardware)
    sampler: Sampler
    if has_fast_path(model.config):
        sampler = PagedSampler(Decoder(model, chat.vocab_size, hardware), chat.stop_ids, settings, hardware)
    else:
        own = load_model(str(model.name_or_path), torch.float32) if sharded else model
        sampler = GenericSampler(own.to(hardware.device), chat, settings, hardware, own_copy=sharded)
    sampler.load_weights(PlainWeights(model))
    return sampler
