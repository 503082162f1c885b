import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from families import ONE_STEP
from on_two_ranks import (
    LOSSES,
    MODELS,
    MOMENTS,
    SETTINGS,
    SHARDED_FAMILIES,
    SHORTENING,
    TRAINING,
    batches,
    distil,
    take_gradients,
)
from safetensors.torch import load_file
from support import LOOPBACK, free_port, load_learner, read_jsonl, run_on_two_ranks, uneven_examples

import tersely
from tersely import InputError
from tersely.algorithms.losses import Clipped
from tersely.core.values import Example
from tersely.hardware.device import detect_profile
from tersely.learner.fsdp.driver import divide
from tersely.learner.fsdp.shard import CAN_CATCH_UP


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def home(request, tiny, family, worked, tmp_path_factory):
    if request.param == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    home = tmp_path_factory.mktemp("ranks")
    for name in MODELS:
        shutil.copytree(tiny(name), home / name)
    for name in SHARDED_FAMILIES:
        shutil.copytree(family(name), home / name)
    for out, steps in (("one", 3), ("one-then-two", 2)):
        tersely.train(home / "llama", worked, home / out, steps=steps, settings=SETTINGS, **TRAINING)
    run_on_two_ranks("on_two_ranks.py", home, worked, request.param)
    return home


def assert_same_model(first, second):
    weights = (load_file(folder / "model/model.safetensors") for folder in (first, second))
    torch.testing.assert_close(*weights, atol=2e-4, rtol=0)


