"""The explorer in a real browser."""

import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from mechx import Circuit, Explorer, MechxError, Scores
from mechx.circuits.graph import Graph

MARKUP = '</script><!-- <img src=x onerror="document.title=1"> & "d"'
GRAPH = Graph(12, 12)
EDGES = {
    "embed->m0": 2.0,
    "m0->a1.h2.q": -1.0,
    "m0->a10.h2.v": 0.5,
    "a1.h2->logits": 0.25,
    "a10.h2->logits": 0.1,
}
DRAWN = "#edges path, #faint path"


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not program:
        pytest.skip("no Chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, timeout=600_000)


@pytest.fixture
def visit(browser, tmp_path):
    page, faults = browser.new_page(offline=True), []
    page.set_default_timeout(600_000)
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    page.on(
        "request", lambda request: request.url.startswith(("file:", "blob:")) or faults.append(request.url)
    )

    def open_page(html):
        (tmp_path / "page.html").write_text(html, encoding="utf-8")
        page.goto((tmp_path / "page.html").as_uri())
        return page

    yield open_page
    page.close()
    assert faults == []


def lit(page):
    return {title.split()[0] for title in page.locator("#edges path title").all_text_contents()}


def test_threshold_search_and_export(visit):
    page = visit(Explorer(Circuit(EDGES, GRAPH, model=MARKUP)).html())
    assert lit(page) == set(EDGES) and page.title() == f"Circuit in {MARKUP}"
    page.fill("#search", "a1")
    assert lit(page) == {"m0->a1.h2.q", "a1.h2->logits"}
    page.fill("#search", "m0->")
    assert lit(page) == {"m0->a1.h2.q", "m0->a10.h2.v"}
    page.fill("#search", "")
    page.fill("#threshold", "3")
    assert lit(page) == {"embed->m0", "m0->a1.h2.q"}
    assert page.text_content("#count") == "2 of 5 edges, |effect| ≥ 1"
    assert not page.is_visible('[data-name="a10.h2"]')
    with page.expect_download() as download:
        page.click("#export")
    exported = ElementTree.parse(download.value.path()).getroot()
    assert len(exported.findall(".//{*}path")) == 2
    assert MARKUP in " ".join(text.text for text in exported.findall(".//{*}text"))


def test_a_click_shows_edges_attention_and_tokens(visit):
    details = {"a1.h2": {"pattern": [[100, 0], [30, 70]], "promotes": [[" Mary", 1.5]], "suppresses": []}}
    page = visit(Explorer(Circuit(EDGES, GRAPH), tokens=[MARKUP, " b"], details=details).html())
    page.click('[data-name="a1.h2"]')
    assert lit(page) == {"m0->a1.h2.q", "a1.h2->logits"}
    assert page.locator("#panel tr").all_text_contents() == [
        '" Mary"+1.5',
        "m0->a1.h2.q-1",
        "a1.h2->logits+0.25",
    ]
    first = page.locator("#tokens span").first
    assert (first.text_content(), first.get_attribute("title")) == (MARKUP, "30%")
    first.hover()
    assert first.get_attribute("title") == "100%"
    page.click("#panel tr:has-text('m0->')")
    assert page.text_content("#panel h2") == "m0"


def test_two_circuits_are_compared(visit):
    other = Circuit({"embed->m0": 30.0, "m0->logits": 10.0}, GRAPH)
    page = visit(Explorer(Circuit(EDGES, GRAPH), other).html())
    assert page.locator("#legend text").all_text_contents()[:3] == [
        "in both (1)",
        "first only (4)",
        "second only (1)",
    ]
    assert {"embed->m0+2+30", "m0->logits–+10"} <= set(page.locator("#panel tr").all_text_contents())
    with pytest.raises(MechxError, match="different graphs"):
        Explorer(other, Circuit({}, Graph(6, 12)))


@pytest.mark.parametrize("count", [0, 1000])
def test_notebook_views_do_not_disturb_each_other(visit, count):
    random = np.random.default_rng(0)
    edges = {str(edge): random.normal() for edge in random.choice(GRAPH.edges, count, replace=False)}
    page = visit(Circuit(edges, GRAPH)._repr_html_() + Circuit(EDGES, GRAPH)._repr_html_())
    assert [frame.locator(DRAWN).count() for frame in page.frames[1:]] == [count, len(EDGES)]


def test_only_circuits_are_explored():
    scores = Scores([1.0], ["embed->m0"], "mine")
    for given in ([scores], [Circuit(EDGES, GRAPH, "mine"), scores]):
        with pytest.raises(MechxError, match="shows a Circuit; got Scores"):
            Explorer(*given)
