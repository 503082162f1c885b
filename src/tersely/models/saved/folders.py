"""Finding a model's folder, and reading the files in it that are not weights."""

import json
import re
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from tersely.core.errors import InputError, first_line
from tersely.models.loading import without_progress_bars
from tersely.storage.run_folder import RunFolder

CONFIG, GENERATION, CARD = "config.json", "generation_config.json", "README.md"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"

_TEMPLATES = "additional_chat_templates/*.jinja"
# Mistral's own format holds the weights a second time, and vLLM prefers it where it finds params.json.
_OTHER_FORMATS = (
    *("*.bin", "*.pt", "*.pth", "*.ckpt", "*.h5", "*.msgpack", "*.ot", "*.onnx*", "*.gguf", "*.tflite"),
    *("consolidated*", "params.json"),
)
# A trained model gets published, and its original's folder may hold anything, so only these are copied.
_CONFIGS = (CONFIG, GENERATION, "*processor_config.json", "chat_template.jinja", "chat_template.json")
_TOKENIZER = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_VOCABULARIES = ("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model*", "*piece*.model", "*.tiktoken")
_CODE = ("configuration_*.py", "modeling_*.py", "tokenization_*.py", "*processing_*.py")  # named by a config
_NEEDED_FILES = (*_CONFIGS, _TEMPLATES, *_TOKENIZER, *_VOCABULARIES, "tekken.json", *_CODE)
_LICENCE = re.compile(
    r"(?:[\w-]+[_-])?(?:licen[cs]e|notice|copying|(?:use|usage)_policy)(?:-[\w-]+)?(?:\.(?:md|txt|rst|pdf))?",
    re.I,
)


def find_folder(source: str) -> Path:
    """Return the folder with the weights of `source`, which is a model folder, a run or a name on the hub.

    A name is downloaded. For a run, this is the folder of its unrounded weights.

    Raises:
        InputError: There is no such folder, or the download fails.
    """
    path = Path(source).expanduser()
    if path.is_dir():
        run = run_of(path)
        return run.unrounded if run else path
    if source.startswith((".", "/", "~")) or source.count("/") > 1 or path.exists():
        raise InputError(f"There is no model folder '{source}'. Give a folder or a Hugging Face model name.")
    try:
        with without_progress_bars():
            snapshot_download(source, allow_patterns=[CONFIG, _TEMPLATES])  # the one subfolder that is needed
            return Path(snapshot_download(source, ignore_patterns=["*/*", *_OTHER_FORMATS]))
    except Exception as error:  # the hub's clients raise many unrelated types
        raise InputError(
            f"Cannot load the model '{source}': {first_line(error)}. Give a folder or a Hugging Face name."
        ) from error


def run_of(path: Path) -> RunFolder | None:
    """Return the run whose folder or whose model is at `path`, or None if there is none."""
    own, outer = RunFolder(path), RunFolder(path.resolve().parent)
    if own.exists():
        return own
    return outer if outer.exists() and path.resolve() in (outer.model, outer.master) else None


def side_files(folder: Path) -> list[Path]:
    """List what a model needs beside its weights: its configs, tokenizer, processor and licence."""
    needed = {file for pattern in _NEEDED_FILES for file in folder.glob(pattern)}
    licences = {file for file in folder.iterdir() if _LICENCE.fullmatch(file.name)}
    return sorted(file for file in needed | licences if file.is_file())


def read_json(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files, or raise `InputError` if it cannot be read."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"Cannot read '{path}': {first_line(error)}. Give a folder written by save_pretrained."
        ) from error
