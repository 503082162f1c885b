"""The reverse KL divergence from a teacher over the whole vocabulary, without ever holding all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tersely.hardware.matmul import matmul_fp32

_CHUNK_LOGITS = 1 << 25  # 128 MB in fp32, of which a chunk holds about five


class Predictions(NamedTuple):
    """A model's predictions at some tokens.

    The logits are `states @ head.T`. If `head` is None, then `states` are the logits themselves.
    """

    states: Tensor
    head: Tensor | None

    def log_softmax(self, rows: slice, vocab_size: int, temperature: float) -> Tensor:
        own = self.states[rows]
        logits = own.float() if self.head is None else matmul_fp32(own, self.head.T)
        return (logits[:, :vocab_size] / temperature).log_softmax(-1)


def reverse_kl(
    student: Predictions, weight: Tensor | None, teacher: Predictions, vocab_size: int, temperature: float
) -> Tensor:
    """Compute KL(student || teacher) at each token. `weight` gets the gradient of the student's head."""
    if student.head is None:
        return _divergence((student, teacher), slice(None), vocab_size, temperature)
    divergence: Tensor = _ChunkedKL.apply(*student, weight, *teacher, (vocab_size, temperature))  # type: ignore[no-untyped-call]
    return divergence


def _divergence(sides: tuple[Predictions, ...], rows: slice, size: int, temperature: float) -> Tensor:
    return _terms(*(side.log_softmax(rows, size, temperature) for side in sides)).sum(-1)


def _terms(log_p: Tensor, log_q: Tensor) -> Tensor:
    return log_p.exp() * (log_p - log_q)


def _chunks(states: Tensor, head: Tensor) -> list[slice]:
    size = max(1, _CHUNK_LOGITS // len(head))
    return [slice(start, start + size) for start in range(0, len(states), size)]


class _ChunkedKL(torch.autograd.Function):
    """Computes the divergence chunk by chunk. The backward pass computes each chunk's logits again."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        head: Tensor,
        _: Tensor,
        teacher_states: Tensor,
        teacher_head: Tensor,
        softmax: tuple[int, float],
    ) -> Tensor:
        sides = Predictions(states, head), Predictions(teacher_states, teacher_head)
        divergence = torch.cat([_divergence(sides, rows, *softmax) for rows in _chunks(states, head)])
        ctx.save_for_backward(*sides[0], *sides[1], divergence)
        ctx.softmax = softmax
        return divergence

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, head, *teacher, divergence = ctx.saved_tensors
        sides, (vocab_size, temperature) = (Predictions(states, head), Predictions(*teacher)), ctx.softmax
        states_grad = torch.empty_like(states)
        head_grad = torch.zeros_like(head, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows in _chunks(states, head):
            log_p, log_q = (side.log_softmax(rows, vocab_size, temperature) for side in sides)
            # With tempered logits z: d KL / dz = p * (log p - log q - KL).
            grad = _terms(log_p, log_q.add_(divergence[rows, None])).mul_(upstream[rows, None] / temperature)
            grad = F.pad(grad.to(states.dtype), (0, len(head) - vocab_size))
            states_grad[rows] = matmul_fp32(grad, head)
            if head_grad is not None:
                head_grad += matmul_fp32(grad.T, states[rows])
        return states_grad, None, head_grad, None, None, None
