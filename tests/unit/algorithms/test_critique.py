from collections import Counter
from dataclasses import replace

import pytest
import torch
from support import (
    CPU,
    build_literate_model,
    load_sampler,
    make_group,
)

from tersely import InputError
from tersely.algorithms.critique.prompts import fill, shorten_to_fit
from tersely.algorithms.critique.refiner import Critique
from tersely.algorithms.losses import Clipped
from tersely.chat.models import Reply
from tersely.config.resolve import resolve_train
from tersely.core.values import Example, Grade, Rollout, TokenScores
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.models.chat_format import ChatFormat
from tersely.rollout.chat_models import ChatModels
from tersely.rollout.grader import Grader
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.requests import SampleRequest
from tersely.rollout.workbench import StepWorkbench
from tersely.tasks.task import Variant

GOOD, WRONG, BARE = ("1 + 1 = 2", "correct"), ("1 + 2 = 3", "wrong"), ("The answer is 2.", "correct")


class ScriptedBench:
    def __init__(self, refinements, review="It miscounts."):
        self.refinements, self.review = refinements, review
        self.counts, self.prompts, self.questions = Counter(), [], []

    def retry(self, attempts, writer=None):
        self.prompts += [messages for _, messages in attempts]
        script = self.refinements[: len(attempts)]
        return [
            Rollout((7,), text, Grade(status, text.strip(".")[-1]), origin="refined")
            for text, status in script
        ]

    def carry_on(self, beginnings):
        return [" 3."] * len(beginnings)

    def ask(self, model, questions):
        self.questions += questions
        return [Reply(self.review, 3) if q.accept(self.review) else Reply(fault="refused") for q in questions]

    def fits(self, model, messages):
        return True

    def count(self, metric, amount=1):
        self.counts[metric] += amount


def refine(correct, refinements, seed=0, review="It miscounts.", **options):
    bench = ScriptedBench(refinements, review)
    (group,) = Critique.parse(options).refine([make_group(correct, seed=seed)], bench)
    return group, bench


def test_the_shaped_loss_and_its_gradient():
    log_probs = torch.tensor([0.01, 0.1, 1]).log().requires_grad_()
    example = Example((0,), (7, 7, 7), 1.0, origin="refined", old_log_probs=torch.full((3,), -50.0))
    losses = Clipped().token_losses(example, TokenScores(log_probs))
    assert (-losses).tolist() == pytest.approx([0.0909, 0.5, 0.9091], abs=1e-4)
    assert (-torch.autograd.grad(losses.sum(), log_probs)[0]).tolist() == pytest.approx(
        [0.0826, 0.25, 0.0826], abs=1e-4
    )
    torch.testing.assert_close(
        Clipped(refined_weight=7).token_losses(example, TokenScores(log_probs)), 7 * losses
    )
    for loss, row in ((Clipped(shaping=False), example), (Clipped(), replace(example, origin="sampled"))):
        assert loss.token_losses(row, TokenScores(log_probs)).tolist() == pytest.approx([-1.2] * 3)


def test_seven_failures_and_a_correct_refinement():
    config = resolve_train("critique", {"model": "", "data": ""}, detect_profile=lambda _: "paper")
    assert config.advantage.compute([make_group([0] * 7 + [1])]) == [[-0.125] * 7 + [0.875]]
    assert (config.prompts, config.updates, config.loss.kl, config.loss.average) == (128, 2, 0, "limit")


def test_one_correct_refinement_replaces_one_response():
    group, bench = refine([0] * 4, [WRONG, BARE, GOOD, WRONG])
    assert [(r.text, r.origin) for r in group.rollouts if r.correct] == [("1 + 1 = 2", "refined")]
    assert (len(group.rollouts), group.solve_rate) == (4, 0)
    assert [bench.counts[f"groups_{name}"] for name in ("triggered", "rescued", "rejected")] == [1, 1, 0]


def test_a_leak_is_rejected_unless_the_guard_is_off():
    group, bench = refine([0, 0], [BARE, WRONG])
    assert (group.successes, bench.counts["groups_rejected"], bench.counts["refinements_rejected"]) == (
        0,
        1,
        1,
    )
    assert refine([0, 0], [BARE, WRONG], guard=False)[0].successes == 1


