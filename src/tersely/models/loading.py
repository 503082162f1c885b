"""Loading Hugging Face models, and telling which ones take the fast path."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from tersely.errors import InputError, first_line

_FAST_ARCHITECTURES = {"llama", "qwen2", "qwen3"}
# The other kinds of rotary embedding change with the longest sequence in the batch.
_STATIC_ROPE_TYPES = {"default", "linear", "llama3", "yarn"}


def load_model(name: str, dtype: torch.dtype, **changes: Any) -> PreTrainedModel:
    """Load the model in evaluation mode: dropout would make the learner's policy differ from the sampler's.

    `changes` replace values of its config.
    """
    with loading(name):
        result: Any = AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **changes
        )
    model, found = result
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"The model '{name}' has no weights for '{missing[0]}' ({len(missing)} tensors are missing). "
            "Give a complete causal language model."
        )
    loaded: PreTrainedModel = model.eval()
    return loaded


def load_first_layers(name: str, count: int) -> PreTrainedModel:
    """Load the model in fp32 with no more than its first `count` layers."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it would list every weight that is left out
    try:
        return load_model(
            name, torch.float32, num_hidden_layers=min(count, load_config(name).num_hidden_layers)
        )
    finally:
        transformers_logging.set_verbosity(verbosity)


def load_config(name: str) -> PreTrainedConfig:
    with loading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def frozen_dtype(config: PreTrainedConfig, matmuls: torch.dtype) -> torch.dtype:
    """Choose the dtype in which to load weights that are never trained: bf16 where that loses nothing."""
    lossless = config.dtype == matmuls == torch.bfloat16 and has_fast_path(config)
    return matmuls if lossless else torch.float32


def outline_model(name: str) -> PreTrainedModel:
    """Build the model with real buffers, and weights that take no memory and hold nothing."""
    with loading(name), init_empty_weights(include_buffers=False):
        model: PreTrainedModel = AutoModelForCausalLM.from_config(load_config(name), dtype=torch.float32)
    model.tie_weights()
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name)
    model.eval()
    return model


def has_fast_path(config: PreTrainedConfig) -> bool:
    return (
        config.model_type in _FAST_ARCHITECTURES
        and config.hidden_act == "silu"
        and (config.rope_parameters or {}).get("rope_type", "default") in _STATIC_ROPE_TYPES
        and "sliding_attention" not in (getattr(config, "layer_types", None) or ())
        and getattr(config, "quantization_config", None) is None
    )


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn the ways in which reading a model's files can fail into one message."""
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").exists():
        inner = folder / "model"
        fix = f"Use '{inner}'." if inner.is_dir() else "Give a folder written by save_pretrained."
        raise InputError(f"'{name}' is not a model: it has no config.json. {fix}")
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"There is no model folder '{name}'. Give a folder or a Hugging Face model name.")
    try:
        with without_progress_bars():
            yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the model '{name}': {first_line(error)}. "
            "Give a causal language model's folder or Hugging Face name; a gated one needs `hf auth login`."
        ) from error


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' progress bars, which would tear our own display."""
    enabled = transformers_logging.is_progress_bar_enabled()
    transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        if enabled:
            transformers_logging.enable_progress_bar()
