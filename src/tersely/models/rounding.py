"""Dithered rounding of fp32 weights to bf16, so that small updates show in the rounded model.

A bf16 checkpoint's weights sit in the middle of their rounding intervals. Rounded to nearest, none would
change until training had moved it by half an interval, which takes tens of steps. So each weight gets a
fixed random offset within its interval, and is then rounded towards zero. An update of 1% of an interval
tips 1% of the weights, and the rounded model follows the fp32 one on average. A bf16 value stays as it is.

The offsets depend on a matrix's name and shape alone. Every sampler, learner and rank, a resumed run, and an
evaluation of the saved model therefore round alike, and the fp32 weights never hold an offset.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tersely.core.seeds import derive_seed
from tersely.hardware.device import upload

_DROPPED_BITS = 16


class Dither(NamedTuple):
    """These are a matrix's rounding offsets. An entry's offset is its row's number XOR its column's.

    Such offsets are uniform and pairwise independent, so the rounding errors in a matmul add up as
    independent ones would, and they take next to no memory.
    """

    rows: Tensor
    columns: Tensor

    @classmethod
    def of(cls, name: str, shape: Sequence[int], device: torch.device) -> "Dither":
        generator = torch.Generator().manual_seed(derive_seed("dither", name))
        rows, columns = (
            torch.randint(1 << _DROPPED_BITS, size, generator=generator, dtype=torch.int32)
            for size in ((*shape[:-1], 1), (shape[-1],))
        )
        return cls(upload(rows, device), upload(columns, device))


def round_matrix(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Round a weight to `dtype` with the offsets of its `name`. If it has that dtype, return it as it is."""
    if dtype != torch.bfloat16 or weight.dtype == dtype:
        return weight.to(dtype)
    return _round(weight.float(), *Dither.of(name, weight.shape, weight.device))


def round_stochastically(name: str, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Return any tensor rounded to `dtype` for saving, with the offsets of its `name`.

    In bf16, a matrix comes out just as its matmul read it in training.
    """
    if dtype not in (torch.bfloat16, torch.float16) or weight.dtype == dtype:
        return weight.to(dtype)
    exact = torch.atleast_1d(weight.float())
    rows, columns = Dither.of(name, exact.shape, exact.device)
    if dtype == torch.bfloat16:
        return _round(exact, rows, columns).view(weight.shape)
    # fp16 is no prefix of fp32's bits, but its own bits still count its magnitudes in order.
    nearest = exact.half()
    inner = nearest.view(torch.int16) - (nearest.float().abs() > exact.abs()).to(torch.int16)
    low, high = (bits.view(torch.float16).float() for bits in (inner, inner + 1))
    outwards = (exact - low) / (high - low) + (rows ^ columns) / (1 << _DROPPED_BITS) >= 1
    rounded: Tensor = (inner + outwards).view(torch.float16)
    return rounded.where(nearest.isfinite(), nearest).view(weight.shape)


def round_trainable(weight: Tensor, dither: Dither) -> Tensor:
    """Round an fp32 weight to bf16, and pass its gradient straight through."""
    rounded: Tensor = _StraightThrough.apply(weight, *dither)  # type: ignore[no-untyped-call]
    return rounded


def _round(weight: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    bits = (rows ^ columns).add_(weight.detach().view(torch.int32))
    return bits.bitwise_and_(-1 << _DROPPED_BITS).view(torch.float32).to(torch.bfloat16)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, weight: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        return _round(weight, rows, columns)

    @staticmethod
    def backward(_: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient.float(), None, None
