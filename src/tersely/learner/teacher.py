"""The teacher of self-distillation: the policy as it was at its last refresh."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from tersely.core.values import Example
from tersely.learner.divergence import Predictions
from tersely.learner.scorer import Scorer
from tersely.models.rounding import round_matrix
from tersely.models.shards import own_rows, whole


class Teacher:
    """A frozen snapshot of the `student`, which is the learner's trainable weights by name.

    In full training, the snapshot lives in `copy`, a second model that `scorer` runs. Under LoRA there is no
    copy: the snapshot is only the adapters, which are swapped into the student's model while the teacher
    runs.
    """

    def __init__(self, scorer: Scorer, student: Mapping[str, Tensor], copy: torch.nn.Module | None) -> None:
        self.scorer = scorer
        self.weights: Mapping[str, Tensor] = (
            dict(copy.named_parameters()) if copy else {n: w.detach().clone() for n, w in student.items()}
        )
        self._student = student
        self._shares_the_model = copy is None

    def predict(self, examples: Sequence[Example]) -> Predictions:
        """Predict each response's tokens after the teacher's prompt. Call it within `in_place`."""
        return self.scorer.predict([replace(e, prompt_ids=e.teacher_prompt_ids) for e in examples])

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Within the context, the scorer's model holds the teacher's weights and gradients are off."""
        names = list(self._student) if self._shares_the_model else []
        with torch.no_grad():
            live, own = ([own_rows(side[n])[0] for n in names] for side in (self._student, self.weights))
            kept = [weight.clone() for weight in live]
            try:
                _copy(live, own)
                yield
            finally:
                _copy(live, kept)

    @torch.no_grad()
    def refresh(self) -> None:
        """Take the student's present weights, rounded as its own matmuls read them."""
        for name, weight in self._student.items():
            own, rows = own_rows(self.weights[name])
            own.copy_(round_matrix(name, whole(weight.detach()), own.dtype)[rows])


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
