"""Drawing tokens on the device, so that it can take several decoding steps without waiting for the host.

In the kernels, `coldness` is 1 / temperature.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2

from tersely.hardware.device import upload
from tersely.hardware.kernels import kernel, tile
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cuda.kv_cache import BLOCK
from tersely.inference.builtin.runner import Drawn
from tersely.inference.drawing import NOT_FINITE
from tersely.inference.settings import Sampling

STEPS = 16  # the decoding steps that the device takes before the host reads their tokens

_TILE = 4096  # logits
_ROWS_SORTED_AT_ONCE = 64  # a sort takes several times its input's memory, which a graph would keep


class DeviceBatch:
    """The running sequences as buffers on the device, with a row for each.

    A CUDA graph holds the addresses of its tensors, so each buffer is made once and afterwards only refilled.

    Attributes:
        latest: Each row's last token.
        positions: The position of that token.
        prompt_lengths: The length of each row's prompt.
        left: How many more tokens a row may draw before the host reads them. A row with none left is idle.
        made: How many tokens a row has drawn since the host last read them.
        block_tables: The blocks of the KV cache that each row reads.
        points: The random number that draws each of a row's next tokens.
        tokens: The tokens that were drawn.
        log_probs: Their log-probs.
        stops: For each token of the vocabulary, whether it ends a response.
    """

    def __init__(
        self, rows: int, table_width: int, vocab_size: int, stop_ids: Collection[int], device: torch.device
    ) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        self._state = zeros(5, rows)
        self.latest, self.positions, self.prompt_lengths, self.left, self.made = self._state
        self.block_tables, self.tokens = zeros(rows, table_width), zeros(rows, STEPS)
        self.points, self.log_probs = (zeros(rows, STEPS, dtype=torch.float32) for _ in range(2))
        self.stops = upload(np.isin(np.arange(vocab_size), list(stop_ids)).astype(np.int8), device)

    def idle(self) -> None:
        self._state.zero_()

    def load(self, sequences: Sequence[Running], steps: int, sampling: Sampling) -> int:
        """Fill the first rows, and leave the rest idle. Returns the most steps that any sequence can take."""
        tables = [sequence.block_table for sequence in sequences]
        state = np.zeros(self._state.shape, np.int32)
        table = np.zeros((len(sequences), max(map(len, tables))), np.int32)
        # A token is drawn where its row's running sum of probabilities reaches this share of their total.
        points = np.zeros((len(sequences), STEPS), np.float32)
        for row, sequence in enumerate(sequences):
            completion, prompt = sequence.completion, sequence.prompt.ids
            left = min(steps, completion.room)
            state[:4, row] = (completion.token_ids or prompt)[-1], sequence.position, len(prompt), left
            table[row, : len(tables[row])] = tables[row]
            if sampling.temperature:  # at 0, the first of the likeliest tokens
                points[row, :left] = [1 - uniform for uniform in completion.uniforms(left)]
        for target, values in ((self._state, state), (self.block_tables, table), (self.points, points)):
            target[: len(values), : values.shape[1]] = upload(values, target.device)
        return int(state[3].max())

    def places(self, rows: int) -> tuple[Tensor, Tensor]:
        """Return each row's cache slot for its latest token, and how many places of its blocks it attends to.

        An idle row gets -1 and 0.
        """
        active = self.left[:rows] > 0
        place = self.positions[:rows] + -self.prompt_lengths[:rows] % BLOCK
        block = self.block_tables[:rows].gather(1, (place // BLOCK).long()[:, None])[:, 0]
        return (block * BLOCK + place % BLOCK).where(active, -1), (place + 1) * active

    def drawn(self, rows: int) -> Drawn:
        """Wait for the device, and read what the first rows have drawn."""
        made = self.made[:rows].tolist()
        tokens, log_probs = self.tokens[:rows].tolist(), self.log_probs[:rows].tolist()
        drawn = [(ids[:count], own[:count]) for count, ids, own in zip(made, tokens, log_probs, strict=True)]
        if not np.isfinite([sum(own) for _, own in drawn]).all():
            raise FloatingPointError(NOT_FINITE)
        return drawn


def draw_and_advance(logits: Tensor, vocab_size: int, batch: DeviceBatch, sampling: Sampling) -> None:
    """Draw a token for each active row, and move the row on. Logits from `vocab_size` on are padding.

    The vocabulary is summed tile by tile, and then only the tile that holds the drawn point is searched.
    """
    count, stride = logits.shape
    rows, columns = tile(min(vocab_size, _TILE), _TILE)
    tiles, coldness = cdiv(vocab_size, columns), 1 / (sampling.temperature or 1)
    floors, sums = _floors(logits[:, :vocab_size], sampling), logits.new_empty(count, 3, tiles)
    shared, shape = (logits, floors, sums, count, coldness), (vocab_size, stride, tiles, rows, columns)
    _sum_tiles[(cdiv(count, rows), tiles)](*shared, *shape)
    state = batch.points, batch.stops, batch.latest, batch.positions, batch.left, batch.made
    outputs = batch.tokens, batch.log_probs
    _draw[(cdiv(count, rows),)](*shared, *state, *outputs, *shape, max(2, next_power_of_2(tiles)), STEPS)


def _floors(logits: Tensor, sampling: Sampling) -> Tensor:
    """Find the lowest logit that each row may draw, after top-k, top-p and min-p in that order."""
    if not sampling.temperature:
        return logits.amax(1)
    floors = logits.new_full([len(logits)], -math.inf)
    if sampling.top_k or sampling.top_p < 1:
        floors = torch.cat([_rank_floors(part, sampling) for part in logits.split(_ROWS_SORTED_AT_ONCE)])
    if sampling.min_p:
        floors = floors.maximum(logits.amax(1) + sampling.temperature * math.log(sampling.min_p))
    return floors


def _rank_floors(logits: Tensor, sampling: Sampling) -> Tensor:
    """Find the lowest logit that top-k and top-p let each row draw."""
    top_k = min(sampling.top_k, logits.shape[1])
    ranked = logits.topk(top_k).values if top_k else logits.sort(descending=True).values
    if sampling.top_p == 1:
        return ranked[:, -1]
    masses = ((ranked - ranked[:, :1]) / sampling.temperature).exp()
    total = masses.sum(1, keepdim=True)
    if top_k:  # it keeps every token that ties with the last
        total += masses[:, -1:] * ((logits >= ranked[:, -1:]).sum(1, keepdim=True) - top_k)
    last = (masses.cumsum(1)[:, :-1] < sampling.top_p * total).sum(1, keepdim=True)
    return ranked.gather(1, last)[:, 0]


@kernel()
def _load_logits(
    logits: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    live: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tensor:
    """Load a tile of logits, masked by the padded width, which is even enough for Triton to vectorise."""
    loaded = tl.load(logits + row[:, None] * STRIDE + column, live[:, None] & (column < STRIDE), 0.0)
    return tl.where(column < VOCAB, loaded, -float("inf"))


@kernel("count")
def _sum_tiles(
    logits: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    count: int,
    coldness: float,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """For each tile, store the largest tempered logit, the total mass and the mass that may be drawn.

    Both masses are relative to the largest logit.
    """
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    live = row < count
    raw = _load_logits(logits, row, column, live, VOCAB, STRIDE)
    top = tl.max(raw * coldness, 1)
    mass = tl.exp(raw * coldness - top[:, None])
    allowed = raw >= tl.load(floors + row, live, 0.0)[:, None]
    at = sums + row * 3 * TILES + tl.program_id(1)
    tl.store(at, top, live)
    tl.store(at + TILES, tl.sum(mass, 1), live)
    tl.store(at + 2 * TILES, tl.sum(tl.where(allowed, mass, 0.0), 1), live)


@kernel()
def _reach(mass: tl.tensor, point: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Find the first index with mass whose running sum reaches `point`, or else the last with any mass."""
    first = tl.min(tl.where((tl.cumsum(mass, 1) >= point[:, None]) & (mass > 0), index, 1 << 30), 1)
    return tl.minimum(first, tl.max(tl.where(mass > 0, index, 0), 1))


