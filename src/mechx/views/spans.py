"""A text with the spans that a corpus holds word for word, and the documents that hold them."""

from itertools import groupby
from typing import TYPE_CHECKING

from markupsafe import Markup

from mechx import files
from mechx.views.page import render
from mechx.views.text import visible

if TYPE_CHECKING:
    from mechx.core.scores import Scores


def html(scores: "Scores") -> Markup:
    with files.parsing("This result"):
        covered = {place for span in scores.spans for place in range(span["start"], span["end"])}
        runs = groupby(enumerate(scores.text), lambda character: character[0] in covered)
        pieces = [(marked, "".join(character for _, character in run)) for marked, run in runs]
        return render("spans.html", scores=scores, pieces=pieces, visible=visible)
