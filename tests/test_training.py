import json
import math
from dataclasses import replace
from statistics import fmean

import pytest
import torch
from support import (
    CPU,
    RECIPES,
    TEMPLATE,
    build_model,
    gradients,
    groups_of,
    load_learner,
    make_group,
    read_jsonl,
    write_jsonl,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import tersely
from tersely import InputError
from tersely.config.resolve import resolve_train
from tersely.engines.hardware import Hardware
from tersely.engines.learner import Learner, Update
from tersely.methods.losses import Clipped
from tersely.parts import Loss
from tersely.training.feed import Feed
from tersely.training.updates import run_updates


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns(train, worked, recipe):
    figure = "reward" if recipe == "pm4grpo" else "accuracy"  # two of its three rewards ignore the answer
    values = [row[figure] for row in train(data=worked, recipe=recipe, steps=14).metrics]
    assert fmean(values[-3:]) > fmean(values[:3]) + 0.2


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("gpt2", {}),
        ("qwen2", {"learner.lora_rank": 4}),
        ("qwen3", {"hardware.precision": "bf16"}),
        pytest.param(
            "qwen2", {"hardware.precision": "bf16", "hardware.device": "cuda"}, marks=pytest.mark.gpu
        ),
    ],
)
def test_other_models_and_modes_learn(train, tiny, architecture, settings):
    accuracy = [
        row["accuracy"] for row in train(model=tiny(architecture), steps=14, settings=settings).metrics
    ]
    assert fmean(accuracy[-3:]) > fmean(accuracy[:3]) + 0.2


@pytest.mark.parametrize("architecture", ["gemma2", "mamba"])
def test_unusual_architectures_take_a_step(train, tiny, architecture):
    assert train(model=tiny(architecture), steps=1).metrics[0]["sampler_gap"] < 1e-4


def test_the_run_folder_tells_what_happened(train, sums):
    run = train(eval_data=sums, settings={"eval.max_tokens": 8})
    record = json.loads((run.folder / "run.json").read_text())
    assert (record["format_version"], record["config"]["loss"]["clip_high"]) == (2, 0.28)
    assert run.metrics == read_jsonl(run.folder / "metrics.jsonl")
    assert [row["step"] for row in run.metrics] == [1, 2]
    for metrics in run.metrics:
        rows = [row for row in read_jsonl(run.folder / "rollouts.jsonl") if row["step"] == metrics["step"]]
        assert metrics["sampled_tokens"] == sum(row["tokens"] for row in rows)
        assert metrics["trained_tokens"] == sum(row["tokens"] for row in rows if row["kept"])
        assert metrics["accuracy"] == pytest.approx(fmean(row["correct"] for row in rows))
        assert all((row["advantage"] is not None) == row["kept"] for row in rows)
        assert min(metrics["grad_norm"], metrics["entropy"], metrics["seconds"]) > 0
    assert sorted(folder.name for folder in (run.folder / "eval").iterdir()) == ["step-000000", "step-000002"]
    assert run.metrics[-1]["eval_mean_tokens"] > 0
    assert AutoModelForCausalLM.from_pretrained(run.model).dtype == torch.float32
    assert AutoTokenizer.from_pretrained(run.model).chat_template == TEMPLATE


def test_dler_keeps_mixed_groups_and_trains_on_cut_off_responses(train):
    run = train(steps=3, settings={"max_rounds": 10})
    assert [row["groups_kept"] for row in run.metrics] == [4] * 3
    kept = [group for group in groups_of(run) if group[0]["kept"]]
    assert len(groups_of(run)) > len(kept)
    assert all(0 < sum(row["correct"] for row in group) < 8 for group in kept)
    cut_off = [row for group in kept for row in group if row["status"] == "cut_off"]
    assert {(row["tokens"], row["correct"], row["reward"]) for row in cut_off} == {(8, False, 0)}
    assert fmean(row["advantage"] for row in cut_off) < 0


def test_length_is_counted_in_sampled_ids(train, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny())
    for row in read_jsonl(train().folder / "rollouts.jsonl"):
        visible = len(tokenizer.encode(row["response"], add_special_tokens=False))
        assert row["tokens"] == visible + (row["status"] != "cut_off")