def test_the_triggers_and_the_seeded_choice_of_a_wrong_place():
    assert not refine([1, 0, 0], [GOOD] * 3)[1].prompts

    def place(seed):
        group, _ = refine([1, 0, 0], [GOOD] * 3, seed, trigger="always")
        return [rollout.origin for rollout in group.rollouts].index("refined")

    places = [place(seed) for seed in range(20)]
    assert set(places) == {1, 2}
    assert places == [place(seed) for seed in range(20)]


@pytest.mark.parametrize(
    ("options", "critique", "critic_sees_gold"),
    [
        ({"critique": "indicative"}, "This solution is incorrect.\n", None),
        ({}, "This solution is incorrect. The right answer is 2.", None),
        ({"critique": "cot"}, "It miscounts.\nThis solution is incorrect.", True),
        ({"critique": "cot", "critic_sees_gold": False}, "It miscounts.", False),
        (
            {"prompts": {"ground_truth": "Box \\boxed{{gold}} as \\boxed{answer}"}},
            "\\boxed{2} as \\boxed{answer}",
            None,
        ),
    ],
)
def test_each_kind_of_critique_reaches_a_fresh_chat(options, critique, critic_sees_gold):
    _, bench = refine([0], [GOOD], **options)
    ((message,),) = bench.prompts
    assert critique in message["content"]
    assert next(("2" in q.messages[0]["content"] for q in bench.questions), None) == critic_sees_gold


def test_a_verdict_against_the_grader_costs_the_critique():
    _, bench = refine([0], [GOOD], review="Fine. **Verdict:** Correct", critique="cot")
    assert (bench.prompts, bench.counts["critique_failures"]) == ([], 1)
    assert refine([0], [GOOD], review="Verdict: not correct", critique="cot")[0].successes == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": {"refinement": "{problem} {critiqe}"}}, "Did you mean 'critique'"),
        ({"prompts": {"refinement": "{problem} {critique} {gold}"}}, "nothing fills {gold}"),
        ({"prompts": {"cot": "{problem}"}}, "leaves out {response}"),
        ({"critic": "other"}, "refiner.critique=cot"),
        ({"critique": "cot", "critic": {"url": "http://h/v1"}}, "no model"),
    ],
)
def test_faulty_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Critique.parse(options)


def test_shortening_takes_the_middle_of_the_response_and_then_of_the_critique():
    def fitted(room):
        values = {"response": "a" * 20 + "z" * 20, "critique": "b" * 10 + "y" * 10}
        return shorten_to_fit(values, ["response", "critique"], lambda v: len("".join(v.values())) <= room)

    assert fitted(31) == {"response": "aa\n[...]\nzz", "critique": "b" * 10 + "y" * 10}
    assert fitted(16) == {"response": "\n[...]\n", "critique": "b\n[...]\ny"}
    assert fitted(13) is None
    assert fill("{problem}", {"problem": "{gold}", "gold": "2"}) == "{gold}"


def test_an_overlong_refinement_prompt_is_shortened_and_counted(tmp_path):
    folder = build_literate_model(tmp_path, max_position_embeddings=256)
    policy = TokenPolicy(ChatFormat.load(folder), load_sampler(folder), Grader())
    bench = StepWorkbench(policy, ChatModels(CPU, SamplerSettings(), policy), Sampling())
    group = make_group([0], limit=8)
    Critique().refine([replace(group, rollouts=(replace(group.rollouts[0], text="x" * 500),))], bench)
    assert (bench.counts["critique_prompts_shortened"], bench.counts["refinements"]) == (1, 1)


def test_the_policy_carries_on_as_it_would_have_written(tmp_path):
    folder = build_literate_model(tmp_path)
    policy = TokenPolicy(ChatFormat.load(folder), load_sampler(folder), Grader())
    bench = StepWorkbench(policy, ChatModels(CPU, SamplerSettings(), policy), Sampling())
    (group,) = policy.sample(
        [SampleRequest(make_group([0]).problem, 0, 1, Variant(Sampling(temperature=0), 8))]
    )
    written = group.rollouts[0].token_ids
    assert bench.carry_on([]) == []
    assert bench.carry_on([(group, "", 3)]) == [policy.chat.decode(written[:3])]
    bench.carry_on([(group, "x" * 5000, 3)])  # longer than the context
    assert bench.counts["sampled_tokens"] == 4
