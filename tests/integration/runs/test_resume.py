import errno
import json
import signal

import pytest
from filelock import FileLock
from support import outcome, write_jsonl

import tersely
from tersely import InputError
from tersely.config.resolve import resolve_train
from tersely.config.schema import Pipeline
from tersely.learner.learner import Learner
from tersely.trainer.reinforcement import ReinforcementStep


def before_step(monkeypatch, number, action):
    original = ReinforcementStep.__call__

    def call(self, step, lr):
        if step == number:
            monkeypatch.undo()
            action()
        return original(self, step, lr)

    monkeypatch.setattr(ReinforcementStep, "__call__", call)


def crash():
    raise MemoryError


@pytest.mark.parametrize(
    "options",
    [
        {"recipe": "dler"},
        {"recipe": "dler", "settings": {"rest_after": 1}},
        {"recipe": "grpo", "prompts": 5},  # stops exactly at the end of an epoch
        {"recipe": "dler", "settings": {"learner.lora_rank": 2, "warmup_steps": 3}},
    ],
)
def test_an_extended_run_equals_the_unbroken_one(train, options):
    train("broken", steps=2, **options)
    assert outcome(train("broken", steps=4, resume=True, **options)) == outcome(train(steps=4, **options))


def test_a_token_budget_stays_until_it_is_spent_and_more_steps_are_asked_for(tiny, sums, train):
    def resume(**options):
        return len(tersely.train(tiny(), sums, run.folder, resume=True, **options).metrics)

    run = train(recipe="grpo", steps=1, stop_after_tokens=500)
    assert [resume(steps=9), resume(), resume(steps=5)] == [3, 3, 5]


@pytest.mark.parametrize("failing_step", [2, 4])
def test_steps_after_the_last_checkpoint_run_again_without_doubled_rows(train, monkeypatch, failing_step):
    before_step(monkeypatch, failing_step, crash)
    with pytest.raises(MemoryError):
        train("broken", steps=5, save_every=2)
    assert outcome(train("broken", steps=5, save_every=2, resume=True)) == outcome(train(steps=5))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_the_step_and_stops(train, monkeypatch, tmp_path, number):
    before_step(monkeypatch, 2, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt):
        train(steps=5)
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]


def test_a_full_disk_keeps_the_last_checkpoint(train, monkeypatch, tmp_path):
    def fill_disk(self, folder):
        (folder / "weights.safetensors").write_text("half")
        raise OSError(errno.ENOSPC, "No space left on device")

    train(steps=1, settings={"keep_checkpoints": 1})
    monkeypatch.setattr(Learner, "save", fill_disk)
    with pytest.raises(OSError, match="No space"):
        train(steps=2, resume=True, settings={"keep_checkpoints": 1})
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["step-000001"]


def test_old_checkpoints_are_pruned(train):
    folders = sorted((train(steps=4, save_every=1).folder / "checkpoints").iterdir())
    assert [folder.name for folder in folders] == ["step-000003", "step-000004"]


def test_resuming_a_finished_run_changes_nothing(train):
    finished = outcome(train())
    assert outcome(train(resume=True)) == finished


def test_nothing_is_overwritten(train, tmp_path):
    finished = outcome(run := train())
    with pytest.raises(InputError, match="--resume"):
        train()
    with pytest.raises(InputError, match=r"lr was 0\.003 and is now 0\.1"):
        train(resume=True, lr=0.1)
    with pytest.raises(InputError, match="the data is not"):
        train(resume=True, data=write_jsonl(tmp_path / "new.jsonl", [{"question": "1?", "answer": 1}]))
    with FileLock(run.folder / ".lock"), pytest.raises(InputError, match="Another process"):
        train(resume=True)
    with pytest.raises(InputError, match="other files"):
        train(".")
    assert outcome(run) == finished


def test_a_run_that_failed_in_its_first_step_can_be_started_again(train):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        train(rewards=[lambda **_: 1 / 0])
    assert len(train().metrics) == 2


def test_a_run_from_a_newer_release_is_refused(train):
    path = train().folder / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="newer Tersely"):
        train(resume=True)


def test_a_resume_takes_what_it_is_not_given_from_the_run(train, tmp_path):
    options = {"recipe": "grpo", "seed": 3, "lr": None, "settings": {"learner.lora_rank": 2, "loss.kl": 0.1}}
    train("broken", **options)
    resumed = tersely.train(None, None, tmp_path / "broken", steps=3, resume=True)
    assert outcome(resumed) == outcome(train(steps=3, **options))


def test_a_setting_that_the_stored_run_did_not_know_is_no_difference(train):
    path = train(recipe="lead").folder / "run.json"
    record = json.loads(path.read_text())
    config = record["config"]
    del config["learner"]["weight_decay"], config["rewards"]["lead"]["weight"], config["select"]
    path.write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"learner.weight_decay was 0.0 and is now 0.1\. "):
        train(recipe="lead", resume=True, settings={"learner.weight_decay": 0.1})
    assert len(train(recipe="lead", steps=3, resume=True).metrics) == 3


def test_another_recipe_is_a_difference_even_behind_the_same_file(train, tmp_path):
    (recipe := tmp_path / "mine.toml").write_text('extends = "grpo"')
    train(recipe=recipe)
    recipe.write_text('extends = "gspo"')
    for other in (recipe, "gspo"):
        with pytest.raises(InputError, match=r"loss\.clip_low was 0\.2"):
            train(recipe=other, resume=True)


def test_a_reward_that_was_an_object_is_asked_for_and_counts_once(train):
    def even(completion_ids):
        return [len(ids) % 2 for ids in completion_ids]

    train("broken", rewards=[even])
    with pytest.raises(InputError, match="pass it again"):
        train("broken", steps=3, resume=True)
    assert outcome(train("broken", steps=3, resume=True, rewards=[even])) == outcome(
        train(steps=3, rewards=[even])
    )


@pytest.mark.parametrize("recipe", tersely.recipes())
def test_every_recipes_stored_config_reads_back_as_it_was(recipe):
    def dump(config):
        if isinstance(config, Pipeline):
            return {"recipe": recipe, "stages": {name: dump(own) for name, own in config.stages.items()}}
        return config.model_dump(mode="json")

    stored = dump(resolve_train(recipe, {"model": "m", "data": "d"}, detect_profile=lambda _: "gpu"))
    assert dump(resolve_train(None, {}, detect_profile=None, stored=stored)) == stored
