import json
import math

import pytest
import torch
from card import BF16, DEVICE, FP32, ON_CARD
from support import build_model, write_jsonl

import tersely
from tersely.inference.builtin.cpu.runner import PlainRunner
from tersely.inference.builtin.cuda import drawing, runner
from tersely.inference.builtin.cuda import runner as decoder
from tersely.inference.paths import Paths, choose_paths
from tersely.learner import layers
from tersely.learner.cuda import fused_log_probs
from tersely.learner.scorer import Scorer
from tersely.models import flash_tree
from tersely.models.chat_format import ChatFormat
from tersely.models.families import LayerKind

pytestmark = pytest.mark.kernels

CUDA_PATH = {"hardware.engine": "cuda", "hardware.device": str(DEVICE)}
PLAIN_PATH = CUDA_PATH | {"hardware.engine": "plain"}
SMALL = {"steps": 1, "prompts": 2, "group_size": 4, "max_tokens": 4}


@pytest.fixture(autouse=True)
def _compile_only_for_shorten(monkeypatch, request):
    """A card would spend half a minute on each tiny model."""
    if "shorten" not in request.node.name:
        monkeypatch.setattr(layers, "compiles", lambda _: False)


@pytest.fixture(scope="module")
def wordy(tmp_path_factory):
    """A tiny model with enough tokens that a wrong draw is seldom the right one by chance."""
    characters = "0123+=?ua:\n" + "".join(map(chr, range(0x100, 0x300)))
    return build_model(tmp_path_factory.mktemp("wordy"), "qwen3", characters=characters, num_hidden_layers=3)


def engine(folder):
    return json.loads((folder / "run.json").read_text())["engine"]


def parity(completion_ids, **_):
    return [float(sum(ids) % 2) for ids in completion_ids]


