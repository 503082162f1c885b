"""One decoding step's attention over the pages, in plain torch, for any device.

Each page is attended on its own, in one batched product, and a row's pages are then merged by their
log-sum-exp. So rows of any lengths share a batch, and only the unfilled end of a last page is read in vain.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from tersely.engines.pages import PAGE, Pages


class _PageReader:
    """Attends every page of a pool for the rows that read it. A piece is one page read by one row."""

    def __init__(self, pages: Pages, readers: Mapping[Hashable, Sequence[int]], heads: int) -> None:
        self._keys = pages.keys[:, : len(pages.owners)].flatten(1, 2)
        self._values = pages.values[:, : len(pages.owners)].flatten(1, 2)
        device, kv_heads = pages.memory.device, pages.memory.shape[3]
        width = max(map(len, readers.values()))
        padded = {owner: [*rows, *[-1] * (width - len(rows))] for owner, rows in readers.items()}
        rows = np.array([padded.get(owner, [-1] * width) for owner in pages.owners])

        # Pieces are laid out [page, kv head, reader, query head within the kv head].
        head = np.arange(heads).reshape(1, kv_heads, 1, -1)
        reader = rows[:, None, :, None]
        self.targets: NDArray[np.int64] = np.where(reader < 0, -1, reader * heads + head).ravel()
        self._queries = torch.from_numpy(self.targets.clip(min=0)).to(device)
        unfilled = np.arange(PAGE) >= np.repeat(pages.filled, kv_heads)[:, None, None]
        self._mask = torch.from_numpy(np.where(unfilled, -np.inf, 0).astype(np.float32)).to(device)

    def attend(self, layer: int, queries: Tensor) -> tuple[Tensor, Tensor]:
        """Each piece's mixed values and the log-sum-exp of its scores."""
        keys, values = self._keys[layer], self._values[layer]
        head_size = keys.shape[-1]
        queries = queries.index_select(0, self._queries).view(len(keys), -1, head_size)
        scores = torch.baddbmm(self._mask, queries, keys.mT, alpha=head_size**-0.5)
        weights = scores.softmax(-1)
        log_sum = scores.amax(-1) - weights.amax(-1).log_()  # spares a second exponential
        return torch.bmm(weights, values).flatten(0, 1), log_sum.flatten()


class PlainAttention:
    """Attention for one new token a row. Row i owns pages as `rows[i]` and reads those of `prompts[i]`."""

    def __init__(
        self,
        prompt_pages: Pages,
        response_pages: Pages,
        prompts: Sequence[Hashable],
        rows: Sequence[Hashable],
        heads: int,
    ) -> None:
        self._response_pages = response_pages
        self._slots = response_pages.extend(rows)
        groups: dict[Hashable, list[int]] = {}
        for index, prompt in enumerate(prompts):
            groups.setdefault(prompt, []).append(index)
        self._readers = (
            _PageReader(prompt_pages, groups, heads),
            _PageReader(response_pages, {row: [index] for index, row in enumerate(rows)}, heads),
        )
        table = _pieces_by_target(np.concatenate([reader.targets for reader in self._readers]))
        pieces = torch.from_numpy(table).to(response_pages.memory.device)
        self._pieces, self._absent = pieces.clamp(min=0), pieces < 0

    def __call__(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        self._response_pages.write(layer, self._slots, keys, values)
        by_head = queries.flatten(0, 1)
        mixed, log_sums = zip(*(reader.attend(layer, by_head) for reader in self._readers), strict=True)
        shares = torch.cat(log_sums).take(self._pieces).masked_fill_(self._absent, -torch.inf).softmax(-1)
        merged = F.embedding_bag(self._pieces, torch.cat(mixed), per_sample_weights=shares, mode="sum")
        return merged.view(queries.shape)


def _pieces_by_target(targets: NDArray[np.int64]) -> NDArray[np.int64]:
    """Invert `targets`: row t lists the pieces whose target is t, padded with -1."""
    pieces = np.argsort(targets, kind="stable")[np.count_nonzero(targets < 0) :]
    counts = np.bincount(targets[pieces])
    table = np.full((len(counts), counts.max()), -1)
    table[np.arange(counts.max()) < counts[:, None]] = pieces
    return table
