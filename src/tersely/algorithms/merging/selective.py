"""Update-selective merging (DLER, arXiv 2510.15110): base + scale * the largest entries of the update."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor

from tersely.algorithms.merging.settings import MergeSettings
from tersely.errors import InputError
from tersely.models.saved.entries import LazyTensor, pieces

_DIGIT_BITS = 16


class Cutoff:
    """Picks exactly the `keep` share of the entries that are largest in magnitude; of equals, the first.

    Magnitudes order as their bits do, so two passes that count 16 bits each find the cutoff without sorting.
    """

    def __init__(self, read: Callable[[], Iterable[Tensor]], keep: float) -> None:
        self._bits, self._ties = -1, 0
        if keep == 1:
            return
        counts = _count(_magnitude_bits(piece) >> _DIGIT_BITS for piece in read())
        high, wanted = _descend(counts, round(keep * int(counts.sum())))
        high = min(high, (1 << _DIGIT_BITS - 1) - 1)  # above that is the sign bit
        matching = (bits[bits >> _DIGIT_BITS == high] for bits in map(_magnitude_bits, read()))
        low, self._ties = _descend(_count(bits - (high << _DIGIT_BITS) for bits in matching), wanted)
        self._bits = high << _DIGIT_BITS | low

    def mask(self, piece: Tensor) -> Tensor:
        """Mark the entries of a piece that are kept. Call it once for each piece, in order."""
        bits = _magnitude_bits(piece)
        kept = bits > self._bits
        if self._ties:
            ties = (bits == self._bits).nonzero()[: self._ties, 0]
            kept[ties] = True
            self._ties -= len(ties)
        return kept.view(piece.shape)


class SelectiveMerge:
    """Computes a merged model one tensor at a time. `changed` counts the entries taken from the update."""

    def __init__(
        self, base: Mapping[str, LazyTensor], trained: Mapping[str, LazyTensor], settings: MergeSettings
    ) -> None:
        self.changed = 0
        self._base, self._trained = base, trained
        self._keep, self._scale = settings.keep, settings.scale
        self._shared = None if settings.per_tensor else self._cutoff(list(trained))

    def tensor(self, key: str) -> Tensor:
        """Compute one merged tensor. Call it once for each key."""
        entry = self._trained[key]
        if not entry.floating:
            return entry.read()
        cutoff = self._shared or self._cutoff([key])
        merged = torch.empty(entry.shape or (1,), dtype=torch.float32)
        for rows, start, update in self._pieces(key):
            update *= cutoff.mask(update)
            self.changed += int(update.count_nonzero())
            merged[rows] = start + self._scale * update
        return merged.view(entry.shape)

    def _cutoff(self, keys: list[str]) -> Cutoff:
        floating = [key for key in keys if self._trained[key].floating]
        return Cutoff(lambda: (update for key in floating for *_, update in self._pieces(key)), self._keep)

    def _pieces(self, key: str) -> Iterator[tuple[slice, Tensor, Tensor]]:
        for rows in pieces(self._trained[key].shape):
            start = self._base[key].read(rows).float()
            update = self._trained[key].read(rows).float() - start
            if not update.isfinite().all():
                raise InputError(f"The tensor '{key}' is not finite. Merge an earlier checkpoint.")
            yield rows, start, update


def _magnitude_bits(piece: Tensor) -> Tensor:
    return piece.abs().flatten().view(torch.int32)


def _count(digits: Iterable[Tensor]) -> Tensor:
    counts = torch.zeros(1 << _DIGIT_BITS, dtype=torch.int64)
    for piece in digits:
        counts += piece.bincount(minlength=len(counts))
    return counts


def _descend(counts: Tensor, wanted: int) -> tuple[int, int]:
    """Find the digit at which the `wanted` largest entries end, and how many of them have that digit."""
    from_top = counts.flip(0).cumsum(0)
    index = int(torch.searchsorted(from_top, wanted))
    digit = len(counts) - 1 - index
    return digit, wanted - int(from_top[index] - counts[digit])
