"""One rank's share of a learner, under FSDP2."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tersely.engines.checkpoint import Checkpoint, plain_name
from tersely.engines.learner import Learner
from tersely.engines.models import outline_model
from tersely.engines.scorer import Scorer
from tersely.engines.weights import initial_adapter, original_name, own_rows
from tersely.errors import InputError
from tersely.types import Example, TokenScores

_FILLER = Example((0,), (0,))


class _Root(nn.Module):
    """FSDP gathers the embedding and the head around a forward call, which the scorer bypasses."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, score: Callable[[], list[TokenScores]]) -> list[tuple[Tensor, Tensor | None]]:
        return [(scores.log_probs, scores.entropy) for scores in score()]


class ShardLearner(Learner):
    """Every rank must make the same calls, each with its own examples, which may be none."""

    def __init__(self, folder: Path, *arguments: Any, **options: Any) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self._saved = Checkpoint(folder)
        self._roots: dict[Scorer, nn.Module] = {}
        super().__init__(outline_model(str(folder)), *arguments, **options)

    def _prepare(self, model: PreTrainedModel) -> Scorer:
        scorer = Scorer(model, self._chat.vocab_size, self._temperature, self._settings, self.hardware)
        mesh = init_device_mesh(self.hardware.device.type, (self.ranks,))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        root = self._roots[scorer] = _Root(model)
        for module in [*(m for m in model.modules() if isinstance(m, GradientCheckpointingLayer)), root]:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
        root.to_empty(device=self.hardware.device)
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                saved = self._saved.entries.get(plain_name(name))
                buffer.copy_(saved.read() if saved else buffers[name])
            for name, weight in model.named_parameters():
                self._fill(name, weight)
        return scorer

    def _fill(self, name: str, weight: Tensor) -> None:
        """A rank reads only its own rows."""
        local, rows = own_rows(weight)
        saved = self._saved.entries.get(plain_name(original_name(name)))
        if ".lora_" in name:
            local.copy_(initial_adapter(name, weight.shape, self._seed)[rows])
        elif saved is None or saved.shape != tuple(weight.shape):
            raise InputError(
                f"The model in '{self._saved.folder}' does not hold '{name}' as the model has it, so it "
                "cannot be loaded in shards. Train it on one rank."
            )
        elif len(local):
            local.copy_(saved.read(rows))

    def _score(
        self, scorer: Scorer, examples: Sequence[Example], *, entropy: bool
    ) -> Iterator[tuple[list[int], list[TokenScores]]]:
        def run(batch: list[Example]) -> list[TokenScores]:
            return [
                TokenScores(*own) for own in self._roots[scorer](lambda: scorer.score(batch, entropy=entropy))
            ]

        batches = list(scorer.micro_batches(examples))
        rounds = torch.tensor(len(batches), device=self.hardware.device)
        dist.all_reduce(rounds, dist.ReduceOp.MAX)
        for members in batches:
            yield members, run([examples[member] for member in members])
        for _ in range(int(rounds) - len(batches)):  # each pass is a collective, which no rank may miss
            (filler,) = run([_FILLER])
            if torch.is_grad_enabled():
                (0 * filler.log_probs.sum()).backward()

    def _sum_over_ranks(self, value: Tensor) -> float:
        dist.all_reduce(value)
        return value.item()
