"""A command reads all that it was given, publishes only the model, and leaves the user's files alone."""

import dataclasses
import json
import shutil
import stat
from pathlib import Path

import peft
import pytest
import torch
from chat_server import completion
from safetensors.torch import load_file, save_file
from support import TEMPLATE, read_jsonl, store_evaluation, write_jsonl
from transformers import AutoModelForCausalLM

import tersely
from tersely import InputError
from tersely.models.chat_format import ChatFormat
from tersely.trl import RewardFunction
from tersely.verl import compute_score

SMALL = (
    "--steps",
    1,
    "--prompts",
    2,
    "--max-tokens",
    8,
    "--extract",
    "last-number",
    "--set",
    "check_limit=false",
)


def names_in(folder):
    return {file.name for file in folder.iterdir()}


@pytest.fixture
def model(tiny, tmp_path):
    return Path(shutil.copytree(tiny(), tmp_path / "original"))


@pytest.mark.parametrize(("rank", "form"), [(0, "safetensors"), (2, "safetensors"), (0, "bin")])
def test_a_head_of_its_own_survives_a_config_that_says_tied(model, train, tmp_path, rank, form):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors["lm_head.weight"] = head = torch.randn_like(tensors["model.embed_tokens.weight"]) / 10
    (model / "model.safetensors").unlink()
    if form == "bin":
        torch.save(tensors, model / "pytorch_model.bin")
    else:
        save_file(tensors, model / "model.safetensors", {"format": "pt"})
    run = train(model=model, lr=1e-6, settings={"learner.lora_rank": rank})
    merged = tersely.merge(model, run.folder, tmp_path / "merged").model
    for folder in (run.model, tersely.export(run.folder, tmp_path / "export").model, merged):
        loaded = AutoModelForCausalLM.from_pretrained(folder)
        assert torch.allclose(loaded.lm_head.weight, head, atol=1e-3)
        assert not loaded.config.tie_word_embeddings  # or vLLM would skip the head


def test_adapter_files_beside_whole_weights_are_refused(model, train, sums, tmp_path):
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(model), lora).save_pretrained(model)
    for command in (
        lambda: train(model=model),
        lambda: tersely.evaluate(model, sums, tmp_path / "e", max_tokens=4),
    ):
        with pytest.raises(InputError, match=r"adapter files.*move adapter_config\.json away"):
            command()


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json"])
def test_a_template_in_the_processors_files_is_used_and_exported(model, tiny, train, file):
    (model / "chat_template.jinja").unlink()
    (model / file).write_text(json.dumps({"chat_template": TEMPLATE}))
    question = [{"role": "user", "content": "1+1?"}]
    for folder in (model, train(model=model).model):
        assert ChatFormat.load(str(folder)).prompt(question) == ChatFormat.load(tiny()).prompt(question)


def test_a_model_gets_only_its_own_files_and_its_card_no_private_text(model, train, tmp_path):
    private = {
        "token",
        "hf_token.txt",
        "train.jsonl",
        "notes.md",
        "run.py",
        "tokenizer_data.csv",
        "license_key.json",
    }
    for name in (*private, "LICENSE.txt", "NOTICE", "USE_POLICY.md"):
        (model / name).write_text("Text.")
    variables = {"prompt.template_kwargs": {"persona": "0000", "enable_thinking": True}}
    run = train(model=model, system="3333", instruction="1111", settings=variables)
    exported = tersely.export(run.folder, tmp_path / "export").model
    for folder in (run.model, exported, tersely.merge(model, run.folder, tmp_path / "merged").model):
        assert names_in(folder) - {"README.md", "tersely.json"} == {*names_in(model)} - private
    card = (exported / "README.md").read_text()
    assert "a system message" in card
    assert "enable_thinking=true" in card
    assert not any(text in card for text in ("3333", "1111", "0000"))


def test_a_slices_value_stays_out_of_the_card(train, tmp_path):
    run, value = train(), "<img src=x onerror=alert(1)>"
    folders = [
        store_evaluation(tmp_path / name, [[right]] * 30, [[9]] * 30)
        for name, right in (("a", True), ("b", False))
    ]
    for folder in folders:
        write_jsonl(
            folder / "samples.jsonl",
            [r | {"columns": {"topic": value}} for r in read_jsonl(folder / "samples.jsonl")],
        )
    verdict = tersely.compare(*folders, slices=["topic"])
    assert value in verdict.reason
    (run.folder / "verdict.json").write_text(json.dumps({"format_version": 3, **dataclasses.asdict(verdict)}))
    card = (tersely.export(run.folder, tmp_path / "export").model / "README.md").read_text()
    assert "**Fail**" in card
    assert "img" not in card


def test_a_report_spells_out_direction_overrides_and_replaces_only_a_report(tmp_path):
    folder = store_evaluation(tmp_path / "eval", [[True]] * 3, [[9]] * 3, texts=["a\u202eb\u2066c"] * 3)
    page = tersely.report(folder, out=tmp_path / "page.html")
    assert r"a\u202eb\u2066c" in tersely.report(folder, out=page).read_text(encoding="utf-8")
    page.write_text("<html>Mine.</html>")
    with pytest.raises(InputError, match="no report of Tersely's"):
        tersely.report(folder, out=page)
    assert page.read_text() == "<html>Mine.</html>"


