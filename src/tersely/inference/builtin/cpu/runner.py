"""The plain path's model runner, which decodes one token a call."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from tersely.hardware.device import Hardware
from tersely.hardware.memory import release_memory
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cpu.attention_kernel import KernelAttention, load_kernel
from tersely.inference.builtin.cpu.decoder import Attend, Decoder
from tersely.inference.builtin.cpu.kv_cache import BLOCK, KVCache
from tersely.inference.builtin.cpu.plain_attention import PlainAttention
from tersely.inference.builtin.runner import Drawn, Writes
from tersely.inference.drawing import draw_tokens
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.prefix_tree import Ids, PrefixTree

_Attention = Callable[[KVCache, Sequence[Running]], Callable[[int, Tensor], Tensor]]


class PlainRunner:
    """The plain path's model runner, which needs no Triton and runs on any device."""

    block_size, decode_steps, prefill_tokens = BLOCK, 1, 2048

    def __init__(self, decoder: Decoder, settings: SamplerSettings, hardware: Hardware) -> None:
        self._decoder = decoder
        self._device = hardware.device
        compiles = settings.compiled_attention and hardware.device.type == "cpu"
        kernel = load_kernel(decoder, hardware.dtype) if compiles else None
        self._attention: _Attention = (
            partial(KernelAttention, kernel) if kernel else partial(PlainAttention, heads=decoder.heads)
        )
        # Torch's bf16 matmuls would round the attention scores too, so without the kernel the cache is fp32.
        self._cache_dtype = hardware.dtype if kernel else torch.float32
        token = 2 * decoder.layer_count * decoder.kv_heads * decoder.head_size
        self.block_bytes = BLOCK * token * self._cache_dtype.itemsize
        self._texts: dict[Running, int] = {}  # sequences that were equal at the last step share a number

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        self._decoder.load(weights)

    @contextmanager
    def kv_cache(self, blocks: int) -> Iterator[None]:
        self._cache = KVCache(self._decoder, blocks, self._device, self._cache_dtype)
        try:
            yield
        finally:
            del self._cache
            self._texts = {}
            release_memory(self._device)

    def tree(self, sequences: Sequence[Ids]) -> PrefixTree:
        return PrefixTree(sequences, self._device)

    def prefill(self, tree: PrefixTree, writes: Writes) -> Tensor:
        self._cache.reserve(writes.blocks, writes.offsets)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self._cache.write(layer, writes.blocks, writes.offsets, keys[writes.nodes], values[writes.nodes])
            return tree.attend(queries, keys, values)

        return self._decoder.hidden(tree.tokens, tree.positions, attend)

    def draw(self, hidden: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        return _draw(self._decoder.logits(hidden), sequences, sampling)

    def decode(self, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        """Draw one more token for each sequence. Sequences whose texts are still equal share every matmul."""
        slots = self._cache.reserve_latest(sequences)
        attention = self._attention(self._cache, sequences)

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            self._cache.write(layer, *slots, keys, values)
            return attention(layer, queries)

        distinct = self._number_texts(sequences)
        if len(distinct) == len(sequences):
            return _draw(self._logits(sequences, attend), sequences, sampling)
        spread = torch.tensor([self._texts[sequence] for sequence in sequences], device=self._device)
        gather = torch.tensor(distinct, device=self._device)

        def attend_each(layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            # Each keeps its own blocks, for when it parts from its equals.
            return attend(layer, queries[spread], keys[spread], values[spread])[gather]

        logits = self._logits([sequences[index] for index in distinct], attend_each)
        return _draw(logits[spread], sequences, sampling)

    def _number_texts(self, sequences: Sequence[Running]) -> list[int]:
        """Number the distinct texts, and return the index of each one's first sequence."""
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

    def _logits(self, sequences: Sequence[Running], attend: Attend) -> Tensor:
        latest = [(sequence.completion.token_ids[-1], sequence.position) for sequence in sequences]
        tokens, positions = torch.tensor(latest, device=self._device).T
        return self._decoder.logits(self._decoder.hidden(tokens, positions, attend))


def _draw(logits: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
    uniforms = [sequence.completion.uniforms(1)[0] for sequence in sequences]
    tokens, log_probs = draw_tokens(logits, uniforms, sampling)
    return list(zip(tokens[:, None].tolist(), log_probs[:, None].tolist(), strict=True))
