"""A linear layer for inference, with its weight stored the way the device multiplies fastest."""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.engines.hardware import Hardware

_TYPICAL_ROWS = 64


class Projection:
    """Holds its own copy of the weight.

    A CPU product first rearranges its weight into blocks, which for a few rows costs more than the product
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


def _can_pack(hardware: Hardware) -> bool:
    return (
        hardware.device.type == "cpu"
        and platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
        and (hardware.dtype == torch.float32 or torch.ops.mkldnn._is_mkldnn_bf16_supported())
    )
