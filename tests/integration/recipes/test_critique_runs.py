import json

import pytest
from chat_server import completion
from support import (
    END,
    RECIPES,
    build_literate_model,
    groups_of,
    read_jsonl,
    write_jsonl,
)

import tersely
from tersely import InputError
from tersely.core.errors import ServiceError
from tersely.learner.learner import Learner
from tersely.models.chat_format import ChatFormat


@pytest.fixture
def hopeless(tmp_path):
    """A model that can write any text, and a problem that it never solves."""
    data = write_jsonl(
        tmp_path / "hard.jsonl", [{"question": "4000+321?", "answer": 4321, "solution": "Add."}]
    )
    return {"model": build_literate_model(tmp_path / "model"), "data": data, "max_tokens": 16, "prompts": 2}


def served(server, role="writer", **more):
    return {
        "refiner": {
            "kind": "critique",
            role: {"model": "m", "url": server.url, "retries": 0, "key_variable": "OPENAI_API_KEY"},
        }
    } | more


def test_only_the_refinement_reaches_the_learner(train, hopeless, server, monkeypatch):
    seen, update, log_probs = [], Learner.update, Learner.log_probs
    monkeypatch.setattr(Learner, "update", lambda s, e, *a: seen.extend(e) or update(s, e, *a))
    monkeypatch.setattr(Learner, "log_probs", lambda s, e, **k: seen.extend(e) or log_probs(s, e, **k))
    monkeypatch.setenv("OPENAI_API_KEY", "sk-made-up-0123456789")
    server.respond = lambda _: completion("4000+321=4321")
    run = train(recipe="critique", settings=served(server, **{"loss.kl": 0.1}), **hopeless)

    assert "The right answer is 4321" in server.requests[-1]["messages"][0]["content"]
    chat = ChatFormat.load(hopeless["model"])
    rows = read_jsonl(run.folder / "rollouts.jsonl")
    assert {chat.decode(example.prompt_ids) for example in seen} == {"<s>u:4000+321?<end>a:"}
    assert {chat.decode(example.token_ids) for example in seen} == {row["response"] for row in rows}
    refined = {(e.token_ids, e.sampler_log_probs, e.advantage) for e in seen if e.origin == "refined"}
    assert refined == {((*chat.encode("4000+321=4321"), END), None, 0.875)}
    assert all(sorted(row["origin"] for row in g) == ["refined"] + ["sampled"] * 7 for g in groups_of(run))
    assert all(
        (m["accuracy"], m["groups_rescued"], m["refinement_tokens"]) == (0, 2, 224) for m in run.metrics
    )
    assert not any(b"made-up" in file.read_bytes() for file in run.folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_learns_from_a_rescued_group(train, hopeless, server, recipe):
    server.respond = lambda _: completion("4000+321=4321")
    (metrics,) = train(
        recipe=recipe, steps=1, settings=served(server), **hopeless | {"max_tokens": 32}
    ).metrics
    assert metrics["groups_kept"] == 2
    assert metrics["grad_norm"] > 0


def test_a_groups_limit_cuts_its_refinement_off(train, hopeless, server):
    server.respond = lambda _: completion("So 4000+321=4321 it is")
    rows = read_jsonl(train(recipe="critique", settings=served(server), **hopeless).folder / "rollouts.jsonl")
    assert {(row["tokens"], row["status"]) for row in rows if row["origin"] == "refined"} == {(16, "cut_off")}


def test_self_critique_counts_its_tokens(train, hopeless):
    settings = {"refiner": {"critique": "cot", "critic": {"max_tokens": 6}, "responses": 2}}
    (plain,) = train("plain", recipe="dr-grpo", steps=1, **hopeless).metrics
    (metrics,) = train(recipe="critique", steps=1, settings=settings, **hopeless).metrics
    assert min(metrics["critique_tokens"], metrics["refinement_tokens"]) > 0
    assert (
        metrics["sampled_tokens"]
        == plain["sampled_tokens"] + metrics["critique_tokens"] + metrics["refinement_tokens"]
    )


def test_a_critic_that_goes_down_costs_no_finished_step(train, hopeless, server, tmp_path):
    def run(out, **options):
        settings = served(server, "critic", **{"refiner.critique": "cot", "refiner.critic.cache": False})
        return train(out, recipe="critique", steps=4, settings=settings, **hopeless, **options)

    def fail_after(calls):
        server.requests.clear()
        server.respond = lambda _: completion("Bad.") if len(server.requests) <= calls else (500, {}, {})

    fail_after(0)
    with pytest.raises(InputError, match="does not answer: HTTP 500"):
        run("early")
    assert not (tmp_path / "early").exists()
    fail_after(17)
    with pytest.raises(ServiceError, match="--resume"):
        run("run")
    assert [folder.name for folder in (tmp_path / "run/checkpoints").iterdir()] == ["step-000002"]
    fail_after(1000)
    assert [row["critique_failures"] for row in run("run", resume=True).metrics] == [0, 16, 0, 0]


def test_the_diagnostic_tells_the_kinds_apart(hopeless, server, tmp_path):
    def respond(body):
        prompt = body["messages"][0]["content"]
        if "Review" in prompt:
            return completion("Add them. Verdict: incorrect")
        return completion("4000+321=4321" if "Add them" in prompt else "4321" if "4321" in prompt else "7")

    server.respond = respond
    result = tersely.rescue(
        hopeless["model"],
        hopeless["data"],
        tmp_path / "out",
        critic="m",
        critic_url=server.url,
        max_tokens=16,
        extract="last-number",
        settings={"refiner.writer": {"model": "m", "url": server.url}},
    )
    shares = {kind: (figures["answered"], figures["rescued"]) for kind, figures in result.kinds.items()}
    assert shares == {"indicative": (0, 0), "ground-truth": (1, 0), "cot": (1, 1)}
    assert json.loads((tmp_path / "out/summary.json").read_text())["failed"] == 1
    assert len(read_jsonl(tmp_path / "out/refinements.jsonl")) == 12
