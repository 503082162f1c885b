"""Log-probs and entropies from hidden states, by Triton kernels that see a few rows of logits at a time.

In the kernels, `coldness` is 1 / temperature.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from tersely.hardware.kernels import kernel, tile
from tersely.hardware.matmul import matmul_fp32

_TILE = 4096  # logits


@dataclass(frozen=True)
class Softmax:
    """How the softmax is taken.

    Logits from `vocab_size` on are padding. `rows` is the number of tokens whose logits are in memory at
    once.
    """

    vocab_size: int
    temperature: float
    rows: int


def fused_log_probs(
    hidden: Tensor, head: Tensor, rounded_head: Tensor, targets: Tensor, softmax: Softmax
) -> tuple[Tensor, Tensor]:
    """Compute each row's log-prob of its target, and its entropy.

    The matmuls read `rounded_head` and run in its dtype, and `head` gets their gradient in fp32.
    """
    scores: tuple[Tensor, Tensor] = _FusedLogProbs.apply(hidden, head, rounded_head, targets, softmax)  # type: ignore[no-untyped-call]
    return scores


class _FusedLogProbs(torch.autograd.Function):
    """Computes log-probs chunk by chunk. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _: Tensor, head: Tensor, targets: Tensor, softmax: Softmax
    ) -> tuple[Tensor, Tensor]:
        hidden = hidden.to(head.dtype)
        chosen, entropies, log_totals = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(3))
        rows, columns = tile(min(len(head), _TILE), _TILE)
        shape = 1 / softmax.temperature, softmax.vocab_size, len(head), rows, columns
        per_row = hidden, targets, chosen, entropies, log_totals
        for inputs, *own in zip(*(values.split(softmax.rows) for values in per_row), strict=True):
            _score_rows[(cdiv(len(inputs), rows),)](matmul_fp32(inputs, head.T), *own, len(inputs), *shape)
        ctx.save_for_backward(head, hidden, targets, entropies, log_totals)
        ctx.rows, ctx.shape = softmax.rows, shape
        return chosen, entropies

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor) -> tuple[Tensor | None, ...]:
        head, *saved = ctx.saved_tensors
        per_row = *saved, chosen_grad.contiguous(), entropy_grad.contiguous()
        rows, columns = ctx.shape[-2:]
        hidden_grads, head_grad = [], None
        for inputs, *own in zip(*(values.split(ctx.rows) for values in per_row), strict=True):
            logits_grad = head.new_empty(len(inputs), len(head))
            grid = cdiv(len(inputs), rows), cdiv(len(head), columns)
            _logits_grad[grid](matmul_fp32(inputs, head.T), *own, logits_grad, len(inputs), *ctx.shape)
            hidden_grads.append(matmul_fp32(logits_grad, head))
            if ctx.needs_input_grad[1]:
                part = matmul_fp32(logits_grad.T, inputs)
                head_grad = part if head_grad is None else head_grad.add_(part)
                del part
            del logits_grad  # before the next chunk's is made
        return torch.cat(hidden_grads), head_grad, None, None, None


@kernel("count")
def _score_rows(
    logits: tl.tensor,
    targets: tl.tensor,
    chosen: tl.tensor,
    entropies: tl.tensor,
    log_totals: tl.tensor,
    count: int,
    coldness: float,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Compute a row's log-prob of its target, its entropy and its log-sum-exp, in one read."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < count
    top = tl.full([ROWS], -1e30, tl.float32)
    total, moment = tl.full([ROWS], 0.0, tl.float32), tl.full([ROWS], 0.0, tl.float32)
    for start in range(0, VOCAB, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        raw = tl.load(logits + row[:, None] * STRIDE + column, live[:, None] & (column < STRIDE), 0.0)
        x = tl.where(column < VOCAB, raw * coldness, -1e30)
        new_top = tl.maximum(top, tl.max(x, 1))
        mass, decay = tl.exp(x - new_top[:, None]), tl.exp(top - new_top)
        total, moment = total * decay + tl.sum(mass, 1), moment * decay + tl.sum(mass * x, 1)
        top = new_top
    log_total = top + tl.log(total)
    target = tl.load(logits + row * STRIDE + tl.load(targets + row, live, 0), live, 0.0)
    tl.store(chosen + row, target * coldness - log_total, live)
    tl.store(entropies + row, log_total - moment / total, live)
    tl.store(log_totals + row, log_total, live)


@kernel("count")
def _logits_grad(
    logits: tl.tensor,
    targets: tl.tensor,
    entropies: tl.tensor,
    log_totals: tl.tensor,
    chosen_grads: tl.tensor,
    entropy_grads: tl.tensor,
    out: tl.tensor,
    count: int,
    coldness: float,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the gradient of the logits.

    For tempered logits z, d log p[t] / dz = onehot(t) - p and d entropy / dz = -p * (log p + entropy).
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < count
    at, inside = row * STRIDE + column, live & (column < STRIDE)
    tempered = tl.load(logits + at, inside, 0.0) * coldness
    log_p = tl.where(column < VOCAB, tempered - tl.load(log_totals + row, live, 0.0), 0.0)
    p, onehot = tl.exp(log_p), tl.where(column == tl.load(targets + row, live, 0), 1.0, 0.0)
    grad = tl.load(chosen_grads + row, live, 0.0) * (onehot - p)
    grad -= tl.load(entropy_grads + row, live, 0.0) * p * (log_p + tl.load(entropies + row, live, 0.0))
    tl.store(out + at, tl.where(column < VOCAB, grad * coldness, 0.0), inside)
