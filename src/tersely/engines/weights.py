"""A model's weights as a plain model has them, whether or not it carries LoRA adapters."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from tersely.seeds import derive_seed

_ADAPTER = "default"


class PlainWeights(Mapping[str, Tensor]):
    """A live view under the original names. Adapters are merged in fp32, one tensor at a time.

    Of a sharded model, every rank must ask for the same tensors in the same order.
    """

    def __init__(self, model: nn.Module) -> None:
        self._tensors: dict[str, Tensor] = {
            original_name(name): tensor for name, tensor in model.state_dict().items() if ".lora_" not in name
        }
        self._adapted: dict[str, Any] = {
            f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)
        }

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        weight = whole(self._tensors[name])
        if layer := self._adapted.get(name):
            update = whole(layer.lora_B[_ADAPTER].weight) @ whole(layer.lora_A[_ADAPTER].weight)
            weight = weight.float() + (update.T if layer.fan_in_fan_out else update) * layer.scaling[_ADAPTER]
        return weight

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def add_adapters(model: PreTrainedModel, rank: int, alpha: int, seed: int) -> None:
    """Freeze the model and give each linear layer but the head a LoRA adapter."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", lora_dropout=0.0)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        inject_adapter_in_model(config, model, _ADAPTER)
    model.eval()
    for name, weight in model.named_parameters():
        if ".lora_" in name and not weight.is_meta:
            weight.data.copy_(initial_adapter(name, weight.shape, seed))


def initial_adapter(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Peft's own start, but seeded by name, so that it is the same for any number of ranks."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])


def adapter_tensors(model: nn.Module) -> dict[str, Tensor]:
    """As a PEFT adapter file names them."""
    return {
        f"base_model.model.{name.replace(f'.{_ADAPTER}.', '.')}": whole(weight.detach()).cpu()
        for name, weight in model.named_parameters()
        if ".lora_" in name
    }


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Peft's own switch also freezes the adapters, which FSDP would remember."""
    scales = {layer: layer.scaling[_ADAPTER] for layer in model.modules() if isinstance(layer, LoraLayer)}
    for layer in scales:
        layer.scaling[_ADAPTER] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[_ADAPTER] = scale


def original_name(name: str) -> str:
    return name.replace(".base_layer.", ".")


def distinct_names(model: nn.Module) -> list[str]:
    """The names of `PlainWeights`, with a tied tensor under its first name only."""
    every_name = {name for name, _ in model.named_parameters(remove_duplicate=False)}
    tied = every_name - {name for name, _ in model.named_parameters()}
    return [name for name in PlainWeights(model) if name not in tied]


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def own_rows(tensor: Tensor) -> tuple[Tensor, slice]:
    """What this rank holds of a tensor, and which rows of the whole that is."""
    if not isinstance(tensor, DTensor):
        return tensor, slice(0, len(tensor))
    local, mesh = tensor.to_local(), tensor.device_mesh
    start = min(mesh.get_local_rank() * math.ceil(len(tensor) / mesh.size()), len(tensor))
    return local, slice(start, start + len(local))


def narrow_frozen_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Store frozen matrices as autocast would round them anyway: half the memory, the same results."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer is not head and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)
