import json
from collections import Counter
from dataclasses import replace

import pytest
import torch
from chat_server import completion
from support import (
    CPU,
    END,
    RECIPES,
    build_literate_model,
    groups_of,
    load_sampler,
    make_group,
    read_jsonl,
    write_jsonl,
)

import tersely
from tersely import InputError
from tersely.chat import Reply
from tersely.config.resolve import resolve_train
from tersely.engines.chat_format import ChatFormat
from tersely.engines.chat_models.chat_model import ChatModels
from tersely.engines.learner import Learner
from tersely.engines.policy import Policy
from tersely.engines.settings import SamplerSettings, Sampling
from tersely.errors import ServiceError
from tersely.methods.critique.refiner import Critique
from tersely.methods.losses import Clipped
from tersely.methods.templates import fill, shorten_to_fit
from tersely.training.workbench import StepWorkbench
from tersely.types import Example, Grade, Rollout, TokenScores

GOOD, WRONG, BARE = ("1 + 1 = 2", "correct"), ("1 + 2 = 3", "wrong"), ("The answer is 2.", "correct")


class ScriptedBench:
    def __init__(self, refinements, review="It miscounts."):
        self.refinements, self.review = refinements, review
        self.counts, self.prompts, self.questions = Counter(), [], []

    def retry(self, attempts, writer=None):
        self.prompts += [messages for _, messages in attempts]
        script = self.refinements[: len(attempts)]
        return [
            Rollout((7,), text, Grade(status, text.strip(".")[-1]), origin="refined")
            for text, status in script
        ]

    def ask(self, model, questions):
        self.questions += questions
        return [Reply(self.review, 3) if q.accept(self.review) else Reply(fault="refused") for q in questions]

    def fits(self, model, messages):
        return True

    def count(self, metric, amount=1):
        self.counts[metric] += amount


def refine(correct, refinements, seed=0, review="It miscounts.", **options):
    bench = ScriptedBench(refinements, review)
    (group,) = Critique.parse(options).refine([make_group(correct, seed=seed)], bench)
    return group, bench


def test_the_shaped_loss_and_its_gradient():
    log_probs = torch.tensor([0.01, 0.1, 1]).log().requires_grad_()
    example = Example((0,), (7, 7, 7), 1.0, origin="refined", old_log_probs=torch.full((3,), -50.0))
    losses = Clipped().token_losses(example, TokenScores(log_probs))
    assert (-losses).tolist() == pytest.approx([0.0909, 0.5, 0.9091], abs=1e-4)
    assert (-torch.autograd.grad(losses.sum(), log_probs)[0]).tolist() == pytest.approx(
        [0.0826, 0.25, 0.0826], abs=1e-4
    )
    torch.testing.assert_close(
        Clipped(refined_weight=7).token_losses(example, TokenScores(log_probs)), 7 * losses
    )
    for loss, row in ((Clipped(shaping=False), example), (Clipped(), replace(example, origin="sampled"))):
        assert loss.token_losses(row, TokenScores(log_probs)).tolist() == pytest.approx([-1.2] * 3)


def test_seven_failures_and_a_correct_refinement():
    config = resolve_train("critique", {"model": "", "data": ""}, detect_profile=lambda _: "paper")
    assert config.advantage.compute([make_group([0] * 7 + [1])]) == [[-0.125] * 7 + [0.875]]
    assert (config.prompts, config.updates, config.loss.kl, config.loss.average) == (128, 2, 0, "limit")


def test_one_correct_refinement_replaces_one_response():
    group, bench = refine([0] * 4, [WRONG, BARE, GOOD, WRONG])
    assert [(r.text, r.origin) for r in group.rollouts if r.correct] == [("1 + 1 = 2", "refined")]
    assert (len(group.rollouts), group.solve_rate) == (4, 0)
    assert [bench.counts[f"groups_{name}"] for name in ("triggered", "rescued", "rejected")] == [1, 1, 0]


def test_a_leak_is_rejected_unless_the_guard_is_off():
    group, bench = refine([0, 0], [BARE, WRONG])
    assert (group.successes, bench.counts["groups_rejected"], bench.counts["refinements_rejected"]) == (
        0,
        1,
        1,
    )
    assert refine([0, 0], [BARE, WRONG], guard=False)[0].successes == 1


