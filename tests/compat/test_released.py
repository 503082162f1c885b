"""What each release stored still opens. make_fixtures.py wrote the folders beside this file."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from make_fixtures import EVALUATIONS, commands, evaluate
from released import PLACEHOLDER, ending, fix_model_times
from safetensors.torch import load_file
from support import read_jsonl

import tersely
from tersely.config import resolve
from tersely.config.layers import merge
from tersely.tasks import splitting

RELEASES = sorted(Path(__file__).parent.glob("v[0-9]*"))
RUNS = ["train", "pipeline", "distill", "labels", "shorten", "voted", "finished", "continued"]


def stored(names, folder="{}"):
    """Run a test on each of these names, with each release whose fixtures hold its folder."""
    cases = [
        pytest.param(release, name, id=f"{release.name}-{name}")
        for release in RELEASES
        for name in names
        if (release / folder.format(name)).exists()
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


@pytest.fixture(params=RELEASES, ids=lambda path: path.name)
def release(request):
    return request.param


@pytest.fixture
def home(release, tmp_path):
    home = shutil.copytree(release, tmp_path / "home")
    for path in home.rglob("*.json"):
        path.write_text(path.read_text().replace(PLACEHOLDER, home.as_posix()))
    fix_model_times(home)
    return home


@pytest.fixture
def other_defaults(monkeypatch):
    """A later release, whose recipes, profiles and way of splitting have all changed."""
    recipe, profile, draw = resolve.load_recipe, resolve.load_profile, splitting.draw
    changes = {"warmup_steps": 7, "learner": {"weight_decay": 0.5}}

    def changed_recipe(name):
        loaded = recipe(name)
        loaded.shipped.update(merge(loaded.shipped, {"sampling": {"temperature": 3}}))
        return loaded

    monkeypatch.setattr(resolve, "load_recipe", changed_recipe)
    monkeypatch.setattr(resolve, "load_profile", lambda name: merge(profile(name), {"all": changes}))
    monkeypatch.setattr(splitting, "draw", lambda problems, count, seed: draw(problems, count, seed + 1))


def expected(home, name):
    return json.loads((home / "expected.json").read_text())[name]


def assert_ends_as_it_did(home, name):
    found, wanted = ending(home / name), expected(home, name)
    assert found == wanted | {"grad_norms": pytest.approx(wanted["grad_norms"], rel=1e-3)}


@stored(RUNS)
def test_a_run_resumes_by_its_first_command_whatever_the_defaults_are_now(home, other_defaults, name):
    commands(home)[name](resume=True)
    assert_ends_as_it_did(home, name)


@stored(RUNS)
def test_a_run_resumes_by_its_folder_alone(home, other_defaults, cli, name):
    command = tersely.status(home / name).command
    status, _, errors = cli(command, "--out", home / name, "--resume")
    assert status == (3 if command == "shorten" else 0), errors
    assert_ends_as_it_did(home, name)


def test_a_config_file_starts_the_same_run(home):
    shutil.rmtree(home / "train")
    commands(home)["train"]()
    assert_ends_as_it_did(home, "train")


@stored(["voted"])
def test_a_resumed_run_keeps_its_votes_and_tests_its_guard(home, name):
    votes = read_jsonl(home / name / "votes.jsonl")
    proof = commands(home)[name](resume=True)
    now = read_jsonl(home / name / "votes.jsonl")
    assert now[: len(votes)] == votes
    assert len({row["prompt"] for row in now}) == len(now)
    assert (proof.measure, [guard.verifier for guard in proof.guards]) == ("agreement", ["exact"])


@stored(["finished"])
def test_a_new_run_goes_on_from_a_stored_one(home, name):
    proof = tersely.shorten(None, None, home / "further", from_run=home / name, steps=1)
    assert proof.tokens_before == tersely.status(home / name).verdict["tokens_before"]


@stored(EVALUATIONS, "{}before")
def test_evaluations_compare_as_they_did_and_with_new_ones(home, name):
    found = tersely.compare(home / f"{name}before", home / f"{name}after")
    wanted = expected(home, f"{name}compare")
    for figure in wanted.keys() - {"accuracy_change_ci", "token_cut_ci", "reason", "doubts"}:
        assert getattr(found, figure) == pytest.approx(wanted[figure]), figure
    for interval in ("accuracy_change_ci", "token_cut_ci"):
        (low, high), (low_then, high_then) = getattr(found, interval), wanted[interval]
        assert high == pytest.approx(high_then)
        assert low <= low_then + 1e-9, "a later release may prove less from the same data, but never more"
    assert "earlier release" in " ".join(found.doubts)
    evaluate(home, "new", seed=0, **EVALUATIONS[name])
    same = tersely.compare(home / f"{name}before", home / "new")
    assert (same.accuracy_change, same.token_cut) == (0, 0)


@stored(EVALUATIONS, "{}interrupted")
def test_an_interrupted_evaluation_goes_on(home, caplog, name):
    finished = len(read_jsonl(home / f"{name}interrupted/.finished.jsonl"))
    result = evaluate(home, f"{name}interrupted", seed=0, **EVALUATIONS[name])
    assert f"after {finished} of {result.problems} problems" in caplog.text
    assert result.max_tokens == json.loads((home / f"{name}before/summary.json").read_text())["max_tokens"]
    found, kept = (read_jsonl(home / f"{name}{side}/samples.jsonl") for side in ("interrupted", "before"))
    for row, old in zip(found, kept, strict=True):
        # A second think tag is now text of the reply.
        same = (
            old
            if old["response"].count("think>") < 2
            else {key: old[key] for key in ("id", "response", "tokens")}
        )
        assert row.items() >= same.items()
    assert tersely.compare(home / f"{name}before", home / f"{name}interrupted").accuracy_change == 0


@pytest.mark.parametrize("name", ["shorten", "pipeline/stages/1-sft"])
def test_a_stored_runs_model_is_exported_like_its_original(home, name):
    out = tersely.export(home / name, home / "out", dtype="bf16").model
    assert (out / "tokenizer_config.json").read_bytes() == (home / "model/tokenizer_config.json").read_bytes()
    exported, trained = (load_file(folder / "model.safetensors") for folder in (out, home / name / "model"))
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    torch.testing.assert_close(exported, trained, check_dtype=False, rtol=2**-7, atol=0)
    assert "## Training" in (out / "README.md").read_text()


@stored([*RUNS, "before", "agreement-before"])
def test_a_report_opens_what_was_stored(home, cli, name):
    names = dict.fromkeys([name, name.replace("before", "after")])
    assert cli("report", *(home / name for name in names), "--out", home / "page.html")[0] == 0
    assert "<svg" in (home / "page.html").read_text()


@pytest.mark.parametrize("by_choice", [False, True])
@stored(["train"])
def test_a_setting_that_was_removed_is_left_out(home, caplog, name, by_choice):
    record = json.loads((file := home / name / "run.json").read_text())
    record["config"]["rewards"]["steps"] = {"kind": "conformance", "weight": 0.1, "by_choice": by_choice}
    file.write_text(json.dumps(record))
    assert tersely.train(None, None, home / name, resume=True).metrics[-1]["reward_steps"] >= 0

    with (file := home / "mine.toml").open("a") as config:
        print(f"\nrewards.conformance.by_choice = {json.dumps(by_choice)}", file=config)
    assert (
        tersely.train(None, None, home / "new", recipe=file, steps=1).metrics[-1]["reward_conformance"] >= 0
    )
    assert ("by_choice is no longer a setting" in caplog.text) == by_choice
