"""The model families on the fast path, and how each differs from Llama.

The fast path is our own code for a model's layers, which the built-in sampler and the learner's prefix trees
need. Any other model runs through transformers.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

# The other kinds of rotary embedding change with the longest sequence in the batch.
_STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}


@dataclass(frozen=True)
class Family:
    """How a family's layers differ from Llama's. Biases and a tied head need no entry: the weights show them.

    Attributes:
        name: The name by which messages call it.
        head_norms: Whether each query head and key head is normed before its rotation.
        rotates: Tells from the config and a layer's index whether that layer has the rotary embedding.
    """

    name: str
    head_norms: bool = False
    rotates: Callable[[Any, int], bool] = lambda _config, _layer: True


FAMILIES = {
    "llama": Family("Llama"),
    "qwen2": Family("Qwen2"),
    "qwen3": Family("Qwen3", head_norms=True),
    # Despite its name, `no_rope_layers` holds 1 for a layer that has the rotary embedding.
    "smollm3": Family("SmolLM3", rotates=lambda config, layer: bool(config.no_rope_layers[layer])),
}


@dataclass(frozen=True)
class LayerKind:
    """What one layer does with its queries and keys."""

    head_norms: bool
    rotates: bool


def layer_kinds(config: PreTrainedConfig) -> list[LayerKind]:
    """Describe each layer of a model on the fast path. Every sampler and learner goes by this."""
    family = FAMILIES[config.model_type]
    return [LayerKind(family.head_norms, family.rotates(config, i)) for i in range(config.num_hidden_layers)]


def rotation_at(rotary: nn.Module, stream: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return the cosines and the signed sines of the rotary embedding at these positions.

    A rotated head is `head * cos + swapped * signed_sin`, where `swapped` is the head with its halves
    swapped.
    """
    cos, sin = (part[0, :, None] for part in rotary(stream, positions[None]))
    low, high = sin.chunk(2, dim=-1)
    return cos.clone(), torch.cat([-low, high], dim=-1)


def has_fast_path(config: PreTrainedConfig) -> bool:
    """Tell whether our own layers can run this model, which takes a known family with the usual options."""
    return (
        config.model_type in FAMILIES
        and config.hidden_act == "silu"
        and (config.rope_parameters or {}).get("rope_type", "default") in _STATIC_ROPE_TYPES
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        and getattr(config, "quantization_config", None) is None
    )
