"""The plain path's model runner, and the drafting with which it draws several tokens in one step."""

from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import cycle, islice, takewhile

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.hardware.memory import release_memory
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cpu.attention import KernelAttention, PlainAttention, load_kernel
from tersely.inference.builtin.cpu.decoder import Attend, Decoder
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache, Row
from tersely.inference.builtin.runner import Drawn, Slots
from tersely.inference.drawing import draw_tokens
from tersely.inference.sampler import Completion
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.prefix_tree import PrefixTree

_Attention = Callable[[KVCache, Sequence[Row]], Attend]

# Up to this many rows, a CPU's matmul takes no longer than it does for one row.
_FREE_ROWS = {torch.bfloat16: 16, torch.float32: 8}
# The lengths of match that a draft looks for, in tokens. A longer match is likelier to go on, so it gets a
# longer draft.
_MATCHES = (16, 8, 4, 2, 1)


class PlainRunner:
    """The plain path's model runner, which needs no Triton and runs on any device."""

    tree_type: type[PrefixTree] = PrefixTree
    block_size, prefill_tokens = BLOCK, 1024

    def __init__(
        self, model: PreTrainedModel, chat: ChatFormat, settings: SamplerSettings, hardware: Hardware
    ) -> None:
        self._decoder = Decoder(model, chat.vocab_size, hardware)
        self.weights, shape = self._decoder.weights, self._decoder.shape
        self._stop_ids = frozenset(chat.stop_ids)
        self._device = hardware.device
        compiles = settings.compiled_attention and hardware.device.type == "cpu"
        kernel = load_kernel(shape, hardware.dtype) if compiles else None
        self._attention: _Attention = (
            partial(KernelAttention, kernel) if kernel else partial(PlainAttention, heads=shape.heads)
        )
        self.decode_steps = _FREE_ROWS[hardware.dtype] if kernel else 1  # only the kernel attends for drafts
        # Torch's bf16 matmuls would round the attention scores too, so without the kernel the cache is fp32.
        self._cache_dtype = hardware.dtype if kernel else torch.float32
        token = 2 * shape.layers * shape.kv_heads * shape.head_size
        self.block_bytes = BLOCK * token * self._cache_dtype.itemsize
        self._texts: dict[Running, int] = {}  # sequences that were equal at the last step share a number

    @contextmanager
    def kv_cache(self, blocks: int) -> Iterator[None]:
        release_memory(self._device)
        self._cache = KVCache(self._decoder.shape, blocks, self._device, self._cache_dtype)
        try:
            yield
        finally:
            del self._cache
            self._texts = {}
            release_memory(self._device)

    def prefill(self, tree: PrefixTree, reads: Slots, writes: Slots) -> Tensor:
        self._cache.reserve(writes.blocks, writes.offsets)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            queries, keys, values = (own.to(self._cache_dtype) for own in (queries, keys, values))
            earlier = self._cache.read(layer, reads.blocks, reads.offsets)
            keys, values = (torch.cat(both) for both in zip((keys, values), earlier, strict=True))
            self._cache.write(layer, writes.blocks, writes.offsets, keys[writes.nodes], values[writes.nodes])
            return tree.attend(queries, keys, values)

        return self._decoder.hidden(tree.tokens, tree.positions, attend)

    def draw(self, hidden: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        return _draw(self._decoder.logits(hidden), sequences, [[] for _ in sequences], sampling)

    def decode(self, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        """Draw the next token of each sequence, and further ones as far as its draft was right."""
        drafts: list[list[int]] = [[] for _ in sequences]
        if (spare := self.decode_steps - len(sequences)) > 0:
            drafts = draft_tokens([sequence.completion for sequence in sequences], spare, self._stop_ids)
        rows = [
            Row(sequence, token, len(sequence.completion.token_ids) + place)
            for sequence, draft in zip(sequences, drafts, strict=True)
            for place, token in enumerate([sequence.completion.token_ids[-1], *draft])
        ]
        attend = self._attention(self._cache, rows)
        if spare > 0:  # in so small a batch, equal texts cost nothing extra
            self._texts = {}
        elif len(distinct := self._number_texts(sequences)) < len(sequences):
            return _draw(self._shared_logits(rows, distinct, attend), sequences, drafts, sampling)
        return _draw(self._logits(rows, attend), sequences, drafts, sampling)

    def _number_texts(self, sequences: Sequence[Running]) -> list[int]:
        """Give sequences with equal texts the same number, and return the first sequence's index for each."""
        numbers: dict[Hashable, int] = {}
        before, self._texts = self._texts, {}
        firsts = []
        for index, sequence in enumerate(sequences):
            request, tokens = sequence.completion.request, sequence.completion.token_ids
            text = (before[sequence], tokens[-1]) if sequence in before else (request, *tokens)
            if text not in numbers:
                firsts.append(index)
            self._texts[sequence] = numbers.setdefault(text, len(numbers))
        return firsts

    def _shared_logits(self, rows: Sequence[Row], distinct: Sequence[int], attend: Attend) -> Tensor:
        """Compute the logits of rows whose texts are still equal only once."""
        spread = torch.tensor([self._texts[row.sequence] for row in rows], device=self._device)
        gather = torch.tensor(distinct, device=self._device)

        def attend_each(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Each sequence still fills its own blocks, since its text may differ after the next token.
            return attend(layer, queries[spread], keys[spread], values[spread])[gather]

        return self._logits([rows[index] for index in distinct], attend_each)[spread]

    def _logits(self, rows: Sequence[Row], attend: Attend) -> Tensor:
        tokens, positions = torch.tensor([(row.token, row.position) for row in rows], device=self._device).T
        return self._decoder.logits(self._decoder.hidden(tokens, positions, attend))


def _draw(
    logits: Tensor, sequences: Sequence[Running], drafts: Sequence[Sequence[int]], sampling: Sampling
) -> Drawn:
    """Draw from each row. A sequence keeps its tokens up to the first that differs from its draft."""
    pairs = list(zip(sequences, drafts, strict=True))
    uniforms = [one for sequence, draft in pairs for one in sequence.completion.uniforms(1 + len(draft))]
    all_tokens, all_log_probs = (iter(own.tolist()) for own in draw_tokens(logits, uniforms, sampling))
    drawn = []
    for draft in drafts:
        tokens, log_probs = (list(islice(own, 1 + len(draft))) for own in (all_tokens, all_log_probs))
        kept = 1 + next((place for place, guess in enumerate(draft) if guess != tokens[place]), len(draft))
        drawn.append((tokens[:kept], log_probs[:kept]))
    return drawn


def draft_tokens(completions: Sequence[Completion], most: int, stop_ids: Collection[int]) -> list[list[int]]:
    """Guess each response's next tokens from its own text, and return up to `most` tokens in all.

    With few responses left, a CPU spends a step on reading the weights, and further rows cost it almost
    nothing. So a step also runs the tokens that followed when the response's latest tokens last occurred.
    Guesses that rest on longer matches are preferred.

    Each token is still drawn from the model with its own random number, and a guess counts only if the same
    token is drawn. The responses are therefore the same as without drafting.
    """
    guesses = [_guess(completion, stop_ids) for completion in completions]
    # A token is worth less the further it lies into its guess.
    ranked = sorted(
        ((place + 1) / len(guess), -len(guess), index)
        for index, guess in enumerate(guesses)
        for place in range(len(guess))
    )
    chosen = [index for *_, index in ranked[:most]]
    return [guess[: chosen.count(index)] for index, guess in enumerate(guesses)]


def _guess(completion: Completion, stop_ids: Collection[int]) -> list[int]:
    """Find an earlier place where the text's last tokens occur, and return the tokens that followed there."""
    ids = completion.all_ids
    text = "".join(map(chr, ids))  # a string can be searched without a loop in Python
    for length in _MATCHES:
        if (start := text.rfind(text[-length:], 0, -1)) >= 0:
            # What followed may run into the end of the text, and then it is a loop that goes on.
            following = islice(cycle(ids[start + length :]), min(length, completion.room - 1))
            return list(takewhile(lambda token: token not in stop_ids, following))
    return []
