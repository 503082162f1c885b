import json

import pytest

import tersely
from tersely import InputError
from tersely.cli.results import show_settings
from tersely.config.layers import parse_assignments
from tersely.config.resolve import resolve_train
from tersely.config.schema import Pipeline


def resolve(*assignments, recipe="dler", machine="cpu", rewards=()):
    flags = {"model": "m", "data": "d"} | parse_assignments(assignments)
    return resolve_train(str(recipe), flags, rewards, detect_profile=lambda _: machine)


def test_dler_holds_the_papers_values():
    config = resolve("profile=paper")
    assert (config.prompts, config.group_size, config.updates, config.max_tokens) == (512, 16, 8, 4000)
    assert (config.lr, config.sampling.temperature, config.learner.max_grad_norm) == (1e-6, 1, 1)
    loss = config.loss
    assert (loss.clip_low, loss.clip_high, loss.negative_cap, loss.average) == (0.2, 0.28, 10, "tokens")
    assert (loss.kl, loss.kl_estimator) == (0.0005, "k3")
    assert (config.filter.kind, config.advantage.scale) == ("mixed", "batch")


@pytest.mark.parametrize("machine", ["cpu", "gpu", "node", "cluster", "paper"])
@pytest.mark.parametrize("recipe", tersely.recipes())
def test_every_shipped_config_loads_and_survives_being_stored(recipe, machine):
    config = resolve(recipe=recipe, machine=machine)
    for stage in config.stages.values() if isinstance(config, Pipeline) else [config]:
        assert type(stage).parse(json.loads(stage.model_dump_json())) == stage
        assert stage.method == "sft" or not stage.sampling.truncates


@pytest.mark.parametrize("recipe", tersely.recipes())
def test_a_printed_recipe_means_the_same(recipe, tmp_path, capsys):
    show_settings(tersely.recipes(recipe))
    (tmp_path / "copy.toml").write_text(capsys.readouterr().out)
    assert tersely.recipes(str(tmp_path / "copy.toml")) == tersely.recipes(recipe)


def test_layers_rise_from_recipe_to_profile_to_file_to_flags(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_text('extends = "dler"\nprompts = 100\nsteps = 7\n[loss]\nkl = 0.5\n')
    config = resolve("steps=9", recipe=file)
    assert (config.loss.clip_high, config.group_size, config.prompts, config.steps) == (0.28, 8, 100, 9)
    assert config.loss.kl == 0.5


def test_a_profile_never_raises_the_number_of_updates():
    assert (resolve(recipe="grpo").updates, resolve().updates) == (1, 2)


def test_lora_raises_the_rate_unless_the_user_set_it():
    assert resolve("learner.lora_rank=8").lr == pytest.approx(10 * resolve().lr)
    assert resolve("learner.lora_rank=8", "lr=1e-5").lr == 1e-5


def test_rewards_are_added_changed_and_removed_one_by_one():
    assert list(resolve("rewards.overlong.weight=0.5").rewards) == ["correct", "overlong"]
    assert list(resolve("rewards.overlong=false", recipe="dapo").rewards) == ["correct"]
    assert resolve("rewards.overlong.weight=2", recipe="dapo").rewards["overlong"].share == 0.2
    assert list(resolve(rewards=[lambda: 0, lambda: 1]).rewards) == ["correct", "<lambda>", "<lambda>_"]


def test_assignments_are_typed():
    parsed = parse_assignments(["a=1e-5", "b=[1, 2]", "c=two words", "d=null", "e=False", "f=x=y"])
    assert parsed == {"a": 1e-5, "b": [1, 2], "c": "two words", "d": None, "e": False, "f": "x=y"}


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stepz=3", "unknown key 'stepz'. Did you mean 'steps'"),
        ("loss.clip_hi=3", "'loss': unknown key 'clip_hi'. Did you mean 'clip_high'"),
        ("steps=0", "'steps': input should be greater than 0, but it is 0"),
        ("lr=nan", "'lr'"),
        ("steps.many=1", "'steps'"),
        ("filter=mixd", "Did you mean 'mixed'"),
        ("filter=nowhere.py:Mine", "no file 'nowhere.py'"),
        ("rewards.correct=false", "no reward is left"),
        ("rewards=3", "'rewards'"),
        ("profile=tpu", "no profile 'tpu'"),
        ("profile=[1]", "no profile"),
        ("sampling.temperature=0", "Raise sampling.temperature"),
        ("steps", "not KEY=VALUE"),
    ],
)
def test_a_bad_setting_gets_its_cause_and_fix(assignment, message):
    with pytest.raises(InputError, match=message):
        resolve(assignment)


def test_truncated_sampling_is_never_combined_with_a_ratio_correction():
    with pytest.raises(InputError, match="bias importance sampling"):
        resolve("sampling.top_p=0.9", "loss.correction_cap=2")


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import nothing_here", "fails to import"),
        ("class Mind: pass", "Did you mean 'Mind'"),
        ("class Mine: pass", "subclass of tersely.parts.Filter"),
        ("from tersely.parts import Filter\nclass Mine(Filter): pass", r"method keep\(\)"),
    ],
)
def test_a_faulty_part_gets_its_cause_and_fix(tmp_path, code, message):
    (tmp_path / "mine.py").write_text(code)
    with pytest.raises(InputError, match=message):
        resolve(f"filter={tmp_path}/mine.py:Mine")


@pytest.mark.parametrize(
    ("text", "message"), [("steps = ", "not valid TOML"), ('extends = "mine.toml"', "itself")]
)
def test_a_faulty_recipe_file_gets_its_cause_and_fix(tmp_path, text, message):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        resolve(recipe=tmp_path / "mine.toml")
