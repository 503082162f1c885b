"""The refiner of Critique-GRPO."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, Literal, Self

from pydantic import PositiveInt, model_validator

from tersely.algorithms.critique.leakage import Leak, find_leaks, find_mention
from tersely.algorithms.critique.prompts import ANSWER_AGAIN, Prompts, fill, shorten_to_fit, stated_verdict
from tersely.algorithms.refiners import Refiner
from tersely.algorithms.workbench import Workbench
from tersely.chat import thinking
from tersely.chat.models import ChatModelSettings, NamedChatModel, Question
from tersely.core.errors import InputError
from tersely.core.seeds import derive_seed
from tersely.core.values import Group, Message, Plan, Rollout
from tersely.verifiers.verifier import Verifier

CritiqueKind = Literal["indicative", "ground-truth", "cot", "verifier"]

_METRICS = (
    "groups_triggered", "groups_rescued", "groups_rejected", "refinements", "refinements_rejected",
    "critique_tokens", "refinement_tokens", "critique_failures", "critique_prompts_shortened",
)  # fmt: skip


@dataclass(frozen=True)
class Refinement:
    """A second attempt at a problem. `leak` is why the leakage check rejects it, or None if it passes."""

    rollout: Rollout
    leak: Leak | None


class Critique(Refiner):
    """Critique-GRPO (arXiv 2506.03106) critiques each response, answers again, and keeps one such refinement.

    A correct refinement is preferred, and it replaces a wrong response. A prompt too long for the context
    loses the middle of the response, and then of the critique.

    Attributes:
        trigger: Which groups are refined: those that are `all-wrong`, or `always` every group.
        critique: `indicative` gives only the verdict, `ground-truth` adds the gold, `verifier` adds the
            verifier's reason, such as a failing test, and `cot` is a critic's review. Outside maths
            it is `verifier` unless you set it.
        critic: The chat model that writes `cot` critiques, which is the policy unless you name one. A review
            that contradicts the verifier is asked for again, and then dropped.
        critic_sees_gold: Show the gold to the critic.
        writer: A chat model that writes the refinements in place of the policy, for weak-to-strong training.
        responses: Refine only this many responses of a group, and not all.
        guard: Reject refinements that copy the answer from the critique. This leakage check is not in the
            paper.
        prompts: The templates of critiques and requests.
    """

    kind: ClassVar[str] = "critique"
    trigger: Literal["all-wrong", "always"] = "all-wrong"
    critique: CritiqueKind = "ground-truth"
    critic: NamedChatModel = ChatModelSettings()
    critic_sees_gold: bool = True
    writer: NamedChatModel | None = None
    responses: PositiveInt | None = None
    guard: bool = True
    prompts: Prompts = Prompts()

    @model_validator(mode="after")
    def _check_critic(self) -> Self:
        if self.critic.model and self.critique != "cot":
            raise ValueError(
                f"a critic writes only `cot` critiques. Set refiner.critique=cot, not {self.critique}."
            )
        return self

    def suited_to(self, verifier: Verifier, *, keep_kind: bool) -> Self:
        """Return a copy whose defaults suit the verifier. With `keep_kind`, the kind of critique stays.

        The defaults are the paper's, for maths. They do not suit a task where the whole reply is the answer.
        """
        if verifier.lead_in:
            return self
        request = {} if "refinement" in self.prompts.model_fields_set else {"refinement": ANSWER_AGAIN}
        kind = self.critique if keep_kind else "verifier"
        return self.model_copy(update={"critique": kind, "prompts": self.prompts.model_copy(update=request)})

    def check(self, plan: Plan) -> None:
        if self.critique == "ground-truth" and not all(p.gold or p.self_gold for p in plan.problems):
            raise InputError(
                "A `ground-truth` critique needs a gold in every row. Set refiner.critique=verifier."
            )

    def refine(self, groups: Sequence[Group], workbench: Workbench) -> list[Group]:
        """Give each triggered group one of its refinements.

        Metrics:
            groups_triggered: The groups that were sent for critique.
            groups_rescued: The all-wrong groups that gained a correct refinement.
            groups_rejected: The all-wrong groups whose every correct refinement was rejected by the leakage
                check.
            refinements: The refinements that were written.
            refinements_rejected: The refinements that the leakage check rejected.
            critique_tokens: The tokens of the critic's reviews.
            refinement_tokens: The tokens of the refinements.
            critique_failures: The responses that got no refinement, because a model failed, the critic
                contradicted the verifier, or the problem alone filled the context.
            critique_prompts_shortened: The prompts that lost their middle to fit the context.
        """
        for metric in _METRICS:
            workbench.count(metric, 0)
        triggered = {i: g for i, g in enumerate(groups) if self.trigger == "always" or not g.successes}
        refined = list(groups)
        for index, found in zip(triggered, self.refinements([*triggered.values()], workbench), strict=True):
            group = groups[index]
            refined[index] = _with_one_of(group, [entry.rollout for entry in found if not entry.leak])
            if not group.successes and any(entry.rollout.correct for entry in found):
                workbench.count("groups_rescued" if refined[index].successes else "groups_rejected")
        workbench.count("groups_triggered", len(triggered))
        return refined

    def refinements(self, groups: Sequence[Group], workbench: Workbench) -> list[list[Refinement]]:
        """Critique each group's responses, and return all its refinements, including the rejected ones."""
        cases = [
            (i, _facts(g, rollout)) for i, g in enumerate(groups) for rollout in g.rollouts[: self.responses]
        ]
        critiques = self._critiques([(groups[index], facts) for index, facts in cases], workbench)
        attempts = []
        for (index, facts), critique in zip(cases, critiques, strict=True):
            group = groups[index]
            writer = self.writer or ChatModelSettings(max_tokens=group.limit)
            values = {**facts, "critique": critique or ""}
            turns = group.problem.messages[: -1 if group.problem.opening else None]
            earlier = turns[:-1] if turns[-1]["role"] == "user" else turns  # a tool's result must stay
            if critique and (chat := _chat(self.prompts.refinement, values, earlier, writer, workbench)):
                attempts.append((index, critique, chat))
        rollouts = workbench.retry([(groups[index], chat) for index, _, chat in attempts], self.writer)
        answered = zip(attempts, rollouts, strict=True)
        written = [(index, critique, rollout) for (index, critique, _), rollout in answered if rollout]
        leaks = self._leaks([(groups[index], rollout) for index, _, rollout in written], workbench)

        found: list[list[Refinement]] = [[] for _ in groups]
        for (index, critique, rollout), leak in zip(written, leaks, strict=True):
            found[index].append(Refinement(replace(rollout, notes={"critique": critique}), leak))
            workbench.count("refinements")
            workbench.count("refinements_rejected", leak is not None)
            workbench.count("refinement_tokens", rollout.tokens)
        workbench.count("critique_failures", len(cases) - len(written))
        return found

    def _leaks(self, written: Sequence[tuple[Group, Rollout]], workbench: Workbench) -> list[Leak | None]:
        if not self.guard:
            return [None] * len(written)
        if self.critique in ("indicative", "verifier"):  # these hold no answer to copy
            return [find_mention(rollout.text, group.problem) for group, rollout in written]
        return find_leaks(written, workbench, by_policy=self.writer is None)

    def _critiques(
        self, cases: Sequence[tuple[Group, Mapping[str, str]]], workbench: Workbench
    ) -> list[str | None]:
        """Write a critique for each response, from its facts. None means that the critic failed."""
        prompts = self.prompts
        if self.critique != "cot":
            text = getattr(prompts, self.critique.replace("-", "_"))
            return [fill(text, facts).strip() for _, facts in cases]
        questions = []
        for index, (group, facts) in enumerate(cases):
            text = prompts.cot if self.critic_sees_gold and facts["gold"] else prompts.cot_without_gold
            chat = _chat(text, facts, (), self.critic, workbench)
            # One that cannot be made to fit is asked as it is, so that it counts as the critic's failure.
            chat = chat or [Message(role="user", content=fill(text, facts))]
            agrees = partial(_agrees, correct=facts["verdict"] == "correct")
            questions.append(Question(chat, derive_seed(group.seed, "critique", index), agrees))
        critiques: list[str | None] = []
        for (_, facts), reply in zip(cases, workbench.ask(self.critic, questions), strict=True):
            workbench.count("critique_tokens", reply.tokens)
            review = (thinking.reply(reply.text) or "").strip()
            if review and stated_verdict(review) is None:
                review += "\n" + fill(prompts.indicative, facts)
            critiques.append(review or None)
        return critiques


