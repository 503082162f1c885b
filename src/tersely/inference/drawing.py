"""Drawing the next token from the logits, in plain torch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tersely.inference.settings import Sampling

NOT_FINITE = "The model's logits are not finite: its weights are damaged or diverged."

_TILE = 256  # tokens


def draw_tokens(logits: Tensor, uniforms: Sequence[float], sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Draw a token from each row of logits, and return the tokens and their log-probs.

    A log-prob is taken after the temperature, and before top-k, top-p and min-p. Each row brings its own
    random number from [0, 1) in `uniforms`, so a response does not depend on the rest of its batch.

    Raises:
        FloatingPointError: The logits are not finite.
    """
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    probs = logits.softmax(-1)
    if probs[:, 0].isnan().any():
        raise FloatingPointError(NOT_FINITE)
    if sampling.temperature == 0:
        tokens = probs.argmax(-1, keepdim=True)
    else:
        shares = probs.new_tensor([1 - uniform for uniform in uniforms])[:, None]
        tokens = _reach(truncate(probs, sampling) if sampling.truncates else probs, shares)
    return tokens[:, 0], probs.gather(1, tokens)[:, 0].log()


def _reach(masses: Tensor, shares: Tensor) -> Tensor:
    """Find the token at which each row's running sum reaches the given share of the row's total.

    A share lies in (0, 1], so a token of mass 0 is never found. A running sum is slow, so it is first taken
    over the sums of tiles, and then only within the tile that holds the point.
    """
    rows, whole = len(masses), masses.shape[1] // _TILE * _TILE
    tiles = masses[:, :whole].view(rows, -1, _TILE).sum(-1) if whole else masses[:, :0]
    ends = torch.cat([masses.new_zeros(rows, 1), tiles, masses[:, whole:].sum(-1, keepdim=True)], 1).cumsum(1)
    points = shares * ends[:, -1:]
    tile = torch.searchsorted(ends, points).clamp_(1, ends.shape[1] - 1) - 1
    tokens = tile * _TILE + torch.arange(_TILE, device=masses.device)
    inside = masses.gather(1, tokens.clamp(max=masses.shape[1] - 1)) * (tokens < masses.shape[1])
    running = inside.cumsum(1)
    # The two sums round differently, so the point may lie just past the tile's end.
    place = torch.searchsorted(running, torch.minimum(points - ends.gather(1, tile), running[:, -1:]))
    return tile * _TILE + place


def truncate(probs: Tensor, sampling: Sampling) -> Tensor:
    """Zero the tokens that may not be drawn: top-k, then top-p, then min-p, in transformers' order."""
    if sampling.top_k:
        floor = probs.topk(min(sampling.top_k, probs.shape[1])).values[:, -1:]
        probs = probs * (probs >= floor)
    if sampling.top_p < 1:
        wanted = sampling.top_p * probs.sum(-1, keepdim=True)
        ranked = probs.topk(min(_TILE, probs.shape[1])).values  # mostly enough, and far quicker than a sort
        if (ranked.sum(-1, keepdim=True) < wanted).any():
            ranked = probs.sort(descending=True).values
        last = torch.searchsorted(ranked.cumsum(-1), wanted).clamp_(max=ranked.shape[1] - 1)
        probs = probs * (probs >= ranked.gather(1, last))
    if sampling.min_p:
        probs = probs * (probs >= sampling.min_p * probs.amax(-1, keepdim=True))
    return probs
