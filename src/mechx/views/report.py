"""The one-page report: each finding on the left, and the intervention that checked it on the right."""

import math
from typing import TYPE_CHECKING, NamedTuple

from markupsafe import Markup

from mechx.views import scores_html
from mechx.views.page import printable, render

if TYPE_CHECKING:
    from mechx.core.scores import Scores
    from mechx.reports.report import Report

MEASURES = {"logprob": "log-probability", "logit_diff": "log-probability against the foil"}


class Section(NamedTuple):
    title: str
    finding: str
    check: str = ""
    parts: tuple[str, ...] = ()  # of the report's scores; the last is the check


def report_text(report: "Report") -> str:
    words = report["words"]
    lines = [
        f"Report: {words.model}, the answer {words.target!r}" + f" against {words.foil!r}" * bool(words.foil)
    ]
    for section in _sections(report):
        lines += [
            f"  {section.title}: {section.finding}",
            *[f"    Check: {section.check}"] * bool(section.check),
        ]
    return "\n".join(lines)


def report_html(report: "Report") -> Markup:
    views = {name: Markup(scores_html(scores)) for name, scores in report.scores.items()}
    return render(
        "report.html", report=report, words=report["words"], sections=_sections(report), views=views
    )


def _sections(report: "Report") -> list[Section]:
    makers = (
        ("Words", "words", _words),
        ("Components", "heads", _heads),
        ("Training examples", "examples", _examples),
    )
    return [
        Section(title, *make(report))
        if name in report.scores
        else Section(title, f"Left out. {report.omitted[name]}")
        for title, name, make in makers
    ]


def _best(scores: "Scores", count: int, quoted: bool = False) -> str:
    named = [(printable(name, 50), value) for name, value in scores.top(count) if value > 0]
    return ", ".join(f"{f'“{name}”' if quoted else name} ({value:+.4g})" for name, value in named) or "none"


def _verdict(effect: float, chance: float, error: float) -> str:
    return (
        "That is more than chance."
        if effect > max(0, chance + 2 * error)
        else "That is not clearly more than chance."
    )


def _words(report: "Report") -> tuple[str, str, tuple[str, ...]]:
    words, curve = report["words"], report["words_check"]
    raw = words.info.get("raw_output")  # of a regression head
    measure = "output" if raw else "log-probability"
    check = (
        f"Deleting them from the best down leaves a mean {measure}{' gap' * bool(words.foil)} of "
        f"{curve.auc:.3g}; in random order, {curve.random_auc:.3g}. "
    ) + _verdict(curve.gain, 0, curve.gain_error)
    standing = f"The answer has a probability of {math.exp(min(0, words.value)):.2g} a token."
    if raw:
        standing = f"The output{' gap' * bool(words.foil)} is {words.value:.3g}."
    elif words.foil:
        preferred = "answer" if words.value > 0 else "foil"
        standing = f"The model prefers the {preferred}, by {abs(words.value):.3g} nats a token."
    return (
        f"{standing} The most support comes from {_best(words, 3, quoted=True)}.",
        check,
        ("words", "words_check"),
    )


def _heads(report: "Report") -> tuple[str, str, tuple[str, ...]]:
    heads, curve = report["heads"], report["heads_check"]
    measure, (best, chance) = MEASURES[heads.options["metric"]], curve.values[-1]
    finding = (
        f"The corrupt prompt changes the answer's {measure} by {-curve.gap:+.3g}. "
        f"The heads that restore the most are {_best(heads, 3)}, and the MLPs {_best(report['mlps'], 2)}."
    )
    check = (
        f"On the real prompt, giving the best {curve.labels[-1]} heads their corrupt output changes it by "
        f"{-best:+.3g}; as many random heads, by {-chance:+.3g}. "
    )
    assert curve.errors is not None
    return finding, check + _verdict(best, chance, curve.errors[-1, 1]), ("heads", "mlps", "heads_check")


def _examples(report: "Report") -> tuple[str, str, tuple[str, ...]]:
    examples, steps = report["examples"], report["examples_check"]
    falls = [
        f"{-steps.info[side]:+.3g} for {side} ones"
        for side in ("supporting", "opposing", "random")
        if side in steps.info
    ]
    return (
        f"Of {examples.scored:,} examples, the most support comes from {_best(examples, 2, quoted=True)}.",
        f"One real training step on an example changes the answer's loss by {', '.join(falls)}.",
        ("examples", "examples_check"),
    )
