"""A linear layer for inference, with its weight stored the way the device multiplies fastest."""

import platform
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.hardware.device import Hardware

_TYPICAL_ROWS = 64


class Projection:
    """A linear layer that holds its own copy of the weight.

    A CPU matmul first rearranges its weight into blocks, which for a few rows costs more than the matmul
    itself. oneDNN lets that be done once.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, hardware: Hardware) -> None:
        self._dtype = hardware.dtype
        self._packed = _can_pack(hardware)
        self._weight = weight.to(hardware.device, hardware.dtype, copy=not self._packed)
        self._bias = None if bias is None else bias.to(hardware.device, hardware.dtype, copy=True)
        if self._packed:
            self._weight = torch.ops.mkldnn._reorder_linear_weight(self._weight.detach(), _TYPICAL_ROWS)

    def __call__(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._dtype)
        if not self._packed:
            return F.linear(inputs, self._weight, self._bias)
        outputs: Tensor = torch.ops.mkldnn._linear_pointwise(inputs, self._weight, self._bias, "none", [], "")
        return outputs


@cache
def _can_pack(hardware: Hardware) -> bool:
    """Try oneDNN's packed matmul, which is private to torch and needs certain instructions."""
    if hardware.device.type != "cpu" or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight = torch.arange(64, dtype=hardware.dtype).view(8, 8)
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
        found = torch.ops.mkldnn._linear_pointwise(torch.eye(8).to(weight), packed, weight[0], "none", [], "")
    except (AttributeError, RuntimeError):
        return False
    return torch.equal(found, weight.T + weight[0])
