"""LoRA adapters, and a view of a model's weights that looks the same with or without them."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, cast

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tersely.core.seeds import derive_seed
from tersely.models.loading import text_decoder
from tersely.models.shards import whole

_ADAPTER = "default"
_EXACT = "_tersely_exact"


class Adapter(NamedTuple):
    """A LoRA adapter, which adds `scale * up @ down` to its layer's weight."""

    down: Tensor
    up: Tensor
    scale: float

    def matrices(self, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Give the down and the scaled up matrix, as `adapted_linear` takes them."""
        return self.down.to(dtype), (self.up * self.scale).to(dtype)

    def merged(self, weight: Tensor, transposed: bool, rows: slice = slice(None)) -> Tensor:
        """Add the adapter to those `rows` of its weight, in fp32. GPT-2 stores its weights `transposed`."""
        left, right = (self.down.T, self.up.T) if transposed else (self.up, self.down)
        update = left[rows].float() @ right.float()
        return weight.to(update) + update * self.scale


class PlainWeights(Mapping[str, Tensor]):
    """A live view of a model's weights under their original names. Reading one merges its adapter in.

    If the model is sharded, every rank must ask for the same tensors in the same order.
    """

    def __init__(self, model: nn.Module) -> None:
        state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._tensors = {original_name(name): state[name] for name in state if ".lora_" not in name}
        self._adapted: dict[str, Any] = {
            f"{name}.weight": layer for name, layer in model.named_modules() if isinstance(layer, LoraLayer)
        }

    @torch.no_grad()
    def __getitem__(self, name: str) -> Tensor:
        stored = self._tensors[name]
        weight = whole(getattr(stored, _EXACT, stored).detach())
        adapter = self.adapter(name)
        return adapter.merged(weight, self._adapted[name].fan_in_fan_out) if adapter else weight

    def stored(self, name: str) -> Tensor:
        """Give the model's own tensor: with no adapter merged in, and perhaps only this rank's shard."""
        return self._tensors[name]

    def adapter(self, name: str) -> Adapter | None:
        adapter = adapter_of(self._adapted.get(name))
        return adapter and Adapter(whole(adapter.down), whole(adapter.up), adapter.scale)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def keep_exact(weight: Tensor, exact: Tensor) -> None:
    """Have `PlainWeights` give `exact`, from main memory, for a frozen weight that was rounded."""
    setattr(weight, _EXACT, exact.cpu())


def adapter_of(layer: Any) -> Adapter | None:
    """Give a layer's adapter, if it has one that is switched on."""
    if not isinstance(layer, LoraLayer) or not layer.scaling[_ADAPTER]:
        return None
    down, up = (cast(Tensor, side[_ADAPTER].weight) for side in (layer.lora_A, layer.lora_B))
    return Adapter(down, up, layer.scaling[_ADAPTER])


def adaptable_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the text decoder's linear layers by name. Fused experts and their routers are left out."""
    inside = set(text_decoder(model).modules()) - {model.get_output_embeddings()}
    layers = ((name, layer) for name, layer in model.named_modules() if layer in inside)
    return {name: layer for name, layer in layers if type(layer) in (nn.Linear, Conv1D)}


def add_adapters(model: PreTrainedModel, rank: int, alpha: int, seed: int) -> None:
    """Freeze the model and give each of its adaptable layers a LoRA adapter."""
    # Only whole names will do: given "all-linear" or "up_proj", peft also wraps fused experts.
    targets = list(adaptable_layers(model))
    config = LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets, lora_dropout=0.0)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it right by itself
        inject_adapter_in_model(config, model, _ADAPTER)
    model.eval()
    for name, weight in model.named_parameters():
        if ".lora_" in name and not weight.is_meta:
            weight.data = initial_adapter(name, weight.shape, seed).to(weight.device)  # fp32 on any base


def initial_adapter(name: str, shape: Sequence[int], seed: int) -> Tensor:
    """Initialise an adapter as peft does, but seeded by name, so that any number of ranks agree."""
    if ".lora_B." in name:
        return torch.zeros(shape)
    generator = torch.Generator().manual_seed(derive_seed(seed, name))
    return (2 * torch.rand(shape, generator=generator) - 1) / math.sqrt(shape[1])


def gather_adapters(model: nn.Module) -> dict[str, Adapter]:
    """Copy the adapters to the CPU, by the names of their layers."""
    adapters = {name: adapter for name, layer in model.named_modules() if (adapter := adapter_of(layer))}
    return {
        name: Adapter(whole(down.detach()).cpu(), whole(up.detach()).cpu(), scale)
        for name, (down, up, scale) in adapters.items()
    }


@contextmanager
def without_adapters(model: nn.Module) -> Iterator[None]:
    """Switch the adapters off. Peft's own switch also freezes them, which FSDP would remember."""
    scales = {layer: layer.scaling[_ADAPTER] for layer in model.modules() if isinstance(layer, LoraLayer)}
    for layer in scales:
        layer.scaling[_ADAPTER] = 0.0
    try:
        yield
    finally:
        for layer, scale in scales.items():
            layer.scaling[_ADAPTER] = scale


def original_name(name: str) -> str:
    """Return the name that a parameter had before peft wrapped its layer."""
    return name.replace(".base_layer.", ".")
