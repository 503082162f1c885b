"""Reading a saved model's tensors in pieces, so that none has to be in memory whole."""

import json
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from huggingface_hub import snapshot_download
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tersely.errors import InputError, first_line

_PIECE_ENTRIES = 1 << 22
# Older files hold these constants, and name their tensors with or without the outermost module.
_CONSTANT = re.compile(r"\.attn\.(masked_)?bias$|\.rotary_emb\.inv_freq$")
_OUTER_MODULE = re.compile(r"^(model|transformer|backbone)\.")
_EMBEDDING = re.compile(r"^(\w+\.)?(embed_tokens|wte|embeddings|word_embeddings)\.weight$")
_HEAD = "lm_head.weight"
_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.txt", "*.tiktoken"]


@dataclass(frozen=True)
class Entry:
    """One tensor in a safetensors file, which is read only when asked for."""

    file: Path
    name: str
    shape: tuple[int, ...]
    floating: bool

    def pieces(self) -> Iterator[slice]:
        """Divide the tensor into ranges of rows that are small enough to read at once."""
        rows = max(1, _PIECE_ENTRIES // max(1, math.prod(self.shape[1:])))
        return (slice(start, start + rows) for start in range(0, self.shape[0] if self.shape else 1, rows))

    def read(self, rows: slice = slice(None)) -> Tensor:
        # A file's pages count as this process's memory while it is open, so it is opened for each piece.
        with safe_open(self.file, "pt") as file:
            piece: Tensor = file.get_slice(self.name)[rows] if self.shape else file.get_tensor(self.name)
            return piece.clone()


class Weights(Protocol):
    """A model's weights on disk. `entries` is keyed by `plain_name`, and holds a tied tensor once."""

    folder: Path
    entries: dict[str, Entry]

    def read(self, key: str, rows: slice) -> Tensor: ...


class SavedWeights:
    """The weights in a folder that save_pretrained wrote."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config, index = read_json(folder / "config.json"), folder / "model.safetensors.index.json"
        names = set(read_json(index).get("weight_map", {}).values()) if index.exists() else set()
        files = [folder / name for name in sorted(names or ["model.safetensors"])]
        entries = (
            entry for file in files for entry in list_entries(file) if not _CONSTANT.search(entry.name)
        )
        self.entries = {plain_name(entry.name): entry for entry in entries}
        if config.get("tie_word_embeddings") and self._embedding():
            self.entries.pop(_HEAD, None)

    def read(self, key: str, rows: slice) -> Tensor:
        return self.entries[key].read(rows)

    def untie_like(self, other: Weights) -> None:
        """Stand the embedding in for a tied head, if the other model has a head of its own."""
        if _HEAD in other.entries and _HEAD not in self.entries and (embedding := self._embedding()):
            self.entries[_HEAD] = embedding

    def _embedding(self) -> Entry | None:
        return next((entry for key, entry in self.entries.items() if _EMBEDDING.match(key)), None)


def plain_name(name: str) -> str:
    return _OUTER_MODULE.sub("", name)


def find_folder(source: str) -> Path:
    """Find the folder of a model, of a run's model, or of a download from the hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        return path / "model" if (path / "run.json").exists() else path
    if source.startswith((".", "/", "~")) or source.count("/") > 1 or path.exists():
        raise InputError(f"There is no model folder '{source}'. Give a folder or a Hugging Face model name.")
    try:
        return Path(snapshot_download(source, allow_patterns=_FILES, ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's clients raise many unrelated types
        raise InputError(
            f"Cannot load the model '{source}': {first_line(error)}. Give a folder or a Hugging Face name."
        ) from error


def list_entries(path: Path) -> list[Entry]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return [
                Entry(path, name, tuple(part.get_shape()), part.get_dtype().startswith(("F", "BF")))
                for name, part in slices.items()
            ]
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Save the model again, as safetensors."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Give a folder written by save_pretrained."
        ) from error


def check_match(base: Weights, trained: Weights) -> None:
    fix = "Give the model that training started from as --base."
    for key in sorted(base.entries | trained.entries):
        ours, theirs = base.entries.get(key), trained.entries.get(key)
        if ours is None or theirs is None:
            has, lacks = ("base", "trained") if ours else ("trained", "base")
            name = (base.entries | trained.entries)[key].name
            raise InputError(f"The tensor '{name}' is in the {has} model but not in the {lacks} one. {fix}")
        if ours.shape != theirs.shape:
            raise InputError(
                f"The tensor '{theirs.name}' is {list(ours.shape)} in the base model and "
                f"{list(theirs.shape)} in the trained one. {fix}"
            )