def test_a_problem_drawn_twice_gets_new_samples(train, tmp_path):
    data = write_jsonl(tmp_path / "one.jsonl", [{"question": "1+1?", "answer": 2}])
    groups = groups_of(train(data=data, recipe="grpo", lr=1e-12))
    assert len({tuple(row["response"] for row in group) for group in groups}) == 8


def test_sampler_and_learner_agree_at_any_temperature(train):
    gaps = [row["sampler_gap"] for row in train(settings={"sampling.temperature": 0.6}).metrics]
    assert max(gaps) < 1e-5
    assert train("bf16", settings={"hardware.precision": "bf16"}).metrics[0]["sampler_gap"] > 1e-4


def config_for(recipe, **flags):
    return resolve_train(recipe, {"model": "", "data": "", "profile": "paper"} | flags, detect_profile=None)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_later_updates_are_measured_against_the_policy_that_sampled(tiny, dtype):
    learner = load_learner(tiny(), Hardware(CPU.device, dtype))
    groups = [make_group([1, 0], [2, 3]), make_group([1, 0], [4, 5])]
    first, second = run_updates(learner, groups, [[1, -1], [1, -1]], config_for("dapo", updates=2), lr=0.01)
    assert first.examples[0].old_log_probs is None
    old = [example.old_log_probs for example in second.examples]
    torch.testing.assert_close(old, load_learner(tiny(), learner.hardware).log_probs(second.examples))
    assert not torch.allclose(old[0], second.update.log_probs[0], atol=1e-3)


@pytest.mark.parametrize("average", ["tokens", "responses", "limit"])
def test_skipping_rows_without_advantage_changes_no_gradient(tiny, monkeypatch, average):
    def only_backward(self, examples, objective, lr):
        return self.backward(examples, objective)

    def run():
        learner = load_learner(tiny())
        groups = [make_group([1, 0], [2, 3]), make_group([1, 1], [4, 5])]
        (batch,) = run_updates(
            learner, groups, [[1, -1], [0, 0]], config_for("dr-grpo", loss={"average": average}), 0
        )
        return len(batch.examples), gradients(learner.model)

    monkeypatch.setattr(Learner, "update", only_backward)
    skipping = run()
    monkeypatch.setattr(Clipped, "ignores", Loss.ignores)
    plain = run()
    assert (skipping[0], plain[0]) == (2, 4)
    torch.testing.assert_close(skipping[1], plain[1])


def test_hard_problems_end_in_bounded_rounds_and_say_so(train, tmp_path, caplog):
    data = write_jsonl(tmp_path / "hard.jsonl", [{"question": "1+1?", "answer": 99}])
    run = train(data=data, steps=3, settings={"max_rounds": 3})
    assert all(row["groups"] <= 3 * 8 and row["trained_tokens"] == 0 for row in run.metrics)
    assert "too hard" in caplog.text
    assert "Nothing was learnt in 3 steps" in caplog.text
    assert "informative   0%  grad  0.00" in caplog.text


def test_easy_problems_say_so(train, monkeypatch, caplog):
    monkeypatch.setattr(
        "tersely.engines.policy.grade_problem", lambda *_, **__: tersely.parts.Grade("correct")
    )
    train(steps=1, max_tokens=200)
    assert "too easy" in caplog.text


def test_a_skipped_update_is_reported(train, monkeypatch, caplog):
    def diverge(self, examples, objective, lr):
        return Update(math.nan, math.nan, False, self.log_probs(examples))

    monkeypatch.setattr(Learner, "update", diverge)
    assert train(steps=1, recipe="grpo").metrics[0]["skipped_updates"] == 1
    assert "not finite" in caplog.text


def test_unfinished_thinking_that_the_prompt_opened_is_not_graded(train, tmp_path):
    model = build_model(tmp_path / "thinker", template=TEMPLATE.replace("a:", "a:<think>"))
    rows = read_jsonl(train(model=model, steps=4).folder / "rollouts.jsonl")
    unfinished = [row for row in rows if "</think>" not in row["response"] and "2" in row["response"]]
    assert {row["status"] for row in unfinished} == {"no_answer", "cut_off"}


