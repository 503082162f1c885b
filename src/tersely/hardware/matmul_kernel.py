"""Calling the CPU's matmul kernel, matmul_kernel.c. Each function gives None where that cannot serve."""

from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from tersely.hardware.c_kernels import build_kernel

_SOURCE = Path(__file__).with_suffix(".c")
# The kernel streams whole cache lines, and a tile has up to so many packed and streamed rows.
_LINE_BYTES, _PANEL, _TILE = 64, 32, 12
_PACKED_AT_ONCE = 256  # rows, which should stay in the processor's cache
_FEW_FOR_AMX = 16  # inputs


def multiply_few(inputs: Tensor, weight: Tensor) -> Tensor | None:
    """Compute inputs @ weight.T in fp32. It is fast from one row on, since the weight is only read."""
    if not (_suits(inputs, weight) and _can_stream(weight)):
        return None
    if kernel := _load(inputs.dtype, weight.dtype, many=False, transposed=False):
        outputs = torch.empty(len(inputs), len(weight), dtype=torch.float32)
        return _run(kernel, inputs.contiguous(), weight, outputs, outputs.stride(0), adds=False)
    return None


def multiply_many(inputs: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor | None:
    """Compute inputs @ weight.T in the inputs' dtype, or add it to a dense `addend` in place, rounding once.

    The weight may be transposed.
    """
    inputs, transposed = inputs.contiguous(), weight.stride(1) != 1
    dense = (weight.T if transposed else weight).is_contiguous()
    if not (_suits(inputs, weight) and _can_stream(inputs) and dense and len(weight) % _PANEL == 0):
        return None
    if kernel := _load(weight.dtype, inputs.dtype, many=True, transposed=transposed):
        outputs = inputs.new_empty(len(inputs), len(weight)) if addend is None else addend
        return _run(kernel, weight, inputs, outputs, 1, adds=addend is not None)
    return None


def _suits(inputs: Tensor, weight: Tensor) -> bool:
    narrow, wide = torch.bfloat16, torch.float32
    if not (inputs.is_cpu and weight.is_cpu and inputs.shape[1] == weight.shape[1]):
        return False
    if inputs.dtype == narrow:
        return weight.dtype == narrow and (len(inputs) <= _FEW_FOR_AMX or not _has_amx())
    return inputs.dtype == wide and weight.dtype in (narrow, wide)


def _can_stream(matrix: Tensor) -> bool:
    whole_lines = matrix.shape[1] * matrix.itemsize % _LINE_BYTES == 0
    return len(matrix) >= _TILE and whole_lines and matrix.is_contiguous()


@cache
def _has_amx() -> bool:
    """Tell whether the processor has Intel's matrix unit. Only the library uses it, and then it is faster."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@cache
def _load(
    packed: torch.dtype, streamed: torch.dtype, *, many: bool, transposed: bool
) -> Callable[..., None] | None:
    narrow = {"BF16_PACKED": packed == torch.bfloat16, "BF16_STREAMED": streamed == torch.bfloat16}
    if (library := build_kernel(_SOURCE, **narrow, MANY_INPUTS=many, TRANSPOSED=transposed)) is None:
        return None
    library.multiply.argtypes = [*[c_void_p] * 4, *[c_int64] * 5, c_int, c_int]
    library.multiply.restype = None
    return library.multiply


def _run(
    kernel: Callable[..., None], packed: Tensor, streamed: Tensor, outputs: Tensor, step: int, *, adds: bool
) -> Tensor:
    """Fill `outputs`, in which the results of one packed row lie `step` entries after those of the last."""
    (rows, depth), (across, down) = packed.shape, packed.stride()
    stride = depth if down == 1 else down  # torch may give a single row any stride
    dtype = packed.dtype if packed.dtype == streamed.dtype else torch.float32
    panels = torch.empty(min(rows, _PACKED_AT_ONCE) + _PANEL, depth, dtype=dtype)
    sizes = stride, len(streamed), depth * streamed.itemsize // 4, outputs.shape[1]
    for first in range(0, rows, _PACKED_AT_ONCE):
        kernel(
            packed.data_ptr() + first * across * packed.itemsize,
            streamed.data_ptr(),
            outputs.data_ptr() + first * step * outputs.itemsize,
            panels.data_ptr(),
            min(rows - first, _PACKED_AT_ONCE),
            *sizes,
            adds,
            torch.get_num_threads(),
        )
    return outputs
