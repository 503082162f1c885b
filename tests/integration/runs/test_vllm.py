import sys
from contextlib import ExitStack
from itertools import count
from types import SimpleNamespace

import pytest
from support import read_jsonl, write_jsonl
from vllm_server import VllmServer

import tersely
from tersely import InputError
from tersely.core.errors import ServiceError
from tersely.inference.builtin.sampler import BuiltinSampler
from tersely.inference.vllm.launch import server_command


@pytest.fixture
def servers(tiny, monkeypatch):
    monkeypatch.setattr("tersely.inference.vllm.server._POLL_SECONDS", 0.001)
    with ExitStack() as stack:
        running = [stack.enter_context(VllmServer(tiny())) for _ in range(2)]

        def communicator(meeting):
            return SimpleNamespace(broadcast=lambda tensor, src: running[0].wire.put(tensor.clone()))

        nccl = SimpleNamespace(trainer_init=communicator)
        monkeypatch.setitem(sys.modules, "vllm.distributed.weight_transfer.nccl_common", nccl)
        yield running
        for server in running:
            server.shutdown()


def on(*servers, **settings):
    return {"sampler.servers": [server.url for server in servers], "hardware.device": "cpu"} | settings


def at_call(server, route, number, action):
    calls = count(1)
    server.on_route = lambda asked: action() if asked == route and next(calls) == number else None


SYNCS = [
    {},
    {"learner.lora_rank": 4},
    {"sampler.sync": "nccl"},
    {"learner.lora_rank": 4, "sampler.sync": "folder"},
]


def test_several_servers_share_the_work_and_follow_the_learner(train, servers):
    run = train(steps=3, prompts=10, settings=on(*servers, **{"sampling.temperature": 0.6}))
    assert all(row["sampler_gap"] < 1e-4 and row["correction_capped"] == 0 for row in run.metrics)
    assert all(server.routes.count("/v1/completions") > 8 for server in servers)
    assert not list(run.folder.glob(".sync*"))


def test_shorten_tests_each_models_own_files_on_the_servers(tiny, sums, tmp_path, servers):
    test = write_jsonl(tmp_path / "test.jsonl", [{"question": "3?", "answer": 2}])
    settings = on(*servers, **{"eval.max_tokens": 8, "eval.samples": 16, "extract": "last-number"})
    tersely.evaluate(tiny(), test, tmp_path / "before", settings=settings)
    adapted = settings | {"learner.lora_rank": 4}
    proof = tersely.shorten(
        tiny(), sums, tmp_path / "run", steps=2, lr=0.03, eval_data=test, settings=adapted
    )
    tersely.evaluate(proof.model, test, tmp_path / "after", settings=settings)
    before, after = (
        [read_jsonl(f / name / "samples.jsonl") for f in (tmp_path, proof.folder / "test")]
        for name in ("before", "after")
    )
    assert before[0] == before[1] != after[1] == after[0]


@pytest.mark.parametrize("sync", SYNCS)
@pytest.mark.parametrize("silently", [True, False])
def test_a_restart_changes_no_response(train, servers, sync, silently):
    def restart():
        server.restart()
        if not silently:
            raise ConnectionError

    server = servers[0]
    calm = train("calm", steps=3, settings=on(server, **sync))
    server.restart()
    at_call(server, "/v1/completions", 13, restart)
    run = train(steps=3, settings=on(server, **sync))
    assert read_jsonl(run.folder / "rollouts.jsonl") == read_jsonl(calm.folder / "rollouts.jsonl")
    assert max(row["sampler_gap"] for row in run.metrics) < 1e-4
    assert len(server.adapters) <= 1


@pytest.mark.parametrize("ignored", ["/collective_rpc", "/reset_prefix_cache"])
def test_the_probe_catches_a_sync_that_did_nothing_even_after_a_tiny_update(train, servers, ignored):
    servers[0].on_route = lambda route: {"success": True} if route == ignored else None
    with pytest.raises(ServiceError, match="old weights"):
        train(lr=1e-4, settings=on(servers[0]))


def test_the_probe_catches_log_probs_from_before_the_temperature(train, servers):
    servers[0].raw_log_probs = True
    with pytest.raises(ServiceError, match="raw log-probs"):
        train(settings=on(servers[0], **{"sampling.temperature": 0.3}))


def test_a_server_that_stays_down_ends_the_run_with_the_fix(train, servers):
    def refuse(route):
        if servers[0].routes.count("/v1/completions") > 3:
            raise ConnectionError

    servers[0].on_route = refuse
    with pytest.raises(ServiceError, match="--resume"):
        train(settings=on(servers[0], **{"sampler.wait": 0.05}))
    with pytest.raises(InputError, match="tersely serve"):
        train("other", settings=on(servers[0]))


def test_eval_measures_the_model_that_it_names_whatever_the_server_held(train, servers, tiny, sums, tmp_path):
    def responses(out, model):
        tersely.evaluate(model, sums, tmp_path / out, max_tokens=8, settings=on(servers[0]))
        return read_jsonl(tmp_path / out / "samples.jsonl")

    before = responses("before", tiny())
    assert "/collective_rpc" not in servers[0].routes
    run = train(settings=on(servers[0]))
    assert responses("again", tiny()) == before != responses("after", run.model)


def test_truncated_sampling_is_not_silently_corrected(train, servers):
    with pytest.raises(InputError, match="correction_cap=null"):
        train(settings=on(servers[0], **{"sampling.top_p": 0.9}))


def test_overlap_samples_from_weights_one_step_old(train, monkeypatch):
    syncs, seen = count(1), []
    load, generate = BuiltinSampler.load_weights, BuiltinSampler.generate
    monkeypatch.setattr(
        BuiltinSampler, "load_weights", lambda s, w: setattr(s, "syncs", next(syncs)) or load(s, w)
    )
    monkeypatch.setattr(BuiltinSampler, "syncs", 0, raising=False)
    monkeypatch.setattr(BuiltinSampler, "generate", lambda s, *a: seen.append(s.syncs) or generate(s, *a))
    run = train(recipe="dr-grpo", steps=4, settings={"overlap": True})
    assert seen == [0, 0, 1, 2]
    assert [row["sampler_gap"] > 1e-3 for row in run.metrics] == [False, True, True, True]


def test_an_overlapped_run_resumes_on_the_same_problems(train):
    def problems(out, **options):
        run = train(out, recipe="dr-grpo", settings={"overlap": True}, **options)
        return [row["id"] for row in read_jsonl(run.folder / "rollouts.jsonl")]

    problems("broken", steps=9, stop_after_tokens=1)
    assert problems("broken", steps=3, resume=True) == problems("whole", steps=3)


def test_a_server_is_started_with_what_a_run_needs():
    command, environment = server_command("python", "m", "127.0.0.1", 1, 20, False, ["--seed", "3"])
    assert " ".join(command).endswith("--generation-config vllm --enable-lora --max-lora-rank 32 --seed 3")
    assert "processed_logprobs" in command
    assert (environment["VLLM_SERVER_DEV_MODE"], environment["VLLM_HOST_IP"]) == ("1", "127.0.0.1")
