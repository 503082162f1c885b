import importlib
import json
from dataclasses import replace
from statistics import fmean
from types import SimpleNamespace

import pytest
from support import ROOT

from tersely.config.catalogue import SHORTEN_RECIPE
from tersely.config.resolve import resolve_shorten


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        study = importlib.import_module("study")
    designs = study.all_studies(tmp_path_factory.mktemp("studies"), ["train.jsonl", "test.jsonl"])
    return SimpleNamespace(**vars(study), studies={design.name: design for design in designs})


@pytest.mark.parametrize("name", ["overthinker", "template", "mawps"])
def test_the_manual_has_each_studys_table_over_three_seeds(bench, name):
    study = bench.studies[name]
    results = bench.read_results(bench.RESULTS, study)
    assert sorted((one.name, one.seed) for one in results) == sorted(
        (arm, seed) for arm in study.arms for seed in range(3)
    )
    assert bench.table(results, study) in (ROOT / "docs/results.md").read_text("utf-8")


def test_shorten_takes_the_most_accurate_of_the_papers_recipes_at_the_studys_rate(bench):
    study = bench.studies["template"]
    results = bench.read_results(bench.RESULTS, study)
    papers = [name for name in study.arms if name != "`combined`"]
    best = max(papers, key=lambda name: fmean(one.accuracy for one in results if one.name == name))
    config = resolve_shorten(None, {"model": "m", "data": "d"}, (), detect_profile=lambda _: "cpu")
    assert (best, config.lr) == (f"`{SHORTEN_RECIPE}`", study.settings["lr"])


def test_a_table_says_when_a_figure_lacks_a_seed(bench):
    study = bench.studies["template"]
    results = [
        bench.Result("template", "`lead`", 0, 9, 0.5, 10, {"To the target": 4}),
        bench.Result("template", "`lead`", 1, 9, 0.7, 20, {}),
    ]
    assert bench.table(results, study).endswith(
        "| `lead` | 60.0 (50.0 to 70.0) | 15.0 | 4.0, on 1 of 2 seeds |"
    )


def test_a_study_measures_each_arm_once_and_goes_on_where_it_stopped(bench, tmp_path, monkeypatch):
    whole = bench.studies["overthinker"]
    (test := tmp_path / "test.jsonl").write_text("".join(whole.test.read_text().splitlines(True)[:30]))
    study = replace(
        whole,
        arms={name: whole.arms[name] for name in ("The original", "`da-dler`")},
        test=test,
        budget=2000,
        settings={"max_tokens": 150, "check_limit": False, "prompts": 2},
        schedule={},
        figures=lambda runs, rows: {"Runs": len(runs), "Responses": len(rows)},
    )
    evaluate, tested, results = bench.tersely.evaluate, [], tmp_path / "results.jsonl"

    def stop_once(model, *arguments, **options):
        tested.append(model)
        if len(tested) == 2:
            raise KeyboardInterrupt
        return evaluate(model, *arguments, **options)

    monkeypatch.setattr(bench.tersely, "evaluate", stop_once)
    with pytest.raises(KeyboardInterrupt):
        bench.complete(study, [0], tmp_path, results)
    for _ in range(2):
        bench.complete(study, [0], tmp_path, results)

    assert not [*tmp_path.rglob("*.safetensors")]
    original, trained = map(json.loads, results.read_text().splitlines())
    assert tested == [study.model, tested[1], tested[1]]
    assert (original["sampled"], original["figures"]) == (0, {"Runs": 0, "Responses": 120})
    assert (trained["sampled"] >= 2000, trained["figures"]["Runs"]) == (True, 2)
