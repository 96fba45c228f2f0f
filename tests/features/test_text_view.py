import csv
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import plain
import pytest
from rich.console import Console
from tiny import pretrained, tiny_model

import mechx
from mechx.views import text as view

MARKUP = 'a <!-- b --> <b>c</b> & "d" =1+1 [red]e[/red] $x^$ {{f}}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.cells, self.inside = [], [], False
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "td":
            self.cells.append("")
            self.inside = True

    def handle_endtag(self, tag):
        self.inside &= tag != "td"

    def handle_data(self, data):
        if self.inside:
            self.cells[-1] += data


def printed(scores, **options):
    console = Console(file=io.StringIO(), width=200, **options)
    console.print(view.terminal(scores))
    return console.file.getvalue()


def test_markup_stays_text_in_every_format(tmp_path):
    scores = mechx.occlusion(str.upper, MARKUP, scalarizer=lambda a, b: len(a))
    for suffix in ("html", "svg", "csv", "png"):
        scores.save(tmp_path / f"s.{suffix}")
    source = (tmp_path / "s.html").read_text()
    assert Page(source).cells == [MARKUP] and "<!--" not in source and "<B>" not in source
    assert not any({"src", "href"} & set(attributes) for _, attributes in Page(source).tags)
    assert {"<b>c</b>", "$x^$"} <= set(ElementTree.parse(tmp_path / "s.svg").getroot().itertext())
    assert "'=1+1" in [row[0] for row in csv.reader((tmp_path / "s.csv").read_text().splitlines())]
    assert MARKUP in printed(scores)


def test_control_characters_do_not_reach_the_terminal():
    shown = printed(mechx.occlusion(len, "a \x1b[2Jb"))
    assert "\x1b" not in shown and r"\x1b[2Jb" in shown


def test_colours_follow_the_sign_and_fixed_text_has_none():
    scores = mechx.occlusion(lambda text: ("up" in text) - ("down" in text), "say up down so", fixed=["say"])
    spans = [attributes for tag, attributes in Page(scores._repr_html_()).tags if tag == "span"]
    assert [(span["title"], span["style"][11:18]) for span in spans] == [
        ("+1", "#2166ac"),
        ("-1", "#b2182b"),
        ("+0", "#ffffff"),
    ]
    assert "48;2;33;102;172" in printed(scores, force_terminal=True, color_system="truecolor")


@pytest.mark.parametrize("name", ["gpt2", plain.SENTIMENT, "google/flan-t5-small"])
def test_views_show_the_exact_text_and_no_tokenizer_marks(name):
    text = "Wait , is it here ? Unbelievably 🦜"
    target = None if name == plain.SENTIMENT else " Unbelievably so"
    scores = mechx.attention(pretrained(name), text, target=target, units="token", by_token=True)
    assert set(Page(scores._repr_html_()).cells) == {text}
    assert not any(mark in printed(scores) + "".join(scores.tokens) for mark in ("Ġ", "▁", "##"))


def test_methods_side_by_side(tmp_path):
    model = tiny_model("bert-classifier")
    together = mechx.side_by_side([f(model, "not bad at all") for f in (mechx.shap, mechx.attention)])
    assert Page(together._repr_html_()).cells == ["not bad at all"] * 2
    assert "attention" in printed(together) and "In attention there is no sign" in together._repr_html_()
    for name, scores in {
        "a": together,
        "b": mechx.deletion_curve(model, together),
        "c": mechx.agreement(together),
    }.items():
        scores.save(tmp_path / f"{name}.svg")
        assert "attention" in "".join(ElementTree.parse(tmp_path / f"{name}.svg").getroot().itertext())