@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_give_one_ranks_gradients_for_every_loss(home, model):
    results = torch.load(home / "results.pt")
    learner = load_learner(str(home / model), reference=True, **MODELS[model])
    assert results[model, "update"] == pytest.approx(
        learner.update(uneven_examples(), Clipped(), 1e-3).grad_norm, 1e-4
    )
    torch.testing.assert_close(
        results[model, "reference"], learner.log_probs(uneven_examples(), reference=True)
    )
    assert results[model, "local share"] < 0.55
    for name, loss in LOSSES.items():
        for batch, examples in batches().items():
            expected = take_gradients(learner, examples, loss)
            torch.testing.assert_close(results[model, name, batch], expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("model", MODELS)
def test_two_ranks_distil_as_one_does(home, tmp_path, model):
    expected = distil(load_learner(str(home / model), teacher=True, **MODELS[model]), tmp_path / "saved")
    assert torch.load(home / "results.pt")[model, "distill"] == pytest.approx(expected, rel=2e-3)


@pytest.mark.skipif(not CAN_CATCH_UP, reason="needs torch 2.13")
@pytest.mark.parametrize("moment", MOMENTS)
def test_a_rank_that_runs_out_of_memory_has_all_retry_for_the_same_gradients(home, moment):
    found, tokens = torch.load(home / "results.pt")["out of memory", moment]
    expected = take_gradients(load_learner(str(home / "llama")), uneven_examples(), Clipped())
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    assert tokens[0] == tokens[1] < 1024


@pytest.mark.parametrize(("name", "rank"), SHARDED_FAMILIES.items())
def test_weights_that_are_saved_under_other_names_train_alike_in_shards(home, worked, name, rank):
    settings = SETTINGS | {"learner.lora_rank": rank}
    tersely.train(home / name, worked, home / f"{name}-one", settings=settings, **ONE_STEP | TRAINING)
    start, one, two = (
        torch.cat([tensor.flatten() for _, tensor in sorted(load_file(folder / "model.safetensors").items())])
        for folder in (home / name, home / f"{name}-one/master", home / f"{name}-two/master")
    )
    assert (two - one).norm() < 0.02 * (one - start).norm()


def test_shorten_goes_back_and_chooses_alike_on_two_ranks(home, worked):
    tersely.shorten(
        home / "llama", worked, home / "short", steps=2, settings=SETTINGS | SHORTENING, **TRAINING
    )
    assert "goes back" in (home / "short-two/search.json").read_text()
    assert (home / "short-two/verdict.json").read_text() == (home / "short/verdict.json").read_text()
    assert_same_model(home / "short-two", home / "short")


def test_a_run_means_the_same_on_any_number_of_ranks(home, worked):
    metrics = read_jsonl(home / "two/metrics.jsonl")
    assert all(
        sum(row["rank_tokens"]) == row["trained_tokens"] and min(row["rank_tokens"]) for row in metrics
    )
    assert len(list((home / "two/checkpoints/step-000002").glob("rank-*"))) == 2
    tersely.train(home / "llama", worked, home / "two", steps=3, resume=True, settings=SETTINGS, **TRAINING)
    for other in ("two", "one-then-two"):
        assert read_jsonl(home / other / "rollouts.jsonl") == read_jsonl(home / "one/rollouts.jsonl")
        assert_same_model(home / other, home / "one")


def test_a_pipeline_with_fine_tuning_runs_on_two_ranks(home):
    metrics = read_jsonl(home / "pipeline/metrics.jsonl")
    assert [(row["stage"], len(row["rank_tokens"])) for row in metrics] == [
        ("sft", 2),
        ("rated", 2),
        ("unsolved", 2),
    ]
    assert all(row["sampler_gap"] < 1e-4 for row in metrics[1:])


def test_rows_are_divided_by_tokens():
    examples = [Example((1,), (7,) * length) for length in (9, 1, 2, 3, 3)]
    assert divide(examples, 2) == [[0], [1, 2, 3, 4]]
    assert sorted(map(len, divide(examples[:1], 3))) == [0, 0, 1]


@pytest.mark.parametrize(
    ("fate", "message"), [(signal.SIGKILL, "lost another rank"), (signal.SIGSTOP, "not heard from rank 1")]
)
def test_a_dead_rank_ends_the_job_with_a_message(tiny, sums, tmp_path, fate, message):
    flags = ["--model", tiny(), "--data", sums, "--out", tmp_path, "--steps", "9999", "--max-tokens", "8"]
    command = [
        sys.executable,
        "-m",
        "tersely",
        "train",
        *flags,
        "--set",
        "hardware={rank_timeout=8,device='cpu'}",
    ]
    world = (
        os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    )
    driver, other = (
        subprocess.Popen(command, env=world | {"RANK": r}, stderr=subprocess.PIPE, text=True) for r in "01"
    )
    try:
        while not (tmp_path / "metrics.jsonl").exists() and driver.poll() is None:
            time.sleep(0.1)
        other.send_signal(fate)
        errors = driver.communicate(timeout=120)[1]
    finally:
        for process in (driver, other):
            process.kill()
            process.communicate()
    assert (driver.returncode, message in errors, "Traceback" in errors) == (1, True, False)


@pytest.mark.parametrize(("world", "local", "profile"), [(1, 1, "gpu"), (8, 8, "node"), (16, 8, "cluster")])
def test_the_profile_follows_the_ranks(monkeypatch, world, local, profile):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("WORLD_SIZE", str(world))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(local))
    assert detect_profile({}) == profile


def test_the_estimate_counts_a_model_that_it_never_loads(tmp_path):
    from transformers import Qwen2Config

    shape = {
        "hidden_size": 3584,
        "intermediate_size": 18944,
        "num_attention_heads": 28,
        "num_key_value_heads": 4,
    }
    Qwen2Config(vocab_size=152064, num_hidden_layers=28, **shape).save_pretrained(tmp_path)
    one = tersely.estimate(tmp_path, gpu_gb=80, settings={"learner.lora_rank": 0})
    eight, chosen = (tersely.estimate(tmp_path, ranks=ranks, gpu_gb=80) for ranks in (8, 1))
    assert (eight.lora_rank, chosen.lora_rank, chosen.fits) == (0, 16, True)
    assert (one.weights, one.optimiser, eight.optimiser) == pytest.approx((30.46, 91.39, 11.42), abs=0.01)
    assert (one.fits, eight.fits) == (False, True)
    assert tersely.estimate(tmp_path, gpu_gb=80, settings={"learner.lora_rank": 16}).fits


def test_a_run_that_cannot_fit_is_refused_before_it_loads(train, monkeypatch):
    monkeypatch.setattr("tersely.trainer.memory.available_gb", lambda _: 1e-5)
    monkeypatch.setattr("tersely.trainer.engines.load_model", None)
    with pytest.raises(InputError, match="GB a rank"):
        train()
