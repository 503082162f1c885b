"""What the Triton kernels of the sampler and the learner share."""

from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor


def kernel(*varying: str) -> Callable[[Callable[..., Any]], Any]:
    """Make a Triton kernel that is not compiled again for other values of the `varying` arguments.

    One binary then serves every batch size and layer, so the start-up check runs the very code that trains.
    """
    decorator: Callable[[Callable[..., Any]], Any] = triton.jit(do_not_specialize=varying)
    return decorator


def tile(columns: int, entries: int = 2048) -> tuple[int, int]:
    """Choose the rows and columns of one program's tile: whole rows, and about `entries` in all."""
    padded: int = triton.next_power_of_2(columns)
    return max(1, entries // padded), padded


def matmul_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply in the operands' dtype, into a result that is never rounded to it."""
    if left.is_cpu or left.dtype == torch.float32:
        return left.float() @ right.float()
    return torch.mm(left, right, out_dtype=torch.float32)
