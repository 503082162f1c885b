"""Writing a model in shards, with one shard in memory at a time."""

import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor

from tersely.models.saved_weights import Entry, read_json

_SHARD_BYTES = 200_000_000
_COMPANIONS = ("*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken", "*.py")


def write_tensors(entries: Mapping[str, Entry], make: Callable[[str], Tensor], folder: Path) -> None:
    """Write the entries as safetensors shards. `make` is asked for each fp32 tensor, in sorted order."""
    sizes = {key: 4 * math.prod(entries[key].shape) for key in sorted(entries)}
    shards: list[list[str]] = []
    used = math.inf
    for key, size in sizes.items():
        if used + size > _SHARD_BYTES:
            shards.append([])
            used = 0
        shards[-1].append(key)
        used += size
    files: dict[str, str] = {}
    for number, keys in enumerate(shards, 1):
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
        save_file({entries[key].name: make(key) for key in keys}, folder / file, {"format": "pt"})
        files |= {entries[key].name: file for key in keys}
    if shards[1:]:
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def copy_companions(source: Path, folder: Path) -> None:
    """Copy the tokenizer, the chat template and the configs."""
    for file in (file for pattern in _COMPANIONS for file in source.glob(pattern)):
        if not file.name.endswith(".index.json") and not file.name.startswith("adapter_"):
            shutil.copyfile(file, folder / file.name)
    config = read_json(folder / "config.json")
    config.pop("torch_dtype", None)
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "float32"}, indent=2))
