import math
import random
from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_group, score_group

from tersely import InputError, parts
from tersely.algorithms.advantages import Centred, has_spread
from tersely.algorithms.filters import MixedOutcomes
from tersely.algorithms.function_reward import FunctionReward
from tersely.algorithms.losses import Clipped, Loss
from tersely.algorithms.rewards import Correct, Overlong
from tersely.config.resolve import resolve_train
from tersely.core.values import Example, TokenScores
from tersely.plugins.registry import Part, built_in

SCALES = ["none", "group", "batch"]


def dler_example():
    return [make_group([1, 0, 0, 0], [2, 4, 4, 4]), make_group([1, 1, 0, 0], [1, 3, 4, 4])]


def test_dler_worked_example():
    first, second = Centred(scale="batch").compute(dler_example())
    assert first == pytest.approx([2.1077, -0.2749, -0.2749, -0.2749], abs=1e-4)
    assert second == pytest.approx([1.5120, 1.5120, -0.8706, -0.8706], abs=1e-4)


def test_groups_of_equal_rewards_stay_out_of_the_batch_statistics():
    *mixed, equal = Centred(scale="batch").compute([*dler_example(), make_group([1, 1], [50, 90])])
    assert mixed == Centred(scale="batch").compute(dler_example())
    assert equal == [0, 0]


def test_group_scales():
    group = make_group([1, 0, 0, 0])
    assert Centred(scale="none").compute([group]) == [[0.75, -0.25, -0.25, -0.25]]
    assert Centred(scale="group").compute([group])[0] == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("scale", SCALES)
@pytest.mark.parametrize("values", [[1.0], [0.35] * 7, [0.1 + 0.2, 0.3], [1, None, 1], [math.nan, None]])
def test_no_spread_gives_exactly_zero(scale, values):
    group = score_group(make_group([1] * len(values)), {"own": FunctionReward(function=lambda: values)})
    assert Centred(scale=scale).compute([group]) == [[0.0] * len(values)]


@given(st.sampled_from(SCALES), st.randoms(use_true_random=False))
def test_shuffling_changes_no_advantage(scale, draw: random.Random):
    groups = [[(draw.random(), draw.randint(1, 50)) for _ in range(4)] for _ in range(3)]

    def advantages():
        built = [make_group([1] * 4, [n for _, n in rows], [r for r, _ in rows]) for rows in groups]
        found = Centred(scale=scale).compute(built)
        return {
            (tuple(sorted(rows)), row): value
            for rows, values in zip(groups, found, strict=True)
            for row, value in zip(rows, values, strict=True)
        }

    before = advantages()
    assert any(before.values()) == any(has_spread([reward for reward, _ in rows]) for rows in groups)
    for rows in (groups, *groups):
        draw.shuffle(rows)
    assert advantages() == pytest.approx(before)


def test_overlong_falls_linearly_over_the_last_fifth():
    group = make_group([1] * 4, [10, 80, 90, 100], limit=100)
    assert Overlong().score(group) == pytest.approx([0, 0, -0.5, -1])


def test_all_wrong_groups_get_no_length_signal():
    group = score_group(make_group([0, 0], [10, 100], limit=100), {"a": Correct(), "b": Overlong()})
    assert group.rewards == [0, -1]
    assert Centred(require_success=True).compute([group]) == [[0, 0]]


def test_dynamic_sampling_looks_at_outcomes_and_not_at_rewards():
    keep = MixedOutcomes().keep
    assert keep(make_group([1, "cut_off"], rewards=[0.5, 0.5]))
    assert not keep(make_group([1, 1], rewards=[1, 0.2]))
    assert not keep(make_group([0, "timeout"], rewards=[1, 0.2]))


@pytest.mark.parametrize("returned", [[1.0], None, ["a", "b"], [math.inf, 0], 3.0])
def test_a_malformed_reward_is_named(returned):
    with pytest.raises(InputError, match="'own' returned"):
        score_group(make_group([1, 0]), {"own": FunctionReward(function=lambda: returned)})


def test_a_reward_function_sees_strings_or_messages_as_the_data_had_them():
    seen = []

    async def spy(prompts, completions, completion_ids, **columns):
        seen.append((prompts[0], completions[0], completion_ids[0], columns))
        return [2, 0]

    group = make_group([1, 0])
    problem = replace(group.problem, columns={"level": 3})
    for conversational in (False, True):
        asked = replace(group, problem=replace(problem, conversational=conversational))
        assert score_group(asked, {"spy": FunctionReward(function=spy, weight=0.5)}).rewards == [1, 0]
    columns = {"gold": ["2", "2"], "level": [3, 3]}
    assert seen == [
        ("1+1?", "", [7, 7, 7], columns),
        ([{"role": "user", "content": "1+1?"}], [{"role": "assistant", "content": ""}], [7, 7, 7], columns),
    ]


