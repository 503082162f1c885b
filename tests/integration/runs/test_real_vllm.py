"""Against a real vLLM server on loopback. Opt in with `make test-vllm VLLM_PYTHON=...`."""

import os
import signal
import subprocess
import sys
import time
from statistics import fmean

import httpx
import psutil
import pytest
import torch
from families import FAMILIES, ONE_STEP, build_family
from support import build_model, free_port

import tersely
from tersely.trainer.reinforcement import ReinforcementStep

pytestmark = [
    pytest.mark.vllm,
    pytest.mark.skipif("VLLM_PYTHON" not in os.environ, reason="needs VLLM_PYTHON"),
]


class RealServer:
    def __init__(self, model, lora_rank, log):
        port = free_port()
        self.url, self.log = f"http://127.0.0.1:{port}", log
        own = [
            "--model",
            model,
            "--port",
            port,
            "--lora-rank",
            str(lora_rank),
            "--python",
            os.environ["VLLM_PYTHON"],
        ]
        theirs = ["--enforce-eager", "--max-model-len", "512", "--dtype", "bfloat16"]
        if torch.cuda.is_available():
            theirs += ["--gpu-memory-utilization", "0.2"]
        self.command = [sys.executable, "-m", "tersely", "serve", *own, *theirs]

    def start(self):
        environment = {"HF_HUB_OFFLINE": "1", "VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "0"}
        self.process = subprocess.Popen(
            self.command,
            env=environment | os.environ,
            stdout=self.log,
            stderr=self.log,
            start_new_session=True,
        )

    def wait(self):
        while self.process.poll() is None:
            try:
                return httpx.get(f"{self.url}/health")
            except httpx.HTTPError:
                time.sleep(0.5)
        pytest.fail(f"vLLM did not start; see {self.log.name}")

    def kill(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_dler_learns_through_a_server_that_restarts(train, sums, tmp_path, monkeypatch, caplog, lora_rank):
    model = build_model(tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.03)
    step = ReinforcementStep.__call__

    def restart_at_five(self, number, lr):
        if number == 5:
            server.kill()
            server.start()
        return step(self, number, lr)

    monkeypatch.setattr(ReinforcementStep, "__call__", restart_at_five)
    with (tmp_path / "server.log").open("w") as log:
        server = RealServer(model, lora_rank, log)
        server.start()
        try:
            server.wait()
            settings = {"sampler.servers": server.url, "learner.lora_rank": lora_rank}
            run = train(model=model, steps=12, lr=1e-3 if lora_rank else 3e-4, settings=settings)
            before, after = (
                tersely.evaluate(
                    m,
                    sums,
                    tmp_path / out,
                    max_tokens=8,
                    extract="last-number",
                    settings={"sampler.servers": server.url},
                )
                for out, m in (("before", model), ("after", run.model))
            )
        finally:
            server.kill()
    accuracy = [row["accuracy"] for row in run.metrics]
    assert fmean(accuracy[-3:]) > fmean(accuracy[:3]) + 0.2
    assert 0 < max(row["sampler_gap"] for row in run.metrics if row["updates"]) < 0.05
    assert after.pass_at_1 > before.pass_at_1 + 0.2
    assert "gets them again" in caplog.text


def test_a_run_starts_and_stops_its_own_server_for_a_family_off_the_fast_path(train, tmp_path, monkeypatch):
    sizes = {"hidden_size": 256, "head_dim": 64, "moe_intermediate_size": 64, "initializer_range": 0.03}
    model = build_family(tmp_path / "model", "qwen3_moe", (FAMILIES["qwen3_moe"][0] | sizes, None))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    settings = {
        "sampler.engine": "vllm",
        "sampler.vllm_python": os.environ["VLLM_PYTHON"],
        "sampler.vllm_args": ["--enforce-eager"],
        "sampler.cache_gb": 1,
    }
    run = train(model=model, lr=3e-4, settings=settings, **ONE_STEP | {"steps": 6})
    assert max(row["sampler_gap"] for row in run.metrics) < 0.05
    assert run.metrics[-1]["mean_tokens"] < run.metrics[0]["mean_tokens"]
    assert not psutil.Process().children()
