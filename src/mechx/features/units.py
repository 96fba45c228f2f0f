"""Where the words, phrases, sentences and paragraphs of a text are, and the text without some of them."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise

import regex

from mechx.core.text import LETTER, UNSPACED
from mechx.errors import MechxError

Span = tuple[int, int]

LEVELS = ("message", "paragraph", "sentence", "phrase", "word")  # each divides the one before
SPACE = r"\s\x1c-\x1f"  # what str.split splits at
WORD = regex.compile(
    rf"(?:(?=\p{{Word_Break=Katakana}})\X)+|(?=[{UNSPACED}])\X|(?:(?![{SPACE}{UNSPACED}])\X)+"
)
PARAGRAPH_END = regex.compile(r"\n[^\S\n]*\n|\u2029")
PHRASE_OPENERS = (
    "and but or yet so because although though while whereas if unless until when where which who whose that "
    "after before during with without from into through between about against at by for in on"
)
PHRASE_END = regex.compile(
    rf"[,;:)](?=\s)|[，、；：—\n]|\s(?=\()|(?<=\w\s+\S+)\s(?=(?:{'|'.join(PHRASE_OPENERS.split())})\s)"
)


def split(text: str, level: str, within: Iterable[Span]) -> list[Span]:
    """The units of each stretch of `text`, in order, without the white space between them."""
    return [(start + a, start + b) for start, end in within for a, b in _split(text[start:end], level)]


def _split(text: str, level: str) -> Iterator[Span]:
    if level == "word":
        spans: Iterable[Span] = (match.span() for match in WORD.finditer(text))
    else:
        spans = pairwise([0, *sorted(_ends(text, level)), len(text)])
    return (span for span in (trim(text, span) for span in spans) if span[0] < span[1])


def _ends(text: str, level: str) -> set[int]:
    import sentencex

    depth, ends = LEVELS.index(level), set[int]()
    if depth >= LEVELS.index("paragraph"):
        ends.update(match.end() for match in PARAGRAPH_END.finditer(text))
    if depth >= LEVELS.index("sentence"):
        ends.update(accumulate(map(len, sentencex.segment("en", text))))
    if depth >= LEVELS.index("phrase"):
        ends.update(match.end() for match in PHRASE_END.finditer(text))
    return ends and ends & {match.end() for match in regex.finditer(r"\X", text)}


def trim(text: str, span: Span) -> Span:
    piece = text[span[0] : span[1]]
    start = span[1] - len(piece.lstrip())
    return start, start + len(piece.strip())


def without(regions: Iterable[Span], holes: Iterable[Span]) -> list[Span]:
    """What is left of `regions` around `holes`."""
    left, holes = [], sorted(holes)
    for start, end in regions:
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                left.append((start, hole_start))
                start = hole_end
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]


def occurrences(text: str, piece: str, within: Iterable[Span]) -> list[Span]:
    """Where `piece` stands as whole words; or, if it never does, where it stands at all."""
    pattern = regex.compile(regex.escape(piece))
    roomy = [(start, end) for start, end in within if end - start >= len(piece)]
    found = [match.span() for start, end in roomy for match in pattern.finditer(text, start, end)]
    return [span for span in found if not any(joins_letters(text, edge) for edge in span)] or found


def joins_letters(text: str, place: int) -> bool:
    """Whether `place` lies inside a word of a script that is written with spaces."""
    return place > 0 and all(LETTER.match(text, at) for at in (place - 1, place))


def locate(text: str, pieces: Sequence[str], within: Sequence[Span]) -> list[Span]:
    """The place of each of the user's pieces: the next one after the piece before, if there is one."""
    if "".join(pieces) == text and list(within) == [(0, len(text))]:
        return list(pairwise([0, *accumulate(map(len, pieces))]))
    spans: list[Span] = []
    cursor = 0
    for number, piece in enumerate(pieces):
        found = occurrences(text, piece, within)
        if spans and text.startswith(piece, cursor):  # it goes straight on, even within a word
            found = (
                occurrences(
                    text, piece, [(a, a + len(piece)) for a, b in within if a == cursor <= b - len(piece)]
                )
                or found
            )
        if not found:
            raise MechxError(
                f"units[{number}], {piece[:60]!r}, is not in the text, or overlaps another piece or a fixed "
                "part. Each piece must be copied exactly from the text."
            )
        spans.append(next(chain((span for span in found if span[0] >= cursor), found)))
        cursor, within = spans[-1][1], without(within, spans[-1:])
    return spans


class Cutter:
    """Writes a text with some of its units deleted or replaced.

    Units with only white space between them form a run, whose survivors are joined again by the strongest
    break that lay between them. Everything else is fixed text and stays.
    """

    def __init__(self, text: str, spans: Sequence[Span], replacement: str | None = None) -> None:
        self.order = sorted(range(len(spans)), key=spans.__getitem__)
        edges = [0, *(edge for unit in self.order for edge in spans[unit]), len(text)]
        parts = [text[start:end] for start, end in pairwise(edges)]
        self.gaps, self.pieces, self.replacement = parts[::2], parts[1::2], replacement

    def __call__(self, keep: Sequence[bool]) -> str:
        out, pending, started = [self.gaps[0]], "", False
        for place, (unit, piece, gap) in enumerate(zip(self.order, self.pieces, self.gaps[1:], strict=True)):
            if keep[unit] or self.replacement is not None:
                out += [pending if started else "", piece if keep[unit] else self._stand_in(piece)]
                pending, started = "", True
            if place + 1 < len(self.pieces) and not gap.strip():
                pending = max(pending, gap, key=lambda space: (space.count("\n"), bool(space)))
                continue
            if not started and out[-1].endswith(" ") and (not gap or gap[0].isspace()):
                out[-1] = out[-1][:-1]
            elif not started and out[-1][-1:] in ("", "\n"):
                gap = gap.removeprefix(" ")
            out.append(gap)
            pending, started = "", False
        return "".join(out)

    def _stand_in(self, piece: str) -> str:
        start, end = trim(piece, (0, len(piece)))
        return f"{piece[:start]}{self.replacement}{piece[end:]}"
