"""The driver's learner and sampler, which divide their work among the ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from tersely.engines.chat_format import ChatFormat
from tersely.engines.checkpoint import find_folder
from tersely.engines.cluster.ranks import Ranks, Station, unload
from tersely.engines.cluster.shard import ShardLearner
from tersely.engines.export import export_model
from tersely.engines.learner import Objective, Update
from tersely.engines.sampler import Completion, OnDone, Request
from tersely.engines.samplers import build_sampler
from tersely.engines.settings import LearnerSettings, SamplerSettings, Sampling
from tersely.types import Example

T = TypeVar("T")


class SpreadLearner:
    """The examples' weights were set over the whole update, so how they are divided changes no gradient."""

    def __init__(
        self, ranks: Ranks, model: str, chat: ChatFormat, settings: LearnerSettings, **options: Any
    ) -> None:
        self.hardware = ranks.station.hardware
        self.ranks = ranks.count
        self.updates = 0
        self._ranks = ranks
        self._chat = chat
        ranks.all(_open_learner, model, chat, settings, options)
        self.model = ranks.station.learner.model

    def log_probs(self, examples: Sequence[Example], *, reference: bool = False) -> list[Tensor]:
        shares = divide(examples, self.ranks)
        calls = [("log_probs", ([examples[i] for i in share],), {"reference": reference}) for share in shares]
        return _in_order(shares, self._ranks.each(_call_learner, calls))

    def update(self, examples: Sequence[Example], objective: Objective, lr: float) -> Update:
        shares = divide(examples, self.ranks)
        calls: list[tuple[Any, ...]] = [
            ("update", ([examples[i] for i in share], objective, lr), {}) for share in shares
        ]
        updates: list[Update] = self._ranks.each(_call_learner, calls)
        self.updates += updates[0].applied
        return replace(
            updates[0],
            log_probs=_in_order(shares, [update.log_probs for update in updates]),
            rank_tokens=tuple(sum(len(examples[i].token_ids) for i in share) for share in shares),
        )

    def weights(self) -> Mapping[str, Tensor]:
        return _GatheredWeights(self._ranks)

    def adapters(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = self._ranks.all(_gather_adapters)[0]
        return tensors

    def save(self, folder: Path) -> None:
        self._ranks.all(_call_learner, "save", (folder.resolve(),), {})

    def restore(self, folder: Path) -> None:
        self._ranks.all(_call_learner, "restore", (folder.resolve(),), {})

    def export(self, folder: Path) -> None:
        export_model(self.model, self.weights(), self._chat, folder)


class SpreadSampler:
    """A built-in sampler on every rank. A response depends on its seed, and not on the rank that draws it."""

    def __init__(self, ranks: Ranks, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
        self._ranks = ranks
        ranks.all(_open_sampler, chat, settings, cuda_path)

    def generate(
        self, requests: Sequence[Request], sampling: Sampling, on_done: OnDone = lambda _: None
    ) -> list[list[Completion]]:
        shares = [range(rank, len(requests), self._ranks.count) for rank in range(self._ranks.count)]
        found = self._ranks.each(_generate, [([requests[i] for i in share], sampling) for share in shares])
        completions = _in_order(shares, found)
        for request, rows in zip(requests, completions, strict=True):
            for row in rows:
                row.request = request  # it came back from its rank as a copy
            on_done(rows)
        return completions

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Each rank gathers them from the shards itself."""
        self._ranks.all(_refresh_sampler)


def divide(examples: Sequence[Example], ranks: int) -> list[list[int]]:
    """Runs of about equal tokens, in an order that keeps a prompt's responses together."""
    order = sorted(range(len(examples)), key=lambda index: examples[index].prompt_ids)
    sizes = [len(examples[index].token_ids) for index in order]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    total = sum(sizes)
    for index, size, end in zip(order, sizes, accumulate(sizes), strict=True):
        shares[(2 * end - size) * ranks // (2 * total)].append(index)
    return shares


class _GatheredWeights(Mapping[str, Tensor]):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names = list(ranks.station.learner.weights())

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._names:
            raise KeyError(name)
        self._ranks.all(_gather_weight, name)
        tensor: Tensor = self._ranks.station.gathered
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _in_order(shares: Sequence[Sequence[int]], results: Sequence[Sequence[T]]) -> list[T]:
    found = {
        i: item
        for share, own in zip(shares, results, strict=True)
        for i, item in zip(share, own, strict=True)
    }
    return [found[index] for index in range(len(found))]


# The rest runs on every rank.


def _open_learner(
    station: Station,
    model: str,
    chat: ChatFormat,
    settings: LearnerSettings,
    options: dict[str, Any],
) -> None:
    unload(station)  # the stage before must be gone before this one takes its memory
    station.learner = ShardLearner(find_folder(model), chat, settings, station.hardware, **options)


def _call_learner(station: Station, method: str, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    return getattr(station.learner, method)(*arguments, **options)


def _gather_weight(station: Station, name: str) -> None:
    station.gathered = station.learner.weights()[name]


def _gather_adapters(station: Station) -> Any:
    tensors = station.learner.adapters()
    return tensors if station.learner.rank == 0 else None


def _open_sampler(station: Station, chat: ChatFormat, settings: SamplerSettings, cuda_path: bool) -> None:
    model, hardware = station.learner.model, station.hardware
    station.sampler = build_sampler(model, chat, settings, hardware, sharded=True, cuda_path=cuda_path)


def _refresh_sampler(station: Station) -> None:
    station.sampler.load_weights(station.learner.weights())


def _generate(station: Station, requests: list[Request], sampling: Sampling) -> list[list[Completion]]:
    completions: list[list[Completion]] = station.sampler.generate(requests, sampling)
    return completions
