"""One batch may mix tasks and variants, and a part may cut a response and have the policy go on."""

from dataclasses import replace

from rambler import rambler_rows
from support import groups_of, load_sampler, make_group

from tersely.chat.messages import PromptSettings
from tersely.inference.settings import Sampling
from tersely.models.chat_format import ChatFormat
from tersely.parts import Continuation, Refiner
from tersely.rollout.grader import Grader
from tersely.rollout.policy import TokenPolicy
from tersely.rollout.requests import SampleRequest
from tersely.tasks.task import Task, Variant
from tersely.verifiers.catalogue import build_verifier


def test_two_tasks_with_their_own_prompts_and_verifiers_share_one_batch(tiny, monkeypatch):
    chat, sampler, batches = ChatFormat.load(tiny()), load_sampler(tiny()), []
    generate = sampler.generate
    monkeypatch.setattr(sampler, "generate", lambda *given: batches.append(given[0]) or generate(*given))

    def task(name, prompt, verdict):
        verifier = build_verifier({"kind": lambda reply, row: verdict, "isolation": "none"})
        return Task(name, verifier=verifier, prompt=PromptSettings(**prompt))

    lenient, strict = task("lenient", {"instruction": "333"}, True), task("strict", {"system": "000"}, False)
    requests = [
        SampleRequest(replace(make_group([1]).problem, task=own), 0, 16, Variant(Sampling(), limit))
        for own, limit in ((lenient, 64), (strict, 32))
    ]
    first, second = TokenPolicy(chat, sampler, Grader()).sample(requests)

    assert [len(batch) for batch in batches] == [2]
    prompts = [chat.decode(group.prompt_ids) for group in (first, second)]
    assert [("333" in prompt, "000" in prompt) for prompt in prompts] == [(True, False), (False, True)]
    assert (first.limit, second.limit) == (64, 32)
    graded = [{one.grade.status for one in g.rollouts} - {"cut_off", "no_answer"} for g in (first, second)]
    assert graded == [{"correct"}, {"wrong"}]


class StopEarly(Refiner):
    """Replaces each group's longest response with one whose thinking ends after two tokens."""

    def refine(self, groups, workbench):
        ranked = [sorted(group.rollouts, key=lambda rollout: rollout.tokens) for group in groups]
        asked = [Continuation(g, own[-1], 3, "</think>") for g, own in zip(groups, ranked, strict=True)]
        found = workbench.continue_from(asked)
        for new in found:
            workbench.note(new, parts_at=new.parts_at)
        return [
            replace(group, rollouts=(*own[:-1], new))
            for group, own, new in zip(groups, ranked, found, strict=True)
        ]


def test_a_refiner_cuts_a_response_and_the_policy_goes_on_from_there(train, rambler):
    settings = {"refiner": StopEarly(), "sampling.temperature": 0.7}
    run = train(model=rambler, data=rambler_rows(8), recipe="grpo", steps=1, max_tokens=32, settings=settings)
    groups = groups_of(run)
    for *_, row in groups:
        assert (row["origin"], row["parts_at"]) == ("refined", 3)
        assert (row["response"], row["correct"]) == (f"<think>++</think>={row['gold']}", True)
    assert len({group[-1]["gold"] for group in groups}) > 1
    assert run.metrics[0]["sampled_tokens"] == 32 * run.metrics[0]["mean_tokens"] + 4 * len("=1.")
