"""Paged attention for one new token of each sequence.

A sequence's blocks are split among several programs, whose results are then merged. That keeps a GPU busy
even when few sequences are left.
"""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tersely.hardware.kernels import kernel, tile
from tersely.inference.builtin.cuda.kv_cache import BLOCK, KVCache, cache_pointer

_PROGRAMS_PER_PROCESSOR, _MOST_SPLITS = 4, 32
_SMALLEST_DOT = 16


def paged_attention(
    qkv: Tensor, cache: KVCache, layer: int, block_tables: Tensor, prompt_lengths: Tensor, ends: Tensor
) -> Tensor:
    """Attend with the queries in `qkv`, and return [sequence, heads * head size].

    A sequence's table lists its prompt's blocks and then its own. It reads the places before its entry in
    `ends`, but for the unused rest of the prompt's last block. A sequence whose end is 0 gets zeros.
    """
    count, all_heads, size = qkv.shape
    heads = all_heads - 2 * cache.kv_heads
    processors = torch.cuda.get_device_properties(qkv.device).multi_processor_count if qkv.is_cuda else 2
    splits = min(_MOST_SPLITS, cdiv(_PROGRAMS_PER_PROCESSOR * processors, count * cache.kv_heads))
    pieces = qkv.new_empty(count, heads, splits, size, dtype=torch.float32)
    log_sums, out = pieces.new_empty(count, heads, splits), qkv.new_empty(count, heads * size)
    group, columns = (max(_SMALLEST_DOT, next_power_of_2(n)) for n in (heads // cache.kv_heads, size))
    tensors = qkv, cache.address, block_tables, prompt_lengths, ends, pieces, log_sums
    numbers = block_tables.stride(0), layer, cache.layers, size**-0.5
    _attend_split[(splits, cache.kv_heads, count)](
        *tensors,
        *numbers,
        *(heads, cache.kv_heads, size, BLOCK, group, columns),
        # Each stage holds a block's keys and values in shared memory, of which some cards have 99 KB.
        num_stages=3 if columns * qkv.itemsize <= 256 else 1,
    )
    rows, columns = tile(size, 512)
    _merge_splits[(cdiv(count * heads, rows),)](
        pieces, log_sums, out, count * heads, splits, size, rows, columns
    )
    return out


@kernel("table_width", "layer", "layers")
def _attend_split(
    qkv: tl.tensor,
    address: tl.tensor,
    block_tables: tl.tensor,
    prompt_lengths: tl.tensor,
    ends: tl.tensor,
    pieces: tl.tensor,
    log_sums: tl.tensor,
    table_width: int,
    layer: int,
    layers: int,
    scale: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    GROUP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Attend over one share of the blocks, for one key head of one sequence and all its query heads."""
    split, kv_head, sequence = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    prompt, end = tl.load(prompt_lengths + sequence), tl.load(ends + sequence)
    response_start = (prompt + BLOCK - 1) // BLOCK * BLOCK
    blocks = (end + BLOCK - 1) // BLOCK
    share = (blocks + tl.num_programs(0) - 1) // tl.num_programs(0)

    member, column, offset = tl.arange(0, GROUP), tl.arange(0, COLUMNS)[None, :], tl.arange(0, BLOCK)
    head, in_group = kv_head * (HEADS // KV_HEADS) + member, member < HEADS // KV_HEADS
    inside = in_group[:, None] & (column < SIZE)
    queries = tl.load(qkv + (sequence * (HEADS + 2 * KV_HEADS) + head[:, None]) * SIZE + column, inside, 0.0)
    cache = cache_pointer(address, qkv)
    top, total = tl.full([GROUP], -1e30, tl.float32), tl.full([GROUP], 0.0, tl.float32)
    mixed = tl.full([GROUP, COLUMNS], 0.0, tl.float32)
    for index in range(split * share, tl.minimum(split * share + share, blocks)):
        block = tl.load(block_tables + sequence * table_width + index).to(tl.int64)
        place = index * BLOCK + offset
        filled = (place < end) & ((place < prompt) | (place >= response_start))
        cached_head = (block * layers + layer) * 2 * KV_HEADS + kv_head
        at = cache + cached_head * BLOCK * SIZE + offset[:, None] * SIZE + column
        readable = filled[:, None] & (column < SIZE)  # a NaN would survive a mask on the scores alone
        keys, values = tl.load(at, readable, 0.0), tl.load(at + KV_HEADS * BLOCK * SIZE, readable, 0.0)
        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale
        scores = tl.where(filled[None, :], scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        total = total * decay + tl.sum(weights, 1)
        mixed = mixed * decay[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        top = new_top
    total = tl.maximum(total, 1e-30)
    piece = (sequence * HEADS + head) * tl.num_programs(0) + split
    tl.store(pieces + piece[:, None] * SIZE + column, mixed / total[:, None], inside)
    tl.store(log_sums + piece, top + tl.log(total), in_group)


@kernel("count", "splits")
def _merge_splits(
    pieces: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    count: int,
    splits: int,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Average each head's pieces, weighted by their shares of the softmax."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    inside = (row < count) & (column < SIZE)
    top, total = tl.full([ROWS, 1], -1e30, tl.float32), tl.full([ROWS, 1], 0.0, tl.float32)
    mixed = tl.full([ROWS, COLUMNS], 0.0, tl.float32)
    for split in range(splits):
        piece = row * splits + split
        log_sum = tl.load(log_sums + piece, row < count, 0.0)
        new_top = tl.maximum(top, log_sum)
        weight, decay = tl.exp(log_sum - new_top), tl.exp(top - new_top)
        mixed = mixed * decay + weight * tl.load(pieces + piece * SIZE + column, inside, 0.0)
        total, top = total * decay + weight, new_top
    tl.store(out + row * SIZE + column, mixed / total, inside)
