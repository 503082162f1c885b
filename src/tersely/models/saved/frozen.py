"""Loading a model that is not trained, or only through adapters, without a second copy of its weights."""

from pathlib import Path

import torch
from transformers import PreTrainedModel
from transformers.utils.hub import cached_file

from tersely.models.loading import load_config, load_model, stored_in_bf16
from tersely.models.saved.entries import Entry
from tersely.models.saved.folders import CONFIG, INDEX, WEIGHTS
from tersely.models.saved.model import SavedModel


def load_frozen(name: str) -> PreTrainedModel:
    """Load a model with the values that it has in fp32, but leave bf16 weights mapped from their files."""
    if not stored_in_bf16(load_config(name)):
        return load_model(name, torch.float32).requires_grad_(False)
    model = load_model(name, torch.bfloat16).requires_grad_(False)
    folder = Path(cached_file(name, CONFIG) or name).parent
    if not any((folder / file).exists() for file in (WEIGHTS, INDEX)):
        return load_model(name, torch.float32).requires_grad_(False)
    # Transformers has rounded whatever the files keep in fp32 on purpose, and the constants that it computes.
    saved = SavedModel(folder)
    assert saved.outline is not None
    constants = dict(saved.outline.named_buffers())
    for key, tensor in (*model.named_parameters(), *model.named_buffers()):
        entry = saved.tensors.get(key)
        if isinstance(entry, Entry) and entry.floating and entry.dtype != "BF16":
            tensor.data = entry.read().float()
        elif key in constants and tensor.is_floating_point():
            tensor.data = tensor.float() if entry else constants[key]
    return model
