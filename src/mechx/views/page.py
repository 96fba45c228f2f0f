"""What all views share: escaped templates, the offline page, colours, and figures as files."""

import base64
import io
import re
import warnings
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from mechx import files

if TYPE_CHECKING:
    from matplotlib.figure import Figure

SUPPORTS, OPPOSES = "#2166ac", "#b2182b"  # positive and negative, in every view
UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@cache
def _templates() -> Environment:
    return Environment(
        loader=PackageLoader("mechx.views"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )


def render(template: str, /, **values: Any) -> Markup:
    """Fill a file of views/templates. Every value is escaped unless it is itself rendered markup."""
    return Markup(_templates().get_template(template).render(**values))


def page(title: str, fragment: str) -> str:
    """A whole HTML file that may load nothing from anywhere, around markup that a view made."""
    return str(render("page.html", title=title, body=Markup(fragment)))


def printable(text: str, most: int | None = None) -> str:
    """One line for a label: control characters spelt out, and cut visibly after `most` characters."""
    text = UNPRINTABLE.sub(lambda match: repr(match[0])[1:-1], text)
    return text if most is None or len(text) <= most else text[: most - 1] + "…"


def figure_bytes(figure: "Figure", kind: str) -> bytes:
    """The figure as png, svg or pdf, with no text in it read as mathematics."""
    from matplotlib import rc_context
    from matplotlib.text import Text

    for text in figure.findobj(Text):
        text.set_parse_math(False)
    buffer = io.BytesIO()
    undated = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}.get(kind)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "mechx"}), warnings.catch_warnings():
        if kind == "svg":  # its text is drawn with the reader's fonts
            warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format=kind, dpi=150, bbox_inches="tight", metadata=undated)
    return buffer.getvalue()


def save_figure(figure: "Figure", path: files.PathLike) -> None:
    content = figure_bytes(figure, Path(path).suffix.lower()[1:])
    with files.replacing(path) as scratch:
        scratch.write_bytes(content)


def image(svg: bytes, description: str) -> Markup:
    """An SVG picture as an element that shares no ids or styles with the page."""
    element = Markup('<img style="max-width:100%" alt="{}" src="data:image/svg+xml;base64,{}">')
    return element.format(description, base64.b64encode(svg).decode())
