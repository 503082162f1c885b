"""Writing a trained model as a plain Hugging Face model."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import PreTrainedModel

from tersely.errors import first_line
from tersely.models.chat_format import ChatFormat
from tersely.models.loading import without_progress_bars
from tersely.models.lora import PlainWeights, distinct_names
from tersely.models.precision import matrices
from tersely.models.rounding import round_matrix


def gather_weights(
    model: PreTrainedModel, weights: Mapping[str, Tensor], dtype: torch.dtype
) -> dict[str, Tensor]:
    """Gather the weights on the CPU, with a tied tensor once, and matrices rounded as the learner's are."""
    rounded_as = {getattr(module, key): name for name, module, key in matrices(model)}
    own = PlainWeights(model)

    def gathered(name: str) -> Tensor:
        tensor, matrix = weights[name], rounded_as.get(own.stored(name))
        tensor = round_matrix(matrix, tensor, dtype) if matrix else tensor
        return tensor.to("cpu", dtype if tensor.is_floating_point() else tensor.dtype).contiguous()

    return {name: gathered(name) for name in distinct_names(model)}


def export_model(
    model: PreTrainedModel, weights: Mapping[str, Tensor], chat: ChatFormat, folder: Path
) -> None:
    """Write a plain Hugging Face model, in fp32 because small updates vanish in bf16.

    It declares every stop token, so that other engines end a response where training did.
    """
    generation = model.generation_config
    stop_ids = list(chat.stop_ids)
    generation.eos_token_id = stop_ids if len(stop_ids) > 1 else stop_ids[0]
    # Transformers loads sampling options without `do_sample`, but refuses to save them.
    model.generation_config = type(generation)()
    try:
        with without_progress_bars():
            model.save_pretrained(folder, state_dict=gather_weights(model, weights, torch.float32))
    except SafetensorError as error:
        raise OSError(f"Cannot write the model to '{folder.parent}': {first_line(error)}.") from error
    finally:
        model.generation_config = generation
    model.config.dtype = torch.float32  # transformers wrote that of the first weight, which may be frozen
    model.config.save_pretrained(folder)
    generation.to_json_file(folder / "generation_config.json")
    chat.tokenizer.save_pretrained(folder)