@kernel("count")
def _draw(
    logits: tl.tensor,
    floors: tl.tensor,
    sums: tl.tensor,
    count: int,
    coldness: float,
    points: tl.tensor,
    stops: tl.tensor,
    latest: tl.tensor,
    positions: tl.tensor,
    lefts: tl.tensor,
    mades: tl.tensor,
    tokens: tl.tensor,
    log_probs: tl.tensor,
    VOCAB: tl.constexpr,
    STRIDE: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    PADDED_TILES: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """Find each row's tile from the sums, draw a token within that tile, and advance the row's state."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    left = tl.load(lefts + row, row < count, 0)
    live = left > 0
    made, position = tl.load(mades + row, live, 0), tl.load(positions + row, live, 0)

    tiles = tl.arange(0, PADDED_TILES)[None, :]
    at, inside = sums + row[:, None] * 3 * TILES + tiles, live[:, None] & (tiles < TILES)
    tops = tl.load(at, inside, -1e30)
    top = tl.max(tops, 1)
    scales = tl.exp(tops - top[:, None])
    total = tl.sum(tl.load(at + TILES, inside, 0.0) * scales, 1)
    allowed = tl.load(at + 2 * TILES, inside, 0.0) * scales
    point = tl.load(points + row * STEPS + made, live, 0.0) * tl.sum(allowed, 1)
    chosen = _reach(allowed, point, tiles)[:, None]
    point -= tl.sum(tl.where(tiles < chosen, allowed, 0.0), 1)

    column = chosen * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    raw = _load_logits(logits, row, column, live, VOCAB, STRIDE)
    top = tl.where(live, top, 0.0)
    drawable = raw >= tl.load(floors + row, live, 0.0)[:, None]
    token = _reach(tl.where(drawable, tl.exp(raw * coldness - top[:, None]), 0.0), point, column)
    logit = tl.load(logits + row * STRIDE + token, live, 0.0)
    stopped = tl.load(stops + token, live, 0) != 0

    tl.debug_barrier()  # every thread has read the row's state before any writes it
    tl.store(tokens + row * STEPS + made, token, live)
    tl.store(
        log_probs + row * STEPS + made, logit * coldness - top - tl.log(tl.where(live, total, 1.0)), live
    )
    tl.store(latest + row, token, live)
    tl.store(positions + row, position + 1, live)
    tl.store(mades + row, made + 1, live)
    tl.store(lefts + row, tl.where(stopped, 0, left - 1), live)
