"""Loading Hugging Face models."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.utils import logging as transformers_logging
from transformers.utils.peft_utils import ADAPTER_CONFIG_NAME, find_adapter_config_file
from transformers.utils.quantization_config import FineGrainedFP8Config, Mxfp4Config

from tersely.core.errors import InputError, first_line

# gpt-oss is published only in MXFP4, and several Mistral and Qwen models in FP8.
DEQUANTISERS = {"mxfp4": Mxfp4Config, "fp8": FineGrainedFP8Config}


def load_model(name: str, dtype: torch.dtype | Literal["auto"], **changes: Any) -> PreTrainedModel:
    """Load the model from a folder or the hub, in `dtype`. `changes` replace values of its config.

    It is in evaluation mode, since dropout would make the learner's policy differ from the sampler's.

    Raises:
        InputError: The files cannot be read, or do not hold a complete causal language model.
    """
    config = load_config(name)
    quantisation = getattr(config, "quantization_config", None) or {}
    if dequantiser := DEQUANTISERS.get(quantisation.get("quant_method", "")):
        changes["quantization_config"] = dequantiser(dequantize=True)
    with loading(name):
        model, found = _auto_class(name, config).from_pretrained(
            name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **changes
        )
    if missing := sorted(found["missing_keys"]):
        raise InputError(
            f"The model '{name}' has no weights for '{missing[0]}' ({len(missing)} tensors are missing). "
            "Give a complete causal language model."
        )
    return _freeze_towers(model.eval())


def load_first_layers(name: str, count: int) -> PreTrainedModel:
    """Load the model in fp32 with no more than its first `count` layers."""
    verbosity = transformers_logging.get_verbosity()
    transformers_logging.set_verbosity_error()  # it would list every weight that is left out
    try:
        layers = min(count, load_config(name).num_hidden_layers)
        return load_model(name, torch.float32, num_hidden_layers=layers)
    finally:
        transformers_logging.set_verbosity(verbosity)


def load_config(name: str) -> PreTrainedConfig:
    with loading(name):
        config: PreTrainedConfig = AutoConfig.from_pretrained(name, trust_remote_code=False)
    return config


def stored_in_bf16(config: PreTrainedConfig) -> bool:
    return config.dtype == torch.bfloat16 and getattr(config, "quantization_config", None) is None


def outline_model(name: str, *, own_head: bool = False) -> PreTrainedModel:
    """Build the model without reading its weights, which stay on the meta device. Its buffers are real.

    With `own_head`, its head is not tied to its embedding, whatever its config says.
    """
    config = load_config(name)
    if own_head:
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    with loading(name), init_empty_weights(include_buffers=False):
        model: PreTrainedModel = _auto_class(name, config).from_config(config, dtype=torch.float32)
    model.name_or_path = name  # a text model that is built from a part of the config has none
    model.tie_weights()
    with suppress(OSError):
        model.generation_config = GenerationConfig.from_pretrained(name)
    return _freeze_towers(model.eval())


def text_decoder(model: PreTrainedModel) -> torch.nn.Module:
    """Give the part of a model that reads text: all of it but the head, and any vision or audio tower."""
    has_towers = model.config.get_text_config() is not model.config
    decoder: torch.nn.Module = model.get_decoder() if has_towers else model.base_model
    return decoder


def _auto_class(name: str, config: PreTrainedConfig) -> Any:
    """Choose the class that loads the model, or refuse a family that does not write text after a prompt."""
    if not config.is_encoder_decoder:
        if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
            return AutoModelForCausalLM
        if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            return AutoModelForImageTextToText
    raise InputError(
        f"The model '{name}' is of the family {config.model_type}, which is not a causal language model. "
        "Give a decoder-only model, such as a Qwen3, Llama or Gemma."
    )


def _freeze_towers(model: PreTrainedModel) -> PreTrainedModel:
    """Freeze any vision or audio tower. It would get no gradient, and still cost the optimiser's memory."""
    if model.config.get_text_config() is not model.config:
        trained = {*text_decoder(model).parameters(), *model.get_output_embeddings().parameters()}
        for weight in model.parameters():
            weight.requires_grad_(weight in trained)
    return model


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Wrap code that reads the files of the model `name`, and turn its failures into an `InputError`.

    It first refuses a folder that is missing, has no config, or has adapter files beside the weights.
    """
    folder = Path(name)
    if folder.is_dir() and not (folder / "config.json").exists():
        inner = folder / "model"
        fix = f"Use '{inner}'." if inner.is_dir() else "Give a folder written by save_pretrained."
        raise InputError(f"'{name}' is not a model: it has no config.json. {fix}")
    if not folder.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise InputError(f"There is no model folder '{name}'. Give a folder or a Hugging Face model name.")
    adapted = (folder / ADAPTER_CONFIG_NAME).exists() if folder.is_dir() else _hub_has_adapter_files(name)
    if adapted:
        raise InputError(
            f"The model '{name}' has adapter files beside it, which transformers would apply on top of its "
            "weights. If the weights have the adapter merged in, move adapter_config.json away. If not, "
            "merge it with peft's merge_and_unload, and save the model to a new folder."
        )
    try:
        with without_progress_bars():
            yield
    except InputError:
        raise
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"Cannot load the model '{name}': {first_line(error)}. "
            "Give a causal language model's folder or Hugging Face name; a gated one needs `hf auth login`."
        ) from error


@cache  # each search asks the hub
def _hub_has_adapter_files(name: str) -> bool:
    with suppress(OSError, ValueError):  # loading the model names the cause
        return find_adapter_config_file(name) is not None
    return False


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
