"""A model's weights as a plain model has them, whether or not it carries LoRA adapters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

_ADAPTER = "default"


class PlainWeights(Mapping[str, Tensor]):
    """A live view under the original names. Adapters are merged in fp32, one tensor at a time."""

    def __init__(self, model: nn.Module) -> None:
        self._tensors: dict[str, Tensor] = {
            name.replace(".base_layer.", "."): tensor
            for name, tensor in model.state_dict().items()
            if ".lora_" not in name
        }
        self._adapted: dict[str, Any] = {
            f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)
        }

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        if layer := self._adapted.get(name):
            merged: Tensor = self._tensors[name].float() + layer.get_delta_weight(_ADAPTER)
            return merged
        return self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def add_adapters(model: PreTrainedModel, rank: int, alpha: int, seed: int) -> None:
    """Freeze the model and give each linear layer but the head a LoRA adapter."""
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules="all-linear", lora_dropout=0.0)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        inject_adapter_in_model(config, model, _ADAPTER)
    model.eval()


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    layers = [layer for layer in model.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def narrow_frozen_weights(model: PreTrainedModel, dtype: torch.dtype) -> None:
    """Store frozen matrices as autocast would round them anyway: half the memory, the same results."""
    head = model.get_output_embeddings()
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer is not head and not layer.weight.requires_grad:
            layer.weight.data = layer.weight.data.to(dtype)
