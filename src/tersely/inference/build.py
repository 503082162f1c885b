"""Building the sampler for a local model."""

import torch
from transformers import PreTrainedModel

from tersely.errors import InputError
from tersely.hardware.device import Hardware
from tersely.hardware.memory import keep_freed_memory
from tersely.inference.builtin.cpu.decoder import Decoder
from tersely.inference.builtin.cpu.runner import PlainRunner
from tersely.inference.builtin.runner import ModelRunner
from tersely.inference.builtin.sampler import BuiltinSampler
from tersely.inference.sampler import Sampler
from tersely.inference.settings import SamplerSettings
from tersely.inference.transformers_sampler import TransformersSampler
from tersely.models.chat_format import ChatFormat
from tersely.models.families import has_fast_path
from tersely.models.loading import load_model
from tersely.models.lora import PlainWeights


def build_sampler(
    model: PreTrainedModel,
    chat: ChatFormat,
    settings: SamplerSettings,
    hardware: Hardware,
    *,
    sharded: bool = False,
    cuda_path: bool = False,
) -> Sampler:
    """Build a sampler that holds the model's present weights. `cuda_path` is for one whose check passed."""
    keep_freed_memory(hardware.device)
    sampler: Sampler
    try:
        if has_fast_path(model.config):
            runner = _runner(model, chat, settings, hardware, cuda_path)
            sampler = BuiltinSampler(runner, chat.stop_ids, settings, hardware.device)
        else:
            own = load_model(str(model.name_or_path), torch.float32) if sharded else model
            sampler = TransformersSampler(own.to(hardware.device), chat, settings, hardware, own_copy=sharded)
            sampler.load_weights(PlainWeights(model))
    except torch.OutOfMemoryError:
        raise InputError(
            f"The weights of '{model.name_or_path}' do not fit in the free memory of {hardware.device}. Free "
            "the device, or serve the model on others with `tersely serve`."
        ) from None
    return sampler


def _runner(
    model: PreTrainedModel, chat: ChatFormat, settings: SamplerSettings, hardware: Hardware, cuda_path: bool
) -> ModelRunner:
    if not cuda_path:
        return PlainRunner(Decoder(model, chat.vocab_size, hardware), chat.stop_ids, settings, hardware)
    from tersely.inference.builtin.cuda.runner import CudaRunner  # a CPU's torch brings no Triton

    return CudaRunner(model, chat.vocab_size, chat.stop_ids, settings.rows, hardware)
