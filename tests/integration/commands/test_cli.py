import inspect
import json
import re
import subprocess
import sys
import tomllib

import pytest
import typer
from support import build_literate_model

import tersely
from tersely.api import demo
from tersely.cli.app import app


def test_train_then_eval_as_separate_programs(tiny, sums, tmp_path):
    def run(*arguments):
        common = ["--data", sums, "--max-tokens", 8, "--extract", "last-number", "--json"]
        command = [sys.executable, "-m", "tersely", *map(str, [*arguments, *common])]
        done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=tmp_path)
        return json.loads(done.stdout), done.stderr

    (tmp_path / "noisy.py").write_text(
        "def r(completions, **_):\n print('hi')\n return [0] * len(completions)"
    )
    trained, progress = run(
        "train", "--model", tiny(), "--out", "run", "--steps", 2, "--reward", "noisy.py:r"
    )
    assert len(trained["metrics"]) == 2
    assert all(
        word in progress for word in ("step 2/2", "accuracy", "length", "entropy", "informative", "left")
    )
    assert "No verdict" in (tmp_path / "run/report.html").read_text()
    summary, _ = run("eval", "--model", trained["model"], "--out", "eval")
    assert summary.items() <= json.loads((tmp_path / "eval/summary.json").read_text()).items()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--recipe", "dlr"], "Did you mean 'dler'"),
        (["--data", "missing.jsonl"], "no file or folder"),
        (["--model", "./missing"], "no model folder"),
        (["--steps", "0"], "greater than 0"),
        (["--reward", "missing"], "FILE.py:NAME"),
        (["--set", "hardware.device=cuda:99"], "no device"),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(cli, tiny, sums, tmp_path, flags, message):
    status, out, err = cli("train", "--model", tiny(), "--data", sums, "--out", tmp_path / "run", *flags)
    assert (status, out) == (2, "")
    assert message in err
    assert len(err.splitlines()) == 1
    assert not (tmp_path / "run").exists()


def test_a_printed_recipe_is_a_recipe(cli, tmp_path):
    assert all(name in cli("recipes")[1] for name in ("grpo", "dr-grpo", "dapo", "gspo", "dler"))
    text = cli("recipes", "dapo")[1]
    assert tomllib.loads(text)["loss"]["clip_high"] == 0.28
    (tmp_path / "copy.toml").write_text(text)
    assert tersely.recipes(str(tmp_path / "copy.toml")) == tersely.recipes("dapo")


def shrink_the_demo(tmp_path, monkeypatch):
    small = {"model": build_literate_model(tmp_path / "model"), "prompts": 2, "split.validation_limit": 4}
    monkeypatch.setattr(demo, "_SETTINGS", demo._SETTINGS | small | {"eval.limit": 4, "eval.max_tokens": 40})


def test_the_demo_shows_before_and_after_and_never_reuses_a_folder(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shrink_the_demo(tmp_path, monkeypatch)
    status, out, _ = cli("demo", "--stop-after-tokens", 1)
    assert status == 0
    assert all(word in out for word in ("Before: ", "After: ", "Accuracy", "Tokens", "runs/demo/model"))
    verdict = json.loads((tmp_path / "runs/demo/verdict.json").read_text())
    assert verdict["verdict"] != "pass"
    assert (verdict["goal_cut"], verdict["goal_max_loss"], len(verdict["controls"])) == (0.7, 0.01, 3)
    assert verdict["reason"] in (tmp_path / "runs/demo/report.html").read_text()
    result = json.loads(cli("demo", "--stop-after-tokens", 1, "--json")[1])
    assert (result["folder"], result["problems"]) == ("runs/demo-2", 4)


def test_the_demo_is_a_run_of_shorten_and_resumes_as_one(tmp_path, monkeypatch):
    shrink_the_demo(tmp_path, monkeypatch)
    first = tersely.demo(tmp_path / "run", stop_after_tokens=1)
    assert tersely.status(tmp_path / "run").command == "shorten"
    assert tersely.demo(tmp_path / "run", resume=True) == first


@pytest.mark.parametrize("arguments", [["--help"], ["train", "--help"], ["recipes", "dler"]])
def test_light_commands_do_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "tersely", *arguments]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert " torch" not in imports
    assert " typer" in imports


def test_every_public_name_resolves():
    assert all(getattr(tersely, name).__module__.startswith("tersely.") for name in tersely.__all__)


def test_help_puts_shorten_first_and_describes_every_flag(cli):
    out = cli("--help")[1]
    assert out.index("Start here") < out.index(" shorten ") < out.index(" train ") < out.index(" rescue ")
    commands = typer.main.get_command(app).commands
    assert [(name, flag.name) for name, c in commands.items() for flag in c.params if not flag.help] == []
    for name in commands:
        assert not re.search(
            r"<\w+(\[\w+\])?>|\[default: \(|In Python", cli(name, "--help")[1].replace("<think>", "")
        )


def test_the_help_of_shorten_begins_with_its_usual_options(cli):
    out = cli("shorten", "--help")[1]
    assert re.findall(r"^  (--\S+)", out, re.MULTILINE)[:5] == [
        "--model",
        "--data",
        "--out",
        "--cut",
        "--max-loss",
    ]
    assert re.search(r"--max-loss POINTS +The most", out)


@pytest.mark.parametrize("name", [name for name in tersely.__all__ if name.islower()])
def test_a_public_function_names_and_types_its_arguments(name):
    function = getattr(tersely, name)
    signature = inspect.signature(function)
    assert all(one.annotation is not one.empty for one in signature.parameters.values())
    assert signature.return_annotation is not signature.empty


def test_a_mistyped_argument_is_refused():
    with pytest.raises(TypeError, match="max_los"):
        tersely.shorten("model", "data", "out", max_los=1)
