"""The weights that the CUDA path samples from. Graphs hold their addresses, so a load only refills them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from tersely.hardware.device import Hardware
from tersely.models.lora import PlainWeights
from tersely.models.rounding import adapted_linear, round_matrix
from tersely.models.shards import whole


class Stacked:
    """Some of the model's tensors, stacked along their rows on the device.

    Frozen tensors are read once. If the learner holds them in the same form, the two share one copy.
    """

    def __init__(self, names: Sequence[str], weights: PlainWeights, device: torch.device, dtype: torch.dtype):
        self._names = names
        parts = [weights.stored(name) for name in names]
        self._frozen = not any(part.requires_grad for part in parts)
        self._sizes = [len(part) for part in parts]
        alike = all(not isinstance(p, DTensor) and (p.device, p.dtype) == (device, dtype) for p in parts)
        shares = self._frozen and alike and len(set(names)) == len(names)
        if shares and len(parts) == 1:
            self.tensor = parts[0].detach()
            return
        self.tensor = torch.empty((sum(self._sizes), *parts[0].shape[1:]), dtype=dtype, device=device)
        self._fill(weights)
        for part, own in zip(parts, self.tensor.split(self._sizes), strict=True) if shares else ():
            part.data = own

    def load(self, weights: PlainWeights) -> None:
        if not self._frozen:
            self._fill(weights)

    def _fill(self, weights: PlainWeights) -> None:
        for name, own in zip(self._names, self.tensor.split(self._sizes), strict=True):
            stored = whole(weights.stored(name).detach()).to(own.device)
            own.copy_(round_matrix(name, stored, own.dtype) if own.ndim == 2 else stored)


class FusedLinear:
    """Linear layers with one input, as one matmul. Adapters stay apart, so the frozen weights stay shared."""

    def __init__(self, layers: Sequence[str], weights: PlainWeights, hardware: Hardware) -> None:
        self._names, biases = ([f"{layer}.{key}" for layer in layers] for key in ("weight", "bias"))
        self._weight = Stacked(self._names, weights, hardware.device, hardware.dtype)
        self._bias = (
            Stacked(biases, weights, hardware.device, hardware.dtype) if biases[0] in weights else None
        )
        self._adapter = self._fused_adapter(weights)

    def __call__(self, inputs: Tensor) -> Tensor:
        bias = self._bias.tensor if self._bias else None
        return adapted_linear(inputs, self._weight.tensor, bias, self._adapter)

    def load(self, weights: PlainWeights) -> None:
        for stacked in filter(None, (self._weight, self._bias)):
            stacked.load(weights)
        for own, new in zip(self._adapter or (), self._fused_adapter(weights) or (), strict=True):
            own.copy_(new)

    def _fused_adapter(self, weights: PlainWeights) -> tuple[Tensor, Tensor] | None:
        if not (adapters := list(filter(None, map(weights.adapter, self._names)))):
            return None
        down = torch.cat([adapter.down for adapter in adapters])
        up = torch.block_diag(*(adapter.up * adapter.scale for adapter in adapters))
        return down.to(self._weight.tensor), up.to(self._weight.tensor)
