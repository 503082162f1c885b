"""Log-probs of chosen tokens from hidden states, without ever holding all the logits."""

from typing import Any

import torch
from torch import Tensor

from tersely.hardware.matmul import fastest_linear, matmul_fp32

_CHUNK_LOGITS = 1 << 26  # 256 MB in fp32


def chunked_log_probs(
    hidden: Tensor, head: Tensor, rounded_head: Tensor, targets: Tensor, *, entropy: bool
) -> tuple[Tensor, Tensor | None]:
    """Compute log softmax(hidden @ head.T) at `targets`, and each row's entropy if asked.

    The matmuls read `rounded_head` and run in the dtype of `hidden`, and `head` gets their gradient in fp32.
    """
    arguments = hidden, head, rounded_head, targets, entropy
    scores: tuple[Tensor, Tensor | None] = _ChunkedLogProbs.apply(*arguments)  # type: ignore[no-untyped-call]
    return scores


def _chunks(rows: int, vocab_size: int) -> list[slice]:
    """Divide the rows into chunks. The last is a full one, since the backward pass reuses its log-probs."""
    size = max(1, _CHUNK_LOGITS // vocab_size)
    return [slice(max(0, end - size), end) for end in reversed(range(rows, 0, -size))]


def _log_softmax(hidden: Tensor, head: Tensor) -> Tensor:
    logits = fastest_linear(hidden, head)
    return torch.log_softmax(logits, -1, out=logits)


class _ChunkedLogProbs(torch.autograd.Function):
    """Computes log-probs chunk by chunk. The backward pass computes all but the last chunk again."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, _: Tensor, head: Tensor, targets: Tensor, with_entropy: bool
    ) -> tuple[Tensor, Tensor | None]:
        chosen = torch.empty(len(hidden), device=hidden.device)
        entropy = torch.empty_like(chosen) if with_entropy else None
        for rows in _chunks(len(hidden), len(head)):
            ctx.last = None
            ctx.last = _log_softmax(hidden[rows], head)
            chosen[rows] = ctx.last.gather(1, targets[rows, None])[:, 0]
            if entropy is not None:
                entropy[rows] = -ctx.last.exp().mul_(ctx.last).sum(-1)
        ctx.save_for_backward(hidden, head, targets, entropy)
        return chosen, entropy

    @staticmethod
    def backward(ctx: Any, chosen_grad: Tensor, entropy_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, head, targets, entropy = ctx.saved_tensors
        hidden_grad = torch.empty_like(hidden)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        for rows in reversed(_chunks(len(hidden), len(head))):
            log_probs = _log_softmax(hidden[rows], head) if ctx.last is None else ctx.last
            ctx.last = None
            # With logits z: d log p[t] / dz = onehot(t) - p, and d entropy / dz = -p * (log p + entropy).
            factor = -chosen_grad[rows, None]
            if entropy_grad is not None:
                factor = (log_probs + entropy[rows, None]).mul_(-entropy_grad[rows, None]).add_(factor)
            logits_grad = log_probs.exp_().mul_(factor)
            logits_grad = logits_grad.scatter_add_(1, targets[rows, None], chosen_grad[rows, None]).to(hidden)
            widens = head.dtype != hidden.dtype
            hidden_grad[rows] = matmul_fp32(logits_grad, head) if widens else logits_grad @ head
            if head_grad is not None and head.dtype == torch.float32:
                head_grad.addmm_(logits_grad.T, hidden[rows])
            elif head_grad is not None:
                head_grad += logits_grad.T @ hidden[rows]
            del log_probs, logits_grad
        return hidden_grad, head_grad, None, None, None
