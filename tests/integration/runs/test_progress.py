import io
import itertools
import re

import pytest
from rich.console import Console

from tersely.core import progress
from tersely.hardware import memory as meter


@pytest.fixture
def slow_clock(monkeypatch):
    monkeypatch.setattr(meter, "monotonic", itertools.count(step=31).__next__)


def test_a_long_step_logs_responses_speed_and_memory(train, slow_clock, caplog):
    train(steps=1, recipe="grpo")
    for phase in ("Sampling", "Scoring", "Learning"):
        assert re.search(rf"{phase}: 32/32 responses, [\d,]+ tokens/s, \d+\.\d GB", caplog.text)


def test_a_short_step_logs_nothing(train, monkeypatch, caplog):
    monkeypatch.setattr(meter, "monotonic", lambda: 0)
    train(steps=1)
    assert "tokens/s" not in caplog.text


def test_a_terminal_gets_a_bar_in_place_of_lines(slow_clock, monkeypatch, caplog):
    terminal = Console(file=io.StringIO(), force_terminal=True, width=100)
    for owner in (meter, progress, progress._bars.live):
        monkeypatch.setattr(owner, "console", terminal)
    with meter.metered("Sampling", 8) as count:
        count(3, 62_000)
        progress._bars.refresh()
    assert re.search(r"Sampling.*3/8.* responses, 2,000 tokens/s, \d+\.\d GB", terminal.file.getvalue())
    assert not caplog.text
