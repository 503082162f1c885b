"""One rank's shard of the learner, under FSDP2."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from tersely.core.errors import InputError
from tersely.core.values import Example, TokenScores
from tersely.hardware.memory import release_memory
from tersely.learner.divergence import Predictions
from tersely.learner.learner import Learner, Objective, Passes
from tersely.learner.scorer import Scorer
from tersely.learner.teacher import Teacher
from tersely.models.families import has_fast_path
from tersely.models.loading import load_config, outline_model, stored_in_bf16
from tersely.models.lora import initial_adapter, original_name
from tersely.models.precision import narrow_frozen_weights
from tersely.models.saved.model import SavedModel
from tersely.models.shards import own_rows, read_own_rows

# torch 2.11 cannot reset FSDP after an error, and lacks `all_gather_single` and `reduce_scatter_single`.
CAN_CATCH_UP = hasattr(FSDPModule, "reset_iter_state")

_FILLER = Example((0,), (0,), teacher_prompt_ids=(0,))


class ShardLearner(Learner):
    """One rank's shard of the learner. Every rank must make the same calls, even with no examples."""

    def __init__(self, saved: SavedModel, *arguments: Any, **options: Any) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self._saved = saved
        self._roots: dict[Scorer, Any] = {}
        self._collectives = _Tally()
        # The micro-batches of the present attempt: on this rank, and on the rank that has the most.
        self._own_rounds = self._rounds = 0
        super().__init__(outline_model(str(saved.folder), own_head=saved.falsely_tied), *arguments, **options)

    def backward(self, examples: Sequence[Example], objective: Objective) -> Passes:
        loss, log_probs = super().backward(examples, objective)
        dist.all_reduce(loss)
        return loss, log_probs

    def _prepare(self, model: PreTrainedModel) -> Scorer:
        """Shard a model without weights, fill this rank's shard from the files, and return its scorer."""
        # A shard is filled straight from the files, so it is kept in bf16 only if the files are.
        lossless = stored_in_bf16(load_config(str(self._saved.folder))) and has_fast_path(model.config)
        dtype = self.hardware.dtype if lossless else torch.float32
        narrow_frozen_weights(model, dtype, under_adapters=bool(self._settings.lora_rank))
        scorer = self._new_scorer(model)
        mesh = init_device_mesh(self.hardware.device.type, (self.ranks,))
        buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        root = self._roots[scorer] = _Root(model)
        modules: list[Any] = [one for one in model.modules() if isinstance(one, GradientCheckpointingLayer)]
        modules.append(root)
        for module in modules:
            fully_shard(module, mesh=mesh, reshard_after_forward=True)
            if CAN_CATCH_UP:
                module.set_custom_all_gather(_Collective(dist.all_gather_single, self._collectives))
                module.set_custom_reduce_scatter(_Collective(dist.reduce_scatter_single, self._collectives))
        root.to_empty(device=self.hardware.device)
        with torch.no_grad():
            for name, buffer in model.named_buffers():
                saved = self._saved.tensors.get(name)
                buffer.copy_(saved.read() if saved else buffers[name])
            for name, weight in model.named_parameters():
                self._fill(name, weight)
        return scorer

    def _fill(self, name: str, weight: Tensor) -> None:
        """Load this rank's rows of one weight."""
        saved = self._saved.tensors.get(original_name(name))
        if ".lora_" in name:
            local, rows = own_rows(weight)
            local.copy_(initial_adapter(name, weight.shape, self._seed)[rows])
        elif saved is None or saved.shape != tuple(weight.shape):
            raise InputError(
                f"The model in '{self._saved.folder}' does not hold '{name}' as the model has it, so it "
                "cannot be loaded in shards. Train it on one rank."
            )
        else:
            read_own_rows([saved], weight)

    def _passes(self, scorer: Scorer, examples: Sequence[Example], objective: Objective | None) -> Passes:
        result = super()._passes(scorer, examples, objective)
        self._fill_in(scorer, self._rounds - self._own_rounds)
        return result

    def _predict(self, teacher: Teacher, batch: Sequence[Example]) -> Predictions:
        def predict() -> tuple[Tensor, Tensor | None]:
            states, head = teacher.predict(batch)
            return states, None if head is None else head.clone()  # FSDP frees the gathered one

        return Predictions(*self._roots[teacher.scorer](predict))

    def _run(self, scorer: Scorer, score: Callable[[], list[TokenScores]]) -> list[TokenScores]:
        found = self._roots[scorer](lambda: [(s.log_probs, s.entropy, s.teacher_kl) for s in score()])
        return [TokenScores(*own) for own in found]

    def _fill_in(self, scorer: Scorer, passes: int) -> None:
        """Run passes on a dummy example that add no gradient. Every rank must take part in every pass."""
        for _ in range(passes):
            (filler,) = self._score_batch(scorer, [_FILLER], entropy=False)
            if torch.is_grad_enabled():
                (0 * filler.log_probs.sum()).backward()

    def _attempt(
        self, scorer: Scorer, examples: Sequence[Example], objective: Objective | None
    ) -> Passes | None:
        """Run the passes. If memory runs out on any rank, return None on all of them.

        When one rank runs out, the others are waiting for it in some all-gather or reduce-scatter. It replays
        its passes on a dummy example, skips the collectives that it has already taken part in, and joins the
        rest. Then all ranks can start again together.
        """
        self._own_rounds = len(list(scorer.micro_batches(examples)))
        self._rounds = _most_of_ranks(self._own_rounds)
        self._collectives.made = self._collectives.to_skip = 0
        if (result := super()._attempt(scorer, examples, objective)) is None:
            if not CAN_CATCH_UP:
                raise OSError(
                    f"Rank {self.rank} ran out of memory, and only torch 2.13 or later can retry on several "
                    f"ranks. Add --resume --set learner.micro_batch_tokens={self.micro_batching.tokens // 2}."
                )
            for root in self._roots.values():
                root.reset_iter_state()
            release_memory(self.hardware.device)
            self._collectives.to_skip = self._collectives.made
            self._fill_in(scorer, self._rounds)
        return None if _most_of_ranks(result is None) else result

    def _most_tokens(self, examples: Sequence[Example]) -> int:
        return _most_of_ranks(super()._most_tokens(examples))


@dataclass
class _Tally:
    """How many collectives this rank has made in the present attempt, and how many it must still skip."""

    made: int = 0
    to_skip: int = 0


@dataclass
class _Collective:
    """A counted all-gather or reduce-scatter, in the form that FSDP asks of a custom one."""

    collective: Callable[..., Any]
    tally: _Tally

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **options: Any) -> Any:
        if self.tally.to_skip:
            self.tally.to_skip -= 1
            output_tensor.zero_()
            return None
        work = self.collective(output_tensor, input_tensor, **options)
        self.tally.made += 1
        return work


class _Root(nn.Module):
    """Wraps scoring in a forward call, around which FSDP gathers the embedding and the head."""

    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> Any:
        return run()


def _most_of_ranks(number: int) -> int:
    """Return the largest of the numbers that the ranks pass in."""
    most = torch.tensor(int(number))
    dist.all_reduce(most, dist.ReduceOp.MAX, _cpu_group())
    return int(most)


@cache
def _cpu_group() -> dist.ProcessGroup:
    """Make a group on the CPUs, in which ranks agree without waiting for their devices."""
    group: dist.ProcessGroup = dist.new_group(backend="gloo")
    return group
