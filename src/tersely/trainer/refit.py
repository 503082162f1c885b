"""The step of `stop`: probe more of the original's responses, and fit the closing row to all so far."""

import logging
from collections.abc import Sequence
from copy import deepcopy

import torch

from tersely.algorithms.trimming.row_evidence import RowEvidence, row_evidence
from tersely.algorithms.trimming.row_fit import FOLDS, VALIDATION, fit_row
from tersely.algorithms.trimming.stop_points import Probed, find_stop_points
from tersely.config.schema import TrainConfig
from tersely.core.progress import progress_bar
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Problem
from tersely.learner.closing_row import ClosingRowLearner
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.requests import SampleRequest
from tersely.tasks.task import Variant
from tersely.trainer.batch import Batch
from tersely.trainer.logged import logged_response
from tersely.trainer.metrics import StepResult
from tersely.trainer.reinforcement import ReinforcementStep
from tersely.trainer.step import collect_batch

log = logging.getLogger(__name__)


class RefitStep(ReinforcementStep):
    """Collects a batch as any step does. Each step also takes its share of the `validation` problems."""

    _learner: ClosingRowLearner

    def __init__(
        self,
        config: TrainConfig,
        problems: Sequence[Problem],
        policy: TokenPolicy,
        learner: ClosingRowLearner,
        validation: Sequence[Problem],
    ) -> None:
        super().__init__(config, problems, policy, learner)
        self._validation = validation

    def __call__(self, step: int, lr: float) -> StepResult:
        config, learner, workbench = self.recipe, self._learner, self._workbench()
        before = learner.change
        learner.change_row(torch.zeros_like(before))  # the replay needs responses that no new row has cut
        try:
            batch = collect_batch(step, config, self._problems, self._policy, workbench)
            groups = [*batch.kept, *self._sample_validation(step, batch)]
            with batch.timing("refining"):
                probed = find_stop_points(
                    [(g, one) for g in groups for one in g.rollouts], workbench, bare=True
                )
            with batch.timing("learning"):
                evidence = self._evidence(probed, sum(len(group.rollouts) for group in batch.kept))
        finally:
            learner.change_row(before)
        with batch.timing("learning"):
            figures = self._refit(evidence)
        workbench.count("trimmed", sum(bool(one.trimmed) for one in probed))
        self.state = deepcopy(self._problems.state)
        return StepResult(config, batch, [[0.0] * len(g.rollouts) for g in batch.kept], [], 1, figures)

    def _sample_validation(self, step: int, batch: Batch) -> list[Group]:
        config, share = self.recipe, self.recipe.prompts // 2
        variant, chat = Variant(config.sampling, config.token_limit), self._policy.chat
        requests = [
            SampleRequest(one, derive_seed(config.seed, "eagerness", one.id), 1, variant, logged)
            for one in self._validation[(step - 1) * share : step * share]
            for logged in [logged_response(one, chat, self.state.opening)]
        ]
        with batch.timing("sampling"):
            groups = self._policy.sample(requests)
        fresh = (one for group in groups for one in group.rollouts if one.origin == "sampled")
        batch.counts["sampled_tokens"] += sum(rollout.tokens for rollout in fresh)
        return groups

    def _evidence(self, probed: Sequence[Probed], trained: int) -> RowEvidence:
        """Add these responses to the evidence so far. All but the first `trained` are the validation's."""
        learner = self._learner
        parts = [RowEvidence(**learner.evidence)] if learner.evidence else []
        first = int(parts[0].response[-1]) + 1 if parts else 0
        with progress_bar("Reading hidden states", len(probed)) as advance:
            for number, one in enumerate(probed):
                fold = derive_seed(one.group.problem.id) % FOLDS if number < trained else VALIDATION
                pieces = self._policy.chat.pieces(one.rollout.token_ids)
                parts.append(row_evidence(one, pieces, learner.read, first + number, fold))
                advance()
        return RowEvidence.joined(parts)

    def _refit(self, evidence: RowEvidence) -> dict[str, float]:
        """Fit the row, and put it into the model.

        Metrics:
            eagerness: In `stop`, what is added to the fitted log-odds of closing the thinking.
            expected_accuracy_change: What a replay of held-out responses expects of that row, as a share.
            expected_tokens_saved: The tokens that the replay expects it to save in a response.
        """
        config, learner = self.recipe, self._learner
        loss = config.closing_row
        assert loss
        fit = fit_row(evidence, config.sampling.temperature, loss.caution, loss.allowed_loss / 100)
        learner.evidence, learner.updates = vars(evidence), learner.updates + 1
        learner.change_row(fit.change)
        log.info(
            f"On responses that it was not fitted to, the row should save {fit.tokens_saved:,.0f} tokens "
            f"each, and change accuracy by {100 * fit.accuracy_change:+z.1f} points."
        )
        return {
            "eagerness": fit.eagerness,
            "expected_accuracy_change": fit.accuracy_change,
            "expected_tokens_saved": fit.tokens_saved,
        }
