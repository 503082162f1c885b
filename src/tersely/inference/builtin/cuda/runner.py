"""The CUDA path's model runner: fused matmuls with Triton kernels between them, replayed as CUDA graphs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from triton import next_power_of_2

from tersely.hardware.device import Hardware
from tersely.hardware.matmul import adapted_linear, matmul_fp32
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cuda.attention import paged_attention
from tersely.inference.builtin.cuda.drawing import STEPS, DeviceBatch, draw_and_advance
from tersely.inference.builtin.cuda.kv_cache import BLOCK, KVCache
from tersely.inference.builtin.cuda.layer_kernels import add_and_norm, rotate_and_cache, silu_and_multiply
from tersely.inference.builtin.runner import Drawn, Slots
from tersely.inference.builtin.weights import SamplerWeights, Stacked
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.models.flash_tree import FlashTree
from tersely.models.prefix_tree import PrefixTree
from tersely.models.shape import ModelShape

Step = Callable[[], None]

# (layer, the rotated queries, keys and values as [token, head, head size]) to [token, heads * head size].
Attend = Callable[[int, Tensor], Tensor]


class CudaRunner:
    """The CUDA path's model runner, which replays a CUDA graph for each decoding step.

    The residual stream and the logits are fp32, as they are in the learner.
    """

    tree_type: type[PrefixTree] = FlashTree
    block_size, decode_steps, prefill_tokens = BLOCK, STEPS, 8192

    def __init__(self, model: PreTrainedModel, chat: ChatFormat, rows: int, hardware: Hardware) -> None:
        self._shape = ModelShape.of(model)
        self._chat, self._rows, self._hardware = chat, padded_rows(rows), hardware
        rotary: Any = model.get_submodule("model.rotary_emb")
        self._frequencies = rotary.inv_freq.to(hardware.device).float()
        self._rotary_scale = rotary.attention_scaling
        self._epsilon = model.config.rms_norm_eps
        self._cache = KVCache(self._shape, hardware)
        self.block_bytes = self._cache.block_bytes
        self.weights = SamplerWeights(model, self._shape, hardware, fuse_frozen=True)
        self._reset(model.config.max_position_embeddings // BLOCK + 3)

    @contextmanager
    def kv_cache(self, blocks: int) -> Iterator[None]:
        with self._hardware.current(), self._cache.allocated(blocks):
            yield

    def prefill(self, tree: PrefixTree, reads: Slots, writes: Slots) -> Tensor:
        heads = self._shape.heads

        def attend(layer: int, qkv: Tensor) -> Tensor:
            cache = self._cache.memory[:, layer]
            keys_and_values = torch.cat([qkv[:, heads:], cache[reads.blocks, :, reads.offsets]])
            # A node may have a place in several prompts' blocks, so the kernel's one slot would not do.
            cache[writes.blocks, :, writes.offsets] = keys_and_values[writes.nodes]
            return tree.attend(qkv[:, :heads], *keys_and_values.chunk(2, dim=1)).flatten(1)

        no_slots = torch.full_like(tree.tokens, -1, dtype=torch.int32)
        return self._hidden(tree.tokens, tree.positions, no_slots, attend)

    def draw(self, hidden: Tensor, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        self._widen_tables(sequences)
        self._batch.load(sequences, 1, sampling)
        draw_and_advance(self._logits(hidden), self._chat.vocab_size, self._batch, sampling)
        return self._batch.drawn(len(sequences))

    def decode(self, sequences: Sequence[Running], sampling: Sampling) -> Drawn:
        self._widen_tables(sequences)
        if (key := (padded_rows(len(sequences)), sampling)) not in self._graphs:
            self._batch.idle()  # so that the run before the capture changes nothing
            self._graphs[key] = self._recorder.capture(partial(self._step, *key))
        for _ in range(self._batch.load(sequences, STEPS, sampling)):
            self._graphs[key]()
        return self._batch.drawn(len(sequences))

    def _step(self, rows: int, sampling: Sampling) -> None:
        """Decode one token for each row.

        This is captured as a graph, so it must not read from the device, or use a Python value that changes
        between steps.
        """
        batch = self._batch
        slots, ends = batch.places(rows)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            return paged_attention(qkv, self._cache, layer, batch.block_tables, batch.prompt_lengths, ends)

        hidden = self._hidden(batch.latest[:rows], batch.positions[:rows], slots, attend)
        draw_and_advance(self._logits(hidden), self._chat.vocab_size, batch, sampling)

    def _hidden(self, tokens: Tensor, positions: Tensor, slots: Tensor, attend: Attend) -> Tensor:
        """Run the layers and the final norm. Keys and values go to `slots` before `attend` is called."""
        stream = self.weights.embedding.tensor.index_select(0, tokens).float()
        angles = positions[:, None] * self._frequencies
        rotation = angles.cos() * self._rotary_scale, angles.sin() * self._rotary_scale
        # A layer without the rotary embedding turns by no angle, so that every layer runs the same kernel.
        no_rotation = torch.ones_like(angles), torch.zeros_like(angles)

        def norm(delta: Tensor | None, weight: Stacked) -> Tensor:
            return add_and_norm(stream, delta, weight.tensor, self._epsilon, self._hardware.dtype)

        delta = None
        for index, layer in enumerate(self.weights.layers):
            qkv = layer.qkv.apply(adapted_linear, norm(delta, layer.attention_norm))
            qkv = qkv.unflatten(1, (-1, self._shape.head_size))
            head_norms = layer.head_norms.tensor if layer.head_norms else None
            turn = rotation if layer.rotates else no_rotation
            rotate_and_cache(qkv, head_norms, turn, self._cache, slots, index, self._epsilon)
            attended = layer.output.apply(adapted_linear, attend(index, qkv))
            gate_up = layer.gate_up.apply(adapted_linear, norm(attended, layer.mlp_norm))
            delta = layer.down.apply(adapted_linear, silu_and_multiply(gate_up))
        return norm(delta, self.weights.final_norm)

    def _logits(self, hidden: Tensor) -> Tensor:
        """Compute the logits with the head's padding rows, since an odd number slows the matmul badly."""
        return matmul_fp32(hidden, self.weights.head.tensor.T)

    def _widen_tables(self, sequences: Sequence[Running]) -> None:
        """Widen the block tables if a sequence has outgrown them. A finished row reads one entry too many."""
        width = 1 + max(len(sequence.prompt.blocks) + len(sequence.blocks) for sequence in sequences)
        if width > self._batch.block_tables.shape[1]:
            self._reset(2 * width)

    def _reset(self, table_width: int) -> None:
        """Make new buffers for the batch, and drop the graphs, which hold the old buffers' addresses."""
        self._graphs: dict[tuple[int, Sampling], Step] = {}
        chat, device = self._chat, self._hardware.device
        self._recorder = GraphRecorder(device)
        self._batch = DeviceBatch(self._rows, table_width, chat.vocab_size, chat.stop_ids, device)


class GraphRecorder:
    """Captures a decoding step as a CUDA graph, which costs the host one launch in place of hundreds.

    All graphs share one memory pool. That is safe because none of them leaves a result in it.
    """

    def __init__(self, device: torch.device) -> None:
        self._pool: Any = None
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def capture(self, step: Step) -> Step:
        """Return what repeats `step` on the same buffers. On a CPU that is `step` itself."""
        if self._stream is None:
            return step
        step()  # kernels cannot be compiled or loaded during a capture
        graph = torch.cuda.CUDAGraph()
        # With `overlap`, the learner's thread uses the device meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            step()
        self._pool = graph.pool()
        return graph.replay


def padded_rows(count: int) -> int:
    """Round a batch up to a size that has a graph. Beyond 32 rows, at most a fifth of it is idle."""
    unit = max(8, int(next_power_of_2(count)) // 8)
    return -(-count // unit) * unit
