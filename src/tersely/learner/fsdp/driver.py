"""The learner as rank 0 sees it, which divides each update among the ranks' shards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any

from torch import Tensor

from tersely.core.values import Example
from tersely.hardware.ranks import Ranks, RankState, in_order, unload
from tersely.learner.fsdp.shard import ShardLearner
from tersely.learner.learner import Objective, Update
from tersely.learner.settings import LearnerSettings
from tersely.models.chat_format import ChatFormat
from tersely.models.lora import Adapter
from tersely.models.saved.original import open_original


class MultiRankLearner:
    """Opens a `ShardLearner` on every rank, and acts as one `Trainable` for rank 0.

    `model` is a folder or a name on the hub, and `options` are those of `Learner`. The examples' weights are
    set over the whole update, so dividing them among the ranks does not change the gradient.
    """

    def __init__(
        self, ranks: Ranks, model: str, chat: ChatFormat, settings: LearnerSettings, **options: Any
    ) -> None:
        self.hardware = ranks.state.hardware
        self.ranks = ranks.count
        self.updates = 0
        self._ranks = ranks
        ranks.all(_open_learner, model, chat, settings, options)
        self.model = ranks.state.learner.model

    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        shares = divide(examples, self.ranks)
        calls = [([examples[i] for i in share], reference) for share in shares]
        return in_order(shares, self._ranks.each(_log_probs, calls))

    def update(self, examples: Sequence[Example], objective: Objective, lr: float) -> Update:
        shares = divide(examples, self.ranks)
        calls = [("update", [examples[i] for i in share], objective, lr) for share in shares]
        updates: list[Update] = self._ranks.each(_call_learner, calls)
        self.updates += updates[0].applied
        return replace(
            updates[0],
            log_probs=in_order(shares, [update.log_probs for update in updates]),
            rank_tokens=tuple(sum(len(examples[i].token_ids) for i in share) for share in shares),
        )

    def refresh_teacher(self) -> None:
        self._ranks.all(_call_learner, "refresh_teacher")

    def weights(self) -> Mapping[str, Tensor]:
        return _GatheredWeights(self._ranks)

    def adapters(self) -> dict[str, Adapter]:
        adapters: dict[str, Adapter] = self._ranks.all(_gather_adapters)[0]
        return adapters

    def save(self, folder: Path) -> None:
        self._ranks.all(_call_learner, "save", folder.resolve())

    def restore(self, folder: Path) -> None:
        self._ranks.all(_call_learner, "restore", folder.resolve())


def divide(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Divide the examples, by index, into shares of about equal tokens. A prompt's responses are adjacent."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].prompt_ids)
    sizes = [len(examples[index].token_ids) for index in order]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total = sum(sizes)
    for index, size, end in zip(order, sizes, accumulate(sizes), strict=True):
        shares[(2 * end - size) * ranks // (2 * total)].append(index)
    return shares


class _GatheredWeights(Mapping[str, Tensor]):
    """The sharded model's weights. Reading one has all ranks gather it, so only one is whole at a time."""

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names = list(ranks.state.learner.weights())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        self._ranks.all(_gather_weight, name)
        tensor: Tensor = self._ranks.state.gathered
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


# The functions below run on every rank.


def _open_learner(
    state: RankState, model: str, chat: ChatFormat, settings: LearnerSettings, options: dict[str, Any]
) -> None:
    unload(state)  # free the previous stage's learner before this one takes its memory
    state.learner = ShardLearner(open_original(model), chat, settings, state.hardware, **options)


def _call_learner(state: RankState, method: str, *arguments: Any) -> Any:
    return getattr(state.learner, method)(*arguments)


def _log_probs(state: RankState, examples: list[Example], reference: bool) -> Any:
    return state.learner.log_probs(examples, reference=reference)


def _gather_weight(state: RankState, name: str) -> None:
    state.gathered = state.learner.weights()[name]


def _gather_adapters(state: RankState) -> Any:
    tensors = state.learner.adapters()
    return tensors if state.learner.rank == 0 else None