def test_overlong_prompts_are_listed_and_left_out(train, tmp_path, caplog):
    rows = [{"question": "1+1?", "answer": 2}, {"question": "1+" * 30, "answer": 2}]
    run = train(data=write_jsonl(tmp_path / "long.jsonl", rows), settings={"max_prompt_tokens": 20})
    assert {row["id"] for row in read_jsonl(run.folder / "rollouts.jsonl")} == {"1"}
    assert "prompt over 20 tokens (1): 2." in caplog.text
    with pytest.raises(InputError, match="Lower --max-tokens"):
        train("other", max_tokens=2048)


def test_the_token_budget_ends_training(train):
    totals = [row["sampled_tokens"] for row in train(steps=50, stop_after_tokens=900).metrics]
    assert sum(totals[:-1]) < 900 <= sum(totals)


def test_users_parts_fill_every_slot(train, tmp_path):
    (tmp_path / "mine.py").write_text("""
from dataclasses import replace
from tersely import parts

def brevity(completion_ids, topic, **_):
    assert topic[0] == "sums"
    return [-len(ids) for ids in completion_ids]

class Short(parts.Limit):
    most: int = 7
    def tokens(self, group): return self.most

class Again(parts.Refiner):
    def refine(self, groups, workbench):
        retries = workbench.retry([(group, group.problem.messages) for group in groups])
        workbench.count("retried", len(retries))
        return [replace(g, rollouts=(*g.rollouts[1:], r)) for g, r in zip(groups, retries)]

class One(parts.Reward):
    def score(self, group): return [1] * len(group.rollouts)

class Any(parts.Filter):
    def keep(self, group): return True

class Raw(parts.Advantage):
    def compute(self, groups): return [group.rewards for group in groups]

class Reinforce(parts.Loss):
    def token_losses(self, example, scores): return -example.advantage * scores.log_probs
""")
    (tmp_path / "mine.toml").write_text("""
extends = "dler"
limit = { kind = "mine.py:Short", most = 5 }
refiner = "mine.py:Again"
rewards.one = { kind = "mine.py:One", weight = 10 }
filter = "mine.py:Any"
advantage = "mine.py:Raw"
loss = "mine.py:Reinforce"
""")
    run = train(recipe=tmp_path / "mine.toml", rewards=[f"{tmp_path}/mine.py:brevity"])
    assert (run.metrics[0]["retried"], run.metrics[0]["updates"]) == (4, 2)
    for group in groups_of(run):
        assert [row["origin"] for row in group] == ["sampled"] * 7 + ["refined"]
        assert all(row["advantage"] == row["correct"] + 10 - row["tokens"] for row in group)
        assert max(row["tokens"] for row in group) <= 5


def test_a_refill_is_sized_by_the_keep_rate():
    feed = Feed([make_group([1]).problem], config_for("dler", prompts=16))
    assert len(feed.take(1, 6)[0]) == 6
    for _ in range(20):
        feed.observe([], [True, False, False, False])
    assert [len(feed.take(1, missing)[0]) for missing in (6, 16)] == [24, 32]


def test_problems_that_stay_all_right_or_all_wrong_rest_and_return():
    outcomes = {"easy": [1, 1], "hard": [0, 0], "mixed": [1, 0]}
    problems = [replace(make_group([1]).problem, id=name) for name in outcomes]
    feed, seen = Feed(problems, config_for("dler", rest_after=2, rest_epochs=3)), []
    for step in range(12):
        (problem,), _ = feed.take(step, 1)
        feed.observe([make_group(outcomes[problem.id], problem=problem)], [True])
        seen.append(problem.id)
    assert sorted(seen[:6]) == sorted([*outcomes] * 2)
    assert (seen[6:9], set(seen[9:])) == (["mixed"] * 3, set(outcomes))


def test_the_phases_account_for_the_step(train):
    (metrics,) = train(steps=1).metrics
    phases = {name: value for name, value in metrics.items() if name.startswith("seconds_")}
    assert set(phases) == {
        f"seconds_{name}" for name in ("sampling", "refining", "scoring", "learning", "syncing")
    }
    assert 0 < sum(phases.values()) <= metrics["seconds"]
