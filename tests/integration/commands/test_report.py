"""The report in a real browser: Chromium or Chrome on the PATH, or the one that CHROMIUM names."""

import os
import re
import shutil

import pytest
from playwright.sync_api import sync_playwright
from support import read_jsonl, store_evaluation, write_jsonl

import tersely
from tersely import InputError
from tersely.reporting.markup import render

NAMES = (os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome")
BROWSER = next((path for name in NAMES if name and (path := shutil.which(name))), None)
SCRIPT = "<script>window.hacked = 1</script>"
HOSTILE = (
    f"{SCRIPT} <img src=x onerror='window.hacked = 1'> </div></main><!-- {{{{ 7 * 7 }}}} "
    f"$\\text{{{SCRIPT}}}$ $\\href{{javascript:alert(1)}}{{x}}$ $\\text{{&lt;img src=y&gt;}}$ $\\frac{{$ "
    f"\\[\\frac{{1}}{{2}}\\] {'long' * 200} \\boxed{{2}}"
)


@pytest.fixture(scope="module")
def browser():
    if not BROWSER and not os.environ.get("CI"):
        pytest.skip("needs Chromium or Chrome")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def visit(browser):
    """Opens a file. The test fails if the page asks for anything else, or logs anything."""
    events = []

    def run(file, width=1280):
        # Without its own policy in force, the page must be safe by its escaping alone.
        page = browser.new_page(
            viewport={"width": width, "height": 800}, offline=True, bypass_csp=width < 1280
        )
        page.on("request", lambda request: request.url == file.as_uri() or events.append(request.url))
        for kind in ("console", "pageerror", "dialog"):
            page.on(kind, lambda event: events.append(event))
        page.goto(file.as_uri(), wait_until="networkidle")
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    yield run
    assert events == []


@pytest.mark.parametrize("width", [1280, 360])
def test_model_text_stays_text_and_maths_is_rendered(visit, tmp_path, width):
    def evaluation(name, right, tokens):
        correct = [[number < right] for number in range(50)]
        return store_evaluation(
            tmp_path / name, correct, [[tokens + n] for n in range(50)], texts=[HOSTILE] * 50
        )

    folders = evaluation("before", 20, 900), evaluation("<b>after $x$ --", 40, 100)
    page = visit(tersely.report(*folders, out=tmp_path / "report.html"), width)
    assert page.locator("section").first.locator("h2").inner_text().startswith("Pass")
    assert page.evaluate("window.hacked") is None
    assert page.locator("script, img, [href^=javascript], [onerror], h1 b, svg b").count() == 0
    assert SCRIPT in page.locator(".response .text").first.inner_text()
    assert "{{ 7 * 7 }}" in page.locator(".response .text").first.inner_text()
    over, under = (page.locator("math[display=block] mfrac mn").nth(n).bounding_box() for n in (0, 1))
    assert over["y"] + over["height"] <= under["y"]
    assert page.locator("#details").is_visible()
    assert all(chart.bounding_box()["height"] > 150 for chart in page.locator("figure svg").all())
    assert page.locator("figure svg text", has_text="<b>after $x$").count() == 3


def test_runs_show_their_curves_critiques_and_alignments(visit, train, worked, tmp_path):
    mined = train("mined", recipe="pm4grpo", data=worked, eval_data=worked, settings={"eval.max_tokens": 8})
    plain = train("plain")
    rows = read_jsonl(plain.folder / "rollouts.jsonl")
    write_jsonl(plain.folder / "rollouts.jsonl", [rows[0] | {"critique": HOSTILE}, *rows[1:]])
    with (plain.folder / "rollouts.jsonl").open("a") as killed:
        killed.write('{"critique": "half a')

    page = visit(tersely.report(mined.folder, plain.folder, out=tmp_path / "both.html"), 800)
    assert [text.split()[-1] for text in page.locator(".verdict h2").all_inner_texts()] == ["mined", "plain"]
    assert {"Accuracy while training", "Conformance"} <= set(page.locator("figcaption").all_inner_texts())
    assert SCRIPT in page.locator(".critiques").inner_text()
    assert page.locator(".alignments article .move").count() > 0


@pytest.mark.parametrize(
    ("text", "formulas"),
    [
        ("From $5 to $6.", 0),
        ("\\begin{align*} a &= 1 \\\\ &= \\boxed{b} \\end{align*} $c$", 2),
        ("$5 + $3 = $8", 0),
        ("a \\$1 or b\\$", 0),
        ("$x$, \\(y\\) and $$z$$", 3),
        ("\\boxed{\\frac{1}{2}}", 1),
    ],
)
def test_prices_are_no_maths(text, formulas):
    assert render(text).count("<math") == formulas


@pytest.mark.parametrize(
    "text", ["$25% + 10% = 35%$", "\\(25\\% + 10% = 35\\%\\)", "\\[25% + 10% = \\boxed{35%}\\]"]
)
def test_a_percent_sign_starts_no_comment(text):
    assert re.sub("<.*?>", "", str(render(text))) == "25%+10%=35%"


def test_unlike_evaluations_get_no_verdict(tmp_path):
    folders = [
        store_evaluation(tmp_path / way, [[1]], [[5]], extract=way) for way in ("committed", "last-number")
    ]
    page = tersely.report(*folders, out=tmp_path / "new/report.html").read_text()
    assert "No verdict" in page
    assert "graders differ" in page


def test_nothing_but_a_report_is_overwritten(tmp_path):
    folder = store_evaluation(tmp_path / "eval", [[1]], [[5]])
    with pytest.raises(InputError, match="no report of Tersely's"):
        tersely.report(folder, out=folder / "samples.jsonl")
    with pytest.raises(InputError, match="holds no run"):
        tersely.report(tmp_path / "missing")
    assert not (tmp_path / "missing").exists()
