"""Our rewards in TRL and verl, and our metrics in TensorBoard and W&B."""

import math
import pickle
from statistics import fmean

import pytest
import torch
from datasets import Dataset
from support import END, TEMPLATE, build_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from trl import GRPOConfig, GRPOTrainer

from tersely import InputError, grade
from tersely.trl import RewardFunction
from tersely.verl import compute_score


@pytest.mark.parametrize("prompt", ["1+1=?", [{"role": "user", "content": "1+1=?"}]])
def test_trl_takes_a_step_with_our_rewards(tmp_path, prompt):
    model, seen = build_model(tmp_path / "model", vocab_size=17), []

    def spy(completions, completion_ids, **_):
        texts = [c if isinstance(c, str) else c[0]["content"] for c in completions]
        seen.extend(
            ids[-1] in (1, END) and grade(t, "2", extract="last-number").correct
            for t, ids in zip(texts, completion_ids, strict=True)
        )
        return [0.0] * len(completions)

    options = {"model": model, "max_tokens": 6, "extract": "last-number"}
    ours = [RewardFunction(kind, **options) for kind in ("correct", "lead", "laser", "format", "conformance")]
    config = GRPOConfig(
        output_dir=tmp_path / "trl",
        per_device_train_batch_size=128,
        num_generations=64,
        max_completion_length=6,
        generation_kwargs={"suppress_tokens": [0, END, 3, 4, 5]},
        max_steps=1,
        learning_rate=1e-3,
        use_cpu=True,
        bf16=False,
        report_to="none",
        save_strategy="no",
        logging_steps=1,
    )
    data = Dataset.from_list([{"prompt": prompt, "solution": "1+1=2\n#### 2"}] * 2)
    trainer = GRPOTrainer(model, [*ours, spy], config, data)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    logged = trainer.state.log_history[0]
    assert 0 < logged["rewards/correct/mean"] == pytest.approx(fmean(seen))
    assert all(math.isfinite(logged[f"rewards/{reward.__name__}/mean"]) for reward in ours)
    assert not torch.equal(before, trainer.model.lm_head.weight)


def test_a_group_is_the_responses_to_one_prompt():
    reward = pickle.loads(pickle.dumps(RewardFunction("lead", max_tokens=40, alpha=0.1)))
    scores = reward(
        prompts=["a"] * 3 + ["b"],
        completions=["\\boxed{1}"] * 3 + ["\\boxed{0.5}"],
        completion_ids=[[7] * count for count in (10, 20, 40, 30)],
        answer=[1, 1, 1, "1/2"],
        trainer_state=object(),
    )
    assert scores == pytest.approx([math.exp(0.1 / math.sqrt(2)), math.exp(-0.1 / math.sqrt(2)), -1, 1])


def test_thinking_that_the_template_opens_is_not_graded(tmp_path):
    model = build_model(tmp_path / "model", template=TEMPLATE.replace("%}a:", "%}a:<think>"))
    reward, prompts = (
        RewardFunction(model=model, extract="last-number"),
        [[{"role": "user", "content": "?"}]] * 3,
    )
    assert reward(prompts, [""] * 3, [[8, END], [5, 8, END], [5, 8]], answer=[2] * 3) == [0, 1, 0]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RewardFunction("led"), "Did you mean 'lead'"),
        (lambda: RewardFunction("lead", alphas=1), "Did you mean 'alpha'"),
        (lambda: RewardFunction("cosine"), "needs the token limit"),
        (lambda: RewardFunction()(["a"], ["1"], [[1]], topic=["sums"]), "answer"),
        (lambda: RewardFunction()(["a", "b"], ["1"] * 2, [[1]] * 2, answer=["1", ""]), "unusable"),
        (lambda: compute_score("sums", "1", "1", rewards={"lead": 1}), "cannot work in verl"),
    ],
)
def test_misuse_is_an_error_and_never_a_reward(make, message):
    with pytest.raises(InputError, match=message):
        make()


@pytest.mark.parametrize(
    ("response", "gold", "options", "score"),
    [
        ("So \\boxed{\\frac12}.", "0.5", {}, 1),
        ("#### 71", 72, {}, 0),
        ("#### 72", "36 * 2 = 72\n#### 72", {"reward_router_address": None}, 1),
        ("maybe \\boxed{2}", "2", {"opens_thinking": True}, 0),
        ("It is 2", "2", {"extract": "last-number"}, 1),
        ("hm</think>#### 2", "2", {"opens_thinking": True, "rewards": {"correct": 1, "format": 0.5}}, 1.5),
        ("1+1=2", "2", {"extra_info": {"solution": "1+1=2"}, "rewards": {"conformance": 1}}, 1),
    ],
)
def test_verl_scores(response, gold, options, score):
    assert compute_score(data_source="sums", solution_str=response, ground_truth=gold, **options) == score


def test_trackers_get_every_step_across_a_resume(train, monkeypatch, tmp_path, caplog):
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    train(settings={"track": "tensorboard,wandb"})
    run = train(steps=3, resume=True, settings={"track": "tensorboard,wandb"})
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("entropy")
    assert {event.step: event.value for event in events} == pytest.approx(
        {m["step"]: m["entropy"] for m in run.metrics}
    )
    logs = list(run.folder.glob("wandb/offline-*/*.wandb"))
    assert len({log.name for log in logs}) == 1
    assert all(any(str(m["entropy"]).encode() in log.read_bytes() for log in logs) for m in run.metrics)
    assert "goes on without" not in caplog.text


def test_a_tracker_that_fails_costs_no_run_and_a_missing_one_is_named(train, monkeypatch, caplog):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter.add_scalar", None)
    assert len(train(settings={"track": "tensorboard"}).metrics) == 2
    assert caplog.text.count("goes on without tensorboard") == 1
    monkeypatch.setattr("tersely.trainer.trackers.find_spec", lambda _: None)
    with pytest.raises(InputError, match=r"pip install 'tersely\[wandb\]'"):
        train("other", settings={"track": "wandb"})


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
def test_thinking_that_trl_parsed_out_is_put_back(field):
    prompt, message = [{"role": "user", "content": "1+1?"}], {"role": "assistant", "content": "\\boxed{2}"}
    completions = [[message | {field: "One and one."}], [message]]
    with_thinking, without = RewardFunction("format")([prompt] * 2, completions, [[1]] * 2, answer=[2, 2])
    assert with_thinking > without
