"""The running sequences as the device sees them, so that it can take several steps without the host."""

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import Tensor

from tersely.hardware.device import upload
from tersely.inference.builtin.block_manager import Running
from tersely.inference.builtin.cuda.kv_cache import BLOCK
from tersely.inference.builtin.runner import Drawn
from tersely.inference.drawing import NOT_FINITE
from tersely.inference.settings import Sampling

STEPS = 16  # between two visits by the host


class DeviceBatch:
    """The running sequences as buffers on the device, with a row for each.

    A graph holds addresses, so each buffer is made once and afterwards only filled.

    For each row, `latest` is its last token and `positions` where that stands. It may draw `left` more tokens
    before the host's next visit, and has `made` so many since the last. A row with none left is idle.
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
        """Give each row's slot for its latest token, and the end of its places. An idle row gets -1 and 0."""
        active = self.left[:rows] > 0
        place = self.positions[:rows] + -self.prompt_lengths[:rows] % BLOCK
        block = self.block_tables[:rows].gather(1, (place // BLOCK).long()[:, None])[:, 0]
        return (block * BLOCK + place % BLOCK).where(active, -1), (place + 1) * active

    def drawn(self, rows: int) -> Drawn:
        """Wait for the device, and read what the first rows have drawn."""
        made, tokens, log_probs = (
            buffer[:rows].tolist() for buffer in (self.made, self.tokens, self.log_probs)
        )
        drawn = [(ids[:count], own[:count]) for count, ids, own in zip(made, tokens, log_probs, strict=True)]
        if not np.isfinite([sum(own) for _, own in drawn]).all():
            raise FloatingPointError(NOT_FINITE)
        return drawn
