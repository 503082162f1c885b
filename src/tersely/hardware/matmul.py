"""Matmuls that read a weight as it is stored, so that no second copy of it is needed.

A CPU without a bf16 unit computes in fp32, and its weights may still be bf16. They are then widened as they
are read, which changes no value and halves their memory.
"""

from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.hardware.c_kernels import build_kernel

_SOURCE = Path(__file__).with_name("matmul_kernel.c")
# The kernel reads a weight by whole cache lines, and its tiles have up to so many rows and columns.
_LINE_BYTES, _TILE_ROWS, _TILE_COLUMNS = 64, 16, 12
_ROWS_A_CALL = 256  # the inputs of one call should stay in the processor's cache
_WIDENED_AT_ONCE = 1 << 22  # weights

LoraMatrices = tuple[Tensor, Tensor]  # an adapter's down matrix, and its scaled up matrix


def adapted_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, adapter: LoraMatrices | None
) -> Tensor:
    """Apply a linear layer and its LoRA adapter, with gradients, in the dtype of the inputs.

    The adapter's output joins the matmul's fp32 sum. Added to a result that is rounded already, a small one
    would vanish just as a small update of a weight does.
    """
    bias = None if bias is None else bias.to(inputs.dtype)
    if weight.dtype != inputs.dtype:
        low_rank = _low_rank(inputs, adapter)  # first, so that computing it again need not run the rest
        return _add(_FrozenLinear.apply(inputs, weight), low_rank, bias)  # type: ignore[no-untyped-call]
    if (low_rank := _low_rank(inputs, adapter)) is None:
        return F.linear(inputs, weight, bias)
    outputs = torch.addmm(low_rank, inputs, weight.T)
    return outputs if bias is None else outputs + bias


def fastest_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, adapter: LoraMatrices | None = None
) -> Tensor:
    """Apply the same layer without gradients, into an fp32 result. It is fast at any number of rows."""
    if kernel := _kernel_for(inputs, weight):
        return _add(_run_kernel(kernel, inputs, weight), _low_rank(inputs, adapter), bias)
    return adapted_linear(inputs, weight, bias, adapter).float()


def matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices into an fp32 result that was never rounded to bf16."""
    if left.dtype == right.dtype == torch.float32:
        return left @ right
    if not left.is_cpu:
        return torch.mm(left, right, out_dtype=torch.float32)
    if kernel := _kernel_for(left, right.T):
        return _run_kernel(kernel, left, right.T)
    left, columns = left.float(), max(1, _WIDENED_AT_ONCE // len(right))
    if right.stride(0) == 1:  # whichever way it is stored, each piece is one run of memory
        return torch.cat([left @ piece.float() for piece in right.split(columns, dim=1)], dim=1)
    total, rows = left.new_zeros(len(left), right.shape[1]), max(1, _WIDENED_AT_ONCE // right.shape[1])
    for own, piece in zip(left.split(rows, dim=1), right.split(rows), strict=True):
        total.addmm_(own, piece.float())
    return total


class _FrozenLinear(torch.autograd.Function):
    """Multiplies fp32 inputs by a bf16 weight. Autograd would keep a widened copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor) -> Tensor:
        ctx.weight = weight
        return matmul_fp32(inputs, weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return matmul_fp32(gradient, ctx.weight), None


def _low_rank(inputs: Tensor, adapter: LoraMatrices | None) -> Tensor | None:
    return None if adapter is None else F.linear(F.linear(inputs, adapter[0]), adapter[1])


def _add(outputs: Tensor, *terms: Tensor | None) -> Tensor:
    for term in terms:
        if term is not None:
            outputs += term
    return outputs


def _kernel_for(inputs: Tensor, weight: Tensor) -> Callable[..., None] | None:
    columns, depth = weight.shape
    suits = columns >= _TILE_COLUMNS and depth * weight.itemsize % _LINE_BYTES == 0
    if not (inputs.is_cpu and suits and weight.is_contiguous() and inputs.shape[1] == depth):
        return None
    if inputs.dtype == torch.bfloat16 and len(inputs) > _TILE_ROWS and _has_matrix_unit():
        return None
    return _load_kernel(inputs.dtype, weight.dtype)


@cache
def _has_matrix_unit() -> bool:
    """Tell whether the processor has AMX. Only the library uses that, and so it wins beyond a few rows."""
    return bool(torch.cpu.get_capabilities().get("amx_bf16"))


@cache
def _load_kernel(inputs: torch.dtype, weight: torch.dtype) -> Callable[..., None] | None:
    narrow, wide = torch.bfloat16, torch.float32
    if (inputs, weight) not in ((narrow, narrow), (wide, narrow), (wide, wide)):
        return None
    library = build_kernel(_SOURCE, BF16_INPUTS=inputs == narrow, BF16_WEIGHT=weight == narrow)
    if library is None:
        return None
    library.multiply.argtypes = [*[c_void_p] * 4, *[c_int64] * 3, c_int]
    library.multiply.restype = None
    return library.multiply


def _run_kernel(kernel: Callable[..., None], inputs: Tensor, weight: Tensor) -> Tensor:
    inputs, (rows, depth), columns = inputs.contiguous(), inputs.shape, len(weight)
    outputs = torch.empty(rows, columns, dtype=torch.float32)
    panels = inputs.new_empty(min(rows, _ROWS_A_CALL) + _TILE_ROWS, depth)
    for first in range(0, rows, _ROWS_A_CALL):
        kernel(
            inputs.data_ptr() + first * depth * inputs.itemsize,
            weight.data_ptr(),
            outputs.data_ptr() + first * columns * outputs.itemsize,
            panels.data_ptr(),
            min(rows - first, _ROWS_A_CALL),
            columns,
            depth * weight.itemsize // 4,
            torch.get_num_threads(),
        )
    return outputs
