"""Which blocks of the KV cache hold which tokens. The cache's tensors belong to the model runner."""

import heapq
import math
from dataclasses import dataclass, field
from itertools import takewhile

from torch import Tensor

from tersely.inference.sampler import Completion
from tersely.models.prefix_tree import Ids

_NO_BLOCK = -1


@dataclass(eq=False)
class CachedPrompt:
    """A prompt in the KV cache, which all its responses read.

    Attributes:
        ids: Its tokens.
        blocks: Its blocks. The first ones may be shared with other prompts that begin alike.
        readers: The number of running responses that use it.
        hidden: Its last hidden state, which predicts a response's first token. It is None until the prefill.
    """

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


@dataclass(eq=False)
class _SharedBlock:
    """A full block of a prompt, which serves every prompt that has the same tokens up to its end."""

    key: tuple[int, Ids]  # the block before it, and its own tokens
    prompts: int = 0
    filled: bool = False


class BlockManager:
    """Gives out blocks as sequences grow, and keeps one copy of each prompt and of each common beginning.

    The cache has `count` blocks, of which only `budget` are reported as free. The rest are a reserve for a
    single response that is too long for the budget.
    """

    def __init__(self, count: int, block_size: int, budget: int | None = None) -> None:
        self.block_size = block_size
        self._reserve = count - min(count, budget or count)
        self._free = list(range(count))  # a heap: a CPU never pays for the pages of blocks that stay unused
        self._prompts: dict[Ids, CachedPrompt] = {}
        self._shared: dict[int, _SharedBlock] = {}
        self._by_key: dict[tuple[int, Ids], int] = {}

    @property
    def free(self) -> int:
        return len(self._free) - self._reserve

    def for_prompt(self, ids: Ids) -> int:
        """Count the blocks that this prompt would take, beyond those that it finds in the cache."""
        return 0 if ids in self._prompts else math.ceil(len(ids) / self.block_size) - len(self._found(ids))

    def cached_tokens(self, prompt: CachedPrompt) -> int:
        """Count the tokens at a prompt's start whose keys and values are in the cache."""
        filled = takewhile(lambda block: self._shared[block].filled, prompt.blocks[:-1])
        return self.block_size * len(list(filled))

    def mark_filled(self, prompt: CachedPrompt) -> None:
        """Note that a prefill has written this prompt's blocks, so that other prompts can read them."""
        for block in prompt.blocks[:-1]:
            self._shared[block].filled = True

    def for_response(self, completion: Completion, more: int) -> int:
        """Count the blocks that a response fills once it has drawn `more` tokens, or reached its limit."""
        return math.ceil((len(completion.token_ids) + min(more, completion.room) - 1) / self.block_size)

    def lacking(self, sequence: Running, more: int) -> int:
        """Count the further blocks that a running response needs for `more` tokens."""
        return max(0, self.for_response(sequence.completion, more) - len(sequence.blocks))

    def allocate(self, completion: Completion) -> Running:
        """Give a response the blocks that its prefill writes."""
        ids = completion.request.prompt_ids
        if ids not in self._prompts:
            self._prompts[ids] = CachedPrompt(ids, self._prompt_blocks(ids))
        self._prompts[ids].readers += 1
        return Running(completion, self._prompts[ids], self._take(self.for_response(completion, 1)))

    def grow(self, sequence: Running, more: int) -> None:
        sequence.blocks += self._take(self.lacking(sequence, more))

    def release(self, sequence: Running) -> None:
        """Free a response's blocks, and those of its prompt that nothing else reads."""
        sequence.prompt.readers -= 1
        unread = list(sequence.blocks)
        if not sequence.prompt.readers:
            *shared, last = self._prompts.pop(sequence.prompt.ids).blocks
            unread += [last, *(block for block in shared if self._leave(block))]
        self._give_back(unread)

    def pin(self, ids: Ids) -> list[int]:
        """Keep the cached blocks that this prompt begins with until `unpin`, even with no readers."""
        for block in (found := self._found(ids)):
            self._shared[block].prompts += 1
        return found

    def unpin(self, blocks: list[int]) -> None:
        self._give_back([block for block in blocks if self._leave(block)])

    def _give_back(self, blocks: list[int]) -> None:
        for block in blocks:
            heapq.heappush(self._free, block)

    def _pieces(self, ids: Ids) -> list[Ids]:
        """Cut a prompt into the full blocks that can be shared.

        The last block is never shared, since a prefill has to run it to get the last hidden state.
        """
        size = self.block_size
        return [ids[start : start + size] for start in range(0, len(ids) - size, size)]

    def _found(self, ids: Ids) -> list[int]:
        """List the blocks in the cache that hold the beginning of this prompt."""
        found = [_NO_BLOCK]
        for piece in self._pieces(ids):
            if (block := self._by_key.get((found[-1], piece))) is None:
                break
            found.append(block)
        return found[1:]

    def _prompt_blocks(self, ids: Ids) -> list[int]:
        blocks = self._found(ids) + self._take(self.for_prompt(ids))
        for before, block, piece in zip([_NO_BLOCK, *blocks], blocks, self._pieces(ids), strict=False):
            self._by_key[before, piece] = block
            self._shared.setdefault(block, _SharedBlock((before, piece))).prompts += 1
        return blocks

    def _leave(self, block: int) -> bool:
        """Take one prompt off a shared block, and tell whether that was the last."""
        self._shared[block].prompts -= 1
        if not self._shared[block].prompts:
            del self._by_key[self._shared.pop(block).key]
        return block not in self._shared

    def _take(self, count: int) -> list[int]:
        return [heapq.heappop(self._free) for _ in range(count)]