def test_the_triggers_and_the_seeded_choice_of_a_wrong_place():
    assert not refine([1, 0, 0], [GOOD] * 3)[1].prompts

    def place(seed):
        group, _ = refine([1, 0, 0], [GOOD] * 3, seed, trigger="always")
        return [rollout.origin for rollout in group.rollouts].index("refined")

    places = [place(seed) for seed in range(20)]
    assert set(places) == {1, 2}
    assert places == [place(seed) for seed in range(20)]


@pytest.mark.parametrize(
    ("options", "critique", "critic_sees_gold"),
    [
        ({"critique": "indicative"}, "This solution is incorrect.\n", None),
        ({}, "This solution is incorrect. The right answer is 2.", None),
        ({"critique": "cot"}, "It miscounts.\nThis solution is incorrect.", True),
        ({"critique": "cot", "critic_sees_gold": False}, "It miscounts.", False),
        (
            {"prompts": {"ground_truth": "Box \\boxed{{gold}} as \\boxed{answer}"}},
            "\\boxed{2} as \\boxed{answer}",
            None,
        ),
    ],
)
def test_each_kind_of_critique_reaches_a_fresh_chat(options, critique, critic_sees_gold):
    _, bench = refine([0], [GOOD], **options)
    ((message,),) = bench.prompts
    assert critique in message["content"]
    assert next(("2" in q.messages[0]["content"] for q in bench.questions), None) == critic_sees_gold


def test_a_verdict_against_the_grader_costs_the_critique():
    _, bench = refine([0], [GOOD], review="Fine. **Verdict:** Correct", critique="cot")
    assert (bench.prompts, bench.counts["critique_failures"]) == ([], 1)
    assert refine([0], [GOOD], review="Verdict: not correct", critique="cot")[0].successes == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompts": {"refinement": "{problem} {critiqe}"}}, "Did you mean 'critique'"),
        ({"prompts": {"refinement": "{problem} {critique} {gold}"}}, "nothing fills {gold}"),
        ({"prompts": {"cot": "{problem}"}}, "leaves out {response}"),
        ({"critic": "other"}, "refiner.critique=cot"),
        ({"critique": "cot", "critic": {"url": "http://h/v1"}}, "no model"),
    ],
)
def test_faulty_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Critique.parse(options)


def test_shortening_takes_the_middle_of_the_response_and_then_of_the_critique():
    def fitted(room):
        values = {"response": "a" * 20 + "z" * 20, "critique": "b" * 10 + "y" * 10}
        return shorten_to_fit(values, ["response", "critique"], lambda v: len("".join(v.values())) <= room)

    assert fitted(31) == {"response": "aa\n[...]\nzz", "critique": "b" * 10 + "y" * 10}
    assert fitted(16) == {"response": "\n[...]\n", "critique": "b\n[...]\ny"}
    assert fitted(13) is None
    assert fill("{problem}", {"problem": "{gold}", "gold": "2"}) == "{gold}"


def test_an_overlong_refinement_prompt_is_shortened_and_counted(tmp_path):
    folder = build_literate_model(tmp_path, max_position_embeddings=256)
    policy, counts = Policy(ChatFormat.load(folder), load_sampler(folder), "last-number"), Counter()
    bench = StepWorkbench(policy, ChatModels(CPU, SamplerSettings(), policy), Sampling(), counts)
    group = make_group([0], limit=8)
    Critique().refine([replace(group, rollouts=(replace(group.rollouts[0], text="x" * 500),))], bench)
    assert (counts["critique_prompts_shortened"], counts["refinements"]) == (1, 1)


@pytest.fixture
def hopeless(tmp_path):
    """A model that can write any text, and a problem that it never solves."""
    data = write_jsonl(
        tmp_path / "hard.jsonl", [{"question": "4000+321?", "answer": 4321, "solution": "Add."}]
    )
    return {"model": build_literate_model(tmp_path / "model"), "data": data, "max_tokens": 16, "prompts": 2}


def served(server, role="writer", **more):
    return {"refiner": {"kind": "critique", role: {"model": "m", "url": server.url, "retries": 0}}} | more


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
