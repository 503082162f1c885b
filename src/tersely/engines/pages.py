"""The sampler's keys and values, in pages. A prompt's pages are stored once and read by its whole group."""

from collections.abc import Hashable, Sequence

import torch
from torch import Tensor

from tersely.engines.decoder import Decoder

PAGE = 32  # tokens


class Pages:
    """A pool of pages. Those in use are always the first ones, so attention reads one dense slice."""

    def __init__(self, decoder: Decoder, count: int, device: torch.device, dtype: torch.dtype) -> None:
        shape = (2, decoder.layer_count, count, decoder.kv_heads, PAGE, decoder.head_size)
        self.memory = torch.empty(shape, dtype=dtype, device=device)
        # Keys are stored transposed, which makes the CPU's small products three times faster.
        self.keys = self.memory[0].view(*shape[1:-2], decoder.head_size, PAGE).mT
        self.values = self.memory[1]
        self.owners: list[Hashable] = []
        self.filled: list[int] = []
        self._pages: dict[Hashable, list[int]] = {}

    def of(self, owner: Hashable) -> Sequence[int]:
        return self._pages[owner]

    def extend(self, owners: Sequence[Hashable]) -> tuple[Tensor, Tensor]:
        """Room for one more token for each entry of `owners`: its page, and its place in that page."""
        slots = []
        first_new = len(self.owners)
        for owner in owners:
            pages = self._pages.setdefault(owner, [])
            if not pages or self.filled[pages[-1]] == PAGE:
                pages.append(len(self.owners))
                self.owners.append(owner)
                self.filled.append(0)
            slots.append((pages[-1], self.filled[pages[-1]]))
            self.filled[pages[-1]] += 1
        self.memory[:, :, first_new : len(self.owners)] = 0  # a stale NaN would survive the mask
        page, place = torch.tensor(slots, device=self.memory.device).T
        return page, place

    def write(self, layer: int, slots: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> None:
        page, place = slots
        self.keys[layer][page, :, place] = keys.to(self.memory.dtype)
        self.values[layer][page, :, place] = values.to(self.memory.dtype)

    def release(self, owner: Hashable) -> None:
        for hole in sorted(self._pages.pop(owner, ()), reverse=True):
            moved, filled = self.owners.pop(), self.filled.pop()
            if hole < (last := len(self.owners)):
                self.memory[:, :, hole] = self.memory[:, :, last]
                self.owners[hole], self.filled[hole] = moved, filled
                self._pages[moved][self._pages[moved].index(last)] = hole
