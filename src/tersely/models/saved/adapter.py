"""Writing LoRA adapters in PEFT's format, and recovering them from the weights that they were merged into."""

import json
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tersely.core.errors import InputError
from tersely.models.lora import Adapter, adaptable_layers
from tersely.models.saved.entries import write_entries
from tersely.models.saved.model import SavedModel

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."

_SPARE_RANK = 8  # a randomised SVD is more exact with a few directions to spare


def write_adapter(
    adapters: Mapping[str, Adapter], folder: Path, original: str, *, transposed: bool = False
) -> None:
    """Write adapters of one rank and scale, which are given by the names of their layers."""
    tensors = {
        f"{PREFIX}{layer}.lora_{side}.weight": matrix.detach().cpu().contiguous()
        for layer, adapter in adapters.items()
        for side, matrix in (("A", adapter.down), ("B", adapter.up))
    }
    write_entries(tensors, folder / WEIGHTS, "the adapter")
    first = next(iter(adapters.values()))
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": original,
        "r": len(first.down),
        "lora_alpha": round(first.scale * len(first.down)),
        "fan_in_fan_out": transposed,
        "target_modules": list(adapters),
    }
    (folder / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def export_adapter(
    original: SavedModel, trained: SavedModel, rank: int, dtype: torch.dtype, folder: Path, name: str
) -> None:
    """Write to `folder` the LoRA adapter of this `rank` that turns the original into the trained model.

    It is recovered from the difference of the weights, so it needs no checkpoint. `name` is the original's
    name, which goes into the adapter's config.

    Raises:
        InputError: The models differ in a way that no such adapter explains.
    """
    assert original.outline is not None
    layers = adaptable_layers(original.outline)
    transposed = any(isinstance(layer, Conv1D) for layer in layers.values())
    adapters = {}
    for key in sorted(original.tensors.keys() & trained.tensors.keys()):
        start = original.tensors[key].read().float()
        update = trained.tensors[key].read().float() - start
        rounding = 4 * torch.finfo(torch.float32).eps * start.norm() + 1e-4 * update.norm()
        if (layer := key.removesuffix(".weight")) in layers:
            adapters[layer] = _factorise(update.T if transposed else update, rank)
            update = adapters[layer].merged(-update, transposed)
        if update.norm() > rounding:
            raise InputError(
                f"No adapter of rank {rank} gives this model: '{key}' differs from that of '{name}' in other "
                "ways. Export the whole model, without --adapter."
            )
    narrowed = {layer: Adapter(*adapters[layer].matrices(dtype), 1.0) for layer in layers}
    write_adapter(narrowed, folder, name, transposed=transposed)


def _factorise(update: Tensor, rank: int) -> Adapter:
    """Split an update of low rank into two matrices of equal norm, so that both round well."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        left, values, right = torch.svd_lowrank(update, min(rank + _SPARE_RANK, *update.shape))
    down, up = update.new_zeros(rank, update.shape[1]), update.new_zeros(len(update), rank)
    roots = values[:rank].sqrt()
    down[: len(roots)], up[:, : len(roots)] = (right[:, :rank] * roots).T, left[:, :rank] * roots
    return Adapter(down, up, 1.0)
