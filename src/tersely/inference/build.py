"""Building the sampler that suits a model, on one rank or divided among several."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.core.errors import InputError
from tersely.hardware.device import Hardware
from tersely.hardware.memory import keep_freed_memory
from tersely.hardware.ranks import Ranks, RankState, in_order
from tersely.inference.builtin.cpu.runner import PlainRunner
from tersely.inference.builtin.runner import ModelRunner
from tersely.inference.builtin.sampler import BuiltinSampler
from tersely.inference.sampler import Completion, OnDone, Request, Sampler
from tersely.inference.settings import SamplerSettings, Sampling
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
    """Return a sampler that holds the model's present weights.

    A family on the fast path gets the built-in sampler, and any other is sampled through transformers.

    Args:
        model: The model, which may have LoRA adapters.
        chat: Its chat format, which gives the vocabulary size and the stop tokens.
        settings: The sizes of the batch and of the KV cache.
        hardware: The device and the precision.
        sharded: Whether FSDP has sharded the model, so that the sampler needs a whole copy of its own.
        cuda_path: Whether to take the CUDA path. Set it only if the start-up check has passed.

    Raises:
        InputError: The weights do not fit on the device.
    """
    keep_freed_memory(hardware.device)
    sampler: Sampler
    try:
        if has_fast_path(model.config):
            runner: ModelRunner
            if cuda_path:
                from tersely.inference.builtin.cuda.runner import CudaRunner  # it needs Triton

                runner = CudaRunner(model, chat, settings.rows, hardware)
            else:
                runner = PlainRunner(model, chat, settings, hardware)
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


class MultiRankSampler:
    """The sampler as rank 0 sees it, which divides the requests among a sampler on every rank.

    The ranks must already hold a learner. A response depends on its seed, and not on the rank that samples
    it.
    """

    def __init__(self, ranks: Ranks, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
        self._ranks = ranks
        ranks.all(_open_sampler, chat, settings, cuda_path)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        shares = [range(rank, len(requests), self._ranks.count) for rank in range(self._ranks.count)]
        found = self._ranks.each(_generate, [([requests[i] for i in share], sampling) for share in shares])
        completions = in_order(shares, found)
        for request, sequences in zip(requests, completions, strict=True):
            for sequence in sequences:
                sequence.request = request  # it came back from its rank as a copy
            on_done(sequences)
        return completions

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Have each rank gather the weights from the learner's shards."""
        self._ranks.all(_refresh_sampler)


# The functions below run on every rank.


def _open_sampler(state: RankState, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
    model, hardware = state.learner.model, state.hardware
    state.sampler = build_sampler(model, chat, settings, hardware, sharded=True, cuda_path=cuda_path)


def _refresh_sampler(state: RankState) -> None:
    state.sampler.load_weights(state.learner.weights())


def _generate(state: RankState, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
    completions: list[list[Completion]] = state.sampler.generate(requests, sampling)
    return completions
