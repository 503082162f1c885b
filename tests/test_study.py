import importlib
import math
from pathlib import Path

import pytest


@pytest.fixture
def table(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    return importlib.import_module("study_table")


def measured(table, seed, accuracy):
    return table.Measurement(
        "demo", "dler", "test", seed, 32, 100_000, accuracy, 0.03, 10.0, 0.5, "a processor"
    )


def test_the_manuals_tables_are_those_of_the_results_file(table):
    page = table.PAGE.read_text("utf-8")
    assert all(f"<!-- study {name} -->" in page for name in table.tables([]))
    assert table.filled(page, table.read_results(table.RESULTS)) == page, "Run benchmarks/study_table.py."
    assert table.filled(page, [measured(table, 0, 0.123)]).count("| 12.3% (6.4 to 18.2) |") == 1


def test_an_interval_covers_the_seeds_and_the_problems(table):
    summary = table.Summary.of([measured(table, seed, share) for seed, share in enumerate([0.5, 0.6, 0.7])])
    half = math.hypot(4.303 * 0.1 / math.sqrt(3), 1.96 * 0.03)
    assert summary.pass_at_1_ci == pytest.approx((0.6 - half, 0.6 + half), abs=1e-3)
    assert summary.mean_tokens_ci == pytest.approx((10 - 0.98, 10 + 0.98), abs=1e-3)