def _facts(group: Group, rollout: Rollout) -> dict[str, str]:
    """Collect the values that the templates can use about one response."""
    return {
        "problem": group.problem.question,
        "gold": group.problem.gold,
        "response": rollout.text.strip(),
        "verdict": "correct" if rollout.correct else "incorrect",
        "reason": "It was cut off for its length." if rollout.cut_off else rollout.grade.reason,
    }


def _agrees(reply: str, *, correct: bool) -> bool:
    """Tell whether a critic's reply holds a review that does not contradict the verifier."""
    review = (thinking.reply(reply) or "").strip()
    return bool(review) and stated_verdict(review) in (None, correct)


def _chat(
    text: str,
    values: Mapping[str, str],
    earlier: Sequence[Message],
    model: ChatModelSettings,
    workbench: Workbench,
) -> list[Message] | None:
    """Fill a template as the turn after `earlier`, cut to fit the context. Return None if it cannot fit."""

    def messages(filling: Mapping[str, str]) -> list[Message]:
        return [*earlier, Message(role="user", content=fill(text, filling))]

    order = [name for name in ("response", "critique") if name in values]
    fitted = shorten_to_fit(values, order, lambda filling: workbench.fits(model, messages(filling)))
    workbench.count("critique_prompts_shortened", fitted is not None and fitted != values)
    return None if fitted is None else messages(fitted)


def _with_one_of(group: Group, refinements: Sequence[Rollout]) -> Group:
    """Put one refinement, a correct one if possible, in place of one response, a wrong one if possible."""
    if not refinements:
        return group
    draw = random.Random(derive_seed(group.seed, "refinement"))
    chosen = draw.choice([rollout for rollout in refinements if rollout.correct] or refinements)
    places = range(len(group.rollouts))
    place = draw.choice([i for i in places if not group.rollouts[i].correct] or places)
    return replace(group, rollouts=(*group.rollouts[:place], chosen, *group.rollouts[place + 1 :]))