def loss_and_gradient(loss, advantage, log_ratios, **fields):
    log_probs = torch.tensor(log_ratios, requires_grad=True)
    example = Example((), (), advantage, old_log_probs=torch.zeros(len(log_ratios)), **fields)
    losses = loss(example, TokenScores(log_probs))
    return losses.tolist(), torch.autograd.grad(losses.sum(), log_probs)[0].tolist()


def test_dler_clips_higher_upwards_and_caps_negative_advantages():
    loss, log_ratios = Clipped(clip_high=0.28, negative_cap=10), [math.log(r) for r in (0.5, 1.25, 2, 50)]
    values, gradient = loss_and_gradient(loss, 2.0, log_ratios)
    assert (values, gradient) == (pytest.approx([-1, -2.5, -2.56, -2.56]), pytest.approx([-1, -2.5, 0, 0]))
    values, gradient = loss_and_gradient(loss, -2.0, log_ratios)
    assert (values, gradient) == (pytest.approx([1.6, 2.5, 4, 20]), pytest.approx([0, 2.5, 4, 0]))


@pytest.mark.parametrize(("estimator", "expected"), [("k2", 0.125), ("k3", math.exp(-0.5) - 0.5)])
def test_kl_estimators(estimator, expected):
    loss = Clipped(kl=0.1, kl_estimator=estimator)
    values, _ = loss_and_gradient(loss, 0.0, [0.5], reference_log_probs=torch.zeros(1))
    assert values == pytest.approx([0.1 * expected])


class Reinforce(Loss):
    def token_losses(self, example, scores):
        return -example.advantage * scores.log_probs


class OwnWeights(Reinforce):
    corrects_sampler: ClassVar[bool] = True


@pytest.mark.parametrize(
    ("loss", "weights"), [(Clipped, [0.5, 1.5, 2]), (Reinforce, [0.5, 1.5, 2]), (OwnWeights, [1, 1, 1])]
)
def test_importance_sampling_is_per_token_and_capped_for_any_loss(loss, weights):
    sampler = -torch.tensor([0.5, 1.5, 9.0]).log()
    _, gradient = loss_and_gradient(loss(correction_cap=2), 1.0, [0.0] * 3, sampler_log_probs=sampler)
    assert gradient == pytest.approx([-weight for weight in weights])


def test_importance_sampling_leaves_the_kl_penalty_alone():
    loss = Clipped(correction_cap=2, kl=0.1, kl_estimator="k2")
    fields = {"sampler_log_probs": -torch.ones(1), "reference_log_probs": -torch.ones(1)}
    assert loss_and_gradient(loss, 1.0, [0.0], **fields)[0] == pytest.approx([-2 + 0.05])


def test_a_users_loss_gets_importance_sampling_where_it_is_needed_and_is_refused_where_that_is_biased():
    def cap(**flags):
        flags |= {"model": "", "data": "", "profile": "cpu", "loss": Reinforce()}
        return resolve_train("dler", flags, detect_profile=None).loss.correction_cap

    assert (cap(), cap(overlap=True)) == (None, 2)
    with pytest.raises(InputError, match="bias the importance sampling"):
        cap(overlap=True, sampling={"top_p": 0.9})


def test_a_run_stored_without_importance_sampling_resumes_without_it(tmp_path):
    (tmp_path / "mine.py").write_text(
        "from tersely.parts import Loss\nclass Own(Loss):\n def token_losses(self, example, scores): ..."
    )
    flags = {"model": "", "data": "", "profile": "cpu", "overlap": True, "loss": f"{tmp_path}/mine.py:Own"}
    stored = resolve_train("dler", flags, detect_profile=None).model_dump(mode="json")
    assert stored["loss"].pop("correction_cap") == 2
    assert resolve_train(None, {}, detect_profile=None, stored=stored).loss.correction_cap is None


def test_every_built_in_part_with_a_formula_is_exported():
    slots = set(Part.__subclasses__()) - {parts.Verifier}
    kinds = {part.__name__ for slot in slots for part in built_in(slot).values()}
    assert kinds - set(parts.__all__) == {"NoRefiner", "FunctionReward"}


@pytest.mark.parametrize("advantage", [-1.0, 0.0, 1.0])
@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_extreme_log_ratios_stay_finite(advantage, ratio):
    loss = Clipped(ratio=ratio, kl=0.04)
    values, gradient = loss_and_gradient(loss, advantage, [-500.0, 900.0], reference_log_probs=torch.zeros(2))
    assert all(map(math.isfinite, values + gradient))


@pytest.mark.parametrize(
    ("average", "expected"),
    [("tokens", [1 / 8, 1 / 8]), ("responses", [1 / 4, 1 / 12]), ("limit", [1 / 20] * 2)],
)
def test_loss_averages(average, expected):
    assert Clipped(average=average).weights([2, 6], max_tokens=10) == pytest.approx(expected)
