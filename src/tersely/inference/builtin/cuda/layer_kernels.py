"""Triton kernels for what a layer does between its matmuls: norms, rotation and the activation."""

import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv

from tersely.hardware.kernels import kernel, tile
from tersely.inference.builtin.cuda.kv_cache import BLOCK, KVCache, cache_pointer


def add_and_norm(
    stream: Tensor, delta: Tensor | None, weight: Tensor, epsilon: float, dtype: torch.dtype
) -> Tensor:
    """Add `delta` to the fp32 residual stream in place, and return the stream's RMS norm in `dtype`."""
    (count, width), out = stream.shape, torch.empty_like(stream, dtype=dtype)
    rows, columns = tile(width)
    _add_and_norm[(cdiv(count, rows),)](stream, delta, weight, out, count, epsilon, width, rows, columns)
    return out


@kernel("count")
def _add_and_norm(
    stream: tl.tensor,
    delta: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: int,
    epsilon: float,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    at, inside = row * WIDTH + column, (row < count) & (column < WIDTH)
    x = tl.load(stream + at, inside, 0.0)
    if delta is not None:
        x += tl.load(delta + at, inside, 0.0).to(tl.float32)
        tl.store(stream + at, x, inside)
    x *= tl.rsqrt(tl.sum(x * x, 1) / WIDTH + epsilon)[:, None]
    tl.store(out + at, x * tl.load(weight + column, column < WIDTH, 0.0), inside)


def silu_and_multiply(gate_up: Tensor) -> Tensor:
    """Compute silu(gate) * up from the two halves of each row."""
    count, width = len(gate_up), gate_up.shape[1] // 2
    out, (rows, columns) = gate_up.new_empty(count, width), tile(min(width, 1024), 1024)
    _silu_and_multiply[(cdiv(count, rows), cdiv(width, columns))](gate_up, out, count, width, rows, columns)
    return out


@kernel("count")
def _silu_and_multiply(
    gate_up: tl.tensor,
    out: tl.tensor,
    count: int,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    at, inside = gate_up + row * 2 * WIDTH + column, (row < count) & (column < WIDTH)
    gate, up = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, gate * tl.sigmoid(gate) * up, inside)


def rotate_and_cache(
    qkv: Tensor,
    norms: Tensor | None,
    rotation: tuple[Tensor, Tensor],
    cache: KVCache,
    slots: Tensor,
    layer: int,
    epsilon: float,
) -> None:
    """Rotate queries and keys in place, and cache the keys and values of each token whose slot is not -1.

    `qkv` is [token, query heads then key heads then value heads, head size]. `norms` holds Qwen3's weights
    for each query and key head, and `rotation` the cosines and sines, [token, half a head].
    """
    count, heads, size = qkv.shape
    rows, columns = tile(size // 2, 512)
    arguments = qkv, norms, *rotation, slots, cache.address, count, layer, cache.layers, epsilon
    shape = heads - 2 * cache.kv_heads, cache.kv_heads, size
    _rotate_and_cache[(cdiv(count * heads, rows),)](*arguments, *shape, BLOCK, rows, columns)


@kernel("count", "layer", "layers")
def _rotate_and_cache(
    qkv: tl.tensor,
    norms: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    slots: tl.tensor,
    address: tl.tensor,
    count: int,
    layer: int,
    layers: int,
    epsilon: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    half: tl.constexpr = SIZE // 2
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    token, head = row // (HEADS + 2 * KV_HEADS), row % (HEADS + 2 * KV_HEADS)
    inside = (token < count) & (column < half)
    rotates = inside & (head < HEADS + KV_HEADS)
    at = qkv + row * SIZE + column
    low, high = tl.load(at, inside, 0.0).to(tl.float32), tl.load(at + half, inside, 0.0).to(tl.float32)
    x, y = low, high
    if norms is not None:
        scale = tl.rsqrt(tl.sum(x * x + y * y, 1) / SIZE + epsilon)[:, None]
        x *= scale * tl.load(norms + head * SIZE + column, rotates, 0.0)
        y *= scale * tl.load(norms + head * SIZE + half + column, rotates, 0.0)
    cos = tl.load(cosines + token * half + column, rotates, 0.0)
    sin = tl.load(sines + token * half + column, rotates, 0.0)
    low, high = tl.where(rotates, x * cos - y * sin, low), tl.where(rotates, y * cos + x * sin, high)
    tl.debug_barrier()  # in place: a thread that holds a copy of an entry must have read it by now
    tl.store(at, low, rotates)
    tl.store(at + half, high, rotates)

    slot = tl.load(slots + token, token < count, -1).to(tl.int64)
    cached = inside & (slot >= 0) & (head >= HEADS)
    cached_head = (slot // BLOCK * layers + layer) * 2 * KV_HEADS + head - HEADS
    target = cache_pointer(address, qkv) + (cached_head * BLOCK + slot % BLOCK) * SIZE + column
    tl.store(target, low, cached)
    tl.store(target + half, high, cached)
