"""Linear layers and matrix products for any device.

On a CPU they use the kernel in matmul.c where that is faster than torch. `multiply_few` and `multiply_many`
call the kernel, and return None where it cannot serve.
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

_SOURCE = Path(__file__).with_suffix(".c")
# The kernel copies ("packs") one matrix into panels, and reads ("streams") the other in whole cache lines.
# One tile of the result has up to _PANEL packed rows and _TILE streamed rows.
_LINE_BYTES, _PANEL, _TILE = 64, 32, 12
_PACKED_AT_ONCE = 256  # rows, which should stay in the processor's cache
_FEW_FOR_AMX = 16  # with more rows of input, torch is faster on a processor that has AMX
_WIDENED_AT_ONCE = 1 << 22  # the most weights that are converted to fp32 at once

LoraMatrices = tuple[Tensor, Tensor]  # an adapter's down matrix, and its scaled up matrix


def adapted_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None, adapter: LoraMatrices | None
) -> Tensor:
    """Apply a linear layer and its LoRA adapter, with gradients, in the dtype of the inputs.

    The adapter's output joins the matmul's fp32 sum. Added to a result that is rounded already, a small one
    would vanish just as a small update of a weight does.
    """
    low_rank = _low_rank(inputs, adapter)
    if inputs.is_cpu and not (weight.requires_grad or torch.compiler.is_compiling()):
        outputs: Tensor = _FrozenLinear.apply(inputs, weight, low_rank)  # type: ignore[no-untyped-call]
    else:
        outputs = F.linear(inputs, weight) if low_rank is None else torch.addmm(low_rank, inputs, weight.T)
    # The bias comes last on every path, so that a model rounds just as its frozen reference does.
    return outputs if bias is None else outputs + bias.to(inputs.dtype)


def fastest_linear(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, adapter: LoraMatrices | None = None
) -> Tensor:
    """Apply a linear layer and its LoRA adapter without gradients, and return fp32.

    It is fast at any number of rows, which decoding needs.
    """
    if (outputs := multiply_few(inputs, weight)) is None:
        return adapted_linear(inputs, weight, bias, adapter).float()
    for term in (_low_rank(inputs, adapter), bias):
        if term is not None:
            outputs += term
    return outputs


def matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply two matrices into an fp32 result that was never rounded to bf16."""
    if left.dtype == right.dtype == torch.float32:
        return left @ right
    if not left.is_cpu:
        return torch.mm(left, right, out_dtype=torch.float32)
    if (product := multiply_few(left, right.T)) is not None:
        return product
    left, columns = left.float(), max(1, _WIDENED_AT_ONCE // len(right))
    if right.stride(0) == 1:  # whichever way it is stored, each piece is one run of memory
        return torch.cat([left @ piece.float() for piece in right.split(columns, dim=1)], dim=1)
    total, rows = left.new_zeros(len(left), right.shape[1]), max(1, _WIDENED_AT_ONCE // right.shape[1])
    for own, piece in zip(left.split(rows, dim=1), right.split(rows), strict=True):
        total.addmm_(own, piece.float())
    return total


class _FrozenLinear(torch.autograd.Function):
    """Multiplies by a frozen weight on a CPU. Autograd would keep a widened copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
        ctx.weight = weight  # not saved, or gradient checkpointing would run this matmul again to get it
        if addend is not None:  # a copy would leave a hole in the heap, which glibc cannot use for the next
            ctx.mark_dirty(addend)
        return _product(inputs, weight, addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        for_inputs, _, for_addend = ctx.needs_input_grad
        inputs_grad = _product(gradient, ctx.weight.T, None) if for_inputs else None
        return inputs_grad, None, gradient if for_addend else None


def _product(inputs: Tensor, weight: Tensor, addend: Tensor | None) -> Tensor:
    if (outputs := multiply_many(inputs, weight, addend)) is not None:
        return outputs
    if inputs.dtype == weight.dtype:
        return inputs @ weight.T if addend is None else addend.addmm_(inputs, weight.T)
    outputs = matmul_fp32(inputs, weight.T)
    return outputs if addend is None else addend.add_(outputs)


def _low_rank(inputs: Tensor, adapter: LoraMatrices | None) -> Tensor | None:
    return None if adapter is None else F.linear(F.linear(inputs, adapter[0]), adapter[1])


def multiply_few(inputs: Tensor, weight: Tensor) -> Tensor | None:
    """Compute inputs @ weight.T in fp32 by the kernel, or return None.

    It is fast even for a single row of inputs, since it reads the weight in place and does not pack it.
    """
    if not (_suits(inputs, weight) and _can_stream(weight)):
        return None
    if kernel := _load(inputs.dtype, weight.dtype, many=False, transposed=False):
        outputs = torch.empty(len(inputs), len(weight), dtype=torch.float32)
        return _run(kernel, inputs.contiguous(), weight, outputs, outputs.stride(0), adds=False)
    return None


def multiply_many(inputs: Tensor, weight: Tensor, addend: Tensor | None = None) -> Tensor | None:
    """Compute inputs @ weight.T in the inputs' dtype by the kernel, or return None.

    With a contiguous `addend`, the product is added to that in place, and the sum is rounded only once. The
    weight may be a transposed view.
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
    """Tell whether the kernel supports these tensors, and is faster than torch for them."""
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
    """Tell whether the processor has Intel's matrix unit, which torch uses and our kernel does not."""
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
    """Call the kernel to fill `outputs`, where the results of successive packed rows are `step` apart."""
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
