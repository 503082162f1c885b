import json


def test_a_run_stores_its_plan_and_a_resume_reuses_it(train, monkeypatch):
    def plan(run):
        return json.loads((run.folder / "run.json").read_text())["engine"]["memory_plan"]

    with monkeypatch.context() as patch:
        patch.setattr("tersely.inference.memory_plan._CPU_MICRO_BATCHES", [20])
        first = plan(train(steps=1))
    assert first == plan(train(steps=2, resume=True)) != plan(train("new", steps=1))
    changed = train(steps=3, resume=True, settings={"learner.micro_batch_tokens": 50})
    assert plan(changed) == first | {"micro_batch_tokens": 50}
