"""Writing trained weights as a model that differs from its original in nothing but their values and dtype.

Whatever could load the original can then load the result. `save_pretrained` would not do: it rewrites the
configs in a form that older releases misread, and drops what the loaded model does not use.
"""

import json
import math
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from tersely.core.errors import InputError
from tersely.hardware.memory import release_memory
from tersely.models.rounding import round_stochastically
from tersely.models.saved.entries import Entry, write_entries
from tersely.models.saved.folders import CONFIG, GENERATION, INDEX, WEIGHTS, read_json, side_files
from tersely.models.saved.model import SavedModel
from tersely.models.saved.settings import Dtype

SHARD_BYTES = 1_000_000_000  # one is held in memory, beside the model that is being trained

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_DTYPE_VALUE = re.compile(rb'("(?:torch_)?dtype"\s*:\s*")b?float\d+')


@dataclass(frozen=True)
class Weights:
    """Trained weights, by their modules' `names`. `read` is called at most once for each."""

    names: Collection[str]
    read: Callable[[str], Tensor]

    @classmethod
    def of(cls, source: Mapping[str, Tensor] | SavedModel) -> "Weights":
        if isinstance(source, SavedModel):
            return cls(source.tensors, lambda name: source.tensors[name].read())
        return cls(set(source), source.__getitem__)


def choose_dtype(asked: Dtype, original: SavedModel) -> torch.dtype:
    """Return the dtype that the `export.dtype` setting asks for. `auto` is the original's."""
    return original.dtype if asked == "auto" else _DTYPES[asked]


def write_model(
    original: SavedModel, weights: Weights, dtype: torch.dtype, folder: Path, stop_ids: Sequence[int] = ()
) -> None:
    """Write `weights` in `dtype` to an existing folder, with the original's layout, configs and tokenizer.

    Any of the `stop_ids` that the original does not declare are added to the generation config.

    Raises:
        InputError: A weight is too large for fp16.
    """
    write_weights(original, weights, dtype, folder)
    copy_side_files([original.folder], folder, dtype, stop_ids, own_head=original.falsely_tied)


def saved_tensors(original: SavedModel, weights: Weights, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors under the original's saved names, with the values of `weights` where it has them.

    A matrix is rounded with the offsets that it has in training. For a tied one, those are the head's.
    """
    rounded_as = {first: name for name, first in original.tied.items()}
    shared: dict[str, Tensor] = {}
    mixed = original.file_dtype != torch.float32

    def value(name: str) -> Tensor:
        name = name if name in weights.names else original.tied.get(name, name)
        if name in shared:
            return shared[name].clone()
        tensor = weights.read(name) if name in weights.names else original.tensors[name].read()
        if name in rounded_as:
            shared[name] = tensor
        return tensor

    for group in original.groups:
        tensors = {name: value(name).cpu() for name in group.names}
        # Some models keep a few tensors in fp32 on purpose, such as a router's bias.
        own_dtype = torch.float32 if mixed and group.entries[0].dtype == "F32" else dtype
        for name, tensor in tensors.items():
            if tensor.is_floating_point():
                tensors[name] = round_stochastically(rounded_as.get(name, name), tensor, own_dtype)
                if own_dtype == torch.float16 and tensors[name].isinf().sum() > tensor.isinf().sum():
                    raise InputError(f"The tensor '{name}' holds values too large for fp16. Use bf16.")
        for name, tensor in group.to_saved(tensors).items():
            yield name, tensor.clone(memory_format=torch.contiguous_format)  # experts are views of one tensor


def write_weights(
    original: SavedModel, weights: Weights, dtype: torch.dtype, folder: Path, shard_bytes: int = SHARD_BYTES
) -> None:
    """Write `saved_tensors` as safetensors, with one shard in memory at a time."""
    entries = (entry for group in original.groups for entry in group.entries)
    shards = list(_shards(entries, dtype, shard_bytes))
    tensors, total = saved_tensors(original, weights, dtype), 0
    files: dict[str, str] = {}
    for number, count in enumerate(shards, 1):
        release_memory(torch.device("cpu"))
        file = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else WEIGHTS
        shard = dict(next(tensors) for _ in range(count))
        write_entries(shard, folder / file, "the model")
        files |= dict.fromkeys(shard, file)
        total += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2))


def copy_side_files(
    sources: Iterable[Path], folder: Path, dtype: torch.dtype, stop_ids: Sequence[int] = (), *, own_head: bool
) -> None:
    """Copy the configs, tokenizer and licence of `sources` to `folder`. A later source's files win.

    The copies are exact, with three exceptions, without which a server would not run the model as it was
    trained. The config gets the new `dtype`, it is untied if the model has its `own_head`, and any missing
    `stop_ids` are declared.
    """
    for source in sources:
        for file in side_files(source):
            (copy := folder / file.relative_to(source)).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    config, name = folder / CONFIG, str(dtype).removeprefix("torch.").encode()
    config.write_bytes(_DTYPE_VALUE.sub(rb"\1" + name, config.read_bytes()))
    if own_head:
        _declare_untied(config)
    declared = declared_stop_ids(folder)
    if missing := [token for token in stop_ids if token not in declared]:
        generation = read_json(folder / GENERATION) if (folder / GENERATION).exists() else {}
        generation["eos_token_id"] = [*missing, *declared]
        (folder / GENERATION).write_text(json.dumps(generation, indent=2) + "\n")


def _declare_untied(config: Path) -> None:
    values = read_json(config)
    text_config = values.get("text_config", {})
    if values.get("tie_word_embeddings") is not False or text_config.get("tie_word_embeddings"):
        for table in filter(None, (values, text_config)):
            table["tie_word_embeddings"] = False
        config.write_text(json.dumps(values, indent=2) + "\n")


def declared_stop_ids(folder: Path) -> list[int]:
    """Return the stop tokens in a model's generation config, or in its config if it has no such file."""
    declared = read_json(folder / (GENERATION if (folder / GENERATION).exists() else CONFIG))
    stop_ids = declared.get("eos_token_id")
    return [stop_ids] if isinstance(stop_ids, int) else stop_ids or []


def _shards(entries: Iterable[Entry], dtype: torch.dtype, shard_bytes: int) -> Iterator[int]:
    """Count the entries of each shard."""
    count = used = 0
    for entry in entries:
        size = math.prod(entry.shape) * dtype.itemsize
        if count and used + size > shard_bytes:
            yield count
            count = used = 0
        count, used = count + 1, used + size
    yield count
