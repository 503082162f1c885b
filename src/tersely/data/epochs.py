"""The order in which problems are trained on."""

import random
from collections.abc import Sequence
from typing import Generic, TypeVar

from tersely.seeds import derive_seed

T = TypeVar("T")


class ShuffledEpochs(Generic[T]):
    """Deals items in endless epochs, each shuffled anew. `position` is all the state there is."""

    def __init__(self, problems: Sequence[T], seed: int) -> None:
        self.position = 0
        self._problems = problems
        self._seed = seed
        self._epoch = -1
        self._order: list[T] = []

    def take(self, count: int) -> list[T]:
        return [self._next() for _ in range(count)]

    def _next(self) -> T:
        epoch, index = divmod(self.position, len(self._problems))
        if epoch != self._epoch:
            self._epoch, self._order = epoch, list(self._problems)
            random.Random(derive_seed(self._seed, "epoch", epoch)).shuffle(self._order)
        self.position += 1
        return self._order[index]