@pytest.mark.parametrize("command", ["eval", "export", "merge"])
def test_the_out_folder_itself_stays_with_what_arrives_in_it(
    command, train, tiny, server, sums, tmp_path, monkeypatch
):
    run = train()
    (out := tmp_path / "parent/out").mkdir(mode=0o700, parents=True)
    monkeypatch.chdir(out)
    beside = []

    def arrive(*_, **__):
        beside.extend(names_in(out.parent))  # a parent that is read-only would allow nothing new
        (out / "README.md").write_text("Mine.")
        return completion("#### 2")

    server.respond = arrive
    monkeypatch.setattr("tersely.models.saved.writer.release_memory", arrive, raising=False)
    if command == "eval":
        tersely.evaluate("m", sums, ".", url=server.url, samples=1)
    else:
        tersely.export(run.folder, ".") if command == "export" else tersely.merge(tiny(), run.folder, ".")
    assert (Path.cwd(), stat.S_IMODE(out.stat().st_mode), set(beside)) == (out, 0o700, {"out"})
    assert "Mine." in [file.read_text() for file in out.glob("README.md*")]
    assert Path("summary.json" if command == "eval" else "config.json").exists()
    assert not list(out.glob(".*"))


def test_an_interrupted_evaluation_goes_on_beside_files_that_have_arrived(server, sums, tmp_path):
    server.script, options = (
        [completion("#### 2")] * 4 + [(402, {}, {})] * 6,
        {"url": server.url, "samples": 1},
    )
    with pytest.raises(tersely.ServiceError):
        tersely.evaluate("m", sums, tmp_path / "out", settings={"endpoint.concurrency": 1}, **options)
    (tmp_path / "out/notes.txt").write_text("Mine.")
    server.script = []
    assert tersely.evaluate("m", sums, tmp_path / "out", **options).pass_at_1 == 0.4
    assert sorted(names_in(tmp_path / "out")) == ["notes.txt", "samples.jsonl", "summary.json"]


@pytest.mark.parametrize("command", ["train", "shorten"])
def test_every_repeated_data_file_is_read(cli, tiny, sums, tmp_path, command):
    (tmp_path / "more").mkdir()
    more = write_jsonl(
        tmp_path / "more" / sums.name, [{"prompt": f"{'1+' * n}1=?", "gold": 3} for n in range(2, 8)]
    )
    flags = command, "--model", tiny(), "--data", sums, "--data", more, *SMALL, "--set", "eval.max_tokens=8"
    for again in ((), ("--resume",)):
        status, _, said = cli(*flags, "--out", tmp_path / "run", *again)
        assert status in (0, 3), said
    assert json.loads((tmp_path / "run/run.json").read_text())["problems"] == 16


def test_under_gold_self_a_reward_function_gets_the_vote(train):
    seen = []

    def spy(completions, gold, target, **_):
        seen.extend((*gold, *target))
        return [0.0] * len(completions)

    rows = [{"question": f"{'0+' * n}1=?", "gold": "77", "target": "77"} for n in range(8)]
    settings = {"vote.majority": 0, "vote.samples": 32, "eval.max_tokens": 8, "columns.answer": "target"}
    train(data=rows, gold="self", recipe="grpo", rewards=[spy], settings=settings)
    assert seen
    assert "77" not in seen


def test_trl_is_shown_a_rows_tools_and_context():
    reward = RewardFunction(verifier="tool-call", system="Flag.")
    gold = {"name": "weather", "arguments": {"city": "Oslo"}}
    row = {
        "instruction": "And Oslo?",
        "history": [["Rome?", "Warm."]],
        "tools": [{"name": "weather"}],
        "answer": [gold],
    }
    prompt = reward.prompt(row)["prompt"]
    assert [turn["role"] for turn in prompt] == ["system", "user", "assistant", "user"]
    assert '{"name": "weather"}' in prompt[0]["content"]
    completions = [f"<tool_call>{json.dumps(gold)}</tool_call>", "No."]
    assert reward(
        [prompt] * 2, completions, [[1]] * 2, **{name: [cell] * 2 for name, cell in row.items()}
    ) == [1, 0]


@pytest.mark.parametrize(
    ("response", "options", "score"),
    [
        ("So the answer is \\boxed{18}. Wait, let me check that by", {}, 0),
        ("Maybe \\boxed{18}.\n\nLet me check.", {}, 0),
        ("Maybe \\boxed{18}.</think>It is \\boxed{18}. Any more?", {}, 1),
        ("Nine twice.\n\\[\n\\boxed{18}\n\\]", {}, 1),
        ("It is \\boxed{18}. Any more?", {"opens_thinking": False}, 1),
    ],
)
def test_verl_pays_nothing_that_may_be_thinking_cut_off(response, options, score):
    assert compute_score("sums", response, "18", **options) == score


@pytest.mark.parametrize(
    ("platform", "complaint", "step"),
    [
        ("linux", "setting up uid map: Permission denied", "apparmor_parser -r"),
        ("linux", "No permissions to create new namespace", "--security-opt seccomp=unconfined"),
        ("darwin", None, "Linux container"),
        ("linux", None, "apt install bubblewrap`"),
    ],
)
def test_a_missing_sandbox_comes_with_the_steps_for_this_system(
    monkeypatch, tmp_path, platform, complaint, step
):
    if complaint:
        (tmp_path / "bwrap").write_text(f"#!/bin/sh\necho 'bwrap: {complaint}' >&2; exit 1\n")
        (tmp_path / "bwrap").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr("sys.platform", platform)
    with pytest.raises(InputError, match=step):
        tersely.grade("pass", verifier="python", row={"tests": "assert True"})