def test_shorten_reaches_a_verdict_on_the_cuda_path_alone(tiny, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("tersely.shortening.final_test.write_report", lambda *_: None)  # it takes seconds
    monkeypatch.setattr(PlainRunner, "__init__", None)
    monkeypatch.setattr(Scorer, "_token_scores", None)
    data = write_jsonl(tmp_path / "data.jsonl", [{"question": f"{n:b}+1=?", "answer": 2} for n in range(40)])
    settings = {"eval.max_tokens": 6, "eval.samples": 2} | ({} if ON_CARD else CUDA_PATH)
    settings |= {"split.test": 0.15, "split.validation": 0.05, "advantage.require_success": False}
    options = SMALL | {"rewards": [parity], "steps": 2, "lr": 3e-3, "extract": "last-number"}
    proof = tersely.shorten(tiny(), data, tmp_path / "run", cut=20, settings=settings, **options)
    assert proof.verdict == json.loads((proof.folder / "verdict.json").read_text())["verdict"]
    assert engine(proof.folder).items() >= {"sampler": "cuda", "learner": "cuda", "reasons": {}}.items()
    metrics = [json.loads(line) for line in (proof.folder / "metrics.jsonl").read_text().splitlines()]
    assert any(row["grad_norm"] for row in metrics)
    assert "passed the start-up check" in caplog.text


@pytest.mark.parametrize("recipe", ["grpo", "sft"])
def test_both_paths_train_alike(train, worked, recipe):
    sizes = {"rewards": [parity]} | SMALL if recipe == "grpo" else dict.fromkeys(SMALL)
    fast, plain = (
        train(name, data=worked, recipe=recipe, settings=settings, **sizes | {"steps": 2})
        for name, settings in (("fast", CUDA_PATH), ("plain", PLAIN_PATH))
    )
    assert [engine(run.folder)["learner"] for run in (fast, plain)] == ["cuda", "plain"]
    figures = [[row[key] for row in run.metrics for key in ("loss", "grad_norm")] for run in (fast, plain)]
    assert figures[0] == pytest.approx(figures[1], rel=1e-3, abs=1e-5)


def test_a_bf16_run_on_the_cuda_path_resumes_bit_for_bit(train):
    options = SMALL | {
        "recipe": "grpo",
        "rewards": [parity],
        "settings": CUDA_PATH | {"hardware.precision": "bf16"},
    }
    train("broken", **options)
    runs = train("broken", **options | {"steps": 2, "resume": True}), train(**options | {"steps": 2})
    assert {engine(run.folder)["sampler"] for run in runs} == {"cuda"}
    assert len({(run.model / "model.safetensors").read_bytes() for run in runs}) == 1


def changing(function, change):
    return lambda *args, **kwargs: change(function(*args, **kwargs))


def given(function, index, change):
    return lambda *args, **kwargs: function(*args[:index], change(args[index]), *args[index + 1 :], **kwargs)


FAULTS = {
    "a stale key": ("sampler", runner, "paged_attention", lambda f: given(f, 5, lambda ends: ends - 1)),
    "another layer's cache": ("sampler", runner, "paged_attention", lambda f: given(f, 2, lambda _: 0)),
    "a backward rotation": (
        "sampler",
        decoder,
        "rotate_and_cache",
        lambda f: given(f, 2, lambda r: (r[0], -r[1])),
    ),
    "NaN": ("sampler", decoder, "silu_and_multiply", lambda f: changing(f, lambda out: out * math.nan)),
    "no top-p": ("sampler", drawing, "_floors", lambda f: changing(f, lambda floors: floors - math.inf)),
    "another branch's keys": (
        "learner",
        flash_tree,
        "varlen_attn",
        lambda f: given(f, 1, lambda k: k.roll(1, 0)),
    ),
    "no gradient for keys": (
        "learner",
        flash_tree,
        "varlen_attn",
        lambda f: given(f, 1, torch.Tensor.detach),
    ),
    "a lost chunk of gradient": (
        "learner",
        fused_log_probs._FusedLogProbs,
        "backward",
        lambda f: given(f, 2, torch.zeros_like),
    ),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", FAULTS)
def test_the_startup_check_catches_a_wrong_kernel_even_in_bf16(wordy, monkeypatch, fault):
    part, owner, name, spoil = FAULTS[fault]
    monkeypatch.setattr(owner, name, spoil(getattr(owner, name)))
    paths = choose_paths(wordy, ChatFormat.load(wordy), BF16, [part])
    assert not paths.cuda
    assert "disagree with transformers" in paths.reasons[part]


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("hardware", [FP32, BF16], ids=["fp32", "bf16"])
def test_the_startup_check_passes_right_kernels(wordy, hardware, lora_rank):
    paths = choose_paths(wordy, ChatFormat.load(wordy), hardware, ["sampler", "learner"], lora_rank)
    assert (paths.cuda, paths.reasons) == ({"sampler", "learner"}, {})


def test_the_startup_check_reaches_a_layer_without_the_rotary_embedding(tiny, monkeypatch):
    chat = ChatFormat.load(tiny("smollm3"))
    assert choose_paths(tiny("smollm3"), chat, FP32, ["sampler"]).cuda
    rotating = lambda config: [LayerKind(False, True)] * config.num_hidden_layers  # noqa: E731
    monkeypatch.setattr("tersely.inference.builtin.weights.layer_kinds", rotating)
    assert not choose_paths(tiny("smollm3"), chat, FP32, ["sampler"]).cuda


def test_a_run_with_a_wrong_kernel_says_so_and_trains_on_the_plain_path(train, monkeypatch, caplog):
    """The planted kernel is the real one, with a slightly wrong constant."""
    monkeypatch.setattr(decoder, "add_and_norm", given(decoder.add_and_norm, 3, lambda _: 1e-3))
    run = train(recipe="grpo", rewards=[parity], settings=CUDA_PATH, **SMALL)
    assert "plain path is used for the sampler, because its CUDA kernels disagree" in caplog.text
    assert (engine(run.folder)["sampler"], engine(run.folder)["learner"]) == ("plain", "cuda")
    assert "log-probs are off" in engine(run.folder)["reasons"]["sampler"]
    assert run.metrics[0]["sampler_gap"] < 1e-4


def test_a_failed_build_and_another_architecture_are_named(tiny, monkeypatch):
    def no_compiler(*_):
        raise RuntimeError("Failed to find C compiler.\nMore.")

    monkeypatch.setattr(decoder, "add_and_norm", no_compiler)
    for model, reason in (
        ("llama", "cannot be built or run: Failed to find C compiler"),
        ("gpt2", "this gpt2"),
    ):
        paths = choose_paths(tiny(model), ChatFormat.load(tiny(model)), FP32, ["sampler"])
        assert (paths.cuda, reason in paths.reasons["sampler"]) == (set(), True)


def test_an_old_card_is_named(tiny, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    card = type(FP32)(torch.device("cuda:0"), torch.float32)
    paths = choose_paths(tiny(), ChatFormat.load(tiny()), card, ["learner"])
    assert paths == Paths(
        reasons={"learner": "the CUDA path needs compute capability 8.0, and this card has 7.5"}
    )


def test_one_ranks_failure_puts_every_rank_on_the_plain_path():
    passed, failed = (
        Paths(frozenset({"sampler", "learner"})),
        Paths(frozenset({"learner"}), {"sampler": "why"}),
    )
    assert Paths.agreed([passed, failed]) == failed
