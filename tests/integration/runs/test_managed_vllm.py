"""A job that starts vLLM itself. The process is a stand-in, which passes its port on to our mock server."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest
from support import build_model, read_jsonl
from vllm_server import VllmServer

import tersely
from tersely import InputError, ServiceError
from tersely.inference.sampler import Request
from tersely.inference.settings import SamplerSettings, Sampling
from tersely.inference.vllm import managed
from tersely.inference.vllm.server import Server
from tersely.learner.learner import Learner

STAND_IN = """
import asyncio, json, os, subprocess, sys

if "--fail" in sys.argv:
    sys.exit("ValueError: no such architecture")
worker = subprocess.Popen(["sleep", "600"])
with open(os.environ["STARTS"], "a") as file:
    print(json.dumps({"pids": [os.getpid(), worker.pid], "flags": sys.argv}), file=file)

async def pipe(reader, writer):
    while data := await reader.read(65536):
        writer.write(data)
    writer.close()

async def forward(reader, writer):
    theirs = await asyncio.open_connection("127.0.0.1", os.environ["MOCK_PORT"])
    await asyncio.gather(pipe(reader, theirs[1]), pipe(theirs[0], writer))

async def main():
    server = await asyncio.start_server(forward, "127.0.0.1", sys.argv[sys.argv.index("--port") + 1])
    await server.serve_forever()

asyncio.run(main())
"""
OWN = {"sampler.engine": "vllm", "hardware.device": "cpu"}


@pytest.fixture
def mock(tiny, tmp_path, monkeypatch):
    package = tmp_path / "packages/vllm/entrypoints/cli"
    package.mkdir(parents=True)
    (package / "main.py").write_text(STAND_IN)
    monkeypatch.setattr(managed, "_POLL_SECONDS", 0.05)
    with VllmServer(tiny()) as server:
        server.starts = tmp_path / "starts.jsonl"
        for name, value in (("PYTHONPATH", package.parents[2]), ("STARTS", server.starts)):
            monkeypatch.setenv(name, str(value))
        monkeypatch.setenv("MOCK_PORT", str(server.server_port))
        yield server
        server.shutdown()


def assert_all_ended(mock):
    def runs(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    deadline, pids = time.monotonic() + 20, [pid for row in read_jsonl(mock.starts) for pid in row["pids"]]
    while any(map(runs, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_run_starts_a_server_that_sleeps_through_updates_and_ends_with_it(
    train, mock, monkeypatch, lora_rank
):
    asleep, update = [], Learner.update
    monkeypatch.setattr(managed, "_CAN_SLEEP", ("cpu",))
    monkeypatch.setattr(Learner, "update", lambda *given: asleep.append(mock.asleep) or update(*given))
    run = train(settings=OWN | {"learner.lora_rank": lora_rank, "sampler.vllm_args": "--seed 1"})
    assert asleep == [True] * sum(row["updates"] for row in run.metrics) != []
    assert all(row["sampler_gap"] < 1e-4 and row["correction_capped"] == 0 for row in run.metrics)
    ((_, flags),) = (row.values() for row in read_jsonl(mock.starts))
    assert ("--enable-sleep-mode" in flags, "--enable-lora" in flags) == (True, bool(lora_rank))
    assert flags[-2:] == ["--seed", "1"]
    assert_all_ended(mock)


def test_an_evaluation_stops_its_server(tiny, sums, mock, tmp_path):
    assert tersely.evaluate(tiny(), sums, tmp_path / "eval", max_tokens=4, settings=OWN).problems == 10
    assert_all_ended(mock)


def test_a_server_that_fails_or_dies_is_reported_at_once(train, mock):
    with pytest.raises(ServiceError, match=r"ValueError: no such architecture.*vllm\.log"):
        train(settings=OWN | {"sampler.vllm_args": "--fail"})

    def kill(route):
        if route == "/v1/completions":
            with suppress(ProcessLookupError):
                os.kill(read_jsonl(mock.starts)[0]["pids"][0], signal.SIGKILL)
            raise ConnectionError

    mock.on_route = kill
    with pytest.raises(ServiceError, match=r"vLLM has ended.*--resume"):
        train(settings=OWN)
    assert_all_ended(mock)


def test_the_server_ends_when_its_job_is_killed(mock):
    job = (
        "import os, subprocess, sys, time; "
        f"server = subprocess.Popen({managed._TETHERED} + sys.argv[1:], stdin=-1, start_new_session=True)\n"
        "while not os.path.exists(os.environ['STARTS']): time.sleep(0.05)\n"
        "time.sleep(0.2); os.kill(os.getpid(), 9)"
    )
    server = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", "--port", "0"]
    assert subprocess.run([sys.executable, "-c", job, *server], timeout=60).returncode == -9
    assert_all_ended(mock)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "has no vLLM. Install it, or name a Python with sampler.vllm_python"),
        ({"overlap": True}, "take turns"),
        ({"sampler.sync": "nccl"}, "another GPU"),
    ],
)
def test_what_cannot_work_is_refused_before_training(train, tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        train(settings=OWN | {"sampler.vllm_python": "/no/python"} | settings)
    assert not (tmp_path / "run").exists()


def test_padding_rows_beyond_what_vllm_will_ban_are_never_kept(tmp_path):
    with VllmServer(build_model(tmp_path, vocab_size=1100)) as mock:
        honest, prompts = mock.complete, []

        def stray_once(body):
            prompts.append(body["prompt"])
            answer = honest(body)
            if len(prompts) == 1:
                first = next(choice for choice in answer["choices"] if len(choice["token_ids"]) > 2)
                first["token_ids"][2] = 1099
            else:
                assert "1099" in body["logit_bias"]
            return answer

        mock.complete = stray_once
        rows = Server(mock.url, SamplerSettings()).complete(Request((0, 6), 4, 9, 0), Sampling(), mock.chat)
        mock.shutdown()
    assert all(row.done and max(row.token_ids) < mock.chat.vocab_size for row in rows)
    assert [len(prompt) for prompt in prompts] == [2, 4]
    assert prompts[1][2:] in [row.token_ids[:2] for row in rows]
