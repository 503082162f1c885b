"""Matmuls that read a weight as it is stored, so that no second copy of it is needed.

A CPU without a bf16 unit computes in fp32, and its weights may still be bf16. They are then widened as they
are read, which changes no value and halves their memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.hardware.matmul_kernel import multiply_few, multiply_many

_WIDENED_AT_ONCE = 1 << 22  # weights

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
    """Apply the same layer without gradients, into an fp32 result. It is fast at any number of rows."""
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
