"""Setting a transformers model up for bf16 matmuls: frozen weights narrowed, and the others dithered."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tersely.models.loading import has_fast_path
from tersely.models.lora import adapter_of, keep_exact, original_name
from tersely.models.rounding import Dither, adapted_linear, round_matrix, round_trainable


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
    """List the weights that matmuls read, but for adapters: each one's plain name, its module and its key."""
    for path, module in model.named_modules():
        for key, weight in module.named_parameters(recurse=False):
            linear = isinstance(module, nn.Linear | Conv1D) and key == "weight"
            stacked_experts = path.endswith("experts") and weight.ndim == 3
            if (linear or stacked_experts) and ".lora_" not in path:
                yield original_name(f"{path}.{key}"), module, key


def narrow_frozen_weights(model: PreTrainedModel, dtype: torch.dtype, *, under_adapters: bool) -> None:
    """Store frozen linear layers in `dtype`, as their matmuls would round them anyway, and the rest in fp32.

    Under adapters, a fast-path model's embedding and head are narrowed too, and what rounding takes from
    any weight is kept in main memory for the export.
    """
    head, embedding = model.get_output_embeddings(), model.get_input_embeddings()
    whole_model = under_adapters and has_fast_path(model.config)
    narrowed: dict[Any, str] = {embedding.weight: "embedding"} if whole_model else {}
    for name, module, _ in matrices(model):
        if isinstance(module, nn.Linear) and (whole_model or module is not head):
            narrowed |= {} if module.weight.requires_grad else {module.weight: name}
    for weight in model.parameters():
        exact = weight.data
        weight.data = round_matrix(narrowed[weight], exact, dtype) if weight in narrowed else exact.float()
        rounded = weight.itemsize < exact.itemsize and not exact.is_meta
        if under_adapters and rounded and not torch.equal(weight.float(), exact):
            keep_exact(weight, exact)
    if embedding.weight.dtype != torch.float32:  # the residual stream would take its dtype
        embedding.register_forward_hook(lambda _module, _inputs, output: output.float())


def dither_matmuls(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """Have the model's fp32 matrices dithered as they are read, where autocast would round to nearest.

    `adapted_linear` applies the adapters, since peft adds their output to a rounded result.
    """
    if dtype != torch.bfloat16:
        return
    for layer in model.modules():
        if isinstance(layer, LoraLayer) and type(layer.get_base_layer()) in (nn.Linear, Conv1D):
            layer.forward = partial(_forward_adapted, layer)
    for name, module, key in matrices(model):
        if (weight := getattr(module, key)).dtype == torch.float32:
            if (rounding := _rounding_of(module)) is None:
                rounding = vars(module)["_rounding"] = _Rounding()
                module.forward = partial(_forward_rounded, module, rounding, module.forward)
            rounding.dithers[key] = Dither.of(name, weight.shape, device)


def dither_of(linear: nn.Module) -> Dither | None:
    rounding = _rounding_of(linear)
    return rounding.dithers["weight"] if rounding else None


def rounded_weight(linear: nn.Module) -> Tensor:
    """Give a linear layer's weight as its matmul reads it, with no gradient."""
    rounding = _rounding_of(linear)
    weight: Any = rounding.rounded(linear, "weight") if rounding else linear.weight
    detached: Tensor = weight.detach()
    return detached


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


def _forward_adapted(layer: Any, inputs: Tensor) -> Tensor:
    weight, adapter = rounded_weight(layer.base_layer), adapter_of(layer)
    outputs = adapted_linear(
        inputs.reshape(-1, inputs.shape[-1]).to(weight.dtype),
        weight.T if layer.fan_in_fan_out else weight,
        layer.base_layer.bias,
        adapter and adapter.matrices(weight.dtype),
    )
    return outputs.view(*inputs.shape[:-1], -1)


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
