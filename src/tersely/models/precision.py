"""The precision in which a transformers model stores its weights and runs its matmuls.

In bf16, frozen weights are rounded once and stored so. Trainable weights stay in fp32, and are rounded for
each matmul by the dithering that rounding.py describes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import adapted_linear, fastest_linear
from tersely.models.families import has_fast_path
from tersely.models.lora import adapter_of, keep_exact, original_name
from tersely.models.rounding import Dither, round_matrix, round_trainable


class _Rounding:
    """The offsets of one module's matrices, and their rounded copies while those are being kept."""

    def __init__(self) -> None:
        self.dithers: dict[str, Dither] = {}
        self.kept: dict[str, Tensor] | None = None

    def rounded(self, module: nn.Module, key: str) -> Tensor:
        if self.kept is None:
            return round_trainable(getattr(module, key), self.dithers[key])
        if key not in self.kept:
            with torch.enable_grad():  # a later pass may want the gradient
                self.kept[key] = round_trainable(getattr(module, key), self.dithers[key])
        return self.kept[key]


def matrices(model: nn.Module) -> Iterator[tuple[str, nn.Module, str]]:
    """Yield the original name, module and attribute of each weight that a matmul reads, except adapters."""
    for path, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            linear = isinstance(module, nn.Linear | Conv1D) and key == "weight"
            stacked_experts = path.endswith("experts") and weight.ndim == 3
            if (linear or stacked_experts) and ".lora_" not in path:
                yield original_name(f"{path}.{key}"), module, key


def narrow_frozen_weights(
    model: PreTrainedModel, dtype: torch.dtype, *, under_adapters: bool = False, keep_bf16: bool = False
) -> None:
    """Store frozen linear layers in `dtype`, as their matmuls would round them anyway, and the rest in fp32.

    Under adapters, a fast-path model's embedding and head are narrowed too, and what rounding takes from
    any weight is kept in main memory for the export. With `keep_bf16`, matrices that are bf16 stay so at any
    precision, since a CPU's matmul can widen them as it reads them.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    whole_model = under_adapters and has_fast_path(model.config)
    narrowed: dict[Any, str] = {embedding.weight: "embedding"} if whole_model else {}
    for name, module, _ in matrices(model):
        frozen_linear = isinstance(module, nn.Linear) and not module.weight.requires_grad
        if frozen_linear and (whole_model or module is not head):
            narrowed[module.weight] = name
    kept = _read_only_by_their_layers(model) if keep_bf16 else set()
    for weight in model.parameters():
        if weight in kept and weight.dtype == torch.bfloat16:
            continue
        exact = weight.data
        weight.data = round_matrix(narrowed[weight], exact, dtype) if weight in narrowed else exact.float()
        rounded = weight.itemsize < exact.itemsize and not exact.is_meta
        if under_adapters and rounded and not torch.equal(weight.float(), exact):
            keep_exact(weight, exact)
    if embedding.weight.dtype != torch.float32:  # the residual stream would take its dtype
        embedding.register_forward_hook(lambda _module, _inputs, output: output.float())


def _read_only_by_their_layers(model: PreTrainedModel) -> set[Any]:
    """Find the matrices that may have a dtype of their own. Code such as Mamba's reads others directly."""
    blocks = (module for module in model.modules() if type(module).__name__.endswith(("Attention", "MLP")))
    layers = [layer for block in blocks for layer in block.modules()]
    if layers and type(embedding := model.get_input_embeddings()) is nn.Embedding:
        layers += [embedding, model.get_output_embeddings()]
    return {layer.weight for layer in layers if type(layer) in (nn.Linear, nn.Embedding)}


def set_up_matmuls(model: nn.Module, hardware: Hardware) -> None:
    """Have the model's linear layers run our matmuls, and in bf16 have its fp32 matrices dithered.

    Autocast would round those to nearest, and peft would add an adapter's output to a rounded result.
    """
    for layer in model.modules():
        if type(getattr(layer, "base_layer", layer)) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward_linear, layer, hardware.dtype)
    if hardware.dtype != torch.bfloat16:
        return
    for name, module, key in matrices(model):
        if (weight := getattr(module, key)).dtype == torch.float32:
            if (rounding := _rounding_of(module)) is None:
                rounding = vars(module)["_rounding"] = _Rounding()
                if type(module) not in (nn.Linear, Conv1D):
                    module.forward = partial(_forward_rounded, module, rounding, module.forward)
            rounding.dithers[key] = Dither.of(name, weight.shape, hardware.device)


def weight_to_round(linear: nn.Module) -> tuple[Tensor, Dither | None]:
    """Give a linear layer's weight and the offsets to round it by, or its rounded copy if that is kept."""
    weight: Any = linear.weight
    if (rounding := _rounding_of(linear)) is None:
        return weight, None
    return (weight, rounding.dithers["weight"]) if rounding.kept is None else (rounded_weight(linear), None)


def rounded_weight(linear: nn.Module) -> Tensor:
    """Give a linear layer's weight as its matmul reads it. A gradient passes through to the weight itself."""
    rounding = _rounding_of(linear)
    return rounding.rounded(linear, "weight") if rounding else cast(Tensor, linear.weight)


@contextmanager
def rounding_once(model: nn.Module) -> Iterator[None]:
    """Keep each rounded matrix for all passes within the context, in which no weight may change."""
    roundings = [rounding for module in model.modules() if (rounding := _rounding_of(module))]
    for rounding in roundings:
        rounding.kept = {}
    try:
        yield
    finally:
        for rounding in roundings:
            rounding.kept = None


def _rounding_of(module: nn.Module) -> _Rounding | None:
    rounding: _Rounding | None = vars(module).get("_rounding")
    return rounding


def _forward_linear(layer: Any, dtype: torch.dtype, inputs: Tensor) -> Tensor:
    base, adapter = getattr(layer, "base_layer", layer), adapter_of(layer)
    weight = rounded_weight(base).T if isinstance(base, Conv1D) else rounded_weight(base)
    linear = fastest_linear if inputs.is_cpu and not torch.is_grad_enabled() else adapted_linear
    rows = inputs.reshape(-1, inputs.shape[-1]).to(dtype)
    outputs = linear(rows, weight, base.bias, adapter and adapter.matrices(dtype))
    return outputs.to(dtype).view(*inputs.shape[:-1], len(weight))


def _forward_rounded(
    module: nn.Module, rounding: _Rounding, forward: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run a module on its rounded weights, which hide the parameters of their names for the call."""
    rounded = {key: rounding.rounded(module, key) for key in rounding.dithers}
    # Autocast does not cover the grouped matmuls of experts, so they get the rounded values in fp32.
    vars(module).update({key: own if own.ndim == 2 else own.float() for key, own in rounded.items()})
    try:
        return forward(*args, **kwargs)
    finally:
        for key in rounded:
            del vars(module)[key]
