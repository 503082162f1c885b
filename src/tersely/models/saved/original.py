"""Opening the model that a run starts from, either as files on disk or as frozen weights in memory."""

import json
import logging
from pathlib import Path

import torch
from filelock import FileLock
from transformers import GenerationConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.models.loading import (
    DEQUANTISERS,
    load_config,
    load_model,
    outline_model,
    stored_in_bf16,
    without_progress_bars,
)
from tersely.models.saved.entries import Entry
from tersely.models.saved.folders import CARD, CONFIG, GENERATION, INDEX, WEIGHTS, find_folder, read_json
from tersely.models.saved.model import SavedModel
from tersely.models.saved.writer import copy_side_files
from tersely.storage.files import cache_folder, whole_folder

log = logging.getLogger(__name__)


def open_original(name: str) -> SavedModel:
    """Open the files of the model `name`, which is a folder or a name on the hub.

    A model that is quantised or is not in safetensors is first converted, and the copy is kept in the cache.

    Raises:
        InputError: The model cannot be read, or its quantisation cannot be undone.
    """
    folder = Path(name) if Path(name).is_dir() else find_folder(name)
    quantisation = read_json(folder / CONFIG).get("quantization_config")
    if quantisation and (method := quantisation.get("quant_method", "bitsandbytes")) not in DEQUANTISERS:
        raise InputError(
            f"The model '{name}' is quantised with {method}, and such weights cannot be trained. Give the "
            "model that it was made from."
        )
    if not quantisation and _has_safetensors(folder):
        return SavedModel(folder)
    stamps = [] if folder != Path(name) else sorted(file.stat().st_mtime_ns for file in folder.iterdir())
    copy = cache_folder("models") / f"{derive_seed(str(folder.resolve()), *stamps):x}"
    copy.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(copy.with_suffix(".lock")):  # every rank asks
        if not copy.exists():
            log.info(f"Writing a copy of '{name}' in plain safetensors to '{copy}'.")
            with whole_folder(copy) as draft:
                _write_plain_copy(name, folder, draft, quantised=bool(quantisation))
    return SavedModel(copy)


def load_frozen(name: str) -> PreTrainedModel:
    """Load a model that is not trained, or only through adapters, without a second copy of its weights.

    It has the same values as a model loaded in fp32, but bf16 weights stay bf16 and mapped from their files.
    """
    if not stored_in_bf16(load_config(name)):
        return load_model(name, torch.float32).requires_grad_(False)
    model = load_model(name, torch.bfloat16).requires_grad_(False)
    folder = Path(cached_file(name, CONFIG) or name).parent
    if not _has_safetensors(folder):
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


def _has_safetensors(folder: Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / INDEX).exists()


def _write_plain_copy(name: str, folder: Path, copy: Path, *, quantised: bool) -> None:
    model = load_model(name, torch.bfloat16 if quantised else "auto")
    own_head = model.get_output_embeddings().weight is not model.get_input_embeddings().weight
    # An outline does the saving, since the loaded model would try to quantise its weights again.
    outline = outline_model(name, own_head=own_head)
    outline.generation_config = GenerationConfig()  # transformers refuses to save some that it loads
    with without_progress_bars():
        outline.save_pretrained(copy, state_dict=model.state_dict())
    (copy / GENERATION).unlink(missing_ok=True)
    copy_side_files([folder], copy, model.dtype, own_head=own_head)
    if (folder / CARD).exists():
        (copy / CARD).write_bytes((folder / CARD).read_bytes())
    if quantised:
        config = read_json(copy / CONFIG)
        del config["quantization_config"]
        (copy / CONFIG).write_text(json.dumps(config, indent=2) + "\n")
