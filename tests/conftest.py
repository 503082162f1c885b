import functools
import gc
import importlib.util
import logging
import os
import sys
import threading

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported, which transformers does

from chat_server import ChatServer
from families import build_family
from hypothesis import settings
from rambler import build_rambler
from support import build_model, read_jsonl, write_jsonl

import tersely
from tersely.cli import main
from tersely.hardware import matmul
from tersely.hardware.c_kernels import build_kernel

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tiny matmuls are slower in parallel
os.environ["OMP_NUM_THREADS"] = "1"  # in the programs that tests start, too
collect_ignore_glob = (
    [] if importlib.util.find_spec("triton") else ["*/test_cuda_*.py"]
)  # it is for Linux only


def pytest_collection_finish():
    gc.freeze()  # every run collects garbage, which would walk all of torch and transformers each time


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _card(request, monkeypatch):
    if request.node.get_closest_marker("kernels"):
        importlib.import_module("card").stand_in_for_a_card(monkeypatch)


@pytest.fixture(autouse=True)
def _capture_messages(caplog):
    caplog.set_level(logging.INFO, "tersely")


@pytest.fixture(autouse=True)
def _own_cache_and_no_key(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command in this process. It returns the exit status, standard output and standard error."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tersely", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_compiler(monkeypatch):
    """A function after whose call no C kernel builds."""

    def remove():
        monkeypatch.setenv("CC", "no-such-compiler")
        build = functools.cache(build_kernel.__wrapped__)
        for module in (
            "hardware.matmul",
            "models.branch_kernel",
            "inference.builtin.cpu.attention",
        ):
            monkeypatch.setattr(f"tersely.{module}.build_kernel", build)
        monkeypatch.setattr(matmul, "_load", matmul._load.__wrapped__)

    return remove


@pytest.fixture
def server():
    with ChatServer() as running:
        yield running
        running.shutdown()


@pytest.fixture
def waits(monkeypatch):
    """The seconds that the HTTP client would have slept."""
    slept, earlier = [], set(threading.enumerate()) - {threading.current_thread()}

    def sleep(seconds):
        if threading.current_thread() not in earlier:  # another test's request may still be retrying
            slept.append(seconds)

    monkeypatch.setattr("tersely.inference.http.sleep", sleep)
    return slept


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by architecture."""
    return functools.cache(lambda name="llama": build_model(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def rambler(tmp_path_factory):
    return build_rambler(tmp_path_factory.mktemp("rambler"))


@pytest.fixture(scope="session")
def family(tmp_path_factory):
    """The folder of a tiny model that is stored as the real ones of its family are."""
    return functools.cache(lambda name: build_family(tmp_path_factory.mktemp(name), name))


@pytest.fixture(scope="session")
def sums(tmp_path_factory):
    """Ten problems with one answer, which a tiny model can learn in seconds."""
    questions = [f"{'0+' * zeros}{pair}=?" for zeros in range(5) for pair in ("1+1", "2+0")]
    rows = [{"question": question, "answer": 2, "topic": "sums"} for question in questions]
    return write_jsonl(tmp_path_factory.mktemp("data") / "sums.jsonl", rows)


@pytest.fixture(scope="session")
def worked(sums):
    """The same problems, with a solution and a rating from 0 to 9."""
    rows = [row | {"solution": "=2", "difficulty": index} for index, row in enumerate(read_jsonl(sums))]
    return write_jsonl(sums.with_name("worked.jsonl"), rows)


@pytest.fixture
def train(tiny, sums, tmp_path):
    """`tersely.train`, sized for a tiny model."""

    def run(out="run", *, model=None, data=sums, **options):
        defaults = {"steps": 2, "prompts": 4, "group_size": 8, "max_tokens": 8, "lr": 3e-3, "profile": "cpu"}
        options = defaults | {"extract": "last-number"} | options
        # A random model is right by luck alone, so its token limit is not worth a trial.
        quick = {"check_limit": False} if options["max_tokens"] else {}
        quick |= {"hardware.precision": "fp32", "report": False}
        options["settings"] = quick | options.get("settings", {})
        return tersely.train(model or tiny(), data, tmp_path / out, **options)

    return run
