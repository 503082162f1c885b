"""The CUDA path's model runner. Each decoding step is one CUDA graph, and the host visits every `STEPS`."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from transformers import PreTrainedModel

from tersely.hardware.device import Hardware
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cuda.attention import paged_attention
from tersely.inference.builtin.cuda.batch import STEPS, DeviceBatch
from tersely.inference.builtin.cuda.decoder import CudaDecoder
from tersely.inference.builtin.cuda.drawing import draw_and_advance
from tersely.inference.builtin.cuda.graphs import GraphRecorder, Step, padded_rows
from tersely.inference.builtin.cuda.kv_cache import BLOCK, KVCache
from tersely.inference.builtin.runner import Drawn, Slots
from tersely.inference.settings import Sampling
from tersely.models.flash_tree import FlashTree
from tersely.models.prefix_tree import Ids, PrefixTree
from tersely.models.shape import ModelShape


class CudaRunner:
    """The CUDA path's model runner, which replays a CUDA graph for each decoding step."""

    block_size, decode_steps, prefill_tokens = BLOCK, STEPS, 8192

    def __init__(
        self,
        model: PreTrainedModel,
        vocab_size: int,
        stop_ids: Collection[int],
        rows: int,
        hardware: Hardware,
    ) -> None:
        self._shape = ModelShape.of(model)
        self._vocab_size, self._hardware = vocab_size, hardware
        self._cache = KVCache(self._shape, hardware)
        self.block_bytes = self._cache.block_bytes
        self._decoder = CudaDecoder(model, self._shape, self._cache, hardware)
        self.weights = self._decoder.weights
        self._new_batch = partial(
            DeviceBatch, padded_rows(rows), vocab_size=vocab_size, stop_ids=stop_ids, device=hardware.device
        )
        self._reset(model.config.max_position_embeddings // BLOCK + 3)

    @contextmanager
    def kv_cache(self, blocks: int) -> Iterator[None]:
        with self._hardware.current(), self._cache.allocated(blocks):
            yield

    def tree(self, sequences: Sequence[Ids], cached: Sequence[int]) -> PrefixTree:
        return FlashTree(sequences, self._hardware.device, cached)

    def prefill(self, tree: PrefixTree, reads: Slots, writes: Slots) -> Tensor:
        heads = self._shape.heads

        def attend(layer: int, qkv: Tensor) -> Tensor:
            cache = self._cache.memory[:, layer]
            keys_and_values = torch.cat([qkv[:, heads:], cache[reads.blocks, :, reads.offsets]])
            # A node may have a place in several prompts' blocks, so the kernel's one slot would not do.
            cache[writes.blocks, :, writes.offsets] = keys_and_values[writes.nodes]
            return tree.attend(qkv[:, :heads], *keys_and_values.chunk(2, dim=1)).flatten(1)

        no_slots = torch.full_like(tree.tokens, -1, dtype=torch.int32)
        return self._decoder.hidden(tree.tokens, tree.positions, no_slots, attend)

    def draw(self, hidden: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        self._fit(sequences)
        self._batch.load(sequences, 1, sampling)
        draw_and_advance(self._decoder.logits(hidden), self._vocab_size, self._batch, sampling)
        return self._batch.drawn(len(sequences))

    def decode(self, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        self._fit(sequences)
        if (key := (padded_rows(len(sequences)), sampling)) not in self._graphs:
            self._batch.idle()  # so that the run before the capture changes nothing
            self._graphs[key] = self._recorder.capture(partial(self._step, *key))
        for _ in range(self._batch.load(sequences, STEPS, sampling)):
            self._graphs[key]()
        return self._batch.drawn(len(sequences))

    def _step(self, rows: int, sampling: Sampling) -> None:
        """Decode one token. Nothing here may read a value back to the host, or depend on one that changes."""
        batch = self._batch
        slots, ends = batch.places(rows)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return paged_attention(qkv, self._cache, layer, batch.block_tables, batch.prompt_lengths, ends)

        hidden = self._decoder.hidden(batch.latest[:rows], batch.positions[:rows], slots, attend)
        draw_and_advance(self._decoder.logits(hidden), self._vocab_size, batch, sampling)

    def _fit(self, sequences: Sequence[Running]) -> None:
        """Widen the block tables for a sequence beyond the model's context. A finished row reads one more."""
        width = 1 + max(len(sequence.prompt.blocks) + len(sequence.blocks) for sequence in sequences)
        if width > self._batch.block_tables.shape[1]:
            self._reset(2 * width)

    def _reset(self, table_width: int) -> None:
        self._graphs: dict[tuple[int, Sampling], Step] = {}
        self._recorder = GraphRecorder(self._hardware.device)
        self._batch = self._new_batch(table_width)
