"""Which blocks of the KV cache hold which tokens. The cache's tensors belong to the model runner."""

from __future__ import annotations

import heapq
import math
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from tersely.inference.sampler import Completion
    from tersely.models.prefix_tree import Ids


@dataclass(eq=False)
class CachedPrompt:
    """A prompt's blocks, which all its responses read. `hidden` is its last hidden state, once prefilled."""

    ids: Ids
    blocks: list[int]
    readers: int = 0
    hidden: Tensor | None = None


@dataclass(eq=False)
class Running:
    """A response in the batch. Its own tokens start in a new block, since its prompt's last one is shared.

    Between steps, its blocks hold all its tokens but the latest, which is the next step's input.
    """

    completion: Completion
    prompt: CachedPrompt
    blocks: list[int] = field(default_factory=list)

    @property
    def block_table(self) -> list[int]:
        return self.prompt.blocks + self.blocks

    @property
    def position(self) -> int:
        """The position of the latest token."""
        return len(self.prompt.ids) + len(self.completion.token_ids) - 1


class BlockManager:
    """Gives out blocks as sequences grow, and keeps one copy of each prompt for as long as it is read."""

    def __init__(self, count: int, block_size: int) -> None:
        self.block_size = block_size
        self._free = list(range(count))  # a heap: a CPU never pays for the pages of blocks that stay unused
        self._prompts: dict[Ids, CachedPrompt] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def for_prompt(self, ids: Ids) -> int:
        """Count the blocks that this prompt would take, which is none if it is cached."""
        return 0 if ids in self._prompts else math.ceil(len(ids) / self.block_size)

    def for_response(self, completion: Completion, more: int) -> int:
        """Count the blocks that a response fills once it has drawn `more` tokens, or reached its limit."""
        return math.ceil((len(completion.token_ids) + min(more, completion.room) - 1) / self.block_size)

    def lacking(self, sequence: Running, more: int) -> int:
        return max(0, self.for_response(sequence.completion, more) - len(sequence.blocks))

    def allocate(self, completion: Completion) -> Running:
        """Give a response the blocks that its prefill writes."""
        ids = completion.request.prompt_ids
        if ids not in self._prompts:
            self._prompts[ids] = CachedPrompt(ids, self._take(self.for_prompt(ids)))
        self._prompts[ids].readers += 1
        return Running(completion, self._prompts[ids], self._take(self.for_response(completion, 1)))

    def grow(self, sequence: Running, more: int) -> None:
        sequence.blocks += self._take(self.lacking(sequence, more))

    def release(self, sequence: Running) -> None:
        sequence.prompt.readers -= 1
        unread = [] if sequence.prompt.readers else self._prompts.pop(sequence.prompt.ids).blocks
        for block in sequence.blocks + unread:
            heapq.heappush(self._free, block)

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]
