"""PM4GRPO's rewards (arXiv 2510.25065) for how a response reasons, beside whether it is right."""

import logging
from collections.abc import Sequence
from typing import ClassVar

from tersely.algorithms.process_mining.conformance import compare_traces
from tersely.algorithms.process_mining.labeller import Ask, Labelling, Tag
from tersely.algorithms.rewards import Reward
from tersely.algorithms.workbench import Workbench
from tersely.chat.thinking import CLOSE, OPEN, ThinkingFormat, format_in, prompt_opens
from tersely.core.errors import InputError
from tersely.core.values import Group, Plan, Problem, Rollout

log = logging.getLogger(__name__)


class Format(Reward):
    """PM4GRPO's format reward is 1 if the response closes the thinking that it, or its prompt, opened.

    Attributes:
        tags: The opening and closing tags of the thinking. Left as they are, they stand for the model's own.
    """

    kind: ClassVar[str] = "format"
    advice_if_constant: ClassVar[str] = (
        "If the model has no think tags, set prompt.thinking_tags or switch it off."
    )
    tags: tuple[Tag, Tag] = (OPEN, CLOSE)

    def score(self, group: Group) -> list[float]:
        given = group.thinking if self.tags == (OPEN, CLOSE) else ThinkingFormat.of_tags(*self.tags)
        opened = prompt_opens(group.reply_prefix, given)

        def closes(text: str) -> bool:
            form = given or format_in(text)
            return (opened or form.open in text) and form.reply(text, opened=opened) is not None

        return [float(closes(rollout.text)) for rollout in group.rollouts]


class Conformance(Reward, Labelling):
    """PM4GRPO's conformance reward scores how well a response's reasoning follows a teacher's.

    It is the harmonic mean of fitness and precision of the teacher's trace on the response's mined tree. A
    response whose labelling fails, or whose problem has no teacher, gets its group's mean.

    Attributes:
        guarded: Use the padding-proof score, which has overlap in place of precision. A model can raise the
            paper's score by padding its reasoning.
        optional: Accept data with no teacher's solutions, and leave the reward out for it.
        correct_only: Give 0 to a response that is wrong or cut off, so that good form earns nothing there.
    """

    kind: ClassVar[str] = "conformance"
    advice_if_dominant: ClassVar[str] = (
        "The model is learning the teacher's form more than the answers, and may lose accuracy. Raise "
        "--max-tokens if many responses are cut off, lower the reward's `weight`, or set its `correct_only`."
    )
    guarded: bool = False
    optional: bool = False
    correct_only: bool = False

    def check(self, plan: Plan) -> None:
        taught = [problem for problem in plan.problems if _has_teacher(problem)]
        if not taught and not self.optional:
            raise InputError(
                "The conformance reward needs a teacher's solutions, and the data has none. Name their "
                "column with --set columns.solution=NAME, or have them written with "
                "`tersely label --teacher MODEL`."
            )
        if untaught := len(plan.problems) - len(taught):
            log.warning(
                f"{untaught:,} of {len(plan.problems):,} problems have no teacher: "
                "conformance is left out for them."
            )
        names = set(self.names)
        for problem in taught:
            if unknown := set(problem.teacher_trace or ()) - names:
                raise InputError(
                    f"The teacher trace of problem {problem.id} holds '{min(unknown)}', which is not among "
                    "the reward's activities. Give the reward the activities that `tersely label` was given."
                )

    def score(self, group: Group) -> list[float | None]:
        if self.labeller:
            raise InputError("A chat labeller works only inside a run. Use the offline one here.")
        return self._scores([group], None)[0]

    def score_all(self, groups: Sequence[Group], workbench: Workbench) -> list[list[float | None]]:
        """Score all groups with one round of labelling.

        Metrics:
            conformance_failures: The responses that the labeller failed on. They get their group's mean.
            conformance_zeros: The responses that were labelled and scored 0.
            conformance_shortened: The comparisons in which a trace of over 2,048 steps lost its middle.
        """
        for metric in ("conformance_failures", "conformance_zeros", "conformance_shortened"):
            workbench.count(metric, 0)
        return self._scores(groups, workbench)

    def _scores(self, groups: Sequence[Group], workbench: Workbench | None) -> list[list[float | None]]:
        taught = [group for group in groups if _has_teacher(group.problem)]
        texts = [self._text(g, r) for g in taught for r in g.rollouts if r.correct or not self.correct_only]
        texts += [group.problem.solution or "" for group in taught if not group.problem.teacher_trace]
        ask: Ask = workbench.ask if workbench else lambda *_: []
        traces = dict(zip(texts, self.traces(texts, ask), strict=True))

        def score(group: Group, rollout: Rollout) -> float | None:
            if not _has_teacher(group.problem):
                return None
            if self.correct_only and not rollout.correct:
                return 0.0
            student = traces[self._text(group, rollout)]
            teacher = group.problem.teacher_trace or traces[group.problem.solution or ""]
            if student is None or teacher is None:
                if workbench:
                    workbench.count("conformance_failures")
                return None
            scores = compare_traces(student, teacher)
            value = scores.score(guarded=self.guarded)
            if workbench:
                workbench.note(rollout, trace=student, teacher_trace=teacher)
                workbench.count("conformance_shortened", scores.shortened)
                workbench.count("conformance_zeros", value == 0)
            return value

        return [[score(group, rollout) for rollout in group.rollouts] for group in groups]

    def _text(self, group: Group, rollout: Rollout) -> str:
        own = group.thinking if self.tags == (OPEN, CLOSE) else None
        return own.in_think_tags(rollout.text) if own else rollout.text


def _has_teacher(problem: Problem) -> bool:
    return bool(problem.teacher_trace or problem.solution)
