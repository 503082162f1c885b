import json
from itertools import count

import pytest
from support import read_jsonl, write_jsonl

from tersely import InputError
from tersely.trainer.reinforcement import ReinforcementStep


def trained_ids(run, stage=None):
    return {row["id"] for row in read_jsonl(run.folder / "rollouts.jsonl") if row.get("stage") == stage}


def weights(folder):
    return (folder / "model.safetensors").read_bytes()


def test_leads_pipeline_runs_each_stage_from_the_last_ones_model(train, worked):
    settings = {"stages.sft": {"epochs": 3, "steps": 3}, "eval.max_tokens": 8}
    settings["stages.rated.select.min_difficulty"] = 2.5
    run = train(data=worked, recipe="lead-pipeline", eval_data=worked, settings=settings)
    names = ["sft"] * 3 + ["rated"] * 2 + ["unsolved"] * 2
    assert [(row["step"], row["stage"]) for row in run.metrics] == list(enumerate(names, 1))
    assert trained_ids(run, "rated") == {str(line) for line in range(4, 11)}
    assert sorted(int(folder.name[5:]) for folder in (run.folder / "eval").iterdir()) == [0, 3, 5, 7]
    assert json.loads((run.folder / "run.json").read_text())["format_version"] == 4

    selection = {"select.max_solve_rate": 0.75, "rewards.lead.repetition": -1.5}
    alone = train("alone", model=run.folder / "stages/2-rated/model", recipe="lead", settings=selection)
    assert weights(run.model) == weights(alone.model)


@pytest.mark.parametrize("fatal_step", [1, 2, 3, 4])
def test_a_pipeline_resumes_to_the_unbroken_runs_weights(train, monkeypatch, fatal_step):
    def run(out, **options):
        settings = {"stages.da-dler.select.max_solve_rate": 0.25}
        return train(out, recipe="dler-pipeline", save_every=1, settings=settings, **options)

    def fail_once(self, *arguments, steps=count(1), step=ReinforcementStep.__call__):  # noqa: B008
        if next(steps) == fatal_step:
            raise KeyboardInterrupt
        return step(self, *arguments)

    whole = run("whole")
    monkeypatch.setattr(ReinforcementStep, "__call__", fail_once)
    with pytest.raises(KeyboardInterrupt):
        run("broken")
    resumed = run("broken", resume=True)
    assert weights(resumed.model) == weights(whole.model)
    assert read_jsonl(resumed.folder / "rollouts.jsonl") == read_jsonl(whole.folder / "rollouts.jsonl")


def test_a_pipeline_is_never_overwritten_or_changed_under_a_resume(train):
    train(recipe="dler-pipeline", steps=1)
    for options, message in [
        ({}, "holds a run"),
        ({"resume": True, "lr": 1.0}, "Stage 'dler'.*lr was"),
        ({"resume": True, "recipe": "dler"}, "had stages"),
        ({"resume": True, "settings": {"stages.dler": False}}, "had the stages dler, da-dler"),
    ]:
        with pytest.raises(InputError, match=message):
            train(**{"recipe": "dler-pipeline", "steps": 1} | options)


def test_a_fault_in_a_later_stage_is_found_before_the_first_starts(train, tmp_path):
    with pytest.raises(InputError, match=r"Stage 'da-dler'.*no column 'difficulty'"):
        train(recipe="dler-pipeline", settings={"stages.da-dler.select.min_difficulty": 2})
    assert not (tmp_path / "run").exists()


def test_the_token_budget_covers_all_stages(train):
    run = train(recipe="dler-pipeline", steps=50, stop_after_tokens=1500, settings={"stages.dler.steps": 1})
    totals = [row["sampled_tokens"] for row in run.metrics]
    assert sum(totals[:-1]) < 1500 <= sum(totals)
    assert run.metrics[-1]["stage"] == "da-dler"


def test_ratings_are_read_as_people_write_them(train, tmp_path, caplog):
    levels = ["Level 1", "Level 3", 2.5, "2,5", None, 9]
    data = write_jsonl(tmp_path / "d.jsonl", [{"question": "1+1?", "answer": 2, "Level": v} for v in levels])
    select = {"column": "level", "min_difficulty": 2.5, "max_difficulty": 3}
    assert trained_ids(train(data=data, settings={"select": select})) == {"2", "3", "4"}
    assert "1 problems have no rating" in caplog.text


def test_problems_are_selected_by_the_measured_solve_rate(train, tmp_path):
    rows = [{"question": "1+1?", "answer": answer} for answer in (2, 99, 3, 98)]
    data = write_jsonl(tmp_path / "d.jsonl", rows)
    run = train(data=data, settings={"select": {"min_solve_rate": 0.01, "samples": 128}})
    assert trained_ids(run) == {"1", "3"}
    assert trained_ids(
        train("hard", data=data, settings={"select": {"max_solve_rate": 0, "samples": 128}})
    ) == {"2", "4"}
    with pytest.raises(InputError, match="No problem is selected"):
        train("none", data=data, settings={"select.min_solve_rate": 1})
