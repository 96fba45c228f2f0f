"""Influence and verbatim spans as pages, in the terminal and as files."""

from html.parser import HTMLParser

import pytest
from rich.console import Console
from tiny import tiny_model
from training_oracle import TEXTS

import mechx
from mechx.views import examples

MARKUP = 'a <!-- b --> <b>c</b> & "d" [red]=1+1 I love 🦜 and 東京'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.notes = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.notes += [float(value) for name, value in attributes if name == "title"]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def scores():
    return mechx.influence(tiny_model(), MARKUP, [*TEXTS, MARKUP], method="dot", highlight=1)


def test_the_page_shows_text_as_text_and_parts_that_sum_to_the_scores(scores, tmp_path):
    scores.save(tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert page.text.count(MARKUP) == 2 and "corpus[8]" in page.text and not page.tags & {"b", "script"}
    assert sum(page.notes) == pytest.approx(scores.values.max() + min(0, scores.values.min()), rel=0.01)


def test_the_terminal_reads_no_markup(scores):
    console = Console(width=200, color_system=None)
    with console.capture() as shown:
        console.print(examples.terminal(scores))
    assert shown.get().count(MARKUP) == 2


def test_a_saved_result_draws_the_same(scores, tmp_path):
    for suffix in ("json", "csv", "svg"):
        scores.save(tmp_path / f"scores.{suffix}")
    assert mechx.load(tmp_path / "scores.json")._repr_html_() == scores._repr_html_()


@pytest.mark.parametrize("corpus", [[f"<i>{MARKUP}</i>"], TEXTS], ids=["found", "not found"])
def test_the_page_of_spans(corpus, tmp_path):
    found = mechx.verbatim(MARKUP, corpus)
    found.save(tmp_path / "spans.json")
    for suffix in ("html", "svg", "csv"):
        mechx.load(tmp_path / "spans.json").save(tmp_path / f"spans.{suffix}")
    page = Page(tmp_path / "spans.html")
    assert MARKUP in page.text and not page.tags & {"b", "i"}
    assert ("mark" in page.tags) == (found.coverage > 0) == (corpus is not TEXTS)
