"""What a run will need of a device's memory, worked out from the model's config alone."""

from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import PreTrainedModel

from tersely.engines.hardware import Hardware, rank_counts
from tersely.engines.settings import LearnerSettings, SamplerSettings

_GB = 1e9
_LOGITS_GB, _RUNTIME_GB = 0.8, 0.6


@dataclass(frozen=True)
class Memory:
    """Gigabytes on each rank. The cache and the activations never exist at once."""

    weights: float
    optimiser: float
    reference: float
    sampler: float
    cache: float
    activations: float
    total: float
    available: float
    fits: bool


def estimate_memory(
    model: PreTrainedModel,
    learner: LearnerSettings,
    sampler: SamplerSettings | None,
    *,
    longest: int,
    responses: int,
    reference: bool,
    product_bytes: int,
    ranks: int,
    available: float,
) -> Memory:
    """For `responses` sequences at a time, of up to `longest` tokens. With servers, `sampler` is None."""
    config: Any = model.config.get_text_config()
    rows_out, width = model.get_input_embeddings().weight.shape  # type: ignore[misc]
    count, head = model.num_parameters(), rows_out * width
    layers = getattr(config, "num_hidden_layers", 1)
    heads = getattr(config, "num_attention_heads", 1)
    kv_width = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or width // heads
    )
    inner = size if isinstance(size := getattr(config, "intermediate_size", None), int) else 4 * width

    sides = sum(
        m.in_features + m.out_features for m in model.base_model.modules() if isinstance(m, torch.nn.Linear)
    )
    trained = learner.lora_rank * sides or count
    frozen = 4 * count / ranks if ranks > 1 else product_bytes * (count - head) + 4 * head
    tokens = max(longest, min((learner.micro_batch_tokens or 1024), responses * longest))
    layer = tokens * (16 * width + product_bytes * (8 * width + 4 * kv_width + 3 * inner))
    checkpointed = learner.gradient_checkpointing or longest > (learner.micro_batch_tokens or 1024)
    gathered = 8 * (head + 2 * (count - head) / layers) if ranks > 1 else 4 * head
    rows = min(sampler.rows, responses / ranks) if sampler else 0
    parts = {
        "weights": frozen + 4 * trained / ranks if learner.lora_rank else 4 * count / ranks,
        "optimiser": 12 * trained / ranks,
        "reference": frozen if reference and not learner.lora_rank else 0,
        "sampler": product_bytes * count + 4 * head if sampler else 0,
        "cache": min((sampler.cache_gb or 4) * _GB, rows * longest * 8 * layers * kv_width) if sampler else 0,
        "activations": (4 * tokens * width * layers + 2 * layer if checkpointed else layers * layer)
        + gathered,
    }
    gigabytes = {name: size / _GB for name, size in parts.items()}
    gigabytes["activations"] += _LOGITS_GB
    total = _RUNTIME_GB + sum(gigabytes.values()) - min(gigabytes["cache"], gigabytes["activations"])
    return Memory(**gigabytes, total=total, available=available, fits=total <= available)


def available_gb(hardware: Hardware) -> float:
    """For one rank."""
    if hardware.device.type == "cuda":
        return (
            float(torch.cuda.mem_get_info(hardware.device)[0] + torch.cuda.memory_reserved(hardware.device))
            / _GB
        )
    return psutil.virtual_memory().total / _GB / rank_counts()[1]
