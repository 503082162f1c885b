"""Drawing the next token."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tersely.inference.settings import Sampling

NOT_FINITE = "The model's logits are not finite: its weights are damaged or diverged."


def draw_tokens(logits: Tensor, uniforms: Sequence[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw a token for each row, and its log-prob after temperature and before any truncation.

    Each row brings its own number from [0, 1), so a response does not depend on its neighbours.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = logits.softmax(-1)
    if sampling.temperature == 0:
        tokens = probs.argmax(-1, keepdim=True)
    else:
        cumulative = (truncate(probs, sampling) if sampling.truncates else probs).cumsum(-1)
        # A point in (0, total] cannot land on a token of probability 0.
        points = probs.new_tensor([1 - uniform for uniform in uniforms])[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, points)
    if probs[:, 0].isnan().any():
        raise FloatingPointError(NOT_FINITE)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero the tokens that may not be drawn: top-k, then top-p, then min-p, in transformers' order."""
    if sampling.top_k:
        floor = probs.topk(min(sampling.top_k, probs.shape[1])).values[:, -1:]
        probs = probs * (probs >= floor)
    if sampling.top_p < 1:
        ranked = probs.sort(descending=True).values
        cumulative = ranked.cumsum(-1)
        last = torch.searchsorted(cumulative, sampling.top_p * cumulative[:, -1:])
        probs = probs * (probs >= ranked.gather(1, last))
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    return probs
